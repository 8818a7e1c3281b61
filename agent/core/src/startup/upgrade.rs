//! Comparing what this agent would write with what an earlier one left on the node.

use super::kept::{Kept, KeptExtras};
use agent_clients::programs::version_of;
use agent_model::file::File;
use agent_model::finding::Finding;
use agent_model::plan::NodePlan;
use agent_model::render::etcd::MemberSpec;
use agent_model::render::{self, Service, containerd, kubelet};
use agent_model::{text, yaml};
use agent_phases::machine::{extras::InstalledExtras, host};
use agent_ports::names::Version;
use agent_ports::{Content, Ports, paths};
use std::collections::BTreeSet;

/// Files that are kept or replaced together, such as a service's.
type Part = Vec<File>;

/// What must be kept for nothing to change, if anything. `earlier` is what the node has kept so far.
pub(crate) async fn find_differences(
    ports: &Ports,
    node: &NodePlan,
    earlier: Option<&Kept>,
) -> Result<Option<Kept>, Finding> {
    let mut kept = Vec::new();
    for part in rendered(ports, node).await? {
        let mut found = Vec::new();
        for file in &part {
            let meant_to_be_blank = file.content.is_blank().then(|| file.clone());
            found.extend(on_node(ports, &file.path).await?.or(meant_to_be_blank));
        }
        if render::has_drifted(&found) {
            // An edit or a truncation is no agent's work, and must be repaired, not kept.
            kept.extend(part.iter().filter_map(|file| earlier?.file(&file.path)));
        } else if found.iter().any(|file| !part.contains(file)) {
            // If any file of a part differs, all that exist are kept. A missing one is written in any case.
            kept.extend(found);
        }
    }
    kept.extend(differing_host_files(ports, node).await?);
    let (extra_files, extras) = installed_extras(ports, node).await?;
    let wanted = &node.machine.extras;
    let has_same_units = wanted
        .units
        .iter()
        .map(|(name, unit)| (name, &unit.digest))
        .eq(&extras.units);
    let has_same_extras = has_same_units && extra_files == wanted.files;
    if kept.is_empty() && has_same_extras {
        return Ok(None);
    }
    if has_same_extras {
        return Ok(Some(Kept::new(&node.instance, kept, None)));
    }
    kept.extend(extra_files);
    Ok(Some(Kept::new(&node.instance, kept, Some(extras))))
}

/// A unified difference from the kept files to those of `node`, safe to show.
pub(crate) async fn difference(ports: &Ports, kept: &Kept, node: &NodePlan) -> Result<Vec<String>, Finding> {
    let mut wanted = rendered(ports, node).await?.concat();
    wanted.extend(render::host::settings_files(&node.machine.host));
    wanted.extend(node.machine.extras.files.iter().cloned());
    let mut paths: BTreeSet<String> = kept.files().map(|file| file.path).collect();
    if kept.extras().is_some() {
        paths.extend(node.machine.extras.files.iter().map(|file| file.path.clone()));
    }
    let mut lines = Vec::new();
    for path in paths {
        let before = kept.file(&path).map(|file| file.content);
        let after = wanted
            .iter()
            .find(|file| file.path == path)
            .map(|file| file.content.clone());
        let was_extra = kept.extras().is_some_and(|extras| extras.paths.contains(&path));
        let is_extra = was_extra || node.machine.extras.files.iter().any(|file| file.path == path);
        let [before, after] = [before, after].map(|content| content.map(|content| content.text()).unwrap_or_default());
        if before == after {
            continue;
        }
        lines.push(text::printable(&format!("--- {path}")));
        // Users' own files may hold secrets that no pattern finds.
        if !is_extra {
            lines.extend(text::difference(&before, &after));
        }
    }
    Ok(lines)
}

/// The file at `path`, in the form in which [`rendered`] gives it.
async fn on_node(ports: &Ports, path: &str) -> Result<Option<File>, Finding> {
    let Some(content) = ports.files.read(path).await?.filter(|content| !content.is_blank()) else {
        return Ok(None);
    };
    if path == paths::KUBEADM_CONFIG {
        return Ok(render::kubeadm::planned_part(&content.text()).map(|planned| kubeadm_file(&planned)));
    }
    Ok(Some(File::new(path, content)))
}

fn kubeadm_file(configuration: &serde_json::Value) -> File {
    File::new(paths::KUBEADM_CONFIG, Content::private(yaml::write(configuration)))
}

