//! The credentials that the phase `pki` hands to later ones.

use agent_clients::etcd::client::Client;
use agent_model::pki::Authority;
use agent_ports::ApiAccess;
use agent_ports::names::Label;
use std::collections::BTreeMap;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Keys {
    /// Each etcd cluster's CA, and a client that has yet to be given an address.
    pub etcd: BTreeMap<Label, (Authority, Client)>,
    /// `admin` and `kubelet` both lead to this node's own API server.
    pub admin: Option<ApiAccess>,
    pub kubelet: Option<ApiAccess>,
    /// By component, the certificate in a kubeconfig that it reads only at start.
    pub read_at_start: BTreeMap<&'static str, String>,
}
