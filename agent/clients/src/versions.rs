//! Which versions of Kubernetes the cluster runs, kept in the store so that an upgrade can be judged with no API server.

use crate::store::Store;
use agent_model::finding::{Code, Finding};
use agent_ports::Ports;
use agent_ports::names::Version;
use serde::{Deserialize, Serialize};

pub const KEY: &str = "versions.json";
const FORMAT: u32 = 1;

/// This is a stored format.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Running {
    format: u32,
    /// The version that the whole control plane has reached, add-ons included.
    pub control_plane: Version,
    pub oldest_kubelet: Version,
}

impl Running {
    pub fn new(control_plane: Version, oldest_kubelet: Version) -> Self {
        Self {
            format: FORMAT,
            control_plane,
            oldest_kubelet,
        }
    }

    /// `None` also for an object that makes no sense, which the control plane then writes anew.
    pub async fn read(ports: &Ports, store: &Store) -> Result<Option<Self>, Finding> {
        Ok(store
            .get(ports, KEY)
            .await?
            .and_then(|bytes| serde_json::from_slice(&bytes).ok()))
    }

    /// Why an API server of this version must not join, if it must not.
    pub fn objection(&self, version: Version) -> Option<Finding> {
        let Self {
            control_plane,
            oldest_kubelet,
            ..
        } = self;
        let (summary, fix) = if version.minor.abs_diff(control_plane.minor) > 1 {
            (
                format!("Kubernetes {version} is more than one minor version from the control plane's {control_plane}"),
                "Go one minor version at a time, and replace every control-plane node before the next.",
            )
        } else if version.minor > control_plane.minor && version.minor.saturating_sub(oldest_kubelet.minor) > 3 {
            (
                format!(
                    "Kubernetes {version} is more than three minor versions ahead of the oldest kubelet, {oldest_kubelet}"
                ),
                "Replace the oldest workers first.",
            )
        } else {
            return None;
        };
        let fix = format!("{fix} If the store's {KEY} disagrees with `kubectl get nodes`, delete it.");
        Some(Finding::new(Code::VersionSkew, summary).fixed_by(fix))
    }
}
