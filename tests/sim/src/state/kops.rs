//! A cluster that kOps made: its store, its roles, its user data and its kops-controller.

use crate::cloud::Cloud;
use crate::sha256_hex;
use crate::{State, secs};
use agent_model::pki::Authority;
use agent_ports::{Recipient, Reply};
use base64::prelude::*;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::LazyLock;
use std::time::SystemTime;

pub const NODES: &str = "igconfig/node/nodes/nodeupconfig.yaml";
pub const CONTROL_PLANE: &str = "igconfig/control-plane/masters/nodeupconfig.yaml";
pub const ETCD_MANIFESTS: [&str; 2] = [
    "/etc/kubernetes/manifests/etcd-main.manifest",
    "/etc/kubernetes/manifests/etcd-events.manifest",
];
pub const CHANNELS: [&str; 2] = ["addons/bootstrap-channel.yaml", "addons/own-channel.yaml"];
pub const KUBECONFIG: &str = "/var/lib/kubelet/kubeconfig";
pub(crate) const KEYSETS: &str = "kubernetes-ca apiserver-aggregator-ca service-account etcd-clients-ca \
                       etcd-manager-ca-main etcd-manager-ca-events etcd-peers-ca-main etcd-peers-ca-events";

/// One key serves for every keyset.
pub(crate) static CA: LazyLock<Authority> =
    LazyLock::new(|| Authority::generate("kubernetes-ca", SystemTime::UNIX_EPOCH + secs(1_800_000_000)).unwrap());

pub struct Controller {
    /// What its name and the API's resolve to.
    pub addresses: Vec<IpAddr>,
    pub knows_role: bool,
    pub certificates_given: usize,
}

fn digest(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let hex = sha256_hex(bytes);
    (0..64)
        .step_by(2)
        .map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap())
        .collect()
}

/// As in `NodeupConfigHash`.
pub fn config_hash(config: &str) -> String {
    BASE64_STANDARD.encode(digest(config))
}

/// The headers of a token, if it is for this body.
pub fn signed_headers(authorization: &str, body: &[u8]) -> Option<BTreeMap<String, [String; 1]>> {
    let json = BASE64_STANDARD.decode(authorization.strip_prefix("x-aws-sts ")?).ok()?;
    let headers: BTreeMap<String, [String; 1]> = serde_json::from_slice(&json).ok()?;
    (headers.get("X-Kops-Request-Sha")?[0] == BASE64_STANDARD_NO_PAD.encode(digest(body))).then_some(headers)
}

pub fn keyset(id: &str, certificate: &str, key: &str) -> String {
    let [public, private] = [certificate, key].map(|pem| BASE64_STANDARD.encode(pem));
    let keys = json!([{ "id": id, "publicMaterial": public, "privateMaterial": private }]);
    json!({ "apiVersion": "kops.k8s.io/v1alpha2", "kind": "Keyset", "spec": { "primaryId": id, "keys": keys } })
        .to_string()
}

impl Cloud {
    /// What kOps' own policies allow for booting: neither tags nor detaching nor heartbeats, and writes only to backups.
    pub fn give_kops_roles(&mut self, store: &str) {
        let allow =
            |actions: &[&str], resource: &str| json!({ "Effect": "Allow", "Action": actions, "Resource": resource });
        let path = store.replace("s3://", "arn:aws:s3:::");
        let node = allow(
            &[
                "autoscaling:CompleteLifecycleAction",
                "ec2:AssignIpv6Addresses",
                "ec2:DescribeInstanceTypes",
            ],
            "*",
        );
        let control_plane = [
            node.clone(),
            allow(
                &[
                    "ec2:DescribeVolumes",
                    "ec2:DescribeInstances",
                    "ec2:AttachVolume",
                    "s3:ListBucket",
                ],
                "*",
            ),
            allow(&["s3:GetObject"], &format!("{path}/*")),
            allow(&["s3:PutObject"], &format!("{path}/backups/etcd/*")),
        ];
        self.iam
            .given
            .insert("kops-nodes".into(), json!({ "Statement": [node] }));
        self.iam
            .given
            .insert("kops-masters".into(), json!({ "Statement": control_plane }));
    }
}

impl State {
    /// Returns its line in `Assets`.
    pub(crate) fn publish_asset(&mut self, name: &str) -> String {
        let url = format!("https://mirror.example.net/{name}");
        self.web.insert(url.clone(), name.into());
        format!("{}@{url}", sha256_hex(name))
    }

    pub(crate) fn kops_config(&mut self) -> String {
        let mut asset = |name: &str| self.publish_asset(name);
        let assets = [
            "kubelet",
            "kubectl",
            "runc.amd64",
            "containerd.tar.gz",
            "cni-plugins.tgz",
        ]
        .map(&mut asset);
        let image = asset("kube-proxy.tar");
        let (hash, source) = image.split_once('@').unwrap();
        let for_each =
            |value: &str| BTreeMap::from_iter(KEYSETS.split_whitespace().map(|name| (name, value.to_owned())));
        let image = json!([{ "hash": hash, "sources": [source] }]);
        let more = json!({
            "Assets": { "amd64": assets, "arm64": assets },
            "images": { "amd64": image, "arm64": image },
            "CAs": for_each(&CA.certificates),
            "KeypairIDs": for_each("7"),
        });
        let lines = more
            .as_object()
            .unwrap()
            .iter()
            .map(|(key, value)| format!("{key}: {value}\n"));
        include_str!("../world/kops/node.yaml").to_owned() + &lines.collect::<String>()
    }

    pub(crate) fn bootstrap(&mut self, instance: &str, to: &Recipient, body: &[u8]) -> Reply {
        let reply = |status, body: &str| Reply::new(status, body);
        let (now, controller) = (self.now(), self.kops.as_mut().unwrap());
        if !controller.knows_role || signed_headers(to.authorization.expose(), body).is_none() {
            return reply(403, "failed to verify token");
        } else if self.cluster.nodes.get(instance).is_some_and(|node| node.ready) {
            return reply(409, "node already registered");
        }
        let request: Value = serde_json::from_slice(body).unwrap();
        let names = request["certs"].as_object().into_iter().flat_map(|certs| certs.keys());
        let certificates =
            BTreeMap::from_iter(names.map(|name| (name, crate::certificate(name, now + secs(455 * 86_400)))));
        controller.certificates_given += certificates.len();
        let config = self
            .cloud
            .stored(NODES)
            .filter(|_| request["includeNodeConfig"] == true);
        reply(
            200,
            &json!({ "Certs": certificates, "nodeConfig": { "nodeupConfig": config } }).to_string(),
        )
    }
}
