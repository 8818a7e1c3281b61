//! Swap, the resolver, units, the runtime and CNI.

use super::kubelet::{Setup, unit_name};
use super::{Check, Checked, Doctor, NotFine, fail_on, needs};
use agent_clients::programs;
use agent_model::finding::{Code, Finding};
use agent_model::text;
use agent_model::values::Conflist;
use agent_phases::machine::{host, runtime};
use agent_phases::node::{cni, kubelet};
use agent_phases::shared::service::UnitSeen;
use agent_ports::{Ports, RuntimeStatus, paths};
use serde_json::{Value, json};

const CONTAINERD: &str = "containerd.service";

pub(super) async fn checks(doctor: Doctor<'_>, setup: &Checked<Setup>) -> Vec<Check> {
    let ports = doctor.ports;
    let config = || needs(setup, "kubelet config").map(|setup| &setup.config);
    let endpoint = config()
        .ok()
        .and_then(|config| config["containerRuntimeEndpoint"].as_str());
    // kubeadm and nodeup write it empty, which means the default.
    let socket = endpoint
        .filter(|endpoint| !endpoint.is_empty())
        .map_or(paths::CONTAINERD_SOCKET, |endpoint| {
            endpoint.trim_start_matches("unix://")
        });
    let runtime = doctor.in_time(runtime(ports, socket)).await;
    let (swap, resolver, cgroups, kubelet, cni) = tokio::join!(
        doctor.check("swap", async { swap(ports, config()?).await }),
        doctor.check("resolver", async { resolver(ports, config()?).await }),
        doctor.check("cgroup driver", async {
            cgroups(ports, config()?, needs(&runtime, "runtime")?).await
        }),
        doctor.check("kubelet", kubelet(ports, config().ok())),
        doctor.check("cni", async {
            let standalone = setup.as_ref().is_ok_and(|setup| setup.kubeconfig_path.is_none());
            if standalone {
                Err(NotFine::Skipped("kubelet runs standalone"))
            } else {
                cni(ports, runtime.as_ref().ok()).await
            }
        }),
    );
    let found = Check::of("kubelet config", setup, |setup| setup.config_path.clone());
    vec![
        found,
        swap,
        resolver,
        Check::of("runtime", &runtime, |_| format!("ready over CRI at {socket}")),
        cgroups,
        kubelet,
        cni,
    ]
}

/// A unit that is loaded and running.
async fn unit(ports: &Ports, name: &str) -> Checked<UnitSeen> {
    let seen = UnitSeen::read(ports, name).await?;
    fail_on(seen.masked())?;
    if matches!(seen.state.load_state.as_str(), "not-found" | "masked") {
        let finding = if seen.is_on_disk {
            Finding::new(
                Code::UnitStale,
                format!("{name} is on disk, but systemd has not loaded it"),
            )
        } else {
            Finding::new(Code::ProgramMissing, format!("there is no unit {name}"))
        };
        return Err(finding.into());
    }
    fail_on(seen.trouble())?;
    Ok(seen)
}

fn is_fresh(unit: &UnitSeen) -> Checked<()> {
    if unit.state.needs_reload {
        let summary = format!("{} has changed since systemd loaded it", unit.name);
        return Err(NotFine::Warning(Finding::new(Code::UnitStale, summary)));
    }
    Ok(())
}

async fn runtime(ports: &Ports, socket: &str) -> Checked<RuntimeStatus> {
    let health = ports.network.runtime_status(socket).await;
    let is_containerd = socket.contains("containerd");
    if let Some(how) = runtime::unhealthy(&health) {
        let finding = if is_containerd {
            unit(ports, CONTAINERD).await?.failing(how)
        } else {
            Finding::new(Code::UnitFailing, format!("the runtime at {socket} {how}"))
        };
        return Err(finding.into());
    }
    if is_containerd {
        fail_on(UnitSeen::read(ports, CONTAINERD).await?.masked())?;
    }
    Ok(health?)
}

