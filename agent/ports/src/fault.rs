//! What a call to the outside did when it did not succeed. What that means for the node is a finding.

use std::fmt;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{call} on {target} failed: {}", self.cause())]
pub struct Fault {
    pub kind: Kind,
    /// The IAM action (`ec2:AttachVolume`) or the local operation (`mount`).
    pub call: String,
    /// What it was done to.
    pub target: String,
    /// The service's own error code, if it gave one.
    pub code: String,
    pub message: String,
    pub request_id: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Kind {
    /// No answer. At [`Step::Reply`] the call may still have taken effect.
    Unreachable {
        host: String,
        step: Step,
    },
    NoCredentials,
    Denied,
    Throttled,
    ClockSkew,
    /// The service understood and said no; `code` says why.
    Rejected,
    /// The service failed, perhaps after the call took effect.
    Server,
    /// An operation on this machine.
    Local,
}

/// How far a connection got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Dns,
    Tcp,
    Tls,
    Reply,
}

impl Fault {
    pub fn new(kind: Kind, call: &str, target: impl fmt::Display, message: impl fmt::Display) -> Self {
        let target = target.to_string();
        let message = message.to_string();
        Self {
            kind,
            call: call.into(),
            target,
            code: String::new(),
            message,
            request_id: None,
        }
    }

    pub fn local(call: &str, target: impl fmt::Display, message: impl fmt::Display) -> Self {
        Self::new(Kind::Local, call, target, message)
    }

    /// Sorts an AWS error by its code. Wording is no promise, and statuses differ between services.
    pub fn from_aws(call: &str, target: impl fmt::Display, status: u16, code: &str, message: &str) -> Self {
        let kind = match code {
            "RequestLimitExceeded" | "SlowDown" | "PriorRequestNotComplete" => Kind::Throttled,
            // Each service has a spelling of its own, and S3 may pass on that of KMS.
            _ if code.contains("Throttl") => Kind::Throttled,
            "RequestTimeout" => Kind::Server,
            "RequestTimeTooSkewed" | "RequestExpired" => Kind::ClockSkew,
            "SignatureDoesNotMatch" if message.contains("Signature expired") => Kind::ClockSkew,
            "AccessDenied" | "AccessDeniedException" | "UnauthorizedOperation" => Kind::Denied,
            "AuthFailure" | "ExpiredToken" | "InvalidAccessKeyId" | "InvalidClientTokenId" => Kind::NoCredentials,
            "InvalidToken" | "TokenRefreshRequired" => Kind::NoCredentials,
            _ if status == 429 => Kind::Throttled,
            _ if status >= 500 => Kind::Server,
            _ => Kind::Rejected,
        };
        Self {
            code: code.into(),
            ..Self::new(kind, call, target, message)
        }
    }

    /// Whether the call may have taken effect in spite of the error.
    pub fn outcome_is_unknown(&self) -> bool {
        matches!(self.kind, Kind::Server | Kind::Unreachable { step: Step::Reply, .. })
    }

    /// Whether the target itself may be the cause. Otherwise the fault says nothing about it.
    pub fn may_be_caused_by_target(&self) -> bool {
        matches!(self.kind, Kind::Denied | Kind::Rejected | Kind::Local)
    }

    pub fn cause(&self) -> String {
        if self.code.is_empty() {
            self.message.clone()
        } else {
            format!("{}: {}", self.code, self.message)
        }
    }
}

impl Step {
    /// Finds the failed step in the AWS SDK's chain of errors, whose types are private to its HTTP client.
    pub fn of(chain: &str) -> Self {
        let chain = chain.to_lowercase();
        let says = |words: &[&str]| words.iter().any(|word| chain.contains(word));
        if says(&["dns error", "failed to lookup"]) {
            Self::Dns
        } else if says(&["certificate", "handshake", "fatal alert", "corrupt message"]) {
            Self::Tls
        } else if says(&["tcp connect", "connect timeout", "(connect)"]) {
            Self::Tcp
        } else {
            Self::Reply
        }
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Dns => "DNS lookup",
            Self::Tcp => "TCP connection",
            Self::Tls => "TLS handshake",
            Self::Reply => "wait for the reply",
        })
    }
}

/// An error and its causes on one line.
pub fn chain(error: &dyn std::error::Error) -> String {
    let mut parts: Vec<String> = std::iter::successors(Some(error), |e| e.source())
        .map(ToString::to_string)
        .collect();
    parts.dedup();
    parts.join(": ")
}

#[test]
fn an_aws_error_is_sorted_by_its_code_before_its_status() {
    for (status, code, kind) in [
        (503, "RequestLimitExceeded", Kind::Throttled),
        (503, "SlowDown", Kind::Throttled),
        (400, "Throttling", Kind::Throttled),
        (400, "ThrottlingException", Kind::Throttled),
        (400, "KMS.ThrottlingException", Kind::Throttled),
        (400, "RequestThrottled", Kind::Throttled),
        (400, "PriorRequestNotComplete", Kind::Throttled),
        (403, "RequestTimeTooSkewed", Kind::ClockSkew),
        (403, "AccessDenied", Kind::Denied),
        (403, "UnauthorizedOperation", Kind::Denied),
        (400, "ExpiredToken", Kind::NoCredentials),
        (400, "InvalidToken", Kind::NoCredentials),
        (400, "TokenRefreshRequired", Kind::NoCredentials),
        (500, "InternalError", Kind::Server),
        (400, "RequestTimeout", Kind::Server),
        (400, "VolumeInUse", Kind::Rejected),
    ] {
        assert_eq!(Fault::from_aws("call", "target", status, code, "").kind, kind, "{code}");
    }
}
