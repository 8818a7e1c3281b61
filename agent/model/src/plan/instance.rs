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
    /// As IAM has it in `ec2:SourceInstanceARN`.
    pub fn arn(&self) -> String {
        self.arn_of_neighbour(&self.id)
    }

    /// The ARN of an instance in the same account and region.
    pub fn arn_of_neighbour(&self, id: &InstanceId) -> String {
        let account = self.account.as_deref().unwrap_or_default();
        agent_ports::arn::ec2(&self.region, "instance", id).replace('*', account)
    }

    pub fn addresses(&self) -> Vec<IpAddr> {
        self.ipv4
            .map(IpAddr::from)
            .into_iter()
            .chain(self.ipv6.map(IpAddr::from))
            .collect()
    }

    /// The name as EC2 usually forms it. Never the hostname, which custom DHCP options change.
    pub fn private_dns_name(&self) -> String {
        match self.ipv4 {
            Some(ip) => format!("ip-{}.{}", ip.to_string().replace('.', "-"), self.private_domain()),
            None => self.resource_name(),
        }
    }

    /// The name that EC2 gives it in a subnet with resource-based naming.
    pub fn resource_name(&self) -> String {
        format!("{}.{}", self.id, self.private_domain())
    }

    fn private_domain(&self) -> String {
        if self.region == "us-east-1" {
            "ec2.internal".into()
        } else {
            format!("{}.compute.internal", self.region)
        }
    }
}
