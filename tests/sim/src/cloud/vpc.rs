//! Route tables, and instances as EC2 describes them.

use super::{Api, ApiError, Cloud};
use agent_ports::names::InstanceId;
use agent_ports::{OtherInstance, Route, RouteTable};
use ipnet::IpNet;
use std::collections::BTreeMap;
use std::net::IpAddr;

pub const ROUTE_TABLE: &str = "rtb-0123456789abcdef0";

pub struct Vpc {
    pub tags: Vec<String>,
    /// Each destination's network interface, or `None` for a gateway.
    pub routes: BTreeMap<IpNet, Option<String>>,
    pub quota: usize,
}

impl Default for Vpc {
    fn default() -> Self {
        let routes = ["172.20.0.0/16", "0.0.0.0/0"].map(|range| (range.parse().unwrap(), None));
        Self {
            tags: Vec::new(),
            routes: routes.into(),
            quota: 500,
        }
    }
}

impl Cloud {
    pub(super) fn describe_instance(&self, id: &InstanceId) -> Option<OtherInstance> {
        let Some(it) = self.instances.get(&**id) else {
            self.terminated
                .get(&**id)
                .filter(|at| at.elapsed() < crate::secs(3600))?;
            return Some(OtherInstance {
                id: id.clone(),
                state: "terminated".into(),
                addresses: vec![],
                interface: None,
                private_dns_name: None,
                vpc: None,
            });
        };
        let addresses = [IpAddr::from(it.ipv4)]
            .into_iter()
            .chain(it.ipv6.map(IpAddr::from))
            .collect();
        Some(OtherInstance {
            id: id.clone(),
            state: it.state.into(),
            addresses,
            interface: Some(id.replace("i-", "eni-")),
            private_dns_name: Some(it.private_dns_name()),
            vpc: Some(super::VPC.into()),
        })
    }

    pub fn route_table(&self) -> RouteTable {
        let route = |(destination, interface): (&IpNet, &Option<String>)| {
            let instance = interface
                .as_ref()
                .map(|it| it.replace("eni-", "i-"))
                .filter(|it| self.instances.contains_key(it));
            let blackhole = interface.is_some() && instance.is_none();
            Route {
                destination: *destination,
                interface: interface.clone(),
                instance,
                blackhole,
            }
        };
        RouteTable {
            id: ROUTE_TABLE.into(),
            routes: self.vpc.routes.iter().map(route).collect(),
        }
    }

    /// The routes that carry packets. EC2 drops those for an instance that checks their addresses.
    pub fn working_routes(&self) -> BTreeMap<IpNet, IpAddr> {
        let working = |route: Route| {
            let instance = Some(&self.instances[&route.instance?]).filter(|it| !it.checks_addresses)?;
            Some((route.destination, instance.ipv4.into()))
        };
        self.route_table().routes.into_iter().filter_map(working).collect()
    }

    pub(super) fn add_route(&mut self, destination: IpNet, interface: &str) -> Api<()> {
        let code = match () {
            () if self.vpc.routes.contains_key(&destination) => "RouteAlreadyExists",
            () if self.vpc.routes.len() >= self.vpc.quota => "RouteLimitExceeded",
            () if !self.instances.contains_key(&interface.replace("eni-", "i-")) => {
                "InvalidNetworkInterfaceID.NotFound"
            }
            () => return Ok(_ = self.vpc.routes.insert(destination, Some(interface.into()))),
        };
        Err(ApiError::new(
            400,
            code,
            format!("The route for {destination} cannot be made."),
        ))
    }
}
