//! An EKS cluster, and the user data of its nodes.

use crate::cloud::Cloud;
use crate::kops::CA;
use base64::prelude::*;
use serde_json::json;

pub const NAME: &str = "Demo_1";
pub const ADD_ONS_CONFIG: &str = "/etc/cni/net.d/10-aws.conflist";

/// What the cluster takes a node's role for.
#[derive(Clone, Copy, PartialEq)]
pub enum Mapping {
    Nobody,
    SomeoneElse,
    Node,
}

pub fn ca() -> String {
    BASE64_STANDARD.encode(&CA.certificates)
}

/// `more` is further lines of `spec`.
pub fn node_config(more: &str) -> String {
    let cluster = json!({ "name": NAME, "apiServerEndpoint": "https://a1.eks.example.com", "certificateAuthority": ca(), "cidr": "10.100.0.0/16" });
    format!("apiVersion: node.eks.aws/v1alpha1\nkind: NodeConfig\nspec:\n  cluster: {cluster}\n  {more}\n")
}

/// A config for the group `nodes`, whose table `more` continues.
pub fn cluster_toml(more: &str) -> String {
    format!(
        "version = 1\ncni.mode = 'daemonset'\neks = {{ name = '{NAME}', certificate_authority = '{}' }}\n\
         [cluster]\nname = 'demo.example.com'\nkubernetes_version = '1.34.3'\n\
         api_endpoint = 'https://a1.eks.example.com'\nservice_cidr = '10.100.0.0/16'\n\
         [groups.nodes]\nrole = 'worker'\n{more}",
        ca()
    )
}

impl Cloud {
    /// The part of AmazonEKSWorkerNodePolicy that the agent uses.
    pub fn give_eks_role(&mut self) {
        let statement = json!({ "Effect": "Allow", "Action": ["ec2:DescribeInstances", "ec2:DescribeInstanceTypes"], "Resource": "*" });
        self.iam
            .given
            .insert("eks-nodes".into(), json!({ "Statement": [statement] }));
    }
}
