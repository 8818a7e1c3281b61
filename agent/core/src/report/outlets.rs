//! Getting word out of a node that nobody can log in to.

use crate::startup::config::ConfigPhase;
use crate::startup::handle::Handle;
use agent_clients::reports::{self, HEARTBEAT};
use agent_clients::store::Store;
use agent_engine::Phase;
use agent_model::finding::Code;
use agent_model::plan::Instance;
use agent_model::status::{ConfigStatus, Evidence, OrderStatus, Status};
use agent_ports::Ports;
use std::time::Duration;
use tokio::time::{Instant, sleep};

/// The console is slow, and EC2 keeps only its last 64 KB.
const CONSOLE_GAP: Duration = Duration::from_secs(20);
const STORE_GAP: Duration = Duration::from_secs(10);

/// Decides what the serial console is told: each new blocker, and that it has cleared.
#[derive(Default)]
pub struct Console {
    blocker: Option<String>,
    spoke: Option<Instant>,
}

impl Console {
    pub fn message(&mut self, status: &Status) -> Option<String> {
        let blocker = status.blocker();
        let code = blocker.map(|finding| finding.code.clone());
        let is_news = code != self.blocker && (code.is_some() || status.ready);
        let is_too_soon = self.spoke.is_some_and(|at| at.elapsed() < CONSOLE_GAP);
        if !is_news || is_too_soon {
            return None;
        }
        self.blocker = code;
        self.spoke = Some(Instant::now());
        let mut lines = vec![status.headline()];
        if let Some(blocker) = blocker {
            for evidence in &blocker.evidence {
                lines.push(format!("  {}: {}", evidence.name, evidence.value));
            }
            lines.push(format!("  fix: {}", blocker.fix));
        }
        Some(lines.iter().map(|line| format!("bootstrap-agent: {line}\n")).collect())
    }
}

/// IAM can confine an instance to a key that holds its ARN, and not to one that holds only its id.
/// A node uses whichever its role allows, and first tries the one that `agent iam-policy` does.
fn key(instance: &Instance, by_arn: bool) -> String {
    let name = if by_arn {
        instance.arn()
    } else {
        instance.id.to_string()
    };
    reports::key(&name)
}

/// The part of a status whose change is reported without waiting for the heartbeat.
#[derive(PartialEq)]
struct Gist {
    ready: bool,
    codes: Vec<String>,
    config: Option<ConfigStatus>,
    takes_orders: bool,
    order: Option<OrderStatus>,
    /// What `agent cluster protect` judges by.
    in_the_way: Vec<Evidence>,
}

/// Keeps this node's object in the store current, if the config asks for that. Never returns.
pub(crate) async fn to_store(ports: &Ports, handle: &Handle) {
    let board = &handle.board;
    let mut sent: Option<(Gist, Instant)> = None;
    let mut by_arn = true;
    loop {
        sleep(STORE_GAP).await;
        let Some(node) = handle.plan().filter(|node| node.reporting.report_to_store) else {
            board.set_warning(ConfigPhase::INFO.name, None);
            continue;
        };
        let status = board.status(ports.host.now());
        let pending = status
            .findings
            .iter()
            .filter(|finding| finding.code == Code::ProtectionPending.id());
        let gist = Gist {
            config: status.config.clone(),
            takes_orders: status.node.takes_orders,
            order: status.node.order.clone(),
            in_the_way: pending.flat_map(|finding| finding.evidence.clone()).collect(),
            ready: status.ready,
            codes: status.findings.iter().map(|finding| finding.code.clone()).collect(),
        };
        if sent
            .as_ref()
            .is_some_and(|(last, at)| *last == gist && at.elapsed() < HEARTBEAT)
        {
            continue;
        }
        let body = serde_json::to_vec(&status).unwrap_or_default();
        let store = Store::of(&node);
        let mut failure = store.put(ports, &key(&node.instance, by_arn), &body).await.err();
        if failure
            .as_ref()
            .is_some_and(|finding| finding.code() == Code::StoreDenied)
        {
            by_arn = !by_arn;
            failure = store.put(ports, &key(&node.instance, by_arn), &body).await.err();
        }
        let is_new = board.set_warning(ConfigPhase::INFO.name, failure.clone());
        if is_new && let Some(finding) = &failure {
            tracing::warn!(
                code = finding.code().id(),
                "cannot report to the store: {finding}. {}",
                finding.fix()
            );
        }
        match failure {
            None => sent = Some((gist, Instant::now())),
            Some(_) => {
                sent = None;
                sleep(5 * STORE_GAP).await;
            }
        }
    }
}
