//! The CAs that this node may sign with, and what it signs, at kubeadm's paths.
//!
//! The CAs are fetched once and kept, so that a reboot or a renewal needs no AWS. Only a rotation has them fetched again.

use crate::shared::certificates::{Issue, Verified};
use crate::shared::files;
use crate::shared::keys::Keys;
use crate::shared::pods::API_SERVER;
use agent_clients::etcd::client::Client;
use agent_clients::state;
use agent_clients::store::Store;
use agent_engine::{Info, Next, NodePhase, Pace, Phase};
use agent_model::etcd_names::{MAIN_ETCD, authority_key};
use agent_model::file::File;
use agent_model::finding::{Code, Finding};
use agent_model::pki::{
    Authority, EncryptionKeys, Holder, Issued, ServiceAccountKey, Subject, Usage, Wanted, kubeconfig,
};
use agent_model::plan::{ControlPlaneSpec, NodePlan};
use agent_model::protections::Protection;
use agent_model::render::etcd::pki_directory;
use agent_model::{status, store_layout, text};
use agent_ports::paths::{self, PKI};
use agent_ports::{ApiAccess, Content, Credential, Ports};
use serde::{Deserialize, Serialize};
use std::{collections::BTreeMap, fmt, sync::Arc};

pub const ADMINS: &str = "kubeadm:cluster-admins";
/// The group of the agents on control planes. It is not the administrators', whose rights may be taken away.
pub const AGENTS: &str = "bootstrap-agent:control-planes";
/// The API server's name when it calls a kubelet.
pub const KUBELET_CLIENT: &str = "kube-apiserver-kubelet-client";

#[derive(Default)]
pub struct PkiPhase {
    verified: Verified,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct SavedAuthorities {
    /// By their keys in the store.
    authorities: BTreeMap<String, Authority>,
    service_account: Option<ServiceAccountKey>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    encryption: Option<EncryptionKeys>,
    /// The plan's, when these were fetched.
    #[serde(default, skip_serializing_if = "agent_model::json::is_default")]
    key_generation: u32,
}

impl state::Record for SavedAuthorities {
    const FILE: &str = "pki.json";
    const IF_DAMAGED: state::IfDamaged = state::IfDamaged::Rebuild;
}

pub struct Seen {
    changes: Vec<Change>,
    keys: Keys,
    count: usize,
}

#[derive(Clone)]
pub enum Change {
    Keep(SavedAuthorities),
    Write(File),
    Issue(Issue),
    Remove(&'static str),
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Keep(saved) => write!(f, "keep {}", text::list(saved.authorities.keys())),
            Self::Write(file) => write!(f, "write {}", file.path),
            Self::Issue(issue) => issue.fmt(f),
            Self::Remove(path) => write!(f, "remove {path}"),
        }
    }
}

pub async fn fetch<T>(
    ports: &Ports,
    store: &Store,
    key: &str,
    parse: fn(&[u8]) -> Result<T, String>,
) -> Result<T, Finding> {
    let bytes = store
        .require(ports, key)
        .await
        .map_err(|finding| match finding.code() {
            Code::StoreObjectMissing => finding.fixed_by(format!("Run `agent cluster init --store {}`.", store.url)),
            _ => finding,
        })?;
    parse(&bytes).map_err(|why| {
        Finding::new(
            Code::PkiInvalid,
            format!("{} cannot be used: {why}", store.address(key)),
        )
    })
}

/// One pass: it fetches what is not kept yet, and notes each change that is owed.
struct Pass<'a> {
    ports: &'a Ports,
    node: &'a NodePlan,
    verified: &'a mut Verified,
    saved: SavedAuthorities,
    fetched: bool,
    files: Vec<File>,
    issues: Vec<Issue>,
    count: usize,
}

