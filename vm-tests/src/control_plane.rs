//! A real etcd, API server and controller manager on the host, with kubeadm's certificates, token and RBAC.

use crate::lab::{GATEWAY, Place};
use crate::process::{Daemon, Run, command, eventually};
use crate::setup::KUBERNETES;
use agent_sim::example;
use anyhow::Result;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

pub struct ControlPlane {
    kubectl: PathBuf,
    directory: PathBuf,
    _daemons: [Daemon; 3],
}

fn kubeadm_config(place: &Place) -> String {
    let (name, token, pki) = (example::record("api"), example::TOKEN, place.path("pki"));
    format!(
        "apiVersion: kubeadm.k8s.io/v1beta4\nkind: InitConfiguration\n\
         bootstrapTokens: [{{token: {token}}}]\n\
         localAPIEndpoint: {{advertiseAddress: {GATEWAY}}}\n\
         nodeRegistration: {{name: lab, criSocket: 'unix:///nonexistent'}}\n\
         ---\napiVersion: kubeadm.k8s.io/v1beta4\nkind: ClusterConfiguration\n\
         kubernetesVersion: v{KUBERNETES}\nencryptionAlgorithm: ECDSA-P256\ncertificatesDir: {pki:?}\n\
         apiServer: {{certSANs: [{name}]}}\n\
         networking: {{serviceSubnet: 100.64.0.0/13, podSubnet: 100.96.0.0/11}}\n"
    )
}

impl ControlPlane {
    /// Also returns the cluster's CA.
    pub fn start(place: &Place) -> Result<(Self, String)> {
        let program = |name: &str, words: &str| {
            let mut program = command(place.cache.kubernetes(name), words);
            program.current_dir(&place.directory);
            program
        };
        let kubeadm = |phase: &str| program("kubeadm", &format!("init phase {phase} --config kubeadm.yaml")).text();
        fs::write(place.path("kubeadm.yaml"), kubeadm_config(place))?;
        kubeadm("certs all")?;
        kubeadm("kubeconfig super-admin --kubeconfig-dir .")?;
        kubeadm("kubeconfig controller-manager --kubeconfig-dir .")?;

        let etcd = place.tool("etcd --data-dir /run/etcd --unsafe-no-fsync --log-level warn").daemon(&place.path("etcd.log"))?;
        let api_flags = format!(
            "--advertise-address={GATEWAY} --etcd-servers=http://127.0.0.1:2379 --service-cluster-ip-range=100.64.0.0/13 \
             --authorization-mode=Node,RBAC --enable-admission-plugins=NodeRestriction --enable-bootstrap-token-auth \
             --allow-privileged --client-ca-file=pki/ca.crt --tls-cert-file=pki/apiserver.crt --tls-private-key-file=pki/apiserver.key \
             --kubelet-client-certificate=pki/apiserver-kubelet-client.crt --kubelet-client-key=pki/apiserver-kubelet-client.key \
             --kubelet-preferred-address-types=InternalIP --service-account-issuer=https://kubernetes.default.svc \
             --service-account-key-file=pki/sa.pub --service-account-signing-key-file=pki/sa.key"
        );
        let api = program("kube-apiserver", &api_flags).daemon(&place.path("kube-apiserver.log"))?;
        let is_ready = || program("kubectl", "--kubeconfig super-admin.conf --cache-dir kubectl get --raw /readyz").text();
        eventually(180, "the API server", is_ready)?;
        let manager_flags = "--kubeconfig=controller-manager.conf --leader-elect=false --secure-port=0 --use-service-account-credentials \
             --controllers=*,bootstrapsigner,tokencleaner --allocate-node-cidrs --cluster-cidr=100.96.0.0/11 \
             --cluster-signing-cert-file=pki/ca.crt --cluster-signing-key-file=pki/ca.key --root-ca-file=pki/ca.crt \
             --service-account-private-key-file=pki/sa.key";
        let manager = program("kube-controller-manager", manager_flags).daemon(&place.path("kube-controller-manager.log"))?;
        kubeadm("bootstrap-token --kubeconfig super-admin.conf")?;
        kubeadm("upload-config all --kubeconfig super-admin.conf")?;

        let it = Self { kubectl: place.cache.kubernetes("kubectl"), directory: place.directory.clone(), _daemons: [manager, api, etcd] };
        Ok((it, fs::read_to_string(place.path("pki/ca.crt"))?))
    }

    pub fn kubectl(&self, words: &str) -> Command {
        let mut kubectl = command(&self.kubectl, &format!("--kubeconfig super-admin.conf --cache-dir kubectl {words}"));
        kubectl.current_dir(&self.directory);
        kubectl
    }
}
