//! The kernel's settings, and the programs in the image.

use crate::answers::{Answers, Question};
use crate::network::cri;
use crate::{blocking, command, if_exists, packages, programs};
use agent_ports::fault::Fault;
use agent_ports::paths::{CONTAINERD_SOCKET, PROGRAM_ANSWERS};
use agent_ports::{Host, PackageManager, PortResult, Resources, Secret};
use async_trait::async_trait;
use ipnet::IpNet;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::SystemTime;
use std::{fs, io};

pub struct LinuxHost {
    answers: Answers,
}

impl Default for LinuxHost {
    fn default() -> Self {
        Self {
            answers: Answers::saved_in(Path::new(PROGRAM_ANSWERS)),
        }
    }
}

fn read(path: &str) -> PortResult<String> {
    fs::read_to_string(path).map_err(|error| Fault::local("read", path, error))
}

fn sysctl_path(key: &str) -> String {
    format!("/proc/sys/{}", key.replace('.', "/"))
}

fn mtu_path(link: &str) -> String {
    format!("/sys/class/net/{link}/mtu")
}

async fn run(program: &str, argument: &str) -> io::Result<()> {
    let mut command = command::new(program)?;
    command.arg("--").arg(argument);
    command::stdout(command::output_within(command, 300).await?).map(drop)
}

#[async_trait]
impl Host for LinuxHost {
    fn now(&self) -> SystemTime {
        SystemTime::now()
    }

    /// Builds between two releases share a version. A package keeps its files' times, so every install of one agrees.
    async fn agent_build(&self) -> PortResult<String> {
        const PROGRAM: &str = "/proc/self/exe";
        let file = fs::metadata(PROGRAM).map_err(|error| Fault::local("read", PROGRAM, error))?;
        Ok(format!(
            "{}-{}-{}",
            env!("CARGO_PKG_VERSION"),
            file.size(),
            file.mtime()
        ))
    }

    async fn random(&self) -> PortResult<[u8; 32]> {
        const SOURCE: &str = "/dev/random";
        let mut bytes = [0; 32];
        blocking("read", SOURCE, move || {
            fs::File::open(SOURCE)?.read_exact(&mut bytes).map(|()| bytes)
        })
        .await
    }

    async fn kubeadm(&self, words: &[&str], scratch: &str) -> PortResult<String> {
        programs::kubeadm(words, scratch)
            .await
            .map_err(|error| Fault::local("run", "kubeadm", error))
    }

    async fn run_image_credential_provider(
        &self,
        program: &str,
        request: &str,
        environment: &[(String, String)],
    ) -> PortResult<Secret> {
        programs::image_credential_provider(program, request, environment)
            .await
            .map_err(|error| Fault::local("run", program, error))
    }

    async fn apply_channel(&self, program: &str, channel: &str, environment: &[(String, String)]) -> PortResult<()> {
        programs::apply_channel(program, channel, environment)
            .await
            .map_err(|error| Fault::local("run", program, error))
    }

    async fn run_in_image(&self, image: &str, directory: &str, words: &[String]) -> PortResult<()> {
        let Some(id) = cri::image(CONTAINERD_SOCKET, image).await? else {
            return Err(Fault::local("run", image, "the runtime does not have it"));
        };
        programs::run_in_image(&id, directory, words)
            .await
            .map_err(|error| Fault::local("run", image, error))
    }

    async fn import_images(&self, socket: &str, path: &str) -> PortResult<()> {
        let [socket, archive] = [socket, path].map(String::from);
        blocking("import", path, move || programs::import_images(&socket, &archive)).await
    }

    async fn alias_image(&self, socket: &str, image: &str, alias: &str) -> PortResult<()> {
        programs::alias_image(socket, image, alias)
            .await
            .map_err(|error| Fault::local("tag", image, error))
    }

    async fn missing_packages(&self, manager: PackageManager, names: &[String]) -> PortResult<Vec<String>> {
        packages::missing(manager, names)
            .await
            .map_err(|error| Fault::local("list", "the installed packages", error))
    }

