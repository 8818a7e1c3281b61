//! `agent cluster kubeconfig` and `agent cluster token`.

use super::{Done, Refusal, encrypted, stored_config};
use agent_clients::join_token::{self, Stored};
use agent_clients::store::Store;
use agent_model::pki::{self, Authority, Subject, Usage, kubeconfig};
use agent_model::status::timestamp;
use agent_model::store_layout::{self, CA, JOIN_TOKEN};
use agent_model::values::ApiEndpoint;
use agent_phases::control_plane::pki::{ADMINS, fetch};
use agent_ports::{ApiAccess, Condition, Ports, Secret};
use std::time::Duration;

/// The kubeconfig's rights come from a role binding, so unlike those of `system:masters` they can be taken away.
pub async fn admin_kubeconfig(
    ports: &Ports,
    store: &Store,
    user: &str,
    lifetime: Duration,
    server: Option<&ApiEndpoint>,
) -> Result<Secret, Refusal> {
    let cluster = stored_config(ports, store).await?.cluster;
    let authority = fetch(ports, store, store_layout::CLUSTER_AUTHORITY, Authority::parse).await?;
    let subject = Subject {
        lifetime,
        ..Subject::new(user, Some(ADMINS), Usage::Client)
    };
    let issued = authority.issue(&subject, None, ports.host.now())?;
    let server = (
        &**server.unwrap_or(&cluster.api_endpoint),
        authority.certificates.as_str(),
    );
    Ok(kubeconfig::self_contained(&cluster.name, user, server, &issued))
}

/// Keeps the store fit for joining the cluster behind `admin`: a fresh token, and the CA if there is none.
pub async fn refresh_token(ports: &Ports, store: &Store, admin: &ApiAccess, life: Duration) -> Done {
    let store = &encrypted(store, &stored_config(ports, store).await?);
    let theirs =
        pki::parse_ca(admin.ca.as_bytes()).map_err(|why| format!("the kubeconfig's CA cannot be used: {why}"))?;
    let mut done = Vec::new();
    if let Some(stored) = store.get(ports, CA).await? {
        let stored = pki::parse_ca(&stored).unwrap_or_default();
        if !theirs
            .split_inclusive("-----END CERTIFICATE-----\n")
            .any(|certificate| stored.contains(certificate))
        {
            return Err(format!(
                "{} is not the CA of the kubeconfig's cluster; check its current context",
                store.address(CA)
            )
            .into());
        }
    }
    let mut stored = join_token::read(ports, store, admin, life).await?;
    let verb = if matches!(stored, Stored::Fresh { .. }) {
        "kept"
    } else {
        "wrote"
    };
    if let Stored::Stale(old) = &stored {
        join_token::replace(ports, store, admin, life, old.as_deref()).await?;
        stored = join_token::read(ports, store, admin, life).await?;
    }
    if store.put_if(ports, CA, theirs.as_bytes(), Condition::Absent).await? {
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
