//! A member's static pod, and its config file.
//!
//! The config is on the volume, beside the data, so that etcd cannot start without its disk even if the
//! directory were to appear on the root disk. etcd reads it only at start, so the agent can take away the right
//! to start empty without a restart.

use crate::etcd_names::MAIN_ETCD;
use crate::file::File;
use crate::json::merge;
use crate::plan::EtcdCluster;
use crate::text::sha256_hex;
use agent_ports::names::{DnsName, Label, VolumeId};
use agent_ports::{Content, paths};
use serde_json::{Value, json};

/// One member of one etcd cluster, on its volume.
#[derive(Clone, Debug, PartialEq)]
pub struct MemberSpec {
    pub cluster: DnsName,
    pub etcd: EtcdCluster,
    pub member: Label,
    pub volume: VolumeId,
    pub token: Label,
    pub port: u16,
    /// A digest of the CAs that it trusts, which it reads only at start.
    pub trust: String,
}

/// What etcd does if it finds no data.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum IfEmpty {
    Exit,
    /// `Found` and `Join` hold each member's name and peer URL.
    Found(Vec<(String, String)>),
    Join(Vec<(String, String)>),
}

/// `main` has kubeadm's directory, so that the usual etcdctl commands work.
pub fn pki_directory(etcd_cluster: &str) -> String {
    let suffix = if etcd_cluster == MAIN_ETCD {
        String::new()
    } else {
        format!("-{etcd_cluster}")
    };
    format!("{}/etcd{suffix}", paths::PKI)
}

pub fn pod_name(etcd_cluster: &str) -> String {
    format!("etcd-{etcd_cluster}")
}

pub fn manifest_path(etcd_cluster: &str) -> String {
    format!("{}/{}.yaml", paths::STATIC_PODS, pod_name(etcd_cluster))
}

pub fn peer_url(cluster: &str, etcd_cluster: &str, member: &str, port: u16) -> String {
    format!(
        "https://{}:{}",
        crate::etcd_names::host_name(cluster, etcd_cluster, member),
        port + 1
    )
}

pub fn initial_cluster(members: &[(String, String)]) -> String {
    members
        .iter()
        .map(|(name, url)| format!("{name}={url}"))
        .collect::<Vec<_>>()
        .join(",")
}

const SEAT_ANNOTATION: &str = "bootstrap-agent/seat";

/// The cluster token, member and volume of a manifest that the agent wrote.
pub fn seat_of(manifest: &[u8]) -> Option<[String; 3]> {
    let pod: Value = serde_json::from_slice(manifest).ok()?;
    let parts = pod["metadata"]["annotations"][SEAT_ANNOTATION].as_str()?.split('/');
    parts.map(String::from).collect::<Vec<_>>().try_into().ok()
}

/// The client port of a manifest that the agent wrote. Its probe asks the metrics port, which is two above.
pub fn port_of(manifest: &[u8]) -> Option<u16> {
    let pod: Value = serde_json::from_slice(manifest).ok()?;
    let metrics = pod["spec"]["containers"][0]["livenessProbe"]["httpGet"]["port"].as_u64()?;
    u16::try_from(metrics).ok()?.checked_sub(2)
}

impl MemberSpec {
    /// It exists only on the volume.
    pub fn directory(&self) -> String {
        format!("{}/etcd", paths::mount_point(&self.volume))
    }

    pub fn data_directory(&self) -> String {
        format!("{}/data", self.directory())
    }

    fn config_path(&self) -> String {
        format!("{}/config.yaml", self.directory())
    }

    pub fn host_name(&self) -> String {
        crate::etcd_names::host_name(&self.cluster, &self.etcd.name, &self.member)
    }

    pub fn peer(&self, member: &str) -> (String, String) {
        (
            member.into(),
            peer_url(&self.cluster, &self.etcd.name, member, self.port),
        )
    }

    pub fn health_url(&self) -> String {
        format!("http://127.0.0.1:{}/health", self.port + 2)
    }

