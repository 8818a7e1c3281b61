//! What guests find around them: AWS, DNS, a router, sites on the internet, and a control plane to join.

pub mod aws;
pub mod control_plane;
pub mod dns;
pub mod downloads;
pub mod proxy;
pub mod registry;
pub mod router;
pub mod signer;
