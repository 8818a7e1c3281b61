//! Where each of the cluster's volumes stands, from EC2, the kernel and our own recent requests together.

use crate::storage::claim::Claim;
use crate::storage::device;
use agent_model::marks;
use agent_model::plan::{EtcdSlots, NodePlan};
use agent_ports::names::{Label, VolumeId};
use agent_ports::{Disk, Mount, PortResult, Ports, Volume, paths};
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;
use tokio::time::Instant;

/// How long EC2's answers may take to show a request.
const LAG: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// The kernel shows it.
    Here,
    /// It should be on its way here, and the kernel does not show it.
    Arriving,
    Leaving,
    Free,
    /// Another instance has it, or it is not yet or no longer usable.
    Taken,
}

pub struct Candidate {
    pub volume: Volume,
    pub etcd_cluster: Label,
    pub member: Label,
    pub is_lock: bool,
    pub standing: Standing,
    /// How long it has stood so.
    pub lasted: Duration,
    pub disk: Option<Disk>,
    pub mounted_at: Option<String>,
    /// An attach that EC2 accepted came to nothing.
    pub fell_back: bool,
}

pub struct Survey {
    /// In every zone, in order of id.
    pub candidates: Vec<Candidate>,
    pub claim: Option<Claim>,
    /// The claim's member and lock, if the kernel shows that volume and it is no candidate for the member.
    pub unrecognised_lock: Option<(Label, VolumeId)>,
    pub disks: Vec<Disk>,
    pub driverless_controllers: Vec<String>,
    /// Device names that may be used, best first.
    pub free_devices: Vec<String>,
    /// How long the same volumes have been held without their lock, or as a second slot.
    pub strays_lasted: Duration,
}

pub enum Request {
    Attach { device: String, accepted: bool },
    Detach,
}

#[derive(Default)]
pub struct Memory {
    requests: BTreeMap<VolumeId, (Request, Instant)>,
    standings: BTreeMap<VolumeId, (Standing, Instant)>,
    strays: Option<(Vec<VolumeId>, Instant)>,
    fell_back: BTreeSet<VolumeId>,
    /// A name that was tried once may be stuck in the guest, so none is tried twice.
    tried_devices: BTreeSet<String>,
}

impl Memory {
    pub fn requested(&mut self, volume: &VolumeId, request: Request) {
        if let Request::Attach { device, .. } = &request {
            self.avoid(device);
        }
        self.requests.insert(volume.clone(), (request, Instant::now()));
    }

    pub fn avoid(&mut self, device: &str) {
        self.tried_devices.extend(device::letters(device).map(String::from));
    }

    /// Whether a disk that the kernel shows may be about to go.
    pub fn is_releasing(&self) -> bool {
        self.requests
            .values()
            .any(|(request, at)| matches!(request, Request::Detach) && at.elapsed() < LAG)
    }

    /// Corrects a standing by a request that EC2's answer may not show yet.
    fn correct(&mut self, volume: &VolumeId, standing: Standing) -> Standing {
        let Some((request, at)) = self.requests.get(volume) else {
            return standing;
        };
        let is_recent = at.elapsed() < LAG;
        match (request, standing) {
            (Request::Attach { .. }, Standing::Free) if is_recent => Standing::Arriving,
            (Request::Attach { accepted: true, .. }, Standing::Taken) if is_recent => Standing::Arriving,
            (Request::Detach, Standing::Here | Standing::Arriving) if is_recent => Standing::Leaving,
            (Request::Attach { accepted: true, .. }, Standing::Free) if !is_recent => {
                self.requests.remove(volume);
                self.fell_back.insert(volume.clone());
                standing
            }
            (Request::Attach { .. }, Standing::Here) => {
                self.requests.remove(volume);
                self.fell_back.remove(volume);
                standing
            }
            _ => standing,
        }
    }

