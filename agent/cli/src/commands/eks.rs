//! `agent eks`.

use crate::output::{self, Exit};
use crate::wiring;
use agent_clients::eks_token;
use agent_frontends::eks;
use agent_model::status;
use agent_ports::names::Label;
use serde_json::json;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print a token for kubelet or kubectl, as `aws eks get-token` does
    Token {
        #[arg(long, value_name = "NAME")]
        cluster_name: String,
        #[arg(long, env = "AWS_REGION")]
        region: Label,
    },
}

pub async fn run(Command::Token { cluster_name, region }: Command) -> anyhow::Result<Exit> {
    eks::check_name(&cluster_name).map_err(anyhow::Error::msg)?;
    let ports = wiring::ports()?.0;
    let expires = status::timestamp(ports.host.now() + eks::TOKEN_LIFE);
    let token = eks_token::token(&ports, &region, &cluster_name).await?;
    // The caller says which version it speaks, and takes no other.
    let asked = std::env::var("KUBERNETES_EXEC_INFO")
        .ok()
        .and_then(|text| serde_json::from_str::<serde_json::Value>(&text).ok());
    let version = asked
        .as_ref()
        .and_then(|document| document["apiVersion"].as_str())
        .unwrap_or("client.authentication.k8s.io/v1beta1");
    let status = json!({ "token": token.expose(), "expirationTimestamp": expires });
    output::json(&json!({ "apiVersion": version, "kind": "ExecCredential", "spec": {}, "status": status }))?;
    Ok(Exit::Success)
}
