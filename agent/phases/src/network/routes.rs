//! One VPC route for each Node's pod CIDR, in every route table that has the cluster's tag.
//!
//! Every control-plane node does this, and all come to the same result. Only routes within the cluster's pod
//! range that lead to a network interface are ours.

use agent_clients::kube::{Listed, NodeList};
use agent_engine::{Info, Next, NodePhase, Pace, Phase};
use agent_model::finding::{Code, Finding};
use agent_model::marks;
use agent_model::plan::NodePlan;
use agent_ports::names::InstanceId;
use agent_ports::{ApiAccess, OtherInstance, Ports, Route, RouteTable};
use ipnet::IpNet;
use std::rc::Rc;
use std::{collections::BTreeMap, fmt, sync::Arc, time::Duration};
use tokio::time::Instant;

/// While the Nodes stay the same, EC2 is asked only this often.
const RECHECK: Duration = Duration::from_secs(60);

/// A backlog is worked off from one look for this long, since a look takes longer than making a route does.
const BACKLOG_LIFETIME: Duration = Duration::from_secs(30);

type Owners = BTreeMap<IpNet, InstanceId>;

pub struct RoutesPhase {
    nodes: NodeList,
    settled: Option<(Seen, Instant)>,
    /// The last look, with the routes made since, while routes are all that is missing.
    backlog: Option<(Seen, Instant)>,
}

impl RoutesPhase {
    pub fn new(nodes: &NodeList) -> Self {
        Self {
            nodes: nodes.clone(),
            settled: None,
            backlog: None,
        }
    }
}

#[derive(Clone)]
pub struct Seen {
    owners: Owners,
    tables: Vec<RouteTable>,
    /// The instances of the owners that lack a route.
    instances: Vec<OtherInstance>,
}

#[derive(Debug, PartialEq)]
pub enum Change {
    Create {
        table: String,
        destination: IpNet,
        interface: String,
        instance: InstanceId,
        /// How many routes are missing, this one included.
        missing: usize,
    },
    Delete {
        table: String,
        destination: IpNet,
    },
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Create {
                table,
                destination,
                instance,
                missing,
                ..
            } => {
                write!(
                    f,
                    "route {destination} to {instance} in {table} (routes missing: {missing})"
                )
            }
            Self::Delete { table, destination } => write!(f, "delete the route for {destination} in {table}"),
        }
    }
}

type Input = (Arc<NodePlan>, ApiAccess);

fn is_in_pod_range(node: &NodePlan, cidr: &IpNet) -> bool {
    node.network.routed_pods.iter().any(|range| range.contains(cidr))
}

/// A Node can ask for any range when it registers, so the range must be the cluster's, and the oldest Node keeps it.
fn owners(node: &NodePlan, mut nodes: Vec<Rc<Listed>>) -> Owners {
    nodes.sort_by(|a, b| a.created.cmp(&b.created));
    let mut owners = Owners::new();
    for listed in &nodes {
        let Some(instance) = &listed.instance else {
            continue;
        };
        for cidr in &listed.pod_cidrs {
            let is_taken = owners.keys().any(|taken| taken.contains(cidr) || cidr.contains(taken));
            if is_in_pod_range(node, cidr) && !is_taken {
                owners.insert(*cidr, instance.clone());
            }
        }
    }
    owners
}

impl Seen {
    fn leads_to_owner(table: &RouteTable, cidr: &IpNet, owner: &InstanceId) -> bool {
        table
            .routes
            .iter()
            .any(|route| route.destination == *cidr && route.instance.as_deref() == Some(owner))
    }

    /// Deletes come first, since they make room.
    fn changes(&self, node: &NodePlan) -> Vec<Change> {
        let mut deletes = Vec::new();
        let mut creates = Vec::new();
        let interface_of = |owner: &InstanceId| {
            let mut running = self.instances.iter().filter(|instance| instance.state == "running");
            running.find(|instance| instance.id == *owner)?.interface.clone()
        };
        for table in &self.tables {
            for route in &table.routes {
                let is_ours = is_in_pod_range(node, &route.destination) && route.interface.is_some();
                if !is_ours {
                    continue;
                }
                let owner = self.owners.get(&route.destination);
                let is_dead = route.blackhole && route.instance.is_none();
                let has_moved = owner
                    .is_some_and(|owner| route.instance.as_deref() != Some(owner) && interface_of(owner).is_some());
                if is_dead || has_moved {
                    deletes.push(Change::Delete {
                        table: table.id.clone(),
                        destination: route.destination,
                    });
                }
            }
            for (cidr, owner) in &self.owners {
                let has_route = table.routes.iter().any(|route| route.destination == *cidr);
                if !has_route && let Some(interface) = interface_of(owner) {
                    creates.push((table, cidr, interface, owner));
                }
            }
        }
        let missing = creates.len();
        let creates = creates
            .into_iter()
            .map(|(table, cidr, interface, owner)| Change::Create {
                table: table.id.clone(),
                destination: *cidr,
                interface,
                instance: owner.clone(),
                missing,
            });
        deletes.into_iter().chain(creates).collect()
    }

