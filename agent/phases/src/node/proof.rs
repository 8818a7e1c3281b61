//! A worker's certificates for kubelet: it asks the control plane for them, through the store.
//!
//! The key never leaves the node. A renewal keeps it, so that no two files ever disagree under a running kubelet.

use super::certs::Held;
use super::kubelet::fetch;
use crate::shared::certificates::head_start;
use crate::shared::files;
use agent_clients::join_requests::{Answer, Asker, Request};
use agent_clients::state;
use agent_clients::store::Store;
use agent_engine::{Info, Next, NodePhase, Pace, Phase};
use agent_model::file::File;
use agent_model::finding::{Code, Finding};
use agent_model::pki::{self, Holder, Issued, Standing, Subject};
use agent_model::plan::{Login, NodePlan};
use agent_model::values::ApiEndpoint;
use agent_model::{render, store_layout};
use agent_ports::{ApiAccess, Content, Credential, Ports, Secret, paths};
use serde::{Deserialize, Serialize};
use std::{fmt, sync::Arc, time::Duration};
use tokio::time::Instant;

/// A request waits in the store until it is answered, so it is repeated only in case it was lost.
const ASK_AGAIN_AFTER: Duration = Duration::from_secs(60);
/// EC2 may not have known the instance yet.
const ASK_AGAIN_AFTER_REFUSAL: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct ProofPhase {
    asked_at: Option<Instant>,
    /// Why the last request for a renewal could not be written.
    failure: Option<Finding>,
    is_renewing: bool,
}

#[derive(PartialEq)]
pub struct ProofInput {
    node: Arc<NodePlan>,
    endpoint: ApiEndpoint,
    asker: Asker,
}

/// The last step of a rotation of the CA that the papers on the disk have followed.
#[derive(Default, Serialize, Deserialize)]
struct Followed {
    key_generation: u32,
}

impl state::Record for Followed {
    const FILE: &str = "trust.json";
    const IF_DAMAGED: state::IfDamaged = state::IfDamaged::Rebuild;
}

/// A key, its two certificates, and the CAs that they must lead to.
#[derive(Clone)]
pub struct Papers {
    key: Secret,
    ca: String,
    client_certificate: String,
    serving_certificate: String,
}

#[expect(clippy::large_enum_variant, reason = "there is one at a time")]
pub enum Seen {
    NoKey,
    Keyed {
        /// What is on the disk, if kubelet can work with it.
        usable: Option<Papers>,
        /// The files that differ from the best papers there are.
        stale: Vec<File>,
        /// `None` if no new certificates are needed.
        owed: Option<Owed>,
        follows_a_rotation: bool,
    },
}

/// What must happen before the node has new certificates.
pub enum Owed {
    /// The node must ask.
    Request(Request),
    /// The node has asked. Holds why it has no good answer.
    Answer(Finding),
}

#[derive(Clone)]
pub enum Change {
    MakeKey,
    Ask { request: Request, renews: bool },
    Write { file: File, renews: bool },
    NoteRotation,
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::MakeKey => write!(f, "make a key for kubelet"),
            Self::Ask { .. } => write!(f, "ask the control plane for kubelet's certificates"),
            Self::Write { file, .. } => write!(f, "write {}", file.path),
            Self::NoteRotation => write!(f, "record that kubelet's files have followed the CA's rotation"),
        }
    }
}

fn key_path() -> String {
    format!("{}.key", paths::KUBELET_OWN_PAIR)
}

impl Papers {
    async fn on_disk(ports: &Ports) -> Result<Self, Finding> {
        let text = async |path: &str| {
            ports
                .files
                .read(path)
                .await
                .map(|file| file.map(|file| file.text()).unwrap_or_default())
        };
        Ok(Self {
            key: Secret::new(text(&key_path()).await?),
            ca: text(paths::CLUSTER_CA).await?,
            client_certificate: text(&format!("{}.crt", paths::KUBELET_OWN_PAIR)).await?,
            serving_certificate: text(&format!("{}.crt", paths::KUBELET_OWN_SERVING_PAIR)).await?,
        })
    }

    fn pairs(&self) -> [Issued; 2] {
        [&self.client_certificate, &self.serving_certificate].map(|certificate| Issued {
            certificate: certificate.clone(),
            key: self.key.clone(),
        })
    }

