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
    /// When each condition was first and last seen.
    episodes: BTreeMap<Code, (Instant, Instant)>,
    next_retry: Option<Instant>,
    /// When it was let go on its way to being first ready, and by which phase.
    first_start: Option<(Instant, Option<&'static str>)>,
    first_ready: Option<Instant>,
    attempts: u64,
    changes: u64,
    retries: u64,
    pub passes: u64,
    pub hinted: bool,
    pub is_changing: bool,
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
        let on_show = self
            .trouble
            .iter()
            .chain(&self.notes)
            .any(|finding| finding.code() == code);
        let (first, last) = self.episodes.entry(code).or_insert((now, now));
        if !on_show && now - *last > SAME_EPISODE {
            *first = now;
        }
        *last = now;
    }

    /// Whether its grace was over when it was last seen.
    fn was_due(&self, finding: &Finding) -> bool {
        self.episodes
            .get(&finding.code())
            .is_some_and(|(first, last)| *last - *first >= finding.code().entry().grace)
    }

    /// How long it has lasted, if that is longer than its grace.
    fn overdue(&self, finding: &Finding) -> Option<Duration> {
        let (first, _) = self.episodes.get(&finding.code())?;
        Some(first.elapsed()).filter(|lasted| *lasted >= finding.code().entry().grace)
    }

    pub fn findings(&self, node: &NodeStatus) -> Vec<FindingStatus> {
        let mild = |note: &Finding| {
            if note.code().is_benign() {
                Severity::Notice
            } else {
                Severity::Warning
            }
        };
        let trouble = self.trouble.iter().map(|finding| (finding, Severity::Error));
        let all = trouble.chain(self.notes.iter().map(|note| (note, mild(note))));
        let named = all.filter_map(|(finding, severity)| {
            let role = node.iam_role.as_ref().filter(|_| finding.code().concerns_role());
            Some(FindingStatus::new(
                &finding.clone().with_some("role", role),
                severity,
                self.info.name,
                self.overdue(finding)?,
            ))
        });
        let slow = self
            .slow
            .iter()
            .filter(|(finding, since)| since.elapsed() >= finding.code().entry().grace);
        let severity = if self.state.is_done() {
            Severity::Warning
        } else {
            Severity::Error
        };
        named
            .chain(slow.map(|(finding, since)| FindingStatus::new(finding, severity, self.info.name, since.elapsed())))
            .collect()
    }

    pub fn status(&self, started: Instant) -> PhaseStatus {
        let failing = self
            .trouble
            .as_ref()
            .and_then(|finding| self.overdue(finding))
            .is_some();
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
