//! Scenarios on the simulated world, each named after what goes wrong.
#![allow(clippy::unwrap_used, clippy::panic, reason = "a panic fails the test")]

/// Makes each scenario a test, and lists them all for the check of the catalogue. The two share one run.
macro_rules! scenarios {
    ($($name:ident),* $(,)?) => {
        pub const ALL: &[fn() -> crate::Codes] = &[$(cleared_by::$name),*];

        mod cleared_by {
            $(pub fn $name() -> crate::Codes {
                static CLEARED: std::sync::OnceLock<crate::Codes> = std::sync::OnceLock::new();
                let play = async |world: agent_sim::World| {
                    super::$name(world.clone()).await;
                    world.with(|state| state.cleared.clone())
                };
                CLEARED.get_or_init(|| agent_sim::simulate(1, play)).clone()
            })*
        }

        mod run {
            $(#[test]
            fn $name() {
                super::cleared_by::$name();
            })*
        }
    };
}

mod addons;
mod applying;
mod aws;
mod backups;
mod baking;
mod boot;
mod contracts;
mod control_plane;
mod crashes;
mod data_disks;
mod disks;
mod dns;
mod doctor;
mod drift;
mod eks;
mod eks_user_data;
mod extras;
mod founding;
mod host;
mod hostile_text;
mod identity;
mod images;
mod joining;
mod kops;
mod laptop;
mod lifecycle;
mod mangled;
mod membership;
mod new_agent;
mod prelude;
mod protecting;
mod protokube;
mod real_aws;
mod released;
mod reporting;
mod resetting;
mod restoring;
mod rolling_out;
mod rotating;
mod saved_files;
mod slots;
mod store;
mod under_stress;
mod upgrades;
mod upkeep;

use agent_model::finding::Code;

type Codes = std::collections::BTreeSet<Code>;

#[test]
fn every_code_in_the_catalogue_is_raised_and_cleared() {
    let modules = [
        eks::ALL,
        eks_user_data::ALL,
        kops::ALL,
        protokube::ALL,
        addons::ALL,
        applying::ALL,
        data_disks::ALL,
        extras::ALL,
        lifecycle::ALL,
        upgrades::ALL,
        drift::ALL,
        resetting::ALL,
        backups::ALL,
        baking::ALL,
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
        released::ALL,
        reporting::ALL,
        slots::ALL,
        images::ALL,
        new_agent::ALL,
        real_aws::ALL,
        under_stress::ALL,
        identity::ALL,
        protecting::ALL,
        upkeep::ALL,
        laptop::ALL,
        restoring::ALL,
        rolling_out::ALL,
        rotating::ALL,
    ];
    let cleared: Codes = modules.concat().iter().flat_map(|scenario| scenario()).collect();
    let untested: Vec<_> = Code::ALL.iter().filter(|code| !cleared.contains(code)).collect();
    assert!(untested.is_empty(), "no scenario raises and clears {untested:?}");
}
