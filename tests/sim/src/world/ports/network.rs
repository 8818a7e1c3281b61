//! DNS, the container runtime, kubelet, the API server and etcd.

use super::SimPorts;
use crate::State;
use crate::etcd::Process;
use agent_ports::fault::{Fault, Kind, Step};
use agent_ports::{
    Answer, ApiAccess, Network, Pod, PortResult, Recipient, RegistryLogin, Reply, Request, RuntimeStatus,
};
use async_trait::async_trait;
use serde_json::json;
use std::net::IpAddr;
use std::time::Duration;

/// Long enough for other phases to run meanwhile.
const SNAPSHOT_TIME: Duration = Duration::from_secs(2);

#[async_trait]
impl Network for SimPorts {
    async fn query(&self, server: Option<IpAddr>, name: &str, kind: &str) -> PortResult<Answer> {
        self.call("dns:Get", name, |state| {
            Ok(state.resolver.query(&mut state.cloud.route53, server, name, kind))
        })
        .await
    }

    async fn addresses(&self, host: &str) -> PortResult<Vec<IpAddr>> {
        self.call("dns:GetAddresses", host, |state| {
            let of_controller = state
                .kops
                .as_ref()
                .filter(|_| host.starts_with("kops-"))
                .map(|it| it.addresses.clone());
            Ok(of_controller.or(state.api_blocked_at.clone()).unwrap_or_default())
        })
        .await
    }

    async fn post(&self, to: &Recipient<'_>, body: &[u8]) -> PortResult<Reply> {
        self.call("kops:GetBootstrap", to.url, |state| {
            Ok(state.bootstrap(&self.instance, to, body))
        })
        .await
    }

    async fn runtime_status(&self, socket: &str) -> PortResult<RuntimeStatus> {
        self.local("runtime:GetStatus", socket, |machine| {
            machine
                .is_up("containerd.service")
                .then_some(())
                .ok_or("Connection refused")?;
            let systemd = machine
                .text(agent_ports::paths::CONTAINERD_CONFIG)
                .is_some_and(|it| it.contains("SystemdCgroup = true"));
            let config =
                json!({ "containerd": { "runtimes": { "runc": { "options": { "SystemdCgroup": systemd } } } } });
            let network_ready = machine.has_cni_config();
            let message = if network_ready {
                ""
            } else {
                "cni plugin not initialized"
            }
            .into();
            Ok(RuntimeStatus {
                runtime_ready: true,
                network_ready,
                message,
                config,
            })
        })
        .await
    }

    async fn pods(&self, socket: &str) -> PortResult<Vec<Pod>> {
        let pod = |id: &String| Pod {
            id: id.clone(),
            name: format!("{id}-{}", self.instance),
        };
        self.local("runtime:ListPods", socket, |machine| {
            machine
                .is_up("containerd.service")
                .then(|| machine.pods.keys().map(pod).collect())
                .ok_or("Connection refused".into())
        })
        .await
    }

    async fn remove_pod(&self, _: &str, id: &str, _: Duration) -> PortResult<()> {
        self.local("runtime:RemovePod", id, |machine| Ok(_ = machine.pods.remove(id)))
            .await
    }

    async fn has_image(&self, _: &str, image: &str) -> PortResult<bool> {
        self.local("runtime:GetImage", image, |machine| Ok(machine.images.contains(image)))
            .await
    }

    async fn pull_image(&self, _: &str, image: &str, login: Option<&RegistryLogin>) -> PortResult<()> {
        self.local("runtime:PullImage", image, |machine| machine.pull(image, login))
            .await
    }

    async fn get(&self, url: &str) -> PortResult<Reply> {
        let port: u16 = url.split([':', '/']).nth(4).unwrap().parse().unwrap();
        let reply = self.on_host("health:Get", url, |state, id| {
            let machine = state.machine(id);
            let is_up = match (port, machine.etcd_on(port - 2).cloned()) {
                (_, Some(etcd)) => return Ok(Some(state.etcd_health(id, &etcd))),
                (10248, _) => machine.is_up("kubelet.service"),
                (10257, _) => machine.runs("kube-controller-manager"),
                (10259, _) => machine.runs("kube-scheduler"),
                _ => false,
            };
            Ok(is_up.then(|| Reply::new(200, "ok")))
        });
        reply.await?.ok_or_else(|| unreachable(url, Step::Tcp))
    }

    async fn api(&self, access: &ApiAccess, path: &str, request: Request<'_>) -> PortResult<Reply> {
        let verb = if matches!(request, Request::Get | Request::Watch | Request::Ask(_)) {
            "Get"
        } else {
            "Change"
        };
        let answer = match request {
            Request::Ask(body) | Request::Post(body) | Request::SlowPost(body) if path.starts_with("/v3/") => {
                self.call(&format!("etcd:{verb}"), path, |state| {
                    let (status, body) = match member_at(state, &self.instance, access) {
                        Some((host, etcd)) => state
                            .etcd_call(&host, &etcd, path, body)
                            .map_or_else(|why| (503, json!({ "message": why })), |it| (200, it)),
                        None => return Ok(Err(Step::Tcp)),
                    };
                    Ok(Ok(Reply::new(status, body.to_string())))
                })
                .await?
            }
            _ => {
                self.call(&format!("api:{verb}"), path, |state| {
                    Ok(state
                        .finds_api(&self.instance, &access.endpoint)
                        .map(|()| state.ask_api(&self.instance, &access.credential, path, request)))
                })
                .await?
            }
        };
        answer.map_err(|step| unreachable(&access.endpoint, step))
    }

    async fn etcd_snapshot(&self, access: &ApiAccess, path: &str) -> PortResult<()> {
        tokio::time::sleep(SNAPSHOT_TIME).await;
        self.on_host("etcd:Snapshot", &access.endpoint, |state, id| {
            member_at(state, id, access).ok_or("Connection refused")?;
            let snapshot = state.take_snapshot();
            state.write_file(id, path, snapshot)
        })
        .await
    }
}

fn member_at(state: &State, instance: &str, access: &ApiAccess) -> Option<(String, Process)> {
    let (address, port) = access.endpoint.trim_start_matches("https://").rsplit_once(':')?;
    state.etcd_for(instance, address, port.parse().ok()?)
}

fn unreachable(url: &str, step: Step) -> Fault {
    let host = url.split(['/', ':']).nth(3).unwrap_or_default().into();
    Fault::new(Kind::Unreachable { host, step }, "GET", url, "no answer")
}
