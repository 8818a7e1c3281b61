//! The one death of a victim in a run, at a call that a test chooses.

use super::{Call, Effect};
use std::time::Duration;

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
    /// The victim's last call was a read too, and nothing has happened since: no time has passed, and nobody has made a
    /// call. So a death here is the very same as a death there.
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
        /// When the victim last read something, unless anyone has made a call since.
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
