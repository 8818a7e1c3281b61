//! What the protections make of a config.

use super::{PlanOptions, describe, load};
use crate::boot_config::BootConfig;
use agent_model::json::{items, text};
use agent_model::plan::{Instance, NodePlan};
use agent_model::protections::Protection;
use agent_ports::Resources;
use serde_json::{Value, json};

const CLUSTER: &str = r#"
    version = 1
    cni.mode = "bridge"
    etcd.main.members = ["a"]
    groups.control.role = "control-plane"
    groups.nodes.role = "worker"
    cluster.name = "prod.example.com"
    cluster.kubernetes_version = "1.34.3"
    cluster.api_endpoint = "https://lb.example.com"
    cluster.service_cidr = "100.64.0.0/13"
    cluster.pod_cidr = "100.96.0.0/11"
"#;

fn plan(group: &str, more: &str) -> NodePlan {
    let config = load("cluster.toml", format!("{CLUSTER}{more}").as_bytes())
        .unwrap()
        .config;
    let boot = format!("store = 's3://state'\ngroup = '{group}'");
    let instance = Instance {
        id: "i-0123456789abcdef0".parse().unwrap(),
        instance_type: None,
        region: "us-west-2".into(),
        zone: "us-west-2a".into(),
        ipv4: Some([10, 0, 0, 1].into()),
        ipv6: None,
        public_ipv4: None,
        account: None,
        vpc: None,
        role: None,
    };
    let options = PlanOptions {
        key_generation: 0,
        secrets: Default::default(),
        managed: group == "control",
        network: None,
        has_resource_name: false,
        protections: Protection::ALL.into(),
    };
    let resources = Resources {
        cpus: 2,
        memory_mib: 4096,
    };
    describe(
        &config,
        &BootConfig::parse("agent.toml", boot.as_bytes()).unwrap(),
        &instance,
        resources,
        &options,
    )
    .unwrap()
}

fn component<'a>(node: &'a NodePlan, name: &str) -> &'a Value {
    &node.control_plane.as_ref().unwrap().kubeadm[name]
}

fn api_flag(node: &NodePlan, name: &str) -> Vec<String> {
    let flags = items(&component(node, "apiServer")["extraArgs"]).filter(|flag| flag["name"] == name);
    flags.map(|flag| text(&flag["value"]).into()).collect()
}

/// The file that a flag of the API server names.
fn document(node: &NodePlan, flag: &str) -> Value {
    let path = api_flag(node, flag).remove(0);
    let file = node.machine.extras.files.iter().find(|file| file.path == path).unwrap();
    serde_json::from_slice(&file.content.bytes).unwrap()
}

#[test]
fn what_would_undo_a_protection_is_refused_until_its_key_turns_it_off() {
    let api = |flag: &str| format!("control_plane.api_server_flags.{flag}");
    for (line, key) in [
        (api("disable-admission-plugins = 'PodSecurity'"), Some("pod_security")),
        (
            api("disable-admission-plugins = 'ValidatingAdmissionPolicy'"),
            Some("network_policy_guard"),
        ),
        (
            api("encryption-provider-config = '/etc/ssl/certs/kms.yaml'"),
            Some("secrets_encryption"),
        ),
        (api("audit-log-path = ''"), Some("audit_log")),
        (api("audit-log-maxbackup = 0"), Some("audit_log")),
        (api("anonymous-auth = true"), Some("limited_anonymous")),
        (
            api("authentication-config = '/etc/ssl/certs/login.yaml'"),
            Some("limited_anonymous"),
        ),
        (
            api("service-account-extend-token-expiration = true"),
            Some("short_tokens"),
        ),
        (api("disable-admission-plugins = 'NodeRestriction'"), None),
        (api("authorization-mode = 'RBAC'"), None),
        (api("enable-bootstrap-token-auth = true"), None),
        (
            "control_plane.scheduler_flags.profiling = true".into(),
            Some("control_plane_hardening"),
        ),
        (
            "groups.nodes.kubelet.seccompDefault = false".into(),
            Some("kubelet_hardening"),
        ),
        (
            "groups.nodes.kubelet.authentication.anonymous.enabled = true".into(),
            Some("kubelet_hardening"),
        ),
        (
            "groups.nodes.kubelet_flags.pod-max-pids = -1".into(),
            Some("kubelet_hardening"),
        ),
        (
            "groups.nodes.sysctls.'kernel.panic' = 0".into(),
            Some("kubelet_hardening"),
        ),
        ("groups.nodes.kubelet.serverTLSBootstrap = true".into(), None),
        (
            "etcd.main.settings.experimental-initial-corrupt-check = false".into(),
            Some("etcd_corruption_check"),
        ),
    ] {
        let refused = load("cluster.toml", format!("{CLUSTER}{line}").as_bytes()).unwrap_err();
        let refusal = refused[0].to_string();
        assert!(refusal.contains("conflicts with the protection"), "{line}: {refusal}");
        if let Some(key) = key {
            assert!(refusal.contains(&format!("`{key} = false`")), "{refusal}");
            plan("control", &format!("{line}\nprotections.{key} = false"));
        }
    }
}

