//! Fetches the config that the boot config names, and makes the node's plan from it or from a saved copy.

use super::gate::Candidacy;
use super::protections::Taker;
use crate::startup::gathered;
use crate::startup::identity::{Identity, Scripts};
use crate::startup::saved_config::SavedConfig;
use agent_clients::programs::version_of;
use agent_clients::rollout::{self, Order};
use agent_clients::store::Store;
use agent_frontends::boot::Boot;
use agent_frontends::boot_config::BootConfig;
use agent_frontends::eks::{self, NodeConfig};
use agent_frontends::kops::{self, KubeEnv};
use agent_frontends::machine_facts::{ECR_PROVIDER, Login, MachineFacts, SOCI_SNAPSHOTTER};
use agent_frontends::native::{self, Checked, ClusterConfig, NodeNaming, Role};
use agent_frontends::{Gathered, Inputs, has_network_add_on, refusal};
use agent_model::finding::{Code, Finding};
use agent_model::plan::NodePlan;
use agent_model::problem::Problem;
use agent_model::secrets::Secrets;
use agent_model::store_layout::{self, CLUSTER_CONFIG};
use agent_model::{etcd_names, text};
use agent_ports::{Entry, Ports};
use std::sync::Arc;

/// Remembers the last valid file and the last valid plan, since nearly every pass meets the same ones.
#[derive(Default)]
pub struct Reader {
    config: Option<(Vec<u8>, Checked)>,
    last_plan: Option<CachedPlan>,
    pub(super) candidacy: Candidacy,
}

/// A plan, and what it was made from.
struct CachedPlan {
    identity: Identity,
    saved: SavedConfig,
    plan: Arc<NodePlan>,
}

fn invalid(problems: Vec<Problem>) -> Finding {
    let mut problems = problems.iter().take(5);
    let first = Finding::new(
        Code::ConfigInvalid,
        problems.next().map(Problem::to_string).unwrap_or_default(),
    );
    problems.fold(first, |finding, problem| finding.with("also", problem))
}

/// `own` is the parsed text, if that is a `cluster.toml`.
pub fn describe(identity: &Identity, saved: &SavedConfig, own: Option<&ClusterConfig>) -> Result<NodePlan, Problem> {
    let nothing = Gathered::default();
    let inputs = Inputs {
        instance: &identity.instance,
        resources: identity.resources,
        gathered: saved.gathered.as_ref().unwrap_or(&nothing),
        known: &saved.known(),
    };
    agent_frontends::plan(&identity.boot, &saved.text, own, &inputs)
}

fn refused(boot: &Boot, problem: Problem) -> Finding {
    let finding = invalid(vec![problem]);
    match boot {
        Boot::Own(_) => finding,
        Boot::Kops { .. } => {
            finding.fixed_by("Correct the cluster's spec and replace the instance, or keep nodeup for this group.")
        }
        Boot::Eks { .. } => {
            finding.fixed_by("Correct the NodeConfig in the user data, or override it in /etc/eks/nodeadm.d.")
        }
    }
}

/// What a node that has been ready knows of its machine stays, so that a change there restarts nothing.
async fn facts(ports: &Ports, old: Option<&SavedConfig>) -> Result<MachineFacts, Finding> {
    let known = old
        .and_then(|old| old.gathered.as_ref())
        .map(|gathered| gathered.facts.clone());
    match known {
        Some(known) if old.is_some_and(SavedConfig::is_held) => Ok(known),
        _ => Ok(MachineFacts {
            private_dns_name: known.and_then(|facts| facts.private_dns_name),
            ..MachineFacts::read(ports).await?
        }),
    }
}

/// The network limits and the facts that an EKS node needs.
async fn for_eks(
    ports: &Ports,
    identity: &Identity,
    old: Option<&SavedConfig>,
    needs_name: bool,
) -> Result<(gathered::Limits, Gathered), Finding> {
    let mut facts = facts(ports, old).await?;
    // A refusal may have asked for one of these, so installing it must count on a node that has been ready too.
    for program in ECR_PROVIDER.into_iter().chain(SOCI_SNAPSHOTTER) {
        if ports.downloads.entry(program).await? != Entry::Absent {
            facts.programs.insert(program.into());
        }
    }
    if needs_name && facts.private_dns_name.is_none() {
        facts.private_dns_name = Some(gathered::private_dns_name(ports, &identity.instance).await?);
    }
    let known = old.and_then(|old| old.network.clone());
    let limits = if old.is_some_and(SavedConfig::is_held) {
        gathered::network_limits_if_allowed(ports, &identity.instance, known).await?
    } else {
        gathered::network_limits(ports, &identity.instance, known).await?
    };
    let gathered = Gathered {
        facts,
        ..Gathered::default()
    };
    Ok((limits, gathered))
}

