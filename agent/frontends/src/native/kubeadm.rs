//! kubeadm's `ClusterConfiguration`, and the files that the control plane's pods read.

use super::api_policies::{self, ApiServer};
use super::control_plane::{dns_domain, image_repository};
use super::pod_flags::{Conflict, PodFlags, is_true};
use super::protections::STRONG_CIPHERS;
use super::schema::*;
use agent_model::file::File;
use agent_model::protections::{Protection, Protections};
use agent_model::secrets::Secrets;
use agent_model::text::sha256_hex;
use agent_model::values::Cidrs;
use agent_ports::paths;
use serde_json::{Value, json};
use std::collections::BTreeMap;

pub struct Setup {
    /// All but `etcd`, which only the running node knows.
    pub configuration: Value,
    /// The group's files, and those for the pods.
    pub files: Vec<File>,
    /// Each with its flag's table under `[control_plane]`.
    pub conflicts: Vec<(&'static str, Conflict)>,
}

/// `files` are those that the group puts on the node.
pub fn setup(config: &ClusterConfig, mut files: Vec<File>, on: &Protections, secrets: &Secrets) -> Setup {
    let given = &config.control_plane;
    files.extend(given.files.iter().map(|(path, file)| file.at(path, secrets)));
    let mut pods = [
        PodFlags::new("api_server_flags", &given.api_server_flags),
        PodFlags::new("controller_manager_flags", &given.controller_manager_flags),
        PodFlags::new("scheduler_flags", &given.scheduler_flags),
    ];
    // By the flags as given: a file whose contents move into another is not left without a pod by that.
    let for_pods = Vec::from_iter(files.iter().filter(|file| is_for_pods(config, file)));
    let is_unnamed = |file: &&&File| pods.iter().all(|pod| !named_by(pod, &for_pods).contains(file));
    let unnamed = Vec::from_iter(for_pods.iter().filter(is_unnamed).map(|file| file.path.clone()));

    let [api_server, controller_manager, _] = &mut pods;
    // The controller manager exits if this file has more than one certificate, as ca.crt may.
    controller_manager.set_unless_given("cluster-signing-cert-file", paths::SIGNING_CERTIFICATE);
    let mut api_server = ApiServer {
        flags: api_server,
        files: &mut files,
        version: config.cluster.kubernetes_version,
    };
    api_server.protect(on);
    if on.contains(&Protection::ControlPlaneHardening) {
        pods.iter_mut().for_each(harden);
    }

    let for_pods = Vec::from_iter(files.iter().filter(|file| is_for_pods(config, file)));
    let components = pods.each_ref().map(|pod| {
        let mut mounted = named_by(pod, &for_pods);
        mounted.extend(for_pods.iter().filter(|file| unnamed.contains(&file.path)));
        component(config, pod, &mounted)
    });
    let conflicts = pods
        .iter()
        .flat_map(|pod| pod.conflicts.iter().map(|conflict| (pod.key, conflict.clone())));
    Setup {
        configuration: cluster_configuration(config, components),
        conflicts: conflicts.collect(),
        files,
    }
}

fn harden(pod: &mut PodFlags) {
    let protection = Protection::ControlPlaneHardening;
    pod.set_for(protection, "profiling", "false", is_true);
    let is_old = |version: &str| ["VersionTLS10", "VersionTLS11"].contains(&version);
    pod.set_for(protection, "tls-min-version", "VersionTLS12", is_old);
    pod.set_unless_given("tls-cipher-suites", &STRONG_CIPHERS.join(","));
}

fn is_for_pods(config: &ClusterConfig, file: &File) -> bool {
    let own = [
        api_policies::AUDIT_POLICY,
        api_policies::ADMISSION,
        api_policies::AUTHENTICATION,
    ];
    own.contains(&&*file.path) || config.control_plane.files.keys().any(|path| **path == *file.path)
}

/// The files that the pod's flags name, those that these name in turn, and so on.
fn named_by<'a>(pod: &PodFlags, files: &[&'a File]) -> Vec<&'a File> {
    let mut named = Vec::new();
    let mut texts = Vec::from_iter(pod.iter().map(|(_, value)| value.to_owned()));
    while let Some(text) = texts.pop() {
        let words = || text.split(|letter: char| letter.is_whitespace() || "\"',:=[]{}".contains(letter));
        for &file in files {
            // One file may name another by a path from its own folder.
            let is_named =
                |word: &str| word == file.path || file.path.ends_with(&format!("/{}", word.trim_start_matches("./")));
            if words().filter(|word| word.contains(['.', '/'])).any(is_named) && !named.contains(&file) {
                named.push(file);
                texts.push(file.content.text());
            }
        }
    }
    named
}

/// The host's folder for an audit log, unless the pod must not be given that.
pub fn audit_folder(log: &str) -> Option<String> {
    let log = paths::normalised(log);
    let (folder, _) = log.rsplit_once('/')?;
    folder.starts_with("/var/log/").then(|| folder.into())
}

