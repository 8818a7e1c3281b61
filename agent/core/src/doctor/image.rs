//! `agent doctor --image`: whether instances of this disk could become nodes. It asks neither AWS nor the metadata service.

use super::{Check, Checked, DEADLINE, Doctor, NotFine, Report, fail_on};
use agent_clients::programs;
use agent_frontends::native::{ClusterConfig, CniMode, Group, Role};
use agent_model::finding::{Code, Finding};
use agent_model::render::{containerd, drop_in_path};
use agent_model::values::Conflist;
use agent_model::{render, text};
use agent_phases::node::cni;
use agent_phases::shared::service::UnitSeen;
use agent_ports::{Filesystem, PortResult, Ports, paths};
use std::collections::BTreeSet;
use tokio::time::Instant;

const KERNELS: &str = "/lib/modules";
const MACHINE_ID: &str = "/etc/machine-id";

/// What the image must have: for the groups of one config, or for any usual worker.
struct Needs {
    programs: BTreeSet<&'static str>,
    /// Only some nodes need these.
    optional_programs: BTreeSet<&'static str>,
    bin_dir: String,
    conflist: Conflist,
    modules: BTreeSet<String>,
    /// The config lists binaries. What an archive holds is not known before it is downloaded.
    downloads: bool,
}

impl Needs {
    fn usual() -> Self {
        Self {
            programs: [
                "runc",
                "iptables",
                "modprobe",
                "blkid",
                "mkfs.ext4",
                "e2fsck",
                "debugfs",
                "resize2fs",
            ]
            .into(),
            optional_programs: ["kubeadm", "ctr"].into(),
            bin_dir: paths::CNI_PLUGINS.into(),
            conflist: plugins(&["bridge", "ptp", "host-local", "portmap"]),
            modules: ["overlay", "br_netfilter"].map(String::from).into(),
            downloads: false,
        }
    }

    fn of(config: &ClusterConfig) -> Self {
        let mut needs = Self::usual();
        let groups = || config.groups.values();
        let any = |has: fn(&Group) -> bool| groups().any(has);
        let is_managed = config.is_managed() != Some(false);
        let data = groups()
            .flat_map(|group| &group.volumes)
            .map(|volume| volume.filesystem);
        let has_xfs = config
            .etcd
            .values()
            .map(|etcd| etcd.filesystem)
            .chain(data)
            .any(|filesystem| filesystem == Filesystem::Xfs);
        if is_managed && any(|group| group.role == Role::ControlPlane) {
            needs.programs.insert("kubeadm");
        }
        if has_xfs {
            needs.programs.insert("mkfs.xfs");
        }
        needs.optional_programs.clear();
        if is_managed {
            needs.optional_programs.insert("ctr");
        }
        if any(|group| group.instance_store) {
            needs.optional_programs.insert("mdadm");
        }
        needs.modules.extend(
            groups()
                .flat_map(|group| &group.kernel_modules)
                .map(|name| name.to_string()),
        );
        needs.downloads = any(|group| !group.binaries.is_empty());
        needs.bin_dir = config.cni.bin_dir.as_deref().unwrap_or(paths::CNI_PLUGINS).into();
        needs.conflist = match (config.cni.mode, &config.cni.conflist) {
            (CniMode::Bridge, _) => plugins(&["bridge", "host-local", "portmap"]),
            (CniMode::Ptp, _) => plugins(&["ptp", "host-local", "portmap"]),
            (CniMode::Conflist, Some(given)) => given.clone(),
            (CniMode::Conflist | CniMode::Daemonset, _) => plugins(&[]),
        };
        needs
    }

    fn unless_downloaded(&self, checked: Checked) -> Checked {
        match checked {
            Err(NotFine::Error(finding)) if self.downloads && finding.code() != Code::UnitMasked => Err(
                NotFine::Warning(finding.fixed_by("Install it in the image, unless the config's `binaries` bring it.")),
            ),
            other => other,
        }
    }
}

