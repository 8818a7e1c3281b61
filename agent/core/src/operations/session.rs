//! The right to drive the cluster, which one command has at a time.

use super::Operator;
use crate::admin::Refusal;
use agent_clients::rollout::progress::{Lease, Progress};
use std::pin::pin;
use std::time::Duration;
use tokio::time::{Instant, sleep, timeout};

const HEARTBEAT: Duration = Duration::from_secs(10);
/// A lease that has stood still for this long is that of a command that has died.
const ABANDONED: Duration = Duration::from_secs(45);

pub struct Session<'a> {
    pub operator: Operator<'a>,
    /// Changes to it count once they are saved.
    pub progress: Progress,
    /// What the store holds, unless someone else has taken over. After a write with no answer, it may be either of two.
    expected: Vec<Progress>,
    saved_at: Instant,
}

impl<'a> Session<'a> {
    pub async fn begin(operator: Operator<'a>, command: &str) -> Result<Self, Refusal> {
        let Operator { ports, store, .. } = operator;
        let found = Progress::read(ports, store).await?.record;
        if let Some(lease) = &found.lease {
            operator.say(format!("waiting to see whether this still runs: {}", lease.description));
            let since = Instant::now();
            while since.elapsed() < ABANDONED {
                sleep(HEARTBEAT / 2).await;
                if Progress::read(ports, store).await?.record != found {
                    return Err(format!("another command is at work ({}); wait for its end", lease.description).into());
                }
            }
        }
        let mut session = Self {
            operator,
            progress: found.clone(),
            expected: vec![found],
            saved_at: Instant::now(),
        };
        session.progress.lease = Some(Lease {
            holder: operator.new_id().await?,
            description: format!("`{command}` by {}", operator.name),
            beats: 0,
        });
        session.save().await?;
        Ok(session)
    }

    /// It fails if anyone else has written since, so it comes before every step that must be this command's alone.
    pub async fn save(&mut self) -> Result<(), Refusal> {
        let Operator { ports, store, .. } = self.operator;
        if let Some(lease) = &mut self.progress.lease {
            lease.beats += 1;
        }
        loop {
            let stored = Progress::read(ports, store).await?;
            if !self.expected.contains(&stored.record) {
                let halt = stored.record.rollout.and_then(|rollout| rollout.halted);
                let why = halt.unwrap_or("another command has taken over".into());
                return Err(format!("stopped, as {why}").into());
            }
            self.expected = vec![stored.record.clone(), self.progress.clone()];
            if stored.replace(ports, store, &self.progress).await? {
                self.expected = vec![self.progress.clone()];
                self.saved_at = Instant::now();
                return Ok(());
            }
        }
    }

    /// Keeps the lease while `work` goes on.
    pub async fn during<Output>(
        &mut self,
        work: impl Future<Output = Result<Output, Refusal>>,
    ) -> Result<Output, Refusal> {
        let mut work = pin!(work);
        loop {
            if let Ok(outcome) = timeout(HEARTBEAT.saturating_sub(self.saved_at.elapsed()), &mut work).await {
                return outcome;
            }
            match self.save().await {
                Err(refusal) if refusal.is_passing() => self.saved_at = Instant::now(),
                saved => saved?,
            }
        }
    }

    pub async fn pause(&mut self, length: Duration) -> Result<(), Refusal> {
        self.during(async {
            sleep(length).await;
            Ok(())
        })
        .await
    }

    /// Lets go of the lease, and passes on the command's outcome.
    pub async fn end<Output>(mut self, outcome: Result<Output, Refusal>) -> Result<Output, Refusal> {
        // After a failure, what is unsaved may not have happened.
        if let (Err(_), Some(saved)) = (&outcome, self.expected.first()) {
            self.progress = saved.clone();
        }
        self.progress.lease = None;
        let saved = self.save().await;
        outcome.and_then(|output| saved.map(|()| output))
    }
}
