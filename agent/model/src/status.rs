//! What `agent status --json` and `GET /v1/status` return. Fields are added, never changed or removed.

use crate::finding::{Code, Finding, Severity};
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

pub const FORMAT: u32 = 1;
/// The detail of a phase that has nothing to say yet.
pub const LOOKING: &str = "looking";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Status {
    pub format: u32,
    pub agent_version: String,
    /// When this was true, in RFC 3339.
    pub time: String,
    pub uptime_seconds: u64,
    pub ready: bool,
    pub node: NodeStatus,
    pub config: Option<ConfigStatus>,
    pub paused: Option<Pause>,
    /// Errors first, and among them the furthest upstream.
    pub findings: Vec<FindingStatus>,
    pub phases: Vec<PhaseStatus>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeStatus {
    pub instance_id: Option<String>,
    pub region: Option<String>,
    pub zone: Option<String>,
    pub iam_role: Option<String>,
    pub cluster: Option<String>,
    pub group: Option<String>,
    pub name: Option<String>,
    pub member: Option<String>,
    /// By etcd cluster, when the newest backup that this node has seen was taken, in Unix time.
    #[serde(default, skip_serializing_if = "std::collections::BTreeMap::is_empty")]
    pub newest_backups: std::collections::BTreeMap<String, u64>,
    /// It can read rollouts' orders. An older agent cannot, and nor can a role with an older policy.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub takes_orders: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub order: Option<OrderStatus>,
}

/// How far the node has come with a rollout's order.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OrderStatus {
    pub id: String,
    pub state: OrderState,
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OrderState {
    Draining,
    /// The API server refuses an eviction of the drain.
    Blocked,
    Applying,
    Done,
    Failed,
}

/// The `cluster.toml` that the node uses.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ConfigStatus {
    /// Of its text, as UTF-8 with plain line endings.
    pub sha256: String,
    pub on_trial_until: Option<String>,
    /// What was in the way, if the last trial ended by going back to this config.
    pub rolled_back: Option<String>,
    /// The protections that were switched on when the node took its config. The first release did not say.
    pub protections: Option<BTreeSet<String>>,
    /// The user data names one version of the config.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_pinned: bool,
    /// The node started on the config or the secrets that passed last, in place of the published ones.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_earlier: bool,
}

impl ConfigStatus {
    /// A new secret leaves the config's hash as it is.
    pub fn is_published(&self, sha256: &str) -> bool {
        self.sha256 == sha256 && !self.is_earlier
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FindingStatus {
    pub code: String,
    pub severity: Severity,
    pub phase: String,
    pub summary: String,
    pub evidence: Vec<Evidence>,
    pub fix: String,
    pub lasted_seconds: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Evidence {
    pub name: String,
    pub value: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PhaseStatus {
    pub name: String,
    pub state: State,
    pub detail: String,
    pub blocked_by: Option<String>,
    /// How long it has been in this state.
    pub age_seconds: u64,
    /// Passes since it was last ready, or those that it took to get ready.
    pub attempts: u64,
    pub next_retry_seconds: Option<u64>,
    /// Seconds from the agent's start until the input came with which it first got ready.
    pub started_after_seconds: Option<f64>,
    /// The phase that was the last to give it that input.
    pub waited_for: Option<String>,
    /// Seconds from the agent's start until it was first ready.
    pub ready_after_seconds: Option<f64>,
    /// Changes made, and passes that ended in a wait or an error, since the agent started.
    pub changes: u64,
    pub retries: u64,
    /// All its passes since then. A count that stands still shows a phase that hangs.
    pub passes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    /// An earlier phase is not ready.
    Blocked,
    Working,
    /// For something that is not yet late.
    Waiting,
    /// It has a finding, and keeps trying.
    Failing,
    Ready,
    /// This node does not need it.
    Skipped,
}

impl State {
    pub fn name(self) -> &'static str {
        match self {
            Self::Blocked => "blocked",
            Self::Working => "working",
            Self::Waiting => "waiting",
            Self::Failing => "failing",
            Self::Ready => "ready",
            Self::Skipped => "skipped",
        }
    }

    pub fn is_done(self) -> bool {
        matches!(self, Self::Ready | Self::Skipped)
    }
}

impl FindingStatus {
    pub fn new(finding: &Finding, severity: Severity, phase: &str, lasted: Duration) -> Self {
        let evidence = finding.evidence().iter().map(|(name, value)| Evidence {
            name: name.clone(),
            value: value.clone(),
        });
        Self {
            code: finding.code().id().into(),
            severity,
            phase: phase.into(),
            summary: finding.summary().into(),
            evidence: evidence.collect(),
            fix: finding.fix().into(),
            lasted_seconds: lasted.as_secs(),
        }
    }
}

impl Status {
    /// The root cause, if the node is held up by one.
    pub fn blocker(&self) -> Option<&FindingStatus> {
        self.findings
            .first()
            .filter(|finding| finding.severity == Severity::Error)
    }

    /// Why the node is not meant to be ready, if it is not.
    pub fn out_of_service(&self) -> Option<&FindingStatus> {
        self.findings.iter().find(|finding| {
            [Code::InWarmPool, Code::Leaving]
                .iter()
                .any(|code| finding.code == code.id())
        })
    }

    /// One line, for systemd's status and the console.
    pub fn headline(&self) -> String {
        match (
            self.blocker().or(self.out_of_service()),
            self.phases.iter().find(|phase| !phase.state.is_done()),
        ) {
            (Some(finding), _) => format!("not ready: {} [{}]", finding.summary, finding.code),
            (None, Some(phase)) => format!("starting: {}: {}", phase.name, phase.detail),
            (None, None) if self.paused.is_some() => "ready, with repairs paused".into(),
            (None, None) => "ready".into(),
        }
    }

    pub fn age(&self, now: SystemTime) -> Option<Duration> {
        Some(
            now.duration_since(humantime::parse_rfc3339(&self.time).ok()?)
                .unwrap_or_default(),
        )
    }
}

/// RFC 3339, to the second. Times outside the years 1970 to 9999 are clamped.
pub fn timestamp(time: SystemTime) -> String {
    let latest = SystemTime::UNIX_EPOCH + Duration::from_secs(253_402_300_799);
    humantime::format_rfc3339_seconds(time.clamp(SystemTime::UNIX_EPOCH, latest)).to_string()
}

pub fn parse_timestamp(text: &str) -> Option<SystemTime> {
    humantime::parse_rfc3339(text).ok()
}

/// The times are in RFC 3339.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pause {
    pub since: String,
    pub until: Option<String>,
}

impl Pause {
    pub fn describe(&self) -> String {
        format!(
            "repairs are paused until {}",
            self.until.as_deref().unwrap_or("`agent resume` or a reboot")
        )
    }

    pub fn holds_back(&self, change: &str) -> Finding {
        Finding::new(Code::Paused, format!("{}, so this waits: {change}", self.describe()))
    }
}
