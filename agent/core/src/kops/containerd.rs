//! containerd's config and unit.

use super::{Draft, flags, plain};
use crate::config::Registry;
use crate::fields::Fields;
use crate::machine_facts::{Distribution, GVISOR_RUNTIME, NVIDIA_RUNTIME};
use crate::names::Version;
use crate::node::{CniSpec, Given, RuntimeSetup};
use crate::paths;
use crate::ports::Content;
use crate::render::containerd::{CRI_1, IMAGES_2, RUNTIME_2, UNIT};
use crate::render::{File, merge};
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

/// A key is a dotted path, in which a part with dots has quotes.
fn addition(key: &str, value: &Value) -> Value {
    let mut is_quoted = false;
    let is_separator = |c: char| {
        is_quoted ^= c == '"';
        c == '.' && !is_quoted
    };
    let parts: Vec<&str> = key.split(is_separator).map(|part| part.trim_matches('"')).collect();
    let value = value.as_str().and_then(|text| text.parse::<bool>().ok()).map_or(value.clone(), Value::Bool);
    parts.into_iter().rev().fold(value, |inner, name| json!({ name: inner }))
}

fn nri(mut settings: Fields) -> Option<Value> {
    let mut plugin = json!({ "disable": false });
    for (key, name) in [
        ("pluginRequestTimeout", "plugin_request_timeout"),
        ("pluginRegistrationTimeout", "plugin_registration_timeout"),
    ] {
        settings.take(key).into_iter().for_each(|value| plugin[name] = value);
    }
    (settings.take_as::<Option<bool>>("enabled") != Some(false))
        .then(|| json!({ "plugins": { "io.containerd.nri.v1.nri": plugin } }))
}