fn mount(name: &str, on_host: &str, in_pod: &str, kind: &str) -> Value {
    json!({ "name": name, "hostPath": on_host, "mountPath": in_pod, "readOnly": kind == "File", "pathType": kind })
}

/// The API server calls identity providers and webhooks, which may be outside the VPC.
fn environment(config: &ClusterConfig, pod: &PodFlags) -> BTreeMap<String, String> {
    let mut variables = BTreeMap::new();
    // Whoever may read pods can read these variables, so they never get a proxy's password.
    let proxy = super::extras::proxy(config).filter(|proxy| !proxy.url.expose().contains('@'));
    if let Some(proxy) = proxy.filter(|_| pod.key == "api_server_flags") {
        // etcd's members have names in the cluster's domain.
        let exceptions = format!("{},.{}", proxy.exceptions.join(","), config.cluster.name);
        variables.extend([
            ("HTTPS_PROXY".into(), proxy.url.expose().into()),
            ("NO_PROXY".into(), exceptions),
        ]);
    }
    let given = config.control_plane.env.iter();
    variables.extend(given.map(|(name, value)| (name.to_string(), value.0.clone())));
    variables
}

fn component(config: &ClusterConfig, pod: &PodFlags, files: &[&File]) -> Value {
    // In a container's command, kubelet expands $(NAME) and takes $$ for one $.
    let flags = pod
        .iter()
        .map(|(name, value)| json!({ "name": name, "value": value.replace('$', "$$") }));
    let mut mounts = Vec::new();
    if pod.key == "api_server_flags" {
        mounts.push(mount("hosts", paths::ETCD_HOSTS, "/etc/hosts", "File"));
    }
    if let Some(folder) = pod.get("audit-log-path").and_then(audit_folder) {
        mounts.push(mount("audit-log", &folder, &folder, "DirectoryOrCreate"));
    }
    for File { path, .. } in files {
        mounts.push(mount(&format!("file-{:.12}", sha256_hex(path)), path, path, "File"));
    }
    for Mount { path, writable } in &config.control_plane.mounts {
        let mut folder = mount(
            &format!("folder-{:.12}", sha256_hex(&**path)),
            path,
            path,
            "DirectoryOrCreate",
        );
        folder["readOnly"] = (!writable).into();
        mounts.push(folder);
    }
    let mut variables = environment(config, pod);
    let mut component = json!({ "extraArgs": Vec::from_iter(flags) });
    if !mounts.is_empty() {
        component["extraVolumes"] = mounts.into();
    }
    if !files.is_empty() {
        // A pod goes on seeing a file that has been replaced, so a new digest restarts it.
        let digest = sha256_hex(String::from_iter(
            files.iter().map(|file| sha256_hex(&file.content.bytes)),
        ));
        variables.insert("BOOTSTRAP_AGENT_FILES".into(), format!("{digest:.16}"));
    }
    if !variables.is_empty() {
        let variable = |(name, value): (&String, &String)| json!({ "name": name, "value": value.replace('$', "$$") });
        component["extraEnvs"] = variables.iter().map(variable).collect();
    }
    component
}

/// Left to itself, kubeadm drops the folder `coredns` for any repository but its own, and a mirror has no such image.
fn coredns_repository(cluster: &Cluster) -> String {
    match &cluster.coredns_repository {
        Some(given) => given.to_string(),
        None => format!("{}/coredns", image_repository(cluster)),
    }
}

fn cluster_configuration(config: &ClusterConfig, [mut api_server, controller_manager, scheduler]: [Value; 3]) -> Value {
    let cluster = &config.cluster;
    let ranges = |cidrs: &Cidrs| Vec::from_iter(cidrs.iter().map(|range| range.to_string())).join(",");
    let (host, port) = cluster.api_endpoint.host_and_port();
    let endpoint = if host.contains(':') {
        format!("[{host}]:{port}")
    } else {
        format!("{host}:{port}")
    };
    api_server["certSANs"] = json!(config.control_plane.extra_names);
    json!({
        "apiVersion": "kubeadm.k8s.io/v1beta4",
        "kind": "ClusterConfiguration",
        "clusterName": cluster.name,
        "kubernetesVersion": format!("v{}", cluster.kubernetes_version),
        "controlPlaneEndpoint": endpoint,
        "imageRepository": image_repository(cluster),
        "dns": { "imageRepository": coredns_repository(cluster) },
        "networking": {
            "serviceSubnet": ranges(&cluster.service_cidr),
            "podSubnet": cluster.pod_cidr.as_ref().map(ranges).unwrap_or_default(),
            "dnsDomain": dns_domain(cluster),
        },
        "apiServer": api_server,
        "controllerManager": controller_manager,
        "scheduler": scheduler,
    })
}
