//! `cluster.toml`: read once into typed values, checked as a whole, then turned into a node's description.

mod api_policies;
pub mod changes;
mod checks;
mod control_plane;
mod derived;
mod describe;
pub(crate) mod eks;
mod extras;
pub mod infrastructure;
mod kubeadm;
mod kubelet;
mod kubelet_fields;
mod labels;
pub mod people;
mod pod_flags;
pub mod policy;
mod programs;
mod protections;
#[cfg(test)]
mod reference;
mod schema;
mod statements;
#[cfg(test)]
mod tests;

pub use checks::ROUTE_QUOTA;
pub use control_plane::{OLDEST_CONTROL_PLANE, api_records, common_api_names, etcd_clusters};
pub use describe::{PlanOptions, describe, etcd_slots, usual_sandbox_image};
pub use kubelet_fields::is_kubelet_field;
pub use labels::may_be_set_by_kubelet;
pub use protections::SUIT_ANY_CLUSTER;
pub use schema::*;

use crate::toml_source::{Defaults, Source};
use agent_model::problem::Problem;

/// A config that parsed and passed the checks.
#[derive(Clone, Debug, PartialEq)]
pub struct Checked {
    pub config: ClusterConfig,
    pub warnings: Vec<Problem>,
    /// What [`load`] refuses and [`load_on_node`] lets pass.
    pub tolerated: Vec<Problem>,
}

/// Reads a `cluster.toml` that is yet to be published. `file` is what errors call it. There is at least one problem
/// in an `Err`.
pub fn load(file: &str, bytes: &[u8]) -> Result<Checked, Vec<Problem>> {
    let (checked, mut errors) = read(file, bytes).map_err(|problem| vec![problem])?;
    errors.extend_from_slice(&checked.tolerated);
    if errors.is_empty() { Ok(checked) } else { Err(errors) }
}

/// Reads a `cluster.toml` that is published or saved. It takes whatever an earlier release took, so that a stricter
/// agent never stops a scale-up.
pub fn load_on_node(file: &str, bytes: &[u8]) -> Result<Checked, Vec<Problem>> {
    let (checked, errors) = read(file, bytes).map_err(|problem| vec![problem])?;
    if errors.is_empty() { Ok(checked) } else { Err(errors) }
}

/// The config, and the errors for which nobody takes it.
fn read(file: &str, bytes: &[u8]) -> Result<(Checked, Vec<Problem>), Problem> {
    let source = Source::with_defaults(
        file,
        bytes,
        Some(Defaults {
            from: "defaults",
            for_each_in: "groups",
        }),
    )?;
    // First, so that a newer file is called newer and not full of unknown keys.
    checks::version(&source)?;
    let config = source.parse()?;
    let problems = checks::all(&source, &config);
    let checked = Checked {
        config,
        warnings: problems.warnings,
        tolerated: problems.refusals,
    };
    Ok((checked, problems.errors))
}
