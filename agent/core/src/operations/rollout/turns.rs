//! Whose turn it is. Nothing here calls anything.

use agent_clients::rollout::progress::{Rollout, Target};
use agent_ports::names::GroupName;
use std::collections::BTreeMap;
use std::str::FromStr;

/// So many of a group's nodes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Share {
    Nodes(usize),
    Percent(usize),
}

impl Share {
    /// At least one.
    pub fn of(self, size: usize) -> usize {
        match self {
            Self::Nodes(count) => count,
            Self::Percent(percent) => (size * percent / 100).max(1),
        }
    }
}

impl FromStr for Share {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (number, is_percent) = text.strip_suffix('%').map_or((text, false), |number| (number, true));
        match (number.trim().parse(), is_percent) {
            (Ok(count @ 1..), false) => Ok(Self::Nodes(count)),
            (Ok(percent @ 1..=100), true) => Ok(Self::Percent(percent)),
            _ => Err("give a number of nodes, or a share from 1% to 100%"),
        }
    }
}

/// How many of each group may be at work at once.
pub type Limits = BTreeMap<GroupName, usize>;

fn count_by_group<'a>(targets: impl IntoIterator<Item = &'a Target>) -> BTreeMap<&'a GroupName, usize> {
    let mut counts = BTreeMap::new();
    for target in targets {
        *counts.entry(&target.group).or_default() += 1;
    }
    counts
}

/// Those that may begin now: etcd's and the control plane's nodes one at a time, then each group's canary, then its waves.
pub fn next(rollout: &Rollout, limits: &Limits) -> Vec<Target> {
    let first_of_the_control_plane = rollout.waiting.iter().find(|target| !target.is_worker);
    if first_of_the_control_plane.is_some() || rollout.active.iter().any(|target| !target.is_worker) {
        return Vec::from_iter(
            first_of_the_control_plane
                .filter(|_| rollout.active.is_empty())
                .cloned(),
        );
    }
    // No wave begins before every canary has passed, since a failure in one group may be the config's in all.
    let is_unproven = |target: &Target| !rollout.proven.contains(&target.group);
    let awaits_canaries = rollout.waiting.iter().chain(&rollout.active).any(is_unproven);
    let mut busy = count_by_group(&rollout.active);
    let mut chosen = Vec::new();
    for target in &rollout.waiting {
        let limit = if awaits_canaries {
            usize::from(is_unproven(target))
        } else {
            limits.get(&target.group).copied().unwrap_or(1)
        };
        let at_work = busy.entry(&target.group).or_default();
        if *at_work < limit {
            *at_work += 1;
            chosen.push(target.clone());
        }
    }
    chosen
}

/// How many nodes' turns have yet to follow one another.
pub fn rounds_left(rollout: &Rollout, limits: &Limits) -> usize {
    let (workers, others): (Vec<_>, Vec<_>) = rollout
        .waiting
        .iter()
        .chain(&rollout.active)
        .partition(|target| target.is_worker);
    let has_canaries = workers.iter().any(|target| !rollout.proven.contains(&target.group));
    let waves = count_by_group(workers).into_iter().map(|(group, count)| {
        let canary = usize::from(!rollout.proven.contains(group));
        (count - canary).div_ceil(limits.get(group).copied().unwrap_or(1))
    });
    others.len() + usize::from(has_canaries) + waves.max().unwrap_or(0)
}

#[test]
fn a_share_is_a_number_or_a_percentage_and_never_nothing() {
    let of_fifteen = |text: &str| text.parse::<Share>().ok().map(|share| share.of(15));
    assert_eq!(["3", "20%", "1%", "100%"].map(of_fifteen), [3, 3, 1, 15].map(Some));
    assert_eq!(["0", "0%", "101%", "-1", "half"].map(of_fifteen), [None; 5]);
}
