//! The agent's ports, on the simulated world. Harm that a real system would suffer in silence is recorded here.

use crate::cloud::{Api, ApiError};
use crate::faults::Effect;
use crate::machine::{Machine, Platter};
use crate::world::{State, World};
use agent_core::fault::{Fault, Kind, Step};
use agent_core::names::{DnsName, InstanceId, VolumeId, ZoneId};
use agent_core::phases::marks;
use agent_core::pki::Secret;
use agent_core::ports::*;
use async_trait::async_trait;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};
use tokio::time::sleep;

pub struct SimPorts {
    pub world: World,
    pub instance: String,
}

impl SimPorts {
    pub fn into_ports(self) -> Ports {
        let it = Arc::new(self);
        Ports {
            metadata: it.clone(),
            s3: it.clone(),
            ec2: it.clone(),
            route53: it.clone(),
            files: it.clone(),
            host: it.clone(),
            disks: it.clone(),
            systemd: it.clone(),
            network: it,
        }
    }

    async fn call<T>(&self, action: &str, target: &str, work: impl FnOnce(&mut State) -> Api<T>) -> Outcome<T> {
        let host = match action.split(':').next() {
            Some("route53") => Some("route53.amazonaws.com".to_owned()),
            Some(service @ ("ec2" | "s3")) => Some(format!("{service}.us-west-2.amazonaws.com")),
            Some("metadata") => Some("169.254.169.254".into()),
            Some("api") => Some(crate::example::record("api")),
            _ => None,
        };
        let silence = async |step| {
            sleep(Duration::from_secs(if step == Step::Reply { 10 } else { 5 })).await;
            let message = if step == Step::Tls { "invalid peer certificate: UnknownIssuer" } else { "timed out" };
            let kind = host.clone().map_or(Kind::Local, |host| Kind::Unreachable { host, step });
            Err(Fault::new(kind, action, target, message))
        };
        sleep(Duration::from_millis(if host.is_some() { 30 } else { 1 })).await;
        let effect = self.world.lock().cloud.faults.admit(&self.instance, action, target);
        let result = match &effect {
            Some(Effect::Refuse(error)) => Err(error.clone()),
            Some(Effect::Drop(step)) => return silence(*step).await,
            Some(Effect::Freeze { after_effect: false }) => std::future::pending().await,
            None | Some(Effect::LoseReply | Effect::Freeze { after_effect: true }) => {
                let mut state = self.world.lock();
                state.advance(&self.instance);
                work(&mut state).map(Some)
            }
        };
        let result = result.map(Option::unwrap).map_err(|error| match &host {
            Some(_) => Fault {
                request_id: Some("req-0001".into()),
                ..Fault::from_aws(action, target, error.status, &error.code, &error.message)
            },
            None => Fault::local(action, target, error.message),
        });
        match effect {
            Some(Effect::LoseReply) => silence(Step::Reply).await,
            Some(Effect::Freeze { .. }) => std::future::pending().await,
            _ => result,
        }
    }

    async fn aws<T>(&self, action: &str, target: &str, work: impl FnOnce(&mut State) -> Api<T>) -> Outcome<T> {
        if !self.world.lock().cloud.instances.get(&self.instance).is_none_or(|it| it.has_role) {
            return Err(Fault::new(Kind::NoCredentials, action, target, "no providers in chain provided credentials"));
        }
        self.call(action, target, work).await
    }

    async fn local<T>(
        &self,
        action: &str,
        target: &str,
        work: impl FnOnce(&mut Machine) -> Result<T, String>,
    ) -> Outcome<T> {
        self.call(action, target, |state| work(state.machine(&self.instance)).map_err(local_error)).await
    }

