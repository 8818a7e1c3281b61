//! What goes wrong in a life, beyond single calls, and how an operator mends the part that needs one.

use super::{AWS, Life, ZONES};
use crate::cloud::{ACCOUNT, REGION};
use crate::faults::Effect;
use crate::marks;
use crate::{Instance, example};
use agent_core::admin::member::Membership;
use agent_model::finding::Code;
use agent_model::pki;
use agent_ports::fault::Step;
use agent_ports::names::VolumeId;
use agent_ports::{Probe, paths};
use std::collections::BTreeMap;
use tokio::time::{Instant, timeout};

/// It sorts after ours, and so does no harm.
const FOREIGN_FILE: &str = "/etc/cni/net.d/99-theirs.conflist";

pub(super) enum Damage {
    LostDisk(char),
    /// With what a probe should find.
    Wiped(VolumeId, Box<Probe>),
    ForeignRecord(String),
}

impl Life {
    pub(super) fn set_traps(&mut self) {
        if !self.shape.has_cluster_toml() {
            return;
        }
        let name =
            (self.random.u8(..4) == 0).then(|| example::record(&format!("etcd-{}", ZONES[self.random.usize(..3)])));
        self.world.with(|state| {
            name.iter()
                .for_each(|name| state.cloud.route53.first_zone().set(name, "A", &["192.0.2.7"]));
            state
                .referee
                .foreign
                .extend(name.iter().cloned().chain([FOREIGN_FILE.into()]));
        });
        self.damage.extend(name.map(Damage::ForeignRecord));
    }

    /// Some members come with another program's raw data on a disk, to which stale links lead.
    pub(super) fn launch(&mut self, group: &str, zone: char) -> Instance {
        self.count_boot(group);
        let instance = self.shape.launch(&self.world, (group, zone), self.is_elaborate);
        if !self.shape.has_cluster_toml() {
            return instance;
        }
        let has_decoy = group != "nodes" && self.random.u8(..4) == 0;
        self.world.with(|state| {
            state.machine(&instance.id).write(FOREIGN_FILE, "{}");
            if has_decoy {
                let links = state.cloud.ec2.all().into_iter().map(|it| {
                    (
                        format!("/dev/disk/by-id/nvme-Amazon_Elastic_Block_Store_{}", it.id.serial()),
                        "nvme1n1".into(),
                    )
                });
                state.machine(&instance.id).links = links.collect();
                let decoy = state
                    .cloud
                    .ec2
                    .create(&state.cloud.instances[&instance.id].zone, BTreeMap::new());
                state.platter(&decoy).precious = true;
                state.cloud.attach(&decoy, &instance.id, "/dev/sdf").unwrap();
            }
        });
        if self.is_elaborate {
            self.enrol(&instance);
        }
        instance
    }

    pub(super) async fn strike(&mut self) {
        let index = self.random.usize(..self.nodes.len());
        let (id, is_member) = (self.nodes[index].instance.id.clone(), self.is_member(index));
        let event = match self.random.u8(..34) {
            0 | 1 if self.has_hooks_and_extras() => self.scale(index),
            2 => {
                self.nodes[index].instance.machine(|machine| machine.agent_build += "+");
                self.nodes[index].restart_agent();
                "another build of the agent is installed"
            }
            0..4 => {
                self.nodes[index].restart_agent();
                "the agent is killed"
            }
            4..22 => self.interrupt(index),
            22..25 if is_member => self.hit_a_volume(index),
            22..28 => self.hit_the_machine(index),
            28 => {
                let (service, calls) = (AWS[self.random.usize(..AWS.len())], self.random.usize(1..40));
                self.world
                    .cloud(|cloud| _ = cloud.faults.inject(service, Effect::Drop(Step::Tcp)).times(calls));
                "a service of AWS goes dark"
            }
            29 => {
                self.nodes[index]
                    .instance
                    .machine(|machine| machine.is_cut_off = !machine.is_cut_off);
                "its link to the others goes down or up"
            }
            30 => self.operate(index).await,
            33 if !is_member && self.shape.is_managed() => self.pose_as_a_member(index),
            _ => {
                let error = self.random.i64(-7200..7200);
                self.nodes[index]
                    .instance
                    .machine(|machine| machine.clock_error = error);
                "its clock steps"
            }
        };
        *self.tally.strikes.entry(event).or_default() += 1;
        self.world.cloud(|cloud| cloud.faults.note(&id, event));
    }

