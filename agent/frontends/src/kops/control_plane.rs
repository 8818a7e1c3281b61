//! What a control-plane node runs beside the API server and etcd.

use super::keys::{self, CLUSTER_CA};
use super::pod::Pod;
use super::{CA_FILE, Done, Draft, flags};
use crate::fields::Fields;
use crate::machine_facts::Login;
use agent_model::pki::Holder;
use agent_model::yaml;
use agent_ports::Content;
use serde_json::json;

/// The user that kops-controller's image runs as.
const CONTROLLER_USER: u32 = 10011;
const ADMIN_KUBECONFIG: &str = "/var/lib/kubectl/kubeconfig";

impl Draft<'_> {
    pub(super) fn control_plane(&mut self) -> Done {
        self.cloud_config();
        if self.has_api_server() {
            let domain = self.api_server()?;
            self.admin_kubeconfigs()?;
            if self.is_control_plane() {
                let mut config = self.config.section("ControlPlaneConfig");
                self.controller_manager(config.section("KubeControllerManager"), &domain)?;
                self.scheduler(config.section("KubeScheduler"), &domain)?;
                self.done_with(config);
                self.kops_controller()?;
                self.channels()?;
                return self.etcd();
            }
        }
        // kOps writes some of these for every role, and nodeup reads them only above.
        self.config.ignore(&[
            "APIServerConfig",
            "ApiserverAdditionalIPs",
            "ControlPlaneConfig",
            "EtcdClusterNames",
        ]);
        self.config.ignore(&["channels", "etcdManifests"]);
        Ok(())
    }

    /// Writes a kubeconfig for root, and for the account with which people log in.
    fn admin_kubeconfigs(&mut self) -> Done {
        let admin = || keys::client("kubecfg", Some("system:masters"));
        self.kubeconfig("kubecfg", admin(), ADMIN_KUBECONFIG, None)?;
        self.must_exist.push("d /root/.kube 0700".into());
        self.must_exist
            .push(format!("L /root/.kube/config - - - - {ADMIN_KUBECONFIG}"));
        let Some(Login { user_id, home }) = &self.inputs.facts.login else {
            return Ok(());
        };
        // Root writes nothing in the user's own directory, where a link could lead anywhere.
        let path = format!("{ADMIN_KUBECONFIG}-{user_id}");
        self.must_exist.push(format!("d {home}/.kube 0700 {user_id}"));
        self.must_exist.push(format!("L {home}/.kube/config - - - - {path}"));
        self.kubeconfig("kubecfg", admin(), &path, Some(*user_id))
    }

    fn cloud_config(&mut self) {
        let keys = [
            ("disableSecurityGroupIngress", "DisableSecurityGroupIngress"),
            ("elbSecurityGroup", "ElbSecurityGroup"),
            ("nlbSecurityGroupMode", "NLBSecurityGroupMode"),
            ("nodeIPFamilies", "NodeIPFamilies"),
        ];
        let mut text = String::from("[global]\n");
        for (key, name) in keys {
            let values = self.config.take_list(key);
            text.extend(
                values
                    .iter()
                    .map(|value| format!("{name} = {}\n", flags::word(value).replace(char::is_control, " "))),
            );
        }
        if self.has_api_server() {
            self.file("/etc/kubernetes/cloud.config", Content::public(text));
        }
    }

    /// A pod that serves its health and metrics, and has a kubeconfig in `/var/lib/<name>`.
    fn controller(
        &mut self,
        name: &'static str,
        settings: &mut Fields,
        domain: &str,
        port: u16,
    ) -> Result<Pod, String> {
        if !settings.has("tlsCertFile") {
            let stem = format!("/srv/kubernetes/{name}/server");
            let subject = keys::server(name, [format!("{name}.kube-system.svc.{domain}")]);
            self.certificate(name, CLUSTER_CA, subject, Holder::pair(&stem))?;
            settings.set("tlsCertFile", format!("{stem}.crt"));
            settings.set("tlsPrivateKeyFile", format!("{stem}.key"));
        }
        let kubeconfig = format!("/var/lib/{name}/kubeconfig");
        self.kubeconfig(name, keys::client(&format!("system:{name}"), None), &kubeconfig, None)?;
        let mut pod = self.begin_pod(name, settings, "100m");
        let mut election = settings.section("leaderElection");
        pod.probe_health(port);
        pod.flags = flags::take(&mut election, flags::LEADER_ELECTION);
        pod.flags
            .extend(["authentication", "authorization"].map(|purpose| format!("--{purpose}-kubeconfig={kubeconfig}")));
        self.done_with(election);
        Ok(pod)
    }

    fn controller_manager(&mut self, mut settings: Fields, domain: &str) -> Done {
        const FOLDER: &str = "/srv/kubernetes/kube-controller-manager";
        let mut pod = self.controller("kube-controller-manager", &mut settings, domain, 10257)?;
        self.copy_key(CLUSTER_CA, &format!("{FOLDER}/ca"), true, None)?;
        self.copy_key("service-account", &format!("{FOLDER}/service-account"), false, None)?;
        settings.set("rootCAFile", CA_FILE);
        settings.set("serviceAccountPrivateKeyFile", format!("{FOLDER}/service-account.key"));
        pod.flags.extend(flags::take(&mut settings, flags::CONTROLLER_MANAGER));
        pod.flags.extend([
            "--kubeconfig=/var/lib/kube-controller-manager/kubeconfig".into(),
            format!("--cluster-signing-cert-file={FOLDER}/ca.crt"),
            format!("--cluster-signing-key-file={FOLDER}/ca.key"),
            format!("--flex-volume-plugin-dir={}", self.volume_plugins),
        ]);
        pod.mount_trust_stores()
            .mount("cabundle", CA_FILE)
            .mount("srvkcm", FOLDER);
        pod.mount("varlibkcm", "/var/lib/kube-controller-manager")
            .mount_writable("volplugins", &self.volume_plugins);
        self.add_pod(pod);
        self.done_with(settings);
        Ok(())
    }

    fn scheduler(&mut self, mut settings: Fields, domain: &str) -> Done {
        const CONFIG: &str = "/var/lib/kube-scheduler/config.yaml";
        let mut pod = self.controller("kube-scheduler", &mut settings, domain, 10259)?;
        settings.set_unless_given("logLevel", 0);
        pod.flags.extend(flags::take(&mut settings, flags::SCHEDULER));
        pod.flags.push(format!("--config={CONFIG}"));
        pod.flags.extend(
            ["tolerate-lookup-failure", "skip-lookup"].map(|option| format!("--authentication-{option}=false")),
        );
        let most_volumes = settings.take("maxPersistentVolumes");
        pod.environment
            .extend(most_volumes.map(|limit| json!({ "name": "KUBE_MAX_PD_VOLS", "value": flags::word(&limit) })));
        pod.mount("varlibkubescheduler", "/var/lib/kube-scheduler")
            .mount("srvscheduler", "/srv/kubernetes/kube-scheduler");
        self.add_pod(pod);

        // kOps usually gives this as a file asset, which then stays.
        let mut connection = json!({ "kubeconfig": "/var/lib/kube-scheduler/kubeconfig" });
        let rate = settings
            .take("qps")
            .and_then(|qps| flags::decimal(&flags::word(&qps)).parse::<f64>().ok());
        if let Some(rate) = rate {
            connection["qps"] = rate.into();
        }
        if let Some(burst) = settings.take("burst") {
            connection["burst"] = burst;
        }
        let config = json!({ "apiVersion": "kubescheduler.config.k8s.io/v1", "kind": "KubeSchedulerConfiguration", "clientConnection": connection });
        self.file(CONFIG, Content::new(yaml::write(&config), 0o400));
        self.done_with(settings);
        Ok(())
    }

    /// Adds the files that kops-controller's DaemonSet expects on the node.
    fn kops_controller(&mut self) -> Done {
        const FOLDER: &str = "/etc/kubernetes/kops-controller";
        let addresses = self.inputs.boot.api_addresses.iter().map(|address| address.to_string());
        let subject = keys::server(
            "kops-controller",
            [self.internal_name("kops-controller")].into_iter().chain(addresses),
        );
        let holder = Holder::pair(&format!("{FOLDER}/kops-controller")).owned_by(CONTROLLER_USER);
        self.certificate("kops-controller", CLUSTER_CA, subject, holder)?;
        for signer in [CLUSTER_CA]
            .into_iter()
            .chain(self.networking.has_own_etcd.then_some(super::networking::CILIUM_CA))
        {
            self.copy_key(signer, &format!("{FOLDER}/{signer}"), true, Some(CONTROLLER_USER))?;
        }
        let ids = Content::private(yaml::write(&json!(self.keys.ids)));
        self.file(
            format!("{FOLDER}/keypair-ids.yaml"),
            ids.owned_by(Some(CONTROLLER_USER)),
        );
        Ok(())
    }
}
