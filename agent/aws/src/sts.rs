//! `GetCallerIdentity`: signed for someone else to send, or sent for a person who logs in.

use crate::Aws;
use agent_ports::fault::{Fault, Kind, chain};
use agent_ports::{CALLER_IDENTITY, PortResult, Secret, Sts, sts_host};
use async_trait::async_trait;
use aws_credential_types::provider::ProvideCredentials;
use aws_sigv4::http_request::{
    SignableBody, SignableRequest, SignatureLocation, SigningInstructions, SigningSettings, sign,
};
use aws_sigv4::sign::v4::SigningParams;
use std::time::{Duration, SystemTime};

const ACTION: &str = "sts:GetCallerIdentity";

fn failed(error: impl std::error::Error) -> Fault {
    Fault::local("sign", ACTION, chain(&error))
}

impl Aws {
    /// Fresh each time: the provider has no cache of its own, and a proof outlives its signing by up to 15 minutes.
    async fn sign(
        &self,
        region: &str,
        request: SignableRequest<'_>,
        settings: SigningSettings,
        now: SystemTime,
    ) -> PortResult<SigningInstructions> {
        let none = |why: String| Fault::new(Kind::NoCredentials, ACTION, "*", why);
        let provider = self.clients.credentials(region).await?;
        let credentials = tokio::time::timeout(crate::CALL_DEADLINE, provider.provide_credentials()).await;
        let identity = credentials
            .map_err(|late| none(late.to_string()))?
            .map_err(|error| none(chain(&error)))?
            .into();
        let parameters = SigningParams::builder()
            .identity(&identity)
            .region(region)
            .name("sts")
            .time(now)
            .settings(settings);
        Ok(sign(request, &parameters.build().map_err(failed)?.into())
            .map_err(failed)?
            .into_parts()
            .0)
    }
}

#[async_trait]
impl Sts for Aws {
    async fn user_id(&self, region: &str) -> PortResult<String> {
        let sts = self.clients.sts(region).await?;
        let reply = self.finish(&sts, (ACTION, "*"), sts.client.get_caller_identity().send().await)?;
        reply
            .user_id
            .ok_or_else(|| Fault::new(Kind::Server, ACTION, "*", "STS gives no user id"))
    }

    async fn signed_url(&self, region: &str, header: (&str, &str), now: SystemTime) -> PortResult<Secret> {
        let mut url = url::Url::parse(&format!("https://{}/?{CALLER_IDENTITY}", sts_host(region))).map_err(failed)?;
        let mut settings = SigningSettings::default();
        // The receiver goes by the date alone, and wants this to be there.
        settings.signature_location = SignatureLocation::QueryParams;
        settings.expires_in = Some(Duration::from_secs(60));
        let request = SignableRequest::new("GET", url.to_string(), [header].into_iter(), SignableBody::empty())
            .map_err(failed)?;
        let added = self.sign(region, request, settings, now).await?;
        url.query_pairs_mut().extend_pairs(added.params());
        Ok(Secret::new(url))
    }

    async fn signed_headers(
        &self,
        region: &str,
        header: (&str, &str),
        now: SystemTime,
    ) -> PortResult<Vec<(String, Secret)>> {
        // kops-controller 1.28 and 1.29 compare the length with that of the body, before they call STS.
        let length = CALLER_IDENTITY.len().to_string();
        let headers = [
            ("content-length", &*length),
            ("content-type", "application/x-www-form-urlencoded; charset=utf-8"),
            header,
        ];
        let url = format!("https://{}/", sts_host(region));
        let body = SignableBody::Bytes(CALLER_IDENTITY.as_bytes());
        let request = SignableRequest::new("POST", url, headers.into_iter(), body).map_err(failed)?;
        let added = self.sign(region, request, SigningSettings::default(), now).await?;
        Ok(headers
            .into_iter()
            .chain(added.headers())
            .map(|(name, value)| (name.into(), Secret::new(value)))
            .collect())
    }
}
