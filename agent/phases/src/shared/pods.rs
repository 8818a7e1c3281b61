//! Static pods: replacing one, and learning from this node's disk why one does not work.

use super::{files, images};
use agent_model::file::File;
use agent_model::finding::{Code, Finding};
use agent_model::plan::NodePlan;
use agent_model::render::{self, kubelet};
use agent_ports::{ApiAccess, PortResult, Ports, Reply, Request, paths};
use std::collections::BTreeMap;
use std::time::Duration;
use tokio::time::Instant;

pub const API_SERVER: &str = "kube-apiserver";

/// Reading logs is not worth it more often than this, nor for a pod that has had no time to start.
const PAUSE: Duration = Duration::from_secs(20);

/// An etcd pod whose manifest the agent wrote, and what that manifest says it is for.
pub struct EtcdPod {
    pub manifest_path: String,
    pub token: String,
    pub member: String,
    pub volume: String,
}

pub async fn etcd_pod(ports: &Ports, etcd_cluster: &str) -> PortResult<Option<EtcdPod>> {
    let manifest_path = render::etcd::manifest_path(etcd_cluster);
    let manifest = ports.files.read(&manifest_path).await?;
    let Some([token, member, volume]) = manifest.and_then(|file| render::etcd::seat_of(&file.bytes)) else {
        return Ok(None);
    };
    Ok(Some(EtcdPod {
        manifest_path,
        token,
        member,
        volume,
    }))
}

/// Pulls the images of a manifest that is about to replace another. kubelet would stop the old pod first, so an image
/// that cannot be pulled would be an outage.
pub async fn prepare_replacement(ports: &Ports, node: &NodePlan, manifest: &File) -> Result<(), Finding> {
    let Some(present) = ports.files.read(&manifest.path).await? else {
        return Ok(());
    };
    let running = render::images_of_pod(&present.bytes);
    for image in render::images_of_pod(&manifest.content.bytes) {
        if !running.contains(&image)
            && let Err(fault) = images::pull(ports, node, &image).await
            && !images::only_kubelet_has_a_login(ports, node, &image).await?
        {
            let summary = format!("cannot pull {image}, so {} is left as it is", manifest.path);
            return Err(Finding::new(Code::ImageNotLoaded, summary).with_fault(&fault));
        }
    }
    Ok(())
}

/// Writes a manifest, which starts or restarts its pod.
pub async fn install(ports: &Ports, node: &NodePlan, manifest: &File) -> Result<(), Finding> {
    prepare_replacement(ports, node, manifest).await?;
    files::install(ports, manifest).await
}

/// The last message in a container's log.
pub async fn last_message(ports: &Ports, log: &str) -> Option<String> {
    // Each line is: time, stream, flag, message. A key spans many, so secrets go before the last is chosen.
    let tail = ports.files.tail(log).await.ok()?;
    let messages: Vec<&str> = tail.lines().filter_map(|line| line.splitn(4, ' ').nth(3)).collect();
    agent_model::redact::secrets(&messages.join("\n"))
        .lines()
        .rfind(|message| !message.is_empty())
        .map(String::from)
}

/// What is wrong with a pod that gave this answer to a health check.
fn unready(pod: &str, reply: PortResult<Reply>) -> Option<Finding> {
    Some(match reply {
        Ok(reply) if reply.status == 200 => return None,
        Ok(reply) => {
            let body = String::from_utf8_lossy(&reply.body);
            let failing: Vec<&str> = body.lines().filter_map(|line| line.strip_prefix("[-]")).collect();
            let finding =
                Finding::new(Code::StaticPodFailing, format!("{pod} is not ready")).with("status", reply.status);
            if failing.is_empty() {
                // As when a new API server refuses the question, because it has not made its roles yet.
                finding.with_some("its answer", body.lines().next())
            } else {
                finding.with("failing checks", agent_model::text::list(failing))
            }
        }
        Err(fault) => Finding::new(Code::StaticPodFailing, format!("{pod} does not answer")).with_fault(&fault),
    })
}

