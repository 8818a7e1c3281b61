//! From a component's settings to its command line.
//!
//! Each table lists the settings that become flags. A flag is its setting in kebab case, unless `=` gives another.
//! `+` repeats the flag for each element, and `~` marks a quantity.

use crate::fields::Fields;
use serde_json::Value;

pub const KUBELET: &str = "
    bootstrapKubeconfig kubeconfigPath=kubeconfig hostnameOverride registerNode cloudProvider runtimeCgroups registerSchedulable
    runtimeRequestTimeout volumeStatsAggPeriod streamingConnectionIdleTimeout rootDir authenticationTokenWebhookCacheTTL
    registryBurst housekeepingInterval eventBurst experimentalAllocatableIgnoreEviction kubeAPIQPS=kube-api-qps
    podInfraContainerImage logLevel=v";

/// kOps still has these settings, and a kubelet of 1.27 or later exits when it is given their flags.
pub const GONE_FROM_KUBELET: &str = "
    apiServers requireKubeconfig seccompProfileRoot allowPrivileged networkPluginName configureCbr0 babysitDaemons
    nvidiaGPUs reconcileCIDR nonMasqueradeCIDR enableCustomMetrics networkPluginMTU imagePullProgressDeadline
    experimentalAllowedUnsafeSysctls enableCadvisorJsonEndpoints dockerDisableSharedPID";

pub const CONTAINERD: &str = "address logLevel root state";

pub const KUBE_PROXY: &str = "
    logLevel=v clusterCIDR hostnameOverride bindAddress master metricsBindAddress proxyMode
    ipvsExcludeCIDRs=ipvs-exclude-cidrs ipvsMinSyncPeriod ipvsScheduler ipvsSyncPeriod featureGates conntrackMaxPerCore
    conntrackMin";

pub const API_SERVER: &str = "
    logFormat=logging-format logLevel=v cloudProvider compactionInterval=etcd-compaction-interval securePort insecurePort
    address advertiseAddress bindAddress insecureBindAddress enableBootstrapTokenAuth enableAggregatorRouting
    enableAdmissionPlugins disableAdmissionPlugins admissionControlConfigFile serviceClusterIPRange serviceNodePortRange
    etcdServers etcdServersOverrides etcdCAFile=etcd-cafile etcdCertFile=etcd-certfile etcdKeyFile=etcd-keyfile
    basicAuthFile clientCAFile tlsCertFile tlsPrivateKeyFile tlsCipherSuites tlsMinVersion tokenAuthFile allowPrivileged
    apiServerCount=apiserver-count runtimeConfig kubeletClientCertificate kubeletCertificateAuthority kubeletClientKey
    anonymousAuth kubeletPreferredAddressTypes storageBackend oidcCAFile authenticationConfigFile=authentication-config
    proxyClientCertFile proxyClientKeyFile auditLogFormat auditLogPath auditLogMaxAge=audit-log-maxage
    auditLogMaxBackups=audit-log-maxbackup auditLogMaxSize=audit-log-maxsize auditPolicyFile auditWebhookBatchBufferSize
    auditWebhookBatchMaxSize auditWebhookBatchMaxWait auditWebhookBatchThrottleBurst auditWebhookBatchThrottleEnable
    ~auditWebhookBatchThrottleQps auditWebhookConfigFile auditWebhookInitialBackoff auditWebhookMode
    authenticationTokenWebhookConfigFile authenticationTokenWebhookCacheTtl authorizationMode
    authorizationWebhookConfigFile authorizationWebhookCacheAuthorizedTTL authorizationWebhookCacheUnauthorizedTTL
    authorizationRBACSuperUser encryptionProviderConfig experimentalEncryptionProviderConfig requestheaderUsernameHeaders
    requestheaderGroupHeaders requestheaderExtraHeaderPrefixes=requestheader-extra-headers-prefix
    requestheaderClientCAFile requestheaderAllowedNames featureGates goawayChance maxRequestsInflight
    maxMutatingRequestsInflight http2MaxStreamsPerConnection etcdQuorumRead requestTimeout storageInitializationTimeout
    minRequestTimeout watchCache watchCacheSizes +serviceAccountKeyFile serviceAccountSigningKeyFile serviceAccountIssuer
    serviceAccountJWKSURI=service-account-jwks-uri apiAudiences eventTTL auditDynamicConfiguration
    enableProfiling=profiling enableContentionProfiling=contention-profiling corsAllowedOrigins
    strictTransportSecurityDirectives defaultNotReadyTolerationSeconds defaultUnreachableTolerationSeconds
    deleteCollectionWorkers";

