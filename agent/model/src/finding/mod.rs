//! What is wrong with this node, the evidence for it, and the fix.

mod catalogue;

pub use catalogue::{Code, Entry, Severity};

use crate::text::printable;
use agent_ports::fault::{Fault, Kind, Step};
use std::fmt::{self, Display};

/// Every string in a finding has passed through [`printable`], so it can be shown anywhere.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding {
    code: Code,
    summary: String,
    evidence: Vec<(String, String)>,
    fix: Option<String>,
}

impl Finding {
    pub fn new(code: Code, summary: impl Display) -> Self {
        Self {
            code,
            summary: printable(&summary.to_string()),
            evidence: Vec::new(),
            fix: None,
        }
    }

    pub fn with(mut self, name: impl Display, value: impl Display) -> Self {
        self.evidence
            .push((printable(&name.to_string()), printable(&value.to_string())));
        self
    }

    pub fn with_some(self, name: &str, value: Option<impl Display>) -> Self {
        match value {
            Some(value) => self.with(name, value),
            None => self,
        }
    }

    pub fn with_fault(self, fault: &Fault) -> Self {
        self.with("error", fault.cause())
            .with_some("request id", fault.request_id.as_ref())
    }

    /// Replaces the catalogue's general advice with the fix for this very case.
    pub fn fixed_by(mut self, fix: impl Display) -> Self {
        self.fix = Some(printable(&fix.to_string()));
        self
    }

    /// The same evidence, for a cause that is better known.
    pub fn restated(self, code: Code, summary: impl Display) -> Self {
        Self {
            evidence: self.evidence,
            ..Self::new(code, summary)
        }
    }

    pub fn code(&self) -> Code {
        self.code
    }

    pub fn summary(&self) -> &str {
        &self.summary
    }

    pub fn evidence(&self) -> &[(String, String)] {
        &self.evidence
    }

    /// The summary and the evidence, on one line.
    pub fn described(&self) -> String {
        self.evidence.iter().fold(self.summary.clone(), |line, (name, value)| {
            format!("{line}; {name}: {value}")
        })
    }

    pub fn fix(&self) -> &str {
        self.fix.as_deref().unwrap_or(self.code.entry().fix)
    }
}

impl Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.summary)
    }
}

/// The IAM statement that allows `action` on `resource`.
pub fn allow(action: &str, resource: &str) -> String {
    format!(r#"{{"Effect": "Allow", "Action": "{action}", "Resource": "{resource}"}}"#)
}

const SLOW_METADATA_FIX: &str = "The metadata service did not answer in time when asked for credentials. \
    Look for a starved CPU, or a program that floods or blocks the service.";

/// What a fault means when its phase has nothing more specific to say.
impl From<Fault> for Finding {
    fn from(fault: Fault) -> Self {
        let Fault { call, target, .. } = &fault;
        let finding = match &fault.kind {
            Kind::Unreachable { host, step } => Self::new(
                Code::EndpointUnreachable,
                format!("cannot reach {host}: the {step} fails"),
            )
            .with("host", host)
            .with("step", step)
            .with("call", call)
            .fixed_by(unreachable_fix(host, *step)),
            Kind::NoCredentials => {
                let finding = Self::new(Code::NoCredentials, format!("no usable AWS credentials for {call}"));
                // The SDK gives up on a slow metadata service sooner than the agent does, and says so only in words.
                if fault.message.contains("could not communicate with IMDS") {
                    finding.fixed_by(SLOW_METADATA_FIX)
                } else {
                    finding
                }
            }
            Kind::Denied => Self::new(
                Code::PermissionDenied,
                format!("the instance's role may not call {call}"),
            )
            .with("action", call)
            .with("resource", target)
            .fixed_by(format!("Add to the role's policy: {}", allow(call, target))),
            Kind::Throttled => Self::new(Code::AwsThrottled, format!("AWS is throttling {call}")),
            Kind::ClockSkew => Self::new(
                Code::ClockWrong,
                format!("AWS refuses {call}, as this node's clock is wrong"),
            ),
            Kind::Rejected | Kind::Server => {
                Self::new(Code::AwsError, format!("{call} fails")).with("resource", target)
            }
            Kind::Local => Self::new(Code::HostError, format!("cannot {call} {target}")),
        };
        finding.with_fault(&fault)
    }
}

fn unreachable_fix(host: &str, step: Step) -> String {
    match step {
        Step::Dns => format!("Check the VPC's DNS settings and the node's resolver, with: getent hosts {host}"),
        Step::Tcp | Step::Reply => format!(
            "Give the subnet a way to {host}: a NAT gateway, a VPC endpoint, or HTTPS_PROXY in {}. \
             Then check security groups and network ACLs.",
            agent_ports::paths::ENVIRONMENT
        ),
        Step::Tls => "Check the node's clock and CA bundle, and whether a proxy intercepts TLS.".into(),
    }
}

#[test]
fn a_silent_metadata_service_is_not_blamed_on_the_role() {
    let fix = |message| {
        Finding::from(Fault::new(Kind::NoCredentials, "s3:GetObject", "x", message))
            .fix()
            .to_owned()
    };
    assert_eq!(
        fix("no credentials found in chain: could not communicate with IMDS: timeout"),
        SLOW_METADATA_FIX
    );
    assert!(fix("no credentials found in chain: received 404 from IMDS").contains("associate-iam-instance-profile"));
}