fn plugins(names: &[&str]) -> Conflist {
    let plugins = names.iter().map(|name| name.to_string()).collect();
    Conflist {
        json: Default::default(),
        version: render::cni::VERSION.into(),
        plugins,
    }
}

pub async fn examine(ports: &Ports, config: Option<&ClusterConfig>) -> Report {
    let doctor = Doctor {
        ports,
        deadline: Instant::now() + DEADLINE,
    };
    let needs = config.map_or_else(Needs::usual, Needs::of);
    let kubelet = async { Ok(format!("kubelet {}", programs::version_of(ports, "kubelet").await?)) };
    let checks: [Check; 8] = tokio::join!(
        doctor.check("runtime", async { needs.unless_downloaded(containerd(ports).await) }),
        doctor.check("kubelet", async { needs.unless_downloaded(kubelet.await) }),
        doctor.check("programs", async {
            needs.unless_downloaded(programs(ports, &needs).await)
        }),
        doctor.check("cni plugins", async {
            needs.unless_downloaded(cni_plugins(ports, &needs).await)
        }),
        doctor.check(
            "kernel modules",
            modules(ports, Vec::from_iter(needs.modules.iter().map(String::as_str)))
        ),
        doctor.check("nvme driver", modules(ports, vec!["nvme"])),
        doctor.check("agent", unit(ports, "bootstrap-agent.service")),
        doctor.check("leftovers", leftovers(ports)),
    )
    .into();
    Report::of(checks.into())
}

fn missing(summary: String) -> Finding {
    Finding::new(Code::ProgramMissing, summary)
}

async fn unit(ports: &Ports, name: &str) -> Checked {
    let unit = UnitSeen::on_disk(ports, name).await?;
    fail_on(unit.masked())?;
    if !unit.is_on_disk {
        return Err(missing(format!("there is no unit {name}")).into());
    }
    Ok(format!("{name} is installed"))
}

async fn containerd(ports: &Ports) -> Checked {
    let version = programs::version_of(ports, "containerd").await?;
    unit(ports, render::containerd::UNIT).await?;
    Ok(format!("containerd {version}, with its unit"))
}

async fn programs(ports: &Ports, needs: &Needs) -> Checked {
    let mut installed = BTreeSet::new();
    for directory in paths::PROGRAMS.split(':') {
        installed.extend(ports.files.list(directory).await?);
    }
    let lacking = |names: &BTreeSet<&str>| {
        let names = Vec::from_iter(names.iter().filter(|name| !installed.contains(**name)));
        if names.is_empty() {
            return None;
        }
        Some(missing(format!("the image lacks {}", text::list(names))))
    };
    fail_on(lacking(&needs.programs))?;
    let why = "Control planes need kubeadm, a restore needs ctr, and several instance-store disks need mdadm.";
    if let Some(finding) = lacking(&needs.optional_programs) {
        return Err(NotFine::Warning(finding.fixed_by(why)));
    }
    Ok(text::list(&needs.programs))
}

async fn cni_plugins(ports: &Ports, needs: &Needs) -> Checked {
    if needs.conflist.plugins.is_empty() {
        return Err(NotFine::Skipped("the network's DaemonSet brings them"));
    }
    fail_on(cni::unusable_plugin(ports, &needs.bin_dir, &needs.conflist).await?)?;
    Ok(format!("{} in {}", text::list(&needs.conflist.plugins), needs.bin_dir))
}

/// What a kernel can load or has built in, with the underscores that modprobe takes for hyphens.
async fn modules_of(ports: &Ports, kernel: &str) -> PortResult<BTreeSet<String>> {
    let mut names = BTreeSet::new();
    for index in ["modules.dep", "modules.builtin"] {
        let index = ports
            .files
            .read(&format!("{KERNELS}/{kernel}/{index}"))
            .await?
            .map(|file| file.text());
        let name = |line: &str| Some(line.split_once(".ko")?.0.rsplit('/').next()?.replace('-', "_"));
        names.extend(index.unwrap_or_default().lines().filter_map(name));
    }
    Ok(names)
}

