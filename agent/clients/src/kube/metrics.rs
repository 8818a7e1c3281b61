//! What an API server's metrics say of its clients.

use super::client::{any_reply, judge};
use agent_model::finding::Finding;
use agent_ports::{ApiAccess, Ports, Request};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct DeprecatedApi {
    /// Such as `batch/v1beta1 cronjobs`.
    pub name: String,
    /// The minor version of Kubernetes that no longer has it.
    pub removed_in: u32,
}

/// Those that are to be removed, and that someone has asked this API server for since it started.
pub async fn deprecated_apis_in_use(ports: &Ports, access: &ApiAccess) -> Result<Vec<DeprecatedApi>, Finding> {
    let reply = any_reply(ports, access, "/metrics", Request::Get).await?;
    let body = judge(access, "/metrics", Request::Get, reply)?.map(|reply| reply.body);
    Ok(String::from_utf8_lossy(&body.unwrap_or_default())
        .lines()
        .filter_map(deprecated_api)
        .collect())
}

fn deprecated_api(line: &str) -> Option<DeprecatedApi> {
    let labels = line.strip_prefix("apiserver_requested_deprecated_apis{")?;
    let label = |name: &str| {
        let quoted = labels
            .split(',')
            .find_map(|pair| pair.strip_prefix(name)?.strip_prefix("=\""))?;
        quoted.split('"').next()
    };
    let version = format!("{}/{}", label("group")?, label("version")?);
    Some(DeprecatedApi {
        name: format!("{} {}", version.trim_start_matches('/'), label("resource")?),
        removed_in: label("removed_release")?.strip_prefix("1.")?.parse().ok()?,
    })
}

#[test]
fn only_an_api_with_a_release_of_removal_counts() {
    let line = |release: &str| {
        let labels = format!(
            r#"group="batch",removed_release="{release}",resource="cronjobs",subresource="",version="v1beta1""#
        );
        deprecated_api(&format!("apiserver_requested_deprecated_apis{{{labels}}} 1"))
    };
    let found = line("1.25").unwrap();
    assert_eq!((&*found.name, found.removed_in), ("batch/v1beta1 cronjobs", 25));
    assert_eq!(line(""), None);
}
