//! The decisions that could start a member on the wrong data, or cost a quorum.

use super::look::{MemberState, Restart, identity, identity_file};
use super::{Change, LocalMember, decide};
use agent_clients::etcd::Member;
use agent_clients::etcd::client::Client;
use agent_engine::Next;
use agent_model::finding::{Code, Finding};
use agent_model::plan::EtcdCluster;
use agent_model::render::etcd::{IfEmpty, MemberSpec};
use agent_ports::{ApiAccess, Content, Credential, Filesystem};
use serde_json::json;

#[derive(Debug, PartialEq)]
enum Outcome {
    Ready,
    Do(Vec<Change>),
    Wait(Code),
    Refuse(Code),
}

fn outcome(local: &LocalMember, state: &MemberState) -> Outcome {
    match decide::next(local, state) {
        Next::Ready(..) => Outcome::Ready,
        Next::Do(changes) => Outcome::Do(changes),
        Next::Wait(finding) => Outcome::Wait(finding.code()),
        Next::Refuse(finding) => Outcome::Refuse(finding.code()),
        Next::DoEach(_) | Next::LookAgain => panic!("no case expects this"),
    }
}

/// The only founder of `main`.
fn founder(started: bool) -> LocalMember {
    let founders = vec!["a".parse().unwrap()];
    let spec = MemberSpec {
        trust: String::new(),
        cluster: "prod.example.com".parse().unwrap(),
        etcd: EtcdCluster {
            name: "main".parse().unwrap(),
            founders: founders.clone(),
            filesystem: Filesystem::Ext4,
            image: "etcd".into(),
            settings: json!({}),
            is_under_selinux: false,
            kept_manifest: None,
            exposes_metrics: false,
        },
        member: "a".parse().unwrap(),
        volume: "vol-01".parse().unwrap(),
        token: "0f3a".parse().unwrap(),
        port: 2379,
    };
    let entry = Member {
        volume: spec.volume.clone(),
        started,
        joins: false,
        replaces: None,
    };
    LocalMember {
        spec,
        entry,
        founders,
        snapshot: None,
    }
}

/// A healthy member with all its files in place.
fn running(local: &LocalMember) -> MemberState {
    MemberState {
        root: vec!["etcd".into(), "lost+found".into()],
        directory: Vec::new(),
        identity: Some(identity(&local.spec)),
        has_data: true,
        entry: Ok(local.entry.clone()),
        peers: None,
        issue: None,
        config: Some(local.spec.config(&IfEmpty::Exit).content),
        manifest: Some(local.spec.manifest().content),
        trouble: None,
        restart: Restart::AtOnce,
    }
}

#[test]
fn only_a_member_that_never_started_may_start_empty() {
    let spec = founder(false).spec;
    let ours = Some(identity(&spec));
    let foreign = Some(json!({ "token": "other" }));
    let write_identity = Change::WriteOnVolume(identity_file(&spec));
    let found = Change::WriteOnVolume(spec.config(&IfEmpty::Found(vec![spec.peer("a")])));
    let record_started = Change::RecordStarted(spec.into());
    // The identity file, whether there is data, whether the member has started, and the outcome.
    let table = [
        (&None, false, false, Outcome::Do(vec![write_identity])),
        (&None, false, true, Outcome::Refuse(Code::EtcdDiskLost)),
        (&None, true, false, Outcome::Refuse(Code::EtcdFoundingRefused)),
        (&None, true, true, Outcome::Refuse(Code::EtcdFoundingRefused)),
        (&ours, false, false, Outcome::Do(vec![found])),
        (&ours, false, true, Outcome::Refuse(Code::EtcdDiskLost)),
        (&ours, true, false, Outcome::Do(vec![record_started])),
        (&ours, true, true, Outcome::Ready),
        (&foreign, false, false, Outcome::Refuse(Code::EtcdVolumeSuperseded)),
        (&foreign, false, true, Outcome::Refuse(Code::EtcdVolumeSuperseded)),
        (&foreign, true, false, Outcome::Refuse(Code::EtcdVolumeSuperseded)),
        (&foreign, true, true, Outcome::Refuse(Code::EtcdVolumeSuperseded)),
    ];
    for (row, (identity, has_data, started, expected)) in table.into_iter().enumerate() {
        let local = founder(started);
        let state = MemberState {
            identity: identity.clone(),
            has_data,
            ..running(&local)
        };
        assert_eq!(outcome(&local, &state), expected, "row {row}");
    }
}

#[test]
fn an_empty_member_waits_while_its_roster_cannot_be_read() {
    let local = founder(false);
    let entry = Err(Finding::new(Code::EtcdRosterUnusable, "unreadable"));
    let state = MemberState {
        has_data: false,
        entry,
        ..running(&local)
    };
    assert_eq!(outcome(&local, &state), Outcome::Wait(Code::EtcdRosterUnusable));
}

#[test]
fn a_new_manifest_waits_for_the_other_members() {
    let local = founder(true);
    let via = Client(ApiAccess {
        endpoint: String::new(),
        server_name: None,
        ca: String::new(),
        credential: Credential::Anonymous,
    });
    let blocked = || Restart::Blocked(Finding::new(Code::EtcdRestartAwaited, "b is down"));
    let outdated = |restart| MemberState {
        manifest: Some(Content::public("old")),
        restart,
        ..running(&local)
    };
    let write = Change::Write(local.spec.manifest());
    let take_turn = Change::Restart(via.clone(), local.spec.clone().into());
    let write_config = Change::WriteOnVolume(local.spec.config(&IfEmpty::Exit));
    let without_config = MemberState {
        config: None,
        ..outdated(blocked())
    };
    let table = [
        (outdated(Restart::AtOnce), Outcome::Do(vec![write.clone()])),
        (outdated(Restart::InTurn(via)), Outcome::Do(vec![take_turn])),
        (outdated(blocked()), Outcome::Wait(Code::EtcdRestartAwaited)),
        // Only the first change of a list is made.
        (without_config, Outcome::Do(vec![write_config, write])),
    ];
    for (row, (state, expected)) in table.into_iter().enumerate() {
        assert_eq!(outcome(&local, &state), expected, "row {row}");
    }
}