    async fn install_packages(&self, manager: PackageManager, names: &[String]) -> PortResult<()> {
        packages::install(manager, names)
            .await
            .map_err(|error| Fault::local("install", names.join(" "), error))
    }

    async fn keeps_sources(&self, range: IpNet) -> PortResult<bool> {
        programs::has_exemption(range)
            .await
            .map_err(|error| Fault::local("read the NAT rule for", range, error))
    }

    async fn keep_sources(&self, range: IpNet) -> PortResult<()> {
        programs::add_exemption(range)
            .await
            .map_err(|error| Fault::local("add a NAT rule for", range, error))
    }

    async fn stop_keeping_sources(&self, range: IpNet) -> PortResult<()> {
        programs::remove_exemption(range)
            .await
            .map_err(|error| Fault::local("remove the NAT rule for", range, error))
    }

    async fn resources(&self) -> PortResult<Resources> {
        // Not our own affinity or quota: kubelet's reservations are for the machine.
        let cpus = read("/proc/cpuinfo")?
            .lines()
            .filter(|line| line.starts_with("processor"))
            .count();
        let kib = |line: &str| {
            line.strip_prefix("MemTotal:")?
                .split_whitespace()
                .next()?
                .parse::<u64>()
                .ok()
        };
        let kib = read("/proc/meminfo")?.lines().find_map(kib);
        let kib = kib.ok_or_else(|| Fault::local("read", "/proc/meminfo", "it has no MemTotal"))?;
        // The total moves a little between boots, and that must not change kubelet's config.
        Ok(Resources {
            cpus: cpus.try_into().unwrap_or(u32::MAX),
            memory_mib: (kib / 1024).next_multiple_of(128),
        })
    }

    async fn interface(&self) -> PortResult<String> {
        let routes6 = read("/proc/net/ipv6_route").unwrap_or_default();
        let interface = default_interface(&read("/proc/net/route")?, &routes6);
        interface.ok_or_else(|| Fault::local("find", "the primary interface", "there is no default route"))
    }

    async fn mtu(&self) -> PortResult<u32> {
        let interface = self.interface().await?;
        let mtu = self.link_mtu(&interface).await?;
        mtu.ok_or_else(|| Fault::local("read the MTU of", interface, "it is gone"))
    }

    async fn link_mtu(&self, name: &str) -> PortResult<Option<u32>> {
        let path = mtu_path(name);
        let text = if_exists(fs::read_to_string(&path)).map_err(|error| Fault::local("read", &path, error))?;
        text.map(|text| text.trim().parse())
            .transpose()
            .map_err(|error| Fault::local("read", &path, error))
    }

    async fn set_link_mtu(&self, name: &str, mtu: u32) -> PortResult<()> {
        fs::write(mtu_path(name), mtu.to_string()).map_err(|error| Fault::local("set the MTU of", name, error))
    }

    async fn has_cgroup_v2(&self) -> PortResult<bool> {
        let path = "/sys/fs/cgroup/cgroup.controllers";
        fs::exists(path).map_err(|error| Fault::local("look for", path, error))
    }

    async fn has_module(&self, name: &str) -> PortResult<bool> {
        let name = name.replace('-', "_");
        if Path::new("/sys/module").join(&name).exists() {
            return Ok(true);
        }
        let release = read("/proc/sys/kernel/osrelease")?;
        let built_in = read(&format!("/lib/modules/{}/modules.builtin", release.trim())).unwrap_or_default();
        Ok(built_in.replace('-', "_").contains(&format!("/{name}.ko\n")))
    }

    async fn load_module(&self, name: &str) -> PortResult<()> {
        run("modprobe", name)
            .await
            .map_err(|error| Fault::local("load", name, error))
    }

    async fn sysctl(&self, key: &str) -> PortResult<Option<String>> {
        if_exists(fs::read_to_string(sysctl_path(key))).map_err(|error| Fault::local("read", key, error))
    }

    async fn set_sysctl(&self, key: &str, value: &str) -> PortResult<()> {
        fs::write(sysctl_path(key), value).map_err(|error| Fault::local("set", key, error))
    }

