//! The part of a node's description that a group adds to the usual: files, units, mirrors, a proxy and images.

use super::control_plane::image_repository;
use super::schema::*;
use agent_model::file::File;
use agent_model::plan::{EtcdClusters, ExtraUnit, Extras, ProxySpec};
use agent_model::render::containerd::UNIT as CONTAINERD;
use agent_model::secrets::Secrets;
use agent_model::{render, text};
use agent_ports::{Content, Secret, paths};
use std::collections::BTreeMap;

impl ExtraFile {
    pub(super) fn at(&self, path: &str, secrets: &Secrets) -> File {
        let mut content = match &self.secret {
            // Offline, a secret may be unknown. An empty document stands in, so that what is merged into it can be checked.
            Some(name) => Content::private(secrets.get(name).unwrap_or("{}".into())),
            None => Content::public(self.content.clone().unwrap_or_default()),
        };
        content.mode = self.mode.map_or(content.mode, |mode| mode.0);
        File::new(path, content)
    }
}

/// Those whose secrets are known.
pub(super) fn logins(config: &ClusterConfig, secrets: &Secrets) -> Result<BTreeMap<String, Secret>, String> {
    let mut logins = BTreeMap::new();
    for (host, RegistryLogin { secret }) in &config.containerd.logins {
        if let Some(value) = secrets.get(secret) {
            logins.insert(host.to_string(), agent_model::secrets::login(secret, &value)?);
        }
    }
    Ok(logins)
}

pub(super) fn extras(config: &ClusterConfig, group: &Group, secrets: &Secrets) -> Extras {
    let given = group.files.iter().map(|(path, file)| file.at(path, secrets));
    let units = group
        .units
        .iter()
        .map(|(name, text)| File::new(format!("{}/{name}", paths::UNITS), Content::public(&**text)));
    let mirrors = config
        .containerd
        .mirrors
        .iter()
        .map(|(registry, urls)| render::containerd::hosts(registry, urls));
    let files: Vec<File> = given.chain(units).chain(mirrors).collect();

    let has_line = |text: &str, wanted: &str| text.lines().any(|line| line.replace([' ', '\t'], "") == wanted);
    // The runtime's phase starts containerd's unit, which may be given here too. A template cannot be started.
    let is_ours_to_start = |name: &str| name != CONTAINERD && !name.contains("@.");
    let started = group
        .units
        .iter()
        .filter(|(name, text)| has_line(text, "[Install]") && is_ours_to_start(name));
    let units = started.map(|(name, text)| {
        let own = files
            .iter()
            .filter(|file| file.path.starts_with(&format!("{}/{name}", paths::UNITS)));
        let digest = text::sha256_hex(
            own.map(|file| text::sha256_hex(&file.content.bytes))
                .collect::<String>(),
        );
        (
            name.to_string(),
            ExtraUnit {
                digest,
                is_oneshot: has_line(text, "Type=oneshot"),
                ..ExtraUnit::default()
            },
        )
    });
    Extras {
        units: units.collect(),
        files,
        unwanted_units: Vec::new(),
        kept_digest: None,
    }
}

/// Nothing inside the VPC or the cluster goes through it.
pub(super) fn proxy(config: &ClusterConfig) -> Option<ProxySpec> {
    let proxy = config.proxy.as_ref()?;
    let cluster = &config.cluster;
    let private = [
        "localhost",
        "127.0.0.0/8",
        "::1",
        "169.254.169.254",
        "10.0.0.0/8",
        "172.16.0.0/12",
        "192.168.0.0/16",
        "fc00::/7",
    ];
    let names = [
        ".internal",
        ".svc",
        cluster.dns_domain.as_deref().unwrap_or("cluster.local"),
        cluster.api_endpoint.host_and_port().0,
    ];
    let ranges = cluster
        .service_cidr
        .iter()
        .chain(cluster.pod_cidr.iter().flat_map(|cidrs| cidrs.iter()));
    let listed = private
        .into_iter()
        .chain(names)
        .chain(proxy.no_proxy.iter().map(|exception| &**exception))
        .map(String::from);
    Some(ProxySpec {
        url: Secret::new(&*proxy.url),
        exceptions: listed.chain(ranges.map(|range| range.to_string())).collect(),
    })
}

/// The group's own come last, since one that fails holds up the rest.
pub(super) fn images(
    config: &ClusterConfig,
    group: &Group,
    sandbox: &str,
    quorum: Option<&EtcdClusters>,
) -> Vec<String> {
    let repository = image_repository(&config.cluster);
    let version = config.cluster.kubernetes_version;
    let servers = ["apiserver", "controller-manager", "scheduler"]
        .map(|component| format!("{repository}/kube-{component}:v{version}"));
    let servers = servers
        .into_iter()
        .filter(|_| quorum.is_some() && group.role == Role::ControlPlane);
    let members = quorum
        .filter(|_| config.runs_etcd(group))
        .into_iter()
        .flat_map(|etcd| &etcd.clusters)
        .map(|etcd_cluster| etcd_cluster.image.clone());
    let own = group.warm_images.iter().map(|image| image.to_string());
    let mut images: Vec<String> = [sandbox.into()]
        .into_iter()
        .chain(members)
        .chain(servers)
        .chain(own)
        .collect();
    images.dedup();
    images
}
