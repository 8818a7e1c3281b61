//! The kOps front end: from `nodeupconfig.yaml` to the description of the node that nodeup would make of it.
//!
//! That file has no schema version. Each field is taken out as it is carried out, and what remains refuses the node.
//! One way of rendering serves every release: it goes by the fields that the file has.

mod api_server;
mod assets;
mod boot;
mod containerd;
mod containerd_config;
mod control_plane;
mod discovery;
mod etcd;
mod file_assets;
pub(crate) mod flags;
pub mod gather;
pub(crate) mod hooks;
mod host;
pub(crate) mod keys;
mod kubelet;
mod kubelet_settings;
mod limits;
mod networking;
mod pod;
mod protokube;
mod proxy;

pub use boot::{KubeEnv, Role, Source};
pub use limits::WHAT_WORKS;

use crate::fields::Fields;
use crate::machine_facts::MachineFacts;
use agent_model::file::File;
use agent_model::plan::{CniSpec, Etcd, Hooks, Instance, KubeletSpec, Login, Machine, Network};
use agent_model::plan::{NodePlan, Protokube, RuntimeSetup, RuntimeSpec, StaticPod, Storage};
use agent_model::problem::Problem;
use agent_model::protections::Protections;
use agent_model::store_layout::StoreUrl;
use agent_model::values::{PlainPath, Reporting};
use agent_model::yaml;
use agent_ports::names::{Label, Version};
use agent_ports::{Content, NetworkLimits, paths};
use gather::Objects;
use keys::Keys;
use networking::Networking;
use std::collections::BTreeSet;

const CA_FILE: &str = "/srv/kubernetes/ca.crt";

/// All that a description takes beside the config.
pub struct Inputs<'a> {
    pub boot: &'a KubeEnv,
    pub instance: &'a Instance,
    pub facts: &'a MachineFacts,
    pub network: Option<NetworkLimits>,
    pub objects: &'a Objects,
    pub members: &'a BTreeSet<Label>,
}

/// A node in the making.
struct Draft<'a> {
    inputs: &'a Inputs<'a>,
    config: Fields,
    version: Version,
    networking: Networking,
    keys: Keys,
    has_selinux: bool,
    own_packages: assets::OwnPackages,
    /// kubelet and the controller manager share it.
    volume_plugins: String,
    /// For `systemd-tmpfiles`: what must exist before a pod starts, and is not ours to keep the same.
    must_exist: Vec<String>,
    /// The names of the files in `/var/log` that pods write to.
    logs: Vec<String>,

    // The parts of the plan that several steps add to.
    node_name: String,
    machine: Machine,
    storage: Storage,
    network: Network,
    runtime: RuntimeSpec,
    kubelet: KubeletSpec,
    etcd: Etcd,
    static_pods: Vec<StaticPod>,
    protokube: Option<Protokube>,
    unsupported: Vec<String>,
}

type Done = Result<(), String>;

/// Whether kubelet's `maxPods` depends on the instance type's network limits.
pub fn needs_network_limits(text: &str) -> bool {
    let mut config = Fields::new(String::new(), yaml::object("", text).unwrap_or_default());
    Networking::read(&mut config, &mut Vec::new()).uses_interfaces() && !config.section("KubeletConfig").has("maxPods")
}

pub fn describe(text: &str, inputs: &Inputs) -> Result<NodePlan, Problem> {
    let file = inputs.boot.config_key();
    let config = Fields::new(String::new(), yaml::object(&file, text)?);
    let mut draft = Draft::begin(config, inputs).map_err(|why| Problem::new(&file, why).suggest(WHAT_WORKS))?;
    draft.note_what_cannot_work();
    let known_obstacles = draft.unsupported.join("; ");
    draft.finish().map_err(|why| {
        // What else goes wrong on such a node is only a symptom.
        let cause = if known_obstacles.is_empty() {
            why
        } else {
            format!("the agent cannot carry out {known_obstacles}")
        };
        Problem::new(&file, cause).suggest(WHAT_WORKS)
    })
}

fn plain(path: &str) -> Result<String, String> {
    path.parse::<PlainPath>().map(|path| path.to_string())
}

