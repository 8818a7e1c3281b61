//! All of a node's files at once, from stated facts instead of a live machine.

use crate::startup::config::{Taker, describe, is_managed};
use crate::startup::identity::{Identity, Scripts};
use crate::startup::saved_config::SavedConfig;
use agent_clients::etcd::Roster;
use agent_clients::store::Store;
use agent_frontends::boot::Boot;
use agent_frontends::machine_facts::{
    Distribution, ECR_PROVIDER, GVISOR_RUNTIME, MachineFacts, NVIDIA_RUNTIME, SOCI_SNAPSHOTTER, USUAL_RUNC,
};
use agent_frontends::{Gathered, refusal};
use agent_frontends::{kops, native};
use agent_model::file::File;
use agent_model::plan::{CniSpec, EtcdCluster, Instance, NodePlan};
use agent_model::protections::Protections;
use agent_model::store_layout::StoreUrl;
use agent_model::{etcd_names, values};
use agent_ports::names::{DnsName, InstanceId, Label, Version};
use agent_ports::{NetworkLimits, Ports, Resources, paths};
use serde::Deserialize;
use std::collections::{BTreeMap, BTreeSet};
use std::net::{Ipv4Addr, Ipv6Addr};

/// `facts.json`. It serves every front end, so a key that this one does not use is no error.
#[derive(Clone, Debug, Deserialize)]
pub struct Facts {
    instance_id: InstanceId,
    region: Label,
    zone: Label,
    cpus: u32,
    memory_mib: u64,
    containerd_version: Version,
    instance_type: Option<values::LabelValue>,
    private_ipv4: Option<Ipv4Addr>,
    ipv6: Option<Ipv6Addr>,
    distribution: Option<String>,
    resolv_conf: Option<values::AbsolutePath>,
    mtu: Option<u32>,
    network_interfaces: Option<u32>,
    ipv4_per_interface: Option<u32>,
    architecture: Option<Label>,
    primary_interface: Option<values::ProgramName>,
    private_dns_name: Option<DnsName>,
    kubelet_version: Option<Version>,
    #[serde(default)]
    nvidia_gpu: bool,
    #[serde(default)]
    pod_cidrs: Vec<ipnet::IpNet>,
    /// The paths of the image's programs.
    programs: Option<BTreeSet<String>>,
}

pub struct Rendered {
    pub files: Vec<File>,
    /// Paths that a live boot would write too, each with the reason why it is not here.
    pub left_out: Vec<(String, String)>,
}

impl Facts {
    pub fn instance(&self) -> Instance {
        Instance {
            id: self.instance_id.clone(),
            instance_type: self.instance_type.as_deref().map(String::from),
            region: self.region.to_string(),
            zone: self.zone.to_string(),
            ipv4: self.private_ipv4,
            ipv6: self.ipv6,
            public_ipv4: None,
            account: None,
            vpc: None,
            role: None,
        }
    }

    pub fn resources(&self) -> Resources {
        Resources {
            cpus: self.cpus,
            memory_mib: self.memory_mib,
        }
    }

    pub fn known(&self, managed: bool) -> native::PlanOptions {
        let limits = |(interfaces, ipv4_per_interface)| NetworkLimits {
            interfaces,
            ipv4_per_interface,
        };
        let network = self.network_interfaces.zip(self.ipv4_per_interface).map(limits);
        let has_resource_name = self
            .private_dns_name
            .as_ref()
            .is_some_and(|name| name.starts_with("i-"));
        native::PlanOptions {
            key_generation: 0,
            managed,
            network,
            has_resource_name,
            protections: Protections::new(),
            secrets: Default::default(),
        }
    }

