//! The text of `agent cluster status`: the root causes, then the totals, and the tables last.

use super::{Fleet, Health, NodeRow};
use crate::report::view::{self, BAD, CAUTION, GOOD, QUIET};
use agent_model::text::{duration, list, printable};
use std::collections::BTreeMap;

impl Health {
    fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    fn cell(self) -> String {
        let style = match self {
            Self::Ready => GOOD,
            Self::Blocked | Self::Vacant => BAD,
            Self::Starting | Self::Silent | Self::Unknown => CAUTION,
            Self::Leaving | Self::Warm | Self::Gone => QUIET,
        };
        format!("{style}{:<9}{style:#}", self.name())
    }
}

fn cell(text: &Option<String>) -> String {
    printable(text.as_deref().unwrap_or("-"))
}

/// `i-1`, or `i-1 and 2 more`.
fn some_of(nodes: &[&NodeRow]) -> String {
    match nodes {
        [] => String::new(),
        [only] => only.instance_id.clone(),
        [first, others @ ..] => format!("{} and {} more", first.instance_id, others.len()),
    }
}

impl Fleet {
    pub fn view(&self) -> String {
        let verdict = if self.is_healthy() {
            "is healthy"
        } else {
            "is not healthy"
        };
        let heading = format!("Cluster {} {verdict}\n", self.cluster);
        [
            heading,
            self.causes(),
            self.totals(),
            self.slot_table(),
            self.node_table(),
        ]
        .concat()
    }

    /// One node's finding stands for all that share its code. etcd's members come first, as all else depends on them.
    fn causes(&self) -> String {
        let mut blocked = Vec::from_iter(self.nodes.iter().filter(|node| node.blocker.is_some()));
        blocked.sort_by_key(|node| (node.state == Health::Gone, node.member.is_none()));
        let mut text = String::new();
        while let Some(blocker) = blocked.first().and_then(|node| node.blocker.as_ref()) {
            let has_same_code =
                |node: &&NodeRow| node.blocker.as_ref().is_some_and(|theirs| theirs.code == blocker.code);
            let (alike, others): (Vec<_>, _) = blocked.into_iter().partition(has_same_code);
            text += &format!("\nOn {}:\n{}", some_of(&alike), view::finding(blocker));
            blocked = others;
        }
        for what in &self.unknown {
            text += &format!("\n{CAUTION}unknown{CAUTION:#}: {what}\n");
        }
        text
    }

    fn totals(&self) -> String {
        let mut states = BTreeMap::new();
        let mut warned = BTreeMap::<_, Vec<_>>::new();
        for node in &self.nodes {
            *states.entry(node.state).or_insert(0) += 1;
            for warning in node.warnings.iter().filter(|_| node.state != Health::Gone) {
                warned.entry(&warning.code).or_default().push((node, &warning.summary));
            }
        }
        let counts = states.iter().map(|(state, count)| format!("{count} {}", state.name()));
        let mut text = format!("\nNodes: {}\n", list(counts));
        let runs_another_config = |node: &&NodeRow| {
            let in_use = node.config_sha256.as_ref();
            node.state != Health::Gone && in_use.is_some_and(|sha256| *sha256 != self.config_sha256)
        };
        let behind = Vec::from_iter(self.nodes.iter().filter(runs_another_config));
        text += &format!("Config: sha256 {:.12}", self.config_sha256);
        if !behind.is_empty() {
            text += &format!(", not yet on {}", some_of(&behind));
        }
        text += "\n";
        if !self.pending_protections.is_empty() {
            text += &format!(
                "Pending protections: {}; run `agent cluster protect`\n",
                list(&self.pending_protections)
            );
        }
        for backup in &self.backups {
            let age = backup
                .age_seconds
                .map_or("none".into(), |age| format!("{} old", duration(age)));
            let overdue = if backup.is_overdue { ", which is overdue" } else { "" };
            let proof = backup
                .proof_age_seconds
                .map_or("no restore has been tested yet".into(), |age| {
                    format!("a restore was tested {} ago", duration(age))
                });
            text += &format!(
                "Newest backup of etcd cluster {}: {age}{overdue}; {proof}\n",
                backup.etcd_cluster
            );
        }
        for operation in &self.unfinished {
            text += &format!("Unfinished: {}\n", printable(operation));
        }
        for (code, cases) in &warned {
            let nodes = some_of(&Vec::from_iter(cases.iter().map(|(node, _)| *node)));
            let summary = cases.first().map_or("", |(_, summary)| summary);
            let line = printable(&format!("[{code}] on {nodes}: {summary}"));
            text += &format!("{CAUTION}warning{CAUTION:#}{line}\n");
        }
        text
    }

    fn slot_table(&self) -> String {
        if self.slots.is_empty() {
            return String::new();
        }
        let mut text = format!("\n{QUIET}SLOT         STATE     ZONE         VOLUME                 HOLDER{QUIET:#}\n");
        for slot in &self.slots {
            text += &format!(
                "{:<12} {} {:<12} {:<22} {}\n",
                slot.member,
                slot.state.cell(),
                cell(&slot.zone),
                cell(&slot.volume),
                cell(&slot.holder)
            );
        }
        text
    }

    /// An instance that is gone is listed only if its last report may say why.
    fn node_table(&self) -> String {
        let mut text = format!("\n{QUIET}INSTANCE             STATE     GROUP            REPORTED  DETAIL{QUIET:#}\n");
        for node in self
            .nodes
            .iter()
            .filter(|node| node.state != Health::Gone || node.blocker.is_some())
        {
            let age = cell(&node.age_seconds.map(duration));
            text += &format!(
                "{:<20} {} {:<16} {age:<9} {}\n",
                node.instance_id,
                node.state.cell(),
                cell(&node.group),
                printable(&node.headline)
            );
        }
        text
    }
}
