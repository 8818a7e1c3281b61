//! A real etcd, API server and controller manager on the host, with kubeadm's certificates, token and RBAC.

use crate::harness::addresses::GATEWAY;
use crate::harness::place::Place;
use crate::harness::process::{Daemon, Run, command, eventually};
use crate::harness::setup::KUBERNETES;
use agent_sim::example;
use anyhow::Result;
use std::cell::RefCell;
use std::fs;
use std::path::Path;

pub struct ControlPlane {
    api: RefCell<Option<Daemon>>,
    _daemons: [Daemon; 2],
}

fn kubeadm_config(pki: &Path) -> String {
    let (name, token, kops) = (
        example::record("api"),
        example::TOKEN,
        crate::harness::addresses::KOPS_CLUSTER,
    );
    format!(
        "apiVersion: kubeadm.k8s.io/v1beta4\nkind: InitConfiguration\n\
         bootstrapTokens: [{{token: {token}}}]\n\
         localAPIEndpoint: {{advertiseAddress: {GATEWAY}}}\n\
         nodeRegistration: {{name: lab, criSocket: 'unix:///nonexistent'}}\n\
         ---\napiVersion: kubeadm.k8s.io/v1beta4\nkind: ClusterConfiguration\n\
         kubernetesVersion: v{KUBERNETES}\nencryptionAlgorithm: ECDSA-P256\ncertificatesDir: {pki:?}\n\
         apiServer: {{certSANs: [{name}, api.internal.{kops}]}}\n\
         networking: {{serviceSubnet: 100.64.0.0/13, podSubnet: 100.96.0.0/11}}\n"
    )
}

fn api_server(place: &Place, version: &str, more_flags: &str) -> Result<Daemon> {
    let api_flags = format!(
        "--advertise-address={GATEWAY} --etcd-servers=http://127.0.0.1:2379 --service-cluster-ip-range=100.64.0.0/13 \
             --authorization-mode=Node,RBAC --enable-admission-plugins=NodeRestriction --enable-bootstrap-token-auth \
             --allow-privileged --client-ca-file=pki/ca.crt --tls-cert-file=pki/apiserver.crt --tls-private-key-file=pki/apiserver.key \
             --kubelet-client-certificate=pki/apiserver-kubelet-client.crt --kubelet-client-key=pki/apiserver-kubelet-client.key \
             --kubelet-preferred-address-types=InternalIP --service-account-issuer=https://kubernetes.default.svc \
             --service-account-key-file=pki/sa.pub --service-account-signing-key-file=pki/sa.key {more_flags}"
    );
    let mut server = command(place.cache.kubernetes_of(version, "kube-apiserver"), &api_flags);
    let server = server
        .current_dir(&place.directory)
        .daemon(&place.path("kube-apiserver.log"))?;
    eventually(180, "the API server", || place.kubectl("get --raw /readyz").text())?;
    Ok(server)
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
        fs::write(place.path("kubeadm.yaml"), kubeadm_config(&place.path("pki")))?;
        kubeadm("certs all")?;
        kubeadm("kubeconfig super-admin --kubeconfig-dir .")?;
        kubeadm("kubeconfig controller-manager --kubeconfig-dir .")?;

        let etcd = place
            .tool("etcd --data-dir /run/etcd --unsafe-no-fsync --log-level warn")
            .daemon(&place.path("etcd.log"))?;
        let api = RefCell::new(Some(api_server(place, KUBERNETES, "")?));
        let manager_flags = "--kubeconfig=controller-manager.conf --leader-elect=false --secure-port=0 --use-service-account-credentials \
             --controllers=*,bootstrapsigner,tokencleaner --allocate-node-cidrs --cluster-cidr=100.96.0.0/11 \
             --cluster-signing-cert-file=pki/ca.crt --cluster-signing-key-file=pki/ca.key --root-ca-file=pki/ca.crt \
             --service-account-private-key-file=pki/sa.key";
        let manager =
            program("kube-controller-manager", manager_flags).daemon(&place.path("kube-controller-manager.log"))?;
        kubeadm("bootstrap-token --kubeconfig super-admin.conf")?;
        // What a joining node reads must name its own directories, not ours.
        fs::write(
            place.path("kubeadm.yaml"),
            kubeadm_config(Path::new("/etc/kubernetes/pki")),
        )?;
        kubeadm("upload-config all --kubeconfig super-admin.conf")?;

        Ok((
            Self {
                api,
                _daemons: [manager, etcd],
            },
            fs::read_to_string(place.path("pki/ca.crt"))?,
        ))
    }

    pub fn restart_api_server(&self, place: &Place, version: &str, more_flags: &str) -> Result<()> {
        // The controller manager exits if the API server goes while it starts.
        eventually(180, "the controller manager", || {
            place.kubectl("get serviceaccount default").text()
        })?;
        self.api.take();
        self.api.replace(Some(api_server(place, version, more_flags)?));
        Ok(())
    }
}