    /// Unless the facts list the image's programs, it is taken to have all that a config may need.
    fn machine(&self) -> MachineFacts {
        let mut usual = vec![USUAL_RUNC, ECR_PROVIDER[0], GVISOR_RUNTIME];
        usual.extend(SOCI_SNAPSHOTTER);
        if self.nvidia_gpu {
            usual.push(NVIDIA_RUNTIME);
        }
        let distribution = Distribution::named(self.distribution.as_deref().unwrap_or_default());
        let has_resolved = match self.resolv_conf.as_deref() {
            Some(path) => path == paths::RESOLVED_UPSTREAMS,
            None => matches!(distribution, Distribution::Ubuntu(_)),
        };
        let private_dns_name = match &self.private_dns_name {
            Some(name) => name.to_string(),
            None => self.instance().private_dns_name(),
        };
        MachineFacts {
            architecture: self.architecture.as_deref().unwrap_or("amd64").into(),
            interface: self.primary_interface.as_deref().unwrap_or("ens5").into(),
            has_resolved,
            has_nvidia_gpu: self.nvidia_gpu,
            programs: self
                .programs
                .clone()
                .unwrap_or_else(|| usual.into_iter().map(String::from).collect()),
            private_dns_name: Some(private_dns_name),
            kubelet: self.kubelet_version,
            distribution,
            ..MachineFacts::default()
        }
    }

    /// `copy` stands in for the store, and `own` is the `cluster.toml` there, if the boot config is of that kind.
    pub async fn node(
        &self,
        ports: &Ports,
        boot: Boot,
        copy: &StoreUrl,
        own: Option<&native::ClusterConfig>,
        has_scripts: bool,
    ) -> Result<NodePlan, String> {
        let mut gathered = Gathered {
            facts: self.machine(),
            ..Gathered::default()
        };
        let mut managed = false;
        let mut protections = Protections::new();
        let mut secrets = Default::default();
        let mut text = String::new();
        match (&boot, own) {
            (Boot::Kops { kops }, _) => {
                let reader = kops::gather::Reader {
                    ports,
                    region: &self.region,
                    copy: Some(copy),
                };
                let (config, objects) = reader.read(kops).await.map_err(|finding| finding.described())?;
                text = config;
                gathered.objects = objects;
            }
            (Boot::Eks { eks }, _) => {
                text = eks.to_json();
                gathered.has_scripts = has_scripts;
            }
            (Boot::Own(boot), Some(config)) => {
                gathered.facts.kubelet = Some(config.cluster.kubernetes_version);
                let store = Store::new(copy.clone(), "");
                managed = is_managed(ports, &store, config)
                    .await
                    .map_err(|finding| finding.described())?;
                if let Some(group) = config.groups.get(&boot.group) {
                    let taker = Taker {
                        config,
                        role: group.role,
                        is_managed: managed,
                    };
                    let stored = agent_clients::secrets::present(ports, &store, &config.secrets_of(group)).await;
                    secrets = stored.map_err(|finding| finding.described())?;
                    protections = taker
                        .offline(ports, &store)
                        .await
                        .map_err(|finding| finding.described())?;
                }
            }
            (Boot::Own(_), None) => {}
        }
        let limits = self.known(managed).network.map(|limits| (String::new(), limits));
        let mut saved = SavedConfig::new(&boot, text, managed, limits, Some(gathered));
        saved.protections = protections;
        saved.secrets = secrets;
        let identity = Identity {
            instance: self.instance(),
            resources: self.resources(),
            boot,
            scripts: Scripts::None,
        };
        let node = describe(&identity, &saved, own).map_err(|problem| problem.to_string())?;
        match refusal(&identity.boot, &node) {
            Some(problem) => Err(problem.to_string()),
            None => Ok(node),
        }
    }

    /// These distributions' cloud images run systemd-resolved.
    fn resolv_conf(&self) -> &str {
        let distribution = self.distribution.as_deref().unwrap_or_default().to_lowercase();
        let has_stub = ["debian", "ubuntu", "amzn", "amazon", "al2023"]
            .iter()
            .any(|name| distribution.starts_with(name));
        self.resolv_conf.as_deref().unwrap_or(if has_stub {
            paths::RESOLVED_UPSTREAMS
        } else {
            paths::RESOLV_CONF
        })
    }
}

/// Where the API server finds etcd in a cluster that is founded from this config. The rosters have the last word.
fn usual_etcd_urls(node: &NodePlan) -> BTreeMap<String, Vec<String>> {
    let urls = |(cluster, port): (&EtcdCluster, u16)| {
        let hosts = if node.is_member() {
            vec!["127.0.0.1".into()]
        } else {
            let host = |member: &Label| etcd_names::host_name(&node.cluster, &cluster.name, member);
            Vec::from_iter(cluster.founders.iter().map(host))
        };
        (
            cluster.name.to_string(),
            hosts.iter().map(|host| format!("https://{host}:{port}")).collect(),
        )
    };
    node.etcd_clusters().iter().zip(Roster::ports()).map(urls).collect()
}

