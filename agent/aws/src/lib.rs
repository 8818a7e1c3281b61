//! S3, EC2, Route 53, Auto Scaling and STS' signatures behind core's ports. This is the only crate that names the SDK.
//!
//! Each method is one operation and one translation. The SDK's retries are off: a retried `AttachVolume`
//! can lose to its own first attempt, and only the engine knows to look before it tries again.

mod ec2;
mod fault;
mod route53;
mod s3;
mod scaling;
mod sts;

use agent_ports::PortResult;
use agent_ports::fault::Fault;
use aws_config::default_provider::credentials::DefaultCredentialsChain;
use aws_config::environment::EnvironmentVariableRegionProvider;
use aws_config::imds::{self, client::EndpointMode};
use aws_config::meta::region::RegionProviderChain;
use aws_config::profile::ProfileFileRegionProvider;
use aws_config::retry::RetryConfig;
use aws_config::timeout::TimeoutConfig;
use aws_config::{BehaviorVersion, ConfigLoader, Region, SdkConfig};
use aws_credential_types::provider::SharedCredentialsProvider;
use fault::LastHost;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// Long enough for a slow answer, and short enough that a silent endpoint is named well within a minute.
const CALL_DEADLINE: Duration = Duration::from_secs(10);

pub struct Aws {
    loader: Box<dyn Fn() -> ConfigLoader + Send + Sync>,
    reach: Box<dyn Fn() -> Reach + Send + Sync>,
    configs: tokio::sync::Mutex<BTreeMap<String, SdkConfig>>,
    regions: tokio::sync::Mutex<BTreeMap<String, Arc<Clients>>>,
    bucket_regions: Mutex<BTreeMap<String, String>>,
    calls: Mutex<BTreeMap<(&'static str, &'static str), u64>>,
}

/// What the SDK cannot find out for itself. It is asked when the first call is made.
#[derive(Clone, Copy, Default)]
pub struct Reach {
    pub metadata_by_ipv6: bool,
    /// The usual endpoints have only IPv4 addresses.
    pub is_ipv6_only: bool,
}

impl Reach {
    async fn adapt(self, mut loader: ConfigLoader, region: Region) -> ConfigLoader {
        // The SDK refuses dual-stack beside an endpoint of the user's.
        let is_given = |name: &str| name.starts_with("AWS_ENDPOINT_URL") || name == "AWS_USE_DUALSTACK_ENDPOINT";
        if self.is_ipv6_only && !std::env::vars_os().any(|(name, _)| is_given(&name.to_string_lossy())) {
            loader = loader.use_dual_stack(true);
        }
        if self.metadata_by_ipv6 {
            let metadata = imds::Client::builder().endpoint_mode(EndpointMode::IpV6).build();
            let chain = DefaultCredentialsChain::builder()
                .region(region.clone())
                .imds_client(metadata);
            loader = loader.credentials_provider(chain.build().await);
        }
        loader.region(region)
    }
}

struct Clients {
    s3: Service<aws_sdk_s3::Client>,
    ec2: Service<aws_sdk_ec2::Client>,
    route53: Service<aws_sdk_route53::Client>,
    scaling: Service<aws_sdk_autoscaling::Client>,
}

struct Service<C> {
    client: C,
    host: LastHost,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn not_set_up(why: impl std::fmt::Display) -> Fault {
    Fault::local("set up", "the AWS clients", why)
}

fn defaults() -> ConfigLoader {
    aws_config::defaults(BehaviorVersion::v2026_12_14())
}

impl Aws {
    /// Credentials, endpoints and proxies come from the SDK's usual variables, files and metadata service.
    pub fn from_environment(reach: impl Fn() -> Reach + Send + Sync + 'static) -> Self {
        Self {
            reach: Box::new(reach),
            ..Self::new(Box::new(defaults))
        }
    }

    /// Sends every call to `endpoint`, with fixed keys. The metadata service is never asked.
    pub fn at(endpoint: &str, access_key: &str, secret_key: &str) -> Self {
        Self::at_in_session(endpoint, access_key, secret_key, None)
    }

    pub fn at_in_session(endpoint: &str, access_key: &str, secret_key: &str, token: Option<&str>) -> Self {
        let keys = aws_credential_types::Credentials::new(access_key, secret_key, token.map(Into::into), None, "given");
        let endpoint = endpoint.to_owned();
        Self::new(Box::new(move || {
            defaults().endpoint_url(&endpoint).credentials_provider(keys.clone())
        }))
    }

