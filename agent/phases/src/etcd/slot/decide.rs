//! What to do about a survey.

use super::Change;
use super::survey::{Candidate, Standing, Survey};
use crate::storage::claim::{Claim, Claimed, Slot};
use agent_model::finding::{Code, Finding};
use agent_model::plan::{EtcdSlots, Instance};
use agent_model::{marks, text};
use agent_ports::names::{DnsName, Label, VolumeId};
use agent_ports::paths;
use std::time::Duration;

type Next = agent_engine::Next<Change, Slot>;

/// AWS's own CSI driver waits this long before it undoes an attach.
const ATTACH_DEADLINE: Duration = Duration::from_secs(90);
/// A volume is released only if several answers over this time agree that it must be.
const CONFIRMED_AFTER: Duration = Duration::from_secs(10);

pub fn next(spec: &EtcdSlots, cluster: &DnsName, instance: &Instance, survey: &Survey) -> Next {
    let view = View {
        spec,
        cluster,
        instance,
        survey,
    };
    if let Some((member, lock)) = &survey.unrecognised_lock {
        let summary =
            format!("this instance holds {lock} as member {member}, which its tags, the config or etcd no longer say");
        let fix =
            "Put back the volume's tags and the member's name. If the member was removed, terminate this instance.";
        return Next::Refuse(Finding::new(Code::SlotIncomplete, summary).fixed_by(fix));
    }
    if let Some(leaving) = survey
        .candidates
        .iter()
        .find(|candidate| candidate.standing == Standing::Leaving)
    {
        return Next::Wait(stuck(leaving, "detaching"));
    }
    match survey.lock() {
        Some(lock) => view.release_strays().unwrap_or_else(|| view.complete(&lock.member)),
        None => view.claim(),
    }
}

struct View<'a> {
    spec: &'a EtcdSlots,
    cluster: &'a DnsName,
    instance: &'a Instance,
    survey: &'a Survey,
}