    /// Members are hit less often than workers, so that most clusters have a quorum for a part of their life.
    fn interrupt(&mut self, index: usize) -> &'static str {
        let node = &mut self.nodes[index];
        let (group, zone) = (node.group, node.zone);
        let has_tags = group != "nodes" && self.shape.has_cluster_toml();
        let event = match self.random.u8(..if has_tags { 5 } else { 3 }) {
            0 => return self.replace(index),
            1 => {
                node.instance.reboot();
                "the machine reboots"
            }
            2 => {
                node.instance.cut_power();
                "the power is cut"
            }
            _ => {
                self.world.cloud(|cloud| cloud.ec2.forget_tag(zone, marks::USED_TAG));
                return "Terraform deletes a tag that it does not know";
            }
        };
        node.spoke = Instant::now();
        self.count_boot(group);
        event
    }

    pub(super) fn replace(&mut self, index: usize) -> &'static str {
        let new = self.launch(self.nodes[index].group, self.nodes[index].zone);
        let old = std::mem::replace(&mut self.nodes[index].instance, new);
        self.world.cloud(|cloud| {
            let decoys = cloud.ec2.all().into_iter().filter(|it| it.tags.is_empty());
            decoys
                .filter(|it| it.holder().is_some_and(|at| at.instance == old.id))
                .for_each(|it| cloud.ec2.delete(&it.id));
        });
        old.terminate();
        self.nodes[index].spoke = Instant::now();
        "the instance is replaced"
    }

    /// Root on a worker asks for a member's name, or for its address.
    fn pose_as_a_member(&mut self, index: usize) -> &'static str {
        let (worker, member) = (&self.nodes[index].instance, &self.nodes[0].instance);
        let (name, address) = if self.random.bool() {
            (&member.id, worker.address())
        } else {
            (&worker.id, member.address())
        };
        let public_key = pki::public_key_of(&pki::new_key_pair().unwrap().0);
        let request = serde_json::json!({ "node": name, "addresses": [address], "public_key": public_key });
        let key = format!(
            "join/requests/nodes/arn:aws:ec2:{REGION}:{ACCOUNT}:instance/{}.json",
            worker.id
        );
        self.world.cloud(|cloud| cloud.store(&key, request.to_string()));
        "it asks for another node's certificate"
    }

    /// A command may fail halfway, as any call may.
    async fn operate(&mut self, index: usize) -> &'static str {
        let (node, length) = (&mut self.nodes[index], crate::secs(self.random.u64(..60)));
        let patience = crate::secs(10);
        match self.random.u8(..if self.shape.has_cluster_toml() { 3 } else { 1 }) {
            0 => drop(timeout(patience, node.instance.pause(Some(length))).await),
            1 => {
                _ = timeout(patience, node.instance.reset()).await;
                node.restart_agent();
                return "an operator resets it, and starts the agent again";
            }
            _ => {
                // Not a moment longer in the store, or the nodes that still follow it would take it too.
                let good = self.world.cloud(|cloud| cloud.stored("cluster.toml")).unwrap();
                let table = format!("[groups.{}]", node.group);
                self.world
                    .cloud(|cloud| cloud.edit_config(&table, &format!("{table}\n{}", example::BAD_FLAG)));
                _ = timeout(patience, node.instance.apply_within(length)).await;
                self.world.cloud(|cloud| cloud.store("cluster.toml", good));
                return "an operator applies a bad config";
            }
        }
        "an operator pauses it for a while"
    }

    fn hit_the_machine(&mut self, index: usize) -> &'static str {
        let roll = self.random.usize(..6);
        self.nodes[index].instance.machine(|machine| match roll {
            0..3 => {
                machine
                    .files
                    .remove([paths::KUBELET_CONFIG, paths::CNI_CONFIG, paths::CONTAINERD_CONFIG][roll]);
                "one of its files is deleted"
            }
            3 | 4 => {
                machine.stop(["kubelet.service", "containerd.service"][roll - 3]);
                "one of its units is stopped"
            }
            _ => {
                machine.sysctls.insert("net.ipv4.ip_forward".into(), "0".into());
                "a sysctl is set back"
            }
        })
    }

    fn hit_a_volume(&mut self, index: usize) -> &'static str {
        let (world, member) = (self.world.clone(), self.nodes[index].zone);
        let volume = world.cloud(|cloud| cloud.volume_of("main", member));
        let all_have_voted = self.shape.is_managed()
            && world
                .cloud(|cloud| cloud.stored("etcd/main.json"))
                .is_some_and(|it| !it.contains("\"started\": false"));
        let is_intact = self
            .damage
            .iter()
            .all(|damage| matches!(damage, Damage::ForeignRecord(_)));
        let platter = world.with(|state| state.platter(&volume).clone());
        let path = paths::mount_point(&volume);
        match self.random.u8(..6) {
            4 => {
                self.nodes[index]
                    .instance
                    .machine(|machine| machine.mounts.retain(|mount| mount.path != path));
                "someone unmounts its volume"
            }
            // Under someone else's etcd, this takes a reboot.
            5 if self.shape.is_managed() => {
                self.nodes[index].instance.machine(|machine| {
                    let mount = machine.mounts.iter().find(|mount| mount.path == path);
                    machine.shut_down.extend(mount.map(|mount| mount.number.clone()));
                });
                "its filesystem shuts down"
            }
            0 if all_have_voted && is_intact => {
                self.replace(index);
                world.cloud(|cloud| cloud.renew_volume("main", member));
                self.damage.push(Damage::LostDisk(member));
                "the instance is replaced, and its disk is lost"
            }
            1 if platter.precious && is_intact => {
                self.replace(index);
                world.with(|state| state.platter(&volume).probe = Probe::default());
                self.damage.push(Damage::Wiped(volume, platter.probe.into()));
                "the instance is replaced, and its disk shows no superblock"
            }
            2 => {
                world.with(|state| state.platter(&volume).enlarged_by += 1 << 30);
                "its volume is enlarged"
            }
            _ => {
                world.with(|state| {
                    let holder = state.cloud.ec2.volume(&volume).holder().map(|it| it.instance.clone());
                    holder
                        .iter()
                        .for_each(|holder| state.machine(holder).robbed_at = Some(Instant::now()));
                    state.cloud.ec2.release(&volume);
                });
                "someone detaches its lock by force"
            }
        }
    }

    pub(super) fn end_faults(&mut self) {
        self.world.cloud(|cloud| cloud.faults.clear());
        self.nodes.iter().for_each(|it| {
            it.instance
                .machine(|machine| (machine.is_cut_off, machine.clock_error) = (false, 0))
        });
    }

    pub(super) async fn mend(&mut self) {
        // A new node may have first come ready on a config that was bad only for another group.
        for instance in self.nodes.iter().map(|node| &node.instance).filter(|it| it.is_ready()) {
            if instance
                .status()
                .findings
                .iter()
                .any(|it| it.code == Code::ConfigPending.id())
            {
                _ = instance.apply().await;
            }
        }
        for damage in std::mem::take(&mut self.damage) {
            match damage {
                Damage::Wiped(volume, probe) => self.world.with(|state| state.platter(&volume).probe = *probe),
                Damage::ForeignRecord(name) => self.world.with(|state| {
                    state.cloud.route53.first_zone().remove(&name, "A");
                    state.referee.foreign.remove(&name);
                }),
                Damage::LostDisk(member) => {
                    let (ports, name) = (self.nodes[0].instance.ports(), member.to_string().parse().unwrap());
                    let replaced = async {
                        Membership::read(&ports, paths::BOOT_CONFIG)
                            .await?
                            .replace(&ports, &name)
                            .await
                    };
                    self.damage
                        .extend(replaced.await.err().map(|_| Damage::LostDisk(member)));
                }
            }
        }
    }
}
