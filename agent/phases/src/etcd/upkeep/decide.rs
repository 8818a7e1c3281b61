//! When a member is defragmented, and what is done about the alarm NOSPACE.

use agent_clients::etcd::maintenance::Database;
use agent_ports::names::Label;

/// Less is not worth a pause.
const LEAST_GAIN: u64 = 100 << 20;

/// One member of an etcd cluster, as this node sees it.
#[derive(Clone, Debug)]
pub struct Member {
    pub name: Label,
    pub database: Database,
    /// Its file's free pages may hold Secrets in plain text.
    pub owes_scrub: bool,
}

/// An etcd cluster, as its member on this node sees it.
#[derive(Clone, Debug)]
pub struct Cluster {
    pub own: Member,
    /// `Err` names one that does not answer.
    pub others: Result<Vec<Member>, Label>,
    pub quota: u64,
    /// The ids of the members that have raised NOSPACE.
    pub without_space: Vec<String>,
    /// The API server compacts by itself, but not while etcd refuses writes.
    pub awaits_compaction: bool,
    /// The bytes that are free on this member's volume.
    pub room: u64,
}

#[derive(Debug, PartialEq)]
pub enum Step {
    Nothing,
    Compact,
    Defragment,
    ClearAlarm,
    /// Holds why a defragmentation that is owed must wait.
    Wait(String),
}

impl Cluster {
    fn share_of_quota(&self, percent: u64) -> u64 {
        self.quota / 100 * percent
    }

    pub fn is_nearly_full(&self) -> bool {
        self.own.database.size_in_use > self.share_of_quota(80)
    }

    fn needs_defragmenting(&self, member: &Member) -> bool {
        let Database {
            file_size, size_in_use, ..
        } = member.database;
        let gain = file_size.saturating_sub(size_in_use);
        let is_mostly_empty = gain > LEAST_GAIN && gain > size_in_use;
        let nears_the_quota = file_size > self.share_of_quota(80) && gain > self.share_of_quota(10);
        is_mostly_empty || nears_the_quota || member.owes_scrub
    }

    pub fn next_step(&self) -> Step {
        let own = &self.own;
        let has_room = own.database.file_size < self.share_of_quota(90);
        if !self.without_space.is_empty() && !has_room && self.awaits_compaction {
            return Step::Compact;
        }
        if self.needs_defragmenting(own) {
            return self.obstacle().map_or(Step::Defragment, Step::Wait);
        }
        if has_room && self.without_space.contains(&own.database.member_id) {
            return Step::ClearAlarm;
        }
        Step::Nothing
    }

    /// Members go in the order of their names, and the leader last. That holds even while etcd can write no lock.
    fn obstacle(&self) -> Option<String> {
        let others = match &self.others {
            Ok(others) => others,
            Err(silent) => return Some(format!("member {silent} does not answer")),
        };
        let place = |member: &Member| (member.database.is_leader, member.name.clone());
        let is_ahead = |other: &&Member| self.needs_defragmenting(other) && place(other) < place(&self.own);
        if let Some(ahead) = others.iter().find(is_ahead) {
            return Some(format!("member {} goes first", ahead.name));
        }
        let copy = self.own.database.size_in_use;
        (self.room < copy + copy / 4).then(|| "its volume has no room for a copy of the database".into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Sizes are in MiB.
    fn member(name: &str, file_size: u64, size_in_use: u64) -> Member {
        let database = Database {
            version: None,
            member_id: name.into(),
            is_leader: name == "a",
            revision: 1,
            file_size: file_size << 20,
            size_in_use: size_in_use << 20,
        };
        Member {
            name: name.parse().unwrap(),
            database,
            owes_scrub: false,
        }
    }

    fn cluster(own: Member, other: Member) -> Cluster {
        Cluster {
            own,
            others: Ok(vec![other]),
            quota: 2000 << 20,
            without_space: Vec::new(),
            awaits_compaction: false,
            room: 10_000 << 20,
        }
    }

    #[test]
    fn a_member_is_defragmented_only_if_that_pays() {
        for (file_size, size_in_use, step) in [
            (90, 5, Step::Nothing),
            (1000, 600, Step::Nothing),
            (1000, 400, Step::Defragment),
            (1700, 1400, Step::Defragment),
            (1700, 1600, Step::Nothing),
        ] {
            let cluster = cluster(member("b", file_size, size_in_use), member("a", 10, 10));
            assert_eq!(cluster.next_step(), step, "{size_in_use} of {file_size}");
        }
    }

    #[test]
    fn it_waits_for_followers_for_a_silent_member_and_for_room() {
        let owing = |name| member(name, 1000, 400);
        let waits = |cluster: Cluster| matches!(cluster.next_step(), Step::Wait(_));
        assert!(waits(cluster(owing("a"), owing("c"))));
        assert!(waits(cluster(owing("c"), owing("b"))));
        let first = cluster(owing("c"), owing("a"));
        assert_eq!(first.next_step(), Step::Defragment);
        assert!(waits(Cluster {
            others: Err("a".parse().unwrap()),
            ..first.clone()
        }));
        assert!(waits(Cluster {
            room: 400 << 20,
            ..first
        }));
    }

    #[test]
    fn the_alarm_is_cleared_only_once_there_is_room() {
        let step = |size_in_use, file_size, awaits_compaction| {
            let cluster = Cluster {
                without_space: vec!["b".into()],
                awaits_compaction,
                ..cluster(member("b", file_size, size_in_use), member("a", 10, 10))
            };
            cluster.next_step()
        };
        assert_eq!(step(2000, 2000, true), Step::Compact);
        assert_eq!(step(2000, 2000, false), Step::Nothing);
        assert_eq!(step(500, 2000, false), Step::Defragment);
        assert_eq!(step(500, 500, true), Step::ClearAlarm);
    }
}