pub const OIDC: &str = "
    clientID=oidc-client-id groupsClaims=oidc-groups-claim groupsPrefix=oidc-groups-prefix issuerURL=oidc-issuer-url
    +requiredClaims=oidc-required-claim usernameClaim=oidc-username-claim usernamePrefix=oidc-username-prefix";

/// The misspelling and the capital letter are kOps' own.
pub const CONTROLLER_MANAGER: &str = "
    master logFormat=logging-format logLevel=v serviceAccountPrivateKeyFile cloudProvider clusterName clusterCIDR
    allocateNodeCIDRs=allocate-node-cidrs nodeCIDRMaskSize configureCloudRoutes controllers cidrAllocatorType rootCAFile
    attachDetachReconcileSyncPeriod disableAttachDetachReconcileSync terminatedPodGCThreshold nodeMonitorPeriod
    nodeMonitorGracePeriod podEvictionTimeout useServiceAccountCredentials horizontalPodAutoscalerSyncPeriod
    horizontalPodAutoscalerDownscaleDelay horizontalPodAutoscalerDownscaleStabilization
    horizontalPodAutoscalerUpscaleDelay horizontalPodAutoscalerInitialReadinessDelay
    horizontalPodAutoscalerCpuInitializationPeriod ~horizontalPodAutoscalerTolerance
    horizontalPodAutoscalerUseRestClients experimentalClusterSigningDuration ClusterSigningDuration featureGates
    tlsCertFile tlsCipherSuites tlsMinVersion tlsPrivateKeyFile minResyncPeriod ~kubeAPIQPS=kube-api-qps kubeAPIBurst
    concurrentDeploymentSyncs concurrentEndpointSyncs concurrentNamespaceSyncs concurrentReplicasetSyncs
    concurrentServiceSyncs concurrentResourceQuotaSyncs concurrentServiceaccountTokenSyncs concurrentRCSyncs
    concurrentHorizontalPodAustoscalerSyncs=concurrent-horizontal-pod-autoscaler-syncs concurrentJobSyncs
    authenticationKubeconfig authorizationKubeconfig authorizationAlwaysAllowPaths externalCloudVolumePlugin
    endpointUpdatesBatchPeriod endpointSliceUpdatesBatchPeriod=endpointslice-updates-batch-period
    enableProfiling=profiling enableContentionProfiling=contention-profiling enableLeaderMigration";

pub const SCHEDULER: &str = "
    master logFormat=logging-format logLevel=v featureGates ~kubeAPIQPS=kube-api-qps kubeAPIBurst
    authenticationKubeconfig authorizationKubeconfig authorizationAlwaysAllowPaths enableProfiling=profiling
    enableContentionProfiling=contention-profiling tlsCertFile tlsPrivateKeyFile";

pub const LEADER_ELECTION: &str = "
    leaderElect leaderElectLeaseDuration leaderElectRenewDeadlineDuration=leader-elect-renew-deadline
    leaderElectResourceLock leaderElectResourceName leaderElectResourceNamespace leaderElectRetryPeriod";

