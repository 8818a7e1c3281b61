//! Files, the kernel and systemd.

use crate::{PortResult, Secret};
use async_trait::async_trait;
use ipnet::IpNet;
use std::time::{Duration, SystemTime};

#[async_trait]
pub trait Files: Send + Sync {
    /// Follows links. `None` only if there is no such file.
    async fn read(&self, path: &str) -> PortResult<Option<Content>>;
    /// Writes beside the file, syncs, renames and syncs the directory, which it creates if need be.
    async fn write(&self, path: &str, content: &Content) -> PortResult<()>;
    /// The same, if the file holds `expected`, where `None` is no file. Atomic among callers of this method.
    async fn write_if(&self, path: &str, content: &Content, expected: Option<&[u8]>) -> PortResult<bool>;
    /// Writes in place, for a file that containers have mounted and would not see replaced.
    async fn overwrite(&self, path: &str, content: &Content) -> PortResult<()>;
    /// Like `write`, for a file of any size. The copy is private.
    async fn copy(&self, from: &str, to: &str) -> PortResult<()>;
    /// Syncs a directory's filesystem and renames the directory. It never replaces one that has contents.
    async fn move_directory(&self, from: &str, to: &str) -> PortResult<()>;
    /// Removes a directory and its contents, and refuses unless its name begins with [`SCRATCH_PREFIX`].
    async fn remove_scratch(&self, path: &str) -> PortResult<()>;
    /// The end of a file of any size.
    async fn tail(&self, path: &str) -> PortResult<String>;
    /// Fails unless the file is a snapshot of etcd that matches its hash.
    async fn examine_snapshot(&self, path: &str) -> PortResult<SnapshotFacts>;
    async fn remove(&self, path: &str) -> PortResult<()>;
    /// The names in a directory, sorted bytewise. A missing directory has none.
    async fn list(&self, directory: &str) -> PortResult<Vec<String>>;
    /// The paths of the files at any depth in a directory, sorted bytewise. It follows no links.
    async fn walk(&self, directory: &str) -> PortResult<Vec<String>>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SnapshotFacts {
    /// In bytes.
    pub size: u64,
    /// Only its major and minor numbers count.
    pub etcd_version: Option<crate::names::Version>,
}

pub const SCRATCH_PREFIX: &str = "scratch-";

#[derive(Clone, PartialEq, Eq)]
pub struct Content {
    pub bytes: Vec<u8>,
    pub mode: u32,
    /// The user's id, unless it is the agent's own.
    pub owner: Option<u32>,
}

impl Content {
    pub fn new(bytes: impl Into<Vec<u8>>, mode: u32) -> Self {
        Self {
            bytes: bytes.into(),
            mode,
            owner: None,
        }
    }

    pub fn public(bytes: impl Into<Vec<u8>>) -> Self {
        Self::new(bytes, 0o644)
    }

    pub fn private(bytes: impl Into<Vec<u8>>) -> Self {
        Self::new(bytes, 0o600)
    }

    pub fn owned_by(self, owner: Option<u32>) -> Self {
        Self { owner, ..self }
    }

    /// What a power cut leaves of a file that was not synced: no bytes, or zeros.
    pub fn is_blank(&self) -> bool {
        self.bytes.iter().all(|byte| *byte == 0)
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.bytes).into_owned()
    }
}

/// A file may hold a secret, so its bytes are never printed.
impl std::fmt::Debug for Content {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} bytes, mode {:o}", self.bytes.len(), self.mode)
    }
}

