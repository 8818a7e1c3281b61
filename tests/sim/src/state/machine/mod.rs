//! One instance's kernel, files and services. The public fields are what an image can get wrong.

mod disks;
mod files;
mod images;
mod kubelet;
mod pods;
mod power;
mod systemd;

pub use disks::Platter;
pub use pods::{API_SERVER, KeysAtStart, Pod};
pub(crate) use power::Unsynced;
pub use systemd::Service;

use agent_core::Handle;
use agent_ports::names::VolumeId;
use agent_ports::{Content, Disk, Mount, Share, Usage, paths};
use std::collections::{BTreeMap, BTreeSet};

/// What the world knows of the agent's present process.
#[derive(Default)]
pub(crate) struct Agent {
    pub handle: Handle,
    /// None of its calls returns any more.
    pub has_crashed: bool,
    /// The disks whose last probe it got an answer to.
    pub probed: BTreeSet<String>,
}

pub struct Machine {
    pub files: BTreeMap<String, Content>,
    /// By name, what each prints for `--version`.
    pub programs: BTreeMap<String, String>,
    /// By path, the CNI versions that each speaks.
    pub plugins: BTreeMap<String, Vec<String>>,
    pub installed_modules: BTreeSet<String>,
    pub loaded_modules: BTreeSet<String>,
    pub sysctls: BTreeMap<String, String>,
    /// Settings that something else sets back at once.
    pub contested_sysctls: BTreeSet<String>,
    pub swaps: Vec<String>,
    /// What the firmware calls it.
    pub(crate) uuid: String,
    pub cgroup_v2: bool,
    /// Before version 246, only a reload finds a unit that was once missing.
    pub has_old_systemd: bool,
    /// systemd has been told to enable a unit since its last reload.
    pub(crate) has_stale_units: bool,
    pub pleg_is_stuck: bool,
    pub xen: bool,
    pub nvme_driver: bool,
    /// Paths under `/dev/disk/by-id`, and the kernel names that they lead to.
    pub links: BTreeMap<String, String>,
    pub disks: BTreeMap<VolumeId, Disk>,
    pub mounts: Vec<Mount>,
    /// The device numbers of filesystems that ext4 has shut down after an error. In Linux 6.12 their mounts stay "rw"
    /// and every operation fails (kernel commit d3476f3dad4a).
    pub shut_down: BTreeSet<String>,
    pub root_usage: Usage,
    /// By the link's name.
    pub mtus: BTreeMap<String, u32>,
    pub busy_mounts: BTreeSet<String>,
    /// Mounted in a container's own namespace, where unmounting on the host does not reach.
    pub used_by_containers: BTreeSet<VolumeId>,
    pub instance_store: Vec<VolumeId>,
    /// The instance store's, while it is assembled.
    pub(crate) array: Option<VolumeId>,
    /// By path, where each leads.
    pub symlinks: BTreeMap<String, String>,
    pub images: BTreeSet<String>,
    /// Why every pull fails, if it does.
    pub registry_error: Option<String>,
    pub packages: BTreeSet<String>,
    /// Changing it installs another agent.
    pub agent_build: String,
    /// What kOps' unit gives the agent at each boot.
    pub hands_over: Option<String>,
    /// The runtime does not notice this many writes of the CNI config.
    pub cni_events_to_miss: u32,
    pub has_missed_cni: bool,
    /// Such as `reboot.target`.
    pub shutdown_job: Option<&'static str>,
    pub services: BTreeMap<String, Service>,
    pub pods: BTreeMap<String, Pod>,
    /// How often each static pod has started.
    pub pod_starts: BTreeMap<String, u32>,
    /// Static pods that exit at once, each with its last words.
    pub broken_pods: BTreeMap<String, String>,
    /// No other instance can be reached from it, nor reach it.
    pub is_cut_off: bool,
    pub nat_exemptions: BTreeSet<ipnet::IpNet>,
    /// How many seconds its clock is ahead.
    pub clock_error: i64,
    pub(crate) agent: Agent,
    /// At some time in this boot its Node was Ready or, if it has no Node, its member had a quorum.
    pub(crate) was_verified: bool,
    pub(crate) is_off: bool,
    /// It may have missed a rotation.
    pub(crate) was_off: bool,
    /// When a disk last went without the agent having asked.
    pub(crate) robbed_at: Option<tokio::time::Instant>,
    unsynced: Vec<(tokio::time::Instant, Unsynced)>,
    pub(crate) advanced: Option<tokio::time::Instant>,
    pub(crate) boots: u32,
    pub(crate) devices_seen: u32,
    kubelet: kubelet::Progress,
}

