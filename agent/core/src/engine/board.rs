//! Where the phases post their state. A status is read from here, so it never waits for a phase.

use super::phase::PhaseId;
use crate::finding::{Code, Finding, Severity};
use crate::node::Node;
use crate::pause::Pause;
use crate::phases::config::Kept;
use crate::status::{self, ConfigStatus, FindingStatus, NodeStatus, PhaseStatus, State, Status};
use crate::text::printable;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};
use tokio::sync::Notify;
use tokio::time::Instant;

/// A condition that returns within this time counts as the same one, so that a flapping fault is still named.
const SAME_EPISODE: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Board {
    inner: Arc<Mutex<Inner>>,
    wakers: Arc<[Notify; PhaseId::ALL.len()]>,
}

struct Inner {
    started: Instant,
    node: NodeStatus,
    description: Option<Arc<Node>>,
    /// Why reports do not reach the store, and since when.
    unreported: Option<(Finding, Instant)>,
    config: Option<ConfigStatus>,
    /// A config that an operator has asked to have tried.
    requested: Option<Kept>,
    pause: Option<(Pause, Instant)>,
    /// The launch hook that is held until this node works.
    hook: Option<String>,
    /// Variables that the process should have. They may hold a password.
    inherited_variables: BTreeMap<String, String>,
    ready_since: Option<Instant>,
    rows: [Row; PhaseId::ALL.len()],
}

struct Row {
    state: State,
    since: Instant,
    detail: String,
    blocked_by: Option<PhaseId>,
    trouble: Option<Finding>,
    slow: Option<(Finding, Instant)>,
    notes: Vec<Finding>,
    /// When each condition was first and last seen.
    episodes: BTreeMap<Code, (Instant, Instant)>,
    next_retry: Option<Instant>,
    /// When it was let go on its way to being first ready, and by which phase.
    first_start: Option<(Instant, Option<PhaseId>)>,
    first_ready: Option<Instant>,
    attempts: u64,
    changes: u64,
    retries: u64,
    passes: u64,
    hinted: bool,
    is_changing: bool,
}

pub(super) enum Post {
    Blocked(PhaseId),
    Skipped,
    /// Its inputs changed, so what it said before no longer counts.
    Starting,
    Acting(String),
    Changed(String),
    Waiting(Finding, Duration),
    /// A step is taking long. It becomes a finding if it has not ended when its grace does.
    Slow(Finding),
    Ended,
    Ready(String),
    Notes(Vec<Finding>),
}

impl Default for Board {
    fn default() -> Self {
        let now = Instant::now();
        let inner = Inner {
            started: now,
            node: NodeStatus::default(),
            description: None,
            unreported: None,
            config: None,
            requested: None,
            pause: None,
            hook: None,
            inherited_variables: BTreeMap::new(),
            ready_since: None,
            rows: PhaseId::ALL.map(|_| Row::new(now)),
        };
        Self { inner: Arc::new(Mutex::new(inner)), wakers: Arc::new(PhaseId::ALL.map(|_| Notify::new())) }
    }
}

impl Board {
    fn lock(&self) -> MutexGuard<'_, Inner> {
        self.inner.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Asks a phase to look again now. An event is never more than that.
    pub fn hint(&self, phase: PhaseId) {
        self.lock().rows[phase as usize].hinted = true;
        self.wakers[phase as usize].notify_one();
    }

    pub(super) fn take_hint(&self, phase: PhaseId) -> bool {
        std::mem::take(&mut self.lock().rows[phase as usize].hinted)
    }

    /// Makes every phase compare its inputs with those of its last pass.
    pub(super) fn wake_all(&self) {
        self.wakers.iter().for_each(Notify::notify_one);
    }

    pub(super) async fn woken(&self, phase: PhaseId) {
        self.wakers[phase as usize].notified().await;
    }

    pub(crate) fn describe(&self, change: impl FnOnce(&mut NodeStatus)) {
        change(&mut self.lock().node);
    }

    pub(crate) fn set_node(&self, node: Arc<Node>, config: ConfigStatus) {
        self.describe(|it| (it.cluster, it.name) = (Some(node.cluster.to_string()), Some(node.name.clone())));
        let mut inner = self.lock();
        (inner.description, inner.config) = (Some(node), Some(config));
    }

