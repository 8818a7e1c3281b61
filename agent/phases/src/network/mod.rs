//! DNS records, and the routes and addresses of pods.

pub mod dns;
pub mod forward;
pub mod prefix;
pub mod routes;
