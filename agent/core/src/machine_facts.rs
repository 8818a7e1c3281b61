//! What nodeup and nodeadm find out about a machine before they write anything.

use crate::names::Version;
use crate::paths;
use crate::ports::{Entry, Outcome, PackageManager, Ports};
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;

pub const NVIDIA_RUNTIME: &str = "/usr/bin/nvidia-container-runtime";
pub const GVISOR_RUNTIME: &str = "/usr/bin/runsc";
/// Each in the order of preference. The first is where EKS' own images have it.
pub const USUAL_RUNC: &str = "/usr/sbin/runc";
/// In the order of systemd's search path.
pub const RUNC: [&str; 4] = ["/usr/local/sbin/runc", "/usr/local/bin/runc", USUAL_RUNC, "/usr/bin/runc"];
pub const ECR_PROVIDER: [&str; 3] = [
    "/etc/eks/image-credential-provider/ecr-credential-provider",
    "/usr/local/bin/ecr-credential-provider",
    "/usr/bin/ecr-credential-provider",
];
const NVIDIA_VENDOR: &str = "0x10de";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct MachineFacts {
    /// By Go's name for it.
    pub architecture: String,
    pub distribution: Distribution,
    pub interface: String,
    /// systemd-resolved runs, so pods need its list of servers and not its stub.
    pub has_resolved: bool,
    pub has_nvidia_gpu: bool,
    /// Those of the paths above that exist.
    pub programs: BTreeSet<String>,
    pub private_dns_name: Option<String>,
    pub kubelet: Option<Version>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Distribution {
    /// These two with their major version.
    Debian(u32),
    Ubuntu(u32),
    AmazonLinux,
    #[default]
    Other,
}

impl Distribution {
    /// From a name such as `debian-13`, `ubuntu-24.04` or `amzn-2023`.
    pub fn named(name: &str) -> Self {
        let name = name.to_ascii_lowercase();
        let digits: String =
            name.chars().skip_while(|c| !c.is_ascii_digit()).take_while(char::is_ascii_digit).collect();
        // Debian's testing suite has no number.
        let version = digits.parse().unwrap_or(u32::MAX);
        match name.split(|c: char| !c.is_ascii_alphabetic()).next().unwrap_or_default() {
            "debian" => Self::Debian(version),
            "ubuntu" => Self::Ubuntu(if digits.len() == 4 { version / 100 } else { version }),
            "amzn" | "amazon" | "amazonlinux" | "al" if version >= 2023 => Self::AmazonLinux,
            _ => Self::Other,
        }
    }

    pub fn package_manager(self) -> Option<PackageManager> {
        match self {
            Self::Debian(_) | Self::Ubuntu(_) => Some(PackageManager::Apt),
            Self::AmazonLinux => Some(PackageManager::Dnf),
            Self::Other => None,
        }
    }
}

impl MachineFacts {
    /// All but the last two, which only some configs need.
    pub async fn read(ports: &Ports) -> Outcome<Self> {
        let text =
            async |path: &str| Outcome::Ok(ports.files.read(path).await?.map(|it| it.text()).unwrap_or_default());
        let release = text("/etc/os-release").await?;
        let value = |key| release.lines().find_map(|line| line.strip_prefix(key)).unwrap_or_default().trim_matches('"');
        let mut facts = Self {
            architecture: if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" }.into(),
            distribution: Distribution::named(&format!("{}-{}", value("ID="), value("VERSION_ID="))),
            interface: ports.host.interface().await?,
            has_resolved: ports.files.read(paths::RESOLVED_UPSTREAMS).await?.is_some(),
            ..Self::default()
        };
        for device in ports.files.list("/sys/bus/pci/devices").await? {
            facts.has_nvidia_gpu |=
                text(&format!("/sys/bus/pci/devices/{device}/vendor")).await?.trim() == NVIDIA_VENDOR;
        }
        for path in [NVIDIA_RUNTIME, GVISOR_RUNTIME].into_iter().chain(RUNC).chain(ECR_PROVIDER) {
            facts.programs.extend((ports.downloads.entry(path).await? != Entry::Absent).then(|| path.into()));
        }
        Ok(facts)
    }

    pub fn first_of<'a>(&self, paths: &[&'a str]) -> Option<&'a str> {
        paths.iter().copied().find(|path| self.programs.contains(*path))
    }
}