/// A bake often installs a kernel that it does not boot, so every kernel on the disk is asked, and not the running one.
async fn modules(ports: &Ports, wanted: Vec<&str>) -> Checked {
    let mut kernels = Vec::new();
    for kernel in ports.files.list(KERNELS).await? {
        // A kernel that was removed leaves its indexes behind.
        let modules = ports.files.list(&format!("{KERNELS}/{kernel}/kernel")).await?;
        if modules.is_empty() {
            continue;
        }
        let has = modules_of(ports, &kernel).await?;
        let lacking = Vec::from_iter(wanted.iter().filter(|name| !has.contains(&name.replace('-', "_"))));
        if !lacking.is_empty() {
            let finding = missing(format!("the kernel {kernel} lacks {}", text::list(lacking)));
            return Err(finding
                .fixed_by("Install that kernel's extra modules, or remove the kernel.")
                .into());
        }
        kernels.push(kernel);
    }
    if kernels.is_empty() {
        return Err(missing(format!("{KERNELS} holds no kernel's modules")).into());
    }
    Ok(format!("{} in {}", text::list(wanted), text::list(kernels)))
}

/// The files and directories that only a node has.
async fn traces_of_a_node(ports: &Ports) -> PortResult<Vec<String>> {
    let mut found = Vec::new();
    for directory in [paths::STATE, paths::PKI, paths::KUBELET_PKI] {
        if !ports.files.walk(directory).await?.is_empty() {
            found.push(directory.to_owned());
        }
    }
    for file in [
        paths::KUBECONFIG,
        paths::BOOTSTRAP_KUBECONFIG,
        paths::AGENT_KUBECONFIG,
        paths::SUPER_ADMIN_KUBECONFIG,
        paths::CNI_CONFIG,
    ] {
        if ports.files.read(file).await?.is_some() {
            found.push(file.to_owned());
        }
    }
    let pods = ports.files.list(paths::STATIC_PODS).await?.into_iter();
    let pods = pods.filter(|name| name.starts_with("etcd") || name.starts_with("kube-apiserver"));
    found.extend(pods.map(|name| format!("{}/{name}", paths::STATIC_PODS)));
    Ok(found)
}

/// A node does not restart a containerd that has the right config, so it would miss what the node adds at boot.
async fn starts_containerd_too_soon(ports: &Ports) -> PortResult<bool> {
    let link = paths::boot_link(containerd::UNIT);
    let drop_in = drop_in_path(containerd::UNIT);
    Ok(ports.files.read(&drop_in).await?.is_some() && ports.files.read(&link).await?.is_some())
}

async fn leftovers(ports: &Ports) -> Checked {
    let found = traces_of_a_node(ports).await?;
    if !found.is_empty() {
        return Err(Finding::new(Code::ImageNotClean, "this disk has been a node")
            .with("left", text::list(found))
            .into());
    }
    if starts_containerd_too_soon(ports).await? {
        let finding = Finding::new(Code::ImageNotClean, "containerd has the agent's config, and is enabled");
        return Err(finding.fixed_by("systemctl disable containerd").into());
    }
    let shared = |path: &str, fix: &str| {
        let summary = format!("every instance of this image would have the same {path}");
        Err(NotFine::Warning(
            Finding::new(Code::ImageNotClean, summary).fixed_by(fix),
        ))
    };
    let is_set = async |path| -> PortResult<bool> {
        let file = ports.files.read(path).await?;
        Ok(file.is_some_and(|file| !matches!(file.text().trim(), "" | "uninitialized")))
    };
    if is_set(paths::BOOT_CONFIG).await? {
        return shared(
            paths::BOOT_CONFIG,
            "Delete it, unless the image is for that one group. It wins over user data.",
        );
    }
    if is_set(MACHINE_ID).await? {
        return shared(MACHINE_ID, "As the bake's last change: truncate -s 0 /etc/machine-id");
    }
    Ok("none".into())
}