#[test]
fn settings_add_to_the_safe_defaults() {
    let node = plan(
        "control",
        "control_plane.api_server_flags.enable-admission-plugins = 'AlwaysPullImages'
         groups.control.taints = ['cilium=true:NoExecute']
         groups.control.kubelet.evictionHard.'memory.available' = '1Gi'
         groups.control.kubelet_flags.eviction-hard = 'nodefs.available<1%'",
    );
    assert_eq!(
        api_flag(&node, "enable-admission-plugins"),
        ["NodeRestriction,AlwaysPullImages"]
    );
    let kubelet = &node.kubelet;
    let taints = Vec::from_iter(items(&kubelet.config["registerWithTaints"]).map(|taint| text(&taint["key"])));
    assert_eq!(taints, ["node-role.kubernetes.io/control-plane", "cilium"]);
    let evictions = &kubelet.config["evictionHard"];
    assert_eq!(
        [&evictions["memory.available"], &evictions["nodefs.available"]],
        ["1Gi", "10%"]
    );
    let flag = &kubelet.flags["eviction-hard"];
    assert!(
        flag.contains("memory.available<100Mi") && flag.matches("nodefs.available").count() == 1,
        "{flag}"
    );
}

#[test]
fn the_control_plane_taint_goes_only_where_the_config_says_so() {
    let taints = |more| items(&plan("control", more).kubelet.config["registerWithTaints"]).count();
    assert_eq!(taints(""), 1);
    assert_eq!(taints("groups.control.taints = []"), 0);
    assert_eq!(
        taints("protections.control_plane_taint = false\ngroups.control.taints = ['a=b:NoSchedule']"),
        1
    );
    assert_eq!(
        taints("groups.control.taints = ['node-role.kubernetes.io/control-plane:NoSchedule']"),
        1
    );
}

#[test]
fn anonymous_access_is_limited_in_the_users_own_file() {
    let node = plan(
        "control",
        "control_plane.api_server_flags.authentication-config = '/etc/login.yaml'
         control_plane.files.'/etc/login.yaml'.content = '''
           jwt: [{issuer: {url: https://login.example.com}}]
           anonymous: {enabled: true, conditions: [{path: /openid/v1/jwks}]}'''",
    );
    assert_eq!(api_flag(&node, "authentication-config"), ["/etc/login.yaml"]);
    let merged = document(&node, "authentication-config");
    assert_eq!(merged["jwt"][0]["issuer"]["url"], "https://login.example.com");
    let open = Vec::from_iter(items(&merged["anonymous"]["conditions"]).map(|condition| text(&condition["path"])));
    assert_eq!(open, ["/openid/v1/jwks", "/healthz", "/livez", "/readyz"]);
}

