//! The agent's ports, on the simulated world. Harm that a real system would suffer in silence is recorded here.

mod cloud;
mod disks;
mod machine;
mod network;

use crate::cloud::{Api, ApiError};
use crate::faults::Effect;
use crate::machine::Machine;
use crate::world::{State, World};
use agent_core::fault::{Fault, Kind, Step};
use agent_core::ports::{Outcome, Ports};
use std::sync::Arc;
use std::time::Duration;
use tokio::time::sleep;

pub struct SimPorts {
    pub world: World,
    pub instance: String,
}

impl SimPorts {
    pub fn into_ports(self) -> Ports {
        let it = Arc::new(self);
        Ports {
            metadata: it.clone(),
            s3: it.clone(),
            ec2: it.clone(),
            route53: it.clone(),
            files: it.clone(),
            host: it.clone(),
            disks: it.clone(),
            systemd: it.clone(),
            network: it,
        }
    }

    async fn call<T>(&self, action: &str, target: &str, work: impl FnOnce(&mut State) -> Api<T>) -> Outcome<T> {
        let host = match action.split(':').next() {
            Some("route53") => Some("route53.amazonaws.com".to_owned()),
            Some(service @ ("ec2" | "s3")) => Some(format!("{service}.us-west-2.amazonaws.com")),
            Some("metadata") => Some("169.254.169.254".into()),
            Some("etcd") => Some("etcd".into()),
            Some("api") => Some(crate::example::record("api")),
            _ => None,
        };
        let silence = async |step| {
            sleep(Duration::from_secs(if step == Step::Reply { 10 } else { 5 })).await;
            let message = if step == Step::Tls { "invalid peer certificate: UnknownIssuer" } else { "timed out" };
            let kind = host.clone().map_or(Kind::Local, |host| Kind::Unreachable { host, step });
            Err(Fault::new(kind, action, target, message))
        };
        sleep(Duration::from_millis(if host.is_some() { 30 } else { 1 })).await;
        let effect = self.world.lock().cloud.faults.admit(&self.instance, action, target);
        let result = match &effect {
            Some(Effect::Refuse(error)) => Err(error.clone()),
            Some(Effect::Drop(step)) => return silence(*step).await,
            Some(Effect::Freeze { after_effect: false }) => std::future::pending().await,
            None | Some(Effect::LoseReply | Effect::Freeze { after_effect: true }) => {
                let mut state = self.world.lock();
                state.advance(&self.instance);
                work(&mut state).map(Some)
            }
        };
        let result = result.map(Option::unwrap).map_err(|error| match &host {
            Some(_) => Fault {
                request_id: Some("req-0001".into()),
                ..Fault::from_aws(action, target, error.status, &error.code, &error.message)
            },
            None => Fault::local(action, target, error.message),
        });
        match effect {
            Some(Effect::LoseReply) => silence(Step::Reply).await,
            Some(Effect::Freeze { .. }) => std::future::pending().await,
            _ => result,
        }
    }

    async fn aws<T>(&self, action: &str, target: &str, work: impl FnOnce(&mut State) -> Api<T>) -> Outcome<T> {
        if !self.world.lock().cloud.instances.get(&self.instance).is_none_or(|it| it.has_role) {
            return Err(Fault::new(Kind::NoCredentials, action, target, "no providers in chain provided credentials"));
        }
        self.call(action, target, work).await
    }

    async fn local<T>(
        &self,
        action: &str,
        target: &str,
        work: impl FnOnce(&mut Machine) -> Result<T, String>,
    ) -> Outcome<T> {
        self.call(action, target, |state| work(state.machine(&self.instance)).map_err(local_error)).await
    }

    /// For local work that needs more of the world than the machine.
    async fn on_host<T>(
        &self,
        action: &str,
        target: &str,
        work: impl FnOnce(&mut State, &str) -> Result<T, String>,
    ) -> Outcome<T> {
        self.call(action, target, |state| work(state, &self.instance).map_err(local_error)).await
    }
}

fn local_error(message: String) -> ApiError {
    ApiError::new(0, "", message)
}