impl Default for Machine {
    /// A stock Debian image: containerd is enabled with its own defaults, and there is no udev rule for EBS.
    fn default() -> Self {
        let plugin = |name| (format!("/opt/cni/bin/{name}"), vec!["0.4.0".into(), "1.0.0".into()]);
        let files = [
            ("/usr/lib/systemd/system/containerd.service", "[Service]\n"),
            (paths::CONTAINERD_CONFIG, "version = 2\n"),
            ("/etc/os-release", "ID=debian\nVERSION_ID=\"13\"\n"),
            (paths::RESOLV_CONF, "nameserver 127.0.0.53\n"),
            (paths::RESOLVED_UPSTREAMS, "nameserver 172.20.0.2\n"),
        ];
        let programs = [
            ("containerd", "containerd 1.7.24~ds1"),
            ("kubelet", "Kubernetes v1.34.3"),
        ];
        let mut machine = Self {
            has_old_systemd: false,
            has_stale_units: false,
            is_off: false,
            was_off: false,
            files: files.map(|(path, text)| (path.into(), Content::public(text))).into(),
            programs: programs.map(|(name, version)| (name.into(), version.into())).into(),
            plugins: ["bridge", "ptp", "host-local", "portmap", "loopback"]
                .map(plugin)
                .into(),
            installed_modules: ["overlay", "br_netfilter"].map(String::from).into(),
            loaded_modules: BTreeSet::new(),
            sysctls: BTreeMap::new(),
            contested_sysctls: BTreeSet::new(),
            swaps: Vec::new(),
            uuid: String::new(),
            cgroup_v2: true,
            pleg_is_stuck: false,
            xen: false,
            nvme_driver: true,
            links: BTreeMap::new(),
            disks: BTreeMap::new(),
            mounts: Vec::new(),
            shut_down: BTreeSet::new(),
            root_usage: Usage {
                filesystem: 1,
                bytes: Share {
                    used: 2 << 30,
                    available: 18 << 30,
                },
                inodes: Share {
                    used: 50_000,
                    available: 950_000,
                },
            },
            mtus: [("ens5".into(), 9001)].into(),
            busy_mounts: BTreeSet::new(),
            used_by_containers: BTreeSet::new(),
            instance_store: Vec::new(),
            array: None,
            symlinks: BTreeMap::new(),
            images: BTreeSet::new(),
            registry_error: None,
            packages: BTreeSet::new(),
            agent_build: "first".into(),
            hands_over: None,
            cni_events_to_miss: 0,
            has_missed_cni: false,
            shutdown_job: None,
            services: [
                (systemd::CONTAINERD.into(), Service::enabled()),
                (systemd::KUBELET.into(), Service::default()),
            ]
            .into(),
            pods: BTreeMap::new(),
            pod_starts: BTreeMap::new(),
            broken_pods: BTreeMap::new(),
            is_cut_off: false,
            nat_exemptions: BTreeSet::new(),
            clock_error: 0,
            agent: Agent::default(),
            was_verified: false,
            robbed_at: None,
            unsynced: Vec::new(),
            advanced: None,
            boots: 0,
            devices_seen: 0,
            kubelet: kubelet::Progress::default(),
        };
        machine.boot();
        machine
    }
}

impl Machine {
    pub(crate) fn boot(&mut self) {
        self.boots += 1;
        self.was_verified = false;
        self.unsynced.clear();
        self.files.retain(|path, _| !path.starts_with("/run/bootstrap-agent/"));
        self.files.extend(
            self.hands_over
                .as_deref()
                .map(|text| (paths::HAND_OVER.into(), Content::private(text))),
        );
        (self.array, self.shutdown_job) = (None, None);
        self.loaded_modules.clear();
        self.mounts.clear();
        self.shut_down.clear();
        self.disks.clear();
        self.pods.clear();
        self.nat_exemptions.clear();
        let boot_id = ("kernel.random.boot_id".into(), format!("boot-{}", self.boots));
        self.sysctls = [
            ("net.ipv4.ip_forward".into(), "0".into()),
            ("vm.swappiness".into(), "60".into()),
            boot_id,
        ]
        .into();
        let of_kubelet = [
            ("vm.overcommit_memory", "0"),
            ("vm.panic_on_oom", "0"),
            ("kernel.panic", "0"),
            ("kernel.panic_on_oops", "0"),
            ("kernel.keys.root_maxkeys", "1000000"),
            ("kernel.keys.root_maxbytes", "25000000"),
        ];
        self.sysctls
            .extend(of_kubelet.map(|(key, value)| (key.into(), value.into())));
        self.reload();
        for name in &Vec::from_iter(self.services.keys().cloned()) {
            self.stop(name);
            if self.services[name].enabled {
                self.start(name);
            }
        }
    }

    pub fn text(&self, path: &str) -> Option<String> {
        self.files.get(path).map(Content::text)
    }

    /// Whether a path is a link that leads to a file.
    pub fn leads_somewhere(&self, path: &str) -> bool {
        self.symlinks
            .get(path)
            .is_some_and(|target| self.files.contains_key(target))
    }

    pub(crate) fn runs_kops_api(&self) -> bool {
        self.is_up(systemd::KUBELET)
            && self
                .files
                .contains_key("/etc/kubernetes/manifests/kube-apiserver.manifest")
            && crate::kops::ETCD_MANIFESTS
                .iter()
                .all(|path| self.leads_somewhere(path))
    }

    pub fn write(&mut self, path: &str, text: &str) {
        self.files.insert(path.into(), Content::public(text));
    }

    pub(crate) fn list(&self, directory: &str) -> Vec<String> {
        files::names_in(&self.files, directory)
    }

    pub(crate) fn load_module(&mut self, name: &str) -> Result<(), String> {
        self.loaded_modules.insert(
            self.installed_modules
                .get(name)
                .ok_or(format!("Module {name} not found"))?
                .clone(),
        );
        if name == "br_netfilter" {
            self.sysctls
                .extend(["ip", "ip6"].map(|family| (format!("net.bridge.bridge-nf-call-{family}tables"), "0".into())));
        }
        Ok(())
    }

    pub(crate) fn set_sysctl(&mut self, key: &str, value: &str) -> Result<(), String> {
        let setting = self.sysctls.get_mut(key).ok_or("No such file or directory")?;
        if !self.contested_sysctls.contains(key) {
            *setting = value.trim_end().into();
        }
        Ok(())
    }
}
