//! What every route of the socket may use.

use agent_aws::Aws;
use agent_core::Handle;
use agent_ports::Ports;
use std::sync::Arc;

#[derive(Clone)]
pub struct Shared {
    pub handle: Handle,
    pub ports: Ports,
    pub aws: Arc<Aws>,
    pub boot_config: String,
}