/// What this agent would write for the services and the static pods. What other phases would contribute, such as a
/// digest of certificates, is taken from the files on the node, so that only the agents' own differences are left.
async fn rendered(ports: &Ports, node: &NodePlan) -> Result<Vec<Part>, Finding> {
    let mut parts = vec![kubelet_service(ports, node).await?.files];
    parts.extend(containerd_service(ports, node).await?.map(|service| service.files));
    for pod in &node.static_pods {
        let manifest = on_node(ports, &pod.path).await?;
        let inputs = manifest.and_then(|file| render::inputs_of_pod(&file.content.bytes));
        parts.push(vec![render::static_pod(pod, inputs.as_deref())]);
    }
    for manager in node.etcd.hosted().iter().flat_map(|hosted| hosted.managers.values()) {
        parts.push(vec![manager.manifest.clone()]);
    }
    for member in etcd_members(ports, node).await? {
        parts.push(vec![member.manifest()]);
    }
    if let Some(control_plane) = &node.control_plane {
        parts.push(vec![kubeadm_file(&control_plane.kubeadm)]);
    }
    Ok(parts)
}

async fn drop_in(ports: &Ports, unit: &str) -> Result<String, Finding> {
    let file = ports.files.read(&render::drop_in_path(unit)).await?;
    Ok(file.map(|file| file.text()).unwrap_or_default())
}

async fn kubelet_service(ports: &Ports, node: &NodePlan) -> Result<Service, Finding> {
    let drop_in = drop_in(ports, kubelet::UNIT).await?;
    let resolv_conf = host::choose_resolv_conf(ports).await?.unwrap_or(paths::RESOLV_CONF);
    let on_instance_store = render::needs_mount(&drop_in, paths::KUBELET_DATA);
    let credentials = render::credentials_digest(&drop_in).unwrap_or_default();
    Ok(kubelet::service(node, resolv_conf, on_instance_store, credentials))
}

async fn containerd_service(ports: &Ports, node: &NodePlan) -> Result<Option<Service>, Finding> {
    // The program may be on a disk that is not mounted yet. A wrong guess only keeps files that need no keeping.
    let version = version_of(ports, "containerd").await.unwrap_or(Version::new(2, 1, 0));
    let on_instance_store = render::needs_mount(&drop_in(ports, containerd::UNIT).await?, paths::CONTAINERD_DATA);
    Ok(containerd::service(node, version, on_instance_store).ok().flatten())
}

/// The members that the node has manifests for.
async fn etcd_members(ports: &Ports, node: &NodePlan) -> Result<Vec<MemberSpec>, Finding> {
    let mut found = Vec::new();
    for cluster in node.etcd_clusters() {
        let manifest = on_node(ports, &render::etcd::manifest_path(&cluster.name)).await?;
        let cas = on_node(ports, &format!("{}/ca.crt", render::etcd::pki_directory(&cluster.name))).await?;
        let trust = node.digest_of_keys(&cas.map(|file| file.content.text()).unwrap_or_default());
        let member = || {
            let manifest = manifest?.content.bytes;
            let [token, member, volume] = render::etcd::seat_of(&manifest)?;
            Some(MemberSpec {
                cluster: node.cluster.clone(),
                etcd: cluster.clone(),
                member: member.parse().ok()?,
                volume: volume.parse().ok()?,
                token: token.parse().ok()?,
                port: render::etcd::port_of(&manifest)?,
                trust: trust.clone(),
            })
        };
        found.extend(member());
    }
    Ok(found)
}

/// The files of modules and sysctls that differ. That of the floors is written only when there are any.
async fn differing_host_files(ports: &Ports, node: &NodePlan) -> Result<Vec<File>, Finding> {
    let mut differing = Vec::new();
    for wanted in render::host::settings_files(&node.machine.host) {
        match on_node(ports, &wanted.path).await? {
            Some(found) if found != wanted => differing.push(found),
            None if wanted.path == render::host::SYSCTL_FLOORS => {
                differing.push(File::new(wanted.path, Content::public("")));
            }
            Some(_) | None => {}
        }
    }
    Ok(differing)
}

/// The extras on the node, with their files in the plan's order.
async fn installed_extras(ports: &Ports, node: &NodePlan) -> Result<(Vec<File>, KeptExtras), Finding> {
    let wanted = &node.machine.extras;
    let installed = InstalledExtras::load(ports, &node.instance.id).await?;
    let mut paths = Vec::from_iter(installed.paths());
    paths.sort_by_key(|path| wanted.files.iter().position(|file| file.path == *path));
    let mut files = Vec::new();
    for path in paths {
        let found = ports.files.read(path).await?.map(|content| File::new(path, content));
        files.extend(found.or_else(|| wanted.files.iter().find(|file| file.path == path).cloned()));
    }
    let extras = KeptExtras {
        paths: files.iter().map(|file| file.path.clone()).collect(),
        units: installed.unit_digests(),
        loaded: installed.loaded_digest(),
    };
    Ok((files, extras))
}
