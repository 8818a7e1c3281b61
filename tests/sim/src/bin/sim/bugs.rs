//! The bugs that `cargo sim planted` plants.

pub struct Bug {
    pub name: &'static str,
    /// Under `agent/`.
    pub file: &'static str,
    /// Source that is there once, however it is formatted. `wrong` replaces the expression between the guillemets.
    pub place: &'static str,
    pub wrong: &'static str,
}

const fn bug(name: &'static str, file: &'static str, place: &'static str, wrong: &'static str) -> Bug {
    Bug {
        name,
        file,
        place,
        wrong,
    }
}

const SIGNER: &str = "phases/src/control_plane/signer.rs";
const VOLUME_LOOK: &str = "phases/src/storage/volumes/look.rs";
const VOLUME_DECISION: &str = "phases/src/storage/volumes/decide.rs";

pub const BUGS: &[Bug] = &[
    bug(
        "format-on-a-failed-probe",
        VOLUME_LOOK,
        "«ports.disks.probe(disk).await.map_err(|fault| unreadable(id, disk, &fault))?»",
        "ports.disks.probe(disk).await.unwrap_or_default()",
    ),
    bug(
        "skip-the-serial-check",
        "phases/src/storage/device.rs",
        "«linked.filter(has_serial)»",
        "linked",
    ),
    bug(
        "trust-the-used-tag-alone",
        VOLUME_LOOK,
        "«target.is_marked_in_store(ports, node).await?»",
        "false",
    ),
    bug(
        "mount-before-marking",
        VOLUME_DECISION,
        "Ok(«marks.chain([mount(filesystem)]).collect()»)",
        "vec![mount(filesystem)]",
    ),
    bug(
        "format-unannounced",
        VOLUME_DECISION,
        "if «!self.history.has_planned_uuid» {",
        "false",
    ),
    bug("format-a-snapshot", VOLUME_LOOK, "«volume.snapshot.clone()»", "None"),
    bug(
        "take-a-multi-attach-volume",
        "phases/src/etcd/slot/decide.rs",
        "«candidate.volume.multi_attach»",
        "false",
    ),
    bug(
        "attach-without-the-lock",
        "phases/src/etcd/slot/decide.rs",
        "«volumes.first().is_some_and(|lock| lock.standing == Standing::Here)»",
        "true",
    ),
    bug(
        "detach-a-disk-in-use",
        "phases/src/storage/claim.rs",
        "«ports.disks.is_in_use(disk).await?»",
        "false",
    ),
    bug(
        "skip-the-reload",
        "phases/src/shared/service.rs",
        "«!is_current(&unit.loaded_inputs) || unit.load_state != \"loaded\" || (unit.needs_reload && run.is_some())»",
        "unit.load_state != \"loaded\"",
    ),
    bug(
        "skip-the-restart",
        "phases/src/shared/service.rs",
        "«!is_current(&process.inputs)»",
        "false",
    ),
    bug(
        "overwrite-a-shared-record",
        "phases/src/network/dns/records.rs",
        "«set.multivalue == identifier»",
        "true",
    ),
    bug(
        "overwrite-a-foreign-record",
        "phases/src/network/dns/records.rs",
        "«existing.iter().any(is_foreign)»",
        "false",
    ),
    bug(
        "look-up-before-the-sync",
        "phases/src/network/dns/mod.rs",
        "«*right_for < USUAL_SYNC»",
        "false",
    ),
    bug(
        "trust-a-cache-after-withdrawing",
        "phases/src/network/dns/mod.rs",
        "«!saved.in_doubt»",
        "true",
    ),
    bug(
        "found-when-peers-are-silent",
        "phases/src/etcd/etcd/decide.rs",
        "(Some(Err(finding)), _) => «return Next::Wait(finding.clone())»",
        "IfEmpty::Found(founders)",
    ),
    bug(
        "found-with-no-condition",
        "clients/src/etcd/roster.rs",
        "«old.map_or(Condition::Absent, |old| Condition::Unchanged(&old.version))»",
        "Condition::Always",
    ),
    bug(
        "found-in-spite-of-traces",
        "phases/src/etcd/founding.rs",
        "«traces.is_empty()»",
        "true",
    ),
    bug(
        "start-empty-after-voting",
        "phases/src/etcd/etcd/decide.rs",
        "has_started = «state.entry.as_ref().is_ok_and(|entry| entry.started)»",
        "false",
    ),
    bug(
        "add-a-member-with-a-vote",
        "clients/src/etcd/client.rs",
        "\"isLearner\": «true»",
        "false",
    ),
    bug(
        "replace-a-file-unsaved",
        "clients/src/originals.rs",
        "if «ports.files.read(&copy).await?.is_some()» ||",
        "true",
    ),
    bug(
        "roll-out-a-new-config",
        "core/src/startup/config/mod.rs",
        "if «!saved.converged» && new.differs_from(saved)",
        "true",
    ),
    bug(
        "need-the-store-to-boot",
        "phases/src/etcd/members.rs",
        "(read, «kept.contains_key(name)»)",
        "false",
    ),
    bug(
        "believe-an-old-node-status",
        "phases/src/node/join.rs",
        "«boot_id.trim() != node.status.node_info.boot_id»",
        "false",
    ),
    bug(
        "wait-in-silence",
        "engine/src/row.rs",
        "«*lasted >= finding.code().entry().grace»",
        "false",
    ),
    bug(
        "complete-the-hook-at-once",
        "phases/src/lifecycle/hooks.rs",
        "«!is_done(self.progress.state(phase))»",
        "false",
    ),
    bug(
        "join-from-the-warm-pool",
        "phases/src/lifecycle/lifecycle.rs",
        "«state.starts_with(\"Warmed:\")»",
        "false",
    ),
    bug(
        "use-an-unverified-download",
        "phases/src/machine/binaries.rs",
        "Ok(hash) if «*hash == *binary.sha256»",
        "true",
    ),
    bug(
        "clean-out-the-last-api-address",
        "phases/src/control_plane/cleanup.rs",
        "if «*is_published» {",
        "true",
    ),
    bug(
        "leave-together-and-empty-the-name",
        "phases/src/network/dns/withdrawal.rs",
        "if «!wanted.shared» {",
        "true",
    ),
    bug(
        "leave-blank-credentials",
        "phases/src/node/kubelet.rs",
        "«service.unit.state.process.is_none()»",
        "false",
    ),
    bug(
        "mount-a-failed-filesystem-unchecked",
        "phases/src/storage/volumes/mod.rs",
        "has_failed: «self.failed.contains(&target.id)»",
        "false",
    ),
    bug(
        "take-a-new-agents-files-unasked",
        "core/src/startup/config/mod.rs",
        "saved.kept = «upgrade::find_differences(ports, node, saved.kept_on(&node.instance)).await?»",
        "None",
    ),
    bug(
        "sign-for-any-name",
        SIGNER,
        "if «!own_names(own, described).contains(&request.node.to_string())»",
        "false",
    ),
    bug(
        "sign-for-any-address",
        SIGNER,
        "«!described.addresses.contains(address)»",
        "false",
    ),
    bug(
        "sign-for-a-stopped-instance",
        SIGNER,
        "«described.state != \"running\"»",
        "false",
    ),
    bug(
        "keep-sharing-a-token",
        "phases/src/control_plane/tokens.rs",
        "«node.has(Protection::NoJoinToken)»",
        "false",
    ),
    bug(
        "encrypt-before-all-can-decrypt",
        "core/src/protect.rs",
        "«cluster.unprepared_for(protection)»",
        "Vec::new()",
    ),
    bug(
        "publish-whatever-it-harms",
        "core/src/admin/publish.rs",
        "«!self.covers(harm)»",
        "false",
    ),
    bug(
        "restart-api-servers-together",
        "phases/src/control_plane/restart_turn.rs",
        "«is_back || age > LONGEST_TURN»",
        "true",
    ),
    bug(
        "hold-renewals-in-a-pause",
        "phases/src/node/certs.rs",
        "if «issue.is_renewal()»",
        "false",
    ),
    bug(
        "skip-the-canary",
        "core/src/operations/rollout/turns.rs",
        "if «awaits_canaries»",
        "false",
    ),
    bug(
        "give-new-instances-anything",
        "core/src/startup/config/offer.rs",
        "«!boot.is_pinned()»",
        "false",
    ),
    bug(
        "replace-beside-a-dead-member",
        "core/src/operations/rollout/preconditions.rs",
        "«!own.iter().any(|row| row.is_healthy())»",
        "true",
    ),
    bug(
        "terminate-before-the-drain",
        "core/src/remote/orders.rs",
        "Some(Instruction::Drain) if «self.is_drained(node)»",
        "true",
    ),
    bug(
        "use-a-key-before-it-is-trusted",
        "core/src/operations/rotate.rs",
        "after(«rotation.step», &next",
        "rotation.step.max(RotationStep::Use)",
    ),
    bug(
        "drop-the-key-that-is-in-use",
        "core/src/operations/rotate.rs",
        "«rotation.step.next()»",
        "(rotation.step != RotationStep::Drop).then_some(RotationStep::Drop)",
    ),
    bug(
        "restore-without-retired-keys",
        "core/src/operations/restore/mod.rs",
        "«present.clone().with_retired_keys_back()»",
        "present.clone()",
    ),
];
