//! What the agent reasons about, with no I/O: a node's [`plan`], the files that [`render`] makes of it,
//! certificates, findings and status.

pub mod addons;
pub mod deadline;
pub mod ecr;
pub mod etcd_names;
pub mod file;
pub mod finding;
pub mod json;
pub mod marks;
pub mod pki;
pub mod plan;
pub mod problem;
pub mod protections;
pub mod redact;
pub mod render;
pub mod secrets;
pub mod status;
pub mod store_layout;
pub mod text;
pub mod values;
pub mod yaml;