async fn of_eks(
    ports: &Ports,
    identity: &Identity,
    config: &NodeConfig,
    old: Option<&SavedConfig>,
) -> Result<SavedConfig, Finding> {
    let (limits, mut gathered) = for_eks(ports, identity, old, config.needs_private_dns_name()).await?;
    gathered.has_scripts = identity.scripts != Scripts::None;
    if gathered.facts.kubelet.is_none() {
        gathered.facts.kubelet = Some(version_of(ports, "kubelet").await?);
    }
    Ok(SavedConfig::new(
        &identity.boot,
        config.to_json(),
        false,
        limits,
        Some(gathered),
    ))
}

/// The user data pins the config, and kOps overwrites the store's. So a copy with the right hash is not asked for again,
/// except by a control plane that has yet to work: its keys or manifests may be what has to be corrected.
async fn of_kops(
    ports: &Ports,
    identity: &Identity,
    boot: &KubeEnv,
    old: Option<&SavedConfig>,
) -> Result<SavedConfig, Finding> {
    let region = &identity.instance.region;
    let mut limits = old.and_then(|old| old.network.clone());
    let mut gathered = old.and_then(|old| old.gathered.clone()).unwrap_or_default();
    let is_final = |old: &&SavedConfig| {
        boot.check_hash(old.text.as_bytes()).is_ok() && (old.is_held() || boot.role == kops::Role::Node)
    };
    let text = match old.filter(is_final) {
        Some(old) => old.text.clone(),
        None => {
            let reader = kops::gather::Reader {
                ports,
                region,
                copy: None,
            };
            let (text, objects) = reader.read(boot).await?;
            if boot.role == kops::Role::ControlPlane {
                let members = kops::gather::members(ports, region, boot).await?;
                gathered.members.extend(members);
            }
            gathered.objects = objects;
            text
        }
    };
    gathered.facts = facts(ports, old).await?;
    if boot.role != kops::Role::Node && !old.is_some_and(SavedConfig::is_held) {
        gathered.facts.host_names = gathered::host_names(ports).await?;
        gathered.facts.login = Login::find(ports).await?;
    }
    if old.is_none_or(|old| old.text != text || limits.is_some()) && kops::needs_network_limits(&text) {
        limits = gathered::network_limits(ports, &identity.instance, limits).await?;
    }
    Ok(SavedConfig::new(&identity.boot, text, false, limits, Some(gathered)))
}

impl Reader {
    fn checked(&mut self, boot: &BootConfig, bytes: &[u8]) -> Result<&Checked, Finding> {
        let checked = match self.config.take_if(|(known, _)| known == bytes) {
            Some((_, checked)) => checked,
            None => native::load_on_node(&format!("{}/{CLUSTER_CONFIG}", boot.store), bytes).map_err(invalid)?,
        };
        Ok(&self.config.insert((bytes.into(), checked)).1)
    }

    fn load(&mut self, boot: &BootConfig, bytes: &[u8]) -> Result<&ClusterConfig, Finding> {
        Ok(&self.checked(boot, bytes)?.config)
    }

    /// The KMS key for writing to the store, by the last valid file.
    pub(super) fn store_key(&self) -> Option<String> {
        let (_, checked) = self.config.as_ref()?;
        checked.config.store.kms_key.as_deref().map(String::from)
    }

    /// What `agent check` refuses in a config that a node boots with all the same, since an earlier agent did.
    pub fn tolerated(&mut self, boot: &Boot, saved: &SavedConfig) -> Option<Finding> {
        let Boot::Own(boot) = boot else {
            return None;
        };
        let problems = &self.checked(boot, saved.text.as_bytes()).ok()?.tolerated;
        if problems.is_empty() {
            return None;
        }
        let finding = Finding::new(
            Code::ConfigFailsCheck,
            "this node runs with a cluster.toml that `agent check` refuses",
        );
        Some(
            problems
                .iter()
                .take(5)
                .fold(finding, |finding, problem| finding.with("problem", problem)),
        )
    }

