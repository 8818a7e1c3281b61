//! Runs one phase without end. This is the only place that retries.

use crate::backoff::{Backoff, RetrySpeed};
use crate::board::{Board, RowId};
use crate::edge::{Edge, Idle};
use crate::pause;
use crate::phase::{Next, Phase};
use crate::repairs::Repairs;
use crate::row::Post;
use agent_model::finding::{Code, Finding};
use agent_model::status::LOOKING;
use agent_model::text::{duration, printable};
use agent_ports::Ports;
use futures_util::future::{FutureExt, LocalBoxFuture};
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;
use tokio::time::{Instant, sleep_until, timeout, timeout_at};

/// Each call has a deadline of its own. These catch what those cannot, such as a read from a hung disk.
const OBSERVE_DEADLINE: Duration = Duration::from_secs(120);
/// Long enough to check a large filesystem.
const APPLY_DEADLINE: Duration = Duration::from_secs(3600);
/// How long a phase that `keeps_output_briefly` does so.
const BLIP: Duration = Duration::from_secs(40);
/// A step that takes longer than this is posted as slow.
const SLOW: Duration = Duration::from_secs(12);

/// What one phase would do now.
#[derive(Clone, Debug, PartialEq)]
pub struct Planned {
    pub phase: &'static str,
    pub step: Step,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    Ready(String),
    Changes(Vec<String>),
    Stopped(Finding),
    /// Waits for the phase of this name.
    Blocked(&'static str),
    Skipped,
}

pub(crate) trait Runnable {
    fn run(&mut self) -> LocalBoxFuture<'_, ()>;
    fn plan(&mut self) -> LocalBoxFuture<'_, Planned>;
}

pub(crate) struct Runner<P: Phase> {
    phase: P,
    input: Edge<P::In>,
    /// Present only while the phase is ready.
    output: Rc<RefCell<Option<P::Out>>>,
    ports: Ports,
    board: Board,
    row: RowId,
    backoff: Backoff,
    /// How often each change was made since the phase last had nothing to do.
    made: BTreeMap<String, u32>,
    /// How many changes have failed since the phase was last ready. It picks the list of changes whose turn it is.
    failures: usize,
    repairs: Repairs,
    /// The phase was ready with this input and has made no change since, so its next change is a repair.
    was_right: bool,
    notes: Vec<Finding>,
    /// What stops a background phase.
    setback: Option<Finding>,
    partial_output: Option<P::Out>,
    unready_since: Option<Instant>,
}

impl<P: Phase + 'static> Runner<P> {
    pub fn new(phase: P, input: Edge<P::In>, ports: Ports, board: Board, seed: u64) -> Self {
        Self {
            phase,
            input,
            output: Rc::default(),
            ports,
            row: board.add_row(P::INFO),
            board,
            backoff: Backoff::new(P::INFO.pace, seed),
            made: BTreeMap::new(),
            failures: 0,
            repairs: Repairs::default(),
            was_right: false,
            notes: Vec::new(),
            setback: None,
            partial_output: None,
            unready_since: None,
        }
    }

    pub fn output(&self) -> Edge<P::Out> {
        let output = self.output.clone();
        Edge::new(vec![P::INFO.name], move || {
            output.borrow().clone().ok_or(Idle::BlockedBy(P::INFO.name))
        })
    }

    fn set_output(&self, output: Option<P::Out>) {
        if *self.output.borrow() != output {
            self.output.replace(output);
            self.board.wake_all();
        }
    }

    async fn forever(&mut self) {
        loop {
            match self.input.get() {
                Ok(input) => self.pursue(&input).await,
                Err(idle) => {
                    let post = match idle {
                        Idle::BlockedBy(phase) => Post::Blocked(phase),
                        Idle::Skipped => Post::Skipped,
                    };
                    self.board.post(self.row, post);
                    self.set_output(None);
                    self.board.woken(self.row).await;
                }
            }
        }
    }

    /// Makes passes for as long as the input stays the same.
    async fn pursue(&mut self, input: &P::In) {
        self.board.post(self.row, Post::Starting);
        self.set_output(None);
        self.backoff.reset();
        self.made.clear();
        self.notes.clear();
        self.setback = None;
        self.was_right = false;
        while self.is_current(input) {
            // The other phases get their turn even if every call here is answered at once.
            tokio::task::yield_now().await;
            self.board.take_hint(self.row);
            let due = Instant::now() + self.pass(input).await;
            self.board.count_pass(self.row);
            while self.is_current(input) && !self.board.take_hint(self.row) {
                tokio::select! {
                    biased;
                    () = sleep_until(due) => break,
                    () = self.board.woken(self.row) => {}
                }
            }
        }
    }

