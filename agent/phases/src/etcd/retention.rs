//! Which snapshots are kept. The tiers go by age, so taking snapshots more often never shortens how far back they go.

use agent_clients::etcd::backups::Backup;
use agent_model::values::Backups;
use std::collections::BTreeSet;
use std::time::{SystemTime, UNIX_EPOCH};

const HOUR: u64 = 3600;
const DAY: u64 = 24 * HOUR;

/// `backups` are oldest first.
pub fn expired<'a>(spec: &Backups, backups: &[&'a Backup], now: SystemTime) -> Vec<&'a Backup> {
    let seconds = |time: SystemTime| time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
    let newest = backups.iter().rev().take(spec.keep as usize);
    let mut kept = BTreeSet::from_iter(newest.copied());
    for (length, count) in [(HOUR, spec.keep_hourly), (DAY, spec.keep_daily)] {
        // The first of each period, which stays the first whatever comes later.
        let mut periods = BTreeSet::new();
        for &backup in backups {
            let period = seconds(backup.taken) / length;
            if period + u64::from(count) > seconds(now) / length && periods.insert(period) {
                kept.insert(backup);
            }
        }
    }
    backups
        .iter()
        .copied()
        .filter(|backup| !kept.contains(backup))
        .collect()
}

#[test]
fn taking_them_more_often_does_not_shorten_how_far_back_they_go() {
    let spec = Backups {
        keep_daily: 20,
        ..Backups::default()
    };
    let time = |seconds| UNIX_EPOCH + std::time::Duration::from_secs(seconds);
    for every in [HOUR, HOUR / 4] {
        let mut kept = Vec::new();
        for now in (0..=30 * DAY).step_by(every as usize) {
            kept.push(Backup::new("main", time(now), "token"));
            let gone = Vec::from_iter(expired(&spec, &Vec::from_iter(&kept), time(now)).into_iter().cloned());
            kept.retain(|backup| !gone.contains(backup));
        }
        let has = |seconds| kept.iter().any(|backup| backup.taken == time(seconds));
        assert_eq!(kept[0].taken, time(11 * DAY));
        assert!(has(24 * DAY + 5 * HOUR) && !has(20 * DAY + 5 * HOUR) && has(30 * DAY - 167 * every));
    }
}
