//! The rules about programs' flags and settings. Each case is a few lines of TOML, laid over a small cluster.

use crate::native::{load, load_on_node};

const CLUSTER: &str = r#"
version = 1
cni.mode = "bridge"
etcd.main.members = ["a"]
groups.control.role = "control-plane"
groups.nodes.role = "worker"

[cluster]
name = "example.com"
kubernetes_version = "1.34.3"
api_endpoint = "https://api.example.com"
service_cidr = "100.64.0.0/13"
pod_cidr = "100.96.0.0/11"
"#;

const SHORT_NAMES: [(&str, &str); 8] = [
    ("VERSION", "cluster.kubernetes_version"),
    ("API", "control_plane.api_server_flags"),
    ("MANAGER", "control_plane.controller_manager_flags"),
    ("SCHEDULER", "control_plane.scheduler_flags"),
    ("KUBELET", "groups.nodes.kubelet"),
    ("FLAGS", "groups.nodes.kubelet_flags"),
    ("ETCD", "etcd.main.settings"),
    ("IMAGE", "etcd.main.image"),
];

fn config(case: &str) -> Vec<u8> {
    let lines = SHORT_NAMES
        .iter()
        .fold(case.replace("; ", "\n"), |lines, (short, key)| {
            lines.replace(short, key)
        });
    let json = |text: &str| serde_json::json!(text.parse::<toml::Table>().unwrap());
    let mut config = json(CLUSTER);
    agent_model::json::merge(&mut config, json(&lines));
    toml::to_string(&config).unwrap().into()
}

/// Each line is a case, `=>`, and words of its only problem.
fn cases(text: &str) -> impl Iterator<Item = (&str, &str)> {
    text.trim().lines().map(|line| line.trim().split_once(" => ").unwrap())
}

#[test]
fn what_works_passes_without_a_word() {
    let cases = "
        API = { audit-log-mode = 'batch', audit-log-maxage = '0x10', profiling = 'False', request-timeout = '1m30s' }
        API = { apiserver-count = 3, service-node-port-range = '20000+100', runtime-config = 'api/all=true' }
        API = { audit-log-path = '-', token-auth-file = '', tls-min-version = 'VersionTLS13' }
        API = { oidc-issuer-url = 'https://a.example', oidc-client-id = 'a' }
        API = { enable-admission-plugins = 'NodeRestriction,AlwaysPullImages', authorization-mode = 'Node,RBAC' }
        FLAGS.tls-cipher-suites = 'TLS_AES_128_GCM_SHA256,TLS_RSA_WITH_AES_128_CBC_SHA'
        FLAGS.eviction-soft = 'memory.available<1Gi'; KUBELET.evictionSoftGracePeriod.'memory.available' = '1m'
        KUBELET.imageGCHighThresholdPercent = 70; FLAGS.image-gc-low-threshold = 50
        API.service-cluster-ip-range = '100.64.0.0/13'
        API.feature-gates = 'kube:AllAlpha=false,kube:SidecarContainers=true'
        API = { emulated-version = '1.32', feature-gates = 'SidecarContainers=false' }
        VERSION = '1.32.9'; API.cloud-provider = 'external'
        MANAGER.kubeconfig = '/etc/kubernetes/controller-manager.conf'
        MANAGER.node-cidr-mask-size-ipv4 = 26; cluster.pod_cidr = '10.0.0.0/25'
        MANAGER.allocate-node-cidrs = false; cluster.pod_cidr = '10.0.0.0/28'; groups.nodes.instances = 9
        cluster.pod_cidr = '10.0.0.0/20'; groups.nodes.instances = 16; groups.db = { role = 'etcd', instances = 1 }
        FLAGS = { v = 2, housekeeping-interval = '5m', eviction-hard = 'memory.available<5%', node-ip = '::' }
        KUBELET.logging = { flushFrequency = '5s', vmodule = [{ filePattern = 'a', verbosity = 2 }] }
        KUBELET.reservedMemory = [{ numaNode = 0, limits = { memory = '1Gi' } }]
        KUBELET = { evictionSoft.'nodefs.available' = '15%', evictionSoftGracePeriod.'nodefs.available' = '1m' }
        KUBELET.staticPodPath = '/srv/pods'
        ETCD = { quota-backend-bytes = 8e9, experimental-corrupt-check-time = 300_000_000_000 }
        ETCD = { auto-compaction-mode = 'periodic', auto-compaction-retention = '1', socket-options.reuse-port = true }
        IMAGE = 'registry.k8s.io/etcd:3.6.5-0'; ETCD.auto-compaction-retention = '1'
        IMAGE = 'registry.k8s.io/etcd:v3.5.21'
        IMAGE = 'example.com:5000/etcd:3.5.12-0'
        IMAGE = 'example.com/etcd:1.0.0'; ETCD.corrupt-check-time = 1
        control_plane.managed = false; VERSION = '1.30.3'; cluster.service_cidr = '10.0.0.0/8'";
    for case in cases.trim().lines() {
        let warnings = load("", &config(case)).map(|checked| checked.warnings);
        assert_eq!(warnings, Ok(Vec::new()), "{case}");
    }
}

