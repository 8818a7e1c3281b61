//! The table that decides whether a disk is formatted, mounted or left alone.

use agent_model::marks;
use agent_ports::{Filesystem, Format, Probe};

/// What is known of a volume's past. It exists only if every source that could say "used" was read.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct History {
    pub used_by_tag: bool,
    pub used_by_store: bool,
    /// It was tagged with the UUID that we would give it.
    pub announced: bool,
    pub snapshot: Option<String>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    Format,
    Mount(Filesystem),
    /// It should hold data and shows none, for this reason.
    Emptied(String),
    /// It holds this.
    Foreign(String),
}

#[derive(Debug, PartialEq, Eq)]
enum Contents {
    Nothing,
    /// Only traces of a filesystem with the UUID that this volume would get.
    OurRemains,
    Ours(Filesystem),
    /// A filesystem that the agent did not label.
    Unlabelled(Filesystem),
    Other(String),
}

enum Past {
    Unused { announced: bool },
    Used,
    FromSnapshot(String),
}

/// `root` lists the root directory of an unlabelled ext4 filesystem.
pub fn verdict(probe: &Probe, root: Option<&[String]>, history: &History, ours: &Format) -> Verdict {
    let past = match &history.snapshot {
        _ if history.used_by_tag || history.used_by_store => Past::Used,
        Some(snapshot) => Past::FromSnapshot(snapshot.clone()),
        None => Past::Unused {
            announced: history.announced,
        },
    };
    // No catch-all arm: a new kind of disk makes someone decide.
    match (contents(probe, ours), past) {
        (Contents::Nothing, Past::Unused { .. }) => Verdict::Format,
        (Contents::OurRemains, Past::Unused { announced: true }) => Verdict::Format,
        (Contents::Nothing, Past::Used) => Verdict::Emptied("it is marked as used".into()),
        (Contents::Nothing, Past::FromSnapshot(snapshot)) => Verdict::Emptied(format!("it was made from {snapshot}")),
        (Contents::OurRemains, Past::Unused { announced: false } | Past::Used | Past::FromSnapshot(_)) => {
            Verdict::Foreign("this member's filesystem, with its primary superblock gone".into())
        }
        (Contents::Ours(filesystem), _) | (Contents::Unlabelled(filesystem), Past::Used) => Verdict::Mount(filesystem),
        (Contents::Unlabelled(filesystem), Past::Unused { .. } | Past::FromSnapshot(_)) => match root {
            Some(names) if names.iter().all(|name| is_known(name)) => Verdict::Mount(filesystem),
            Some(names) => Verdict::Foreign(format!(
                "an ext4 filesystem with {}",
                agent_model::text::list(names.iter().take(10))
            )),
            None => Verdict::Foreign(format!(
                "an {} filesystem that the agent did not make",
                filesystem.name()
            )),
        },
        (Contents::Other(what), _) => Verdict::Foreign(what),
    }
}

/// Whether only a look at the root directory can tell whose the filesystem is.
pub fn needs_listing(probe: &Probe, history: &History, ours: &Format) -> bool {
    !history.used_by_tag && !history.used_by_store && contents(probe, ours) == Contents::Unlabelled(Filesystem::Ext4)
}

/// What mkfs, etcd-manager and protokube put at the top of a volume.
fn is_known(name: &str) -> bool {
    matches!(
        name,
        "lost+found" | "data" | "data-trashcan" | "myid" | "pki" | "state" | "k8s.io" | "var"
    )
}

