//! The table that decides whether a member may start, and on what.

use super::look::{MemberState, stamp};
use super::{Change, LocalMember, SNAPSHOT};
use agent_clients::etcd::Member;
use agent_model::finding::{Code, Finding};
use agent_model::render::etcd::{IfEmpty, MemberSpec};
use agent_model::text;
use agent_ports::SCRATCH_PREFIX;

type Next = agent_engine::Next<Change, ()>;

pub fn next(own: &LocalMember, sight: &MemberState) -> Next {
    let LocalMember { seat, .. } = own;
    let (ours, stamp_file) = stamp(seat);
    let has_started = sight.entry.as_ref().is_ok_and(|entry| entry.started);
    // No catch-all arm: a new state of a volume makes someone decide.
    match (&sight.stamp, sight.has_data, has_started) {
        (Some(found), _, _) if *found != ours => {
            let summary = format!("{} holds the data of another etcd cluster or member", seat.volume);
            Next::Refuse(
                Finding::new(Code::EtcdVolumeSuperseded, summary)
                    .with("stamp", found)
                    .with("expected", ours),
            )
        }
        (None, true, _) => Next::Refuse(foreign(seat, "etcd data that has no stamp")),
        (Some(_) | None, false, true) => Next::Refuse(lost(seat)),
        (Some(_), true, _) => run(own, sight),
        (None, false, false) => {
            match Vec::from_iter(
                sight
                    .root
                    .iter()
                    .filter(|it| !["lost+found", "etcd"].contains(&it.as_str())),
            ) {
                others if others.is_empty() => Next::change(Change::WriteOnVolume(stamp_file)),
                others => Next::Refuse(foreign(seat, text::list(others))),
            }
        }
        (Some(_), false, false) => match &sight.entry {
            Ok(entry) => start_empty(own, entry, sight),
            Err(unknown) => Next::Wait(unknown.clone()),
        },
    }
}

fn foreign(seat: &MemberSpec, what: impl std::fmt::Display) -> Finding {
    Finding::new(
        Code::EtcdFoundingRefused,
        format!("{} is recorded as a new member's, but holds {what}", seat.volume),
    )
}

fn lost(
    MemberSpec {
        member, etcd, volume, ..
    }: &MemberSpec,
) -> Finding {
    let summary = format!(
        "member {member} of etcd cluster {} has run before, and its data is gone from {volume}",
        etcd.name
    );
    Finding::new(Code::EtcdDiskLost, summary).fixed_by(format!(
        "Move the tags of {volume} to a new volume, terminate this instance, and run on any member: agent member replace {member}"
    ))
}

/// The files with which the member runs. The manifest comes last, since it starts etcd.
fn files(seat: &MemberSpec, sight: &MemberState, if_empty: &IfEmpty) -> Vec<Change> {
    let (config, manifest) = (seat.config(if_empty), seat.manifest());
    let changes = [
        sight.issue.clone().map(Change::Issue),
        (sight.config.as_ref() != Some(&config.content)).then_some(Change::WriteOnVolume(config)),
        (sight.manifest.as_ref() != Some(&manifest.content)).then_some(Change::Write(manifest)),
    ];
    changes.into_iter().flatten().collect()
}

fn leftovers(seat: &MemberSpec, sight: &MemberState) -> Vec<Change> {
    let scratch = sight.directory.iter().filter(|name| name.starts_with(SCRATCH_PREFIX));
    scratch
        .map(|name| Change::RemoveScratch(format!("{}/{name}", seat.directory())))
        .collect()
}

/// The store has just said that this volume is the member's, and that the member has never started.
fn start_empty(own: &LocalMember, entry: &Member, sight: &MemberState) -> Next {
    let seat = &own.seat;
    let founders = own.founders.iter().map(|founder| seat.peer(founder)).collect();
    let if_empty = match (&sight.peers, &own.snapshot) {
        (Some(Err(finding)), _) => return Next::Wait(finding.clone()),
        (Some(Ok((via, listed))), _) => {
            let (via, peer_url) = (via.clone(), seat.peer(&seat.member).1);
            match listed.iter().find(|it| it.peer_url == peer_url) {
                Some(old) if Some(&old.id) == entry.replaces.as_ref() => {
                    return Next::change(Change::RemoveLost {
                        via,
                        id: old.id.clone(),
                    });
                }
                None => return Next::change(Change::AddLearner { via, peer_url }),
                Some(it) if !it.name.is_empty() || !it.is_learner => return Next::Refuse(lost(seat)),
                Some(_) => {}
            }
            // etcd matches members by their URLs, and of the names only ours matters.
            let named = listed.iter().map(|it| match it.peer_url == peer_url {
                true => seat.peer(&seat.member),
                false => (format!("peer.{}", it.id), it.peer_url.clone()),
            });
            IfEmpty::Join(named.collect())
        }
        (None, Some(key)) => {
            let (missing, to) = (
                !sight.directory.iter().any(|it| it == SNAPSHOT),
                format!("{}/{SNAPSHOT}", seat.directory()),
            );
            let download = missing.then(|| Change::Download { key: key.clone(), to });
            let restore = Change::Restore(seat.clone().into(), founders);
            return Next::Do(
                leftovers(seat, sight)
                    .into_iter()
                    .chain(download)
                    .chain([restore])
                    .collect(),
            );
        }
        (None, None) => IfEmpty::Found(founders),
    };
    match files(seat, sight, &if_empty) {
        // A member that is healthy and had no log has started between those two looks.
        changes if changes.is_empty() => sight.trouble.clone().map_or(Next::LookAgain, Next::Wait),
        changes => Next::Do(changes),
    }
}

/// It has its data, and may never again start without.
fn run(LocalMember { seat, .. }: &LocalMember, sight: &MemberState) -> Next {
    let mut changes = files(seat, sight, &IfEmpty::Exit);
    // The manifest is the last of them, and writing it restarts etcd.
    match (&sight.restart, changes.len()) {
        (Some(Err(finding)), 1) => return Next::Wait(finding.clone()),
        (Some(Ok(via)), _) => changes
            .last_mut()
            .into_iter()
            .for_each(|change| *change = Change::Restart(via.clone(), seat.clone().into())),
        (Some(Err(_)) | None, _) => {}
    }
    changes.extend(leftovers(seat, sight));
    // A founder votes from its first moment, whether or not it has been seen healthy.
    let is_unrecorded = sight.entry.as_ref().is_ok_and(|entry| !entry.started && !entry.joins);
    changes.extend(is_unrecorded.then(|| Change::RecordStarted(seat.clone().into())));
    let has_snapshot = sight.directory.iter().any(|name| name == SNAPSHOT);
    changes.extend(has_snapshot.then(|| Change::RemoveSnapshot(format!("{}/{SNAPSHOT}", seat.directory()))));
    if !changes.is_empty() {
        return Next::Do(changes);
    }
    let peer_url = seat.peer(&seat.member).1;
    match (&sight.trouble, &sight.entry, &sight.peers) {
        (Some(finding), ..) | (None, Err(finding), _) | (None, Ok(_), Some(Err(finding))) => {
            Next::Wait(finding.clone())
        }
        (None, Ok(_), Some(Ok((via, listed)))) => match listed.iter().find(|it| it.peer_url == peer_url) {
            Some(learner) if learner.is_learner => Next::change(Change::Promote {
                via: via.clone(),
                id: learner.id.clone(),
            }),
            Some(_) => Next::change(Change::RecordStarted(seat.clone().into())),
            None => Next::Refuse(lost(seat)),
        },
        (None, Ok(_), None) => Next::Ready((), String::new()),
    }
}
