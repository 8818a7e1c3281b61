//! Where the phases post their state. A status is read from here, so it never waits for a phase.

use crate::phase::Info;
use crate::row::{Post, Row};
use agent_model::finding::{Code, Finding, Severity};
use agent_model::status::{self, ConfigStatus, FindingStatus, NodeStatus, Pause, State, Status};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};
use tokio::time::Instant;

#[derive(Clone)]
pub struct Board(Arc<Mutex<Inner>>);

struct Inner {
    started: Instant,
    node: NodeStatus,
    config: Option<ConfigStatus>,
    warning: Option<Warning>,
    pause: Option<(Pause, Instant)>,
    ready_since: Option<Instant>,
    rows: Vec<Row>,
}

/// From work that goes on beside the phases.
struct Warning {
    finding: Finding,
    /// The phase under which it is shown.
    phase: &'static str,
    since: Instant,
}

#[derive(Clone, Copy)]
pub(crate) struct RowId(usize);

impl Default for Board {
    fn default() -> Self {
        let inner = Inner {
            started: Instant::now(),
            node: NodeStatus::default(),
            config: None,
            warning: None,
            pause: None,
            ready_since: None,
            rows: Vec::new(),
        };
        Self(Arc::new(Mutex::new(inner)))
    }
}

impl Board {
    fn lock(&self) -> MutexGuard<'_, Inner> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn add_row(&self, info: Info) -> RowId {
        let rows = &mut self.lock().rows;
        rows.push(Row::new(info));
        RowId(rows.len() - 1)
    }

    /// Asks some phases to look again now. An event is never more than that.
    pub(crate) fn hint(&self, is_concerned: impl Fn(&Info) -> bool) {
        for row in self.lock().rows.iter_mut().filter(|row| is_concerned(&row.info)) {
            row.hinted = true;
            row.waker.notify_one();
        }
    }

    pub fn disks_changed(&self) {
        self.hint(|info| info.watches_disks);
    }

    pub(crate) fn take_hint(&self, row: RowId) -> bool {
        std::mem::take(&mut self.lock().rows[row.0].hinted)
    }

    /// Makes every phase compare its inputs with those of its last pass.
    pub(crate) fn wake_all(&self) {
        self.lock().rows.iter().for_each(|row| row.waker.notify_one());
    }

    pub(crate) async fn woken(&self, row: RowId) {
        let waker = self.lock().rows[row.0].waker.clone();
        waker.notified().await;
    }

    pub(crate) fn describe(&self, change: impl FnOnce(&mut NodeStatus)) {
        change(&mut self.lock().node);
    }

    pub(crate) fn set_config(&self, config: ConfigStatus) {
        self.lock().config = Some(config);
    }

    /// When a pause ends, every phase looks again at once.
    pub(crate) fn set_pause(&self, pause: Option<Pause>) {
        let old = self.lock().pause.take();
        let since = old.as_ref().map_or_else(Instant::now, |(_, since)| *since);
        match (old, &pause) {
            (None, Some(pause)) => tracing::info!("{}", pause.describe()),
            (Some(_), None) => {
                tracing::info!("repairs are resumed");
                self.hint(|_| true);
            }
            (None, None) | (Some(_), Some(_)) => {}
        }
        self.lock().pause = pause.map(|pause| (pause, since));
    }

    pub(crate) fn state(&self, phase: &str) -> State {
        self.lock()
            .rows
            .iter()
            .find(|row| row.info.name == phase)
            .map_or(State::Blocked, |row| row.state)
    }

    pub(crate) fn count_pass(&self, row: RowId) {
        self.lock().rows[row.0].passes += 1;
    }

    pub(crate) fn set_changing(&self, row: RowId, is_changing: bool) {
        self.lock().rows[row.0].is_changing = is_changing;
    }

    /// Whether a change of one of these phases is under way.
    pub(crate) fn is_changing(&self, is_concerned: impl Fn(&Info) -> bool) -> bool {
        self.lock()
            .rows
            .iter()
            .any(|row| row.is_changing && is_concerned(&row.info))
    }

    /// Sets or clears the warning from work that goes on beside the phases. Returns whether there was none before.
    pub fn set_warning(&self, phase: &'static str, finding: Option<Finding>) -> bool {
        let mut inner = self.lock();
        let earlier = inner.warning.take().map(|warning| warning.since);
        inner.warning = finding.map(|finding| Warning {
            finding,
            phase,
            since: earlier.unwrap_or_else(Instant::now),
        });
        earlier.is_none()
    }

    pub fn is_ready(&self) -> bool {
        self.ready_for().is_some()
    }

    pub(crate) fn ready_for(&self) -> Option<Duration> {
        self.lock().ready_since.map(|since| since.elapsed())
    }

    pub(crate) fn holdup(&self, time: SystemTime) -> String {
        let status = self.status(time);
        // A short trial can end before its cause has lasted long enough to be a finding.
        let early = self
            .lock()
            .rows
            .iter()
            .find_map(|row| row.trouble.clone())
            .filter(|_| status.blocker().is_none());
        if let Some(trouble) = early {
            return format!("not ready: {}", trouble.described());
        }
        let evidence = status.blocker().into_iter().flat_map(|finding| &finding.evidence);
        evidence.fold(status.headline(), |line, evidence| {
            format!("{line}; {}: {}", evidence.name, evidence.value)
        })
    }

    pub(crate) fn post(&self, row: RowId, post: Post) {
        let mut inner = self.lock();
        inner.rows[row.0].update(post);
        let was_ready = inner.ready_since.is_some();
        let is_ready = inner.rows.iter().all(|row| row.state.is_done());
        inner.ready_since = is_ready.then(|| inner.ready_since.unwrap_or_else(Instant::now));
        // A watcher that has just posted knows already.
        let is_news = is_ready && !was_ready && !inner.rows[row.0].info.watches_readiness;
        drop(inner);
        if is_news {
            tracing::info!("the node is ready");
            self.hint(|info| info.watches_readiness);
        }
    }

    pub fn status(&self, time: SystemTime) -> Status {
        let inner = self.lock();
        let mut findings: Vec<_> = inner.rows.iter().flat_map(|row| row.findings(&inner.node)).collect();
        if let Some(Warning { finding, phase, since }) = &inner.warning
            && since.elapsed() >= finding.code().entry().grace
        {
            findings.push(FindingStatus::new(finding, Severity::Warning, phase, since.elapsed()));
        }
        if let (Some((pause, since)), Some(first)) = (&inner.pause, inner.rows.first()) {
            let finding = Finding::new(Code::Paused, pause.describe());
            findings.push(FindingStatus::new(
                &finding,
                Severity::Notice,
                first.info.name,
                since.elapsed(),
            ));
        }
        findings.sort_by_key(|finding| finding.severity);
        Status {
            format: status::FORMAT,
            agent_version: env!("CARGO_PKG_VERSION").into(),
            time: status::timestamp(time),
            uptime_seconds: inner.started.elapsed().as_secs(),
            ready: inner.ready_since.is_some(),
            node: inner.node.clone(),
            config: inner.config.clone(),
            paused: inner.pause.as_ref().map(|(pause, _)| pause.clone()),
            findings,
            phases: inner.rows.iter().map(|row| row.status(inner.started)).collect(),
        }
    }
}