    /// That of the worse certificate. In a rotation only the CA that signs counts, since the other is about to go.
    fn standing(&self, ports: &Ports, node: &NodePlan, follows_a_rotation: bool) -> Standing {
        let signers = if follows_a_rotation {
            pki::first_certificate(&self.ca)
        } else {
            &self.ca
        };
        let standing = |subject: Subject, issued: &Issued| {
            let verified = pki::verify(signers, &subject, issued);
            Standing::of(verified.as_ref(), ports.host.now(), head_start(&node.instance.id))
        };
        let [client, serving] = self.pairs();
        let as_server = Subject::kubelet_server(&node.name, &node.instance.addresses());
        standing(Subject::kubelet_client(&node.name), &client).max(standing(as_server, &serving))
    }

    fn files(&self) -> Vec<File> {
        let [client, serving] = self.pairs();
        let mut files = vec![render::kubelet::ca_file(&self.ca)];
        files.extend(Holder::pair(paths::KUBELET_OWN_SERVING_PAIR).files(&serving));
        files.extend(Holder::pair(paths::KUBELET_OWN_PAIR).files(&client));
        files
    }

    fn held(&self, ProofInput { node, endpoint, .. }: &ProofInput) -> Held {
        let [client, _] = self.pairs();
        let kubelet = ApiAccess {
            endpoint: endpoint.to_string(),
            server_name: None,
            ca: self.ca.clone(),
            credential: Credential::Certificate(client.identity()),
        };
        Held {
            kubelet: Some(kubelet),
            digest: node.digest_of_keys(&self.ca),
            ..Held::default()
        }
    }
}

impl ProofPhase {
    /// Good papers from the store, or else what has yet to happen.
    async fn new_papers(
        &self,
        ports: &Ports,
        ProofInput { node, asker, .. }: &ProofInput,
        key: &Secret,
        request: Request,
        follows_a_rotation: bool,
    ) -> Result<Result<Papers, Owed>, Finding> {
        let (finding, patience) = match asker.answer(ports, &Store::of(node)).await? {
            Some(Answer::Signed {
                client_certificate,
                serving_certificate,
                ..
            }) => {
                let papers = Papers {
                    key: key.clone(),
                    ca: fetch(ports, node, store_layout::CA, pki::parse_ca).await?,
                    client_certificate,
                    serving_certificate,
                };
                if papers.standing(ports, node, follows_a_rotation) == Standing::Good {
                    return Ok(Ok(papers));
                }
                let doubt = "old, or unusable by this node's clock or by pki/ca.crt";
                (unanswered(node).with("the last answer", doubt), ASK_AGAIN_AFTER)
            }
            Some(Answer::Refused { why }) => {
                let summary = format!("the control plane refuses this node its certificates: {why}");
                (Finding::new(Code::JoinRefused, summary), ASK_AGAIN_AFTER_REFUSAL)
            }
            None => (unanswered(node), ASK_AGAIN_AFTER),
        };
        if self.asked_at.is_some_and(|asked| asked.elapsed() < patience) {
            Ok(Err(Owed::Answer(self.failure.clone().unwrap_or(finding))))
        } else {
            Ok(Err(Owed::Request(request)))
        }
    }
}

fn unanswered(node: &NodePlan) -> Finding {
    let summary = "no control plane has answered this node's request for its certificates";
    Finding::new(Code::JoinUnanswered, summary).with("asked in", Store::of(node).address(store_layout::JOIN_REQUESTS))
}

impl NodePhase for ProofPhase {
    type Reads = ();

    fn is_needed(node: &NodePlan) -> bool {
        node.joins_by_proof()
    }

    fn input(node: Arc<NodePlan>, (): Self::Reads) -> Option<Self::In> {
        let Login::Proof(endpoint, group) = node.login.clone() else {
            return None;
        };
        let asker = Asker {
            group,
            arn: node.instance.arn(),
            instance: node.instance.id.clone(),
        };
        Some(ProofInput { node, endpoint, asker })
    }
}

impl Phase for ProofPhase {
    const INFO: Info = Info::new("proof", Pace::REMOTE);
    type In = ProofInput;
    type Seen = Seen;
    type Change = Change;
    type Out = Held;

