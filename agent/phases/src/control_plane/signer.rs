//! Signing workers' certificates. A node gets them only for its own name and addresses, and only while it runs.
//!
//! IAM has proved which instance wrote each request, and EC2 says what that instance is. Every control plane answers, and
//! two answers to one request do no harm. A request may instead be an offer to be the group's canary.

use crate::shared::keys::Keys;
use agent_clients::join_requests::{Answer, Asker, Contents, Request, Wish};
use agent_clients::rollout::{Gate, GateState};
use agent_clients::store::Store;
use agent_engine::{Info, Next, NodePhase, Pace, Phase};
use agent_model::finding::Finding;
use agent_model::pki::{Authority, Subject};
use agent_model::plan::{Instance, NodePlan};
use agent_model::protections::Protection;
use agent_model::text;
use agent_ports::{OtherInstance, Ports};
use futures_util::{StreamExt, stream};
use std::time::{Duration, SystemTime};
use std::{fmt, sync::Arc};

/// As many as one call to EC2 can ask about.
const BATCH: usize = 200;
/// Each call mostly waits for S3, so the more of them overlap, the sooner a crowd is answered.
const CALLS_AT_ONCE: usize = 64;

#[derive(Default)]
pub struct SignerPhase {
    expects_requests: bool,
}

pub struct Application {
    asker: Asker,
    contents: Contents,
    /// What EC2 says of the asker.
    described: Option<OtherInstance>,
}

/// For each asker, the wish to grant, or the reason to refuse.
pub struct Reply(Vec<(Asker, Result<Wish, String>)>);

impl fmt::Display for Reply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verdict = |(asker, verdict): &(Asker, Result<Wish, String>)| match verdict {
            Ok(Wish::Certificates(request)) => format!("sign for {} as {}", asker.instance, request.node),
            Ok(Wish::ToBeTheCanary) => format!("consider {} as the canary of {}", asker.instance, asker.group),
            Err(why) => format!("refuse {} ({why})", asker.instance),
        };
        f.write_str(&text::list(self.0.iter().map(verdict)))
    }
}

type Input = (Arc<NodePlan>, Authority);

/// A request that S3 failed to serve stays for a later pass. That is an error only if no other could be read.
async fn read_requests(
    ports: &Ports,
    store: &Store,
    askers: Vec<Asker>,
    instances: &[OtherInstance],
) -> Result<Vec<Application>, Finding> {
    let mut reading = stream::iter(askers)
        .map(async |asker| (asker.contents(ports, store).await, asker))
        .buffered(CALLS_AT_ONCE);
    let (mut applications, mut failure) = (Vec::new(), None);
    while let Some((read, asker)) = reading.next().await {
        match read {
            Ok(Some(contents)) => applications.push(Application {
                described: instances.iter().find(|instance| instance.id == asker.instance).cloned(),
                asker,
                contents,
            }),
            Ok(None) => {}
            Err(finding) => failure = Some(finding),
        }
    }
    match failure {
        Some(finding) if applications.is_empty() => Err(finding),
        _ => Ok(applications),
    }
}

/// `own` is this control plane's instance.
fn judge(own: &Instance, application: &Application) -> Result<Wish, String> {
    let Application {
        asker,
        contents,
        described,
    } = application;
    let id = &asker.instance;
    if asker.arn != own.arn_of_neighbour(id) {
        return Err(format!("{id} is not in the control plane's account and region"));
    }
    let described = described.as_ref().ok_or(format!("EC2 does not know {id}"))?;
    if described.state != "running" {
        return Err(format!("EC2 says that {id} is {}", described.state));
    }
    let wish = contents
        .clone()
        .map_err(|why| format!("its request cannot be read: {why}"))?;
    let Wish::Certificates(request) = &wish else {
        return Ok(wish);
    };
    if !own_names(own, described).contains(&request.node.to_string()) {
        return Err(format!("{} is not the name of {id}", request.node));
    }
    if let Some(foreign) = request
        .addresses
        .iter()
        .find(|address| !described.addresses.contains(address))
    {
        return Err(format!("{foreign} is not a primary address of {id}"));
    }
    Ok(wish)
}

/// What `node_name` can make of an instance. A running node keeps its name when that key changes.
fn own_names(neighbour: &Instance, described: &OtherInstance) -> Vec<String> {
    let ipv4 = described.addresses.iter().find_map(|address| match address {
        std::net::IpAddr::V4(address) => Some(*address),
        std::net::IpAddr::V6(_) => None,
    });
    let instance = Instance {
        id: described.id.clone(),
        ipv4,
        ..neighbour.clone()
    };
    let mut names = vec![instance.id.to_string(), instance.resource_name()];
    // In another VPC, its address may be that of a node here.
    if described.vpc == neighbour.vpc {
        names.push(instance.private_dns_name());
    }
    names
}

