//! Scenarios on the simulated world, each named after what goes wrong.
#![allow(clippy::unwrap_used, clippy::panic, reason = "a panic fails the test")]

/// Makes each scenario a test, and lists them all for the check of the catalogue.
macro_rules! scenarios {
    ($($name:ident),* $(,)?) => {
        pub const ALL: &[fn() -> std::collections::BTreeSet<agent_core::finding::Code>] = &[$(|| {
            agent_sim::simulate(1, async |world| {
                $name(world.clone()).await;
                world.with(|state| state.cleared.clone())
            })
        }),*];

        mod run {
            $(#[test]
            fn $name() {
                agent_sim::simulate(1, super::$name);
            })*
        }
    };
}

mod aws;
mod backups;
mod boot;
mod control_plane;
mod crashes;
mod disks;
mod dns;
mod doctor;
mod founding;
mod host;
mod joining;
mod membership;
mod prelude;
mod reporting;
mod slots;
mod store;

use agent_core::finding::Code;

#[test]
fn every_code_in_the_catalogue_is_raised_and_cleared() {
    let modules = [
        backups::ALL,
        control_plane::ALL,
        founding::ALL,
        membership::ALL,
        store::ALL,
        aws::ALL,
        boot::ALL,
        disks::ALL,
        dns::ALL,
        doctor::ALL,
        host::ALL,
        joining::ALL,
        reporting::ALL,
        slots::ALL,
    ];
    let cleared: std::collections::BTreeSet<Code> = modules.concat().iter().flat_map(|scenario| scenario()).collect();
    let untested: Vec<_> = Code::ALL.iter().filter(|code| !cleared.contains(code)).collect();
    assert!(untested.is_empty(), "no scenario raises and clears {untested:?}");
}
