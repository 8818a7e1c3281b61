//! Launching the nodes of an EKS cluster.

use crate::eks::*;
use crate::{Instance, World};

impl World {
    /// With the VPC CNI at work.
    pub fn eks_worker(&self, user_data: String) -> Instance {
        self.with(|state| {
            state.cluster.has_cloud_controller = true;
            state.cloud.give_eks_role();
        });
        let node = self.launch_with("eks-nodes", 'a', user_data);
        node.machine(|machine| {
            [
                ADD_ONS_CONFIG,
                "/etc/eks/image-credential-provider/ecr-credential-provider",
            ]
            .iter()
            .for_each(|path| machine.write(path, "{}"))
        });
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
