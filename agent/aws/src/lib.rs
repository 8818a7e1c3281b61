//! S3, EC2, Route 53, Auto Scaling and STS' signatures behind core's ports. This is the only crate that names the SDK.
//!
//! Each method is one operation and one translation. The SDK's retries are off: a retried `AttachVolume`
//! can lose to its own first attempt, and only the engine knows to look before it tries again.

mod clients;
mod ec2;
mod fault;
mod route53;
mod s3;
mod scaling;
mod sts;

pub use clients::Reach;

use agent_ports::PortResult;
use aws_config::environment::EnvironmentVariableRegionProvider;
use aws_config::meta::region::RegionProviderChain;
use aws_config::profile::ProfileFileRegionProvider;
use aws_config::{BehaviorVersion, ConfigLoader};
use clients::{Clients, Service};
use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// Long enough for a slow answer, and short enough that a silent endpoint is named well within a minute.
const CALL_DEADLINE: Duration = Duration::from_secs(10);

pub struct Aws {
    clients: Clients,
    bucket_regions: Mutex<BTreeMap<String, String>>,
    calls: Mutex<BTreeMap<(&'static str, &'static str), u64>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn defaults() -> ConfigLoader {
    aws_config::defaults(BehaviorVersion::v2026_12_14())
}

impl Aws {
    /// Credentials, endpoints and proxies come from the SDK's usual variables, files and metadata service.
    pub fn from_environment(reach: impl Fn() -> Reach + Send + Sync + 'static) -> Self {
        Self::new(Clients::new(defaults, reach))
    }

    /// Sends every call to `endpoint`, with fixed keys. The metadata service is never asked.
    pub fn at(endpoint: &str, access_key: &str, secret_key: &str) -> Self {
        Self::at_in_session(endpoint, access_key, secret_key, None)
    }

    pub fn at_in_session(endpoint: &str, access_key: &str, secret_key: &str, token: Option<&str>) -> Self {
        let keys = aws_credential_types::Credentials::new(access_key, secret_key, token.map(Into::into), None, "given");
        let endpoint = endpoint.to_owned();
        let loader = move || defaults().endpoint_url(&endpoint).credentials_provider(keys.clone());
        Self::new(Clients::new(loader, Reach::default))
    }

    fn new(clients: Clients) -> Self {
        Self {
            clients,
            bucket_regions: Default::default(),
            calls: Default::default(),
        }
    }

    /// The region that the user's variables or profile name. The metadata service is not asked.
    pub async fn usual_region() -> Option<String> {
        let providers = RegionProviderChain::first_try(EnvironmentVariableRegionProvider::new());
        providers
            .or_else(ProfileFileRegionProvider::new())
            .region()
            .await
            .map(|region| region.to_string())
    }

    /// How many calls were made, by IAM action and outcome.
    pub fn calls(&self) -> BTreeMap<(&'static str, &'static str), u64> {
        lock(&self.calls).clone()
    }

    /// Counts a finished call and translates its error.
    fn finish<T, E: fault::AwsError, C>(
        &self,
        service: &Service<C>,
        (action, resource): (&'static str, &str),
        result: Result<T, fault::SdkError<E>>,
    ) -> PortResult<T> {
        let outcome = result.map_err(|error| fault::translate(action, resource, &service.host, &error));
        *lock(&self.calls)
            .entry((action, fault::outcome_name(&outcome)))
            .or_default() += 1;
        outcome
    }
}
