//! What a front end hands over whole, because another tool's layout must be kept.

use crate::file::File;
use crate::pki::{Holder, Wanted};
use crate::store_layout::StoreUrl;
use crate::values::Binary;
use agent_ports::names::Label;
use agent_ports::{Filesystem, PackageManager};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// A service's files, and the lines for the `[Service]` section of the agent's drop-in.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Given {
    pub files: Vec<File>,
    pub settings: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Packages {
    pub manager: PackageManager,
    pub names: Vec<String>,
}

/// A disk that came with the instance.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceMount {
    pub device: Device,
    pub path: String,
    pub filesystem: Filesystem,
    pub options: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Device {
    Named(String),
    /// Each gets a folder of the path, numbered from 1.
    EachInstanceStore,
}

/// An image that no registry has under the name by which pods ask for it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Preload {
    Archive { image: Option<String>, download: Binary },
    Alias { image: String, of: String },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Credentials {
    /// Those that the node signs for itself.
    pub signed_here: Vec<Wanted>,
    pub enrolment: Option<Enrolment>,
    /// The path of the one with which kubelet logs in.
    pub kubelet: String,
}

/// Certificates that a server signs for an instance that proves who it is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Enrolment {
    pub controller: Controller,
    /// For each CA, the id of the key that must sign.
    pub signers: BTreeMap<String, String>,
    /// By the server's name for each certificate.
    pub holders: BTreeMap<String, Holder>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StaticPod {
    pub path: String,
    pub manifest: serde_json::Value,
}

/// Another program runs etcd on the slot's volumes, and the node's role is that program's: it may not tag or detach.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostedEtcd {
    /// By etcd cluster.
    pub managers: BTreeMap<Label, EtcdManager>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EtcdManager {
    pub pod: String,
    pub manifest: File,
    /// Where the role may write, and so where the volume's marks are.
    pub marks: StoreUrl,
}

/// The job that protokube does on a control plane up to kOps 1.35.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Protokube {
    /// The addresses of the channels of add-ons, in the order in which they are applied.
    pub channels: Vec<String>,
    /// The program that applies one.
    pub program: &'static str,
    pub environment: Vec<(String, String)>,
    /// The path of the one among the node's credentials that may do all this.
    pub kubeconfig: &'static str,
    /// Those that the Node must have, each with an empty value.
    pub labels: &'static [&'static str],
}

/// kops-controller.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Controller {
    pub servers: Vec<String>,
    /// The name in their certificate, where they are given by address.
    pub certified_name: Option<String>,
    pub ca: String,
}