#[test]
fn oidc_flags_give_the_same_user_names_from_a_file() {
    for (flags, username) in [
        ("", json!({ "claim": "sub", "prefix": "https://id.example.com#" })),
        (
            "oidc-username-claim = 'email'",
            json!({ "claim": "email", "prefix": "" }),
        ),
        ("oidc-username-prefix = '-'", json!({ "claim": "sub", "prefix": "" })),
        (
            "oidc-username-prefix = 'id:'",
            json!({ "claim": "sub", "prefix": "id:" }),
        ),
    ] {
        let issuer = "oidc-issuer-url = 'https://id.example.com'\noidc-client-id = 'prod'";
        let node = plan(
            "control",
            &format!("[control_plane.api_server_flags]\n{issuer}\n{flags}"),
        );
        assert!(!component(&node, "apiServer").to_string().contains("oidc-"));
        let entry = &document(&node, "authentication-config")["jwt"][0];
        assert_eq!(entry["claimMappings"], json!({ "username": username }));
    }
}

#[test]
fn a_file_is_mounted_in_the_pods_that_use_it() {
    let node = plan(
        "control",
        "[control_plane]
         api_server_flags.admission-control-config-file = '/etc/a/admission.yaml'
         files.'/etc/a/admission.yaml'.content = 'plugins: [{name: EventRateLimit, path: limits.yaml}]'
         files.'/etc/a/limits.yaml'.content = ''
         files.'/etc/a/unnamed.pem'.content = ''",
    );
    let mounted = |name| {
        let paths = items(&component(&node, name)["extraVolumes"]).map(|mount| text(&mount["mountPath"]));
        Vec::from_iter(paths.filter_map(|path| path.strip_prefix("/etc/a/")))
    };
    assert_eq!(mounted("apiServer"), ["admission.yaml", "limits.yaml", "unnamed.pem"]);
    assert_eq!(mounted("scheduler"), ["unnamed.pem"]);
    assert_eq!(
        document(&node, "admission-control-config-file")["plugins"][1]["name"],
        "PodSecurity"
    );
}

#[test]
fn etcd_is_told_to_check_in_the_words_of_its_version() {
    let settings = |more| plan("control", more).etcd_clusters()[0].settings.clone();
    assert_eq!(settings("")["experimental-initial-corrupt-check"], true);
    let newer = settings("etcd.main.image = 'registry.k8s.io/etcd:v3.6.5'");
    let gates = "InitialCorruptCheck=true,CompactHashCheck=true";
    assert_eq!(
        newer,
        json!({ "feature-gates": gates, "watch-progress-notify-interval": 5_000_000_000_u64 })
    );
}

#[test]
fn the_pods_get_folders_variables_and_a_proxy_that_has_no_password() {
    let more = "control_plane.mounts = [{ path = '/run/kms', writable = true }]
        control_plane.env.GREETING = '$(HOME)'
        control_plane.api_server_flags.egress-selector-config-file = '/run/kms/egress.yaml'
        proxy.url = 'http://proxy.example.com:3128'";
    let variable = |node: &NodePlan, pod: &str, name: &str| {
        let found = items(&component(node, pod)["extraEnvs"]).find(|variable| variable["name"] == name);
        found.map(|variable| text(&variable["value"]).to_owned())
    };
    let node = plan("control", more);
    let mut mounts = items(&component(&node, "apiServer")["extraVolumes"]);
    assert!(mounts.any(|mount| mount["hostPath"] == "/run/kms" && mount["readOnly"] == false));
    assert_eq!(variable(&node, "scheduler", "GREETING").unwrap(), "$$(HOME)");
    assert!(
        variable(&node, "apiServer", "NO_PROXY")
            .unwrap()
            .ends_with(",.prod.example.com")
    );
    let with_password = plan("control", &more.replace("://", "://me:hunter2@"));
    assert_eq!(variable(&with_password, "apiServer", "HTTPS_PROXY"), None);
}
