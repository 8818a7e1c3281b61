//! containerd and kubelet.

use crate::file::File;
use crate::values::Binary;
use agent_ports::paths;
use std::collections::BTreeMap;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RuntimeSpec {
    pub socket: String,
    pub systemd_cgroups: bool,
    pub cni_bin_dir: String,
    pub setup: RuntimeSetup,
    pub preloads: Vec<Preload>,
    /// The images to pull while the instance waits in a warm pool.
    pub warm_images: Vec<String>,
}

impl RuntimeSpec {
    pub fn new(setup: RuntimeSetup) -> Self {
        Self {
            socket: paths::CONTAINERD_SOCKET.into(),
            systemd_cgroups: true,
            cni_bin_dir: paths::CNI_PLUGINS.into(),
            setup,
            preloads: Vec::new(),
            warm_images: Vec::new(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RuntimeSetup {
    Ours {
        sandbox_image: String,
        overrides: serde_json::Value,
        /// For each registry's host, `user:password` in base64.
        logins: BTreeMap<String, agent_ports::Secret>,
        /// The program that runs containers in place of runc, if they are to have NVIDIA's GPUs.
        nvidia_runtime: Option<&'static str>,
    },
    /// One template for containerd 1.x, or why 1.x cannot take the config, and one for later versions.
    Templates(Result<ServiceTemplate, String>, ServiceTemplate),
    /// Something else installs and starts it.
    External,
}

/// An image that no registry has under the name by which pods ask for it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Preload {
    Archive { image: Option<String>, download: Binary },
    Alias { image: String, of: String },
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct KubeletSpec {
    /// The whole `KubeletConfiguration`, but for a `resolvConf` that the host decides.
    pub config: serde_json::Value,
    pub flags: BTreeMap<String, String>,
    /// The file name of the program that gets credentials for ECR.
    pub ecr_provider: Option<String>,
    /// A template to use in place of the files that the agent would make of the above.
    pub given: Option<ServiceTemplate>,
}

impl KubeletSpec {
    pub fn ecr_provider_path(&self) -> Option<String> {
        let directory = self.flags.get("image-credential-provider-bin-dir")?;
        Some(format!(
            "{}/{}",
            directory.trim_end_matches('/'),
            self.ecr_provider.as_ref()?
        ))
    }
}

/// A service's files, and the lines for the `[Service]` section of the agent's drop-in.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ServiceTemplate {
    pub files: Vec<File>,
    pub settings: String,
}