    fn is_current(&self, input: &P::In) -> bool {
        self.input.get().as_ref() == Ok(input)
    }

    /// Returns how long to sleep.
    async fn pass(&mut self, input: &P::In) -> Duration {
        self.partial_output = None;
        let looking = self.phase.observe(&self.ports, input);
        let seen = match watched::<P, _>(&self.board, self.row, LOOKING, OBSERVE_DEADLINE, looking).await {
            Ok(seen) => seen,
            Err(finding) => return self.wait(finding, RetrySpeed::Eager),
        };
        if !self.is_current(input) {
            return Duration::ZERO;
        }
        let next = P::decide(input, &seen);
        self.notes = P::notes(input, &seen);
        self.partial_output = P::partial_output(input, &seen);
        if matches!(next, Next::Ready(..)) {
            self.setback = None;
        }
        self.post_notes();
        if !matches!(next, Next::Do(_) | Next::DoEach(_) | Next::LookAgain) {
            self.made.clear();
        }
        match next {
            Next::Ready(output, detail) => {
                self.unready_since = None;
                self.was_right = true;
                self.failures = 0;
                self.set_output(Some(output));
                self.board.post(self.row, Post::Ready(detail));
                self.backoff.reset();
                self.backoff.spread(self.phase.recheck_after())
            }
            Next::Do(changes) => self.change_one_of(input, &[changes]).await,
            Next::DoEach(lists) => self.change_one_of(input, &lists).await,
            Next::LookAgain => self.backoff.next(RetrySpeed::Eager),
            Next::Wait(finding) => self.wait(finding, RetrySpeed::Eager),
            Next::Refuse(finding) => self.wait(finding, RetrySpeed::Patient),
        }
    }

    fn post_notes(&self) {
        let notes = self.setback.iter().chain(&self.notes).cloned().collect();
        self.board.post(self.row, Post::Notes(notes));
    }

    async fn change_one_of(&mut self, input: &P::In, lists: &[Vec<P::Change>]) -> Duration {
        let lists = Vec::from_iter(lists.iter().filter(|changes| !changes.is_empty()));
        if lists.is_empty() {
            return self.backoff.next(RetrySpeed::Eager);
        }
        let changes = lists[self.failures % lists.len()];
        let plain_ones = changes.iter().take_while(|change| P::is_plain(change)).count();
        for change in changes.iter().take(plain_ones.max(1)) {
            let delay = self.change(input, change).await;
            if !delay.is_zero() || !self.is_current(input) {
                return delay;
            }
        }
        Duration::ZERO
    }

    /// Returns how long to sleep, which is no time if all went well.
    async fn change(&mut self, input: &P::In, change: &P::Change) -> Duration {
        let phase = P::INFO.name;
        let words = printable(&change.to_string());
        let is_quiet = P::INFO.is_background || P::keeps_ready(change);
        if P::INFO.can_be_paused && !P::keeps_ready(change) {
            let asking = async { Ok(pause::current(&self.ports, &self.board).await?) };
            match watched::<P, _>(&self.board, self.row, LOOKING, OBSERVE_DEADLINE, asking).await {
                Ok(None) if self.is_current(input) => {}
                Ok(None) => return Duration::ZERO,
                Ok(Some(pause)) => return self.wait(pause.holds_back(&words), RetrySpeed::Patient),
                Err(finding) => return self.wait(finding, RetrySpeed::Eager),
            }
        }
        let is_repair = P::INFO.backs_off_on_conflict && self.was_right && !is_quiet;
        if let Some((times, left)) = self.repairs.held(&words)
            && is_repair
        {
            // Later phases keep their input, since what they need of this one may well still work.
            let finding = Finding::new(
                Code::ChangeDoesNotHold,
                format!("something keeps undoing this: {words}"),
            )
            .with("times", times)
            .with("next repair in", duration(left.as_secs()));
            let delay = left.min(self.phase.recheck_after());
            self.board.post(self.row, Post::Waiting(finding, delay));
            return delay;
        }
        if !is_quiet {
            self.set_output(self.partial_output.clone());
            self.board.post(self.row, Post::Acting(words.clone()));
        }
        if P::INFO.is_background {
            self.board.post(self.row, Post::Ready(format!("under way: {words}")));
        }
        self.board.set_changing(self.row, true);
        let applying = self.phase.apply(&self.ports, input, change);
        let done = watched::<P, _>(&self.board, self.row, &words, APPLY_DEADLINE, applying).await;
        self.board.set_changing(self.row, false);
        if let Err(finding) = done {
            self.failures += 1;
            let needs_a_person = finding.code().entry().grace.is_zero();
            let speed = if needs_a_person {
                RetrySpeed::Patient
            } else {
                RetrySpeed::Eager
            };
            return self.wait(finding, speed);
        }
        tracing::info!(phase, action = words, "{phase}: done: {words}");
        if is_repair {
            self.repairs.note(&words);
            self.was_right = false;
        }
        if !is_quiet {
            self.board.post(self.row, Post::Changed(words.clone()));
        }
        self.count_change(&words)
    }

