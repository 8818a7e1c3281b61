use crate::agent;
use agent_sim::example::CONFIG;

fn edited(from: &str, to: &str) -> String {
    assert!(CONFIG.contains(from), "{from}");
    CONFIG.replacen(from, to, 1)
}

#[test]
fn an_error_gives_file_line_key_and_suggestion() {
    for (from, to, line, key, suggestion) in [
        (
            "role = \"worker\"",
            "rol = \"worker\"",
            29,
            "groups.nodes.rol",
            "did you mean `role`?",
        ),
        (
            "role = \"worker\"",
            "role = \"wroker\"",
            29,
            "groups.nodes.role",
            "did you mean `worker`?",
        ),
        ("role = \"worker\"", "", 28, "groups.nodes", "add `role`"),
        ("[dns]", "[dsn]", 11, "dsn", "`dns`"),
        (
            "\"1.34.3\"",
            "1.34",
            6,
            "cluster.kubernetes_version",
            "put the value in quotes",
        ),
        (
            "\"1.34.3\"",
            "\"1.34\"",
            6,
            "cluster.kubernetes_version",
            "all three numbers",
        ),
        ("https://api", "http://api", 7, "cluster.api_endpoint", "https://"),
        (
            "100.96.0.0/11",
            "100.96.0.1/11",
            9,
            "cluster.pod_cidr",
            "did you mean \"100.96.0.0/11\"?",
        ),
        (
            "100.96.0.0/11",
            "100.64.0.0/10",
            9,
            "cluster.pod_cidr",
            "separate ranges",
        ),
        (
            "team =",
            "\"node-role.kubernetes.io/control-plane\" =",
            30,
            "groups.nodes.labels.node-role.kubernetes.io/control-plane",
            "remove it",
        ),
        (
            "team =",
            "example.com =",
            30,
            "groups.nodes.labels.example",
            "dots in quotes",
        ),
        (
            "labels = {",
            "taints = [\"a=b\"]\nlabels = {",
            30,
            "groups.nodes.taints",
            "key=value:Effect",
        ),
        (
            "maxPods = 58",
            "maxpods = 58",
            33,
            "groups.nodes.kubelet.maxpods",
            "did you mean `maxPods`?",
        ),
        (
            "maxPods = 58",
            "maxPods = \"58\"",
            33,
            "groups.nodes.kubelet.maxPods",
            "a whole number",
        ),
        ("\"bridge\"", "\"conflist\"", 15, "cni.mode", "add conflist"),
        (
            "[\"a\", \"b\", \"c\"]",
            "[\"a\", \"b\", \"c\", \"A\"]",
            19,
            "etcd.main.members",
            "distinct",
        ),
        ("[etcd.main]", "[etcd.first]", 18, "etcd", "[etcd.main]"),
        (
            "maxPods = 58",
            "imageMaximumGCAge = \"7d\"",
            33,
            "groups.nodes.kubelet.imageMaximumGCAge",
            "hours",
        ),
        (
            "maxPods = 58",
            "kubeReserved.memory = \"1GB\"",
            33,
            "groups.nodes.kubelet.kubeReserved",
            "1Gi",
        ),
        (
            "maxPods = 58",
            "taints = []",
            33,
            "groups.nodes.kubelet.taints",
            "move it up",
        ),
        (
            "labels = {",
            "kubelet_flags.network-plugin = \"cni\"\nlabels = {",
            30,
            "groups.nodes.kubelet_flags.network-plugin",
            "remove",
        ),
        (
            "[cni]",
            "[containerd.config.plugins.io.containerd]\n[cni]",
            14,
            "containerd.config.plugins.io",
            "in quotes",
        ),
        ("100.64.0.0/13", "fd00::/108", 9, "cluster.pod_cidr", "each family"),
        (
            "version = 1",
            "version = 2",
            2,
            "version",
            "the agent is the stale side",
        ),
    ] {
        let ran = agent(&["check", "--json", "-"], edited(from, to));
        let error = &ran.json()["errors"][0];
        assert_eq!(
            (ran.code, &error["file"], &error["line"], &error["key"]),
            (1, &"-".into(), &line.into(), &key.into()),
            "{error}"
        );
        assert!(error["suggestion"].as_str().unwrap().contains(suggestion), "{error}");
    }
}

