//! What guests find around them: AWS, DNS, a router, and a control plane to join.

pub mod aws;
pub mod control_plane;
pub mod dns;
pub mod router;