impl<'a> Draft<'a> {
    fn begin(mut config: Fields, inputs: &'a Inputs<'a>) -> Result<Self, String> {
        let node_name = if config.is_on("useIPBasedNodeNames") {
            inputs.instance.private_dns_name()
        } else {
            inputs.instance.id.to_string()
        };
        let mut unsupported = inputs.boot.unread.clone();
        // The boot config has the first, and `gather` has read the others.
        config.ignore(&["ClusterName", "configStore", "staticManifests"]);
        // For gossip, for a metadata service that fails, and in 1.28 for what is the default from 1.29.
        config.ignore(&["DNSZone", "DefaultMachineType", "useInstanceIDForNodeName"]);
        Ok(Self {
            version: limits::tolerant_version(&config.string("KubernetesVersion"))?,
            networking: Networking::read(&mut config, &mut unsupported),
            keys: Keys::read(&mut config, inputs),
            has_selinux: false,
            own_packages: assets::OwnPackages::default(),
            volume_plugins: String::new(),
            must_exist: Vec::new(),
            logs: Vec::new(),
            inputs,
            config,
            node_name,
            machine: Machine::default(),
            storage: Storage::default(),
            network: Network {
                cni: CniSpec::External,
                dns: None,
                routed_pods: Vec::new(),
                needs_ipv6_prefix: false,
            },
            runtime: RuntimeSpec::new(RuntimeSetup::External),
            kubelet: KubeletSpec::default(),
            etcd: Etcd::None,
            static_pods: Vec::new(),
            protokube: None,
            unsupported,
        })
    }

    fn finish(mut self) -> Result<NodePlan, String> {
        self.file_assets()?;
        let mirrored = self.containerd()?;
        self.kubelet(mirrored)?;
        self.kube_proxy()?;
        self.network_add_on()?;
        self.control_plane()?;
        self.discovery_service()?;
        self.assets()?;
        self.hooks()?;
        self.host()?;
        self.runtime.warm_images = self.config.strings("warmPoolImages");
        let hooks = self.lifecycle_hooks();
        let login = Login::Certificates(self.api_url().parse()?, self.keys.credentials(kubelet::KUBECONFIG)?);
        self.unsupported.extend(self.config.unread());
        // Every field is named, so that a new one makes someone decide what it is on kOps.
        Ok(NodePlan {
            name: self.node_name,
            cluster: self.inputs.boot.cluster.clone(),
            instance: self.inputs.instance.clone(),
            // kOps' state store is not the agent's to write to.
            store: StoreUrl::Directory(format!("{}/store", paths::STATE)),
            store_kms_key: None,
            machine: self.machine,
            storage: self.storage,
            network: self.network,
            runtime: self.runtime,
            kubelet: self.kubelet,
            login,
            etcd: self.etcd,
            // kOps' control plane is among the static pods, and kubeadm has no part in it.
            control_plane: None,
            static_pods: self.static_pods,
            protokube: self.protokube,
            hooks,
            group: None,
            key_generation: 0,
            reporting: Reporting::NONE,
            protections: Protections::new(),
            pending_protections: Protections::new(),
            unsupported: self.unsupported,
        })
    }

    fn lifecycle_hooks(&mut self) -> Hooks {
        if !self.config.is_on("EnableLifecycleHook") {
            return Hooks::default();
        }
        let boot = self.inputs.boot;
        Hooks {
            launch: Some("kops-warmpool".into()),
            termination: None,
            complete_only_in_group: Some(format!("{}.{}", boot.group, boot.cluster)),
        }
    }

    fn has_api_server(&self) -> bool {
        self.inputs.boot.role != Role::Node
    }

    fn is_control_plane(&self) -> bool {
        self.inputs.boot.role == Role::ControlPlane
    }

    fn internal_name(&self, service: &str) -> String {
        format!("{service}.internal.{}", self.inputs.boot.cluster)
    }

    fn api_url(&self) -> String {
        format!(
            "https://{}",
            if self.has_api_server() {
                "127.0.0.1".into()
            } else {
                self.internal_name("api")
            }
        )
    }

    /// The first file for a path stays, so a file asset replaces what the agent would write there.
    fn file(&mut self, path: impl Into<String>, content: Content) {
        let file = File::new(path, content);
        if self
            .machine
            .extras
            .files
            .iter()
            .all(|earlier| earlier.path != file.path)
        {
            self.machine.extras.files.push(file);
        }
    }

    /// The files that a service does not share with a file asset, which would otherwise be written back and forth.
    fn unless_assets(&self, mut files: Vec<File>) -> Vec<File> {
        for file in &mut files {
            if let Some(asset) = self.machine.extras.files.iter().find(|asset| asset.path == file.path) {
                file.clone_from(asset);
            }
        }
        files
    }

    fn done_with(&mut self, section: Fields) {
        self.unsupported.extend(section.unread());
    }
}
