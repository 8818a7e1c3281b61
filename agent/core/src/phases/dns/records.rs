//! From the sets that a name has to the changes that make them ours.

use crate::finding::{Code, Finding};
use crate::names::DnsName;
use crate::ports::{Change, RecordSet};
use crate::text;
use serde::{Deserialize, Serialize};
use std::net::IpAddr;

/// kOps creates records with these, for whoever holds the name to replace.
const PLACEHOLDERS: [&str; 2] = ["203.0.113.123", "fd00:dead:add::"];

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Wanted {
    pub name: DnsName,
    pub addresses: Vec<IpAddr>,
    pub ttl: u32,
    /// The value of the TXT record that says whose the name is.
    pub mark: String,
}

/// A member's names belong to its slot and not to an instance, so that they pass to the slot's next holder.
pub fn mark(cluster: &str, owner: &str) -> String {
    format!("\"heritage=bootstrap-agent,format=1,cluster={cluster},owner={owner}\"")
}

impl Wanted {
    pub fn addresses_of(&self, kind: &str) -> Vec<IpAddr> {
        self.addresses.iter().copied().filter(|address| address.is_ipv4() == (kind == "A")).collect()
    }

    /// Each changed set is deleted by its exact values and created anew, so a concurrent writer fails the batch.
    pub fn changes(&self, existing: &[RecordSet]) -> Result<Vec<Change>, Finding> {
        let of_kind = |kind: &str| existing.iter().find(|set| set.kind == kind);
        let marks = of_kind("TXT").map(|set| set.values.clone()).unwrap_or_default();
        let is_ours = marks.contains(&self.mark);
        let is_placeholder =
            |value: &String| PLACEHOLDERS.iter().any(|it| it.parse::<IpAddr>().ok() == value.parse().ok());
        let is_foreign = |set: &&RecordSet| match set.kind.as_str() {
            "CNAME" | "NS" => true,
            "A" | "AAAA" => set.routing.is_some() || !(is_ours || set.values.iter().all(is_placeholder)),
            "TXT" => {
                set.routing.is_some() || !(is_ours || set.values.iter().all(|value| value.contains("/owner=kops-")))
            }
            _ => false,
        };
        if existing.iter().any(|set| is_foreign(&set)) {
            let finding =
                Finding::new(Code::RecordForeign, format!("{} has a record that is not this node's", self.name));
            let shown = |set: &RecordSet| text::list(set.values.iter().chain(&set.routing));
            return Err(existing
                .iter()
                .fold(finding, |it, set| it.with(&set.kind, shown(set)))
                .with("our mark", &self.mark));
        }

        let set = |kind: &str, values| RecordSet {
            name: self.name.to_string(),
            kind: kind.into(),
            ttl: self.ttl,
            values,
            routing: None,
        };
        let mut changes = Vec::new();
        for kind in ["A", "AAAA"] {
            let wanted = self.addresses_of(kind);
            let is_right = |old: &RecordSet| {
                old.values.iter().map(|value| value.parse().ok()).eq(wanted.iter().copied().map(Some))
            };
            if !of_kind(kind).is_some_and(|old| is_right(old) && old.ttl == self.ttl) {
                changes.extend(of_kind(kind).cloned().map(Change::Delete));
                let values: Vec<String> = wanted.iter().map(IpAddr::to_string).collect();
                changes.extend((!values.is_empty()).then(|| Change::Create(set(kind, values))));
            }
        }
        if !is_ours {
            changes.extend(of_kind("TXT").cloned().map(Change::Delete));
            changes.push(Change::Create(set("TXT", [marks, vec![self.mark.clone()]].concat())));
        }
        Ok(changes)
    }
}
