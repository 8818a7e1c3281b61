//! The agent's ports, on the simulated world. Each call passes the injected faults and the referee.

mod cloud;
mod disks;
mod downloads;
mod machine;
mod network;

use crate::cloud::{Api, ApiError};
use crate::faults::Effect;
use crate::machine::Machine;
use crate::{State, World};
use agent_ports::fault::{Fault, Kind, Step};
use agent_ports::{PortResult, Ports};
use std::future::pending;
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
            scaling: it.clone(),
            sts: it.clone(),
            downloads: it.clone(),
            files: it.clone(),
            host: it.clone(),
            disks: it.clone(),
            systemd: it.clone(),
            network: it,
        }
    }

    async fn call<T>(&self, action: &str, target: &str, work: impl FnOnce(&mut State) -> Api<T>) -> PortResult<T> {
        let host = host_of(action);
        let silence = async |step| {
            sleep(Duration::from_secs(if step == Step::Reply { 10 } else { 5 })).await;
            let message = if step == Step::Tls {
                "invalid peer certificate: UnknownIssuer"
            } else {
                "timed out"
            };
            let kind = host.map_or(Kind::Local, |host| Kind::Unreachable {
                host: host.into(),
                step,
            });
            Err(Fault::new(kind, action, target, message))
        };
        // An adapter's own deadline ends a remote call. Nothing ends a read from a hung disk.
        let stall = |time: Duration| sleep(if host.is_some() { time / 16 } else { time });
        if host.is_some() || self.world.cloud(|cloud| cloud.faults.takes_time(action)) {
            sleep(Duration::from_millis(if host.is_some() { 30 } else { 1 })).await;
        }
        let effect = self.admit(action, target);
        match &effect {
            Some(Effect::Drop(step)) => return silence(*step).await,
            Some(Effect::Freeze { after_effect: false } | Effect::Crash { after_effect: false }) => pending().await,
            Some(Effect::Stall {
                after_effect: false,
                time,
            }) => stall(*time).await,
            _ => {}
        }
        let result = match &effect {
            Some(Effect::Refuse(error)) => Err(error.clone()),
            _ => self.world.with(|state| {
                state.advance(&self.instance);
                work(state)
            }),
        };
        match effect {
            Some(Effect::LoseReply) => return silence(Step::Reply).await,
            Some(Effect::Freeze { .. } | Effect::Crash { .. }) => pending().await,
            Some(Effect::Stall {
                after_effect: true,
                time,
            }) => stall(time).await,
            _ => {}
        }
        result.map_err(|error| match host {
            Some(_) => Fault {
                request_id: Some("req-0001".into()),
                code: error.code.clone(),
                ..Fault::new(kind_of(&error), action, target, &error.message)
            },
            None => Fault {
                code: error.code,
                ..Fault::local(action, target, error.message)
            },
        })
    }

    fn admit(&self, action: &str, target: &str) -> Option<Effect> {
        let mut state = self.world.lock();
        if state.machine(&self.instance).agent.has_crashed {
            return Some(Effect::Crash { after_effect: false });
        }
        state.check_readiness(&self.instance);
        let effect = state.cloud.faults.admit(&self.instance, action, target);
        if matches!(effect, Some(Effect::Crash { .. })) {
            state.machine(&self.instance).agent.has_crashed = true;
        }
        effect
    }

    async fn aws<T>(&self, action: &str, target: &str, work: impl FnOnce(&mut State) -> Api<T>) -> PortResult<T> {
        if !self
            .world
            .lock()
            .cloud
            .instances
            .get(&self.instance)
            .is_none_or(|it| it.has_role)
        {
            return Err(Fault::new(
                Kind::NoCredentials,
                action,
                target,
                "no providers in chain provided credentials",
            ));
        }
        self.call(action, target, |state| {
            state.cloud.spend(action).and_then(|()| work(state))
        })
        .await
    }

    async fn local<T>(
        &self,
        action: &str,
        target: &str,
        work: impl FnOnce(&mut Machine) -> Result<T, String>,
    ) -> PortResult<T> {
        self.call(action, target, |state| {
            work(state.machine(&self.instance)).map_err(local_error)
        })
        .await
    }

    /// For local work that needs more of the world than the machine.
    async fn on_host<T>(
        &self,
        action: &str,
        target: &str,
        work: impl FnOnce(&mut State, &str) -> Result<T, String>,
    ) -> PortResult<T> {
        self.call(action, target, |state| work(state, &self.instance).map_err(local_error))
            .await
    }
}

fn local_error(message: String) -> ApiError {
    ApiError::new(0, "", message)
}

/// `None` for a call that stays on the machine.
fn host_of(action: &str) -> Option<&'static str> {
    Some(match action.split_once(':')?.0 {
        "route53" => "route53.amazonaws.com",
        "ec2" => "ec2.us-west-2.amazonaws.com",
        "s3" => "s3.us-west-2.amazonaws.com",
        "autoscaling" => "autoscaling.us-west-2.amazonaws.com",
        "web" => "mirror.example.net",
        "metadata" => "169.254.169.254",
        "etcd" => "etcd",
        "kops" => "kops-controller.internal.demo.example.com",
        "api" => "api.internal.demo.example.com",
        _ => return None,
    })
}

/// What AWS means by each error that the simulation gives. The real adapter has its own table.
fn kind_of(error: &ApiError) -> Kind {
    match (error.code.as_str(), error.status) {
        ("Throttling" | "RequestLimitExceeded" | "SlowDown" | "PriorRequestNotComplete", _) => Kind::Throttled,
        ("RequestTimeTooSkewed", _) => Kind::ClockSkew,
        ("AccessDenied" | "UnauthorizedOperation", _) => Kind::Denied,
        (_, 500..) => Kind::Server,
        _ => Kind::Rejected,
    }
}
