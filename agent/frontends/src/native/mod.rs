//! `cluster.toml`: read once into typed values, checked as a whole, then turned into a node's description.

mod checks;
mod control_plane;
mod describe;
pub(crate) mod eks;
mod extras;
mod kubelet_fields;
pub mod policy;
#[cfg(test)]
mod reference;
mod schema;

pub use checks::{ROUTE_QUOTA, may_be_set_by_kubelet};
pub use control_plane::{api_records, etcd_clusters};
pub use describe::{PlanOptions, describe, etcd_slots};
pub use kubelet_fields::is_kubelet_field;
pub use schema::*;

use crate::toml_source::Source;
use agent_model::problem::Problem;

/// A config that parsed and passed every check.
#[derive(Clone, Debug, PartialEq)]
pub struct Checked {
    pub config: ClusterConfig,
    pub warnings: Vec<Problem>,
}

/// Reads a `cluster.toml`. `file` is what errors call it. There is at least one problem in an `Err`.
pub fn load(file: &str, bytes: &[u8]) -> Result<Checked, Vec<Problem>> {
    let source = Source::new(file, bytes).map_err(|problem| vec![problem])?;
    // First, so that a newer file is called newer and not full of unknown keys.
    checks::version(&source).map_err(|problem| vec![problem])?;
    let config = source.parse().map_err(|problem| vec![problem])?;
    let (errors, warnings) = checks::all(&source, &config);
    if errors.is_empty() {
        Ok(Checked { config, warnings })
    } else {
        Err(errors)
    }
}
