//! Choosing the call at which a program dies, and how.

pub use crate::faults::fate::{Chooser, Death, Moment};

use crate::World;
use crate::faults::Call;
use crate::faults::fate::Fate;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::time::sleep;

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
        self.cloud(|cloud| {
            if cloud.faults.fate.is_open() {
                cloud.faults.fate = Fate::Unthreatened;
            }
        });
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