    /// Nothing here holds the instance's address, so the volume can move as it is.
    fn settings(&self) -> Value {
        let pki = pki_directory(&self.etcd.name);
        let security = json!({
            "cert-file": format!("{pki}/member.crt"),
            "key-file": format!("{pki}/member.key"),
            "trusted-ca-file": format!("{pki}/ca.crt"),
            "client-cert-auth": true,
        });
        let metrics_host = if self.etcd.exposes_metrics {
            "0.0.0.0"
        } else {
            "127.0.0.1"
        };
        let mut settings = json!({
            "name": self.member,
            "data-dir": self.data_directory(),
            "listen-client-urls": format!("https://0.0.0.0:{}", self.port),
            "listen-peer-urls": format!("https://0.0.0.0:{}", self.port + 1),
            "listen-metrics-urls": format!("http://{metrics_host}:{}", self.port + 2),
            "advertise-client-urls": format!("https://{}:{}", self.host_name(), self.port),
            "initial-advertise-peer-urls": self.peer(&self.member).1,
            "initial-cluster-token": self.token,
            "client-transport-security": security,
            "peer-transport-security": security,
            "enable-grpc-gateway": true,
            "strict-reconfig-check": true,
            "snapshot-count": 10_000,
        });
        merge(&mut settings, self.etcd.settings.clone());
        settings
    }

    pub fn config(&self, if_empty: &IfEmpty) -> File {
        let (state, members) = match if_empty {
            // Told to join a cluster in which there is nobody to ask, etcd gives up.
            IfEmpty::Exit => ("existing", &vec![self.peer(&self.member)]),
            IfEmpty::Found(members) => ("new", members),
            IfEmpty::Join(members) => ("existing", members),
        };
        let mut config = self.settings();
        merge(
            &mut config,
            json!({ "initial-cluster-state": state, "initial-cluster": initial_cluster(members) }),
        );
        File::new(self.config_path(), Content::private(crate::yaml::write(&config)))
    }

    pub fn manifest(&self) -> File {
        let ours = [&*self.token, &*self.member, &*self.volume].map(String::from);
        let content = match &self.etcd.kept_manifest {
            Some(kept) if seat_of(&kept.bytes) == Some(ours) => kept.clone(),
            Some(_) | None => Content::private(crate::yaml::write(&self.pod())),
        };
        File::new(manifest_path(&self.etcd.name), content)
    }

    fn pod(&self) -> Value {
        let name = pod_name(&self.etcd.name);
        let pki = pki_directory(&self.etcd.name);
        let mounts = [
            ("data", self.directory(), self.directory(), "Directory"),
            ("pki", pki.clone(), pki, "Directory"),
            ("hosts", paths::ETCD_HOSTS.into(), "/etc/hosts".into(), "File"),
        ];
        // A restart would not bring back a lost quorum, so the probes ask only whether this member works.
        let probe = |failures: u32| {
            let path = "/health?serializable=true&exclude=NOSPACE";
            let ask = json!({ "host": "127.0.0.1", "port": self.port + 2, "path": path });
            json!({ "httpGet": ask, "periodSeconds": 10, "timeoutSeconds": 15, "failureThreshold": failures })
        };
        let mut pod = json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {
                "name": name,
                "namespace": "kube-system",
                "labels": { "component": name, "tier": "control-plane" },
                "annotations": {
                    SEAT_ANNOTATION: format!("{}/{}/{}", self.token, self.member, self.volume),
                    super::INPUTS_ANNOTATION: format!("{:.16}", sha256_hex(self.settings().to_string() + &self.trust)),
                },
            },
            "spec": {
                "hostNetwork": true,
                "priority": 2_000_001_000,
                "priorityClassName": "system-node-critical",
                "securityContext": { "seccompProfile": { "type": "RuntimeDefault" } },
                "containers": [{
                    "name": "etcd",
                    "image": self.etcd.image,
                    "imagePullPolicy": "IfNotPresent",
                    "command": ["etcd", format!("--config-file={}", self.config_path())],
                    "resources": { "requests": { "cpu": "100m", "memory": "100Mi" } },
                    "startupProbe": probe(360),
                    "livenessProbe": probe(8),
                    "volumeMounts": mounts.each_ref().map(|(name, _, inside, _)| {
                        json!({ "name": name, "mountPath": inside, "readOnly": *name != "data" })
                    }),
                }],
                "volumes": mounts.each_ref().map(|(name, outside, _, kind)| {
                    json!({ "name": name, "hostPath": { "path": outside, "type": kind } })
                }),
            },
        });
        if self.etcd.is_under_selinux {
            super::exempt_from_selinux(&mut pod);
        }
        pod
    }
}
