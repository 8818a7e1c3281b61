//! What a power cut loses. The agent syncs what it writes, and kubelet and systemd do not.

use super::Machine;
use std::time::Duration;
use tokio::time::Instant;

/// Linux writes dirty pages back by then.
const WRITTEN_BACK: Duration = Duration::from_secs(35);

pub(crate) enum Unsynced {
    File(String),
    Enabling(String),
}

impl Machine {
    pub(crate) fn note_unsynced(&mut self, what: Unsynced) {
        self.unsynced.retain(|(at, _)| at.elapsed() < WRITTEN_BACK);
        self.unsynced.push((Instant::now(), what));
    }

    pub(crate) fn write_unsynced(&mut self, path: &str, text: &str) {
        self.write(path, text);
        self.note_unsynced(Unsynced::File(path.into()));
    }

    /// As on ext4: names reach the disk in order, and the data behind a name may not have.
    pub(crate) fn lose_unsynced(&mut self, random: &mut fastrand::Rng) {
        let recent = std::mem::take(&mut self.unsynced)
            .into_iter()
            .filter(|(at, _)| at.elapsed() < WRITTEN_BACK);
        let recent: Vec<_> = recent.map(|(_, what)| what).collect();
        let journalled = random.usize(..=recent.len());
        for (index, what) in recent.into_iter().enumerate() {
            match what {
                Unsynced::File(path) if index >= journalled => _ = self.files.remove(&path),
                Unsynced::File(path) if random.bool() => _ = self.files.entry(path).and_modify(|it| it.bytes.clear()),
                Unsynced::Enabling(unit) if index >= journalled => self.service(&unit).enabled = false,
                Unsynced::File(_) | Unsynced::Enabling(_) => {}
            }
        }
    }
}