    fn lacks_only_routes(&self, node: &NodePlan) -> bool {
        matches!(self.changes(node).first(), Some(Change::Create { .. }))
    }

    fn note(&mut self, change: &Change) {
        if let Change::Create {
            table,
            destination,
            interface,
            instance,
            ..
        } = change
            && let Some(table) = self.tables.iter_mut().find(|known| known.id == *table)
        {
            table.routes.push(Route {
                destination: *destination,
                interface: Some(interface.clone()),
                instance: Some(instance.to_string()),
                blackhole: false,
            });
        }
    }
}

impl NodePhase for RoutesPhase {
    type Reads = ApiAccess;

    fn is_needed(node: &NodePlan) -> bool {
        node.tends_nodes() && !node.network.routed_pods.is_empty()
    }

    fn input(node: Arc<NodePlan>, admin: Self::Reads) -> Option<Self::In> {
        Some((node, admin))
    }
}

impl Phase for RoutesPhase {
    const INFO: Info = Info::new("routes", Pace::REMOTE).in_background();
    type In = Input;
    type Seen = Seen;
    type Change = Change;
    type Out = ();

    async fn observe(&mut self, ports: &Ports, (node, admin): &Input) -> Result<Seen, Finding> {
        if let Some((seen, at)) = &self.backlog
            && at.elapsed() < BACKLOG_LIFETIME
            && seen.lacks_only_routes(node)
        {
            return Ok(seen.clone());
        }
        let region = &node.instance.region;
        let owners = owners(node, self.nodes.get(ports, admin, region).await?);
        if let Some((seen, at)) = &self.settled
            && seen.owners == owners
            && at.elapsed() < RECHECK
        {
            return Ok(seen.clone());
        }
        let tables = ports
            .ec2
            .route_tables(region, &marks::cluster_tag(&node.cluster))
            .await?;
        let is_routed = |cidr, owner| tables.iter().all(|table| Seen::leads_to_owner(table, cidr, owner));
        let unrouted: Vec<_> = owners
            .iter()
            .filter(|(cidr, owner)| !is_routed(cidr, owner))
            .map(|(_, owner)| owner.clone())
            .collect();
        let instances = if unrouted.is_empty() {
            Vec::new()
        } else {
            ports.ec2.instances(region, &unrouted).await?
        };
        let seen = Seen {
            owners,
            tables,
            instances,
        };
        let is_settled = unrouted.is_empty() && !seen.tables.is_empty() && seen.changes(node).is_empty();
        self.settled = is_settled.then(|| (seen.clone(), Instant::now()));
        self.backlog = seen.lacks_only_routes(node).then(|| (seen.clone(), Instant::now()));
        Ok(seen)
    }

    fn decide((node, _): &Input, seen: &Seen) -> Next<Change, ()> {
        if seen.tables.is_empty() {
            let tag = marks::cluster_tag(&node.cluster);
            return Next::Refuse(Finding::new(
                Code::RouteTableMissing,
                format!("no route table has the tag {tag}"),
            ));
        }
        let foreign = seen.tables.iter().find_map(|table| {
            let route = table
                .routes
                .iter()
                .find(|route| route.interface.is_none() && seen.owners.contains_key(&route.destination))?;
            let summary = format!(
                "{} routes the pod CIDR {} to something other than an instance",
                table.id, route.destination
            );
            Some(
                Finding::new(Code::RouteRefused, summary)
                    .fixed_by("Delete that route, or use a `pod_cidr` that is free."),
            )
        });
        let changes = seen.changes(node);
        if !changes.is_empty() {
            return Next::in_any_order(changes);
        }
        if let Some(finding) = foreign {
            return Next::Refuse(finding);
        }
        let tables = agent_model::text::list(seen.tables.iter().map(|table| &table.id));
        Next::Ready((), format!("pod CIDRs in {tables}: {}", seen.owners.len()))
    }

    async fn apply(&mut self, ports: &Ports, (node, _): &Input, change: &Change) -> Result<(), Finding> {
        let region = &node.instance.region;
        let outcome = match change {
            Change::Create {
                table,
                destination,
                interface,
                ..
            } => ports.ec2.create_route(region, table, *destination, interface).await,
            Change::Delete { table, destination } => ports.ec2.delete_route(region, table, *destination).await,
        };
        let Err(fault) = outcome else {
            if let Some((seen, _)) = &mut self.backlog {
                seen.note(change);
            }
            return Ok(());
        };
        self.backlog = None;
        match fault.code.as_str() {
            // Another control-plane node was first.
            "RouteAlreadyExists" | "InvalidRoute.NotFound" => Ok(()),
            "RouteLimitExceeded" => {
                Err(Finding::new(Code::RouteRefused, format!("the table is full: cannot {change}")).with_fault(&fault))
            }
            _ => Err(fault.into()),
        }
    }

    fn recheck_after(&self) -> Duration {
        Duration::from_secs(10)
    }
}