    async fn on_disk<T>(
        &self,
        action: &str,
        disk: &Disk,
        work: impl FnOnce(&mut State, &VolumeId) -> Result<T, String>,
    ) -> Outcome<T> {
        self.call(action, &disk.name, |state| {
            let volume = state.machine(&self.instance).open(disk).map_err(local_error)?;
            match state.machine(&self.instance).is_in_use(&volume) {
                true => Err(local_error("Device or resource busy".into())),
                false if state.platter(&volume).unreadable => Err(local_error("Input/output error".into())),
                false => work(state, &volume).map_err(local_error),
            }
        })
        .await
    }
}

fn local_error(message: String) -> ApiError {
    ApiError::new(0, "", message)
}

#[async_trait]
impl Metadata for SimPorts {
    async fn get(&self, path: &str) -> Outcome<Option<Vec<u8>>> {
        self.call("metadata:Get", path, |state| Ok(state.cloud.instances[&self.instance].metadata(path))).await
    }

    async fn time(&self) -> Outcome<SystemTime> {
        self.call("metadata:GetTime", "", |state| Ok(state.now() - state.clock_step)).await
    }
}

#[async_trait]
impl S3 for SimPorts {
    async fn get(&self, region: &str, bucket: &str, key: &str) -> Outcome<Option<Vec<u8>>> {
        let path = format!("{bucket}/{key}");
        self.aws("s3:GetObject", &arn::s3(region, &path), |state| Ok(state.cloud.object(&path).ok())).await
    }

    async fn put(&self, region: &str, bucket: &str, key: &str, body: &[u8]) -> Outcome<()> {
        let path = format!("{bucket}/{key}");
        self.aws("s3:PutObject", &arn::s3(region, &path), |state| Ok(_ = state.cloud.objects.insert(path, body.into())))
            .await
    }

    async fn list(&self, region: &str, bucket: &str, prefix: &str) -> Outcome<Vec<String>> {
        let key = |path: &String| {
            Some(path.strip_prefix(&format!("{bucket}/")).filter(|key| key.starts_with(prefix))?.to_owned())
        };
        self.aws("s3:ListBucket", &arn::s3(region, bucket), |state| {
            Ok(state.cloud.objects.keys().filter_map(key).collect())
        })
        .await
    }
}

#[async_trait]
impl Ec2 for SimPorts {
    async fn volumes(&self, _: &str, tag_keys: &[String]) -> Outcome<Vec<Volume>> {
        self.aws("ec2:DescribeVolumes", "*", |state| Ok(state.cloud.ec2.describe(tag_keys))).await
    }

    async fn attach(&self, region: &str, volume: &VolumeId, instance: &InstanceId, device: &str) -> Outcome<()> {
        self.aws("ec2:AttachVolume", &arn::volume(region, volume), |state| state.cloud.attach(volume, instance, device))
            .await
    }

    async fn detach(&self, region: &str, volume: &VolumeId, instance: &InstanceId) -> Outcome<()> {
        self.aws("ec2:DetachVolume", &arn::volume(region, volume), |state| {
            let harms = **instance != self.instance || state.machine(instance).is_in_use(volume);
            state.harm_if(harms, format!("{} detached {volume}, which {instance} was using", self.instance));
            state.cloud.ec2.detach(volume, instance)
        })
        .await
    }

    async fn tag(&self, region: &str, volume: &VolumeId, key: &str, value: &str) -> Outcome<()> {
        self.aws("ec2:CreateTags", &arn::volume(region, volume), |state| state.cloud.ec2.tag(volume, key, value)).await
    }
}

#[async_trait]
impl Route53 for SimPorts {
    async fn zones_named(&self, _: &str, name: &DnsName) -> Outcome<Vec<Zone>> {
        let zones =
            self.aws("route53:ListHostedZonesByName", "*", |state| state.cloud.route53.zones_from(name)).await?;
        Ok(zones.into_iter().filter(|zone| zone.name == **name).collect())
    }

    async fn zone(&self, _: &str, id: &ZoneId) -> Outcome<Zone> {
        self.aws("route53:GetHostedZone", id, |state| Ok(state.cloud.route53.zone(id)?.zone.clone())).await
    }

