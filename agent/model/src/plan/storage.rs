//! The disks other than etcd's.

use crate::values::DataVolume;
use agent_ports::{Filesystem, Stripes};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Storage {
    pub device_mounts: Vec<DeviceMount>,
    /// containerd and kubelet keep their data on instance store, if there is any.
    pub instance_store: Option<InstanceStore>,
    pub data_volumes: Vec<DataVolume>,
}

/// A disk that came with the instance.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceMount {
    pub device: Device,
    pub path: String,
    pub filesystem: Filesystem,
    pub options: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Device {
    Named(String),
    /// Each gets a folder of the path, numbered from 1.
    EachInstanceStore,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InstanceStore {
    pub path: String,
    pub stripes: Stripes,
    pub filesystem: Filesystem,
    /// The directories that move onto it.
    pub moved: Vec<&'static str>,
}