    fn lasted(&mut self, volume: &VolumeId, standing: Standing) -> Duration {
        let (earlier, since) = self
            .standings
            .entry(volume.clone())
            .or_insert((standing, Instant::now()));
        if *earlier != standing {
            *earlier = standing;
            *since = Instant::now();
        }
        since.elapsed()
    }

    /// How long these volumes have been strays. A new stray starts the clock again.
    fn strays_lasted(&mut self, strays: Vec<VolumeId>) -> Duration {
        if let Some((earlier, _)) = &self.strays
            && (strays.is_empty() || strays.iter().any(|stray| !earlier.contains(stray)))
        {
            self.strays = None;
        }
        let (_, since) = self.strays.get_or_insert((strays, Instant::now()));
        since.elapsed()
    }

    /// Names from the documented range that neither CSI drivers nor people reach for first.
    fn free_devices(&mut self, disks: &[Disk]) -> Vec<String> {
        let all = || {
            ['c', 'b']
                .into_iter()
                .flat_map(|first| ('a'..='z').map(move |second| format!("{first}{second}")))
        };
        let in_kernel = |letters: &String| disks.iter().any(|disk| device::letters(&disk.name) == Some(letters));
        if all().all(|letters| in_kernel(&letters) || self.tried_devices.contains(&letters)) {
            self.tried_devices.clear();
        }
        let free = all().filter(|letters| !in_kernel(letters) && !self.tried_devices.contains(letters));
        free.map(|letters| format!("/dev/xvd{letters}")).collect()
    }
}

impl Survey {
    pub async fn take(
        ports: &Ports,
        spec: &EtcdSlots,
        node: &NodePlan,
        claim: Option<Claim>,
        memory: &mut Memory,
    ) -> PortResult<Self> {
        // Other zones are included: a twin there makes a slot ambiguous, and a free slot there explains a wait.
        let mut volumes = ports
            .ec2
            .volumes(&node.instance.region, &[marks::cluster_tag(&node.cluster)])
            .await?;
        volumes.retain(|volume| !matches!(volume.state.as_str(), "deleting" | "deleted"));
        volumes.sort_by(|a, b| a.id.cmp(&b.id));
        // The kernel is asked second, so that it is the newer of the two.
        let disks = ports.disks.list().await?;
        let mounts = ports.disks.mounts().await?;
        let mut candidates = Vec::new();
        for volume in volumes {
            let ours = volume.attachment_to(&node.instance.id);
            if let Some(attachment) = ours {
                memory.avoid(&attachment.device);
            }
            let Some((etcd_cluster, member, is_lock)) = place(spec, &volume) else {
                continue;
            };
            let finished = ours.filter(|attachment| attachment.state == "attached");
            let attached_as = finished.map(|attachment| attachment.device.as_str());
            let disk = device::find(ports, &disks, &volume.id, attached_as)
                .await?
                .map(|found| found.disk);
            let standing = match (ours.map(|attachment| attachment.state.as_str()), &disk) {
                (Some("detaching" | "busy"), _) => Standing::Leaving,
                (_, Some(_)) => Standing::Here,
                (Some(_), None) => Standing::Arriving,
                (None, None) if volume.state == "available" => Standing::Free,
                (None, None) => Standing::Taken,
            };
            let standing = memory.correct(&volume.id, standing);
            candidates.push(Candidate {
                lasted: memory.lasted(&volume.id, standing),
                mounted_at: mounted_at(&mounts, &volume.id, disk.as_ref()),
                fell_back: memory.fell_back.contains(&volume.id),
                disk,
                volume,
                etcd_cluster,
                member,
                is_lock,
                standing,
            });
        }
        let mut unrecognised_lock = None;
        if let Some(claim) = &claim {
            // On Xen, another volume under a claimed name would pass for the claimed one.
            for name in claim.volumes.iter().filter_map(|volume| volume.device.as_deref()) {
                memory.avoid(name);
            }
            unrecognised_lock = find_unrecognised_lock(ports, claim, &candidates, &disks).await?;
        }
        let mut survey = Self {
            unrecognised_lock,
            candidates,
            claim,
            driverless_controllers: ports.disks.driverless_controllers().await?,
            free_devices: memory.free_devices(&disks),
            disks,
            strays_lasted: Duration::ZERO,
        };
        let strays: Vec<VolumeId> = survey.strays().map(|stray| stray.volume.id.clone()).collect();
        survey.strays_lasted = memory.strays_lasted(strays);
        Ok(survey)
    }