    async fn records(&self, _: &str, zone: &ZoneId, name: &DnsName) -> Outcome<Vec<RecordSet>> {
        let (sets, _) = self
            .aws("route53:ListResourceRecordSets", zone, |state| state.cloud.route53.page(zone, (name, ""), 8))
            .await?;
        Ok(sets.into_iter().filter(|set| set.name == **name).collect())
    }

    async fn change(&self, region: &str, zone: &ZoneId, changes: &[Change]) -> Outcome<String> {
        self.aws("route53:ChangeResourceRecordSets", &arn::route53(region, &format!("hostedzone/{zone}")), |state| {
            for Change::Create(set) | Change::Delete(set) in changes {
                let label = set.name.split('.').next().unwrap_or_default();
                if let Some(member) = label.strip_prefix("etcd-").and_then(|rest| rest.chars().last()) {
                    let lock = state.cloud.volume_of("main", member);
                    let harms = !state.machine(&self.instance).disks.contains_key(&lock);
                    state.harm_if(harms, format!("{} changed {} without holding {lock}", self.instance, set.name));
                }
            }
            state.cloud.route53.change(zone, changes)
        })
        .await
    }

    async fn is_in_sync(&self, _: &str, change: &str) -> Outcome<bool> {
        self.aws("route53:GetChange", change, |state| state.cloud.route53.is_in_sync(change)).await
    }
}

#[async_trait]
impl Files for SimPorts {
    async fn read(&self, path: &str) -> Outcome<Option<Content>> {
        self.local("files:Get", path, |machine| Ok(machine.files.get(path).cloned())).await
    }

    async fn write(&self, path: &str, content: &Content) -> Outcome<()> {
        self.local("files:Write", path, |machine| Ok(_ = machine.files.insert(path.into(), content.clone()))).await
    }

    async fn remove(&self, path: &str) -> Outcome<()> {
        self.local("files:Remove", path, |machine| Ok(_ = machine.files.remove(path))).await
    }

    async fn list(&self, directory: &str) -> Outcome<Vec<String>> {
        self.local("files:List", directory, |machine| Ok(machine.list(directory.trim_end_matches('/')))).await
    }
}

#[async_trait]
impl Host for SimPorts {
    fn now(&self) -> SystemTime {
        self.world.lock().now()
    }

    async fn resources(&self) -> Outcome<Resources> {
        self.local("host:GetResources", "", |_| Ok(Resources { cpus: 2, memory_mib: 7680 })).await
    }

    async fn mtu(&self) -> Outcome<u32> {
        self.local("host:GetMtu", "", |_| Ok(9001)).await
    }

    async fn has_cgroup_v2(&self) -> Outcome<bool> {
        self.local("host:GetCgroups", "", |machine| Ok(machine.cgroup_v2)).await
    }

    async fn has_module(&self, name: &str) -> Outcome<bool> {
        self.local("host:GetModule", name, |machine| Ok(machine.loaded_modules.contains(name))).await
    }

    async fn load_module(&self, name: &str) -> Outcome<()> {
        self.local("host:LoadModule", name, |machine| machine.load_module(name)).await
    }

    async fn sysctl(&self, key: &str) -> Outcome<Option<String>> {
        self.local("host:GetSysctl", key, |machine| Ok(machine.sysctls.get(key).cloned())).await
    }

    async fn set_sysctl(&self, key: &str, value: &str) -> Outcome<()> {
        self.local("host:SetSysctl", key, |machine| machine.set_sysctl(key, value)).await
    }

    async fn swaps(&self) -> Outcome<Vec<String>> {
        self.local("host:ListSwaps", "", |machine| Ok(machine.swaps.clone())).await
    }

    async fn swap_off(&self, path: &str) -> Outcome<()> {
        self.local("host:SwapOff", path, |machine| {
            machine.swaps.retain(|swap| swap != path);
            Ok(())
        })
        .await
    }

