//! One phase's line on the board: its state, and how long each of its conditions has lasted.

use crate::phase::Info;
use agent_model::finding::{Code, Finding, Severity};
use agent_model::status::LOOKING;
use agent_model::status::{FindingStatus, NodeStatus, PhaseStatus, State};
use agent_model::text::printable;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::Notify;
use tokio::time::Instant;

/// A condition that returns within this time counts as the same one, so that a flapping fault is still named.
const SAME_EPISODE: Duration = Duration::from_secs(60);

pub struct Row {
    pub info: Info,
    pub waker: Arc<Notify>,
    pub state: State,
    since: Instant,
    detail: String,
    blocked_by: Option<&'static str>,
    pub trouble: Option<Finding>,
    slow: Option<(Finding, Instant)>,
    notes: Vec<Finding>,
    episodes: BTreeMap<Code, Episode>,
    next_retry: Option<Instant>,
    /// When the phase began the work that first made it ready, and which phase it had waited for.
    first_start: Option<(Instant, Option<&'static str>)>,
    first_ready: Option<Instant>,
    attempts: u64,
    changes: u64,
    retries: u64,
    pub passes: u64,
    pub hinted: bool,
    pub is_changing: bool,
}

/// When a condition was first and last seen.
struct Episode {
    first: Instant,
    last: Instant,
}

pub enum Post {
    Blocked(&'static str),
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

impl Row {
    pub fn new(info: Info) -> Self {
        Self {
            info,
            waker: Arc::default(),
            state: State::Working,
            since: Instant::now(),
            detail: LOOKING.into(),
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

    pub fn update(&mut self, post: Post) {
        let phase = self.info.name;
        let now = Instant::now();
        match post {
            Post::Blocked(by) => {
                self.start_over(State::Blocked, format!("needs {by}"));
                self.blocked_by = Some(by);
            }
            Post::Skipped => self.start_over(State::Skipped, "not needed on this node".into()),
            Post::Starting => {
                if self.first_ready.is_none() && (self.first_start.is_none() || self.blocked_by.is_some()) {
                    self.first_start = Some((now, self.blocked_by));
                }
                self.start_over(State::Working, LOOKING.into());
            }
            // While it retries a change that failed, the failure stays on show.
            Post::Acting(_) if self.trouble.is_some() => self.next_retry = None,
            Post::Acting(change) => self.enter(State::Working, change),
            Post::Changed(change) => {
                self.trouble = None;
                self.changes += 1;
                self.attempts += 1;
                self.enter(State::Working, change);
            }
            Post::Waiting(finding, retry) => {
                let was_named = self.trouble.as_ref().is_some_and(|old| self.was_due(old));
                let is_new = self.trouble.as_ref().is_none_or(|old| old.code() != finding.code());
                self.enter(State::Waiting, finding.summary().into());
                self.remember(finding.code());
                let is_due = self.was_due(&finding);
                let code = finding.code().id();
                if is_due && (is_new || !was_named) {
                    log_finding(phase, code, &finding);
                } else if is_new {
                    tracing::info!(phase, code, "{phase}: waiting: {finding}");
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
                self.episodes
                    .retain(|code, _| self.notes.iter().any(|note| note.code() == *code));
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
            if self.state.is_done() {
                self.attempts = 0;
            }
        }
        self.state = state;
        self.detail = detail;
        self.next_retry = None;
        self.blocked_by = None;
    }

    fn start_over(&mut self, state: State, detail: String) {
        self.enter(state, detail);
        self.trouble = None;
        self.notes.clear();
    }

    fn remember(&mut self, code: Code) {
        let now = Instant::now();
        let on_show = self
            .trouble
            .iter()
            .chain(&self.notes)
            .any(|finding| finding.code() == code);
        let episode = self.episodes.entry(code).or_insert(Episode { first: now, last: now });
        if !on_show && now - episode.last > SAME_EPISODE {
            episode.first = now;
        }
        episode.last = now;
    }

    /// Whether the finding's grace was over when it was last seen.
    fn was_due(&self, finding: &Finding) -> bool {
        let episode = self.episodes.get(&finding.code());
        episode.is_some_and(|episode| episode.last - episode.first >= finding.code().entry().grace)
    }

    /// How long the finding has lasted, if that is longer than its grace.
    fn overdue(&self, finding: &Finding) -> Option<Duration> {
        let episode = self.episodes.get(&finding.code())?;
        Some(episode.first.elapsed()).filter(|lasted| *lasted >= finding.code().entry().grace)
    }

    /// The finding as a status shows it, once its grace is over.
    fn shown(&self, finding: &Finding, severity: Severity, node: &NodeStatus) -> Option<FindingStatus> {
        let lasted = self.overdue(finding)?;
        let role = node.iam_role.as_ref().filter(|_| finding.code().concerns_role());
        let finding = finding.clone().with_some("role", role);
        Some(FindingStatus::new(&finding, severity, self.info.name, lasted))
    }

    pub fn findings(&self, node: &NodeStatus) -> Vec<FindingStatus> {
        let mut findings = Vec::new();
        if let Some(trouble) = &self.trouble {
            findings.extend(self.shown(trouble, Severity::Error, node));
        }
        for note in &self.notes {
            let severity = if note.code().is_benign() {
                Severity::Notice
            } else {
                Severity::Warning
            };
            findings.extend(self.shown(note, severity, node));
        }
        if let Some((slow, since)) = &self.slow
            && since.elapsed() >= slow.code().entry().grace
        {
            let severity = if self.state.is_done() {
                Severity::Warning
            } else {
                Severity::Error
            };
            findings.push(FindingStatus::new(slow, severity, self.info.name, since.elapsed()));
        }
        findings
    }

    pub fn status(&self, started: Instant) -> PhaseStatus {
        let failing = self
            .trouble
            .as_ref()
            .is_some_and(|finding| self.overdue(finding).is_some());
        let seconds = |at: Instant| (at - started).as_millis() as f64 / 1000.0;
        PhaseStatus {
            name: self.info.name.into(),
            state: if failing { State::Failing } else { self.state },
            detail: self.detail.clone(),
            blocked_by: self.blocked_by.map(String::from),
            age_seconds: self.since.elapsed().as_secs(),
            attempts: self.attempts,
            next_retry_seconds: self
                .next_retry
                .map(|due| (due - Instant::now()).as_secs_f64().ceil() as u64),
            started_after_seconds: self.first_start.map(|(at, _)| seconds(at)),
            waited_for: self.first_start.and_then(|(_, by)| by.map(String::from)),
            ready_after_seconds: self.first_ready.map(seconds),
            changes: self.changes,
            retries: self.retries,
            passes: self.passes,
        }
    }
}

fn log_finding(phase: &str, code: &str, finding: &Finding) {
    tracing::warn!(
        phase,
        code,
        fix = finding.fix(),
        "{phase}: [{code}] {}",
        finding.described()
    );
}
