//! The SDK's clients. Each parses the system's CA bundle when it is made, so none is made before its first call.

use crate::CALL_DEADLINE;
use crate::fault::LastHost;
use agent_ports::PortResult;
use agent_ports::fault::Fault;
use aws_config::default_provider::credentials::DefaultCredentialsChain;
use aws_config::imds::{self, client::EndpointMode};
use aws_config::retry::RetryConfig;
use aws_config::timeout::TimeoutConfig;
use aws_config::{ConfigLoader, Region, SdkConfig};
use aws_credential_types::provider::SharedCredentialsProvider;
use std::collections::BTreeMap;
use std::sync::Arc;
use tokio::sync::{Mutex, OnceCell};

pub struct Service<C> {
    pub client: C,
    pub host: LastHost,
}

type ByRegion<C> = Mutex<BTreeMap<String, Arc<Service<C>>>>;

pub struct Clients {
    loader: Box<dyn Fn() -> ConfigLoader + Send + Sync>,
    reach: Box<dyn Fn() -> Reach + Send + Sync>,
    /// That of the first call's region. Other regions share its credentials.
    config: OnceCell<SdkConfig>,
    s3: ByRegion<aws_sdk_s3::Client>,
    ec2: ByRegion<aws_sdk_ec2::Client>,
    route53: ByRegion<aws_sdk_route53::Client>,
    scaling: ByRegion<aws_sdk_autoscaling::Client>,
    sts: ByRegion<aws_sdk_sts::Client>,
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

fn not_set_up(why: impl std::fmt::Display) -> Fault {
    Fault::local("set up", "the AWS clients", why)
}

/// On a starved machine, parsing the CA bundle takes long enough to time out every other call.
async fn on_another_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> PortResult<T> {
    tokio::task::spawn_blocking(work).await.map_err(not_set_up)
}

impl Clients {
    pub fn new(
        loader: impl Fn() -> ConfigLoader + Send + Sync + 'static,
        reach: impl Fn() -> Reach + Send + Sync + 'static,
    ) -> Self {
        Self {
            loader: Box::new(loader),
            reach: Box::new(reach),
            config: OnceCell::new(),
            s3: ByRegion::default(),
            ec2: ByRegion::default(),
            route53: ByRegion::default(),
            scaling: ByRegion::default(),
            sts: ByRegion::default(),
        }
    }

    async fn config(&self, region: &str) -> PortResult<&SdkConfig> {
        let load = || {
            let timeouts = TimeoutConfig::builder()
                .connect_timeout(CALL_DEADLINE / 2)
                .operation_timeout(CALL_DEADLINE);
            let loader = (self.loader)()
                .retry_config(RetryConfig::disabled())
                .timeout_config(timeouts.build());
            let (reach, region) = ((self.reach)(), Region::new(region.to_owned()));
            let loading = async move { reach.adapt(loader, region).await.load().await };
            let runtime = tokio::runtime::Handle::current();
            on_another_thread(move || runtime.block_on(loading))
        };
        self.config.get_or_try_init(load).await
    }

    async fn get_or_make<C: Send + Sync + 'static>(
        &self,
        made: &ByRegion<C>,
        region: &str,
        make: fn(&SdkConfig, LastHost) -> C,
    ) -> PortResult<Arc<Service<C>>> {
        let mut made = made.lock().await;
        if let Some(service) = made.get(region) {
            return Ok(service.clone());
        }
        let config = self.config(region).await?.to_builder();
        let config = config.region(Region::new(region.to_owned())).build();
        let service = on_another_thread(move || {
            let host = LastHost::default();
            let client = make(&config, host.clone());
            Arc::new(Service { client, host })
        });
        Ok(made.entry(region.into()).or_insert(service.await?).clone())
    }

    pub async fn credentials(&self, region: &str) -> PortResult<SharedCredentialsProvider> {
        let provider = self.config(region).await?.credentials_provider();
        provider.ok_or_else(|| not_set_up("there is no provider of credentials"))
    }

    pub async fn s3(&self, region: &str) -> PortResult<Arc<Service<aws_sdk_s3::Client>>> {
        let make = |config: &SdkConfig, host| {
            // A custom endpoint seldom has a wildcard name for buckets.
            let is_custom = config.endpoint_url().is_some() || std::env::var_os("AWS_ENDPOINT_URL_S3").is_some();
            let s3 = aws_sdk_s3::config::Builder::from(config).force_path_style(is_custom);
            aws_sdk_s3::Client::from_conf(with_store_of_kops(s3).interceptor(host).build())
        };
        self.get_or_make(&self.s3, region, make).await
    }

    pub async fn ec2(&self, region: &str) -> PortResult<Arc<Service<aws_sdk_ec2::Client>>> {
        let make = |config: &SdkConfig, host| {
            let ec2 = aws_sdk_ec2::config::Builder::from(config);
            aws_sdk_ec2::Client::from_conf(ec2.interceptor(host).build())
        };
        self.get_or_make(&self.ec2, region, make).await
    }

    pub async fn route53(&self, region: &str) -> PortResult<Arc<Service<aws_sdk_route53::Client>>> {
        let make = |config: &SdkConfig, host| {
            let route53 = aws_sdk_route53::config::Builder::from(config);
            aws_sdk_route53::Client::from_conf(route53.interceptor(host).build())
        };
        self.get_or_make(&self.route53, region, make).await
    }

    pub async fn scaling(&self, region: &str) -> PortResult<Arc<Service<aws_sdk_autoscaling::Client>>> {
        let make = |config: &SdkConfig, host| {
            let scaling = aws_sdk_autoscaling::config::Builder::from(config);
            aws_sdk_autoscaling::Client::from_conf(scaling.interceptor(host).build())
        };
        self.get_or_make(&self.scaling, region, make).await
    }

    pub async fn sts(&self, region: &str) -> PortResult<Arc<Service<aws_sdk_sts::Client>>> {
        let make = |config: &SdkConfig, host| {
            let sts = aws_sdk_sts::config::Builder::from(config);
            aws_sdk_sts::Client::from_conf(sts.interceptor(host).build())
        };
        self.get_or_make(&self.sts, region, make).await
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
