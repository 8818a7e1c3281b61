//! containerd's config: format 2 for containerd 1.x, and format 3 for 2.x.

use super::{File, NOTICE, Service, merge};
use crate::names::Version;
use crate::node::RuntimeSpec;
use crate::paths;
use crate::ports::Content;
use serde_json::json;

pub fn service(spec: &RuntimeSpec, version: Version) -> Result<Service, Box<dyn std::error::Error>> {
    let runtimes = json!({
        "default_runtime_name": "runc",
        "runtimes": { "runc": {
            "runtime_type": "io.containerd.runc.v2",
            "options": { "SystemdCgroup": spec.systemd_cgroups },
        } },
    });
    let cni = match version >= Version::new(2, 1, 0) {
        true => json!({ "conf_dir": paths::CNI_DIR, "bin_dirs": [spec.cni_bin_dir] }),
        false => json!({ "conf_dir": paths::CNI_DIR, "bin_dir": spec.cni_bin_dir }),
    };
    let registry = json!({ "config_path": "/etc/containerd/certs.d" });
    let mut config = match version.major {
        ..2 => json!({ "version": 2, "plugins": { "io.containerd.grpc.v1.cri": {
            "sandbox_image": spec.sandbox_image, "registry": registry, "containerd": runtimes, "cni": cni,
        } } }),
        2.. => json!({ "version": 3, "plugins": {
            "io.containerd.cri.v1.images": { "pinned_images": { "sandbox": spec.sandbox_image }, "registry": registry },
            "io.containerd.cri.v1.runtime": { "containerd": runtimes, "cni": cni },
        } }),
    };
    merge(&mut config, serde_json::to_value(&spec.overrides)?);
    let text = format!("{NOTICE}{}", toml::to_string(&config)?);
    // A user's additions may hold registry passwords.
    let content = if spec.overrides.is_empty() { Content::public(text) } else { Content::private(text) };
    Ok(Service::new("containerd.service", vec![File::new(paths::CONTAINERD_CONFIG, content)], ""))
}
