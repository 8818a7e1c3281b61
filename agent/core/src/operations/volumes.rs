//! Moving a member to another volume. The old one keeps its data and loses only the tag that makes it the member's.

use super::Operator;
use crate::admin::Refusal;
use agent_clients::etcd::Roster;
use agent_clients::reports;
use agent_clients::rollout::progress::{Destination, VolumeMove};
use agent_frontends::native::ClusterConfig;
use agent_model::marks::{self, ETCD_TAG_PREFIX, RETIRED_TAG};
use agent_model::text;
use agent_phases::etcd::founding::trace_of_use;
use agent_ports::names::{InstanceId, Label, VolumeId};
use agent_ports::{NewVolume, Volume};
use std::collections::BTreeSet;

/// The cluster's volumes, as they were when the command began.
pub struct Volumes<'a> {
    operator: Operator<'a>,
    config: &'a ClusterConfig,
    all: Vec<Volume>,
}

fn tag_of(etcd_cluster: &Label) -> String {
    format!("{ETCD_TAG_PREFIX}{etcd_cluster}")
}

fn is_tagged_for(volume: &Volume, etcd_cluster: &Label, member: &Label) -> bool {
    let value = volume.tags.get(&tag_of(etcd_cluster));
    value.is_some_and(|value| value.split('/').next() == Some(member))
}

impl<'a> Volumes<'a> {
    pub async fn read(operator: Operator<'a>, config: &'a ClusterConfig) -> Result<Self, Refusal> {
        let tags = [marks::cluster_tag(&config.cluster.name)];
        let mut all = operator.ports.ec2.volumes(&operator.store.region, &tags).await?;
        all.retain(|volume| !matches!(volume.state.as_str(), "deleting" | "deleted"));
        Ok(Self { operator, config, all })
    }

    pub fn has(&self, id: &VolumeId) -> bool {
        self.all.iter().any(|volume| volume.id == *id)
    }

    /// To a new volume like its old one. This changes nothing.
    ///
    /// A user who has moved the tag to an unused volume has made the move, and replaces the instance too.
    /// Two moves from one roster with the same `occasion` make one volume.
    pub async fn plan_move(
        &self,
        etcd_cluster: &Label,
        member: &Label,
        roster: Option<&Roster>,
        occasion: &str,
    ) -> Result<VolumeMove, Refusal> {
        let Operator { ports, store, .. } = self.operator;
        let recorded = roster.and_then(|roster| Some(&roster.members.get(member)?.volume));
        let recorded_volume = self.all.iter().find(|volume| Some(&volume.id) == recorded);
        let tagged = Vec::from_iter(
            self.all
                .iter()
                .filter(|volume| is_tagged_for(volume, etcd_cluster, member)),
        );
        let old = match tagged[..] {
            [] => recorded_volume,
            [volume] if Some(&volume.id) != recorded && trace_of_use(ports, store, volume).await?.is_none() => {
                return Ok(VolumeMove {
                    from: None,
                    to: Destination::Made(volume.id.clone()),
                });
            }
            [volume] => Some(volume),
            _ => {
                let twins = text::list(tagged.iter().map(|volume| &volume.id));
                return Err(format!(
                    "{twins} are all tagged as member {member} of etcd cluster {etcd_cluster}; leave the tag on one"
                )
                .into());
            }
        };
        Ok(VolumeMove {
            from: old.map(|old| old.id.clone()),
            to: Destination::ToBeMade {
                volume: self.design(etcd_cluster, member, old).await?,
                token: text::sha256_hex(format!("{occasion}/{etcd_cluster}/{member}/{recorded:?}")),
            },
        })
    }

    /// Where the old volume is gone, another member's is the pattern.
    async fn design(&self, etcd_cluster: &Label, member: &Label, old: Option<&Volume>) -> Result<NewVolume, Refusal> {
        let pattern = old.or(self
            .all
            .iter()
            .find(|volume| volume.tags.contains_key(&tag_of(etcd_cluster))));
        let zone = match old {
            Some(old) => old.zone.clone(),
            None => self.zone_of(member).await?,
        };
        let mut tags = pattern.map(|pattern| pattern.tags.clone()).unwrap_or_default();
        let is_not_inherited = |key: &str| {
            ["aws:", "bootstrap-agent/", ETCD_TAG_PREFIX]
                .iter()
                .any(|start| key.starts_with(start))
        };
        tags.retain(|key, _| !is_not_inherited(key));
        let cluster = &self.config.cluster.name;
        tags.entry(marks::cluster_tag(cluster)).or_insert("owned".into());
        tags.insert("Name".into(), format!("{member}.etcd-{etcd_cluster}.{cluster}"));
        let configured = self
            .config
            .etcd
            .get(etcd_cluster)
            .and_then(|etcd| etcd.kms_key.as_deref().map(String::from));
        Ok(NewVolume {
            zone,
            capacity: pattern.map(|pattern| pattern.capacity.clone()).unwrap_or_default(),
            // The account's default key may be one that the members' role cannot use.
            kms_key: configured
                .or(pattern.and_then(|pattern| pattern.kms_key.clone()))
                .unwrap_or("alias/aws/ebs".into()),
            tags,
        })
    }