/// `clusterCIDR` gives `cluster-cidr`, and `rootCAFile` gives `root-ca-file`.
fn kebab(name: &str) -> String {
    let letters = name.as_bytes();
    let mut flag = String::new();
    for (at, letter) in letters.iter().enumerate() {
        let follows_capital = at > 0 && letters[at - 1].is_ascii_uppercase();
        let begins_word = !follows_capital || letters.get(at + 1).is_some_and(u8::is_ascii_lowercase);
        if at > 0 && letter.is_ascii_uppercase() && begins_word {
            flag.push('-');
        }
        flag.push(char::from(letter.to_ascii_lowercase()));
    }
    flag
}

/// A Kubernetes quantity as a decimal, since these flags take plain numbers.
pub fn decimal(quantity: &str) -> String {
    let (digits, suffix) = quantity.split_at(quantity.find(char::is_alphabetic).unwrap_or(quantity.len()));
    match (digits.parse::<u64>(), suffix) {
        (Ok(number), "m") => format!("{}.{:03}", number / 1000, number % 1000),
        (Ok(number), "u") => format!("{}.{:06}", number / 1_000_000, number % 1_000_000),
        (Ok(number), "k") => format!("{number}000"),
        (Ok(number), "M") => format!("{number}000000"),
        _ => quantity.into(),
    }
}

pub fn word(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), String::from)
}

/// Takes the table's settings out of `settings`.
pub fn take(settings: &mut Fields, table: &str) -> Vec<String> {
    let mut flags = Vec::new();
    for entry in table.split_whitespace() {
        let names = entry.trim_start_matches(['+', '~']);
        let (key, flag) = names
            .split_once('=')
            .map_or((names, kebab(names)), |(key, flag)| (key, flag.into()));
        let mut values = match settings.take(key) {
            None => continue,
            Some(Value::Array(items)) => items.iter().map(word).collect(),
            Some(Value::Object(map)) => map
                .iter()
                .map(|(key, value)| format!("{key}={}", word(value)))
                .collect(),
            Some(value) if entry.starts_with('~') => vec![decimal(&word(&value))],
            Some(value) => vec![word(&value)],
        };
        if !entry.starts_with('+') {
            values = vec![values.join(",")];
        }
        let says_something = |value: &&String| !value.is_empty() && (key, value.as_str()) != ("logFormat", "text");
        flags.extend(
            values
                .iter()
                .filter(says_something)
                .map(|value| format!("--{flag}={value}")),
        );
    }
    flags
}

/// Joins flags for a variable that systemd splits at blanks, and in which it would interpret quotes and backslashes.
pub fn on_one_line(mut flags: Vec<String>) -> Result<String, String> {
    let is_special = |c: char| c.is_whitespace() || c.is_control() || "\"'\\$`".contains(c);
    if let Some(flag) = flags.iter().find(|flag| flag.contains(is_special)) {
        return Err(format!(
            "{} has a blank, a quote or a $ in its value",
            flag.split('=').next().unwrap_or_default()
        ));
    }
    flags.sort();
    Ok(flags.join(" "))
}

#[test]
fn settings_become_flags_as_kops_spells_them() {
    let settings = serde_json::json!({
        "rootCAFile": "/ca", "ClusterSigningDuration": "1h0m0s", "kubeAPIQPS": "3140m", "logFormat": "text",
        "featureGates": { "B": "true", "A": "false" }, "controllers": ["*", "-ttl"], "novel": 1,
    });
    let mut settings = Fields::new("it.".into(), settings);
    let expected = "--cluster-signing-duration=1h0m0s --controllers=*,-ttl --feature-gates=A=false,B=true \
                    --kube-api-qps=3.140 --root-ca-file=/ca";
    assert_eq!(
        on_one_line(take(&mut settings, CONTROLLER_MANAGER)).as_deref(),
        Ok(expected)
    );
    assert_eq!(settings.unread(), ["it.novel"]);
    assert!(on_one_line(vec!["--a=b\" --c".into()]).is_err());
}