impl View<'_> {
    /// One usable volume for each of the member's etcd clusters, the lock first.
    fn volumes_of(&self, member: &Label) -> Result<Vec<&Candidate>, Finding> {
        let mut volumes: Vec<&Candidate> = Vec::new();
        for spec in self.spec.slots.get(member).into_iter().flatten() {
            let candidate = self.volume_of(member, &spec.etcd_cluster, volumes.first().copied())?;
            if candidate.volume.multi_attach {
                return Err(Finding::new(
                    Code::VolumeMultiAttach,
                    format!("{} has Multi-Attach on", candidate.volume.id),
                ));
            }
            volumes.push(candidate);
        }
        Ok(volumes)
    }

    /// The member's one volume for an etcd cluster. It must be in the same zone as the lock.
    fn volume_of(&self, member: &Label, cluster: &Label, lock: Option<&Candidate>) -> Result<&Candidate, Finding> {
        let is_tagged = |candidate: &&Candidate| candidate.member == *member && candidate.etcd_cluster == *cluster;
        let mut tagged: Vec<&Candidate> = self.survey.candidates.iter().filter(is_tagged).collect();
        // A twin that appears later does not displace the volume that this instance has been using.
        if let Some(claimed) = tagged.iter().find(|candidate| self.survey.is_claimed(candidate)) {
            tagged = vec![claimed];
        }
        let missing = || {
            let summary = format!("member {member} has no {cluster} volume in its zone");
            Finding::new(Code::SlotIncomplete, summary)
        };
        match tagged[..] {
            [] => {
                let tag = format!("{}{cluster}={member}/...", marks::ETCD_TAG_PREFIX);
                Err(missing().with("tag looked for", tag))
            }
            [one] if lock.is_some_and(|lock| lock.volume.zone != one.volume.zone) => {
                Err(missing().with(&one.volume.id, whereabouts(one)))
            }
            [one] => Ok(one),
            _ => {
                let summary = format!(
                    "{} volumes are tagged as member {member}'s volume for etcd cluster {cluster}",
                    tagged.len()
                );
                Err(listing(Finding::new(Code::SlotAmbiguous, summary), tagged))
            }
        }
    }

    fn locks(&self) -> impl Iterator<Item = &Candidate> {
        self.survey.candidates.iter().filter(|candidate| candidate.is_lock)
    }

    fn is_free_here(&self, candidate: &Candidate) -> bool {
        candidate.standing == Standing::Free && candidate.volume.zone == self.instance.zone
    }

    /// This instance has no lock. It takes a free one, after giving back whatever belongs to another slot.
    fn claim(&self) -> Next {
        let holds_part_of = |member: &Label| self.survey.strays().any(|stray| stray.member == *member);
        let is_usable = |lock: &&Candidate| {
            self.volumes_of(&lock.member)
                .is_ok_and(|volumes| volumes.iter().any(|candidate| candidate.volume.id == lock.volume.id))
        };
        // Instances that start together prefer different slots, and each keeps its preference after a crash.
        let preference = |lock: &&Candidate| {
            let spread = text::sha256_hex(format!("{}{}", self.instance.id, lock.member));
            (holds_part_of(&lock.member), self.survey.is_claimed(lock), spread)
        };
        let free = self.locks().filter(|lock| self.is_free_here(lock));
        let best = free.filter(is_usable).max_by_key(preference);
        if !best.is_some_and(|lock| holds_part_of(&lock.member))
            && let Some(next) = self.release_strays()
        {
            return next;
        }
        if let Some(lock) = best {
            return Next::Do(self.attach(&[lock]));
        }
        self.why_no_slot()
    }

    fn why_no_slot(&self) -> Next {
        let mut free_here = self
            .survey
            .candidates
            .iter()
            .filter(|candidate| self.is_free_here(candidate));
        if let Some(finding) = free_here.find_map(|candidate| self.volumes_of(&candidate.member).err()) {
            return Next::Refuse(finding);
        }
        if self.locks().next().is_none() {
            return Next::Wait(self.no_volumes());
        }
        let has_no_lock = |member: &&Label| self.locks().all(|lock| lock.member != **member);
        let mut lockless = self.spec.slots.keys().filter(has_no_lock);
        if let Some(finding) = lockless.find_map(|member| self.volumes_of(member).err()) {
            return Next::Wait(finding);
        }
        let free_elsewhere: Vec<_> = self
            .locks()
            .filter(|lock| lock.standing == Standing::Free)
            .map(|lock| format!("{} in {}", lock.member, lock.volume.zone))
            .collect();
        let finding = if free_elsewhere.is_empty() {
            Finding::new(Code::NoFreeSlot, "other instances hold every etcd slot")
                .with("members", text::list(self.spec.slots.keys()))
        } else {
            let zone = &self.instance.zone;
            let zones = text::list(free_elsewhere);
            let summary = format!("no etcd slot is free in {zone}; free elsewhere: {zones}");
            Finding::new(Code::SlotInOtherZone, summary)
        };
        Next::Wait(listing(finding, self.locks()))
    }

    fn no_volumes(&self) -> Finding {
        let summary = format!("no volume is tagged as a member of {}", self.cluster);
        let tags = format!(
            "{} and {}main",
            marks::cluster_tag(self.cluster),
            marks::ETCD_TAG_PREFIX
        );
        let mut finding = Finding::new(Code::NoVolumes, summary).with("tags looked for", tags);
        if !self.spec.required_tags.is_empty() {
            let required = self.spec.required_tags.iter();
            finding = finding.with("and", text::list(required.map(|(key, value)| format!("{key}={value}"))));
        }
        finding.with("members", text::list(self.spec.slots.keys()))
    }

    /// The member's lock is here or on its way. The other volumes are attached only once the kernel shows the lock.
    fn complete(&self, member: &Label) -> Next {
        let volumes = match self.volumes_of(member) {
            Ok(volumes) => volumes,
            Err(finding) => return Next::Refuse(finding),
        };
        let lock_is_here = volumes.first().is_some_and(|lock| lock.standing == Standing::Here);
        let wanted = if lock_is_here {
            &volumes[..]
        } else {
            &volumes[..volumes.len().min(1)]
        };
        let free: Vec<_> = wanted
            .iter()
            .copied()
            .filter(|candidate| candidate.standing == Standing::Free)
            .collect();
        if !free.is_empty() {
            return Next::Do(self.attach(&free));
        }
        match wanted.iter().find(|candidate| candidate.standing != Standing::Here) {
            Some(arriving) if arriving.standing == Standing::Arriving => self.await_arrival(arriving),
            Some(taken) => {
                let summary = format!("{} of member {member} is {}", taken.volume.id, whereabouts(taken));
                Next::Wait(Finding::new(Code::VolumeHeldElsewhere, summary))
            }
            None => {
                let claimed = |candidate: &&Candidate| Claimed {
                    etcd_cluster: candidate.etcd_cluster.clone(),
                    id: candidate.volume.id.clone(),
                    device: candidate
                        .volume
                        .attachment_to(&self.instance.id)
                        .map(|attachment| attachment.device.clone()),
                };
                Next::change(Change::Remember(Claim {
                    member: member.clone(),
                    volumes: volumes.iter().map(claimed).collect(),
                }))
            }
        }
    }

    fn attach(&self, candidates: &[&Candidate]) -> Vec<Change> {
        let attach = |(candidate, device): (&&Candidate, &String)| Change::Attach {
            volume: candidate.volume.id.clone(),
            role: format!("{} of member {}", candidate.etcd_cluster, candidate.member),
            device: device.clone(),
            kms_key: candidate.volume.kms_key.clone(),
        };
        candidates.iter().zip(&self.survey.free_devices).map(attach).collect()
    }

    fn await_arrival(&self, candidate: &Candidate) -> Next {
        let volume = &candidate.volume;
        let driverless = &self.survey.driverless_controllers;
        let attachment = volume.attachment_to(&self.instance.id);
        // Without a driver, another attach would fare no better.
        if candidate.lasted > ATTACH_DEADLINE && driverless.is_empty() {
            return release(candidate, "which never appeared");
        }
        if candidate.fell_back && volume.kms_key.is_some() {
            let finding = key_unusable(&volume.id, volume.kms_key.as_deref());
            return Next::Wait(finding.with("sign", "EC2 accepted the attach, and the volume fell back to available"));
        }
        let Some(attachment) = attachment.filter(|attachment| attachment.state == "attached" || !driverless.is_empty())
        else {
            return Next::Wait(stuck(candidate, "attaching"));
        };
        let disks = self
            .survey
            .disks
            .iter()
            .map(|disk| format!("{} ({})", disk.name, disk.serial.as_deref().unwrap_or("no serial")));
        let lacks = (!driverless.is_empty())
            .then(|| format!("an NVMe driver for the controller at {}", text::list(driverless)));
        Next::Wait(
            Finding::new(
                Code::DeviceMissing,
                format!("the kernel shows no disk for {}", volume.id),
            )
            .with(
                "EC2 says",
                format!("{} to this instance as {}", attachment.state, attachment.device),
            )
            .with("serial looked for", volume.id.serial())
            .with("the kernel shows", text::list(disks))
            .with_some("the image lacks", lacks),
        )
    }

    /// A second lock goes last, so that its slot never looks free while we hold a part of it.
    fn release_strays(&self) -> Option<Next> {
        let stray = self.survey.strays().min_by_key(|stray| stray.is_lock)?;
        if self.survey.strays_lasted < CONFIRMED_AFTER {
            let summary = format!(
                "{} belongs to member {}, which this instance is not",
                stray.volume.id, stray.member
            );
            return Some(Next::Wait(Finding::new(Code::VolumeStuck, summary)));
        }
        Some(release(stray, "whose slot this instance does not hold"))
    }
}

