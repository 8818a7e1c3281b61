//! The credentials that the phase `pki` hands to later ones.

use agent_clients::etcd::client::Client;
use agent_model::pki::{Authority, EncryptionKeys};
use agent_ports::ApiAccess;
use agent_ports::names::Label;
use std::collections::BTreeMap;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Keys {
    /// Each etcd cluster's CA, and a client that has yet to be given an address.
    pub etcd: BTreeMap<Label, (Authority, Client)>,
    pub cluster_authority: Option<Authority>,
    pub encryption: Option<EncryptionKeys>,
    /// `agent` and `kubelet` both lead to this node's own API server.
    pub agent: Option<ApiAccess>,
    pub kubelet: Option<ApiAccess>,
    /// By component, what it reads only at start, or a digest of that.
    pub read_at_start: BTreeMap<&'static str, String>,
}