    fn new(loader: Box<dyn Fn() -> ConfigLoader + Send + Sync>) -> Self {
        let reach = Box::new(Reach::default);
        Self {
            loader,
            reach,
            configs: Default::default(),
            regions: Default::default(),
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

    async fn config(&self, region: &str) -> PortResult<SdkConfig> {
        let mut configs = self.configs.lock().await;
        if let Some(config) = configs.get(region) {
            return Ok(config.clone());
        }
        let timeouts = TimeoutConfig::builder()
            .connect_timeout(CALL_DEADLINE / 2)
            .operation_timeout(CALL_DEADLINE);
        let loader = (self.loader)()
            .retry_config(RetryConfig::disabled())
            .timeout_config(timeouts.build());
        let loader = (self.reach)().adapt(loader, Region::new(region.to_owned()));
        let runtime = tokio::runtime::Handle::current();
        let config = async { loader.await.load().await };
        // Parsing the system's CA bundle takes long enough, on a starved machine, to time out every other call.
        let config = tokio::task::spawn_blocking(move || runtime.block_on(config))
            .await
            .map_err(not_set_up)?;
        Ok(configs.entry(region.into()).or_insert(config).clone())
    }

    async fn credentials(&self, region: &str) -> PortResult<SharedCredentialsProvider> {
        self.config(region)
            .await?
            .credentials_provider()
            .ok_or_else(|| not_set_up("there is no provider of credentials"))
    }

    async fn clients(&self, region: &str) -> PortResult<Arc<Clients>> {
        let mut regions = self.regions.lock().await;
        if let Some(clients) = regions.get(region) {
            return Ok(clients.clone());
        }
        let config = self.config(region).await?;
        let clients = tokio::task::spawn_blocking(move || Clients::new(&config))
            .await
            .map_err(not_set_up)?;
        Ok(regions.entry(region.into()).or_insert(clients.into()).clone())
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

/// kOps' variables for a state store that is not on S3 itself. EC2 and STS keep the instance's role.
fn with_store_of_kops(s3: aws_sdk_s3::config::Builder) -> aws_sdk_s3::config::Builder {
    let variable = |name: &str| std::env::var(name).ok().filter(|value| !value.is_empty());
    let [Some(endpoint), region, Some(access_key), Some(secret_key)] = agent_ports::S3_VARIABLES.map(variable) else {
        return s3;
    };
    let keys = aws_credential_types::Credentials::new(access_key, secret_key, None, None, "kOps");
    let region = Region::new(region.unwrap_or("us-east-1".into()));
    s3.endpoint_url(endpoint)
        .use_dual_stack(false)
        .force_path_style(true)
        .region(region)
        .credentials_provider(keys)
}

impl Clients {
    fn new(config: &SdkConfig) -> Self {
        let [s3_host, ec2_host, route53_host, scaling_host] = std::array::from_fn(|_| LastHost::default());
        // A custom endpoint seldom has a wildcard name for buckets.
        let custom = config.endpoint_url().is_some() || std::env::var_os("AWS_ENDPOINT_URL_S3").is_some();
        let s3 = aws_sdk_s3::config::Builder::from(config)
            .force_path_style(custom)
            .interceptor(s3_host.clone());
        let s3 = with_store_of_kops(s3);
        let ec2 = aws_sdk_ec2::config::Builder::from(config).interceptor(ec2_host.clone());
        let route53 = aws_sdk_route53::config::Builder::from(config).interceptor(route53_host.clone());
        let scaling = aws_sdk_autoscaling::config::Builder::from(config).interceptor(scaling_host.clone());
        Self {
            s3: Service {
                client: aws_sdk_s3::Client::from_conf(s3.build()),
                host: s3_host,
            },
            ec2: Service {
                client: aws_sdk_ec2::Client::from_conf(ec2.build()),
                host: ec2_host,
            },
            route53: Service {
                client: aws_sdk_route53::Client::from_conf(route53.build()),
                host: route53_host,
            },
            scaling: Service {
                client: aws_sdk_autoscaling::Client::from_conf(scaling.build()),
                host: scaling_host,
            },
        }
    }
}
