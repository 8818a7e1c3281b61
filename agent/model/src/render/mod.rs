//! From a node's description to its files. Pure: the phases and `agent render` call the same functions.

pub mod cni;
pub mod containerd;
pub mod etcd;
pub mod host;
pub mod kubeadm;
pub mod kubelet;
mod unit;

pub use unit::Service;
pub use unit::environment;
pub use unit::quote;

use crate::file::File;
use crate::json::merge;
use crate::plan::StaticPod;
use agent_ports::Content;

/// On a static pod: a digest of what it reads only at start.
const INPUTS_ANNOTATION: &str = "bootstrap-agent/inputs";

/// kubelet restarts the pod when `inputs` changes.
pub fn static_pod(pod: &StaticPod, inputs: Option<&str>) -> File {
    let mut manifest = pod.manifest.clone();
    if let Some(inputs) = inputs {
        merge(
            &mut manifest,
            serde_json::json!({ "metadata": { "annotations": { INPUTS_ANNOTATION: inputs } } }),
        );
    }
    File::new(&pod.path, Content::public(crate::yaml::write(&manifest)))
}