#[test]
fn what_a_program_would_refuse_or_ignore_is_an_error_with_its_line() {
    for (added, key, words) in [
        (
            "[control_plane.api_server_flags]\noidc-clientid = \"a\"",
            "control_plane.api_server_flags.oidc-clientid",
            "unknown flag `oidc-clientid`; did you mean `oidc-client-id`?",
        ),
        (
            "[control_plane.api_server_flags]\ncloud-provider = \"external\"",
            "control_plane.api_server_flags.cloud-provider",
            "removed in 1.33",
        ),
        (
            "[control_plane.api_server_flags]\naudit-policy-file = \"/etc/kubernetes/audit.yaml\"",
            "control_plane.api_server_flags.audit-policy-file",
            "cannot see /etc/kubernetes/audit.yaml",
        ),
        (
            "[etcd.main.settings]\nquota-backend-bytes = \"8Gi\"",
            "etcd.main.settings.quota-backend-bytes",
            "write a whole number",
        ),
        (
            "[groups.nodes.kubelet.evictionHard]\n\"memory.availble\" = \"1Gi\"",
            "groups.nodes.kubelet.evictionHard.memory.availble",
            "did you mean `memory.available`?",
        ),
    ] {
        let config = format!("{CONFIG}{added}\n");
        let ran = agent(&["check", "--json", "-"], &config);
        let error = &ran.json()["errors"][0];
        assert_eq!(
            (ran.code, &error["line"], &error["key"]),
            (1, &config.lines().count().into(), &key.into()),
            "{error}"
        );
        let [message, suggestion] = ["message", "suggestion"].map(|part| error[part].as_str().unwrap());
        assert!(format!("{message}; {suggestion}").contains(words), "{error}");
    }
}

#[test]
fn a_syntax_error_gives_its_line_and_advice() {
    for (to, advice) in [
        ("mode = “bridge”", "curly quotes"),
        ("mode: bridge", "not YAML"),
        ("mode = \"bridge", "quotes"),
    ] {
        let ran = agent(&["check", "-"], edited("mode = \"bridge\"", to));
        assert!(
            ran.code == 1 && ran.err.starts_with("error: -:15:") && ran.err.contains(advice),
            "{}",
            ran.err
        );
    }
}

#[test]
fn warnings_fail_only_with_strict() {
    for (config, warning) in [
        (
            edited("instances = 3", "instances = 4"),
            "4 instances for 3 etcd members",
        ),
        (
            CONFIG.replace(", \"c\"", "").replace("instances = 3", ""),
            "use an odd number",
        ),
        (
            edited("zone = \"demo.example.com\"", "zone = \"example.net\""),
            "outside the zone example.net",
        ),
        (edited("1.34.3", "1.11.6"), "too old"),
        (
            edited("1.34.3", "1.30.3"),
            "control planes of Kubernetes 1.31.0 and later",
        ),
        (
            edited("1.34.3", "1.99.0") + "[control_plane.scheduler_flags]\nnew-flag = 1\n",
            "unknown flag `new-flag`",
        ),
    ] {
        let (lenient, strict) = (
            agent(&["check", "-"], &config),
            agent(&["check", "--strict", "-"], &config),
        );
        assert!(
            (lenient.code, strict.code) == (0, 1) && lenient.err.contains(warning),
            "{}",
            lenient.err
        );
    }
    assert_eq!(agent(&["check", "--strict", "examples/cluster.toml"], "").code, 0);
}

#[test]
fn a_missing_file_and_a_huge_one_are_refused_by_name() {
    assert!(
        agent(&["check", "no-such.toml"], "")
            .err
            .contains("cannot read no-such.toml")
    );
    assert!(
        agent(&["check", "-"], "#".repeat(2 << 20))
            .err
            .contains("limit of 1 MiB")
    );
    assert_eq!(
        agent(&["check", "-"], format!("version = 1\nx = {}", "[".repeat(100_000))).code,
        1
    );
}

#[test]
fn a_key_that_nothing_reads_is_a_warning() {
    let unmanaged = format!("{CONFIG}\n[control_plane]\nmanaged = false\n");
    let etcd_group = format!("{CONFIG}\n[groups.store]\nrole = \"etcd\"\n");
    for (config, key) in [
        (format!("{unmanaged}api_server_flags.v = \"2\"\n"), "control_plane"),
        (format!("{unmanaged}[backups]\nkeep = 3\n"), "backups"),
        (
            unmanaged.replacen("[etcd.main]", "[etcd.main]\nimage = \"example.com/etcd:1\"", 1),
            "etcd.main",
        ),
        (format!("{etcd_group}labels.team = \"db\"\n"), "groups.store.labels"),
    ] {
        let report = agent(&["check", "--json", "-"], config).json();
        assert!(
            report["warnings"]
                .as_array()
                .unwrap()
                .iter()
                .any(|warning| warning["key"] == key),
            "{key}: {report}"
        );
    }
    assert_eq!(
        agent(&["check", "--json", "-"], unmanaged).json()["warnings"],
        serde_json::json!([])
    );
}
