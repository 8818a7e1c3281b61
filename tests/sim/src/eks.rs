//! An EKS cluster, and the user data of its nodes.

use crate::cloud::Cloud;
use crate::kops::CA;
use crate::{Instance, World};
use agent_frontends::machine_facts::ECR_PROVIDER;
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
        self.iam.given.insert("eks-nodes".into(), json!({ "Statement": [statement] }));
    }
}

impl World {
    /// With the VPC CNI at work.
    pub fn eks_worker(&self, user_data: String) -> Instance {
        self.with(|state| {
            state.cluster.has_cloud_controller = true;
            state.cloud.give_eks_role();
        });
        let node = self.launch_with("eks-nodes", 'a', user_data);
        node.machine(|machine| [ADD_ONS_CONFIG, ECR_PROVIDER[0]].iter().for_each(|path| machine.write(path, "{}")));
        node
    }

    /// It has the role that `agent iam-policy` prints for `config`.
    pub fn eks_worker_by_cluster_toml(&self, config: &str) -> Instance {
        self.cloud(|cloud| {
            cloud.objects.clear();
            cloud.store("cluster.toml", config);
        });
        let node = self.eks_worker(crate::example::user_data("nodes"));
        self.cloud(|cloud| cloud.instances.get_mut(&node.id).unwrap().group = "nodes".into());
        node
    }
}
