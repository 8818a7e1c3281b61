//! What an operator does to a node or to a whole cluster. Each command can be run again after any failure.

pub mod addons;
pub mod apply;
pub mod copy;
pub mod credentials;
pub mod effects;
pub mod gates;
pub mod history;
pub mod image;
pub mod init;
pub mod member;
pub mod publish;
pub mod reset;
pub mod secrets;

use agent_clients::store::Store;
use agent_engine::{Next, Phase};
use agent_frontends::native::{self, ClusterConfig};
use agent_model::finding::{Code, Finding};
use agent_model::store_layout::CLUSTER_CONFIG;
use agent_ports::Ports;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    /// The reason, which also says what to do instead.
    #[error("{0}")]
    Because(String),
    #[error("{}", .0.described())]
    Failed(Finding),
}

impl Refusal {
    /// Whether another try is likely to work, with nothing changed.
    pub fn is_passing(&self) -> bool {
        let codes = [Code::EndpointUnreachable, Code::AwsThrottled, Code::AwsError];
        matches!(self, Self::Failed(finding) if codes.contains(&finding.code()))
    }

    /// Findings are worded for a node, and on a laptop it is a person's credentials that count.
    pub fn for_a_person(&self) -> String {
        match self {
            Self::Failed(finding) if finding.code() == Code::NoCredentials => lack_of_credentials(finding),
            _ => self.to_string().replace("the instance's role", "your AWS identity"),
        }
    }
}

fn lack_of_credentials(finding: &Finding) -> String {
    const FIX: &str = "no usable AWS credentials: run `aws login` or `aws sso login`, or set AWS_PROFILE";
    match finding.evidence().iter().find(|(name, _)| name == "error") {
        // With none at all, the SDK lists every place in which it looked.
        Some((_, cause)) if !cause.contains("no credentials found in chain") => format!("{FIX} ({cause})"),
        _ => FIX.into(),
    }
}

impl From<Finding> for Refusal {
    fn from(finding: Finding) -> Self {
        Self::Failed(finding)
    }
}

impl From<agent_ports::fault::Fault> for Refusal {
    fn from(fault: agent_ports::fault::Fault) -> Self {
        Self::Failed(fault.into())
    }
}

impl From<String> for Refusal {
    fn from(why: String) -> Self {
        Self::Because(why)
    }
}

/// What a command did, a line each.
pub type Done = Result<Vec<String>, Refusal>;

/// Runs one pass of a phase without changing anything, and gives its output if it is ready.
async fn output<P: Phase>(mut phase: P, ports: &Ports, input: &P::In) -> Result<P::Out, Refusal> {
    match P::decide(input, &phase.observe(ports, input).await?) {
        Next::Ready(output, _) => Ok(output),
        Next::Do(_) | Next::DoEach(_) | Next::LookAgain => {
            Err(format!("the agent on this node has not finished its phase {}", P::INFO.name).into())
        }
        Next::Wait(finding) | Next::Refuse(finding) => Err(finding.into()),
    }
}

pub(crate) fn raced(address: String) -> Refusal {
    format!("{address} changed while this command ran, and was left as it is; run the command again").into()
}

pub async fn stored_config(ports: &Ports, store: &Store) -> Result<ClusterConfig, Refusal> {
    let checked = native::load_on_node(
        &store.address(CLUSTER_CONFIG),
        &store.require(ports, CLUSTER_CONFIG).await?,
    );
    Ok(checked.map_err(agent_model::text::list)?.config)
}

/// The store, writing with the key that the config names unless it has one already.
pub fn encrypted(store: &Store, config: &ClusterConfig) -> Store {
    Store {
        kms_key: store
            .kms_key
            .clone()
            .or(config.store.kms_key.as_deref().map(String::from)),
        ..store.clone()
    }
}
