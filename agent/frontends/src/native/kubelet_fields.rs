//! The top-level fields of `KubeletConfiguration` (`kubelet.config.k8s.io/v1beta1`) and their types.
//! kubelet ignores a field that it does not know, so a typing error would otherwise pass in silence.

use toml::Value;

/// The last Kubernetes 1.x whose fields are all listed here.
pub const COMPLETE_UNTIL_MINOR: u32 = 36;

pub struct Kind {
    pub name: &'static str,
    pub accepts: fn(&Value) -> bool,
    fields: &'static str,
}

const KINDS: &[Kind] = &[
    Kind {
        name: "true or false",
        accepts: Value::is_bool,
        fields:
            "cgroupsPerQOS cpuCFSQuota enableContentionProfiling enableControllerAttachDetach enableDebugFlagsHandler
            enableDebuggingHandlers enableProfilingHandler enableServer enableSystemLogHandler enableSystemLogQuery
            failCgroupV1 failSwapOn kernelMemcgNotification localStorageCapacityIsolation makeIPTablesUtilChains
            mergeDefaultEvictionSettings protectKernelDefaults registerNode rotateCertificates runOnce seccompDefault
            serializeImagePulls serverTLSBootstrap singleProcessOOMKill",
    },
    Kind {
        name: "a whole number",
        accepts: Value::is_integer,
        fields: "containerLogMaxFiles containerLogMaxWorkers eventBurst eventRecordQPS evictionMaxPodGracePeriod
            healthzPort imageGCHighThresholdPercent imageGCLowThresholdPercent iptablesDropBit iptablesMasqueradeBit
            kubeAPIBurst kubeAPIQPS maxOpenFiles maxParallelImagePulls maxPods nodeLeaseDurationSeconds
            nodeStatusMaxImages oomScoreAdj podPidsLimit podsPerCore port readOnlyPort registryBurst registryPullQPS",
    },
    Kind {
        name: "a number",
        accepts: |value| value.is_float() || value.is_integer(),
        fields: "memoryThrottlingFactor",
    },
    Kind {
        name: "a string",
        accepts: Value::is_str,
        fields: "address apiVersion cgroupDriver cgroupRoot clusterDomain configMapAndSecretChangeDetectionStrategy
            containerRuntimeEndpoint contentType cpuManagerPolicy hairpinMode healthzBindAddress
            imagePullCredentialsVerificationPolicy imageServiceEndpoint kind kubeReservedCgroup kubeletCgroups
            memoryManagerPolicy memoryReservationPolicy podCIDR podLogsDir providerID reservedSystemCPUs resolvConf
            showHiddenMetricsForVersion staticPodPath staticPodURL systemCgroups systemReservedCgroup tlsCertFile
            tlsMinVersion tlsPrivateKeyFile topologyManagerPolicy topologyManagerScope volumePluginDir",
    },
    Kind {
        name: "a duration in hours, minutes or seconds, like \"30s\"",
        accepts: |value| value.as_str().is_some_and(is_duration),
        fields:
            "containerLogMonitorInterval cpuCFSQuotaPeriod cpuManagerReconcilePeriod evictionPressureTransitionPeriod
            fileCheckFrequency httpCheckFrequency imageMaximumGCAge imageMinimumGCAge nodeStatusReportFrequency
            nodeStatusUpdateFrequency runtimeRequestTimeout shutdownGracePeriod shutdownGracePeriodCriticalPods
            streamingConnectionIdleTimeout syncFrequency volumeStatsAggPeriod",
    },
    Kind {
        name: "a quantity, like \"50Mi\"",
        accepts: is_quantity,
        fields: "containerLogMaxSize",
    },
    Kind {
        name: "a table of quantities, like { cpu = \"100m\", memory = \"1Gi\" }",
        accepts: |value| value.as_table().is_some_and(|table| table.values().all(is_quantity)),
        fields: "kubeReserved systemReserved",
    },
    Kind {
        name: "a list",
        accepts: Value::is_array,
        fields: "allowedUnsafeSysctls clusterDNS enforceNodeAllocatable preloadedImagesVerificationAllowlist
            registerWithTaints reservedMemory shutdownGracePeriodByPodPriority tlsCipherSuites tlsCurvePreferences",
    },
    Kind {
        name: "a table of strings, with keys that have dots in quotes",
        accepts: |value| value.as_table().is_some_and(|table| table.values().all(Value::is_str)),
        fields: "cpuManagerPolicyOptions defaultPodSysctls evictionHard evictionMinimumReclaim evictionSoft
            evictionSoftGracePeriod qosReserved topologyManagerPolicyOptions",
    },
    Kind {
        name: "a table of true or false",
        accepts: |value| value.as_table().is_some_and(|table| table.values().all(Value::is_bool)),
        fields: "featureGates",
    },
    Kind {
        name: "a table",
        accepts: Value::is_table,
        fields: "authentication authorization crashLoopBackOff logging memorySwap staticPodURLHeader tracing userNamespaces",
    },
];

fn is_numeric(character: char) -> bool {
    character.is_ascii_digit() || character == '.'
}

/// Go's form, which has no days.
fn is_duration(text: &str) -> bool {
    let is_unit = |unit: &str| ["", "ns", "us", "µs", "ms", "s", "m", "h"].contains(&unit);
    text == "0" || (text.starts_with(is_numeric) && !text.ends_with(is_numeric) && text.split(is_numeric).all(is_unit))
}

fn is_quantity(value: &Value) -> bool {
    const SUFFIXES: &[&str] = &["", "m", "k", "M", "G", "T", "Ki", "Mi", "Gi", "Ti"];
    value
        .as_str()
        .is_some_and(|text| text.starts_with(is_numeric) && SUFFIXES.contains(&text.trim_start_matches(is_numeric)))
}

pub fn all() -> impl Iterator<Item = &'static str> {
    KINDS.iter().flat_map(|kind| kind.fields.split_whitespace())
}

pub fn kind_of(field: &str) -> Option<&'static Kind> {
    KINDS
        .iter()
        .find(|kind| kind.fields.split_whitespace().any(|known| known == field))
}

/// Whether kubelet has a field of this name that takes this value.
pub fn is_kubelet_field(field: &str, value: &Value) -> bool {
    kind_of(field).is_some_and(|kind| (kind.accepts)(value))
}
