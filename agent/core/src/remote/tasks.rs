//! Doing what takes a control plane's credentials or its place in the network. It needs neither etcd nor the API to be up.
//!
//! A task is deleted only after its outcome is written, so a crash has it done again. Each can be done twice.

use crate::admin::Refusal;
use crate::admin::member::Membership;
use agent_clients::etcd::backups::Backup;
use agent_clients::etcd::{Roster, client::Client};
use agent_clients::kube::{self, objects::Pod};
use agent_clients::store::Store;
use agent_clients::tasks::{self, Assignment, LoginAnswer, LoginRequest, Outcome, Task};
use agent_engine::{Info, Next, NodePhase, Pace, Phase, Waker};
use agent_model::finding::{Code, Finding};
use agent_model::pki::{Authority, Subject, Usage};
use agent_model::plan::NodePlan;
use agent_model::store_layout::TASKS;
use agent_phases::control_plane::{encryption, pki::AGENTS};
use agent_phases::etcd::{backups, etcd::reach};
use agent_phases::shared::keys::Keys;
use agent_ports::names::Label;
use agent_ports::{ApiAccess, Ports, Request, paths};
use serde_json::{Value, json};
use std::time::{Duration, SystemTime};
use std::{fmt, sync::Arc};

pub const LONGEST_LOGIN: Duration = Duration::from_secs(24 * 3600);

pub struct TasksPhase {
    encryption: Waker,
}

type Input = (Arc<NodePlan>, Arc<Keys>);

/// Each by its key in the store.
#[derive(Clone)]
pub enum Chore {
    Task(String),
    Login(String),
}

impl fmt::Display for Chore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Task(key) | Self::Login(key)) = self;
        write!(f, "answer {}", agent_model::text::printable(key))
    }
}

fn own_api(keys: &Keys) -> Result<&ApiAccess, String> {
    keys.agent.as_ref().ok_or("this node runs no API server".into())
}

/// Gives the snapshot's key.
async fn back_up(ports: &Ports, node: &NodePlan, name: &Label, member: &Client) -> Result<String, Refusal> {
    let store = &Store::of(node);
    let roster = Roster::read(ports, store, name).await?;
    let token = roster
        .ok_or_else(|| format!("etcd cluster {name} is not founded yet"))?
        .roster
        .token;
    let key = Backup::new(name, ports.host.now(), &token).key;
    let path = &format!("{}/snapshot-on-demand.db", paths::STATE);
    backups::take(ports, store, member, &key, path).await?;
    Ok(key)
}

async fn pods_older_than(ports: &Ports, api: &ApiAccess, time: &str) -> Result<Vec<String>, Finding> {
    let mut pods: Vec<Pod> = kube::list(ports, api, "/api/v1/pods").await?;
    // Times in RFC 3339 and UTC sort as text does. A static pod mounts no service account.
    pods.retain(|pod| *pod.metadata.creation_timestamp < *time && !pod.has_ended() && !pod.is_owned_by("Node"));
    Ok(pods.iter().map(Pod::full_name).collect())
}

async fn forget_old_cas(ports: &Ports, api: &ApiAccess) -> Result<(), Finding> {
    const CONFIG_MAP: &str = "/api/v1/namespaces/kube-system/configmaps/extension-apiserver-authentication";
    let front_proxy = format!("{}/front-proxy-ca.crt", paths::PKI);
    let mut data = json!({});
    for (field, path) in [
        ("client-ca-file", paths::CLUSTER_CA),
        ("requestheader-client-ca-file", &front_proxy),
    ] {
        let missing = || Finding::new(Code::HostError, format!("{path} is missing"));
        let file = ports.files.read(path).await?.ok_or_else(missing)?;
        data[field] = String::from_utf8_lossy(&file.bytes).into();
    }
    kube::change(ports, api, CONFIG_MAP, Request::Patch(&json!({ "data": data })))
        .await
        .map(drop)
}

/// IAM has vouched for `group` and `user`.
fn certify(
    ca: &Authority,
    (group, user): (&str, &str),
    request: &LoginRequest,
    now: SystemTime,
) -> Result<String, String> {
    if group.starts_with("system:") || group == AGENTS {
        return Err(format!("nobody may log in as a member of {group}"));
    }
    let subject = Subject {
        lifetime: Duration::from_secs(request.seconds).min(LONGEST_LOGIN),
        ..Subject::new(format!("aws:{user}"), Some(group), Usage::Client)
    };
    ca.certify(&subject, &request.public_key, now)
}

impl TasksPhase {
    pub fn new(encryption: Waker) -> Self {
        Self { encryption }
    }

