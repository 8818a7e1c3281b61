//! EBS: exclusive, asynchronous attachment, and reads that lag.

use super::{Allowance, Api, ApiError};
use agent_ports::names::VolumeId;
use agent_ports::{Attachment, Capacity, NewVolume, Volume};
use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;
use tokio::time::Instant;

/// How an accepted attach goes wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quirk {
    StaysAttaching,
    /// EC2 says `attached`, and no disk appears.
    NeverPlugged,
    /// It returns to `available` with no error, as when the KMS key cannot be used.
    FallsBack,
}

pub struct Ec2 {
    volumes: BTreeMap<VolumeId, Volume>,
    /// When each attachment last changed state, and what is wrong with it.
    progress: BTreeMap<VolumeId, (Instant, Option<Quirk>)>,
    /// Earlier states of all volumes, each with the time until which it was true.
    history: VecDeque<(Instant, Vec<Volume>)>,
    /// By the token of the call that made it.
    made: BTreeMap<String, (NewVolume, VolumeId)>,
    random: fastrand::Rng,
    allowances: BTreeMap<String, Allowance>,
    pub latency: Duration,
    /// Each read is out of date by a random time up to this.
    pub lag: Duration,
    /// An old answer, to be given again and again.
    pub replay: Option<Vec<Volume>>,
    /// For the next attaches, in order.
    pub quirks: VecDeque<Quirk>,
}

fn refused<T>(code: &str, message: impl ToString) -> Api<T> {
    Err(ApiError::new(400, code, message))
}

impl Ec2 {
    pub(super) fn new(seed: u64) -> Self {
        let (volumes, progress, history, quirks, allowances) = Default::default();
        let random = fastrand::Rng::with_seed(seed);
        Self {
            volumes,
            progress,
            history,
            made: BTreeMap::new(),
            random,
            allowances,
            latency: Duration::from_secs(1),
            lag: Duration::ZERO,
            replay: None,
            quirks,
        }
    }

    /// Each action has its own allowance in the account.
    pub fn allowance(action: &str) -> Allowance {
        if action.starts_with("ec2:Describe") {
            Allowance::new(100, 20)
        } else {
            Allowance::new(50, 5)
        }
    }

    /// Counts a call against its allowance, if it is one of EC2's.
    pub fn spend(&mut self, action: &str) -> Api<()> {
        let allowance = action.starts_with("ec2:").then(|| self.allowances.entry(action.into()));
        match allowance.is_none_or(|it| it.or_insert_with(|| Self::allowance(action)).take(1)) {
            true => Ok(()),
            false => Err(ApiError::new(503, "RequestLimitExceeded", "Request limit exceeded.")),
        }
    }

    pub fn create(&mut self, zone: &str, tags: BTreeMap<String, String>) -> VolumeId {
        let id: VolumeId = format!("vol-0{:016x}", self.random.u64(..)).parse().unwrap();
        let (state, zone) = ("available".into(), zone.into());
        let volume = Volume {
            id: id.clone(),
            zone,
            state,
            multi_attach: false,
            snapshot: None,
            kms_key: None,
            tags,
            attachments: vec![],
            capacity: Capacity::default(),
        };
        self.volumes.insert(id.clone(), volume);
        id
    }

    /// EC2 API Reference, "Ensuring idempotency".
    pub(super) fn create_once(&mut self, wanted: &NewVolume, token: &str) -> Api<VolumeId> {
        match self.made.get(token) {
            Some((asked, id)) if asked == wanted => return Ok(id.clone()),
            Some(_) => {
                return refused(
                    "IdempotentParameterMismatch",
                    "The token was used with other parameters.",
                );
            }
            None => self.archive(),
        }
        let id = self.create(&wanted.zone, wanted.tags.clone());
        let volume = self.volume(&id);
        volume.capacity = wanted.capacity.clone();
        volume.kms_key = Some(wanted.kms_key.clone()).filter(|key| key != "alias/aws/ebs");
        self.made.insert(token.into(), (wanted.clone(), id.clone()));
        Ok(id)
    }

    pub(super) fn untag(&mut self, id: &str, key: &str) -> Api<()> {
        let id = self.find(id)?.id;
        self.archive();
        self.volume(&id).tags.remove(key);
        Ok(())
    }

    pub fn delete(&mut self, id: &VolumeId) {
        self.volumes.remove(id);
        self.progress.remove(id);
    }

    /// The truth, for a test to look at or edit.
    pub fn volume(&mut self, id: &VolumeId) -> &mut Volume {
        self.advance();
        self.volumes.get_mut(id).unwrap()
    }

    pub fn all(&mut self) -> Vec<Volume> {
        self.advance();
        self.volumes.values().cloned().collect()
    }

    /// In no particular order.
    pub fn describe(&mut self, tag_keys: &[String]) -> Vec<Volume> {
        let age = self.lag.mul_f64(self.random.f64());
        let now = self.replay.clone().unwrap_or(self.all());
        let mut volumes = self
            .history
            .iter()
            .find(|(until, _)| until.elapsed() < age)
            .map_or(now, |(_, old)| old.clone());
        volumes.retain(|volume| tag_keys.iter().all(|key| volume.tags.contains_key(key)));
        self.random.shuffle(&mut volumes);
        volumes
    }

