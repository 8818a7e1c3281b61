//! The operations that have begun and have not finished, each with the command that goes on with it.

use agent_clients::rollout::progress::{Progress, RestoreStage};
use agent_clients::rollout::{self, Gate, GateState};
use agent_clients::store::Store;
use agent_model::finding::Finding;
use agent_model::text;
use agent_ports::Ports;

pub async fn describe(ports: &Ports, store: &Store) -> Result<Vec<String>, Finding> {
    let Some(stored) = rollout::if_allowed(Progress::read(ports, store).await)? else {
        return Ok(Vec::new());
    };
    let progress = stored.record;
    let mut lines = Vec::new();
    if let Some(rollout) = progress
        .rollout
        .filter(|rollout| rollout.goal.config_sha256().is_some())
    {
        let command = rollout.command();
        let left = rollout.waiting.len() + rollout.active.len();
        lines.push(match rollout.halted {
            Some(why) => format!("`{command}` has halted: {why}"),
            None => format!("`{command}`, with {left} nodes to go"),
        });
    }
    for (kind, rotation) in progress.rotations {
        lines.push(format!("`agent cluster rotate {kind}`, at its step {}", rotation.step));
    }
    match progress.restore.map(|restore| restore.stage) {
        Some(RestoreStage::Restoring) => lines.push("`agent cluster restore`".into()),
        Some(RestoreStage::Undoing) => lines.push("`agent cluster restore --undo`".into()),
        Some(RestoreStage::Restored | RestoreStage::Undone) | None => {}
    }
    let mut closed = Vec::new();
    for group in Gate::groups(ports, store).await? {
        if Gate::read(ports, store, &group).await?.record.state == GateState::Closed {
            closed.push(group);
        }
    }
    if !closed.is_empty() {
        lines.push(format!(
            "new instances of {} take an earlier config until `agent cluster rollout`",
            text::list(closed)
        ));
    }
    Ok(lines)
}