impl Draft<'_> {
    /// Returns the registries for which kubelet is to use ECR's credentials too.
    pub(super) fn containerd(&mut self) -> Result<Vec<String>, String> {
        let mut settings = self.config.section("containerdConfig");
        let mirrors: BTreeMap<String, Vec<String>> = settings.take_as("registryMirrors");
        let mirrored =
            if settings.is_on("useECRCredentialsForMirrors") { mirrors.keys().cloned().collect() } else { Vec::new() };
        self.has_selinux = settings.is_on("selinuxEnabled");
        // These have gone into `Assets`, or have a copy at the top.
        settings.ignore(&["packages", "runc", "nvidiaGPU", "gvisor", "installCriCtl", "installNerdCtl"]);
        let options = flags::take(&mut settings, flags::CONTAINERD);
        if let Some(socket) = options.iter().find_map(|flag| flag.strip_prefix("--address=")) {
            self.node.runtime.socket = plain(socket)?;
        }
        let runtimes = self.runtimes()?;
        if settings.is_on("skipInstall") {
            self.config.is_on("UsesKubenet");
            return Ok(mirrored);
        }

        let uses_template = self.config.is_on("UsesKubenet");
        let generated = self.containerd_config(&mut settings, runtimes, !mirrors.is_empty(), uses_template)?;
        let given = settings.take_as::<Option<String>>("configOverride");
        for (registry, urls) in mirrors.iter().filter(|_| given.is_none()) {
            let host = |url: &String| format!("[host.{}]\ncapabilities = [\"pull\", \"resolve\"]\n", json!(url));
            let path = format!("{}/{}/hosts.toml", paths::REGISTRY_HOSTS, registry.parse::<Registry>()?);
            self.file(path, Content::public(urls.iter().map(host).collect::<String>()));
        }
        self.done_with(settings);
        let mut files = vec![
            File::new(paths::CONTAINERD_CONFIG, Content::public(given.unwrap_or(generated))),
            File::new(OPTIONS, Content::public(format!("CONTAINERD_OPTS={}\n", flags::on_one_line(options)?))),
            File::new(format!("{}/{UNIT}", paths::UNITS), Content::public(UNIT_FILE)),
        ];
        if uses_template {
            self.node.cni = CniSpec::FromTemplate;
            files.push(File::new(CNI_TEMPLATE, Content::public(self.cni_template())));
            self.masquerade()?;
        }
        self.file(
            "/etc/crictl.yaml",
            Content::public(format!("runtime-endpoint: unix://{}\n", paths::CONTAINERD_SOCKET)),
        );
        let mut lines = self.slice(&self.config.peek(&["KubeletConfig", "runtimeCgroups"]))?;
        if self.has_selinux && self.it.facts.distribution == Distribution::AmazonLinux {
            lines += "ExecStartPre=-chcon -t container_runtime_exec_t /usr/bin/containerd /usr/sbin/runc\n";
        }
        let given = Given { files: self.unless_assets(files), settings: lines };
        self.node.runtime.setup = RuntimeSetup::Given(Ok(given.clone()), given);
        Ok(mirrored)
    }

    /// nodeup installs the other two from their makers' own repositories, whose keys nothing pins.
    fn runtimes(&mut self) -> Result<Value, String> {
        let runc = json!({ "runtime_type": "io.containerd.runc.v2", "options": { "SystemdCgroup": true } });
        let mut runtimes = json!({ "runc": runc });
        let (mut nvidia, mut gvisor) = (self.config.section("NvidiaGPU"), self.config.section("GVisor"));
        let mut needed = Vec::new();
        if nvidia.is_on("enabled") && self.it.facts.has_nvidia_gpu {
            runtimes["nvidia"] = runc;
            merge(
                &mut runtimes["nvidia"],
                json!({ "privileged_without_host_devices": false, "options": { "BinaryName": NVIDIA_RUNTIME } }),
            );
            needed.push(("NVIDIA's driver and container toolkit", NVIDIA_RUNTIME));
        }
        if gvisor.is_on("enabled") && !self.has_api_server() {
            runtimes["runsc"] = json!({ "runtime_type": "io.containerd.runsc.v1" });
            let platform = gvisor.take_text("platform").unwrap_or("systrap".into());
            self.file(
                "/etc/containerd/runsc.toml",
                Content::public(format!("[runsc_config]\nplatform = {}\n", json!(platform))),
            );
            needed.push(("gVisor", GVISOR_RUNTIME));
        }
        needed.retain(|(_, program)| !self.it.facts.programs.contains(*program));
        self.node
            .omissions
            .extend(needed.iter().map(|(what, program)| format!("installing {what}: the image has no {program}")));
        Ok(runtimes)
    }

    fn containerd_config(
        &self,
        settings: &mut Fields,
        runtimes: Value,
        has_mirrors: bool,
        uses_template: bool,
    ) -> Result<String, String> {
        let version: Version =
            settings.string("version").parse().map_err(|why| format!("containerdConfig.version: {why}"))?;
        let (format, images, runtime) = match (version.major, version.minor) {
            (..2, _) => (2, CRI_1, CRI_1),
            (2, ..3) => (3, IMAGES_2, RUNTIME_2),
            _ => (4, IMAGES_2, RUNTIME_2),
        };
        let of = |plugin: &str, settings: Value| json!({ "plugins": { plugin: settings } });
        let sandbox = |image| {
            if format == 2 {
                json!({ "sandbox_image": image })
            } else {
                json!({ "pinned_images": { "sandbox": image } })
            }
        };
        let parts = [
            Some(of(runtime, json!({ "containerd": { "default_runtime_name": "runc", "runtimes": runtimes } }))),
            settings.take("sandboxImage").map(|image| of(images, sandbox(image))),
            has_mirrors.then(|| of(images, json!({ "registry": { "config_path": paths::REGISTRY_HOSTS } }))),
            uses_template.then(|| of(runtime, json!({ "cni": { "conf_template": CNI_TEMPLATE } }))),
            self.has_selinux.then(|| of(runtime, json!({ "enable_selinux": true }))),
            settings.has("nri").then(|| settings.section("nri")).and_then(nri),
        ];
        let additions = settings.take_map("configAdditions").into_iter().map(|(key, value)| addition(&key, &value));
        let mut config = json!({ "version": format });
        parts.into_iter().flatten().chain(additions).for_each(|part| merge(&mut config, part));
        toml::to_string(&config).map_err(|error| format!("containerdConfig.configAdditions: {error}"))
    }

    /// containerd fills in the pod CIDR.
    fn cni_template(&self) -> String {
        let defaults = ["0.0.0.0/0"].into_iter().chain(self.networking.is_ipv6_only().then_some("::/0"));
        let routes: Vec<_> = defaults.map(|range| json!({ "dst": range })).collect();
        let ipam = json!({ "type": "host-local", "ranges": [[{ "subnet": "{{.PodCIDR}}" }]], "routes": routes });
        let plugins =
            json!([{ "type": "ptp", "ipam": ipam }, { "type": "portmap", "capabilities": { "portMappings": true } }]);
        format!("{:#}\n", json!({ "cniVersion": "1.0.0", "name": "k8s-pod-network", "plugins": plugins }))
    }
}

#[test]
fn an_addition_may_quote_a_part_with_dots() {
    let added = addition(r#"plugins."io.containerd.x".on"#, &"true".into());
    assert_eq!(added, json!({ "plugins": { "io.containerd.x": { "on": true } } }));
}