impl Pass<'_> {
    /// The CA with this key in the store. Also puts its certificate at `path`.
    async fn authority(&mut self, key: &str, path: String) -> Result<Authority, Finding> {
        let authority = match self.saved.authorities.get(key) {
            Some(saved) => saved.clone(),
            None => {
                self.fetched = true;
                fetch(self.ports, &Store::of(self.node), key, Authority::parse).await?
            }
        };
        if let Some(expired) = authority
            .certificate()
            .filter(|certificate| certificate.not_after < self.ports.host.now())
        {
            let summary = format!("the CA in {key} expired at {}", status::timestamp(expired.not_after));
            let fix = "Check this node's clock. If that is right, the CA needs a new certificate for the same key.";
            return Err(Finding::new(Code::CertificateExpired, summary).fixed_by(fix));
        }
        self.saved.authorities.insert(key.into(), authority.clone());
        self.files
            .push(File::new(path, Content::public(&*authority.certificates)));
        Ok(authority)
    }

    /// `None` if the certificate has yet to be issued, which is then noted as a change.
    async fn certificate(
        &mut self,
        by: &Authority,
        subject: Subject,
        holder: Holder,
    ) -> Result<Option<Issued>, Finding> {
        self.count += 1;
        let wanted = Wanted {
            authority: by.clone(),
            subject,
            holder,
        };
        let read = self.verified.read(self.ports, &self.node.instance.id, &wanted).await?;
        match read {
            Ok(issued) => Ok(Some(issued)),
            Err(issue) => {
                self.issues.push(issue);
                Ok(None)
            }
        }
    }

    async fn etcd(&mut self, keys: &mut Keys) -> Result<(), Finding> {
        for cluster in self.node.etcd_clusters() {
            let directory = pki_directory(&cluster.name);
            let authority = self
                .authority(&authority_key(&cluster.name), format!("{directory}/ca.crt"))
                .await?;
            let holder = Holder::pair(&format!("{directory}/healthcheck-client"));
            let issued = self
                .certificate(&authority, client("kube-etcd-healthcheck-client", None), holder)
                .await?;
            if let Some(issued) = issued {
                let client = Client(access("", &authority, &issued));
                keys.etcd.insert(cluster.name.clone(), (authority.clone(), client));
            }
            if self.node.runs_kubeadm() && *cluster.name == *MAIN_ETCD {
                let subject = client("kube-apiserver-etcd-client", None);
                self.certificate(&authority, subject, pair("apiserver-etcd-client"))
                    .await?;
            }
        }
        Ok(())
    }

    async fn kubernetes(&mut self, spec: &ControlPlaneSpec, keys: &mut Keys) -> Result<(), Finding> {
        let ca = self
            .authority(store_layout::CLUSTER_AUTHORITY, paths::CLUSTER_CA.into())
            .await?;
        let proxy_ca = self
            .authority(store_layout::FRONT_PROXY_AUTHORITY, format!("{PKI}/front-proxy-ca.crt"))
            .await?;
        let signer = match self.saved.service_account.clone() {
            Some(saved) => saved,
            None => {
                fetch(
                    self.ports,
                    &Store::of(self.node),
                    store_layout::SERVICE_ACCOUNT_KEY,
                    ServiceAccountKey::parse,
                )
                .await?
            }
        };
        self.fetched |= self.saved.service_account.replace(signer.clone()).is_none();
        self.files.extend([
            File::new(paths::SIGNING_CERTIFICATE, Content::public(ca.signing_certificate())),
            File::new(format!("{PKI}/ca.key"), Content::private(ca.key.expose())),
            File::new(format!("{PKI}/sa.key"), Content::private(signer.private.expose())),
            File::new(format!("{PKI}/sa.pub"), Content::public(&*signer.public)),
        ]);

        let server = Subject::new("kube-apiserver", None, Usage::Server(spec.names.clone()));
        self.certificate(&ca, server, pair("apiserver")).await?;
        let is_hardened = self.node.has(Protection::ControlPlaneHardening);
        let to_kubelets = client(KUBELET_CLIENT, (!is_hardened).then_some(ADMINS));
        self.certificate(&ca, to_kubelets, pair("apiserver-kubelet-client"))
            .await?;
        self.certificate(
            &proxy_ca,
            client("front-proxy-client", None),
            pair("front-proxy-client"),
        )
        .await?;

        if self.node.has(Protection::NodeCertificates) {
            let subject = Subject::kubelet_server(&self.node.name, &self.node.instance.addresses());
            self.certificate(&ca, subject, Holder::pair(paths::KUBELET_OWN_SERVING_PAIR))
                .await?;
        }
        if self.node.has(Protection::EncryptionKey) {
            self.encryption(keys).await?;
        }
        keys.cluster_authority = Some(ca.clone());
        self.kubeconfigs(spec, &ca, keys).await?;

        let etcd_cas = keys.etcd.values().map(|(authority, _)| &*authority.certificates);
        let of_both = ca.certificates + &proxy_ca.certificates + &signer.public;
        let of_server = of_both.clone() + &String::from_iter(etcd_cas);
        for (component, read) in [(API_SERVER, of_server), ("kube-controller-manager", of_both)] {
            *keys.read_at_start.entry(component).or_default() += &self.node.digest_of_keys(&read);
        }
        Ok(())
    }

    async fn encryption(&mut self, keys: &mut Keys) -> Result<(), Finding> {
        let encryption = match self.saved.encryption.clone() {
            Some(saved) => saved,
            None => {
                self.fetched = true;
                let store = Store::of(self.node);
                fetch(self.ports, &store, store_layout::ENCRYPTION_KEYS, EncryptionKeys::parse).await?
            }
        };
        let config = encryption.api_server_config(self.node.has(Protection::SecretsEncryption));
        keys.read_at_start.insert(API_SERVER, text::sha256_hex(config.expose()));
        self.files
            .push(File::new(paths::ENCRYPTION_CONFIG, Content::private(config.expose())));
        self.saved.encryption = Some(encryption.clone());
        keys.encryption = Some(encryption);
        Ok(())
    }

    /// The identities with which administrators and this node's components reach its API server.
    async fn kubeconfigs(&mut self, spec: &ControlPlaneSpec, ca: &Authority, keys: &mut Keys) -> Result<(), Finding> {
        let endpoint = spec.own_endpoint();
        let node = self.node;
        let kubeconfig = |path: &str, subject: &Subject| Holder::Kubeconfig {
            path: path.into(),
            cluster: node.cluster.to_string(),
            user: subject.name.clone(),
            server: endpoint.to_string(),
            ca: ca.certificates.clone(),
            owner: None,
        };
        let admin = client("kubernetes-admin", Some(ADMINS));
        self.certificate(ca, admin.clone(), kubeconfig("/etc/kubernetes/admin.conf", &admin))
            .await?;
        for (component, file) in [
            ("kube-controller-manager", "controller-manager"),
            ("kube-scheduler", "scheduler"),
        ] {
            let subject = client(&format!("system:{component}"), None);
            let holder = kubeconfig(&format!("/etc/kubernetes/{file}.conf"), &subject);
            let issued = self.certificate(ca, subject, holder).await?;
            if let Some(issued) = issued {
                keys.read_at_start.insert(component, issued.certificate);
            }
        }
        let agent = client(&format!("bootstrap-agent:{}", node.instance.id), Some(AGENTS));
        let agent = self
            .certificate(ca, agent.clone(), kubeconfig(paths::AGENT_KUBECONFIG, &agent))
            .await?;
        let kubelet = Subject::kubelet_client(&node.name);
        let kubelet = self
            .certificate(ca, kubelet, Holder::pair(paths::KUBELET_OWN_PAIR))
            .await?;
        keys.agent = agent.map(|issued| access(&endpoint, ca, &issued));
        keys.kubelet = kubelet.map(|issued| access(&endpoint, ca, &issued));
        Ok(())
    }
}