#[test]
fn commands_refuse_what_a_node_tolerates() {
    let text = "
        API.oidc-clientid = 'a' => did you mean `oidc-client-id`?
        API.cloud-provider = 'external' => was removed in 1.33
        VERSION = '1.99.0'; API.cloud-provider = 'external' => was removed in 1.33
        VERSION = '1.31.4'; API.requestheader-uid-headers = 'a' => was added in 1.32
        API.request-timeout = 60 => a duration
        API.enable-admission-plugins = 'NodeRestriction,PodSecurityPolicy' => unknown value `PodSecurityPolicy`
        API.authorization-mode = 'Node,RBCA' => did you mean `RBAC`?
        SCHEDULER.tls-min-version = '1.2' => write one of: VersionTLS10
        FLAGS.tls-cipher-suites = 'TLS_FOO' => unknown value
        API.oidc-issuer-url = 'https://a.example' => set `oidc-client-id` too
        API.insecure-port = 0 => no such flag
        API.basic-auth-file = 'a' => no such flag
        API.audit-log-path = '/etc/kubernetes/pki/audit.log' => logs to the pod's output
        MANAGER = { node-cidr-mask-size = 24, node-cidr-mask-size-ipv4 = 24 } => use only
        MANAGER.node-cidr-mask-size = 24; cluster.pod_cidr = '10.0.0.0/16,fd00::/56' => use only
        MANAGER.node-cidr-mask-size-ipv6 = 64 => has no IPv6 range
        FLAGS.shutdown-grace-period = '1m' => write `shutdownGracePeriod`
        FLAGS.eviction-soft = 'memory.available<1Gi' => no grace period
        KUBELET.imageGCHighThresholdPercent = 70 => from 70% of the disk down to 80%
        KUBELET.containerLogMaxFiles = 1 => 2 or more
        API.profiling = 'no' => true or false
        API.oidc-required-claim = 'a' => a key and its value
        API.emulated-version = '1.30' => from \"1.31\" to \"1.34\"
        API.help = true => not for a running kube-apiserver
        API.feature-gates = 'SidecarContainer=true' => did you mean `SidecarContainers`?
        API.feature-gates = 'SidecarContainers=false' => locked to true
        API.feature-gates = 'SidecarContainers' => write gates
        API.service-cluster-ip-range = '10.0.0.0/16' => `service_cidr` under [cluster]
        API.egress-selector-config-file = '/etc/kubernetes/pki/../egress.yaml' => cannot see
        API.audit-log-path = '/var/log/audit.log' => cannot see
        API.tls-sni-cert-key = '/etc/kubernetes/pki/a.crt,/srv/a.key:a.example' => cannot see /srv/a.key
        MANAGER.concurrent-gc-syncs = 3000000000 => a whole number from
        MANAGER.node-cidr-mask-size-ipv4 = 33 => up to 32
        SCHEDULER.tls-cert-file = '/etc/kubernetes/pki/a.crt' => add [control_plane.files.
        SCHEDULER.oidc-client-id = 'a' => no such flag of kube-scheduler
        FLAGS.max-pod = 5 => did you mean `max-pods`?
        FLAGS.max-pods = 'many' => a whole number
        FLAGS.register-with-taints = 'a=b:NoSchedule' => reserved
        FLAGS.eviction-hard = 'memory.available=1Gi' => write `<` between
        FLAGS.kube-reserved = 'cpu=1,memroy=1Gi' => did you mean `memory`?
        FLAGS.feature-gates = 'kube:AllAlpha=true' => unknown feature gate
        VERSION = '1.35.0'; FLAGS.pod-infra-container-image = 'pause' => was removed in 1.35
        KUBELET.maxPods = 3000000000 => a whole number from
        KUBELET.authentication.webhook.cacheTtl = '1m' => did you mean `cacheTTL`?
        KUBELET.authentication.'webhook.enabled' = true => unknown key
        KUBELET.authentication.anonymous.enabled = 'false' => true or false
        KUBELET.clusterDNS = [10] => a string
        KUBELET.shutdownGracePeriodByPodPriority = [{ priorty = 1 }] => did you mean `priority`?
        KUBELET.evictionHard.'memory.availble' = '1Gi' => did you mean `memory.available`?
        KUBELET.evictionHard.'memory.available' = '1GB' => a quantity or a percentage
        KUBELET.evictionSoft.'memory.available' = '1Gi' => no grace period
        KUBELET.featureGates.CSIMigrationRBD = true => was removed in 1.31
        KUBELET.defaultPodSysctls.a = 'b' => unknown key
        VERSION = '1.31.4'; KUBELET.singleProcessOOMKill = true => was added in 1.32
        groups.control.kubelet.staticPodPath = '/srv/pods' => would not find the agent's pods
        ETCD.quota-backend-byte = 1 => did you mean `quota-backend-bytes`?
        ETCD.experimental-watch-progress-notify-interval = '5s' => nanoseconds
        ETCD.auto-compaction-retention = 1 => a string
        ETCD.auto-compaction-retention = '1' => without a mode
        ETCD.snapshot-count = -1 => 0 or more
        ETCD.heartbeat-interval = 500 => at least 5 times
        ETCD.log-level = 'verbose' => one of: debug
        ETCD.corrupt-check-time = 1 => was added in 3.6.0
        IMAGE = 'etcd:v3.7.1'; ETCD.experimental-corrupt-check-time = 1 => did you mean `corrupt-check-time`?
        IMAGE = 'quay.io/coreos/etcd:v3.5.9@sha256:00' => older than 3.5.10
        IMAGE = 'registry.k8s.io/etcd:3.5.21-0' => lacks etcdutl
        IMAGE = 'registry.k8s.io/etcd:3.6.4-0' => registry.k8s.io/etcd:v3.6.4
        cluster.service_cidr = '10.0.0.0/11' => too large for kubeadm
        cluster.pod_cidr = '10.0.0.0/25' => too small for kubeadm
        cluster.pod_cidr = '10.0.0.0/20'; groups.nodes.instances = 17 => for 16 nodes
        MANAGER.node-cidr-mask-size = 12; groups.nodes.instances = 3 => for 2 nodes
        VERSION = '1.30.3'; control_plane.managed = true => 1.31.0 and later";
    for (case, words) in cases(text) {
        let errors = load("", &config(case)).expect_err(case);
        assert!(
            errors.len() == 1 && errors[0].to_string().contains(words),
            "{case}: {errors:?}"
        );
        assert_eq!(load_on_node("", &config(case)).expect(case).tolerated, errors);
    }
}

#[test]
fn a_node_still_refuses_what_it_always_has() {
    let text = "
        KUBELET.maxpods = 58 => did you mean `maxPods`?
        KUBELET.'logging.format' = 'json' => unknown key
        KUBELET.maxPods = '58' => a whole number
        KUBELET.evictionHard.memory.available = '1Gi' => dots in quotes
        KUBELET.containerLogMaxSize = '5MB' => a quantity
        FLAGS.kubeconfig = '/a' => reserved
        API.secure-port = 1 => reserved
        ETCD.data-dir = '/a' => reserved";
    for (case, words) in cases(text) {
        let errors = load_on_node("", &config(case)).expect_err(case);
        assert!(
            errors.len() == 1 && errors[0].to_string().contains(words),
            "{case}: {errors:?}"
        );
        assert_eq!(load("", &config(case)), Err(errors));
    }
}

#[test]
fn what_may_work_is_a_warning() {
    let text = "
        VERSION = '1.99.0'; API.new-flag = 1 => unless kube-apiserver 1.99.0 has it
        VERSION = '1.99.0'; KUBELET.newField = 1 => unknown key `newField`
        VERSION = '1.99.0'; KUBELET.logging.newField = 1 => unknown key `newField`
        VERSION = '1.99.0'; KUBELET.featureGates.NewGate = true => unknown feature gate `NewGate`
        VERSION = '1.99.0'; KUBELET.evictionHard.'new.available' = '1' => unknown key `new.available`
        VERSION = '1.31.12'; KUBELET.featureGates.OrderedNamespaceDeletion = true => was added in
        VERSION = '1.27.3'; control_plane.managed = false; FLAGS.old-flag = 1 => unless kubelet 1.27.3 has it
        IMAGE = 'etcd:v3.5.99'; ETCD.new-key = 1 => unknown key `new-key`
        IMAGE = 'etcd:latest'; ETCD.new-key = 1 => unknown key `new-key`
        VERSION = '1.30.3' => 1.31.0 and later
        cni.mode = 'daemonset'; cluster.pod_cidr = '10.0.0.0/20'; groups.nodes.instances = 17 => for 16 nodes";
    for (case, words) in cases(text) {
        let warnings = load("", &config(case)).expect(case).warnings;
        assert!(
            warnings.len() == 1 && warnings[0].to_string().contains(words),
            "{case}: {warnings:?}"
        );
    }
}