    /// Notes that a change was made, and returns how long to sleep. One that is made over and over is a finding.
    fn count_change(&mut self, words: &str) -> Duration {
        let times = self.made.entry(words.into()).or_default();
        *times += 1;
        match *times {
            1 => {
                self.backoff.reset();
                Duration::ZERO
            }
            // Reads may lag behind a change, and some changes are rightly made twice.
            2 | 3 => self.backoff.next(RetrySpeed::Eager),
            _ => {
                self.failures += 1;
                let summary = format!("this is needed again and again: {words}");
                self.wait(Finding::new(Code::ChangeDoesNotHold, summary), RetrySpeed::Patient)
            }
        }
    }

    /// Shows what stops the phase, and returns how long to sleep.
    fn wait(&mut self, finding: Finding, speed: RetrySpeed) -> Duration {
        let is_throttled = finding.code() == Code::AwsThrottled;
        let delay = self
            .backoff
            .next(if is_throttled { RetrySpeed::Patient } else { speed });
        let is_blip =
            P::INFO.keeps_output_briefly && self.unready_since.get_or_insert_with(Instant::now).elapsed() < BLIP;
        if self.partial_output.is_some() || !is_blip {
            self.set_output(self.partial_output.clone());
        }
        if P::INFO.is_background {
            let detail = format!("behind, and trying again: {finding}");
            self.setback = Some(finding);
            self.post_notes();
            self.board.post(self.row, Post::Ready(detail));
        } else {
            self.board.post(self.row, Post::Waiting(finding, delay));
        }
        delay
    }

    async fn plan_once(&mut self) -> Step {
        let input = match self.input.get() {
            Ok(input) => input,
            Err(Idle::BlockedBy(phase)) => return Step::Blocked(phase),
            Err(Idle::Skipped) => return Step::Skipped,
        };
        let seen = match timeout(OBSERVE_DEADLINE, self.phase.observe(&self.ports, &input)).await {
            Ok(Ok(seen)) => seen,
            Ok(Err(finding)) => return Step::Stopped(finding),
            Err(_) => return Step::Stopped(overdue(LOOKING)),
        };
        let (output, step) = match P::decide(&input, &seen) {
            Next::Ready(output, detail) => (Some(output), Step::Ready(printable(&detail))),
            Next::Do(changes) => (P::preview(&input, &seen), listed(&changes)),
            Next::DoEach(lists) => (P::preview(&input, &seen), listed(lists.iter().flatten())),
            Next::LookAgain => (P::preview(&input, &seen), Step::Changes(Vec::new())),
            Next::Wait(finding) | Next::Refuse(finding) => (None, Step::Stopped(finding)),
        };
        self.set_output(output);
        step
    }
}

fn listed(changes: impl IntoIterator<Item = impl ToString>) -> Step {
    Step::Changes(
        changes
            .into_iter()
            .map(|change| printable(&change.to_string()))
            .collect(),
    )
}

fn overdue(doing: &str) -> Finding {
    Finding::new(Code::StepOverdue, format!("this has not ended: {doing}"))
}

/// Awaits a step, says so if it is slow, and gives up at the deadline. Its outcome is then unknown.
async fn watched<P: Phase, T>(
    board: &Board,
    row: RowId,
    doing: &str,
    deadline: Duration,
    step: impl Future<Output = Result<T, Finding>>,
) -> Result<T, Finding> {
    let started = Instant::now();
    let mut step = std::pin::pin!(step);
    if let Ok(result) = timeout_at(started + SLOW, &mut step).await {
        return result;
    }
    if P::INFO.is_background {
        board.post(row, Post::Ready(format!("under way: {doing}")));
    }
    board.post(row, Post::Slow(overdue(doing)));
    let result = timeout_at(started + deadline, step).await;
    board.post(row, Post::Ended);
    result.unwrap_or_else(|_| Err(overdue(doing)))
}

impl<P: Phase + 'static> Runnable for Runner<P> {
    fn run(&mut self) -> LocalBoxFuture<'_, ()> {
        self.forever().boxed_local()
    }

    fn plan(&mut self) -> LocalBoxFuture<'_, Planned> {
        self.plan_once()
            .map(|step| Planned {
                phase: P::INFO.name,
                step,
            })
            .boxed_local()
    }
}