fn contents(probe: &Probe, ours: &Format) -> Contents {
    // Atari's table has no magic number, so one new disk in about 1,800 seems to have one.
    let table = probe.partition_table.as_deref();
    let traces = || probe.signature.iter().chain(&probe.remains);
    // Some kernels make partitions of it, and keep showing them after our mkfs has overwritten the table.
    let partitions_are_false = table.is_some() || traces().any(|trace| trace.uuid == Some(ours.uuid));
    if probe.conflicting {
        return Contents::Other("signatures that contradict each other".into());
    } else if let Some(table) = table.filter(|table| *table != "atari") {
        return Contents::Other(format!("a {table} partition table"));
    } else if let Some(name) = probe
        .holders
        .first()
        .or(probe.partitions.first().filter(|_| !partitions_are_false))
    {
        return Contents::Other(format!("the device {name}"));
    }
    let Some(signature) = probe.signature.as_ref().filter(|_| !probe.unfinished) else {
        return match traces().find(|trace| trace.uuid != Some(ours.uuid)) {
            Some(other) => Contents::Other(format!(
                "the remains of {} data, with the primary signature gone",
                other.kind
            )),
            None if traces().next().is_some() => Contents::OurRemains,
            None => Contents::Nothing,
        };
    };
    match (Filesystem::named(&signature.kind), signature.label.as_deref()) {
        (None, _) => Contents::Other(format!("{} data", signature.kind)),
        (Some(filesystem), Some(label)) if label == ours.label => Contents::Ours(filesystem),
        (Some(_), Some(label)) if label.starts_with(marks::LABEL_PREFIX) => Contents::Other(format!(
            "another cluster's or member's data, labelled {label} and not {}",
            ours.label
        )),
        (Some(filesystem), _) => Contents::Unlabelled(filesystem),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use agent_ports::Signature;
    use uuid::Uuid;

    fn ours() -> Format {
        Format {
            filesystem: Filesystem::Ext4,
            uuid: Uuid::from_u128(1),
            label: "ba1-00000001".into(),
        }
    }

    fn signature(kind: &str, uuid: u128, label: Option<&str>) -> Signature {
        Signature {
            kind: kind.into(),
            uuid: Some(Uuid::from_u128(uuid)),
            label: label.map(String::from),
        }
    }

    /// Every combination of what a probe and a history can say.
    #[test]
    fn formatting_needs_every_proof() {
        let signatures = [
            None,
            Some(signature("xfs", 1, Some("ba1-00000001"))),
            Some(signature("ext4", 2, None)),
        ];
        let mut formats = 0;
        for case in 0..(3 * 3 * 3) << 8 {
            let (bit, choice) = (|n: usize| case >> n & 1 == 1, |n: u32| (case >> 8) / 3_usize.pow(n) % 3);
            let probe = Probe {
                signature: signatures[choice(0)].clone(),
                partition_table: [None, Some("atari"), Some("gpt")][choice(1)].map(String::from),
                remains: signatures[choice(2)].iter().cloned().collect(),
                unfinished: bit(0),
                conflicting: bit(1),
                partitions: Vec::from_iter(bit(2).then(|| "p1".into())),
                holders: Vec::from_iter(bit(3).then(|| "dm-0".into())),
            };
            let snapshot = bit(7).then(|| "snap-1".into());
            let history = History {
                used_by_tag: bit(4),
                used_by_store: bit(5),
                announced: bit(6),
                snapshot,
            };
            let never_used = !bit(4) && !bit(5) && !bit(7);
            let unstructured =
                !bit(1) && !bit(3) && [!bit(2) || choice(0) == 1 || choice(2) == 1, true, false][choice(1)];
            let no_filesystem = [true, bit(0) && bit(6), false][choice(0)];
            let no_remains = [true, bit(6), false][choice(2)];
            let formatted = verdict(&probe, None, &history, &ours()) == Verdict::Format;
            assert_eq!(
                formatted,
                never_used && unstructured && no_filesystem && no_remains,
                "{probe:?} {history:?}"
            );
            formats += usize::from(formatted);
        }
        assert!(formats > 0);
    }

    #[test]
    fn an_unlabelled_filesystem_is_mounted_only_if_empty_or_kops() {
        let probe = Probe {
            signature: Some(signature("ext4", 2, None)),
            ..Probe::default()
        };
        let with = |names: &[&str]| {
            let names: Vec<String> = names.iter().map(|name| name.to_string()).collect();
            verdict(&probe, Some(&names), &History::default(), &ours())
        };
        assert_eq!(with(&["lost+found"]), Verdict::Mount(Filesystem::Ext4));
        assert_eq!(
            with(&["lost+found", "data", "pki", "state"]),
            Verdict::Mount(Filesystem::Ext4)
        );
        assert_eq!(
            with(&["lost+found", "member"]),
            Verdict::Foreign("an ext4 filesystem with lost+found, member".into())
        );
    }

    #[test]
    fn the_stored_formats_do_not_change() {
        assert_eq!(marks::label("prod.example.com", "main", "a"), "ba1-0ab8817e");
        assert_eq!(
            marks::planned_value(&"vol-0123456789abcdef0".parse().unwrap()),
            "v1/64c8f9d5-31dc-85da-a234-a0142b6b08a6"
        );
    }
}
