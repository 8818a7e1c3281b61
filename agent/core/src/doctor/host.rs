//! Swap, the resolver, units, the runtime and CNI.

use super::kubelet::{Setup, unit_name};
use super::{Check, Checked, Doctor, Not, needs, unless};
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
                Err(Not::Skipped("kubelet runs standalone"))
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
    unless(seen.masked())?;
    if matches!(seen.state.load_state.as_str(), "not-found" | "masked") {
        return Err(match seen.is_on_disk {
            true => Finding::new(
                Code::UnitStale,
                format!("{name} is on disk, but systemd has not loaded it"),
            ),
            false => Finding::new(Code::ProgramMissing, format!("there is no unit {name}")),
        }
        .into());
    }
    unless(seen.trouble())?;
    Ok(seen)
}

fn is_fresh(unit: &UnitSeen) -> Checked<()> {
    let stale = || {
        Not::Warning(Finding::new(
            Code::UnitStale,
            format!("{} has changed since systemd loaded it", unit.name),
        ))
    };
    if unit.state.needs_reload { Err(stale()) } else { Ok(()) }
}

async fn runtime(ports: &Ports, socket: &str) -> Checked<RuntimeStatus> {
    let health = ports.network.runtime_status(socket).await;
    match (runtime::unhealthy(&health), socket.contains("containerd")) {
        (Some(how), true) => Err(unit(ports, CONTAINERD).await?.failing(how).into()),
        (Some(how), false) => Err(Finding::new(Code::UnitFailing, format!("the runtime at {socket} {how}")).into()),
        (None, is_containerd) => {
            if is_containerd {
                unless(UnitSeen::read(ports, CONTAINERD).await?.masked())?;
            }
            Ok(health?)
        }
    }
}

async fn kubelet(ports: &Ports, config: Option<&Value>) -> Checked {
    let unit = unit(ports, unit_name(ports).await).await?;
    let url = kubelet::health_url(config.unwrap_or(&Value::Null))
        .ok_or(Not::Unknown("it runs, with its health check off".into()))?;
    unless(kubelet::unhealthy(&ports.network.get(&url).await).map(|how| unit.failing(how)))?;
    is_fresh(&unit)?;
    Ok("running and healthy".into())
}

async fn swap(ports: &Ports, config: &Value) -> Checked {
    match ports.host.swaps().await? {
        swaps if swaps.is_empty() => Ok("off".into()),
        _ if config["failSwapOn"] == false => Ok("on, which kubelet allows".into()),
        swaps => Err(
            Finding::new(Code::SwapOn, "swap is on, and kubelet refuses to start with it")
                .with("swap", text::list(swaps))
                .into(),
        ),
    }
}

async fn resolver(ports: &Ports, config: &Value) -> Checked {
    let path = config["resolvConf"].as_str().unwrap_or(paths::RESOLV_CONF);
    match path.is_empty() || host::serves_pods(ports, path).await? {
        true => Ok(format!("pods get their name servers from {path:?}")),
        false => Err(Not::Warning(host::loopback(path))),
    }
}

async fn cgroups(ports: &Ports, config: &Value, status: &RuntimeStatus) -> Checked {
    let systemd =
        runtime::uses_systemd_cgroups(status).ok_or(Not::Unknown("the runtime does not tell its driver".into()))?;
    unless(runtime::cgroup_mismatch(
        config["cgroupDriver"] == "systemd",
        programs::version_of(ports, "containerd").await?,
        status,
    ))?;
    Ok(if systemd { "systemd" } else { "cgroupfs" }.into())
}

async fn cni(ports: &Ports, runtime: Option<&RuntimeStatus>) -> Checked {
    let settings = runtime.map_or(&Value::Null, |status| &status.config["cni"]);
    let setting = |value: &Value, usual: &str| {
        value
            .as_str()
            .filter(|text| !text.is_empty())
            .unwrap_or(usual)
            .to_owned()
    };
    let directory = setting(&settings["confDir"], paths::CNI_DIR);
    let configs = cni::configs(ports, &directory).await?;
    let Some(path) = configs.first() else {
        return Err(Finding::new(Code::CniConfigMissing, format!("{directory} holds no CNI config")).into());
    };
    let file = ports
        .files
        .read(path)
        .await?
        .map(|file| file.text())
        .unwrap_or_default();
    let conflist = serde_json::from_str::<Value>(&file)
        .map_err(|error| error.to_string())
        .and_then(|json| match path.ends_with(".conflist") {
            true => Conflist::new(json),
            false => Conflist::new(
                json!({ "cniVersion": setting(&json["cniVersion"], "0.3.1"), "name": "", "plugins": [json] }),
            ),
        });
    let conflist = conflist
        .map_err(|why| Finding::new(Code::CniConfigMissing, format!("{path} cannot be loaded")).with("error", why))?;
    let bin_dir = setting(
        &settings["binDirs"][0],
        &setting(&settings["binDir"], paths::CNI_PLUGINS),
    );
    unless(cni::unusable_plugin(ports, &bin_dir, &conflist).await?)?;
    let ours_lost = path != paths::CNI_CONFIG && configs.iter().any(|it| it == paths::CNI_CONFIG);
    unless(cni::bundled_winner(&configs).or_else(|| ours_lost.then(|| cni::shadowed(path, &configs))))?;
    Ok(format!("{path}, with the plugins {}", text::list(&conflist.plugins)))
}