fn sign(authority: &Authority, asker: &Asker, request: &Request, now: SystemTime) -> Result<Answer, String> {
    let certify = |subject| authority.certify(&subject, &request.public_key, now);
    Ok(Answer::Signed {
        group: asker.group.clone(),
        node: request.node.clone(),
        client_certificate: certify(Subject::kubelet_client(&request.node))?,
        serving_certificate: certify(Subject::kubelet_server(&request.node, &request.addresses))?,
    })
}

/// The write is conditional, so of all who volunteer, one is named.
async fn name_as_canary(ports: &Ports, store: &Store, asker: &Asker) -> Result<(), Finding> {
    let gate = Gate::read(ports, store, &asker.group).await?;
    if gate.record.state == GateState::CanaryWanted {
        let canary = GateState::Canary {
            instance: asker.instance.clone(),
            arn: asker.arn.clone(),
        };
        gate.move_to(ports, store, canary).await?;
    }
    asker.dismiss(ports, store).await
}

impl NodePhase for SignerPhase {
    type Reads = Arc<Keys>;

    /// Also before this node has taken the protection, since new workers follow the store at once.
    fn is_needed(node: &NodePlan) -> bool {
        node.runs_kubeadm()
    }

    fn input(node: Arc<NodePlan>, keys: Self::Reads) -> Option<Self::In> {
        Some((node, keys.cluster_authority.clone()?))
    }
}

impl Phase for SignerPhase {
    const INFO: Info = Info::new("signer", Pace::REMOTE).in_background();
    type In = Input;
    type Seen = Vec<Application>;
    type Change = Reply;
    type Out = ();

    async fn observe(&mut self, ports: &Ports, (node, _): &Input) -> Result<Self::Seen, Finding> {
        let store = &Store::of(node);
        let mut askers = Asker::all(ports, store).await?;
        self.expects_requests |= node.has(Protection::NodeCertificates) || !askers.is_empty();
        if askers.is_empty() {
            return Ok(Vec::new());
        }
        // Each control plane has an order of its own, so that they share a crowd between them.
        askers.sort_by_cached_key(|asker| text::sha256_hex(format!("{}{}", node.instance.id, asker.instance)));
        askers.truncate(BATCH);
        let ids = Vec::from_iter(askers.iter().map(|asker| asker.instance.clone()));
        let instances = ports.ec2.instances(&node.instance.region, &ids).await?;
        read_requests(ports, store, askers, &instances).await
    }

    fn decide((node, _): &Input, applications: &Self::Seen) -> Next<Reply, ()> {
        if applications.is_empty() {
            return Next::Ready((), "no worker waits for its certificates".into());
        }
        let verdict = |application: &Application| (application.asker.clone(), judge(&node.instance, application));
        Next::change(Reply(applications.iter().map(verdict).collect()))
    }

    async fn apply(&mut self, ports: &Ports, (node, authority): &Input, reply: &Reply) -> Result<(), Finding> {
        let store = &Store::of(node);
        let replying = stream::iter(&reply.0).map(async |(asker, verdict)| {
            let signed = match verdict {
                Ok(Wish::ToBeTheCanary) => return name_as_canary(ports, store, asker).await,
                Ok(Wish::Certificates(request)) => sign(authority, asker, request, ports.host.now()),
                Err(why) => Err(why.clone()),
            };
            asker
                .reply(ports, store, &signed.unwrap_or_else(|why| Answer::Refused { why }))
                .await
        });
        let outcomes: Vec<_> = replying.buffered(CALLS_AT_ONCE).collect().await;
        outcomes.into_iter().collect()
    }

    fn recheck_after(&self) -> Duration {
        Duration::from_secs(if self.expects_requests { 3 } else { 20 })
    }
}

#[test]
fn only_in_the_control_planes_vpc_does_an_address_give_a_name() {
    let own = Instance {
        id: "i-0123456789abcdef0".parse().unwrap(),
        instance_type: None,
        region: "us-west-2".into(),
        zone: "us-west-2a".into(),
        ipv4: None,
        ipv6: None,
        public_ipv4: None,
        account: None,
        vpc: Some("vpc-1".into()),
        role: None,
    };
    let has_name_by_address = |vpc: &str| {
        let described = OtherInstance {
            id: "i-0123456789abcdef1".parse().unwrap(),
            state: "running".into(),
            addresses: vec!["10.0.1.5".parse().unwrap()],
            interface: None,
            private_dns_name: None,
            vpc: Some(vpc.into()),
        };
        own_names(&own, &described).contains(&"ip-10-0-1-5.us-west-2.compute.internal".into())
    };
    assert!(has_name_by_address("vpc-1") && !has_name_by_address("vpc-2"));
}
