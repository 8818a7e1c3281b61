//! containerd's config: format 2 for containerd 1.x, and format 3 for 2.x.

use super::{Service, unit};
use crate::file::File;
use crate::file::NOTICE;
use crate::json::merge;
use crate::plan::{NodePlan, RuntimeSetup, RuntimeSpec, ServiceTemplate};
use crate::values::MirrorUrl;
use agent_ports::names::Version;
use agent_ports::{Content, Secret, paths};
use serde_json::{Value, json};
use std::collections::BTreeMap;

/// The folder whose files containerd 2 lays over its config.
pub const IMPORTED: &str = "/etc/containerd/conf.d";
pub const UNIT: &str = "containerd.service";

/// Containers inherit containerd's limit. Its own unit gives them a billion in 1.x, on which some programs run out of
/// memory, and 1,024 in 2.x.
const OPEN_FILES: u32 = 1 << 20;

pub const CRI_1: &str = "io.containerd.grpc.v1.cri";
pub const IMAGES_2: &str = "io.containerd.cri.v1.images";
pub const RUNTIME_2: &str = "io.containerd.cri.v1.runtime";

/// Whether format 2's table has settings that later formats read elsewhere. There it serves only the streaming server.
pub fn has_moved_settings(plugins: &Value) -> bool {
    let has_moved = |key: &String| !key.contains("stream") && key != "disable_tcp_service";
    plugins[CRI_1]
        .as_object()
        .is_some_and(|table| table.keys().any(has_moved))
}

/// containerd refuses `config_path` beside these older ways of setting mirrors and TLS.
pub fn has_inline_hosts(registry: &Value) -> bool {
    let has_tls = |hosts: &serde_json::Map<_, _>| hosts.values().any(|host: &Value| host["tls"].is_object());
    registry["mirrors"].is_object() || registry["configs"].as_object().is_some_and(has_tls)
}

/// A config may have settings for both formats, and each version takes its own. With only the other's, they would be lost.
fn for_version(overrides: &Value, version: Version) -> Result<Value, String> {
    let plugins = &overrides["plugins"];
    let of_1 = Vec::from_iter(has_moved_settings(plugins).then_some(CRI_1));
    let of_2 = Vec::from_iter(
        [IMAGES_2, RUNTIME_2]
            .into_iter()
            .filter(|table| plugins[table].is_object()),
    );
    let (own, other) = if version.major < 2 { (of_1, of_2) } else { (of_2, of_1) };
    if let ([], [table, ..]) = (&own[..], &other[..]) {
        return Err(format!(
            "containerd {version} would ignore the settings in plugins.\"{table}\"; give them in its own format too"
        ));
    }
    let mut overrides = overrides.clone();
    if let Some(plugins) = overrides.get_mut("plugins").and_then(Value::as_object_mut) {
        plugins.retain(|table, _| !other.contains(&table.as_str()));
    }
    Ok(overrides)
}

/// The runtime handler that is like `runc`'s, and gives containers NVIDIA's GPUs.
pub fn nvidia_handler(runc: &Value, program: &str) -> Value {
    let mut handler = runc.clone();
    merge(
        &mut handler,
        json!({ "privileged_without_host_devices": false, "options": { "BinaryName": program } }),
    );
    handler
}

/// The table `registry` of either format, with logins. containerd also gives them to a mirror on that host.
pub fn registry_logins(logins: &BTreeMap<String, Secret>) -> Value {
    let mut registry = json!({});
    for (host, login) in logins {
        // containerd looks a login up by the host that it calls.
        let host = if host == "docker.io" {
            "registry-1.docker.io"
        } else {
            host
        };
        registry["configs"][host] = json!({ "auth": { "auth": login.expose() } });
    }
    registry
}

/// containerd reads it at each pull, and falls back to the registry itself.
pub fn hosts(registry: &str, mirrors: &[MirrorUrl]) -> File {
    let host = |url: &MirrorUrl| {
        // As for a pull-through cache of ECR, whose path goes on after the API's version.
        let has_whole_path = url.contains("/v2/");
        format!(
            "\n[host.{}]\ncapabilities = [\"pull\", \"resolve\"]\noverride_path = {has_whole_path}\n",
            json!(url)
        )
    };
    File::commented(
        format!("{}/{registry}/hosts.toml", paths::REGISTRY_HOSTS),
        mirrors.iter().map(host).collect::<String>(),
    )
}

