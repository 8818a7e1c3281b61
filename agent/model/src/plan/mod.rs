//! The description of one node. A front end makes it from what users write; phases see nothing else.

mod given;

pub use given::*;

use crate::file::File;
use crate::store_layout::StoreUrl;
use crate::text::sha256_hex;
use crate::values::{ApiEndpoint, Backups, Binary, Conflist, DataVolume, Reporting, Visibility};
use agent_ports::names::{DnsName, InstanceId, Label, Version, ZoneId};
use agent_ports::{ApiAccess, Content, Filesystem, Secret, Stripes, paths};
use ipnet::IpNet;
use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// What the metadata service says about this instance.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Instance {
    pub id: InstanceId,
    pub instance_type: Option<String>,
    pub region: String,
    pub zone: String,
    pub ipv4: Option<Ipv4Addr>,
    pub ipv6: Option<Ipv6Addr>,
    /// It can change while the instance runs.
    pub public_ipv4: Option<Ipv4Addr>,
    pub account: Option<String>,
    pub vpc: Option<String>,
    pub role: Option<String>,
}

impl Instance {
    pub fn addresses(&self) -> Vec<IpAddr> {
        self.ipv4.map(IpAddr::from).into_iter().chain(self.ipv6.map(IpAddr::from)).collect()
    }

    /// As EC2 forms it. Never the hostname, which custom DHCP options change.
    pub fn private_dns_name(&self) -> String {
        let region = &self.region;
        let domain = if region == "us-east-1" { "ec2.internal".into() } else { format!("{region}.compute.internal") };
        match self.ipv4 {
            Some(ip) => format!("ip-{}.{domain}", ip.to_string().replace('.', "-")),
            None => format!("{}.{domain}", self.id),
        }
    }
}

/// The engine starts a phase over whenever its input differs, so this must be `Eq`: a NaN would differ for ever.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Node {
    pub name: String,
    pub cluster: DnsName,
    pub instance: Instance,
    pub store: StoreUrl,
    /// The key with which the node writes to it, if not with the bucket's own.
    pub store_kms_key: Option<String>,
    pub etcd: Option<EtcdSpec>,
    pub quorum: Option<QuorumSpec>,
    pub control_plane: Option<ControlPlaneSpec>,
    pub dns: Option<DnsSpec>,
    pub host: HostSpec,
    pub runtime: RuntimeSpec,
    pub cni: CniSpec,
    pub kubelet: KubeletSpec,
    /// `None` for a standalone kubelet.
    pub api: Option<ApiEndpoint>,
    /// The ranges within which VPC routes lead to pods.
    pub routed_pods: Vec<IpNet>,
    pub reporting: Reporting,
    pub hooks: Hooks,
    /// To be pulled while it waits in a warm pool.
    pub images: Vec<String>,
    pub binaries: BTreeMap<String, Binary>,
    pub extras: Extras,
    pub data_volumes: Vec<DataVolume>,
    /// containerd and kubelet keep their data on instance store, if there is any.
    pub instance_store: Option<InstanceStore>,
    /// For containerd and kubelet.
    pub proxy: Option<ProxySpec>,
    pub device_mounts: Vec<DeviceMount>,
    pub packages: Option<Packages>,
    pub preloads: Vec<Preload>,
    pub needs_ipv6_prefix: bool,
    /// With neither of these two, kubelet has kubeadm's kind of credentials.
    pub credentials: Option<Credentials>,
    pub iam_access: Option<ApiAccess>,
    pub static_pods: Vec<StaticPod>,
    pub hosted_etcd: Option<HostedEtcd>,
    pub protokube: Option<Protokube>,
    /// Those that the config needs of the image, since nothing installs them.
    pub needed_programs: Vec<&'static str>,
    /// What the config asks for and the agent does not do. Any of these refuses a config that the node has not saved yet.
    pub omissions: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InstanceStore {
    pub path: String,
    pub stripes: Stripes,
    pub filesystem: Filesystem,
    /// The directories that move onto it.
    pub moved: Vec<&'static str>,
}

/// The names of Auto Scaling's lifecycle hooks.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Hooks {
    pub launch: Option<String>,
    pub termination: Option<String>,
    /// The group's name, where the role may do nothing but complete the launch hook.
    pub unseen_group: Option<String>,
}

/// What is there only for as long as the config asks for it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Extras {
    /// Those of units included.
    pub files: Vec<File>,
    /// The units to enable and start, by name.
    pub units: BTreeMap<String, ExtraUnit>,
    /// Those to stop and disable.
    pub unwanted_units: Vec<String>,
}

impl Extras {
    pub fn add_file(&mut self, path: impl Into<String>, text: impl Into<Vec<u8>>) {
        self.files.push(File::new(path, Content::public(text)));
    }