    pub(crate) fn set_inherited_variables(&self, variables: BTreeMap<String, String>) {
        self.lock().inherited_variables = variables;
    }

    /// The proxy and the endpoints, where they come with the boot config.
    pub fn inherited_variables(&self) -> BTreeMap<String, String> {
        self.lock().inherited_variables.clone()
    }

    pub(crate) fn request(&self, config: Kept) {
        self.lock().requested = Some(config);
        self.hint(PhaseId::Config);
    }

    pub(crate) fn requested(&self) -> Option<Kept> {
        self.lock().requested.clone()
    }

    /// A request that came in meanwhile stays.
    pub(crate) fn fulfil(&self, saved: &Kept) {
        let mut inner = self.lock();
        inner.requested.take_if(|requested| !requested.differs_from(saved));
        inner.config = Some(saved.status());
    }

    /// When a pause ends, every phase looks again at once.
    pub(crate) fn set_pause(&self, pause: Option<Pause>) {
        let old = self.lock().pause.take();
        let since = old.as_ref().map_or_else(Instant::now, |(_, since)| *since);
        match (old, &pause) {
            (None, Some(pause)) => tracing::info!("{}", pause.describe()),
            (Some(_), None) => {
                tracing::info!("repairs are resumed");
                PhaseId::ALL.into_iter().for_each(|phase| self.hint(phase));
            }
            (None, None) | (Some(_), Some(_)) => {}
        }
        self.lock().pause = pause.map(|pause| (pause, since));
    }

    pub(crate) fn set_hook(&self, hook: Option<String>) {
        self.lock().hook = hook;
    }

    pub(crate) fn hook(&self) -> Option<String> {
        self.lock().hook.clone()
    }

    pub(crate) fn state(&self, phase: PhaseId) -> State {
        self.lock().rows[phase as usize].state
    }

    pub(super) fn count_pass(&self, phase: PhaseId) {
        self.lock().rows[phase as usize].passes += 1;
    }

    pub(super) fn set_changing(&self, phase: PhaseId, is_changing: bool) {
        self.lock().rows[phase as usize].is_changing = is_changing;
    }

    /// Whether a change of that phase is under way.
    pub(crate) fn is_changing(&self, phase: PhaseId) -> bool {
        self.lock().rows[phase as usize].is_changing
    }

    /// The node as the config in force describes it.
    pub fn node(&self) -> Option<Arc<Node>> {
        self.lock().description.clone()
    }

    /// Returns whether the trouble is new.
    pub(crate) fn set_unreported(&self, trouble: Option<Finding>) -> bool {
        let mut inner = self.lock();
        let since = inner.unreported.take().map(|(_, since)| since);
        inner.unreported = trouble.map(|finding| (finding, since.unwrap_or_else(Instant::now)));
        since.is_none()
    }

    pub fn is_ready(&self) -> bool {
        self.ready_for().is_some()
    }

    /// How long the node has been ready without a break.
    pub(crate) fn ready_for(&self) -> Option<Duration> {
        self.lock().ready_since.map(|since| since.elapsed())
    }

    /// What keeps the node from being ready, on one line.
    pub(crate) fn holdup(&self, time: SystemTime) -> String {
        let status = self.status(time);
        // A short trial can end before its cause has lasted long enough to be a finding.
        let early = self.lock().rows.iter().find_map(|row| row.trouble.clone()).filter(|_| status.blocker().is_none());
        if let Some(trouble) = early {
            return format!("not ready: {}", trouble.described());
        }
        let evidence = status.blocker().into_iter().flat_map(|finding| &finding.evidence);
        evidence.fold(status.headline(), |line, it| format!("{line}; {}: {}", it.name, it.value))
    }

    pub(super) fn post(&self, phase: PhaseId, post: Post) {
        let mut inner = self.lock();
        inner.rows[phase as usize].update(phase, post);
        let (was_ready, is_ready) = (inner.ready_since.is_some(), inner.rows.iter().all(|row| row.state.is_done()));
        inner.ready_since = is_ready.then(|| inner.ready_since.unwrap_or_else(Instant::now));
        drop(inner);
        if !was_ready && is_ready && phase != PhaseId::Config {
            tracing::info!("the node is ready");
            self.hint(PhaseId::Config);
        }
    }