    pub fn node(&mut self, identity: &Identity, saved: &SavedConfig) -> Result<Arc<NodePlan>, Finding> {
        if let Some(cached) = &self.last_plan
            && cached.identity == *identity
            && !cached.saved.differs_from(saved)
        {
            return Ok(cached.plan.clone());
        }
        let boot = &identity.boot;
        let own = match boot {
            Boot::Own(own) => Some(self.load(own, saved.text.as_bytes())?),
            Boot::Kops { .. } | Boot::Eks { .. } => None,
        };
        let node = describe(identity, saved, own).map_err(|problem| refused(boot, problem))?;
        if let Some(why) = eks::unusable_ca(&node) {
            return Err(refused(boot, Problem::new(boot.document(), why)));
        }
        let plan = Arc::new(node);
        self.last_plan = Some(CachedPlan {
            identity: identity.clone(),
            saved: saved.clone(),
            plan: plan.clone(),
        });
        Ok(plan)
    }

    /// Fetches the latest config for this node, and makes its plan.
    pub async fn offer(
        &mut self,
        ports: &Ports,
        identity: &Identity,
        old: Option<&SavedConfig>,
    ) -> Result<(SavedConfig, Arc<NodePlan>), Finding> {
        let saved = match &identity.boot {
            Boot::Own(boot) => self.of_store(ports, identity, boot, old).await?,
            Boot::Kops { kops } => of_kops(ports, identity, kops, old).await?,
            Boot::Eks { eks } => of_eks(ports, identity, eks, old).await?,
        };
        let node = self.node(identity, &saved)?;
        // What an earlier agent saved stays in use, with a finding.
        let is_saved = old.is_some_and(|old| !saved.differs_from(old));
        if let Some(problem) = refusal(&identity.boot, &node)
            && !is_saved
        {
            return Err(refused(&identity.boot, problem));
        }
        Ok((saved, node))
    }

    async fn of_store(
        &mut self,
        ports: &Ports,
        identity: &Identity,
        boot: &BootConfig,
        old: Option<&SavedConfig>,
    ) -> Result<SavedConfig, Finding> {
        let store = &Store::new(boot.store.clone(), &identity.instance.region);
        let bytes = fetch(ports, store, boot).await?;
        let published = Box::pin(self.of_file(ports, identity, boot, old, (&bytes, None))).await;
        let mut key_generation = old.map_or(0, |old| old.key_generation);
        if old.is_some_and(SavedConfig::is_held) {
            return Ok(published?.with_key_generation(key_generation));
        }
        // The gate is read last, since a command closes it before it publishes.
        let order = rollout::if_allowed(Order::read(ports, store).await)?;
        let order = order.map(|stored| stored.record).unwrap_or_default();
        let mut earlier = None;
        if !boot.is_pinned() {
            let who = (&identity.instance, &boot.group);
            earlier = self.candidacy.earlier_config(ports, store, who, &order).await?;
        }
        let saved = match earlier {
            Some(passed) => {
                let file = (passed.text.as_bytes(), Some(passed.secrets));
                let mut saved = Box::pin(self.of_file(ports, identity, boot, old, file)).await?;
                saved.is_earlier = !published.is_ok_and(|published| !published.differs_from(&saved));
                saved
            }
            None => published?,
        };
        key_generation = key_generation.max(order.settled_keys.of_node(saved.managed));
        Ok(saved.with_key_generation(key_generation))
    }