/// `None` if something else sets containerd up.
pub fn service(node: &NodePlan, version: Version, on_instance_store: bool) -> Result<Option<Service>, String> {
    let has_moved = node
        .storage
        .instance_store
        .as_ref()
        .is_some_and(|storage| storage.moved.contains(&paths::CONTAINERD_DATA));
    let around = unit::surroundings(
        node,
        (on_instance_store && has_moved)
            .then_some(paths::CONTAINERD_DATA)
            .into_iter(),
    );
    let template = template(&node.runtime, version)?;
    Ok(template.map(|template| Service::given(UNIT, &template, around).or_kept(node, "")))
}

/// The service of a node whose config says nothing of containerd, a proxy, binaries or disks.
pub fn usual_service(version: Version, sandbox_image: &str) -> Result<Service, String> {
    let spec = RuntimeSpec::new(RuntimeSetup::Ours {
        sandbox_image: sandbox_image.into(),
        overrides: json!({}),
        logins: BTreeMap::new(),
        nvidia_runtime: None,
    });
    let file = config(&spec, version, sandbox_image, &json!({}), &BTreeMap::new(), None)?;
    Ok(Service::given(UNIT, &our_template(file), Default::default()))
}

fn our_template(config: File) -> ServiceTemplate {
    ServiceTemplate {
        files: vec![config],
        settings: format!("LimitNOFILE={OPEN_FILES}\n"),
    }
}

fn template(spec: &RuntimeSpec, version: Version) -> Result<Option<ServiceTemplate>, String> {
    Ok(Some(match &spec.setup {
        RuntimeSetup::External => return Ok(None),
        RuntimeSetup::Templates(for_1, _) if version.major < 2 => for_1.clone()?,
        RuntimeSetup::Templates(_, later) => later.clone(),
        RuntimeSetup::Ours {
            sandbox_image,
            overrides,
            logins,
            nvidia_runtime,
        } => {
            let overrides = for_version(overrides, version)?;
            let file = config(spec, version, sandbox_image, &overrides, logins, *nvidia_runtime)?;
            our_template(file)
        }
    }))
}

fn config(
    spec: &RuntimeSpec,
    version: Version,
    sandbox_image: &str,
    overrides: &Value,
    logins: &BTreeMap<String, Secret>,
    nvidia_runtime: Option<&str>,
) -> Result<File, String> {
    let mut runtimes = json!({
        "default_runtime_name": "runc",
        "runtimes": { "runc": {
            "runtime_type": "io.containerd.runc.v2",
            "options": { "SystemdCgroup": spec.systemd_cgroups },
        } },
    });
    if let Some(program) = nvidia_runtime {
        runtimes["runtimes"]["nvidia"] = nvidia_handler(&runtimes["runtimes"]["runc"], program);
        runtimes["default_runtime_name"] = "nvidia".into();
    }
    let cni = if version >= Version::new(2, 1, 0) {
        json!({ "conf_dir": paths::CNI_DIR, "bin_dirs": [spec.cni_bin_dir] })
    } else {
        json!({ "conf_dir": paths::CNI_DIR, "bin_dir": spec.cni_bin_dir })
    };
    let plugins = &overrides["plugins"];
    let given = &plugins[if version.major < 2 { CRI_1 } else { IMAGES_2 }]["registry"];
    let mut registry = registry_logins(logins);
    registry["config_path"] = if has_inline_hosts(given) {
        ""
    } else {
        paths::REGISTRY_HOSTS
    }
    .into();
    let mut config = match version.major {
        ..2 => json!({ "version": 2, "plugins": { CRI_1: {
            "sandbox_image": sandbox_image, "registry": registry, "containerd": runtimes, "cni": cni,
        } } }),
        // containerd 1.x imports nothing, since there a file that sets one key of a plugin drops all our others.
        2.. => json!({ "version": 3, "imports": [format!("{IMPORTED}/*.toml")], "plugins": {
            IMAGES_2: { "pinned_images": { "sandbox": sandbox_image }, "registry": registry },
            RUNTIME_2: { "containerd": runtimes, "cni": cni },
        } }),
    };
    merge(&mut config, overrides.clone());
    let text = format!(
        "{NOTICE}{}",
        toml::to_string(&config).map_err(|error| error.to_string())?
    );
    // A user's additions may hold registry passwords.
    let content = if *overrides == json!({}) && logins.is_empty() {
        Content::public(text)
    } else {
        Content::private(text)
    };
    Ok(File::new(paths::CONTAINERD_CONFIG, content))
}

/// The image in which every pod is held, if a config names it.
pub fn sandbox_image(config: &str) -> Option<String> {
    let config: Value = toml::from_str(config).ok()?;
    let plugins = &config["plugins"];
    let image = plugins[IMAGES_2]["pinned_images"]["sandbox"].as_str();
    image.or(plugins[CRI_1]["sandbox_image"].as_str()).map(String::from)
}