    pub fn status(&self, time: SystemTime) -> Status {
        let inner = self.lock();
        let rows = || PhaseId::ALL.into_iter().zip(&inner.rows);
        let mut findings: Vec<_> = rows().flat_map(|(id, row)| row.findings(id, &inner.node)).collect();
        let unreported = inner.unreported.iter().filter(|(it, since)| since.elapsed() >= it.code().entry().grace);
        findings.extend(
            unreported
                .map(|(it, since)| FindingStatus::new(it, Severity::Warning, PhaseId::Config.name(), since.elapsed())),
        );
        findings.extend(inner.pause.iter().map(|(pause, since)| {
            let finding = Finding::new(Code::Paused, pause.describe());
            FindingStatus::new(&finding, Severity::Notice, PhaseId::Identity.name(), since.elapsed())
        }));
        findings.sort_by_key(|finding| finding.severity);
        Status {
            format: status::FORMAT,
            agent_version: env!("CARGO_PKG_VERSION").into(),
            time: status::timestamp(time),
            uptime_seconds: inner.started.elapsed().as_secs(),
            ready: rows().all(|(_, row)| row.state.is_done()),
            node: inner.node.clone(),
            config: inner.requested.as_ref().map(Kept::status).or(inner.config.clone()),
            paused: inner.pause.as_ref().map(|(pause, _)| pause.clone()),
            findings,
            phases: rows().map(|(id, row)| row.status(id, inner.started)).collect(),
        }
    }
}

impl Row {
    fn new(now: Instant) -> Self {
        Self {
            state: State::Working,
            since: now,
            detail: "looking".into(),
            blocked_by: None,
            trouble: None,
            slow: None,
            notes: Vec::new(),
            episodes: BTreeMap::new(),
            next_retry: None,
            first_start: None,
            first_ready: None,
            attempts: 0,
            changes: 0,
            retries: 0,
            passes: 0,
            hinted: false,
            is_changing: false,
        }
    }

    fn update(&mut self, id: PhaseId, post: Post) {
        let (phase, now) = (id.name(), Instant::now());
        match post {
            Post::Blocked(by) => {
                self.start_over(State::Blocked, format!("needs {}", by.name()));
                self.blocked_by = Some(by);
            }
            Post::Skipped => self.start_over(State::Skipped, "not needed on this node".into()),
            Post::Starting => {
                if self.first_ready.is_none() && (self.first_start.is_none() || self.blocked_by.is_some()) {
                    self.first_start = Some((now, self.blocked_by));
                }
                self.start_over(State::Working, "looking".into());
            }
            // While it retries a change that failed, the failure stays on show.
            Post::Acting(_) if self.trouble.is_some() => self.next_retry = None,
            Post::Acting(act) => self.enter(State::Working, act),
            Post::Changed(act) => {
                self.trouble = None;
                self.changes += 1;
                self.attempts += 1;
                self.enter(State::Working, act);
            }
            Post::Waiting(finding, retry) => {
                let was_named = self.trouble.as_ref().is_some_and(|old| self.was_due(old));
                let is_new = self.trouble.as_ref().is_none_or(|old| old.code() != finding.code());
                self.enter(State::Waiting, finding.summary().into());
                self.remember(finding.code());
                match (self.was_due(&finding), finding.code().id()) {
                    (true, code) if is_new || !was_named => log_finding(phase, code, &finding),
                    (false, code) if is_new => tracing::info!(phase, code, "{phase}: waiting: {finding}"),
                    _ => {}
                }
                self.trouble = Some(finding);
                self.next_retry = Some(now + retry);
                self.attempts += 1;
                self.retries += 1;
            }
            Post::Slow(finding) => self.slow = Some((finding, now)),
            Post::Ended => self.slow = None,
            Post::Ready(detail) => {
                if self.state != State::Ready {
                    tracing::info!(phase, "{phase}: ready: {}", printable(&detail));
                    self.attempts += 1;
                }
                self.enter(State::Ready, printable(&detail));
                self.first_ready.get_or_insert(now);
                self.trouble = None;
                self.episodes.retain(|code, _| self.notes.iter().any(|note| note.code() == *code));
            }
            Post::Notes(notes) => {
                for note in &notes {
                    if !self.notes.iter().any(|old| old.code() == note.code()) {
                        log_finding(phase, note.code().id(), note);
                    }
                    self.remember(note.code());
                }
                self.notes = notes;
            }
        }
    }