    async fn observe(&mut self, ports: &Ports, input: &ProofInput) -> Result<Seen, Finding> {
        let node = &input.node;
        let mut present = Papers::on_disk(ports).await?;
        let Some(public_key) = pki::public_key_of(&present.key) else {
            return Ok(Seen::NoKey);
        };
        let followed = state::load::<Followed>(ports, &node.instance.id)
            .await?
            .unwrap_or_default();
        let follows_a_rotation = followed.key_generation != node.key_generation;
        if follows_a_rotation {
            present.ca = fetch(ports, node, store_layout::CA, pki::parse_ca).await?;
        }
        let standing = present.standing(ports, node, follows_a_rotation);
        self.is_renewing = standing == Standing::Due;
        let best = if standing == Standing::Good {
            self.asked_at = None;
            Ok(present.clone())
        } else {
            let request = Request {
                node: node
                    .name
                    .parse()
                    .map_err(|why| Finding::new(Code::ConfigInvalid, why))?,
                addresses: node.instance.addresses(),
                public_key,
            };
            let fetched = self
                .new_papers(ports, input, &present.key, request, follows_a_rotation)
                .await;
            fetched.unwrap_or_else(|finding| Err(Owed::Answer(finding)))
        };
        let stale = match &best {
            Ok(papers) => files::stale(ports, &papers.files()).await?,
            Err(_) => Vec::new(),
        };
        Ok(Seen::Keyed {
            usable: (standing != Standing::Unusable).then_some(present),
            stale,
            owed: best.err(),
            follows_a_rotation,
        })
    }

    fn decide(input: &ProofInput, seen: &Seen) -> Next<Change, Held> {
        let Seen::Keyed {
            usable,
            stale,
            owed,
            follows_a_rotation,
        } = seen
        else {
            return Next::change(Change::MakeKey);
        };
        let renews = usable.is_some();
        if !stale.is_empty() {
            return Next::Do(
                stale
                    .iter()
                    .cloned()
                    .map(|file| Change::Write { file, renews })
                    .collect(),
            );
        }
        match (owed, usable) {
            (Some(Owed::Request(request)), _) => Next::change(Change::Ask {
                request: request.clone(),
                renews,
            }),
            (None, Some(_)) if *follows_a_rotation => Next::change(Change::NoteRotation),
            (_, Some(papers)) => Next::Ready(papers.held(input), "kubelet has its certificates".into()),
            (Some(Owed::Answer(finding)), None) => Next::Wait(finding.clone()),
            (None, None) => Next::LookAgain,
        }
    }

    async fn apply(&mut self, ports: &Ports, input: &ProofInput, change: &Change) -> Result<(), Finding> {
        match change {
            Change::MakeKey => {
                let (key, _) = pki::new_key_pair().map_err(|why| Finding::new(Code::PkiInvalid, why))?;
                self.asked_at = None;
                files::install(ports, &File::new(key_path(), Content::private(key.expose()))).await
            }
            Change::Ask { request, renews } => {
                let asked = input.asker.ask(ports, &Store::of(&input.node), request).await;
                // A renewal has months, so one that fails must not take a working node's readiness.
                if asked.is_ok() || *renews {
                    self.asked_at = Some(Instant::now());
                    self.failure = asked.err();
                    return Ok(());
                }
                asked
            }
            Change::Write { file, .. } => files::install(ports, file).await,
            Change::NoteRotation => {
                let key_generation = input.node.key_generation;
                state::save(ports, &input.node.instance.id, &Followed { key_generation }).await
            }
        }
    }

    fn notes(_: &ProofInput, seen: &Seen) -> Vec<Finding> {
        match seen {
            Seen::Keyed {
                usable: Some(_),
                owed: Some(Owed::Answer(finding)),
                ..
            } => vec![
                finding
                    .clone()
                    .with("meanwhile", "kubelet's certificates are still good"),
            ],
            _ => Vec::new(),
        }
    }

    fn is_plain(change: &Change) -> bool {
        matches!(change, Change::Write { .. })
    }

    fn keeps_ready(change: &Change) -> bool {
        matches!(
            change,
            Change::Ask { renews: true, .. } | Change::Write { renews: true, .. }
        )
    }

    fn recheck_after(&self) -> Duration {
        Duration::from_secs(if self.is_renewing { 10 } else { 30 })
    }
}
