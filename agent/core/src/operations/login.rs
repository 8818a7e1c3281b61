//! `agent cluster login`: a certificate from the control plane, for someone who may not read the CA's key.

use super::Operator;
use crate::admin::{Refusal, stored_config};
use agent_clients::tasks::{self, LoginAnswer, LoginRequest};
use agent_model::pki::{self, Issued, kubeconfig};
use agent_model::store_layout::CA;
use agent_model::values::ApiEndpoint;
use agent_ports::Secret;
use std::time::Duration;
use tokio::time::sleep;

pub use crate::remote::tasks::LONGEST_LOGIN;

const LOOKS: usize = 30;

/// Gives a kubeconfig. Its private key never leaves this machine.
pub async fn login(
    operator: Operator<'_>,
    group: &str,
    lifetime: Duration,
    server: Option<&ApiEndpoint>,
) -> Result<Secret, Refusal> {
    let Operator { ports, store, .. } = operator;
    let cluster = stored_config(ports, store).await?.cluster;
    let user = ports.sts.user_id(&store.region).await?;
    let (key, _) = pki::new_key_pair()?;
    let request = LoginRequest {
        public_key: pki::public_key_of(&key).ok_or(String::from("a key cannot be made"))?,
        seconds: lifetime.as_secs(),
    };
    tasks::write(ports, store, &tasks::login_key(group, &user), &request).await?;
    for _ in 0..LOOKS {
        sleep(Duration::from_secs(2)).await;
        let answer = tasks::read::<LoginAnswer>(ports, store, &format!("{}{user}", tasks::LOGIN_ANSWERS)).await?;
        if let Some(answer) = answer.filter(|answer| answer.public_key == request.public_key) {
            let certificate = answer.certificate?;
            let ca = pki::parse_ca(&store.require(ports, CA).await?).map_err(String::from)?;
            let server = (&**server.unwrap_or(&cluster.api_endpoint), ca.as_str());
            return Ok(kubeconfig::self_contained(
                &cluster.name,
                group,
                server,
                &Issued { certificate, key },
            ));
        }
    }
    Err(String::from("no control plane answers; `agent cluster status` says whether one runs").into())
}
