//! What a failure of the instance metadata service means.

use agent_model::finding::{Code, Finding};
use agent_ports::fault::Fault;

pub fn unreachable(fault: Fault) -> Finding {
    Finding::new(
        Code::MetadataUnreachable,
        "the instance metadata service does not answer",
    )
    .with("address", &fault.target)
    .with_fault(&fault)
}