fn release(candidate: &Candidate, why: &'static str) -> Next {
    let volume = &candidate.volume.id;
    match &candidate.mounted_at {
        None => Next::change(Change::Detach {
            volume: volume.clone(),
            disk: candidate.disk.clone(),
            why,
        }),
        Some(path) if *path == paths::mount_point(volume) => Next::change(Change::Unmount(path.clone())),
        Some(path) => Next::Refuse(Finding::new(
            Code::MountInTheWay,
            format!("{volume}, {why}, was mounted at {path} by someone else"),
        )),
    }
}

fn stuck(candidate: &Candidate, doing: &str) -> Finding {
    Finding::new(Code::VolumeStuck, format!("{} is {doing}", candidate.volume.id))
        .with("EC2 says", whereabouts(candidate))
}

pub fn key_unusable(volume: &VolumeId, key: Option<&str>) -> Finding {
    Finding::new(
        Code::VolumeKeyUnusable,
        format!("{volume} does not attach, because the role may not use its KMS key"),
    )
    .with("key", key.unwrap_or("unknown"))
    .with("action", "kms:CreateGrant")
}

fn whereabouts(candidate: &Candidate) -> String {
    let volume = &candidate.volume;
    let origin = volume
        .snapshot
        .as_ref()
        .map(|snapshot| format!(", made from {snapshot}"))
        .unwrap_or_default();
    match volume.holder() {
        Some(holder) => format!(
            "held by {} ({}) in {}{origin}",
            holder.instance, holder.state, volume.zone
        ),
        None => format!("{} in {}{origin}", volume.state, volume.zone),
    }
}

fn listing<'a>(finding: Finding, candidates: impl IntoIterator<Item = &'a Candidate>) -> Finding {
    let name = |candidate: &Candidate| format!("{} (member {})", candidate.volume.id, candidate.member);
    candidates.into_iter().fold(finding, |finding, candidate| {
        finding.with(name(candidate), whereabouts(candidate))
    })
}