    pub(super) fn attach(&mut self, id: &str, instance: &str, zone: &str, device: &str) -> Api<()> {
        let volume = self.find(id)?;
        let letters = device
            .strip_prefix("/dev/xvd")
            .or(device.strip_prefix("/dev/sd"))
            .unwrap_or_default();
        let mut attachments = self.volumes.values().flat_map(|volume| &volume.attachments);
        if !matches!(letters.as_bytes(), [b'b'..=b'z'] | [b'a'..=b'd', b'a'..=b'z']) {
            return refused(
                "InvalidParameterValue",
                format!("{device} is not a valid EBS device name."),
            );
        } else if volume.zone != zone {
            return refused(
                "InvalidVolume.ZoneMismatch",
                format!("{id} is not in the same zone as {instance}"),
            );
        } else if !volume.attachments.is_empty() {
            return refused("VolumeInUse", format!("{id} is already attached to an instance"));
        } else if volume.state != "available" {
            return refused("IncorrectState", format!("{id} is not 'available'."));
        } else if attachments.any(|it| it.instance == instance && it.device == device) {
            return refused(
                "InvalidParameterValue",
                format!("Attachment point {device} is already in use"),
            );
        }
        let quirk = self.quirks.pop_front();
        self.set(
            &volume.id,
            Some(Attachment {
                instance: instance.into(),
                device: device.into(),
                state: "attaching".into(),
            }),
            quirk,
        );
        Ok(())
    }

    pub fn detach(&mut self, id: &str, instance: &str) -> Api<()> {
        let volume = self.find(id)?;
        match volume.attachments.first() {
            None => refused("IncorrectState", format!("Volume '{id}' is in the 'available' state.")),
            Some(it) if it.instance != instance => refused(
                "InvalidAttachment.NotFound",
                format!("{id} is not attached to {instance}"),
            ),
            Some(it) => {
                let quirk = self.progress.get(&volume.id).and_then(|(_, quirk)| *quirk);
                self.set(
                    &volume.id,
                    Some(Attachment {
                        state: "detaching".into(),
                        ..it.clone()
                    }),
                    quirk,
                );
                Ok(())
            }
        }
    }

    pub fn tag(&mut self, id: &str, key: &str, value: &str) -> Api<()> {
        let id = self.find(id)?.id;
        self.archive();
        self.volume(&id).tags.insert(key.into(), value.into());
        Ok(())
    }

    /// Takes a tag off the volumes in the zone with this last letter.
    pub fn forget_tag(&mut self, zone: char, key: &str) {
        self.volumes
            .values_mut()
            .filter(|it| it.zone.ends_with(zone))
            .for_each(|it| _ = it.tags.remove(key));
    }

    /// Frees a volume at once, as a forced detach does.
    pub fn release(&mut self, id: &VolumeId) {
        self.set(id, None, None);
    }

    pub fn release_all(&mut self, instance: &str) {
        for volume in self
            .all()
            .iter()
            .filter(|volume| volume.attachments.iter().any(|it| it.instance == instance))
        {
            self.release(&volume.id);
        }
    }

    /// The disks that an instance has now, with their device names.
    pub fn plugged(&mut self, instance: &str) -> BTreeMap<VolumeId, String> {
        self.advance();
        let is_sound = |id: &VolumeId| self.progress.get(id).is_some_and(|(_, quirk)| quirk.is_none());
        let plugged = |volume: &Volume| {
            let attachment = volume
                .attachments
                .iter()
                .find(|it| it.instance == instance && it.state != "attaching")?;
            is_sound(&volume.id).then(|| (volume.id.clone(), attachment.device.clone()))
        };
        self.volumes.values().filter_map(plugged).collect()
    }

    pub(crate) fn find(&mut self, id: &str) -> Api<Volume> {
        self.advance();
        match self.volumes.values().find(|volume| *volume.id == *id) {
            Some(volume) => Ok(volume.clone()),
            None => refused("InvalidVolume.NotFound", format!("The volume '{id}' does not exist.")),
        }
    }

    fn archive(&mut self) {
        self.history.retain(|(until, _)| until.elapsed() < self.lag);
        self.history
            .push_back((Instant::now(), self.volumes.values().cloned().collect()));
    }

    fn set(&mut self, id: &VolumeId, attachment: Option<Attachment>, quirk: Option<Quirk>) {
        self.archive();
        let volume = self.volumes.get_mut(id).unwrap();
        volume.state = if attachment.is_some() { "in-use" } else { "available" }.into();
        volume.attachments = Vec::from_iter(attachment);
        self.progress.insert(id.clone(), (Instant::now(), quirk));
    }

    fn advance(&mut self) {
        if self
            .volumes
            .values()
            .flat_map(|volume| &volume.attachments)
            .all(|it| it.state == "attached")
        {
            return;
        }
        let is_due = |(id, (since, _)): &(&VolumeId, &(Instant, _))| {
            self.volumes[*id].attachments.iter().any(|it| it.state != "attached") && since.elapsed() >= self.latency
        };
        let due: Vec<_> = self
            .progress
            .iter()
            .filter(is_due)
            .map(|(id, (_, quirk))| (id.clone(), *quirk))
            .collect();
        for (id, quirk) in due {
            let attachment = &self.volumes[&id].attachments[0];
            match (attachment.state.as_str(), quirk) {
                ("detaching", _) | ("attaching", Some(Quirk::FallsBack)) => self.release(&id),
                ("attaching", None | Some(Quirk::NeverPlugged)) => {
                    self.set(
                        &id,
                        Some(Attachment {
                            state: "attached".into(),
                            ..attachment.clone()
                        }),
                        quirk,
                    );
                }
                _ => {}
            }
        }
    }
}
