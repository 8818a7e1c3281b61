//! `agent cluster kubeconfig` and `agent cluster token`.

use super::{Done, Refusal, encrypted, stored_config};
use agent_clients::join_token::{self, Stored};
use agent_clients::kube;
use agent_clients::store::Store;
use agent_model::finding::{Code, Finding};
use agent_model::pki::{self, Authority, Subject, Usage, kubeconfig};
use agent_model::status::timestamp;
use agent_model::store_layout::{self, CA, JOIN_TOKEN};
use agent_model::values::ApiEndpoint;
pub use agent_phases::control_plane::pki::ADMINS;
use agent_phases::control_plane::pki::fetch;
use agent_ports::{ApiAccess, Condition, Credential, Ports, Request, Secret};
use std::time::Duration;

/// Without a `group`, the rights come from kubeadm's role binding, so unlike those of `system:masters` they can be taken away.
pub async fn admin_kubeconfig(
    ports: &Ports,
    store: &Store,
    user: &str,
    group: Option<&str>,
    lifetime: Duration,
    server: Option<&ApiEndpoint>,
) -> Result<Secret, Refusal> {
    let cluster = stored_config(ports, store).await?.cluster;
    let authority = fetch(ports, store, store_layout::CLUSTER_AUTHORITY, Authority::parse).await?;
    let subject = Subject {
        lifetime,
        ..Subject::new(user, Some(group.unwrap_or(ADMINS)), Usage::Client)
    };
    let issued = authority.issue(&subject, None, ports.host.now())?;
    let server = (
        &**server.unwrap_or(&cluster.api_endpoint),
        authority.certificates.as_str(),
    );
    Ok(kubeconfig::self_contained(&cluster.name, user, server, &issued))
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Renewal {
    WhenStale,
    /// This needs no right to read Secrets.
    Always,
}

/// Keeps the store fit for joining the cluster behind `admin`: a fresh token, and the CA if there is none.
pub async fn refresh_token(ports: &Ports, store: &Store, admin: &ApiAccess, life: Duration, when: Renewal) -> Done {
    let config = stored_config(ports, store).await?;
    let store = &encrypted(store, &config);
    let theirs =
        pki::parse_ca(admin.ca.as_bytes()).map_err(|why| format!("the kubeconfig's CA cannot be used: {why}"))?;
    let mut done = Vec::new();
    let stored_ca = store.get(ports, CA).await?;
    match &stored_ca {
        Some(stored) if pki::share_a_certificate(theirs.as_bytes(), stored) => {}
        Some(_) => {
            return Err(format!(
                "{} is not the CA of the cluster at {}; check the kubeconfig's current context",
                store.address(CA),
                admin.endpoint
            )
            .into());
        }
        None => done.extend(compare_with_endpoint(ports, admin, &config.cluster.api_endpoint).await?),
    }
    let for_admin = |finding| for_an_admin(finding, admin);
    let mut stored = match when {
        Renewal::WhenStale => join_token::read(ports, store, admin, life).await.map_err(for_admin)?,
        Renewal::Always => join_token::take_as_stale(ports, store).await?,
    };
    if stored == Stored::Retired {
        return Err(String::from("this cluster takes no join token: its nodes prove who they are").into());
    }
    let mut verb = "kept";
    if let Stored::Stale(old) = &stored {
        let written = join_token::write(ports, store, admin, life, old.as_deref()).await;
        stored = match written.map_err(for_admin)? {
            Some(ours) => {
                verb = "wrote";
                ours
            }
            None if when == Renewal::Always => return Err(super::raced(store.address(JOIN_TOKEN))),
            None => join_token::read(ports, store, admin, life).await.map_err(for_admin)?,
        };
    }
    if stored_ca.is_none() && store.put_if(ports, CA, theirs.as_bytes(), Condition::Absent).await? {
        done.push(format!("created {}", store.address(CA)));
    }
    let Stored::Fresh { id, expires } = stored else {
        return Err(super::raced(store.address(JOIN_TOKEN)));
    };
    done.push(format!(
        "{verb} {}: {id}, until {}",
        store.address(JOIN_TOKEN),
        timestamp(expires)
    ));
    Ok(done)
}

/// Refuses a CA with which the nodes would not trust `endpoint`, and gives a warning if that cannot be told.
///
/// Another address alone proves nothing: an admin often comes through a tunnel, and cannot reach the nodes' endpoint.
async fn compare_with_endpoint(
    ports: &Ports,
    admin: &ApiAccess,
    endpoint: &ApiEndpoint,
) -> Result<Option<String>, Refusal> {
    let server = &admin.endpoint;
    if **server == **endpoint && admin.server_name.is_none() {
        return Ok(None);
    }
    let as_a_node = ApiAccess {
        endpoint: endpoint.to_string(),
        server_name: None,
        ca: admin.ca.clone(),
        credential: Credential::Anonymous,
    };
    let Err(fault) = ports.network.api(&as_a_node, "/version", Request::Get).await else {
        return Ok(None);
    };
    if kube::unreachable(endpoint, &fault).code() == Code::ApiUntrusted {
        return Err(format!(
            "nodes would not trust their api_endpoint, {endpoint}, with the CA of the cluster at {server}; \
             check the kubeconfig's current context ({})",
            fault.cause()
        )
        .into());
    }
    Ok(Some(format!(
        "warning: the config's api_endpoint, {endpoint}, cannot be reached from here; make sure that {server} is the \
         same cluster"
    )))
}

/// The API server's refusals are worded for a node that joins.
fn for_an_admin(finding: Finding, admin: &ApiAccess) -> Refusal {
    if !matches!(finding.code(), Code::TokenRejected | Code::CredentialRejected) {
        return finding.into();
    }
    format!(
        "{} rejects the kubeconfig's user, who must be able to read and create Secrets in kube-system",
        admin.endpoint
    )
    .into()
}
