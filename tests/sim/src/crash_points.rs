//! Choosing the call at which a program dies, and how.

use crate::World;
use crate::faults::{Call, Effect};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::time::sleep;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Death {
    KilledBefore,
    KilledAfter,
    /// The machine goes down with the agent, and may lose what was not synced.
    PowerCutAfter,
}

impl Death {
    /// After a read, a death leaves the same as before it.
    pub fn possible_at(call: &Call) -> &'static [Self] {
        if !call.is_read() {
            &[Self::KilledBefore, Self::KilledAfter, Self::PowerCutAfter]
        } else {
            &[Self::KilledBefore]
        }
    }

    pub(crate) fn effect(self) -> Effect {
        Effect::Crash {
            after_effect: self != Self::KilledBefore,
        }
    }
}

pub struct Moment {
    pub call: Call,
    /// It is a read, and so was the last call of all, in the same instant and by the same caller. A death here is the very
    /// same as a death there.
    pub is_like_the_last: bool,
}

/// Is shown each call of the victim, until it answers with a death.
pub type Chooser = Box<dyn FnMut(&Moment) -> Option<Death> + Send>;

#[derive(Default)]
pub enum Fate {
    #[default]
    Unthreatened,
    Open {
        victim: String,
        chooser: Chooser,
        /// The time of the last call of all, if that was a read of the victim's.
        last_read_at: Option<Duration>,
    },
    Died(Death),
}

impl Fate {
    pub(crate) fn is_open(&self) -> bool {
        matches!(self, Self::Open { .. })
    }

    /// It is shown everyone's calls.
    pub(crate) fn at(&mut self, call: Call) -> Option<Death> {
        let Self::Open {
            victim,
            chooser,
            last_read_at,
        } = self
        else {
            return None;
        };
        let earlier_read_at = last_read_at.take();
        if call.caller != *victim {
            return None;
        }
        *last_read_at = call.is_read().then_some(call.at);
        let is_like_the_last = call.is_read() && earlier_read_at == Some(call.at);
        let death = chooser(&Moment { call, is_like_the_last })?;
        *self = Self::Died(death);
        Some(death)
    }

    pub fn death(&self) -> Option<Death> {
        match self {
            Self::Died(death) => Some(*death),
            Self::Unthreatened | Self::Open { .. } => None,
        }
    }
}

impl World {
    pub(crate) fn threaten(&self, victim: &str, chooser: Chooser) {
        let victim = victim.into();
        self.cloud(|cloud| {
            cloud.faults.fate = Fate::Open {
                victim,
                chooser,
                last_read_at: None,
            }
        });
    }

    /// For the checks that follow the part in which the victim may die.
    pub(crate) fn end_threat(&self) {
        self.cloud(|cloud| cloud.faults.fate = Fate::Unthreatened);
    }

    pub(crate) async fn death_of_victim(&self) -> Death {
        loop {
            if let Some(death) = self.cloud(|cloud| cloud.faults.fate.death()) {
                return death;
            }
            sleep(Duration::from_millis(100)).await;
        }
    }
}

/// The victim's calls, in a run in which it does not die.
pub fn calls_of(play: impl FnOnce(Chooser)) -> Vec<Call> {
    let calls = Arc::new(Mutex::new(Vec::new()));
    let seen = calls.clone();
    play(Box::new(move |moment| {
        seen.lock().unwrap().push(moment.call.clone());
        None
    }));
    std::mem::take(&mut calls.lock().unwrap())
}

/// Has the victim die at one call, counted from 0. Panics if it makes fewer.
pub fn die_at(number: usize, death: Death, play: impl FnOnce(Chooser)) {
    let to_come = Arc::new(Mutex::new(number + 1));
    let countdown = to_come.clone();
    play(Box::new(move |_| {
        let mut to_come = countdown.lock().unwrap();
        *to_come -= 1;
        (*to_come == 0).then_some(death)
    }));
    assert_eq!(*to_come.lock().unwrap(), 0, "call {number} was never made");
}