    /// Unless the file comes with its secrets, they are the store's.
    async fn of_file(
        &mut self,
        ports: &Ports,
        identity: &Identity,
        boot: &BootConfig,
        old: Option<&SavedConfig>,
        (bytes, secrets): (&[u8], Option<Secrets>),
    ) -> Result<SavedConfig, Finding> {
        let store = Store::new(boot.store.clone(), &identity.instance.region);
        let text = text::decode(bytes);
        let config = self.load(boot, text.as_ref().map_or(bytes, String::as_bytes))?;
        let group = config.groups.get(&boot.group);
        let is_more_than_a_worker = group.is_some_and(|group| group.role != Role::Worker);
        // Keys that go missing do not make a cluster someone else's.
        let was_managed = config.is_managed().is_none() && old.is_some_and(|old| old.managed);
        let managed = is_more_than_a_worker && (was_managed || is_managed(ports, &store, config).await?);
        // These are kept even when no longer asked for, so that a saved config does not differ by them alone.
        let mut limits = old.and_then(|old| old.network.clone());
        let mut gathered = old.and_then(|old| old.gathered.clone());
        if config.eks.is_some() {
            // Only a node that is named by its id has never looked up its private name.
            let joined_by_id = old.is_some_and(SavedConfig::is_held)
                && gathered
                    .as_ref()
                    .is_some_and(|gathered| gathered.facts.private_dns_name.is_none());
            let needs_name = config
                .cluster
                .node_name
                .map_or(!joined_by_id, |naming| naming == NodeNaming::PrivateDnsName);
            let (eks_limits, mut eks_gathered) = for_eks(ports, identity, old, needs_name).await?;
            eks_gathered.facts.kubelet = Some(config.cluster.kubernetes_version);
            limits = eks_limits;
            gathered = Some(eks_gathered);
        } else if has_network_add_on(config, boot) {
            gathered = Some(Gathered {
                facts: facts(ports, old).await?,
                ..Gathered::default()
            });
        }
        // A node that has been ready keeps the name that it joined with.
        let may_be_renamed = config.eks.is_none() && !old.is_some_and(SavedConfig::is_held);
        if may_be_renamed
            && config.cluster.node_name == Some(NodeNaming::PrivateDnsName)
            && gathered::has_resource_name(ports, &identity.instance).await?
        {
            gathered.get_or_insert_default().facts.private_dns_name = Some(identity.instance.resource_name());
        }
        if config.eks.is_none() && group.is_some_and(|group| group.max_pods_from_network) {
            limits = gathered::network_limits(ports, &identity.instance, limits).await?;
        }
        let mut saved = SavedConfig::new(&identity.boot, text.unwrap_or_default(), managed, limits, gathered);
        if let Some(group) = group {
            let taker = Taker {
                config,
                role: group.role,
                is_managed: managed,
            };
            let held = old.filter(|old| old.is_held()).map(|old| old.protections.clone());
            saved.protections = taker.on_node(ports, &store, held.unwrap_or_default()).await?;
            saved.secrets = match secrets {
                Some(secrets) => secrets,
                None => agent_clients::secrets::require(ports, &store, &config.secrets_of(group)).await?,
            };
        }
        Ok(saved)
    }
}

async fn fetch(ports: &Ports, store: &Store, boot: &BootConfig) -> Result<Vec<u8>, Finding> {
    let bytes = match &boot.config_version {
        Some(version) => store.version(ports, CLUSTER_CONFIG, version).await?,
        None => store.require(ports, CLUSTER_CONFIG).await?,
    };
    if let Some(pinned) = &boot.config_sha256 {
        let found = text::sha256_hex(&bytes);
        if **pinned != *found {
            let summary = format!(
                "{} is not the file that the boot config pins",
                store.address(CLUSTER_CONFIG)
            );
            return Err(Finding::new(Code::ConfigNotPinned, summary)
                .with("pinned", pinned)
                .with("in the store", found));
        }
    }
    Ok(bytes)
}

/// Whether the agent runs the control plane. A store with a CA and none of its keys is for joining someone else's.
pub async fn is_managed(ports: &Ports, store: &Store, config: &ClusterConfig) -> Result<bool, Finding> {
    if let Some(stated) = config.is_managed() {
        return Ok(stated);
    }
    let is_private = |key: &String| format!("{key}/").starts_with(store_layout::PRIVATE);
    match store.list(ports, "pki/").await {
        Ok(keys) if keys.iter().any(is_private) => Ok(true),
        // With nothing there yet, waiting for the keys is safe, and marking new volumes as used is not.
        Ok(keys) => Ok(keys.is_empty() && config.groups.values().any(|group| group.role == Role::ControlPlane)),
        // A role that may neither list nor read keys was made for joining.
        Err(denied) if denied.code() == Code::PermissionDenied => {
            let etcd_authority = etcd_names::authority_key(etcd_names::MAIN_ETCD);
            match store.get(ports, &etcd_authority).await {
                Err(finding) if matches!(finding.code(), Code::StoreDenied | Code::StoreObjectMissing) => Ok(false),
                key => Ok(key?.is_some()),
            }
        }
        Err(finding) => Err(finding),
    }
}
