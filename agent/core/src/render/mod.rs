//! From a node's description to its files. Pure: the phases and `agent render` call the same functions.

pub mod cni;
pub mod containerd;
pub mod etcd;
pub mod host;
pub mod kubeadm;
pub mod kubelet;
pub mod offline;
mod unit;

pub use unit::Service;
pub(crate) use unit::environment;
pub use unit::quote;

use crate::node::StaticPod;
use crate::ports::Content;
use serde_json::Value;

const NOTICE: &str = "# Written by bootstrap-agent, which undoes edits. Change cluster.toml instead.\n";

/// On a static pod: a digest of what it reads only at start.
const INPUTS_ANNOTATION: &str = "bootstrap-agent/inputs";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct File {
    pub path: String,
    pub content: Content,
}

impl File {
    pub fn new(path: impl Into<String>, content: Content) -> Self {
        Self { path: path.into(), content }
    }

    /// A file in a format whose comments begin with `#`.
    fn commented(path: impl Into<String>, text: impl std::fmt::Display) -> Self {
        Self::new(path, Content::public(format!("{NOTICE}{text}")))
    }
}

/// kubelet restarts the pod when `inputs` changes.
pub fn static_pod(pod: &StaticPod, inputs: Option<&str>) -> File {
    let mut manifest = pod.manifest.clone();
    if let Some(inputs) = inputs {
        merge(&mut manifest, serde_json::json!({ "metadata": { "annotations": { INPUTS_ANNOTATION: inputs } } }));
    }
    File::new(&pod.path, Content::public(crate::yaml::write(&manifest)))
}

/// Lays `over` on `base`. Objects merge; anything else, lists included, is replaced.
pub fn merge(base: &mut Value, over: Value) {
    match (base, over) {
        (Value::Object(base), Value::Object(over)) => {
            over.into_iter().for_each(|(key, value)| merge(base.entry(key).or_insert(Value::Null), value));
        }
        (base, over) => *base = over,
    }
}
