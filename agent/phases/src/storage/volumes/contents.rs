//! The table that decides whether a disk is formatted, mounted or left alone.

use agent_model::marks;
use agent_ports::{Filesystem, Format, Probe};

/// What is known of a volume's past. It exists only if every source that could say "used" was read.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct History {
    pub used_by_tag: bool,
    pub used_by_store: bool,
    /// It was tagged with the UUID that we would give it.
    pub has_planned_uuid: bool,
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
    OurStaleSignatures,
    Ours(Filesystem),
    /// A filesystem that the agent did not label.
    Unlabelled(Filesystem),
    Other(String),
}

enum Past {
    Unused { has_planned_uuid: bool },
    Used,
    FromSnapshot(String),
}

impl History {
    fn is_used(&self) -> bool {
        self.used_by_tag || self.used_by_store
    }

    fn past(&self) -> Past {
        if self.is_used() {
            return Past::Used;
        }
        match &self.snapshot {
            Some(snapshot) => Past::FromSnapshot(snapshot.clone()),
            None => Past::Unused {
                has_planned_uuid: self.has_planned_uuid,
            },
        }
    }
}

/// `root` lists the root directory of an unlabelled ext4 filesystem.
pub fn verdict(probe: &Probe, root: Option<&[String]>, history: &History, ours: &Format) -> Verdict {
    // No catch-all arm: a new kind of disk makes someone decide.
    match (contents(probe, ours), history.past()) {
        (Contents::Nothing, Past::Unused { .. }) => Verdict::Format,
        (Contents::OurStaleSignatures, Past::Unused { has_planned_uuid: true }) => Verdict::Format,
        (Contents::Nothing, Past::Used) => Verdict::Emptied("it is marked as used".into()),
        (Contents::Nothing, Past::FromSnapshot(snapshot)) => Verdict::Emptied(format!("it was made from {snapshot}")),
        (
            Contents::OurStaleSignatures,
            Past::Unused {
                has_planned_uuid: false,
            }
            | Past::Used
            | Past::FromSnapshot(_),
        ) => Verdict::Foreign("this member's filesystem, with its primary superblock gone".into()),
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
    !history.is_used() && contents(probe, ours) == Contents::Unlabelled(Filesystem::Ext4)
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
    }
    if let Some(table) = table.filter(|table| *table != "atari") {
        return Contents::Other(format!("a {table} partition table"));
    }
    let real_partition = if partitions_are_false {
        None
    } else {
        probe.partitions.first()
    };
    if let Some(name) = probe.holders.first().or(real_partition) {
        return Contents::Other(format!("the device {name}"));
    }
    let Some(signature) = probe.signature.as_ref().filter(|_| !probe.unfinished) else {
        return match traces().find(|trace| trace.uuid != Some(ours.uuid)) {
            Some(other) => Contents::Other(format!(
                "the remains of {} data, with the primary signature gone",
                other.kind
            )),
            None if traces().next().is_some() => Contents::OurStaleSignatures,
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

    /// Whose filesystem a superblock belongs to.
    #[derive(Clone, Copy, Debug, Default, PartialEq)]
    enum Superblock {
        #[default]
        Absent,
        Ours,
        Foreign,
    }

    impl Superblock {
        const ALL: [Self; 3] = [Self::Absent, Self::Ours, Self::Foreign];

        fn signature(self) -> Option<Signature> {
            match self {
                Self::Absent => None,
                Self::Ours => Some(signature("xfs", 1, Some("ba1-00000001"))),
                Self::Foreign => Some(signature("ext4", 2, None)),
            }
        }
    }

    #[derive(Clone, Copy, Debug, Default)]
    enum Table {
        #[default]
        Absent,
        /// Random bytes can pass for one.
        Atari,
        Gpt,
    }

    /// One combination of what a probe and a history can say.
    #[derive(Clone, Copy, Debug, Default)]
    struct Case {
        primary: Superblock,
        /// A superblock that is left elsewhere on the disk.
        stale: Superblock,
        table: Table,
        mkfs_is_unfinished: bool,
        signatures_conflict: bool,
        has_partition: bool,
        has_holder: bool,
        used_by_tag: bool,
        used_by_store: bool,
        has_planned_uuid: bool,
        is_from_snapshot: bool,
    }

    impl Case {
        /// When a disk may be formatted. This is the specification.
        fn may_be_formatted(&self) -> bool {
            let was_never_used = !self.used_by_tag && !self.used_by_store && !self.is_from_snapshot;
            let shows_our_mkfs = self.primary == Superblock::Ours || self.stale == Superblock::Ours;
            let has_no_real_partitions = match self.table {
                // Our mkfs may have overwritten a false table, whose partitions the kernel still shows.
                Table::Absent => !self.has_partition || shows_our_mkfs,
                Table::Atari => true,
                Table::Gpt => false,
            };
            let has_no_filesystem = match self.primary {
                Superblock::Absent => true,
                Superblock::Ours => self.mkfs_is_unfinished && self.has_planned_uuid,
                Superblock::Foreign => false,
            };
            let has_no_earlier_data = match self.stale {
                Superblock::Absent => true,
                Superblock::Ours => self.has_planned_uuid,
                Superblock::Foreign => false,
            };
            was_never_used
                && !self.signatures_conflict
                && !self.has_holder
                && has_no_real_partitions
                && has_no_filesystem
                && has_no_earlier_data
        }

        fn probe(&self) -> Probe {
            Probe {
                signature: self.primary.signature(),
                remains: Vec::from_iter(self.stale.signature()),
                partition_table: match self.table {
                    Table::Absent => None,
                    Table::Atari => Some("atari".into()),
                    Table::Gpt => Some("gpt".into()),
                },
                unfinished: self.mkfs_is_unfinished,
                conflicting: self.signatures_conflict,
                partitions: if self.has_partition { vec!["p1".into()] } else { vec![] },
                holders: if self.has_holder { vec!["dm-0".into()] } else { vec![] },
            }
        }

        fn history(&self) -> History {
            History {
                used_by_tag: self.used_by_tag,
                used_by_store: self.used_by_store,
                has_planned_uuid: self.has_planned_uuid,
                snapshot: self.is_from_snapshot.then(|| "snap-1".into()),
            }
        }
    }

    /// Replaces each case with one copy for each value of a field.
    fn vary<T: Copy>(cases: &mut Vec<Case>, values: &[T], field: fn(&mut Case) -> &mut T) {
        for mut case in std::mem::take(cases) {
            for value in values {
                *field(&mut case) = *value;
                cases.push(case);
            }
        }
    }

    fn every_case() -> Vec<Case> {
        let both = [false, true];
        let tables = [Table::Absent, Table::Atari, Table::Gpt];
        let mut cases = vec![Case::default()];
        vary(&mut cases, &Superblock::ALL, |case| &mut case.primary);
        vary(&mut cases, &Superblock::ALL, |case| &mut case.stale);
        vary(&mut cases, &tables, |case| &mut case.table);
        vary(&mut cases, &both, |case| &mut case.mkfs_is_unfinished);
        vary(&mut cases, &both, |case| &mut case.signatures_conflict);
        vary(&mut cases, &both, |case| &mut case.has_partition);
        vary(&mut cases, &both, |case| &mut case.has_holder);
        vary(&mut cases, &both, |case| &mut case.used_by_tag);
        vary(&mut cases, &both, |case| &mut case.used_by_store);
        vary(&mut cases, &both, |case| &mut case.has_planned_uuid);
        vary(&mut cases, &both, |case| &mut case.is_from_snapshot);
        cases
    }

    #[test]
    fn formatting_needs_every_proof() {
        let cases = every_case();
        assert_eq!(cases.len(), 3 * 3 * 3 * 256);
        assert!(cases.iter().any(Case::may_be_formatted));
        for case in cases {
            let is_formatted = verdict(&case.probe(), None, &case.history(), &ours()) == Verdict::Format;
            assert_eq!(is_formatted, case.may_be_formatted(), "{case:?}");
        }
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
