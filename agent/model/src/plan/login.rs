//! How kubelet proves to the API server who it is.

use crate::pki::{Holder, Wanted};
use crate::values::ApiEndpoint;
use agent_ports::ApiAccess;
use agent_ports::names::GroupName;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Login {
    /// kubelet has no API server, and runs only static pods.
    Standalone,
    /// kubelet logs in with the join token from the store, for which it gets a certificate.
    BootstrapToken(ApiEndpoint),
    /// kubelet logs in with a certificate that the control plane signs for this instance, a member of this group.
    Proof(ApiEndpoint, GroupName),
    /// kubelet logs in with a certificate that this node, a control plane, signs with the cluster's CA.
    OwnCa(ApiEndpoint),
    /// kubelet logs in with one of the certificates that the plan lists, as on kOps.
    Certificates(ApiEndpoint, Credentials),
    /// kubelet logs in with the instance's IAM role, as on EKS.
    Iam(ApiEndpoint, ApiAccess),
}

impl Login {
    pub fn endpoint(&self) -> Option<&ApiEndpoint> {
        match self {
            Self::Standalone => None,
            Self::BootstrapToken(endpoint)
            | Self::Proof(endpoint, _)
            | Self::OwnCa(endpoint)
            | Self::Certificates(endpoint, _)
            | Self::Iam(endpoint, _) => Some(endpoint),
        }
    }

    pub fn certificates(&self) -> Option<&Credentials> {
        if let Self::Certificates(_, credentials) = self {
            Some(credentials)
        } else {
            None
        }
    }

    pub fn iam_access(&self) -> Option<&ApiAccess> {
        if let Self::Iam(_, access) = self {
            Some(access)
        } else {
            None
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Credentials {
    /// The certificates that the node signs for itself.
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

/// kops-controller.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Controller {
    pub servers: Vec<String>,
    /// The name in their certificate, where they are given by address.
    pub certified_name: Option<String>,
    pub ca: String,
}