    /// A unit that runs to its end once, and again whenever it or `inputs` changes.
    pub fn add_job(&mut self, name: &str, text: &str, inputs: &str) -> &mut ExtraUnit {
        self.add_file(format!("{}/{name}", paths::UNITS), text);
        let digest = sha256_hex(format!("{text}{inputs}"));
        self.units.entry(name.into()).or_insert(ExtraUnit { digest, is_oneshot: true, ..ExtraUnit::default() })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ExtraUnit {
    /// Of its file and its drop-ins.
    pub digest: String,
    /// It has done its work when it has ended.
    pub is_oneshot: bool,
    /// systemd does not start it at boot, so the agent must.
    pub runs_each_boot: bool,
    pub precedes_kubelet: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProxySpec {
    /// It may hold a password.
    pub url: Secret,
    pub exceptions: Vec<String>,
}

/// The slots of which this node must hold one.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct EtcdSpec {
    /// Each member's volumes. The first is the lock.
    pub slots: BTreeMap<Label, Vec<VolumeSpec>>,
    /// A volume without all of these is not the cluster's.
    pub required_tags: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VolumeSpec {
    pub etcd_cluster: Label,
    pub filesystem: Filesystem,
    /// The name that goes with the volume.
    pub record: DnsName,
}

/// The etcd clusters that the agent runs, and that this node is a member or a client of.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct QuorumSpec {
    /// `main` first.
    pub clusters: Vec<EtcdCluster>,
    pub backups: Backups,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EtcdCluster {
    pub name: Label,
    /// They count only until the cluster is founded.
    pub founders: Vec<Label>,
    pub filesystem: Filesystem,
    pub image: String,
    pub settings: serde_json::Value,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ControlPlaneSpec {
    pub version: Version,
    /// Where everyone else finds the API.
    pub shared_endpoint: ApiEndpoint,
    pub port: u16,
    pub address: IpAddr,
    /// The names and addresses in the API server's certificate.
    pub names: Vec<String>,
    /// kubeadm's `ClusterConfiguration`, but for `etcd`.
    pub kubeadm: serde_json::Value,
    /// Routes and the Nodes of terminated instances are then that controller's business.
    pub has_cloud_controller: bool,
}

impl ControlPlaneSpec {
    pub fn own_endpoint(&self) -> ApiEndpoint {
        ApiEndpoint::on_loopback(self.port)
    }
}

/// A name that every API server shares.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ApiRecord {
    pub name: DnsName,
    /// It gets the instance's public address, if there is one.
    pub public: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DnsSpec {
    pub zone: ZoneChoice,
    pub ttl: u32,
    /// The node's own name, if it publishes one. A member's names come with its slot.
    pub node_record: Option<DnsName>,
    pub api_records: Vec<ApiRecord>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ZoneChoice {
    Id(ZoneId),
    Named(DnsName, Option<Visibility>),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HostSpec {
    pub modules: Vec<String>,
    pub sysctls: BTreeMap<String, String>,
    /// Set only where the kernel's value is lower or empty, so that the image's or a script's higher one stays.
    pub sysctl_floors: BTreeMap<String, String>,
    pub swap_allowed: bool,
    pub cgroup_v1_allowed: bool,
    /// The user chose kubelet's `resolvConf`, so the agent need not.
    pub resolver_given: bool,
    /// In place of the agent's own. As with `sysctl --system`, a key that the kernel lacks is then passed over.
    pub sysctl_file: Option<File>,
    /// Names for `/etc/hosts`.
    pub hosts: BTreeMap<String, Vec<IpAddr>>,
}

impl HostSpec {
    /// What a kubelet with this config needs.
    pub fn for_kubelet(config: &serde_json::Value, version: Version, has_ipv6: bool) -> Self {
        let mut sysctls = vec![
            ("net.ipv4.ip_forward", "1"),
            ("net.bridge.bridge-nf-call-iptables", "1"),
            ("net.bridge.bridge-nf-call-ip6tables", "1"),
        ];
        sysctls.extend(has_ipv6.then_some(("net.ipv6.conf.all.forwarding", "1")));
        if config["protectKernelDefaults"] == true {
            // kubelet then exits unless it finds these, where it would otherwise set them.
            sysctls.extend([("vm.overcommit_memory", "1"), ("kernel.panic", "10"), ("kernel.panic_on_oops", "1")]);
        }
        Self {
            modules: vec!["overlay".into(), "br_netfilter".into()],
            sysctls: sysctls.into_iter().map(|(key, value)| (key.into(), value.into())).collect(),
            swap_allowed: config["failSwapOn"] == false,
            cgroup_v1_allowed: version.minor < 35 || config["failCgroupV1"] == false,
            resolver_given: config.get("resolvConf").is_some(),
            ..Self::default()
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RuntimeSpec {
    pub socket: String,
    pub systemd_cgroups: bool,
    pub cni_bin_dir: String,
    pub setup: RuntimeSetup,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RuntimeSetup {
    Ours {
        sandbox_image: String,
        overrides: serde_json::Value,
    },
    /// For containerd 1.x, unless that cannot take it, and for later ones.
    Given(Result<Given, String>, Given),
    /// Something else installs and starts it.
    NotOurs,
}

impl RuntimeSpec {
    pub fn new(setup: RuntimeSetup) -> Self {
        Self {
            socket: paths::CONTAINERD_SOCKET.into(),
            systemd_cgroups: true,
            cni_bin_dir: paths::CNI_PLUGINS.into(),
            setup,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CniSpec {
    FromPodCidr(Generated),
    Given(Conflist),
    /// A DaemonSet writes it, or nothing needs it.
    NotOurs,
    /// The same, where that is usually the VPC CNI.
    VpcAddOn {
        ipv6: bool,
    },
    /// containerd writes it, once the Node has a pod CIDR.
    FromTemplate,
}

impl CniSpec {
    pub fn is_an_add_ons(&self) -> bool {
        matches!(self, Self::NotOurs | Self::VpcAddOn { .. })
    }

    pub fn needs_pod_cidr(&self) -> bool {
        matches!(self, Self::FromPodCidr(_) | Self::FromTemplate)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Generated {
    pub bridge: bool,
    pub mtu: Option<u32>,
    pub masquerade: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct KubeletSpec {
    /// The whole `KubeletConfiguration`, but for a `resolvConf` that the host decides.
    pub config: serde_json::Value,
    pub flags: BTreeMap<String, String>,
    /// The file name of the program that gets credentials for ECR.
    pub ecr_provider: Option<String>,
    /// In place of the files that the agent would make of the above.
    pub given: Option<Given>,
}

impl Node {
    /// One that needs nothing but containerd and kubelet. Its store is a directory of its own.
    pub fn plain(
        name: String,
        cluster: DnsName,
        instance: &Instance,
        runtime: RuntimeSpec,
        kubelet: KubeletSpec,
    ) -> Self {
        Self {
            store: StoreUrl::Directory(format!("{}/store", paths::STATE)),
            store_kms_key: None,
            instance: instance.clone(),
            name,
            cluster,
            runtime,
            kubelet,
            etcd: None,
            quorum: None,
            control_plane: None,
            dns: None,
            host: HostSpec::default(),
            cni: CniSpec::NotOurs,
            api: None,
            routed_pods: Vec::new(),
            reporting: Reporting::default(),
            hooks: Hooks::default(),
            images: Vec::new(),
            binaries: BTreeMap::new(),
            extras: Extras::default(),
            data_volumes: Vec::new(),
            instance_store: None,
            proxy: None,
            device_mounts: Vec::new(),
            packages: None,
            preloads: Vec::new(),
            needs_ipv6_prefix: false,
            credentials: None,
            iam_access: None,
            static_pods: Vec::new(),
            hosted_etcd: None,
            protokube: None,
            needed_programs: Vec::new(),
            omissions: Vec::new(),
        }
    }

    /// Whether the store has a token for its kubelet.
    pub fn joins_by_token(&self) -> bool {
        self.api.is_some() && self.control_plane.is_none() && self.credentials.is_none() && self.iam_access.is_none()
    }

    /// Whether it runs a member of etcd, and does not only hold one's volumes.
    pub fn is_member(&self) -> bool {
        self.etcd.is_some() && self.quorum.is_some()
    }

    /// Whether the agent makes its control plane, with kubeadm.
    pub fn runs_kubeadm(&self) -> bool {
        self.control_plane.is_some()
    }

    pub fn needs_pod_cidr(&self) -> bool {
        self.cni.needs_pod_cidr()
    }

    pub fn backups(&self) -> Option<&Backups> {
        Some(&self.quorum.as_ref()?.backups).filter(|backups| backups.enabled)
    }

    pub fn etcd_clusters(&self) -> &[EtcdCluster] {
        self.quorum.as_ref().map_or(&[], |quorum| &quorum.clusters)
    }

    pub fn has_own_names(&self) -> bool {
        self.dns.as_ref().is_some_and(|dns| dns.node_record.is_some() || self.etcd.is_some())
    }

    pub fn has_api_names(&self) -> bool {
        self.dns.as_ref().is_some_and(|dns| !dns.api_records.is_empty())
    }

    /// Whether the name by which other nodes find the API is one that this node publishes.
    pub fn publishes_endpoint(&self) -> bool {
        let host = self.control_plane.as_ref().map(|spec| spec.shared_endpoint.host_and_port().0);
        self.dns.iter().flat_map(|dns| &dns.api_records).any(|record| Some(&*record.name) == host)
    }

    /// Whether it does a cloud controller's work.
    pub fn tends_nodes(&self) -> bool {
        self.control_plane.as_ref().is_some_and(|spec| !spec.has_cloud_controller)
    }
}
