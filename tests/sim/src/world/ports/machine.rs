//! Files, the kernel and systemd.

use super::SimPorts;
use crate::machine::{Machine, Unsynced};
use agent_ports::{Secret, *};
use async_trait::async_trait;
use ipnet::IpNet;
use std::time::SystemTime;

#[async_trait]
impl Files for SimPorts {
    async fn read(&self, path: &str) -> PortResult<Option<Content>> {
        if path == agent_ports::paths::MACHINE_IDS[0] {
            return self
                .local("files:Get", path, |machine| Ok(Some(Content::private(&*machine.uuid))))
                .await;
        }
        self.on_host("files:Get", path, |state, id| state.read_file(id, path))
            .await
    }

    /// Half the file is beside its place first, and stays there if the agent dies.
    async fn write(&self, path: &str, content: &Content) -> PortResult<()> {
        let (folder, name) = path.rsplit_once('/').unwrap();
        let temporary = format!("{folder}/.{name}.agent-new");
        let half = Content::private(&content.bytes[..content.bytes.len() / 2]);
        if let Ok(tree) = self.world.lock().tree(&self.instance, path) {
            tree.insert(temporary.clone(), half);
        }
        let written = self
            .on_host("files:Write", path, |state, id| {
                state.write_file(id, path, content.clone())
            })
            .await;
        if let Ok(tree) = self.world.lock().tree(&self.instance, path) {
            tree.remove(&temporary);
        }
        written
    }

    async fn write_if(&self, path: &str, content: &Content, expected: Option<&[u8]>) -> PortResult<bool> {
        self.on_host("files:Write", path, |state, id| {
            match state.read_file(id, path)?.map(|it| it.bytes).as_deref() == expected {
                true => state.write_file(id, path, content.clone()).map(|()| true),
                false => Ok(false),
            }
        })
        .await
    }

    async fn overwrite(&self, path: &str, content: &Content) -> PortResult<()> {
        self.on_host("files:Overwrite", path, |state, id| {
            state
                .tree(id, path)?
                .get_mut(path)
                .ok_or("No such file or directory")?
                .bytes
                .clone_from(&content.bytes);
            // A cut in the middle of such a write may leave anything.
            state.machine(id).note_unsynced(Unsynced::File(path.into()));
            Ok(())
        })
        .await
    }

    async fn copy(&self, from: &str, to: &str) -> PortResult<()> {
        self.on_host("files:Write", to, |state, id| {
            let content = state.read_file(id, from)?.ok_or("No such file or directory")?;
            state.write_file(id, to, Content::private(content.bytes))
        })
        .await
    }

    async fn move_directory(&self, from: &str, to: &str) -> PortResult<()> {
        self.on_host("files:Move", to, |state, id| {
            state
                .list_files(id, to)?
                .is_empty()
                .then_some(())
                .ok_or("Directory not empty")?;
            let moved = state.take_files(id, from)?;
            (!moved.is_empty()).then_some(()).ok_or("No such file or directory")?;
            moved
                .into_iter()
                .try_for_each(|(path, content)| state.write_file(id, &path.replacen(from, to, 1), content))
        })
        .await
    }

    async fn remove_scratch(&self, path: &str) -> PortResult<()> {
        self.on_host("files:Remove", path, |state, id| {
            path.rsplit('/')
                .next()
                .filter(|name| name.starts_with(SCRATCH_PREFIX))
                .ok_or("it is not a scratch directory")?;
            state.take_files(id, path).map(drop)
        })
        .await
    }

    async fn tail(&self, path: &str) -> PortResult<String> {
        self.on_host("files:Get", path, |state, id| {
            Ok(state.read_file(id, path)?.ok_or("No such file")?.text())
        })
        .await
    }

    async fn examine_snapshot(&self, path: &str) -> PortResult<agent_ports::SnapshotFacts> {
        self.on_host("files:Get", path, |state, id| {
            let file = state.read_file(id, path)?.ok_or("No such file")?;
            // A simulated snapshot is a serial number.
            file.text().parse::<usize>().or(Err("it is not a snapshot of etcd"))?;
            Ok(agent_ports::SnapshotFacts {
                size: 20_512,
                etcd_version: Some(state.snapshot_version.parse()?),
            })
        })
        .await
    }

    async fn remove(&self, path: &str) -> PortResult<()> {
        self.on_host("files:Remove", path, |state, id| {
            state.check_removal(id, path);
            state.machine(id).symlinks.remove(path);
            Ok(_ = state.tree(id, path)?.remove(path))
        })
        .await
    }

    async fn list(&self, directory: &str) -> PortResult<Vec<String>> {
        self.on_host("files:List", directory, |state, id| state.list_files(id, directory))
            .await
    }

