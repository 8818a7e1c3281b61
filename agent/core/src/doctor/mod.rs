//! `agent doctor`: follows the whole chain from metadata to the Node, reading only.
//!
//! It needs neither the daemon nor a config. The checks run side by side under one deadline, and one that
//! could not run says "unknown", never "fine".

mod cloud;
mod cluster;
mod host;
pub mod image;
mod kubelet;

use agent_model::finding::{Code, Finding, Severity};
use agent_model::status::FindingStatus;
use agent_model::text::printable;
use agent_ports::Ports;
use serde::Serialize;
use std::time::Duration;
use tokio::time::{Instant, timeout_at};

/// With time to start and to print, the command ends within 30 seconds.
const DEADLINE: Duration = Duration::from_secs(22);

#[derive(Clone, Debug, Serialize)]
pub struct Report {
    /// Errors first, and among them the furthest upstream.
    pub findings: Vec<FindingStatus>,
    pub checks: Vec<Check>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Check {
    pub name: &'static str,
    pub result: Verdict,
    pub detail: String,
    #[serde(skip)]
    finding: Option<Finding>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Fine,
    Error,
    Warning,
    Unknown,
    /// It does not apply to this node.
    Skipped,
}

/// Why a check is not fine.
#[derive(Clone)]
enum NotFine {
    Error(Finding),
    Warning(Finding),
    Unknown(String),
    Skipped(&'static str),
}

type Checked<T = String> = Result<T, NotFine>;

impl<F: Into<Finding>> From<F> for NotFine {
    fn from(finding: F) -> Self {
        let finding = finding.into();
        if finding.code() == Code::HostError {
            Self::Unknown(finding.described())
        } else {
            Self::Error(finding)
        }
    }
}

/// Fails the check if there is a finding.
fn fail_on(finding: Option<Finding>) -> Checked<()> {
    finding.map_or(Ok(()), |finding| Err(finding.into()))
}

/// What an earlier check found, for a later one. If it found nothing, the later one is unknown.
fn needs<'a, T>(earlier: &'a Checked<T>, name: &str) -> Checked<&'a T> {
    earlier.as_ref().map_err(|not| match not {
        NotFine::Skipped(why) => NotFine::Skipped(why),
        _ => NotFine::Unknown(format!("needs the {name} check to pass")),
    })
}

#[derive(Clone, Copy)]
struct Doctor<'a> {
    ports: &'a Ports,
    deadline: Instant,
}

impl Doctor<'_> {
    async fn in_time<T>(self, work: impl Future<Output = Checked<T>>) -> Checked<T> {
        timeout_at(self.deadline, work)
            .await
            .unwrap_or_else(|_| Err(NotFine::Unknown("it did not end in time".into())))
    }

    async fn check(self, name: &'static str, work: impl Future<Output = Checked>) -> Check {
        Check::new(name, self.in_time(work).await)
    }
}

impl Check {
    fn new(name: &'static str, checked: Checked) -> Self {
        let check = |result, detail: String, finding| Self {
            name,
            result,
            detail: printable(&detail),
            finding,
        };
        match checked {
            Ok(detail) => check(Verdict::Fine, detail, None),
            Err(NotFine::Error(finding)) => check(Verdict::Error, finding.to_string(), Some(finding)),
            Err(NotFine::Warning(finding)) => check(Verdict::Warning, finding.to_string(), Some(finding)),
            Err(NotFine::Unknown(why)) => check(Verdict::Unknown, why, None),
            Err(NotFine::Skipped(why)) => check(Verdict::Skipped, why.into(), None),
        }
    }

    fn of<T>(name: &'static str, checked: &Checked<T>, detail: impl FnOnce(&T) -> String) -> Self {
        Self::new(name, checked.as_ref().map(detail).map_err(NotFine::clone))
    }
}

pub async fn examine(ports: &Ports, boot_config: &str) -> Report {
    let doctor = Doctor {
        ports,
        deadline: Instant::now() + DEADLINE,
    };
    let machine = async {
        let kubelet = doctor.in_time(kubelet::discover(ports)).await;
        let (host, cluster) = tokio::join!(host::checks(doctor, &kubelet), cluster::checks(doctor, &kubelet));
        [host, cluster].concat()
    };
    let (cloud, machine) = tokio::join!(cloud::checks(doctor, boot_config), machine);
    Report::of([cloud, machine].concat())
}

impl Report {
    fn of(checks: Vec<Check>) -> Self {
        let mut found: Vec<_> = checks
            .iter()
            .filter_map(|check| Some((check, check.finding.as_ref()?)))
            .collect();
        // These two come last: they follow from nearly every other fault, the network pod's included.
        found.sort_by_key(|(_, finding)| match finding.code() {
            Code::CniConfigMissing => 1,
            Code::NodeNotReady => 2,
            _ => 0,
        });
        let status = |(check, finding): (&Check, &Finding)| {
            let severity = if check.result == Verdict::Error {
                Severity::Error
            } else {
                Severity::Warning
            };
            FindingStatus::new(finding, severity, check.name, Duration::ZERO)
        };
        let mut report = Self {
            findings: found.into_iter().map(status).collect(),
            checks,
        };
        report.lead_with(&[]);
        report
    }

    /// Puts the daemon's findings first. It has watched for longer, and knows what failed when it tried.
    pub fn lead_with(&mut self, daemons: &[FindingStatus]) {
        for finding in [daemons, &std::mem::take(&mut self.findings)].concat() {
            let is_same = |known: &FindingStatus| known.code == finding.code && known.summary == finding.summary;
            if !self.findings.iter().any(is_same) {
                self.findings.push(finding);
            }
        }
        self.findings.sort_by_key(|finding| finding.severity);
    }

    pub fn count(&self, verdict: Verdict) -> usize {
        self.checks.iter().filter(|check| check.result == verdict).count()
    }

    pub fn has_errors(&self) -> bool {
        self.findings.iter().any(|finding| finding.severity == Severity::Error)
    }
}
