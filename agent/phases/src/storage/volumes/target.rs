//! A volume that this instance has, and what is to become of it.

use crate::storage::claim::{Claimed, Slot};
use agent_clients::store::Store;
use agent_model::finding::Finding;
use agent_model::marks;
use agent_model::plan::{NodePlan, VolumeSpec};
use agent_model::values::DataVolume;
use agent_ports::names::{Label, VolumeId};
use agent_ports::{Format, Ports, Volume, paths};

#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    pub id: VolumeId,
    /// The attachment's device name, by which alone a Xen disk is known.
    pub device: Option<String>,
    pub path: String,
    pub format: Format,
    /// `None` for a data volume.
    pub member: Option<Label>,
    /// Where all its marks are, if the role may not tag it.
    pub mark_store: Option<Store>,
}

impl Target {
    pub fn of_member(node: &NodePlan, member: &Label, spec: &VolumeSpec, Claimed { id, device, .. }: &Claimed) -> Self {
        let manager = node
            .etcd
            .hosted()
            .and_then(|hosted| hosted.managers.get(&spec.etcd_cluster));
        let label = marks::label(&node.cluster, &spec.etcd_cluster, member);
        let format = Format {
            filesystem: spec.filesystem,
            uuid: marks::uuid(id),
            label,
        };
        Self {
            id: id.clone(),
            device: device.clone(),
            path: paths::mount_point(id),
            format,
            member: Some(member.clone()),
            mark_store: manager.map(|manager| Store::new(manager.marks.clone(), &node.instance.region)),
        }
    }

    pub fn of_slot(node: &NodePlan, slot: &Slot) -> Vec<Self> {
        slot.volumes
            .iter()
            .map(|(spec, claimed)| Self::of_member(node, &slot.member, spec, claimed))
            .collect()
    }

    pub fn of_data(spec: &DataVolume, id: &VolumeId, device: &str) -> Self {
        let format = Format {
            filesystem: spec.filesystem,
            uuid: marks::uuid(id),
            label: marks::DATA_LABEL.into(),
        };
        Self {
            id: id.clone(),
            device: Some(device.into()),
            path: spec.mount.to_string(),
            format,
            member: None,
            mark_store: None,
        }
    }

    /// A worker may list this one folder, and so cannot learn of an absence by asking for the object.
    fn data_folder(&self) -> String {
        format!("{}{}/", marks::DATA_FOLDER, self.id)
    }

    pub(super) async fn is_marked_in_store(&self, ports: &Ports, node: &NodePlan) -> Result<bool, Finding> {
        Ok(match self.member {
            Some(_) => self.store(node).get(ports, &marks::used_key(&self.id)).await?.is_some(),
            None => !Store::of(node).list(ports, &self.data_folder()).await?.is_empty(),
        })
    }

    pub(super) async fn mark_in_store(&self, ports: &Ports, node: &NodePlan) -> Result<(), Finding> {
        let key = if self.member.is_some() {
            marks::used_key(&self.id)
        } else {
            self.data_folder() + "used.json"
        };
        let mark = serde_json::json!({ "format": 1, "used": true, "cluster": node.cluster, "member": self.member });
        self.store(node).put(ports, &key, format!("{mark}\n").as_bytes()).await
    }

    fn store(&self, node: &NodePlan) -> Store {
        self.mark_store.clone().unwrap_or_else(|| Store::of(node))
    }

    pub(super) async fn has_planned_uuid(&self, ports: &Ports, volume: &Volume) -> Result<bool, Finding> {
        let planned = marks::planned_value(&self.id);
        Ok(match &self.mark_store {
            Some(store) => store.get(ports, &marks::planned_key(&self.id)).await? == Some(planned.into()),
            None => volume.tags.get(marks::PLANNED_TAG) == Some(&planned),
        })
    }

    /// Comes before formatting, so that what an interrupted mkfs leaves is known to be ours.
    pub(super) async fn record_planned_uuid(&self, ports: &Ports, node: &NodePlan) -> Result<(), Finding> {
        let planned = marks::planned_value(&self.id);
        match &self.mark_store {
            Some(store) => {
                store
                    .put(ports, &marks::planned_key(&self.id), planned.as_bytes())
                    .await
            }
            None => Ok(ports
                .ec2
                .tag(&node.instance.region, &self.id, marks::PLANNED_TAG, &planned)
                .await?),
        }
    }
}