    async fn version_of(&self, program: &str) -> Outcome<Option<String>> {
        self.local("host:GetVersion", program, |machine| Ok(machine.programs.get(program).cloned())).await
    }

    async fn cni_versions(&self, plugin: &str) -> Outcome<Option<Vec<String>>> {
        self.local("host:GetCniVersions", plugin, |machine| Ok(machine.plugins.get(plugin).cloned())).await
    }

    async fn run_credential_plugin(&self, words: &[String], _: &[(String, String)]) -> Outcome<Secret> {
        let output = |machine: &mut Machine| {
            machine.programs.get(&words[0]).map(Secret::new).ok_or("it is not installed".into())
        };
        self.local("host:GetCredential", &words[0], output).await
    }
}

#[async_trait]
impl Disks for SimPorts {
    async fn list(&self) -> Outcome<Vec<Disk>> {
        self.local("disks:List", "", |machine| Ok(machine.disks.values().cloned().collect())).await
    }

    async fn follow(&self, path: &str) -> Outcome<Option<String>> {
        self.local("disks:GetLink", path, |machine| Ok(machine.follow(path))).await
    }

    async fn driverless_controllers(&self) -> Outcome<Vec<String>> {
        self.local("disks:ListControllers", "", |it| {
            Ok(Vec::from_iter((!it.nvme_driver).then(|| "0000:00:1f.0".into())))
        })
        .await
    }

    async fn mounts(&self) -> Outcome<Vec<Mount>> {
        self.local("disks:ListMounts", "", |machine| Ok(machine.mounts.clone())).await
    }

    async fn is_in_use(&self, disk: &Disk) -> Outcome<bool> {
        self.local("disks:GetUse", &disk.name, |machine| Ok(machine.is_in_use(&machine.open(disk)?))).await
    }

    async fn probe(&self, disk: &Disk) -> Outcome<Probe> {
        self.on_disk("disks:GetProbe", disk, |state, volume| Ok(state.platter(volume).probe.clone())).await
    }

    async fn root_entries(&self, disk: &Disk) -> Outcome<Vec<String>> {
        self.on_disk("disks:ListRoot", disk, |state, volume| Ok(state.platter(volume).root.clone())).await
    }

    /// In two steps, like the real mkfs, so that it can be cut short with only its backups written.
    async fn format(&self, disk: &Disk, seen: &Probe, format: &Format) -> Outcome<()> {
        let made = Signature {
            kind: format.filesystem.name().into(),
            uuid: Some(format.uuid),
            label: Some(format.label.clone()),
        };
        self.on_disk("disks:FormatBegin", disk, |state, volume| {
            let Platter { probe, precious, formats, .. } = state.platter(volume).clone();
            (probe == *seen).then_some(()).ok_or("its contents changed")?;
            state.harm_if(precious, format!("{volume} was formatted with data on it"));
            let probe = Probe { remains: vec![Signature { label: None, ..made.clone() }], ..Probe::default() };
            *state.platter(volume) = Platter { probe, formats: formats + 1, ..Platter::default() };
            Ok(())
        })
        .await?;
        self.on_disk(
            "disks:FormatEnd",
            disk,
            |state, volume| Ok(_ = state.platter(volume).probe.signature.insert(made)),
        )
        .await
    }

    async fn check(&self, disk: &Disk, _: Filesystem) -> Outcome<Checked> {
        let damaged = self.on_disk("disks:Check", disk, |state, volume| Ok(state.platter(volume).damaged)).await?;
        Ok(if damaged {
            Checked::Damaged("UNEXPECTED INCONSISTENCY; RUN fsck MANUALLY.".into())
        } else {
            Checked::Sound
        })
    }

