//! kubeadm's phases, by their effects.

use crate::State;
use agent_ports::{Content, paths};
use serde_json::{Value, json};

impl State {
    pub(crate) fn kubeadm(&mut self, instance: &str, words: &[&str], scratch: &str) -> Result<(), String> {
        let text = self
            .read_file(instance, paths::KUBEADM_CONFIG)?
            .ok_or("no such config")?
            .text();
        let config: Value = serde_json::from_str(text.split("---\n").nth(1).unwrap()).unwrap();
        let version = config["kubernetesVersion"].as_str().unwrap();
        let phase = words[2];
        if phase == "control-plane" {
            for (name, port) in [
                ("kube-apiserver", 6443),
                ("kube-controller-manager", 10257),
                ("kube-scheduler", 10259),
            ] {
                let container = json!({ "livenessProbe": { "httpGet": { "port": port, "path": "/healthz" } } });
                let mut spec = json!({ "containers": [container], "version": version });
                if port == 6443 {
                    spec["etcd"] = config["etcd"]["external"]["endpoints"].clone();
                    spec["volumes"] = json!([{ "hostPath": { "path": paths::ETCD_HOSTS, "type": "File" } }]);
                }
                self.write_file(
                    instance,
                    &format!("{scratch}/{name}.yaml"),
                    Content::private(json!({ "spec": spec }).to_string()),
                )?;
            }
            return Ok(());
        }
        self.serves_api(instance).then_some(()).ok_or("connection refused")?;
        self.cluster.kubeadm_runs.push(format!("{phase} {version}"));
        let (path, data) = match phase {
            "upload-config" => (
                "kube-system/configmaps/kubeadm-config",
                json!({ "ClusterConfiguration": format!("kubernetesVersion: {version}") }),
            ),
            "bootstrap-token" => (
                "kube-public/configmaps/cluster-info",
                json!({ "kubeconfig": "server: https://127.0.0.1:6443" }),
            ),
            // kube-proxy looks up the shared name as soon as it starts.
            _ => {
                return Ok(_ = self.finds_api(
                    instance,
                    &format!("https://{}", config["controlPlaneEndpoint"].as_str().unwrap()),
                ));
            }
        };
        self.cluster
            .objects
            .insert(format!("/api/v1/namespaces/{path}"), json!({ "data": data }));
        Ok(())
    }
}
