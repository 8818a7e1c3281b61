//! kubeadm's phases, by their effects.

use crate::State;
use agent_ports::{Content, paths};
use serde_json::{Value, json};

impl State {
    pub(crate) fn kubeadm(&mut self, instance: &str, words: &[&str], scratch: &str) -> Result<String, String> {
        let text = self
            .read_file(instance, paths::KUBEADM_CONFIG)?
            .ok_or("no such config")?
            .text();
        let config: Value = serde_json::from_str(text.split("---\n").nth(1).unwrap()).unwrap();
        let version = config["kubernetesVersion"].as_str().unwrap();
        let phase = words[2];
        if phase == "control-plane" {
            // kubernetes/kubernetes, pull request 126776.
            let folder = if version.starts_with("v1.31.") {
                format!("{scratch}/kubeadm-init-dryrun2718281828")
            } else {
                scratch.into()
            };
            for (name, section, port) in [
                ("kube-apiserver", "apiServer", 6443),
                ("kube-controller-manager", "controllerManager", 10257),
                ("kube-scheduler", "scheduler", 10259),
            ] {
                let container = json!({ "image": format!("{}/{name}:{version}", config["imageRepository"].as_str().unwrap()), "livenessProbe": { "httpGet": { "port": port, "path": "/healthz" } } });
                let mut spec = json!({ "containers": [container], "version": version, "given": config[section] });
                if port == 10257 {
                    let mut flags = config["controllerManager"]["extraArgs"].as_array().unwrap().iter();
                    let given = flags.find(|flag| flag["name"] == "cluster-signing-cert-file");
                    spec["signingFile"] = given.map_or(json!(paths::CLUSTER_CA), |flag| flag["value"].clone());
                }
                if port == 6443 {
                    spec["etcd"] = config["etcd"]["external"]["endpoints"].clone();
                    spec["volumes"] = json!([{ "hostPath": { "path": paths::ETCD_HOSTS, "type": "File" } }]);
                }
                self.write_file(
                    instance,
                    &format!("{folder}/{name}.yaml"),
                    Content::private(json!({ "spec": spec }).to_string()),
                )?;
            }
            return Ok(String::new());
        }
        if phase == "list" {
            return Ok(format!("k8s/coredns/coredns:{version}\nk8s/kube-proxy:{version}\n"));
        }
        let name = words[3];
        let container = json!({ "name": name, "image": format!("k8s/{name}:{version}") });
        let workload = json!({
            "apiVersion": "apps/v1",
            "kind": "Workload",
            "metadata": { "name": name, "uid": name, "managedFields": [{ "manager": "kubeadm" }] },
            "spec": { "template": { "spec": { "containers": [container] } } },
        });
        self.serves_api(instance).then_some(()).ok_or("connection refused")?;
        self.cluster.kubeadm_runs.push(format!("{phase} {version}"));
        if phase == "bootstrap-token" {
            for name in ["bootstrap", "certificate-rotation"] {
                let binding = format!("{}/kubeadm:node-autoapprove-{name}", crate::cluster::BINDINGS);
                self.cluster.objects.insert(binding, json!({}));
            }
        }
        let (path, data) = match phase {
            "upload-config" => (
                "kube-system/configmaps/kubeadm-config",
                json!({ "ClusterConfiguration": format!("kubernetesVersion: {version}") }),
            ),
            "bootstrap-token" => (
                "kube-public/configmaps/cluster-info",
                json!({ "kubeconfig": "server: https://127.0.0.1:6443" }),
            ),
            _ if name == "coredns" => {
                self.cluster.objects.insert(crate::cluster::COREDNS.into(), workload);
                ("kube-system/configmaps/coredns", json!({ "Corefile": "" }))
            }
            _ => {
                self.cluster.objects.insert(crate::cluster::KUBE_PROXY.into(), workload);
                // It looks up the shared name as soon as it starts.
                _ = self.finds_api(
                    instance,
                    &format!("https://{}", config["controlPlaneEndpoint"].as_str().unwrap()),
                );
                (
                    "kube-system/configmaps/kube-proxy",
                    json!({ "config.conf": "mode: ''\nclusterCIDR: 100.96.0.0/11" }),
                )
            }
        };
        self.cluster
            .objects
            .insert(format!("/api/v1/namespaces/{path}"), json!({ "data": data }));
        Ok(String::new())
    }
}