    async fn carry_out(&self, ports: &Ports, (node, keys): &Input, task: &Task) -> Result<Value, Refusal> {
        let membership = async || Membership::of(ports, node.clone(), keys).await;
        Ok(match task {
            Task::ListMembers => json!(membership().await?.rows()),
            Task::AddMember(member) => json!(membership().await?.add(ports, member).await?),
            Task::RemoveMember(member) => json!(membership().await?.remove(ports, member).await?),
            Task::ReplaceMember(member) => json!(membership().await?.replace(ports, member).await?),
            Task::TakeBackup => {
                let mut saved = Vec::new();
                for cluster in node.etcd_clusters() {
                    let member = reach::any_member(ports, node, keys, &cluster.name).await?;
                    saved.push(back_up(ports, node, &cluster.name, &member).await?);
                }
                json!(saved)
            }
            Task::ListDeprecatedApis => json!(kube::deprecated_apis_in_use(ports, own_api(keys)?).await?),
            Task::ListPodsOlderThan(time) => json!(pods_older_than(ports, own_api(keys)?, time).await?),
            Task::EncryptSecrets => {
                self.encryption.wake();
                json!(encryption::is_complete(ports, node, keys).await?)
            }
            Task::ForgetOldCas => json!(forget_old_cas(ports, own_api(keys)?).await?),
        })
    }

    async fn answer_task(&self, ports: &Ports, input: &Input, key: &str) -> Result<(), Finding> {
        let store = &Store::of(&input.0);
        let outcome_key = &tasks::outcome_key(key);
        let now = ports
            .host
            .now()
            .duration_since(SystemTime::UNIX_EPOCH)
            .unwrap_or_default();
        let outcome = match tasks::read::<Assignment>(ports, store, key).await? {
            None => Outcome::Refused("its agent does not know this task".into()),
            Some(assignment) if assignment.expires < now.as_secs() => {
                Outcome::Refused("the task has expired; check this machine's clock".into())
            }
            Some(assignment) => {
                tasks::write(ports, store, outcome_key, &Outcome::UnderWay).await?;
                match self.carry_out(ports, input, &assignment.task).await {
                    Ok(result) => Outcome::Done(result),
                    Err(Refusal::Because(why)) => Outcome::Refused(why),
                    Err(Refusal::Failed(finding)) => Outcome::Unable(finding.described()),
                }
            }
        };
        tasks::write(ports, store, outcome_key, &outcome).await
    }

    async fn answer_login(ports: &Ports, (node, keys): &Input, key: &str) -> Result<(), Finding> {
        let store = &Store::of(node);
        let request = tasks::read::<LoginRequest>(ports, store, key).await?;
        let (Some(request), Some(who @ (_, user)), Some(ca)) = (request, tasks::login_in(key), &keys.cluster_authority)
        else {
            return Ok(());
        };
        let answer = LoginAnswer {
            certificate: certify(ca, who, &request, ports.host.now()),
            public_key: request.public_key,
        };
        tasks::write(ports, store, &format!("{}{user}", tasks::LOGIN_ANSWERS), &answer).await
    }
}

impl NodePhase for TasksPhase {
    type Reads = Arc<Keys>;

    fn is_needed(node: &NodePlan) -> bool {
        node.etcd.quorum().is_some()
    }

    fn input(node: Arc<NodePlan>, keys: Self::Reads) -> Option<Input> {
        Some((node, keys))
    }
}

impl Phase for TasksPhase {
    const INFO: Info = Info::new("tasks", Pace::SCARCE).in_background();
    type In = Input;
    type Seen = Vec<Chore>;
    type Change = Chore;
    type Out = ();

    async fn observe(&mut self, ports: &Ports, (node, _): &Input) -> Result<Vec<Chore>, Finding> {
        let ours = tasks::folder_of(&node.instance.id);
        let chore = |key: String| {
            if key.starts_with(&ours) {
                Some(Chore::Task(key))
            } else {
                (node.runs_kubeadm() && tasks::login_in(&key).is_some()).then_some(Chore::Login(key))
            }
        };
        let keys = Store::of(node).list(ports, TASKS).await?;
        Ok(keys.into_iter().filter_map(chore).collect())
    }

    fn decide(_: &Input, chores: &Vec<Chore>) -> Next<Chore, ()> {
        if chores.is_empty() {
            return Next::Ready((), "nothing is asked of this node".into());
        }
        Next::in_any_order(chores.iter().cloned())
    }

    async fn apply(&mut self, ports: &Ports, input: &Input, chore: &Chore) -> Result<(), Finding> {
        match chore {
            Chore::Task(key) => self.answer_task(ports, input, key).await?,
            Chore::Login(key) => Self::answer_login(ports, input, key).await?,
        }
        let (Chore::Task(key) | Chore::Login(key)) = chore;
        Store::of(&input.0).delete(ports, key).await
    }

    fn recheck_after(&self) -> Duration {
        Duration::from_secs(10)
    }
}
