//! containerd's unit, its runtimes and kubenet's template.

use super::assets::OwnPackages;
use super::limits::tolerant_version;
use super::{Draft, containerd_config, flags, plain};
use crate::fields::Fields;
use crate::machine_facts::{GVISOR_RUNTIME, NVIDIA_RUNTIME};
use agent_model::file::File;
use agent_model::plan::{CniSpec, RuntimeSetup, ServiceTemplate};
use agent_model::render::containerd::UNIT;
use agent_ports::{Content, PackageManager, paths};
use serde_json::{Value, json};
use std::collections::BTreeMap;

const OPTIONS: &str = "/etc/sysconfig/containerd";
const CNI_TEMPLATE: &str = "/etc/containerd/config-cni.template";

const UNIT_FILE: &str = "\
[Unit]
Description=containerd, the container runtime
After=network.target dbus.service

[Service]
Type=notify
EnvironmentFile=/etc/sysconfig/containerd
EnvironmentFile=-/etc/environment
ExecStartPre=-modprobe overlay
ExecStart=/usr/bin/containerd -c /etc/containerd/config.toml $CONTAINERD_OPTS
Restart=always
RestartSec=5
# Containers outlive a restart, and their cgroups and limits are containerd's business.
KillMode=process
Delegate=yes
TasksMax=infinity
LimitNPROC=infinity
LimitCORE=infinity
LimitNOFILE=1048576
OOMScoreAdjust=-999

[Install]
WantedBy=multi-user.target
";

