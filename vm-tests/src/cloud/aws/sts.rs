//! STS's judgement of a signed `GetCallerIdentity`. It shares no code with the SDK's signer.

use super::{Operation, SharedCloud, tag, text};
use agent_model::text::sha256_hex;
use agent_sim::cloud::{Caller, Ec2Instance, REGION};
use anyhow::{Context, Result, ensure};
use aws_lc_rs::hmac;
use axum::response::IntoResponse;
use serde_json::Value;
use std::time::{Duration, SystemTime};

pub const ALGORITHM: &str = "AWS4-HMAC-SHA256";
const VALIDITY: Duration = Duration::from_secs(15 * 60);

pub struct Call<'a> {
    pub method: &'a str,
    /// In canonical form.
    pub query: &'a str,
    pub body: &'a str,
    /// The value of a header, by its name in lower case.
    pub header: &'a dyn Fn(&str) -> Option<String>,
    pub signed_headers: &'a str,
    pub credential: &'a str,
    pub date: &'a str,
    pub session_token: &'a str,
    pub signature: &'a str,
}

/// The one call that is sent to STS itself.
pub(super) fn operation<'a>() -> Operation<'a> {
    let work = |caller: &mut Caller| {
        let result = tag("GetCallerIdentityResult", text("UserId", caller.user_id()));
        Ok(tag("GetCallerIdentityResponse", result).into_response())
    };
    ("sts:GetCallerIdentity".into(), "*".into(), Box::new(work))
}

pub fn host() -> String {
    format!("sts.{REGION}.amazonaws.com")
}

fn signing_time(date: &str) -> Option<SystemTime> {
    let parts = [0..4, 4..6, 6..11, 11..13, 13..16].map(|range| date.get(range));
    let [Some(year), Some(month), Some(day_and_hour), Some(minute), Some(second)] = parts else {
        return None;
    };
    humantime::parse_rfc3339(&format!("{year}-{month}-{day_and_hour}:{minute}:{second}")).ok()
}

impl Call<'_> {
    /// The instance whose credentials signed it.
    pub fn caller(&self, cloud: &SharedCloud, now: SystemTime) -> Result<Ec2Instance> {
        let signed = signing_time(self.date).context("the date is malformed")?;
        ensure!(
            now < signed + VALIDITY && signed < now + VALIDITY,
            "the signature has expired"
        );
        let (key_id, scope) = self.credential.split_once('/').context("the credential has no scope")?;
        ensure!(
            scope == format!("{}/{REGION}/sts/aws4_request", &self.date[..8]),
            "the scope is wrong"
        );
        let instance = cloud.lock().instances.values().find(|it| it.id == key_id).cloned();
        let instance = instance.context("the access key is unknown")?;
        let given = instance.metadata(&format!(
            "meta-data/iam/security-credentials/{}",
            agent_sim::cloud::ROLE
        ));
        let credentials: Value = serde_json::from_slice(&given.context("the instance has no role")?)?;
        ensure!(credentials["Token"] == self.session_token, "the session token is wrong");

        ensure!(
            self.signed_headers.split(';').any(|name| name == "host"),
            "the host is not signed"
        );
        let line = |name: &str| {
            let value = if name == "host" {
                Some(host())
            } else {
                (self.header)(name)
            };
            value
                .map(|value| format!("{name}:{value}\n"))
                .with_context(|| format!("the signed {name} is missing"))
        };
        let headers = self.signed_headers.split(';').map(line).collect::<Result<String>>()?;
        let request = [
            self.method,
            "/",
            self.query,
            &headers,
            self.signed_headers,
            &sha256_hex(self.body),
        ]
        .join("\n");
        let text = [ALGORITHM, self.date, scope, &sha256_hex(request)].join("\n");
        let secret = format!("AWS4{}", credentials["SecretAccessKey"].as_str().unwrap_or_default());
        let signature = scope.split('/').chain([&*text]).fold(secret.into_bytes(), |key, part| {
            hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), part.as_bytes())
                .as_ref()
                .to_vec()
        });
        let signature: String = signature.iter().map(|byte| format!("{byte:02x}")).collect();
        ensure!(signature == self.signature, "the signature does not match");
        Ok(instance)
    }
}