    /// The lock to keep, of those that we hold. Only a lost reply or an operator makes that more than one.
    pub fn lock(&self) -> Option<&Candidate> {
        let locks = self
            .candidates
            .iter()
            .filter(|candidate| candidate.is_lock && candidate.is_ours());
        locks.max_by_key(|lock| {
            (
                lock.mounted_at.is_some(),
                self.is_claimed(lock),
                lock.standing == Standing::Here,
            )
        })
    }

    /// The volumes that we hold without holding their slot.
    pub fn strays(&self) -> impl Iterator<Item = &Candidate> {
        let member = self.lock().map(|lock| &lock.member);
        self.candidates
            .iter()
            .filter(move |candidate| candidate.is_ours() && Some(&candidate.member) != member)
    }

    pub fn is_claimed(&self, candidate: &Candidate) -> bool {
        self.claim
            .iter()
            .flat_map(|claim| &claim.volumes)
            .any(|volume| volume.id == candidate.volume.id)
    }
}

impl Candidate {
    pub fn is_ours(&self) -> bool {
        matches!(self.standing, Standing::Here | Standing::Arriving)
    }
}

/// The newest mount that is at the volume's own path, or is of its disk.
fn mounted_at(mounts: &[Mount], volume: &VolumeId, disk: Option<&Disk>) -> Option<String> {
    let own_path = paths::mount_point(volume);
    let is_of_disk = |mount: &Mount| disk.is_some_and(|disk| disk.number == mount.number);
    let mount = mounts
        .iter()
        .rfind(|mount| mount.path == own_path || is_of_disk(mount))?;
    Some(mount.path.clone())
}

async fn find_unrecognised_lock(
    ports: &Ports,
    claim: &Claim,
    candidates: &[Candidate],
    disks: &[Disk],
) -> PortResult<Option<(Label, VolumeId)>> {
    let Some(lock) = claim.volumes.first() else {
        return Ok(None);
    };
    let is_the_lock = |candidate: &Candidate| candidate.volume.id == lock.id && candidate.member == claim.member;
    if candidates.iter().any(is_the_lock) {
        return Ok(None);
    }
    let disk = device::find(ports, disks, &lock.id, lock.device.as_deref()).await?;
    Ok(disk.map(|_| (claim.member.clone(), lock.id.clone())))
}

/// The etcd cluster and member that a volume's tags name, and whether that makes it a lock.
/// A volume that is tagged for two etcd clusters serves neither.
pub fn place(spec: &EtcdSlots, volume: &Volume) -> Option<(Label, Label, bool)> {
    let mut required = spec.required_tags.iter();
    if !required.all(|(key, value)| volume.tags.get(key) == Some(value)) {
        return None;
    }
    let mut places = volume
        .tags
        .iter()
        .filter_map(|(key, value)| Some((key.strip_prefix(marks::ETCD_TAG_PREFIX)?, value)));
    let (etcd_cluster, value) = places.next()?;
    if places.next().is_some() {
        return None;
    }
    let etcd_cluster: Label = etcd_cluster.parse().ok()?;
    let member: Label = value.split('/').next()?.parse().ok()?;
    let position = spec
        .slots
        .get(&member)?
        .iter()
        .position(|spec| spec.etcd_cluster == etcd_cluster)?;
    Some((etcd_cluster, member, position == 0))
}