    async fn walk(&self, directory: &str) -> PortResult<Vec<String>> {
        let folder = format!("{directory}/");
        self.on_host("files:List", directory, |state, id| {
            Ok(state
                .tree(id, directory)?
                .keys()
                .filter(|path| path.starts_with(&folder))
                .cloned()
                .collect())
        })
        .await
    }
}

#[async_trait]
impl Host for SimPorts {
    fn now(&self) -> SystemTime {
        self.world.lock().now_at(&self.instance)
    }

    async fn agent_build(&self) -> PortResult<String> {
        self.local("host:GetBuild", "", |machine| Ok(machine.agent_build.clone()))
            .await
    }

    async fn run_image_credential_provider(
        &self,
        program: &str,
        request: &str,
        _: &[(String, String)],
    ) -> PortResult<Secret> {
        self.local("host:GetImageLogin", program, |machine| {
            machine.provide_login(program, request)
        })
        .await
    }

    async fn random(&self) -> PortResult<[u8; 32]> {
        self.on_host("host:GetRandom", "", |state, _| {
            Ok(std::array::from_fn(|_| state.random.u8(..)))
        })
        .await
    }

    async fn kubeadm(&self, words: &[&str], scratch: &str) -> PortResult<String> {
        self.on_host("host:Kubeadm", words[2], |state, id| state.kubeadm(id, words, scratch))
            .await
    }

    async fn apply_channel(&self, program: &str, channel: &str, environment: &[(String, String)]) -> PortResult<()> {
        self.on_host("channels:Apply", channel, |state, id| {
            let machine = state.machine(id);
            let kubeconfig = environment
                .iter()
                .find(|(name, _)| name == "KUBECONFIG")
                .map(|(_, path)| path);
            machine
                .leads_somewhere(program)
                .then_some(())
                .ok_or("it is not installed")?;
            kubeconfig
                .and_then(|path| machine.text(path))
                .ok_or("there is no kubeconfig")?;
            machine.runs_kops_api().then_some(()).ok_or("connection refused")?;
            state
                .cloud
                .stored(channel.trim_start_matches(&format!("{}/", crate::example::STORE)))
                .ok_or("no such channel")?;
            Ok(())
        })
        .await
    }

    async fn run_in_image(&self, image: &str, _: &str, words: &[String]) -> PortResult<()> {
        self.on_host("host:RunInImage", image, |state, id| {
            if !state.machine(id).images.contains(image) {
                return Err("the runtime does not have it".into());
            }
            state.etcdutl(id, words)
        })
        .await
    }

    async fn import_images(&self, _: &str, path: &str) -> PortResult<()> {
        self.local("runtime:ImportImages", path, |machine| {
            Ok(_ = machine.images.insert(machine.text(path).ok_or("No such file")?))
        })
        .await
    }

    async fn alias_image(&self, _: &str, image: &str, alias: &str) -> PortResult<()> {
        self.local("runtime:TagImage", alias, |machine| {
            machine
                .images
                .contains(image)
                .then(|| _ = machine.images.insert(alias.into()))
                .ok_or("not found".into())
        })
        .await
    }

    async fn missing_packages(&self, _: PackageManager, names: &[String]) -> PortResult<Vec<String>> {
        self.local("host:ListPackages", "", |machine| {
            Ok(names
                .iter()
                .filter(|it| !machine.packages.contains(*it))
                .cloned()
                .collect())
        })
        .await
    }

    async fn install_packages(&self, _: PackageManager, names: &[String]) -> PortResult<()> {
        self.local("host:InstallPackages", "", |machine| {
            for (package, unit) in [("chrony", "chrony.service"), ("logrotate", "logrotate.timer")] {
                if names.iter().any(|name| name == package) {
                    machine.write(&format!("/usr/lib/systemd/system/{unit}"), "[Install]\n");
                }
            }
            machine.packages.extend(names.iter().cloned());
            Ok(())
        })
        .await
    }

    async fn interface(&self) -> PortResult<String> {
        self.local("host:GetInterface", "", |_| Ok("ens5".into())).await
    }

    async fn keeps_sources(&self, range: IpNet) -> PortResult<bool> {
        self.local("host:GetNatRule", "", |machine| {
            Ok(machine.nat_exemptions.contains(&range))
        })
        .await
    }

    async fn keep_sources(&self, range: IpNet) -> PortResult<()> {
        self.local("host:AddNatRule", "", |machine| {
            Ok(_ = machine.nat_exemptions.insert(range))
        })
        .await
    }

    async fn stop_keeping_sources(&self, range: IpNet) -> PortResult<()> {
        let remove = |machine: &mut Machine| machine.nat_exemptions.take(&range).map(drop).ok_or("Bad rule".into());
        self.local("host:RemoveNatRule", "", remove).await
    }

    async fn resources(&self) -> PortResult<Resources> {
        self.local("host:GetResources", "", |_| {
            Ok(Resources {
                cpus: 2,
                memory_mib: 7680,
            })
        })
        .await
    }

