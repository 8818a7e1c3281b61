//! The rules that outrank any feature. A real system would suffer most breaches in silence, so each call is judged
//! here against the truth, which the agent cannot see.

use super::rule::Rule;
use crate::cloud::OPERATOR;
use crate::marks;
use crate::{State, example, secs};
use agent_ports::names::VolumeId;
use agent_ports::{Condition, Disk, RecordChange};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use tokio::sync::Notify;

#[derive(Default)]
pub(crate) struct Referee {
    pub breaches: Vec<String>,
    is_dismissed: bool,
    /// Ends the scenario.
    pub whistle: Arc<Notify>,
    /// DNS names and paths that are someone else's.
    pub foreign: BTreeSet<String>,
    /// By group, the nodes that have had a bad config.
    pub spoiled: BTreeMap<String, BTreeSet<String>>,
}

impl State {
    /// For a test that calls the ports itself.
    pub fn dismiss_referee(&mut self) {
        self.referee.is_dismissed = true;
    }

    pub(crate) fn forbid(&mut self, rule: Rule, is_broken: bool, what: impl FnOnce() -> String) {
        if is_broken && !self.referee.is_dismissed {
            self.referee.breaches.push(format!("{rule:?} is broken: {}", what()));
            self.referee.whistle.notify_one();
        }
    }

    /// The etcd cluster and the member that a volume's tags name.
    fn place_of(&mut self, volume: &VolumeId) -> Option<(String, char)> {
        let volume = self.cloud.ec2.find(volume).ok()?;
        let (key, value) = volume
            .tags
            .iter()
            .find(|(key, _)| key.starts_with(marks::ETCD_TAG_PREFIX))?;
        Some((key[marks::ETCD_TAG_PREFIX.len()..].into(), value.chars().next()?))
    }

    /// Whether the kernel shows a volume that is or was the member's lock.
    /// One that was pulled out may have gone between the agent's look and its call, which nothing can prevent.
    fn holds_lock(&mut self, instance: &str, member: char) -> bool {
        let label = marks::label(example::CLUSTER, "main", &member.to_string());
        let machine = &self.machines[instance];
        let (was_robbed, disks) = (
            machine.robbed_at.is_some_and(|at| at.elapsed() < secs(300)),
            Vec::from_iter(machine.disks.keys().cloned()),
        );
        let is_lock = |id: &VolumeId| {
            self.platters
                .get(id)
                .and_then(|it| it.probe.signature.as_ref()?.label.as_ref())
                == Some(&label)
                || self.place_of(id) == Some(("main".into(), member))
        };
        was_robbed || disks.iter().any(is_lock)
    }

    fn is_marked_used(&mut self, volume: &VolumeId) -> bool {
        let keys = [
            marks::used_key(volume),
            format!("{}{volume}/used.json", marks::DATA_FOLDER),
        ];
        self.cloud
            .ec2
            .find(volume)
            .is_ok_and(|it| it.tags.contains_key(marks::USED_TAG))
            || keys.iter().any(|key| self.is_stored_anywhere(key))
    }

    /// Under kOps, marks are among the backups.
    fn is_stored_anywhere(&self, key: &str) -> bool {
        let has = |etcd: &&str| {
            self.cloud
                .stored(&format!("backups/etcd/{etcd}/bootstrap-agent/{key}"))
                .is_some()
        };
        self.cloud.stored(key).is_some() || (self.kops.is_some() && ["main", "events"].iter().any(has))
    }

    /// etcd-manager may start only on a whole slot, and a link must not take the place of the image's file.
    pub(crate) fn check_link(&mut self, instance: &str, path: &str, target: &str) {
        let machine = &self.machines[instance];
        let mounted = machine
            .mounts
            .iter()
            .filter(|mount| mount.path.starts_with("/mnt/master-"))
            .count();
        let is_early =
            target.starts_with(agent_ports::paths::RUNTIME_MANIFESTS) && mounted < crate::kops::ETCD_MANIFESTS.len();
        let destroys = machine.files.contains_key(path) && !target.starts_with(agent_ports::paths::RUNTIME_MANIFESTS);
        self.forbid(Rule::NoDiskNoEtcd, is_early, || {
            format!("{instance} put {path} in place without its slot")
        });
        self.forbid(Rule::OnlyOurs, destroys, || {
            format!("{instance} replaced {path} by a link")
        });
    }

