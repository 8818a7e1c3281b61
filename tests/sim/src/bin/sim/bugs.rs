//! The bugs that `cargo sim planted` plants.

pub struct Bug {
    pub name: &'static str,
    /// Under `agent/core/src`.
    pub file: &'static str,
    /// Source that is there once. `wrong` replaces the expression between the guillemets.
    pub place: &'static str,
    pub wrong: &'static str,
}

const fn bug(name: &'static str, file: &'static str, place: &'static str, wrong: &'static str) -> Bug {
    Bug { name, file, place, wrong }
}

const VOLUMES: &str = "phases/volumes/mod.rs";

#[rustfmt::skip]
pub const BUGS: &[Bug] = &[
    bug("format-on-a-failed-probe", VOLUMES,
        "«ports.disks.probe(disk).await.map_err(|fault| unreadable(id, disk, &fault))?»",
        "ports.disks.probe(disk).await.unwrap_or_default()"),
    bug("skip-the-serial-check", "phases/device.rs", "«linked.filter(has_serial)»", "linked"),
    bug("trust-the-used-tag-alone", VOLUMES, "«target.is_marked_in_store(ports, node).await?»", "false"),
    bug("mount-before-marking", VOLUMES, "Ok(«marks.chain([mount(filesystem)]).collect()»)", "vec![mount(filesystem)]"),
    bug("format-unannounced", VOLUMES, "«(!self.history.announced)».then", "false"),
    bug("format-a-snapshot", VOLUMES, "«volume.snapshot.clone()»", "None"),
    bug("take-a-multi-attach-volume", "phases/slot/decide.rs", "«candidate.volume.multi_attach»", "false"),
    bug("attach-without-the-lock", "phases/slot/decide.rs",
        "«volumes.first().is_some_and(|lock| lock.standing == Standing::Here)»", "true"),
    bug("detach-a-disk-in-use", "phases/slot/mod.rs", "«ports.disks.is_in_use(disk).await?»", "false"),
    bug("skip-the-reload", "phases/service.rs",
        "«!is_current(&unit.loaded_inputs) || unit.load_state != \"loaded\" || (unit.needs_reload && run.is_some())»",
        "unit.load_state != \"loaded\""),
    bug("skip-the-restart", "phases/service.rs", "«!is_current(&process.inputs)»", "false"),
    bug("overwrite-a-shared-record", "phases/dns/records.rs", "«set.multivalue == identifier»", "true"),
    bug("overwrite-a-foreign-record", "phases/dns/records.rs", "«existing.iter().any(is_foreign)»", "false"),
    bug("look-up-before-the-sync", "phases/dns/mod.rs", "«*right_for < USUAL_SYNC»", "false"),
    bug("trust-a-cache-after-withdrawing", "phases/dns/mod.rs", "«!it.in_doubt»", "true"),
    bug("found-when-peers-are-silent", "phases/etcd/decide.rs",
        "(Some(Err(finding)), _) => «return Next::Wait(finding.clone())»", "IfEmpty::Found(founders)"),
    bug("found-with-no-condition", "etcd/roster.rs",
        "«old.map_or(Condition::Absent, |old| Condition::Unchanged(&old.version))»", "Condition::Always"),
    bug("found-in-spite-of-traces", "phases/founding.rs", "«traces.is_empty()»", "true"),
    bug("start-empty-after-voting", "phases/etcd/decide.rs", "has_started = «sight.entry.as_ref().is_ok_and(|entry| entry.started)»", "false"),
    bug("add-a-member-with-a-vote", "etcd/client.rs", "\"isLearner\": «true»", "false"),
    bug("replace-a-file-unsaved", "originals.rs", "if «ports.files.read(&copy).await?.is_some()» ||", "true"),
    bug("roll-out-a-new-config", "phases/config/mod.rs", "if «!kept.converged» && new.differs_from(kept)", "true"),
    bug("need-the-store-to-boot", "phases/members.rs", "(read, «kept.contains_key(name)»)", "false"),
    bug("believe-an-old-node-status", "phases/join.rs", "«id.trim() != text(&node[\"status\"][\"nodeInfo\"][\"bootID\"])»", "false"),
    bug("wait-in-silence", "engine/board.rs", "«*lasted >= finding.code().entry().grace»", "false"),
    bug("complete-the-hook-at-once", "phases/hooks.rs", "«!is_done(self.board.state(*phase))»", "false"),
    bug("join-from-the-warm-pool", "phases/lifecycle.rs", "«state.starts_with(\"Warmed:\")»", "false"),
    bug("use-an-unverified-download", "phases/binaries.rs", "Ok(hash) if «*hash == *binary.sha256»", "true"),
    bug("clean-out-the-last-api-address", "phases/cleanup.rs", "if «*is_published» {", "true"),
    bug("leave-together-and-empty-the-name", "phases/dns/withdrawal.rs", "«ports.route53.records(region, zone, &wanted.name).await?.iter().all(|it| it.multivalue.is_none())»", "false"),
    bug("leave-blank-credentials", "phases/kubelet.rs", "«service.unit.state.process.is_none()»", "false"),
];