    async fn swaps(&self) -> PortResult<Vec<String>> {
        let swaps =
            if_exists(fs::read_to_string("/proc/swaps")).map_err(|error| Fault::local("read", "/proc/swaps", error))?;
        Ok(swaps
            .unwrap_or_default()
            .lines()
            .skip(1)
            .filter_map(|line| line.split_whitespace().next())
            .map(unescape)
            .collect())
    }

    async fn swap_off(&self, path: &str) -> PortResult<()> {
        run("swapoff", path)
            .await
            .map_err(|error| Fault::local("stop swapping to", path, error))
    }

    async fn has_program(&self, program: &str) -> PortResult<bool> {
        Ok(command::find(program).is_some())
    }

    async fn version_of(&self, program: &str) -> PortResult<Option<String>> {
        self.answers
            .ask(program, Question::Version)
            .await
            .map_err(|error| Fault::local("run", program, error))
    }

    async fn cni_versions(&self, plugin: &str) -> PortResult<Option<Vec<String>>> {
        let answer = self.answers.ask(plugin, Question::CniVersions).await;
        let versions = |answer: String| {
            let answer: serde_json::Value = serde_json::from_str(&answer).unwrap_or_default();
            serde_json::from_value(answer["supportedVersions"].clone()).unwrap_or_default()
        };
        Ok(answer
            .map_err(|error| Fault::local("run", plugin, error))?
            .map(versions))
    }

    async fn run_credential_plugin(&self, words: &[String], environment: &[(String, String)]) -> PortResult<Secret> {
        let program = words.first().map_or("", String::as_str);
        let run = async {
            let mut command = command::new(program)?;
            command.args(words.iter().skip(1)).envs(environment.iter().cloned());
            let mut output = command::output_within(command, 15).await?;
            if !output.status.success() {
                output.stdout.clear(); // It may hold a token, and would be quoted in the error.
            }
            command::stdout(output)
        };
        run.await
            .map(Secret::new)
            .map_err(|error| Fault::local("run", program, error))
    }
}

/// The interface of the best default route, from `/proc/net/route` and else `/proc/net/ipv6_route`.
fn default_interface(routes: &str, routes6: &str) -> Option<String> {
    let v4 = routes
        .lines()
        .filter_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
            [name, "00000000", _, _, _, _, metric, "00000000", ..] => Some((metric.parse::<u32>().ok()?, name)),
            _ => None,
        });
    let v6 = routes6
        .lines()
        .filter_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
            [_, "00", _, _, _, metric, _, _, _, name] if name != "lo" => {
                Some((u32::from_str_radix(metric, 16).ok()?, name))
            }
            _ => None,
        });
    v4.min().or(v6.min()).map(|(_, name)| name.into())
}

/// Undoes the escapes in paths under `/proc`.
pub(crate) fn unescape(path: &str) -> String {
    path.replace("\\040", " ")
        .replace("\\011", "\t")
        .replace("\\012", "\n")
        .replace("\\134", "\\")
}

#[cfg(test)]
mod tests {
    use super::default_interface;

    #[test]
    fn the_best_default_route_names_the_interface() {
        let routes = "Iface\tDestination\tGateway\tFlags\tRefCnt\tUse\tMetric\tMask\n\
                      cni0\t00006064\t00000000\t0001\t0\t0\t0\t00FFFFFF\t0\n\
                      ens6\t00000000\t012014AC\t0003\t0\t0\t200\t00000000\t0\n\
                      ens5\t00000000\t012014AC\t0003\t0\t0\t100\t00000000\t0\n";
        let routes6 = "0 00 0 00 0 ffffffff 1 0 00200200 lo\n0 00 0 00 fe80 00000400 1 0 00450003 ens7\n";
        assert_eq!(default_interface(routes, routes6).as_deref(), Some("ens5"));
        assert_eq!(default_interface("", routes6).as_deref(), Some("ens7"));
        assert_eq!(default_interface("", ""), None);
    }
}