impl Draft<'_> {
    /// Returns the registries for which kubelet is to use ECR's credentials too.
    pub(super) fn containerd(&mut self) -> Result<Vec<String>, String> {
        let mut settings = self.config.section("containerdConfig");
        let mirrors: BTreeMap<String, Vec<String>> = settings.take_as("registryMirrors");
        let mirrored = if settings.is_on("useECRCredentialsForMirrors") {
            mirrors.keys().cloned().collect()
        } else {
            Vec::new()
        };
        self.has_selinux = settings.is_on("selinuxEnabled");
        self.own_packages = OwnPackages::read(&mut settings);
        // These have gone into `Assets`, or have a copy at the top.
        settings.ignore(&["nvidiaGPU", "gvisor", "installCriCtl", "installNerdCtl"]);
        let options = flags::take(&mut settings, flags::CONTAINERD);
        if let Some(socket) = options.iter().find_map(|flag| flag.strip_prefix("--address=")) {
            self.runtime.socket = plain(socket)?;
        }
        let runtimes = self.runtimes();
        let uses_template = self.config.is_on("UsesKubenet");
        if settings.is_on("skipInstall") {
            // nodeup then reads no other of its settings either.
            return Ok(mirrored);
        }

        let config = self.containerd_config(settings, runtimes, mirrors, uses_template)?;
        let mut files = vec![
            File::new(paths::CONTAINERD_CONFIG, Content::public(config)),
            File::new(
                OPTIONS,
                Content::public(format!("CONTAINERD_OPTS={}\n", flags::on_one_line(options)?)),
            ),
            File::new(format!("{}/{UNIT}", paths::UNITS), Content::public(UNIT_FILE)),
        ];
        if uses_template {
            self.network.cni = CniSpec::FromTemplate;
            files.push(File::new(CNI_TEMPLATE, Content::public(self.cni_template())));
            self.masquerade()?;
        }
        self.file(
            "/etc/crictl.yaml",
            Content::public(format!("runtime-endpoint: unix://{}\n", paths::CONTAINERD_SOCKET)),
        );
        let [cgroup, driver] = ["runtimeCgroups", "cgroupDriver"].map(|key| self.config.peek(&["KubeletConfig", key]));
        let mut lines = self.slice(&cgroup, &driver);
        if self.has_selinux && self.inputs.facts.distribution.package_manager() == Some(PackageManager::Dnf) {
            lines += "ExecStartPre=-chcon -t container_runtime_exec_t /usr/bin/containerd /usr/sbin/runc\n";
        }
        let given = ServiceTemplate {
            files: self.unless_assets(files),
            settings: lines,
        };
        self.runtime.setup = RuntimeSetup::Templates(Ok(given.clone()), given);
        Ok(mirrored)
    }

    /// nodeup installs NVIDIA's and gVisor from their makers' own repositories, whose keys nothing pins. So the image
    /// must have them, and the settings that choose their packages have no effect.
    fn runtimes(&mut self) -> Value {
        let runc = json!({ "runtime_type": "io.containerd.runc.v2", "options": { "SystemdCgroup": true } });
        let mut runtimes = json!({ "runc": runc });
        if self.config.section("NvidiaGPU").is_on("enabled") && self.inputs.facts.has_nvidia_gpu {
            runtimes["nvidia"] = agent_model::render::containerd::nvidia_handler(&runc, NVIDIA_RUNTIME);
            self.needs_program(NVIDIA_RUNTIME, "NvidiaGPU", "NVIDIA's driver and container toolkit");
        }
        let mut gvisor = self.config.section("GVisor");
        if gvisor.is_on("enabled") && !self.has_api_server() {
            runtimes["runsc"] = json!({ "runtime_type": "io.containerd.runsc.v1" });
            let platform = gvisor.take_text("platform").unwrap_or("systrap".into());
            self.file(
                "/etc/containerd/runsc.toml",
                Content::public(format!("[runsc_config]\nplatform = {}\n", json!(platform))),
            );
            self.needs_program(GVISOR_RUNTIME, "GVisor", "gVisor");
            self.done_with(gvisor);
        }
        runtimes
    }

    fn needs_program(&mut self, path: &'static str, field: &str, software: &str) {
        self.machine.needed_programs.push(path);
        if !self.inputs.facts.programs.contains(path) {
            self.unsupported
                .push(format!("{field}: the image lacks {path}, so install {software} in it"));
        }
    }

    /// The text of `config.toml`.
    fn containerd_config(
        &mut self,
        mut given: Fields,
        runtimes: Value,
        mirrors: BTreeMap<String, Vec<String>>,
        uses_template: bool,
    ) -> Result<String, String> {
        let version =
            tolerant_version(&given.string("version")).map_err(|why| format!("containerdConfig.version: {why}"));
        // Up to kOps 1.34 it is among kubelet's settings.
        let kubelets_sandbox = Some(self.config.peek(&["KubeletConfig", "podInfraContainerImage"]));
        let has_nri = given.has("nri");
        let mut nri = given.section("nri");
        let settings = containerd_config::Settings {
            containerd: version?,
            runtimes,
            sandbox_image: given
                .take_text("sandboxImage")
                .or(kubelets_sandbox.filter(|image| !image.is_empty())),
            mirrors,
            cni_template: uses_template.then_some(CNI_TEMPLATE),
            has_selinux: self.has_selinux,
            nri: containerd_config::nri(&mut nri).filter(|_| has_nri),
            additions: containerd_config::additions(&mut given),
        };
        let whole_file = given.take_as::<Option<String>>("configOverride");
        self.done_with(nri);
        self.done_with(given);
        // As with nodeup, it takes the place of all those settings.
        if let Some(text) = whole_file {
            return Ok(text);
        }
        let config = settings.render()?;
        self.unsupported.extend(config.unread);
        for file in config.hosts {
            self.file(file.path, file.content);
        }
        Ok(config.text)
    }

    /// containerd fills in the pod CIDR.
    fn cni_template(&self) -> String {
        let defaults = ["0.0.0.0/0"]
            .into_iter()
            .chain(self.networking.is_ipv6_only().then_some("::/0"));
        let routes: Vec<_> = defaults.map(|range| json!({ "dst": range })).collect();
        let ipam = json!({ "type": "host-local", "ranges": [[{ "subnet": "{{.PodCIDR}}" }]], "routes": routes });
        let plugins =
            json!([{ "type": "ptp", "ipam": ipam }, { "type": "portmap", "capabilities": { "portMappings": true } }]);
        format!(
            "{:#}\n",
            json!({ "cniVersion": "1.0.0", "name": "k8s-pod-network", "plugins": plugins })
        )
    }
}