    /// By its volume of another etcd cluster, or by the last report of an instance that held it.
    async fn zone_of(&self, member: &Label) -> Result<String, Refusal> {
        let is_its = |volume: &&Volume| self.config.etcd.keys().any(|name| is_tagged_for(volume, name, member));
        if let Some(sibling) = self.all.iter().find(is_its) {
            return Ok(sibling.zone.clone());
        }
        let reports = reports::read(self.operator.ports, self.operator.store, &mut Vec::new()).await?;
        let holders = reports
            .into_iter()
            .filter(|(_, status)| status.node.member.as_deref() == Some(member));
        let zone = holders
            .max_by_key(|(_, status)| status.time.clone())
            .and_then(|(_, status)| status.node.zone);
        zone.ok_or_else(|| {
            format!("member {member} has no volume, and nothing says which zone it was in; make and tag its volumes first, as `terraform apply` does").into()
        })
    }

    pub async fn make(&self, planned: &mut VolumeMove) -> Result<VolumeId, Refusal> {
        let Operator { ports, store, .. } = self.operator;
        let id = match &planned.to {
            Destination::Made(id) => id.clone(),
            Destination::ToBeMade { volume, token } => ports.ec2.create_volume(&store.region, volume, token).await?,
        };
        planned.to = Destination::Made(id.clone());
        Ok(id)
    }

    /// The old one loses it first, since no instance takes a member that has two.
    pub async fn move_tag(
        &self,
        etcd_cluster: &Label,
        member: &Label,
        from: Option<&VolumeId>,
        to: &VolumeId,
    ) -> Result<(), Refusal> {
        let (ec2, region) = (&self.operator.ports.ec2, &self.operator.store.region);
        let tag = &tag_of(etcd_cluster);
        let is_there = |volume: &Volume| volume.id == *to && is_tagged_for(volume, etcd_cluster, member);
        if from.is_none() && self.all.iter().any(is_there) {
            return Ok(());
        }
        if let Some(old) = from {
            ec2.tag(region, old, RETIRED_TAG, &format!("{etcd_cluster}/{member}"))
                .await?;
            ec2.untag(region, old, tag).await?;
        }
        let members = self
            .config
            .etcd
            .get(etcd_cluster)
            .into_iter()
            .flat_map(|etcd| &etcd.members);
        let members = Vec::from_iter(members.map(|member| &**member)).join(",");
        ec2.tag(region, to, tag, &format!("{member}/{members}")).await?;
        Ok(ec2.untag(region, to, RETIRED_TAG).await?)
    }

    /// An instance never lets go of a member's volume. `known` are those that have been dealt with.
    /// Gives whether any of the volumes is still held.
    pub async fn terminate_holders(
        &self,
        volumes: &[VolumeId],
        known: &mut BTreeSet<InstanceId>,
    ) -> Result<bool, Refusal> {
        let Operator { ports, store, .. } = self.operator;
        let mut is_any_held = false;
        for id in volumes {
            let volume = ports.ec2.volume(&store.region, id).await?;
            let holder = volume.and_then(|volume| volume.holder()?.instance.parse::<InstanceId>().ok());
            is_any_held |= holder.is_some();
            let Some(holder) = holder.filter(|holder| !known.contains(holder)) else {
                continue;
            };
            match ports.scaling.instance(&store.region, &holder).await? {
                Some(scaled) if scaled.is_terminating() => {}
                Some(_) => {
                    ports.scaling.terminate(&store.region, &holder).await?;
                    self.operator.say(format!(
                        "terminated {holder}, which holds {id}; its group launches another"
                    ));
                }
                None => self.operator.say(format!(
                    "{holder} holds {id} and is in no Auto Scaling group: replace it yourself"
                )),
            }
            known.insert(holder);
        }
        Ok(is_any_held)
    }
}