    fn enter(&mut self, state: State, detail: String) {
        if self.state != state {
            self.since = Instant::now();
            self.attempts = if self.state.is_done() { 0 } else { self.attempts };
        }
        (self.state, self.detail, self.next_retry, self.blocked_by) = (state, detail, None, None);
    }

    fn start_over(&mut self, state: State, detail: String) {
        self.enter(state, detail);
        self.trouble = None;
        self.notes.clear();
    }

    fn remember(&mut self, code: Code) {
        let now = Instant::now();
        let on_show = self.trouble.iter().chain(&self.notes).any(|finding| finding.code() == code);
        let (first, last) = self.episodes.entry(code).or_insert((now, now));
        if !on_show && now - *last > SAME_EPISODE {
            *first = now;
        }
        *last = now;
    }

    /// Whether its grace was over when it was last seen.
    fn was_due(&self, finding: &Finding) -> bool {
        self.episodes.get(&finding.code()).is_some_and(|(first, last)| *last - *first >= finding.code().entry().grace)
    }

    /// How long it has lasted, if that is longer than its grace.
    fn overdue(&self, finding: &Finding) -> Option<Duration> {
        let (first, _) = self.episodes.get(&finding.code())?;
        Some(first.elapsed()).filter(|lasted| *lasted >= finding.code().entry().grace)
    }

    fn findings(&self, id: PhaseId, node: &NodeStatus) -> Vec<FindingStatus> {
        let mild = |note: &Finding| if note.code().is_benign() { Severity::Notice } else { Severity::Warning };
        let trouble = self.trouble.iter().map(|finding| (finding, Severity::Error));
        let all = trouble.chain(self.notes.iter().map(|note| (note, mild(note))));
        let named = all.filter_map(|(finding, severity)| {
            let role = node.iam_role.as_ref().filter(|_| finding.code().concerns_role());
            Some(FindingStatus::new(
                &finding.clone().with_some("role", role),
                severity,
                id.name(),
                self.overdue(finding)?,
            ))
        });
        let slow = self.slow.iter().filter(|(finding, since)| since.elapsed() >= finding.code().entry().grace);
        let severity = if self.state.is_done() { Severity::Warning } else { Severity::Error };
        named
            .chain(slow.map(|(finding, since)| FindingStatus::new(finding, severity, id.name(), since.elapsed())))
            .collect()
    }

    fn status(&self, id: PhaseId, started: Instant) -> PhaseStatus {
        let failing = self.trouble.as_ref().and_then(|finding| self.overdue(finding)).is_some();
        let seconds = |at: Instant| (at - started).as_millis() as f64 / 1000.0;
        PhaseStatus {
            name: id.name().into(),
            state: if failing { State::Failing } else { self.state },
            detail: self.detail.clone(),
            blocked_by: self.blocked_by.map(|by| by.name().into()),
            age_seconds: self.since.elapsed().as_secs(),
            attempts: self.attempts,
            next_retry_seconds: self.next_retry.map(|due| (due - Instant::now()).as_secs_f64().ceil() as u64),
            started_after_seconds: self.first_start.map(|(at, _)| seconds(at)),
            waited_for: self.first_start.and_then(|(_, by)| Some(by?.name().into())),
            ready_after_seconds: self.first_ready.map(seconds),
            changes: self.changes,
            retries: self.retries,
            passes: self.passes,
        }
    }
}

fn log_finding(phase: &str, code: &str, finding: &Finding) {
    tracing::warn!(phase, code, fix = finding.fix(), "{phase}: [{code}] {}", finding.described());
}
