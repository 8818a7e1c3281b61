//! The decisions that attach and detach etcd's volumes.

use super::survey::Standing::{Arriving, Free, Here, Leaving, Taken};
use super::survey::{Candidate, Standing, Survey};
use super::{Change, decide};
use agent_engine::Next;
use agent_model::finding::Code;
use agent_model::plan::{EtcdSlots, Instance, VolumeSpec};
use agent_model::text;
use agent_ports::{Filesystem, Volume, paths};
use std::time::Duration;

const ZONE: &str = "eu-west-1a";

fn candidate(id: &str, etcd_cluster: &str, standing: Standing) -> Candidate {
    Candidate {
        volume: Volume {
            capacity: Default::default(),
            id: id.parse().unwrap(),
            zone: ZONE.into(),
            state: "available".into(),
            multi_attach: false,
            snapshot: None,
            kms_key: None,
            tags: Default::default(),
            attachments: Vec::new(),
        },
        etcd_cluster: etcd_cluster.parse().unwrap(),
        member: "a".parse().unwrap(),
        is_lock: etcd_cluster == "main",
        standing,
        lasted: Duration::ZERO,
        disk: None,
        mounted_at: None,
        fell_back: false,
    }
}

/// One slot, with the lock `vol-01` for `main`, and `vol-02` for `events`.
fn survey(main: Standing, events: Standing) -> Survey {
    Survey {
        candidates: vec![candidate("vol-01", "main", main), candidate("vol-02", "events", events)],
        claim: None,
        unrecognised_lock: None,
        disks: Vec::new(),
        driverless_controllers: Vec::new(),
        free_devices: vec!["/dev/xvdca".into(), "/dev/xvdcb".into()],
        strays_lasted: Duration::ZERO,
    }
}

/// The changes in words, or why there are none.
fn outcome(survey: &Survey) -> Result<String, Code> {
    let volumes = ["main", "events"].map(|name| VolumeSpec {
        etcd_cluster: name.parse().unwrap(),
        filesystem: Filesystem::Ext4,
        record: "a.example.com".parse().unwrap(),
    });
    let spec = EtcdSlots {
        slots: [("a".parse().unwrap(), volumes.into())].into(),
        ..EtcdSlots::default()
    };
    let instance = Instance {
        id: "i-01".parse().unwrap(),
        instance_type: None,
        region: "eu-west-1".into(),
        zone: ZONE.into(),
        ipv4: None,
        ipv6: None,
        public_ipv4: None,
        account: None,
        vpc: None,
        role: None,
    };
    let words = |change: &Change| match change {
        Change::Attach { volume, .. } => format!("attach {volume}"),
        Change::Detach { volume, .. } => format!("detach {volume}"),
        Change::Unmount(_) => "unmount".into(),
        Change::Remember(_) => "remember".into(),
    };
    match decide::next(&spec, &"example.com".parse().unwrap(), &instance, survey) {
        Next::Do(changes) => Ok(text::list(changes.iter().map(words))),
        Next::Wait(finding) | Next::Refuse(finding) => Err(finding.code()),
        Next::Ready(..) | Next::DoEach(_) | Next::LookAgain => panic!("no case expects this"),
    }
}

#[test]
fn the_lock_is_attached_before_the_rest() {
    let table = [
        (Free, Free, Ok("attach vol-01")),
        (Free, Here, Ok("attach vol-01")),
        (Arriving, Free, Err(Code::VolumeStuck)),
        (Leaving, Free, Err(Code::VolumeStuck)),
        (Taken, Free, Err(Code::NoFreeSlot)),
        (Here, Free, Ok("attach vol-02")),
        (Here, Taken, Err(Code::VolumeHeldElsewhere)),
        (Here, Here, Ok("remember")),
    ];
    for (main, events, expected) in table {
        assert_eq!(
            outcome(&survey(main, events)),
            expected.map(String::from),
            "{main:?} {events:?}"
        );
    }
}

#[test]
fn a_stray_is_detached_only_when_confirmed_and_unmounted() {
    let our_path = paths::mount_point(&"vol-02".parse().unwrap());
    // For how many seconds it has been a stray, where it is mounted, and the outcome.
    let table = [
        (9, None, Err(Code::VolumeStuck)),
        (10, None, Ok("detach vol-02")),
        (10, Some(our_path), Ok("unmount")),
        (10, Some("/mnt/rescue".into()), Err(Code::MountInTheWay)),
    ];
    for (row, (seconds, mounted_at, expected)) in table.into_iter().enumerate() {
        let mut survey = survey(Taken, Here);
        survey.strays_lasted = Duration::from_secs(seconds);
        survey.candidates[1].mounted_at = mounted_at;
        assert_eq!(outcome(&survey), expected.map(String::from), "row {row}");
    }
}

#[test]
fn a_slot_with_a_twin_or_with_multi_attach_is_not_taken() {
    let mut with_twin = survey(Free, Free);
    with_twin.candidates.push(candidate("vol-03", "events", Free));
    assert_eq!(outcome(&with_twin), Err(Code::SlotAmbiguous));

    let mut shared = survey(Free, Free);
    shared.candidates[0].volume.multi_attach = true;
    assert_eq!(outcome(&shared), Err(Code::VolumeMultiAttach));
}
