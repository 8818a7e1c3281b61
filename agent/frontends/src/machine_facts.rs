//! What nodeup and nodeadm find out about a machine before they write anything.

use agent_model::values::PlainPath;
use agent_ports::names::Version;
use agent_ports::{Entry, PackageManager, PortResult, Ports, paths};
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;

pub const NVIDIA_RUNTIME: &str = "/usr/bin/nvidia-container-runtime";
pub const GVISOR_RUNTIME: &str = "/usr/bin/runsc";
/// The snapshotter, and the program with which it unpacks.
pub const SOCI_SNAPSHOTTER: [&str; 2] = ["/usr/bin/soci-snapshotter-grpc", "/usr/bin/unpigz"];
/// Each in the order of preference. The first is where EKS' own images have it.
pub const USUAL_RUNC: &str = "/usr/sbin/runc";
/// Where runc may be, in the order of systemd's search path.
pub const RUNC: [&str; 4] = [
    "/usr/local/sbin/runc",
    "/usr/local/bin/runc",
    USUAL_RUNC,
    "/usr/bin/runc",
];
pub const ECR_PROVIDER: [&str; 3] = [
    "/etc/eks/image-credential-provider/ecr-credential-provider",
    "/usr/local/bin/ecr-credential-provider",
    "/usr/bin/ecr-credential-provider",
];
const NVIDIA_VENDOR: &str = "0x10de";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct MachineFacts {
    /// The CPU architecture, as Go names it.
    pub architecture: String,
    pub distribution: Distribution,
    pub interface: String,
    /// systemd-resolved runs, so pods need its list of servers and not its stub.
    pub has_resolved: bool,
    pub has_nvidia_gpu: bool,
    /// The programs, among the paths above, that the machine has.
    pub programs: BTreeSet<String>,
    pub private_dns_name: Option<String>,
    pub kubelet: Option<Version>,
    /// The names that the metadata service gives the instance.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub host_names: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub login: Option<Login>,
}

/// The account with which people log in to the distribution's cloud image.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Login {
    pub user_id: u32,
    pub home: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Distribution {
    /// This variant and the next hold the major version.
    Debian(u32),
    Ubuntu(u32),
    /// Amazon Linux 2023 or later.
    AmazonLinux,
    /// RHEL or one of its rebuilds, with its major version. Fedora's is above theirs, and it is like the newest.
    RedHat(u32),
    #[default]
    Other,
}

impl Distribution {
    /// Parses a name such as `debian-13`, `ubuntu-24.04` or `amzn-2023`.
    pub fn named(name: &str) -> Self {
        let name = name.to_ascii_lowercase();
        let digits: String = name
            .chars()
            .skip_while(|c| !c.is_ascii_digit())
            .take_while(char::is_ascii_digit)
            .collect();
        // Debian's testing suite has no number.
        let version = digits.parse().unwrap_or(u32::MAX);
        match name
            .split(|c: char| !c.is_ascii_alphabetic())
            .next()
            .unwrap_or_default()
        {
            "debian" => Self::Debian(version),
            "ubuntu" => Self::Ubuntu(if digits.len() == 4 { version / 100 } else { version }),
            "amzn" | "amazon" | "amazonlinux" | "al" if version >= 2023 => Self::AmazonLinux,
            "rhel" | "rocky" | "centos" | "almalinux" | "fedora" => Self::RedHat(version),
            _ => Self::Other,
        }
    }

    /// Whether the distribution's kernel has no modules for iptables.
    pub fn has_only_nftables(self) -> bool {
        matches!(self, Self::RedHat(10..))
    }

    pub fn package_manager(self) -> Option<PackageManager> {
        match self {
            Self::Debian(_) | Self::Ubuntu(_) => Some(PackageManager::Apt),
            Self::AmazonLinux | Self::RedHat(_) => Some(PackageManager::Dnf),
            Self::Other => None,
        }
    }
}

impl MachineFacts {
    /// Reads the facts that every config needs, which are the fields up to `programs`.
    pub async fn read(ports: &Ports) -> PortResult<Self> {
        let text = async |path: &str| {
            let content = ports.files.read(path).await?;
            PortResult::Ok(content.map(|content| content.text()).unwrap_or_default())
        };
        let release = text("/etc/os-release").await?;
        let value = |key| {
            release
                .lines()
                .find_map(|line| line.strip_prefix(key))
                .unwrap_or_default()
                .trim_matches('"')
        };
        let mut facts = Self {
            architecture: if cfg!(target_arch = "aarch64") {
                "arm64"
            } else {
                "amd64"
            }
            .into(),
            distribution: Distribution::named(&format!("{}-{}", value("ID="), value("VERSION_ID="))),
            interface: ports.host.interface().await?,
            has_resolved: ports.files.read(paths::RESOLVED_UPSTREAMS).await?.is_some(),
            ..Self::default()
        };
        for device in ports.files.list("/sys/bus/pci/devices").await? {
            facts.has_nvidia_gpu |=
                text(&format!("/sys/bus/pci/devices/{device}/vendor")).await?.trim() == NVIDIA_VENDOR;
        }
        for path in [NVIDIA_RUNTIME, GVISOR_RUNTIME]
            .into_iter()
            .chain(SOCI_SNAPSHOTTER)
            .chain(RUNC)
            .chain(ECR_PROVIDER)
        {
            if ports.downloads.entry(path).await? != Entry::Absent {
                facts.programs.insert(path.into());
            }
        }
        Ok(facts)
    }

    pub fn first_of<'a>(&self, paths: &[&'a str]) -> Option<&'a str> {
        paths.iter().copied().find(|path| self.programs.contains(*path))
    }
}

impl Login {
    const USUAL_NAMES: [&str; 5] = ["ubuntu", "admin", "ec2-user", "rocky", "centos"];

    pub async fn find(ports: &Ports) -> PortResult<Option<Self>> {
        let accounts = ports
            .files
            .read("/etc/passwd")
            .await?
            .map(|file| file.text())
            .unwrap_or_default();
        let login = |line: &str| match line.split(':').collect::<Vec<_>>()[..] {
            [name, _, user_id, _, _, home, _] if Self::USUAL_NAMES.contains(&name) => Some(Self {
                user_id: user_id.parse().ok()?,
                home: home.parse::<PlainPath>().ok()?.to_string(),
            }),
            _ => None,
        };
        Ok(accounts.lines().find_map(login))
    }
}