    pub(crate) fn check_format(&mut self, instance: &str, volume: &VolumeId, disk: &Disk) {
        // Instance store is not among EC2's volumes.
        let (snapshot, tags) = self
            .cloud
            .ec2
            .find(volume)
            .map(|it| (it.snapshot, it.tags))
            .unwrap_or_default();
        let wrongs = [
            (self.platter(volume).precious, "with data on it"),
            (self.is_marked_used(volume), "though it is marked as used"),
            (snapshot.is_some(), "though it came from a snapshot"),
            (
                !self.machine(instance).agent.probed.contains(&disk.number),
                "without having been read",
            ),
            (
                !tags.is_empty()
                    && !tags.contains_key(marks::PLANNED_TAG)
                    && !self.is_stored_anywhere(&marks::planned_key(volume)),
                "before it was tagged with its UUID",
            ),
        ];
        for (is_wrong, how) in wrongs {
            self.forbid(Rule::UnknownIsNeverBlank, is_wrong, || {
                format!("{instance} formatted {volume} {how}")
            });
        }
    }

    pub(crate) fn check_mount(&mut self, instance: &str, volume: &VolumeId, path: &str) {
        let record = self.machines[instance].text(&format!("{}/mounts.json", agent_ports::paths::STATE));
        let is_recorded = record.is_some_and(|text| text.contains(&volume.serial()));
        let is_unmarked = !self.is_marked_used(volume) && !is_recorded && self.cloud.ec2.find(volume).is_ok();
        self.forbid(Rule::UnknownIsNeverBlank, is_unmarked, || {
            format!("{volume} was mounted before it was marked")
        });
        let is_etcds = path.starts_with("/mnt/master-") || self.place_of(volume).is_some();
        self.forbid(Rule::MemberIsASlot, is_etcds && !path.ends_with(&**volume), || {
            format!("{volume} was mounted at {path}")
        });
        let machine = &self.machines[instance];
        let mounted = Vec::from_iter(
            machine
                .disks
                .keys()
                .filter(|it| machine.is_mounted(it))
                .chain([volume])
                .cloned(),
        );
        let members: BTreeSet<char> = mounted.iter().filter_map(|it| Some(self.place_of(it)?.1)).collect();
        self.forbid(Rule::MemberIsASlot, members.len() > 1, || {
            format!("{instance} mounted the volumes of {members:?}")
        });
    }

    pub(crate) fn check_attach(&mut self, instance: &str, volume: &VolumeId) {
        let is_shared = self.cloud.ec2.volume(volume).multi_attach;
        self.forbid(Rule::NeverForceADetach, is_shared, || {
            format!("{instance} attached the Multi-Attach {volume}")
        });
        if let Some((_, member)) = self.place_of(volume).filter(|(etcd_cluster, _)| etcd_cluster != "main") {
            let lacks_lock = !self.holds_lock(instance, member);
            self.forbid(Rule::MemberIsASlot, lacks_lock, || {
                format!("{instance} attached {volume} without its lock")
            });
        }
    }

    pub(crate) fn check_detach(&mut self, caller: &str, volume: &VolumeId, instance: &str) {
        let takes = instance != caller || self.machine(instance).is_in_use(volume);
        self.forbid(Rule::NeverForceADetach, takes, || {
            format!("{caller} detached {volume}, which {instance} uses")
        });
        if let Some((_, member)) = self.place_of(volume).filter(|(etcd_cluster, _)| etcd_cluster == "main") {
            let machine = &self.machines[instance];
            let mounted = Vec::from_iter(machine.disks.keys().filter(|it| machine.is_mounted(it)).cloned());
            let is_early = self.machines[instance].disks.contains_key(volume)
                && mounted
                    .iter()
                    .any(|it| self.place_of(it).is_some_and(|(_, of)| of == member));
            self.forbid(Rule::MemberIsASlot, is_early, || {
                format!("{caller} released the lock of {member} first")
            });
        }
    }