#[async_trait]
pub trait Host: Send + Sync {
    fn now(&self) -> SystemTime;
    /// Differs between any two builds of the agent.
    async fn agent_build(&self) -> PortResult<String>;
    /// Bytes that are fit for a secret.
    async fn random(&self) -> PortResult<[u8; 32]>;
    async fn resources(&self) -> PortResult<Resources>;
    /// This method and the next are about the interface that carries the default route.
    async fn interface(&self) -> PortResult<String>;
    async fn mtu(&self) -> PortResult<u32>;
    /// `None` if there is no such network interface.
    async fn link_mtu(&self, name: &str) -> PortResult<Option<u32>>;
    async fn set_link_mtu(&self, name: &str, mtu: u32) -> PortResult<()>;
    async fn has_cgroup_v2(&self) -> PortResult<bool>;
    /// Whether a module is loaded or built in.
    async fn has_module(&self, name: &str) -> PortResult<bool>;
    async fn load_module(&self, name: &str) -> PortResult<()>;
    /// `None` if this kernel has no such setting.
    async fn sysctl(&self, key: &str) -> PortResult<Option<String>>;
    async fn set_sysctl(&self, key: &str, value: &str) -> PortResult<()>;
    async fn swaps(&self) -> PortResult<Vec<String>>;
    async fn swap_off(&self, path: &str) -> PortResult<()>;
    /// Whether it is at this path or on systemd's search path. It is not run.
    async fn has_program(&self, program: &str) -> PortResult<bool>;
    /// What a program on systemd's search path prints for `--version`, or `None` if it is not installed.
    async fn version_of(&self, program: &str) -> PortResult<Option<String>>;
    /// The CNI versions that a plugin speaks, or `None` if it is not installed.
    async fn cni_versions(&self, plugin: &str) -> PortResult<Option<Vec<String>>>;
    /// Runs a kubeconfig's credential plugin as kubelet would, and returns what it prints.
    async fn run_credential_plugin(&self, words: &[String], environment: &[(String, String)]) -> PortResult<Secret>;
    /// Runs one of kubelet's image credential providers with `request` as its input, and returns what it prints.
    async fn run_image_credential_provider(
        &self,
        program: &str,
        request: &str,
        environment: &[(String, String)],
    ) -> PortResult<Secret>;
    /// Runs the program that applies one of kOps' channels of add-ons, to its end.
    async fn apply_channel(&self, program: &str, channel: &str, environment: &[(String, String)]) -> PortResult<()>;
    /// Runs kubeadm to its end, and gives what it prints. With `--dry-run`, its files go to `scratch`.
    async fn kubeadm(&self, words: &[&str], scratch: &str) -> PortResult<String>;
    /// Runs a command to its end in a container that shares only `directory` with the host. The runtime must have the image.
    async fn run_in_image(&self, image: &str, directory: &str, words: &[String]) -> PortResult<()>;
    /// Loads an archive of images, gzipped or not, into the runtime.
    async fn import_images(&self, socket: &str, path: &str) -> PortResult<()>;
    /// Gives an image a second name, and keeps kubelet from collecting it.
    async fn alias_image(&self, socket: &str, image: &str, alias: &str) -> PortResult<()>;
    /// The packages among `names` that are not wholly installed.
    async fn missing_packages(&self, manager: PackageManager, names: &[String]) -> PortResult<Vec<String>>;
    async fn install_packages(&self, manager: PackageManager, names: &[String]) -> PortResult<()>;
    /// Whether packets that stay within `range` are exempt from the CNI plugins' masquerading.
    async fn keeps_sources(&self, range: IpNet) -> PortResult<bool>;
    async fn keep_sources(&self, range: IpNet) -> PortResult<()>;
    async fn stop_keeping_sources(&self, range: IpNet) -> PortResult<()>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PackageManager {
    Apt,
    Dnf,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Resources {
    pub cpus: u32,
    pub memory_mib: u64,
}

/// The environment variable in which a unit carries the digest of everything that it was configured from.
pub const INPUTS_VARIABLE: &str = "BOOTSTRAP_AGENT_INPUTS";

#[async_trait]
pub trait Systemd: Send + Sync {
    async fn unit(&self, name: &str) -> PortResult<Unit>;
    async fn jobs(&self) -> PortResult<Vec<Job>>;
    async fn reload(&self) -> PortResult<()>;
    /// A recent systemd then calls every unit stale until it is reloaded.
    async fn enable(&self, name: &str) -> PortResult<()>;
    /// Makes the same links without telling systemd, for a unit that nothing needs before the next boot.
    async fn enable_on_disk(&self, name: &str) -> PortResult<()>;
    async fn disable(&self, name: &str) -> PortResult<()>;
    /// Queues a job and awaits it for a short while. Returns its result, or `None` if it is still queued.
    /// Starting also clears the unit's start limit.
    async fn run(&self, verb: Verb, name: &str) -> PortResult<Option<String>>;
    /// The unit's journal, with times and systemd's own lines about it.
    async fn journal(&self, name: &str, lines: usize) -> PortResult<String>;
    /// The last lines that the unit's own processes logged.
    async fn log(&self, name: &str, lines: usize) -> PortResult<Vec<String>>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    Start,
    Restart,
    Stop,
}

/// The strings are systemd's own, and the sets of values are open.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Unit {
    pub load_state: String,
    pub active_state: String,
    pub sub_state: String,
    pub file_state: String,
    pub result: String,
    pub restarts: u32,
    pub needs_reload: bool,
    pub has_job: bool,
    /// [`INPUTS_VARIABLE`] in the unit as systemd has loaded it.
    pub loaded_inputs: Option<String>,
    /// The main process, if it could be read.
    pub process: Option<Process>,
    /// The `ExecStartPre=` that kept it from starting the last time, and how that ended.
    pub failed_command: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Process {
    /// [`INPUTS_VARIABLE`] in the process's environment.
    pub inputs: Option<String>,
    pub arguments: Vec<String>,
    pub age: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Job {
    pub unit: String,
    pub running: bool,
    /// The units that this one is ordered after.
    pub after: Vec<String>,
}
