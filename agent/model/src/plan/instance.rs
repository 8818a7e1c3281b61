//! The EC2 instance.

use agent_ports::names::InstanceId;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// What the metadata service says about this instance.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Instance {
    pub id: InstanceId,
    pub instance_type: Option<String>,
    pub region: String,
    pub zone: String,
    pub ipv4: Option<Ipv4Addr>,
    pub ipv6: Option<Ipv6Addr>,
    /// It can change while the instance runs.
    pub public_ipv4: Option<Ipv4Addr>,
    pub account: Option<String>,
    pub vpc: Option<String>,
    pub role: Option<String>,
}

impl Instance {
    pub fn addresses(&self) -> Vec<IpAddr> {
        self.ipv4
            .map(IpAddr::from)
            .into_iter()
            .chain(self.ipv6.map(IpAddr::from))
            .collect()
    }

    /// The name as EC2 forms it. Never the hostname, which custom DHCP options change.
    pub fn private_dns_name(&self) -> String {
        let region = &self.region;
        let domain = if region == "us-east-1" {
            "ec2.internal".into()
        } else {
            format!("{region}.compute.internal")
        };
        match self.ipv4 {
            Some(ip) => format!("ip-{}.{domain}", ip.to_string().replace('.', "-")),
            None => format!("{}.{domain}", self.id),
        }
    }
}