async fn kubelet(ports: &Ports, config: Option<&Value>) -> Checked {
    let unit = unit(ports, unit_name(ports).await).await?;
    let url = kubelet::health_url(config.unwrap_or(&Value::Null))
        .ok_or(NotFine::Unknown("it runs, with its health check off".into()))?;
    fail_on(kubelet::unhealthy(&ports.network.get(&url).await).map(|how| unit.failing(how)))?;
    is_fresh(&unit)?;
    Ok("running and healthy".into())
}

async fn swap(ports: &Ports, config: &Value) -> Checked {
    let swaps = ports.host.swaps().await?;
    if swaps.is_empty() {
        return Ok("off".into());
    }
    if config["failSwapOn"] == false {
        return Ok("on, which kubelet allows".into());
    }
    let finding = Finding::new(Code::SwapOn, "swap is on, and kubelet refuses to start with it");
    Err(finding.with("swap", text::list(swaps)).into())
}

async fn resolver(ports: &Ports, config: &Value) -> Checked {
    let path = config["resolvConf"].as_str().unwrap_or(paths::RESOLV_CONF);
    if path.is_empty() || host::serves_pods(ports, path).await? {
        Ok(format!("pods get their name servers from {path:?}"))
    } else {
        Err(NotFine::Warning(host::loopback(path)))
    }
}

async fn cgroups(ports: &Ports, config: &Value, status: &RuntimeStatus) -> Checked {
    let systemd =
        runtime::uses_systemd_cgroups(status).ok_or(NotFine::Unknown("the runtime does not tell its driver".into()))?;
    fail_on(runtime::cgroup_mismatch(
        config["cgroupDriver"] == "systemd",
        programs::version_of(ports, "containerd").await?,
        status,
    ))?;
    Ok(if systemd { "systemd" } else { "cgroupfs" }.into())
}

fn setting(value: &Value, usual: &str) -> String {
    value
        .as_str()
        .filter(|text| !text.is_empty())
        .unwrap_or(usual)
        .to_owned()
}

/// Any file but a `.conflist` holds a single plugin.
fn parse_cni_config(path: &str, text: &str) -> Result<Conflist, String> {
    let json: Value = serde_json::from_str(text).map_err(|error| error.to_string())?;
    if path.ends_with(".conflist") {
        return Conflist::new(json);
    }
    let version = setting(&json["cniVersion"], "0.3.1");
    Conflist::new(json!({ "cniVersion": version, "name": "", "plugins": [json] }))
}

async fn cni(ports: &Ports, runtime: Option<&RuntimeStatus>) -> Checked {
    let settings = runtime.map_or(&Value::Null, |status| &status.config["cni"]);
    let directory = setting(&settings["confDir"], paths::CNI_DIR);
    let configs = cni::configs(ports, &directory).await?;
    let Some(path) = configs.first() else {
        return Err(Finding::new(Code::CniConfigMissing, format!("{directory} holds no CNI config")).into());
    };
    let file = ports.files.read(path).await?;
    let contents = file.map(|file| file.text()).unwrap_or_default();
    let conflist = parse_cni_config(path, &contents)
        .map_err(|why| Finding::new(Code::CniConfigMissing, format!("{path} cannot be loaded")).with("error", why))?;
    let bin_dir = setting(
        &settings["binDirs"][0],
        &setting(&settings["binDir"], paths::CNI_PLUGINS),
    );
    fail_on(cni::unusable_plugin(ports, &bin_dir, &conflist).await?)?;
    fail_on(cni::bundled_winner(&configs))?;
    let has_ours = configs.iter().any(|config| config == paths::CNI_CONFIG);
    if has_ours && path != paths::CNI_CONFIG {
        return Err(cni::shadowed(path, &configs).into());
    }
    Ok(format!("{path}, with the plugins {}", text::list(&conflist.plugins)))
}