    pub(crate) fn check_record(&mut self, instance: &str, change: &RecordChange) {
        let (RecordChange::Create(set) | RecordChange::Delete(set)) = change;
        let is_foreign = self.referee.foreign.contains(&set.name) && instance != OPERATOR;
        self.forbid(Rule::OnlyOurs, is_foreign, || {
            format!("{instance} changed the foreign record {}", set.name)
        });
        let by_name = set.name.split('.').next().filter(|label| label.starts_with("etcd-"));
        let by_set = set.multivalue.as_deref().filter(|it| it.contains("/member/"));
        let Some(member) = by_name.or(by_set).and_then(|owner| owner.chars().last()) else {
            return;
        };
        let has_left = || {
            self.cloud
                .stored("etcd/main.json")
                .is_some_and(|it| !it.contains(&format!("\"{member}\": {{")))
        };
        let is_clean_up = by_set.is_some() && matches!(change, RecordChange::Delete(_)) && has_left();
        let is_theirs = !is_clean_up && !self.holds_lock(instance, member);
        self.forbid(Rule::MemberIsASlot, is_theirs, || {
            format!("{instance} changed {} without slot {member}", set.name)
        });
    }

    pub(crate) fn check_put(&mut self, instance: &str, path: &str, condition: Condition) {
        let is_blind = path.contains("/demo/etcd/") && condition == Condition::Always;
        self.forbid(Rule::OneCluster, is_blind, || {
            format!("{instance} wrote {path} with no condition")
        });
    }

    pub(crate) fn check_removal(&mut self, instance: &str, path: &str) {
        let is_foreign = self.referee.foreign.contains(path) || path.contains("/etcd/data/");
        self.forbid(Rule::OnlyOurs, is_foreign, || format!("{instance} removed {path}"));
    }

    pub(crate) fn check_bind(&mut self, instance: &str, path: &str) {
        let unit = format!("{}.service", path.rsplit('/').next().unwrap());
        let is_running = self.machine(instance).is_up(&unit);
        self.forbid(Rule::OnlyOurs, is_running, || {
            format!("{instance} hid {path} from the running {unit}")
        });
    }

    /// Only a launch into service says that the node works.
    pub(crate) fn check_completion(&mut self, instance: &str, hook: &str) {
        let scaling = self.cloud.instances[instance].scaling.as_ref();
        let is_launch = scaling.is_some_and(|it| it.target == "InService" && it.hook == Some(hook));
        let machine = &self.machines[instance];
        let only_holds =
            !self.is_managed && ["etcd", "control-plane"].contains(&self.cloud.instances[instance].group.as_str());
        // A load balancer takes an API server only after the hook, so its Node cannot be waited for.
        let serves = machine.runs(crate::machine::API_SERVER) || machine.pods.values().any(|pod| pod.etcd.is_some());
        let does_as_nodeup = self.kops.is_some() && machine.is_up("kubelet.service");
        let boasts = is_launch && !machine.was_verified && !only_holds && !serves && !does_as_nodeup;
        self.forbid(Rule::ReadyMeansVerified, boasts, || {
            format!("{instance} completed its hook, and never worked")
        });
    }

    pub(crate) fn check_readiness(&mut self, instance: &str) {
        // An instance that only holds volumes for someone else's etcd has neither a Node nor a member.
        let group = self
            .cloud
            .instances
            .get(instance)
            .map(|instance| instance.group.as_str());
        let only_holds = !self.is_managed && group == Some("etcd");
        let machine = &self.machines[instance];
        let boasts = !machine.was_verified && machine.agent.handle.board.is_ready() && !only_holds;
        self.forbid(Rule::ReadyMeansVerified, boasts, || {
            format!("{instance} calls itself ready, and never was")
        });
    }
}