    async fn mtu(&self) -> PortResult<u32> {
        self.local("host:GetMtu", "", |machine| Ok(machine.mtus["ens5"])).await
    }

    async fn link_mtu(&self, name: &str) -> PortResult<Option<u32>> {
        self.local("host:GetMtu", name, |machine| Ok(machine.mtus.get(name).copied()))
            .await
    }

    async fn set_link_mtu(&self, name: &str, mtu: u32) -> PortResult<()> {
        self.local("host:SetMtu", name, |machine| {
            *machine.mtus.get_mut(name).ok_or("No such file or directory")? = mtu;
            Ok(())
        })
        .await
    }

    async fn has_cgroup_v2(&self) -> PortResult<bool> {
        self.local("host:GetCgroups", "", |machine| Ok(machine.cgroup_v2)).await
    }

    async fn has_module(&self, name: &str) -> PortResult<bool> {
        self.local("host:GetModule", name, |machine| {
            Ok(machine.loaded_modules.contains(name))
        })
        .await
    }

    async fn load_module(&self, name: &str) -> PortResult<()> {
        self.local("host:LoadModule", name, |machine| machine.load_module(name))
            .await
    }

    async fn sysctl(&self, key: &str) -> PortResult<Option<String>> {
        self.local("host:GetSysctl", key, |machine| {
            Ok(machine.sysctls.get(key).map(|value| format!("{value}\n")))
        })
        .await
    }

    async fn set_sysctl(&self, key: &str, value: &str) -> PortResult<()> {
        self.local("host:SetSysctl", key, |machine| machine.set_sysctl(key, value))
            .await
    }

    async fn swaps(&self) -> PortResult<Vec<String>> {
        self.local("host:ListSwaps", "", |machine| Ok(machine.swaps.clone()))
            .await
    }

    async fn swap_off(&self, path: &str) -> PortResult<()> {
        self.local("host:SwapOff", path, |machine| {
            machine
                .swaps
                .extract_if(.., |swap| swap == path)
                .next()
                .map(drop)
                .ok_or("Invalid argument".into())
        })
        .await
    }

    async fn has_program(&self, program: &str) -> PortResult<bool> {
        let has = |it: &mut Machine| Ok(it.programs.contains_key(program) || it.plugins.contains_key(program));
        self.local("host:GetProgram", program, has).await
    }

    async fn version_of(&self, program: &str) -> PortResult<Option<String>> {
        self.local("host:GetVersion", program, |machine| {
            Ok(machine.programs.get(program).cloned())
        })
        .await
    }

    async fn cni_versions(&self, plugin: &str) -> PortResult<Option<Vec<String>>> {
        self.local("host:GetCniVersions", plugin, |machine| {
            Ok(machine.plugins.get(plugin).cloned())
        })
        .await
    }

    async fn run_credential_plugin(&self, words: &[String], _: &[(String, String)]) -> PortResult<Secret> {
        let output = |machine: &mut Machine| {
            machine
                .programs
                .get(&words[0])
                .map(Secret::new)
                .ok_or("it is not installed".into())
        };
        self.local("host:GetCredential", &words[0], output).await
    }
}

#[async_trait]
impl Systemd for SimPorts {
    async fn unit(&self, name: &str) -> PortResult<Unit> {
        self.local("systemd:GetUnit", name, |machine| Ok(machine.unit(name)))
            .await
    }

    async fn jobs(&self) -> PortResult<Vec<Job>> {
        self.local("systemd:ListJobs", "", |machine| Ok(machine.jobs())).await
    }

    async fn reload(&self) -> PortResult<()> {
        self.local("systemd:Reload", "", |machine| {
            machine.reload();
            Ok(())
        })
        .await
    }

    async fn enable(&self, name: &str) -> PortResult<()> {
        self.local("systemd:Enable", name, |machine| {
            machine.enable(name).map(|()| machine.has_stale_units = true)
        })
        .await
    }

    async fn enable_on_disk(&self, name: &str) -> PortResult<()> {
        self.local("systemd:Enable", name, |machine| machine.enable(name)).await
    }

    async fn disable(&self, name: &str) -> PortResult<()> {
        self.local("systemd:Disable", name, |machine| {
            machine.service(name).enabled = false;
            Ok(())
        })
        .await
    }

    async fn run(&self, verb: Verb, name: &str) -> PortResult<Option<String>> {
        self.local(&format!("systemd:{verb:?}"), name, |machine| machine.run(verb, name))
            .await
    }

    async fn journal(&self, name: &str, lines: usize) -> PortResult<String> {
        Ok(self.log(name, lines).await?.join("\n"))
    }

    async fn log(&self, name: &str, _: usize) -> PortResult<Vec<String>> {
        self.local("systemd:GetLog", name, |machine| {
            Ok(Vec::from_iter(machine.crash(name)))
        })
        .await
    }
}