fn client(name: &str, group: Option<&'static str>) -> Subject {
    Subject::new(name, group, Usage::Client)
}

fn pair(name: &str) -> Holder {
    Holder::pair(&format!("{PKI}/{name}"))
}

fn access(endpoint: &str, authority: &Authority, issued: &Issued) -> ApiAccess {
    let credential = Credential::Certificate(issued.identity());
    ApiAccess {
        endpoint: endpoint.into(),
        server_name: None,
        ca: authority.certificates.clone(),
        credential,
    }
}

impl NodePhase for PkiPhase {
    type Reads = ();

    fn is_needed(node: &NodePlan) -> bool {
        node.etcd.quorum().is_some()
    }

    fn input(node: Arc<NodePlan>, (): Self::Reads) -> Option<Self::In> {
        Some(node)
    }
}

impl Phase for PkiPhase {
    const INFO: Info = Info::new("pki", Pace::REMOTE);
    type In = Arc<NodePlan>;
    type Seen = Seen;
    type Change = Change;
    type Out = Arc<Keys>;

    async fn observe(&mut self, ports: &Ports, node: &Arc<NodePlan>) -> Result<Seen, Finding> {
        let saved = state::load::<SavedAuthorities>(ports, &node.instance.id)
            .await?
            .filter(|saved| saved.key_generation == node.key_generation)
            .unwrap_or(SavedAuthorities {
                key_generation: node.key_generation,
                ..SavedAuthorities::default()
            });
        let verified = &mut self.verified;
        let mut pass = Pass {
            ports,
            node,
            verified,
            saved,
            fetched: false,
            files: Vec::new(),
            issues: Vec::new(),
            count: 0,
        };
        let mut keys = Keys::default();
        pass.etcd(&mut keys).await?;
        if let Some(spec) = &node.control_plane {
            pass.kubernetes(spec, &mut keys).await?;
        }
        let mut changes = Vec::new();
        if pass.fetched {
            changes.push(Change::Keep(pass.saved));
        }
        changes.extend(files::stale(ports, &pass.files).await?.into_iter().map(Change::Write));
        changes.extend(pass.issues.into_iter().map(Change::Issue));
        // An earlier agent wrote it. One that kubeadm wrote is in YAML, and is not the agent's to remove.
        let is_hardened = node.has(Protection::ControlPlaneHardening);
        if is_hardened
            && ports
                .files
                .read(paths::SUPER_ADMIN_KUBECONFIG)
                .await?
                .is_some_and(|file| kubeconfig::embedded(&file.bytes).is_some())
        {
            changes.push(Change::Remove(paths::SUPER_ADMIN_KUBECONFIG));
        }
        Ok(Seen {
            changes,
            keys,
            count: pass.count,
        })
    }

    fn decide(_: &Arc<NodePlan>, seen: &Seen) -> Next<Change, Arc<Keys>> {
        if seen.changes.is_empty() {
            Next::Ready(seen.keys.clone().into(), format!("good certificates: {}", seen.count))
        } else {
            Next::Do(seen.changes.clone())
        }
    }

    async fn apply(&mut self, ports: &Ports, node: &Arc<NodePlan>, change: &Change) -> Result<(), Finding> {
        match change {
            Change::Keep(saved) => state::save(ports, &node.instance.id, saved).await,
            Change::Write(file) => files::install(ports, file).await,
            Change::Issue(issue) => issue.apply(ports).await,
            Change::Remove(path) => Ok(ports.files.remove(path).await?),
        }
    }

    fn is_plain(change: &Change) -> bool {
        matches!(change, Change::Write(_) | Change::Issue(_)) && !Self::keeps_ready(change)
    }

    fn keeps_ready(change: &Change) -> bool {
        matches!(change, Change::Issue(issue) if issue.is_renewal())
    }
}

#[test]
fn released_state_opens_whole() {
    crate::stored_fixtures::assert_open_whole::<SavedAuthorities>();
}