/// `ca` is the store's CA bundle, if it has one yet.
pub fn all(node: &NodePlan, facts: &Facts, ca: Option<&str>) -> Result<Rendered, String> {
    let on_instance_store = node.storage.instance_store.is_some();
    let runtime = agent_model::render::containerd::service(node, facts.containerd_version, on_instance_store)?;
    let kubelet = agent_model::render::kubelet::service(node, facts.resolv_conf(), on_instance_store, "");
    let mut files = [
        agent_model::render::host::files(&node.machine.host),
        node.machine.extras.files.clone(),
        kubelet.files,
    ]
    .concat();
    if let Some(runtime) = runtime {
        files.extend(runtime.files);
    }
    for pod in &node.static_pods {
        files.push(agent_model::render::static_pod(pod, None));
    }
    if let Some(hosted) = node.etcd.hosted() {
        files.extend(hosted.managers.values().map(|manager| manager.manifest.clone()));
    }

    let mut left_out = Vec::new();
    if !node.machine.binaries.is_empty() {
        left_out.push((paths::BINARIES, "binaries are downloaded on the node"));
    }
    for path in &node.machine.needed_programs {
        left_out.push((*path, "the image must have it, or the node is refused"));
    }
    if !node.machine.host.hosts.is_empty() {
        left_out.push((paths::HOSTS, "the agent adds a block to the machine's own"));
    }
    if node.login.certificates().is_some() {
        left_out.push((
            "/srv/kubernetes",
            "keys, certificates and kubeconfigs are generated on the node",
        ));
    }
    if node.joins_by_token() || node.joins_by_proof() || node.runs_kubeadm() {
        match ca {
            Some(ca) => files.push(agent_model::render::kubelet::ca_file(ca)),
            None => left_out.push((paths::CLUSTER_CA, "the store has no pki/ca.crt")),
        }
    }
    if let Some(spec) = &node.control_plane {
        files.push(agent_model::render::kubeadm::config(node, spec, &usual_etcd_urls(node)));
    } else if node.joins_by_proof() {
        left_out.push((paths::KUBELET_PKI, "the control plane signs kubelet's certificates"));
    } else if node.joins_by_token() {
        left_out.push((paths::BOOTSTRAP_KUBECONFIG, "it holds the join token"));
    }
    if node.etcd.quorum().is_some() {
        left_out.push((paths::PKI, "certificates, keys and kubeconfigs are issued on the node"));
        left_out.push((
            paths::STATIC_PODS,
            "the static pods depend on the slot that the instance gets",
        ));
        left_out.push((paths::ETCD_HOSTS, "the addresses come from EC2"));
    }
    match &node.network.cni {
        CniSpec::External | CniSpec::VpcAddOn { .. } | CniSpec::FromTemplate => {}
        CniSpec::Given(conflist) => files.push(agent_model::render::cni::file(conflist, node.mode_of_settings())),
        CniSpec::FromPodCidr(_) if facts.pod_cidrs.is_empty() => {
            left_out.push((
                paths::CNI_CONFIG,
                "the cluster assigns the pod CIDR; add \"pod_cidrs\" to the facts to see it",
            ));
        }
        CniSpec::FromPodCidr(spec) => {
            let mtu = spec
                .mtu
                .or(facts.mtu)
                .ok_or("the CNI config needs \"mtu\" among the facts")?;
            let conflist = agent_model::render::cni::generate(spec, &facts.pod_cidrs, mtu);
            files.push(agent_model::render::cni::file(&conflist, node.mode_of_settings()));
        }
    }
    files.sort_by(|a, b| a.path.cmp(&b.path));
    files.dedup();
    let left_out = left_out
        .into_iter()
        .map(|(path, why)| (path.into(), why.into()))
        .collect();
    Ok(Rendered { files, left_out })
}
