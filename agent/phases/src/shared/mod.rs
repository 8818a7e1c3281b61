//! What several phases do alike. No phase lives here.

pub(crate) mod certificates;
pub(crate) mod files;
pub(crate) mod filesystem;
pub(crate) mod images;
pub mod keys;
pub mod links;
pub(crate) mod pods;
pub mod service;
