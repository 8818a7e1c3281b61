//! The table that decides whether a member may start, and on what.

use super::look::{MemberState, Restart, identity, identity_file};
use super::{Change, LocalMember, SNAPSHOT, snapshot_path};
use agent_clients::etcd::Member;
use agent_model::file::File;
use agent_model::finding::{Code, Finding};
use agent_model::render::etcd::{IfEmpty, MemberSpec};
use agent_model::text;
use agent_ports::SCRATCH_PREFIX;

type Next = agent_engine::Next<Change, ()>;

pub fn next(local: &LocalMember, state: &MemberState) -> Next {
    let spec = &local.spec;
    let ours = identity(spec);
    let has_started = state.entry.as_ref().is_ok_and(|entry| entry.started);
    // No catch-all arm: a new state of a volume makes someone decide.
    match (&state.identity, state.has_data, has_started) {
        (Some(found), _, _) if *found != ours => {
            let summary = format!("{} holds the data of another etcd cluster or member", spec.volume);
            let finding = Finding::new(Code::EtcdVolumeSuperseded, summary);
            Next::Refuse(finding.with("stamp", found).with("expected", ours))
        }
        (None, true, _) => Next::Refuse(foreign(spec, "etcd data that has no stamp")),
        (Some(_) | None, false, true) => Next::Refuse(lost(spec)),
        (Some(_), true, _) => run_with_data(spec, state),
        (None, false, false) => adopt_if_empty(spec, state),
        (Some(_), false, false) => match &state.entry {
            Ok(entry) => start_empty(local, entry, state),
            Err(unknown) => Next::Wait(unknown.clone()),
        },
    }
}

fn foreign(spec: &MemberSpec, what: impl std::fmt::Display) -> Finding {
    let summary = format!("{} is recorded as a new member's, but holds {what}", spec.volume);
    Finding::new(Code::EtcdFoundingRefused, summary)
}

fn lost(spec: &MemberSpec) -> Finding {
    let MemberSpec { member, volume, .. } = spec;
    let summary = format!(
        "member {member} of etcd cluster {} has run before, and its data is gone from {volume}",
        spec.etcd.name
    );
    Finding::new(Code::EtcdDiskLost, summary)
        .fixed_by(format!("Run: agent cluster member replace {member} --new-volume"))
}

/// Gives a volume the member's identity file, unless it holds somebody else's files.
fn adopt_if_empty(spec: &MemberSpec, state: &MemberState) -> Next {
    let is_expected = |name: &str| matches!(name, "lost+found" | "etcd");
    let unexpected: Vec<_> = state.root.iter().filter(|name| !is_expected(name)).collect();
    if !unexpected.is_empty() {
        return Next::Refuse(foreign(spec, text::list(unexpected)));
    }
    Next::change(Change::WriteOnVolume(identity_file(spec)))
}

/// Brings the certificate and the config up to date. They go before the manifest, since writing that starts etcd.
fn prerequisites(spec: &MemberSpec, state: &MemberState, if_empty: &IfEmpty) -> Vec<Change> {
    let mut changes = Vec::new();
    if let Some(issue) = &state.issue {
        changes.push(Change::Issue(issue.clone()));
    }
    let config = spec.config(if_empty);
    if state.config.as_ref() != Some(&config.content) {
        changes.push(Change::WriteOnVolume(config));
    }
    changes
}

/// The manifest to write, if the one on the disk is missing or differs.
fn owed_manifest(spec: &MemberSpec, state: &MemberState) -> Option<File> {
    let manifest = spec.manifest();
    if state.manifest.as_ref() == Some(&manifest.content) {
        return None;
    }
    Some(manifest)
}

/// Removes what interrupted downloads and restores have left.
fn remove_scratch(spec: &MemberSpec, state: &MemberState) -> Vec<Change> {
    let scratch = state.directory.iter().filter(|name| name.starts_with(SCRATCH_PREFIX));
    scratch
        .map(|name| Change::RemoveScratch(format!("{}/{name}", spec.directory())))
        .collect()
}

fn has_snapshot(state: &MemberState) -> bool {
    state.directory.iter().any(|name| name == SNAPSHOT)
}

