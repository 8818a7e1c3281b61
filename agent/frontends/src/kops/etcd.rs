//! etcd-manager's pods and CAs, and the slot that it is going to find mounted.

use super::{Done, Draft, pod};
use agent_clients::etcd;
use agent_model::file::File;
use agent_model::json::{items, text};
use agent_model::plan::{Etcd, EtcdSlots};
use agent_model::plan::{EtcdCluster, EtcdManager, HostedEtcd};
use agent_model::yaml;
use agent_ports::names::Label;
use agent_ports::{Content, Filesystem};
use serde_json::Value;
use std::collections::BTreeMap;

/// The values of a flag. Older manifests have the whole command line in one shell string.
fn values<'a>(manifest: &'a Value, flag: &'a str) -> impl Iterator<Item = &'a str> {
    let container = &manifest["spec"]["containers"][0];
    let words = items(&container["command"])
        .chain(items(&container["args"]))
        .flat_map(|argument| text(argument).split_whitespace());
    words.filter_map(move |word| word.strip_prefix(flag)?.strip_prefix('='))
}

impl Draft<'_> {
    pub(super) fn etcd(&mut self) -> Done {
        for name in self.config.strings("EtcdClusterNames") {
            self.etcd_authorities(&name.parse()?)?;
        }
        let mut managers = BTreeMap::new();
        let mut required_tags = BTreeMap::new();
        let mut all_manifests = Vec::new();
        for address in self.config.strings("etcdManifests") {
            let given = self
                .inputs
                .objects
                .get(&address)
                .ok_or(format!("{address} was not read"))?
                .expose();
            let manifest = yaml::object(&address, given).map_err(|problem| problem.to_string())?;
            let value = |flag| values(&manifest, flag).next().ok_or(format!("{address} has no {flag}"));
            let name: Label = value("--volume-name-tag")?
                .rsplit('/')
                .next()
                .unwrap_or_default()
                .parse()?;
            // etcd-manager reads only its own kinds of object there.
            let marks = format!("{}/bootstrap-agent", value("--backup-store")?.trim_end_matches('/')).parse()?;
            let tags = values(&manifest, "--volume-tag").filter_map(|tag| tag.split_once('='));
            required_tags.extend(tags.map(|(key, value)| (key.to_owned(), value.to_owned())));
            self.logs.push(if *name == *"main" {
                "etcd".into()
            } else {
                format!("etcd-{name}")
            });

            let stem = address.rsplit('/').next().unwrap_or_default().trim_end_matches(".yaml");
            let manager = EtcdManager {
                pod: text(&manifest["metadata"]["name"]).into(),
                manifest: File::new(
                    super::plain(&pod::manifest_path(&format!("etcd-{stem}")))?,
                    Content::new(given, 0o440),
                ),
                marks,
            };
            all_manifests.push(manager.manifest.clone());
            managers.insert(name, manager);
        }
        // A slot is one member's volumes, with main's as its lock. In any other layout, etcd-manager finds its own.
        let is_a_slot = managers.keys().any(|name| **name == *"main") && managers.len() == all_manifests.len();
        if !is_a_slot {
            for manifest in all_manifests {
                self.file(manifest.path, manifest.content);
            }
            return Ok(());
        }
        let cluster = |name: &Label| EtcdCluster {
            name: name.clone(),
            founders: self.inputs.members.iter().cloned().collect(),
            filesystem: Filesystem::Ext4,
            image: String::new(),
            settings: Value::Null,
            is_under_selinux: false,
            kept_manifest: None,
            exposes_metrics: false,
        };
        let mut clusters: Vec<_> = managers.keys().map(cluster).collect();
        clusters.sort_by_key(|cluster| *cluster.name != *"main");
        let slots = etcd::slots(&self.inputs.boot.cluster, &clusters, &Default::default())?.slots;
        self.etcd = Etcd::EtcdManager(EtcdSlots { slots, required_tags }, HostedEtcd { managers });
        Ok(())
    }

    /// etcd-manager issues its own certificates from these.
    fn etcd_authorities(&mut self, cluster: &Label) -> Done {
        for kind in ["manager", "peers", "clients"] {
            let is_shared = kind == "clients" && ["main", "events", "leases"].contains(&&**cluster);
            let keyset = if is_shared {
                "etcd-clients-ca".into()
            } else {
                format!("etcd-{kind}-ca-{cluster}")
            };
            let stem = format!("/etc/kubernetes/pki/etcd-manager-{cluster}/etcd-{kind}-ca");
            self.file(format!("{stem}.crt"), Content::public(self.keys.trusted(&keyset)?));
            self.copy_key(&keyset, &stem, false, None)?;
        }
        Ok(())
    }
}