    async fn mount(&self, disk: &Disk, _: Filesystem, path: &str) -> Outcome<()> {
        self.on_disk("disks:Mount", disk, |state, volume| {
            state.platter(volume).probe.signature.as_ref().ok_or("wrong fs type, bad superblock")?;
            let by_tag = state.cloud.ec2.volume(volume).tags.contains_key(marks::USED_TAG);
            let by_store = state.cloud.objects.keys().any(|key| key.ends_with(&marks::used_key(volume)));
            state.harm_if(!by_tag && !by_store, format!("{volume} was mounted before it was marked as used"));
            state.harm_if(!path.ends_with(&**volume), format!("{volume} was mounted at {path}"));
            state.platter(volume).precious = true;
            let mount =
                Mount { path: path.into(), source: disk.to_string(), number: disk.number.clone(), read_only: false };
            state.machine(&self.instance).mounts.push(mount);
            Ok(())
        })
        .await
    }

    async fn unmount(&self, path: &str) -> Outcome<()> {
        self.local("disks:Unmount", path, |machine| {
            (!machine.busy_mounts.contains(path)).then_some(()).ok_or("Device or resource busy")?;
            machine.mounts.retain(|mount| mount.path != path);
            Ok(())
        })
        .await
    }
}

#[async_trait]
impl Systemd for SimPorts {
    async fn unit(&self, name: &str) -> Outcome<Unit> {
        self.local("systemd:GetUnit", name, |machine| Ok(machine.unit(name))).await
    }

    async fn jobs(&self) -> Outcome<Vec<Job>> {
        self.local("systemd:ListJobs", "", |machine| Ok(machine.jobs())).await
    }

    async fn reload(&self) -> Outcome<()> {
        self.local("systemd:Reload", "", |machine| {
            machine.reload();
            Ok(())
        })
        .await
    }

    async fn enable(&self, name: &str) -> Outcome<()> {
        self.local("systemd:Enable", name, |machine| machine.enable(name)).await
    }

    async fn run(&self, verb: Verb, name: &str) -> Outcome<Option<String>> {
        self.local(&format!("systemd:{verb:?}"), name, |machine| machine.run(verb, name)).await
    }

    async fn journal(&self, name: &str, lines: usize) -> Outcome<String> {
        Ok(self.log(name, lines).await?.join("\n"))
    }

    async fn log(&self, name: &str, _: usize) -> Outcome<Vec<String>> {
        self.local("systemd:GetLog", name, |machine| Ok(Vec::from_iter(machine.crash(name)))).await
    }
}

#[async_trait]
impl Network for SimPorts {
    async fn query(&self, server: Option<IpAddr>, name: &str, kind: &str) -> Outcome<Answer> {
        self.call("dns:Get", name, |state| Ok(state.resolver.query(&mut state.cloud.route53, server, name, kind))).await
    }

    async fn runtime_status(&self, socket: &str) -> Outcome<RuntimeStatus> {
        self.local("runtime:GetStatus", socket, |machine| {
            machine.is_up("containerd.service").then_some(()).ok_or("Connection refused")?;
            let systemd = machine.text(agent_core::paths::CONTAINERD_CONFIG).is_some_and(|it| it.contains("SystemdCgroup = true"));
            let config = serde_json::json!({ "containerd": { "runtimes": { "runc": { "options": { "SystemdCgroup": systemd } } } } });
            Ok(RuntimeStatus { runtime_ready: true, network_ready: machine.has_cni_config(), message: String::new(), config })
        })
        .await
    }

    async fn get(&self, url: &str) -> Outcome<Reply> {
        let healthy = Reply { status: 200, body: b"ok".into() };
        self.local("kubelet:GetHealth", url, |it| {
            it.is_up("kubelet.service").then_some(healthy).ok_or("Connection refused".into())
        })
        .await
    }

    async fn api_get(&self, access: &ApiAccess, path: &str) -> Outcome<Reply> {
        self.call("api:Get", path, |state| Ok(state.cluster.get(&access.credential, path))).await
    }
}