struct LogLine {
    /// What a finding calls the log.
    source: &'static str,
    text: String,
}

/// Says why static pods do not answer.
#[derive(Default)]
pub struct PodLogs {
    /// By pod, when the logs were last read, and what they said.
    last_read: BTreeMap<String, (Instant, Option<LogLine>)>,
}

impl PodLogs {
    pub fn forget(&mut self, pod: &str) {
        self.last_read.remove(pod);
    }

    /// What is wrong with a pod that gave this answer to a health check, with its last words.
    pub async fn trouble(&mut self, ports: &Ports, pod: &str, node: &str, reply: PortResult<Reply>) -> Option<Finding> {
        let Some(finding) = unready(pod, reply) else {
            self.forget(pod);
            return None;
        };
        Some(self.explain(ports, pod, node, finding).await)
    }

    pub async fn api_server_trouble(&mut self, ports: &Ports, node: &str, access: &ApiAccess) -> Option<Finding> {
        let reply = ports.network.api(access, "/readyz", Request::Get).await;
        self.trouble(ports, API_SERVER, node, reply).await
    }

    /// Adds the pod's last log line to a finding, or kubelet's last error about the pod if it has not run.
    pub async fn explain(&mut self, ports: &Ports, pod: &str, node: &str, finding: Finding) -> Finding {
        let (read_at, line) = self.last_read.entry(pod.into()).or_insert((Instant::now(), None));
        if read_at.elapsed() > PAUSE {
            let name = format!("{pod}-{node}");
            let from_pod = pods_last_line(ports, &name).await;
            let now = Instant::now();
            *line = match from_pod {
                Some(text) => Some(LogLine {
                    source: "its log",
                    text,
                }),
                None => kubelets_last_error(ports, &name).await,
            };
            *read_at = now;
        }
        let finding = finding.with("its logs", format!("{}/kube-system_{pod}-{node}_*", paths::POD_LOGS));
        match line {
            Some(line) => finding.with(line.source, &line.text),
            None => finding,
        }
    }
}

async fn pods_last_line(ports: &Ports, pod: &str) -> Option<String> {
    let list = async |directory: &str| ports.files.list(directory).await.unwrap_or_default();
    // kubelet removes the folder of a pod's earlier manifest within a minute.
    let folder = list(paths::POD_LOGS)
        .await
        .into_iter()
        .find(|name| name.starts_with(&format!("kube-system_{pod}_")))?;
    let folder = format!("{}/{folder}", paths::POD_LOGS);
    let folder = format!("{folder}/{}", list(&folder).await.first()?);
    let run = list(&folder)
        .await
        .iter()
        .filter_map(|name| name.strip_suffix(".log")?.parse::<u32>().ok())
        .max()?;
    last_message(ports, &format!("{folder}/{run}.log")).await
}

async fn kubelets_last_error(ports: &Ports, pod: &str) -> Option<LogLine> {
    let log = ports.systemd.log(kubelet::UNIT, 200).await.ok()?;
    let text = log
        .into_iter()
        .rfind(|line| line.contains(pod) && line.contains("err="))?;
    Some(LogLine {
        source: "kubelet says",
        text,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unready_pod_is_quoted_unless_it_names_failing_checks() {
        let last_evidence = |status, body: &str| {
            let reply = Reply {
                status,
                body: body.into(),
                warnings: Vec::new(),
            };
            let finding = unready(API_SERVER, Ok(reply)).unwrap();
            let (name, value) = finding.evidence().last().unwrap();
            format!("{name}: {value}")
        };
        assert_eq!(
            last_evidence(500, "[+]ping ok\n[-]etcd failed\nreadyz check failed\n"),
            "failing checks: etcd failed"
        );
        assert_eq!(last_evidence(403, "forbidden\n"), "its answer: forbidden");
    }
}
