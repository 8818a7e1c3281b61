//! What can be learnt of pods from this node's disk, with no API server.

use agent_model::finding::{Code, Finding};
use agent_model::render::{self, kubelet};
use agent_ports::{PortResult, Ports, Reply, paths};
use std::collections::BTreeMap;
use std::time::Duration;
use tokio::time::Instant;

/// Reading logs is not worth it more often than this, nor for a pod that has had no time to start.
const PAUSE: Duration = Duration::from_secs(20);

/// The path of an etcd cluster's manifest, and the token, member and volume that it is for.
pub async fn etcd_seat(ports: &Ports, etcd_cluster: &str) -> PortResult<Option<(String, [String; 3])>> {
    let path = render::etcd::manifest_path(etcd_cluster);
    Ok(ports
        .files
        .read(&path)
        .await?
        .and_then(|file| render::etcd::seat_of(&file.bytes))
        .map(|seat| (path, seat)))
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
pub fn unready(pod: &str, reply: PortResult<Reply>) -> Option<Finding> {
    Some(match reply {
        Ok(reply) if reply.status == 200 => return None,
        Ok(reply) => {
            let body = String::from_utf8_lossy(&reply.body);
            Finding::new(Code::StaticPodFailing, format!("{pod} is not ready"))
                .with("status", reply.status)
                .with(
                    "failing checks",
                    agent_model::text::list(body.lines().filter_map(|line| line.strip_prefix("[-]"))),
                )
        }
        Err(fault) => Finding::new(Code::StaticPodFailing, format!("{pod} does not answer")).with_fault(&fault),
    })
}

/// Who spoke, and what they said.
type Words = (&'static str, String);

/// Says why static pods do not answer.
#[derive(Default)]
pub struct PodLogs {
    heard: BTreeMap<String, (Instant, Option<Words>)>,
}

impl PodLogs {
    pub fn forget(&mut self, pod: &str) {
        self.heard.remove(pod);
    }

    /// Adds the pod's last words to a finding, or kubelet's about it if it has not run.
    pub async fn explain(&mut self, ports: &Ports, pod: &str, node: &str, finding: Finding) -> Finding {
        let (at, words) = self.heard.entry(pod.into()).or_insert((Instant::now(), None));
        if at.elapsed() > PAUSE {
            let name = format!("{pod}-{node}");
            let said = own_words(ports, &name).await.map(|words| ("its log", words));
            (*at, *words) = (
                Instant::now(),
                if said.is_some() {
                    said
                } else {
                    kubelets_words(ports, &name).await
                },
            );
        }
        let finding = finding.with("its logs", format!("{}/kube-system_{pod}-{node}_*", paths::POD_LOGS));
        words
            .iter()
            .fold(finding, |finding, (source, words)| finding.with(source, words))
    }
}

async fn own_words(ports: &Ports, pod: &str) -> Option<String> {
    let list = async |directory: &str| ports.files.list(directory).await.unwrap_or_default();
    // kubelet removes the folder of a pod's earlier manifest within a minute.
    let folder = list(paths::POD_LOGS)
        .await
        .into_iter()
        .find(|it| it.starts_with(&format!("kube-system_{pod}_")))?;
    let folder = format!("{}/{folder}", paths::POD_LOGS);
    let folder = format!("{folder}/{}", list(&folder).await.first()?);
    let run = list(&folder)
        .await
        .iter()
        .filter_map(|name| name.strip_suffix(".log")?.parse::<u32>().ok())
        .max()?;
    last_message(ports, &format!("{folder}/{run}.log")).await
}

async fn kubelets_words(ports: &Ports, pod: &str) -> Option<Words> {
    let log = ports.systemd.log(kubelet::UNIT, 200).await.ok()?;
    Some((
        "kubelet says",
        log.into_iter()
            .rfind(|line| line.contains(pod) && line.contains("err="))?,
    ))
}