/// The store has just said that this volume is the member's, and that the member has never started.
fn start_empty(local: &LocalMember, entry: &Member, state: &MemberState) -> Next {
    let spec = &local.spec;
    let founders = local.founders.iter().map(|founder| spec.peer(founder)).collect();
    let if_empty = match (&state.peers, &local.snapshot) {
        (Some(Err(finding)), _) => return Next::Wait(finding.clone()),
        (Some(Ok((via, listed))), _) => {
            let via = via.clone();
            let (_, peer_url) = spec.peer(&spec.member);
            let Some(ours) = listed.iter().find(|member| member.peer_url == peer_url) else {
                return Next::change(Change::AddLearner { via, peer_url });
            };
            if Some(&ours.id) == entry.replaces.as_ref() {
                let id = ours.id.clone();
                return Next::change(Change::RemoveLost { via, id });
            }
            // etcd lists a member without a name until it has started once.
            let is_new_learner = ours.is_learner && ours.name.is_empty();
            if !is_new_learner {
                return Next::Refuse(lost(spec));
            }
            // etcd matches members by their URLs, and of the names only ours matters.
            let named = listed.iter().map(|member| {
                if member.peer_url == peer_url {
                    spec.peer(&spec.member)
                } else {
                    (format!("peer.{}", member.id), member.peer_url.clone())
                }
            });
            IfEmpty::Join(named.collect())
        }
        (None, Some(key)) => return restore_snapshot(spec, state, key, founders),
        (None, None) => IfEmpty::Found(founders),
    };
    let mut changes = prerequisites(spec, state, &if_empty);
    if let Some(manifest) = owed_manifest(spec, state) {
        changes.push(Change::Write(manifest));
    }
    if !changes.is_empty() {
        return Next::Do(changes);
    }
    match &state.trouble {
        Some(finding) => Next::Wait(finding.clone()),
        // A member that is healthy and had no log has started between those two looks.
        None => Next::LookAgain,
    }
}

fn restore_snapshot(spec: &MemberSpec, state: &MemberState, key: &str, founders: Vec<(String, String)>) -> Next {
    let mut changes = remove_scratch(spec, state);
    if !has_snapshot(state) {
        changes.push(Change::Download {
            key: key.into(),
            to: snapshot_path(spec),
        });
    }
    changes.push(Change::Restore(spec.clone().into(), founders));
    Next::Do(changes)
}

/// The member has its data, and may never again start without.
fn run_with_data(spec: &MemberSpec, state: &MemberState) -> Next {
    let mut changes = prerequisites(spec, state, &IfEmpty::Exit);
    // Writing the manifest restarts etcd.
    if let Some(manifest) = owed_manifest(spec, state) {
        let is_next_change = changes.is_empty();
        match &state.restart {
            Restart::AtOnce => changes.push(Change::Write(manifest)),
            Restart::InTurn(via) => changes.push(Change::Restart(via.clone(), spec.clone().into())),
            Restart::Blocked(finding) if is_next_change => return Next::Wait(finding.clone()),
            // Listed only for the plan: the engine makes the first change and looks again, which ends in the arm above.
            Restart::Blocked(_) => changes.push(Change::Write(manifest)),
        }
    }
    changes.extend(remove_scratch(spec, state));
    // A founder votes from its first moment, whether or not it has been seen healthy.
    let is_unrecorded_founder = state.entry.as_ref().is_ok_and(|entry| !entry.started && !entry.joins);
    if is_unrecorded_founder {
        changes.push(Change::RecordStarted(spec.clone().into()));
    }
    if has_snapshot(state) {
        changes.push(Change::RemoveSnapshot(snapshot_path(spec)));
    }
    if !changes.is_empty() {
        return Next::Do(changes);
    }
    if let Some(finding) = &state.trouble {
        return Next::Wait(finding.clone());
    }
    if let Err(finding) = &state.entry {
        return Next::Wait(finding.clone());
    }
    finish_joining(spec, state)
}

/// A healthy learner gets its vote, and is then recorded as started.
fn finish_joining(spec: &MemberSpec, state: &MemberState) -> Next {
    let (via, listed) = match &state.peers {
        None => return Next::Ready((), String::new()),
        Some(Err(finding)) => return Next::Wait(finding.clone()),
        Some(Ok(answer)) => answer,
    };
    let (_, peer_url) = spec.peer(&spec.member);
    match listed.iter().find(|member| member.peer_url == peer_url) {
        Some(learner) if learner.is_learner => Next::change(Change::Promote {
            via: via.clone(),
            id: learner.id.clone(),
        }),
        Some(_) => Next::change(Change::RecordStarted(spec.clone().into())),
        None => Next::Refuse(lost(spec)),
    }
}
