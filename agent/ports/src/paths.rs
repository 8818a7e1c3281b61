//! Where things are on a node.

pub const BOOT_CONFIG: &str = "/etc/bootstrap-agent/agent.toml";
pub const ENVIRONMENT: &str = "/etc/default/bootstrap-agent";
pub const PROXY: &str = "/etc/bootstrap-agent/proxy.env";
pub const STATE: &str = "/var/lib/bootstrap-agent";
/// A copy of the first of [`MACHINE_IDS`] that exists, from the machine whose node this disk is.
pub const DISK_OWNER: &str = "/var/lib/bootstrap-agent/disk-owner";
/// The firmware's id differs from instance to instance. The other lasts one boot, and serves where there is no firmware.
pub const MACHINE_IDS: [&str; 2] = ["/sys/class/dmi/id/product_uuid", "/proc/sys/kernel/random/boot_id"];
pub const SOCKET: &str = "/run/bootstrap-agent/agent.sock";
pub const PAUSE: &str = "/run/bootstrap-agent/pause.json";
pub const LEAVING: &str = "/run/bootstrap-agent/leaving";
/// kOps' boot config, once its unit has handed this boot over to the agent.
pub const HAND_OVER: &str = "/run/bootstrap-agent/kube_env.yaml";
/// Where kOps keeps the variables for nodeup.
pub const KOPS_ENVIRONMENT: &str = "/etc/sysconfig/kops-configuration";
/// It exists once cloud-init has run the user data's scripts in this boot, or one of them has called `agent wait`.
pub const SCRIPTS_DONE: &str = "/run/bootstrap-agent/scripts-done";
/// nodeadm's drop-ins.
pub const NODE_CONFIGS: &str = "/etc/eks/nodeadm.d";
/// Manifests that must not outlast the boot. Links lead here.
pub const RUNTIME_MANIFESTS: &str = "/run/bootstrap-agent/manifests";
/// Written by `agent prepare-image`.
pub const PROGRAM_ANSWERS: &str = "/var/cache/bootstrap-agent/programs.json";
/// A directory for each download.
pub const BINARIES: &str = "/opt/bootstrap-agent";
pub const INSTANCE_STORE: &str = "/mnt/instance-store";

pub const CONTAINERD_CONFIG: &str = "/etc/containerd/config.toml";
pub const CONTAINERD_SOCKET: &str = "/run/containerd/containerd.sock";
pub const CONTAINERD_DATA: &str = "/var/lib/containerd";
pub const REGISTRY_HOSTS: &str = "/etc/containerd/certs.d";
pub const UNITS: &str = "/etc/systemd/system";
/// systemd's own search path, so that the agent finds the program that a unit would.
pub const PROGRAMS: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
pub const CNI_PLUGINS: &str = "/opt/cni/bin";
/// The second is Debian's.
pub const CNI_PLUGIN_DIRECTORIES: [&str; 2] = [CNI_PLUGINS, "/usr/lib/cni"];
pub const CNI_DIR: &str = "/etc/cni/net.d";
pub const CNI_CONFIG: &str = "/etc/cni/net.d/10-bootstrap-agent.conflist";

// kubeadm's layout, so that its tools and runbooks apply.
pub const CLUSTER_CA: &str = "/etc/kubernetes/pki/ca.crt";
/// The one certificate of that bundle whose key signs.
pub const SIGNING_CERTIFICATE: &str = "/etc/kubernetes/pki/ca-signer.crt";
pub const PKI: &str = "/etc/kubernetes/pki";
pub const BOOTSTRAP_KUBECONFIG: &str = "/etc/kubernetes/bootstrap-kubelet.conf";
pub const KUBECONFIG: &str = "/etc/kubernetes/kubelet.conf";
pub const KUBELET_DATA: &str = "/var/lib/kubelet";
pub const CREDENTIAL_PROVIDERS: &str = "/etc/kubernetes/credential-providers.yaml";
pub const KUBELET_CONFIG: &str = "/var/lib/kubelet/config.yaml";
pub const KUBELET_PKI: &str = "/var/lib/kubelet/pki";
pub const KUBELET_CERTIFICATE: &str = "/var/lib/kubelet/pki/kubelet-client-current.pem";
/// The key and certificate with which kubelet serves, unless it is given others. They are self-signed.
pub const KUBELET_SERVING_PAIR: [&str; 2] = ["/var/lib/kubelet/pki/kubelet.key", "/var/lib/kubelet/pki/kubelet.crt"];
pub const STATIC_PODS: &str = "/etc/kubernetes/manifests";
/// `.crt` and `.key`: kubelet's client certificate, where the agent gets that.
pub const KUBELET_OWN_PAIR: &str = "/var/lib/kubelet/pki/kubelet-client-own";
/// The same for its serving certificate.
pub const KUBELET_OWN_SERVING_PAIR: &str = "/var/lib/kubelet/pki/kubelet-server-own";
/// The agent's way into its own API server.
pub const AGENT_KUBECONFIG: &str = "/etc/kubernetes/bootstrap-agent.conf";
/// kubeadm's credential that no role binding limits.
pub const SUPER_ADMIN_KUBECONFIG: &str = "/etc/kubernetes/super-admin.conf";
/// Not a name that a user's own file would have.
pub const ENCRYPTION_CONFIG: &str = "/etc/kubernetes/pki/bootstrap-agent-encryption.yaml";
pub const KUBEADM_CONFIG: &str = "/etc/kubernetes/kubeadm.yaml";
/// `/etc/hosts` in the pods of etcd and the API server.
pub const ETCD_HOSTS: &str = "/etc/kubernetes/etcd-hosts";
pub const POD_LOGS: &str = "/var/log/pods";

pub const HOSTS: &str = "/etc/hosts";
pub const RESOLV_CONF: &str = "/etc/resolv.conf";
pub const RESOLVED_UPSTREAMS: &str = "/run/systemd/resolve/resolv.conf";

/// Where kOps mounts an etcd volume, and so where the agent does.
pub fn mount_point(volume: &crate::names::VolumeId) -> String {
    format!("/mnt/master-{volume}")
}

/// The link by which a unit is usually enabled.
pub fn boot_link(unit: &str) -> String {
    format!("{UNITS}/multi-user.target.wants/{unit}")
}

/// The absolute path that `path` leads to from the root, with no `.`, `..` or empty part. Links are not followed.
pub fn normalised(path: &str) -> String {
    let mut parts = Vec::new();
    for part in path.split('/') {
        match part {
            "" | "." => {}
            ".." => _ = parts.pop(),
            _ => parts.push(part),
        }
    }
    format!("/{}", parts.join("/"))
}
