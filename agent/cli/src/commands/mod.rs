//! One module for each command other than `run`.

pub mod check;
pub mod cluster;
pub mod control;
pub mod doctor;
pub mod eks;
pub mod explain;
pub mod iam_policy;
pub mod import;
mod manifests;
pub mod manual;
pub mod member;
pub mod nodeup;
pub mod plan;
pub mod prepare_image;
pub mod render;
pub mod reset;
pub mod status;
pub mod terraform_input;
