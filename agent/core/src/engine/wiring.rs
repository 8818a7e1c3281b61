//! The whole boot. Each phase starts when its own inputs are ready.

use super::runner::{Idle, Output};
use super::{Engine, PhaseId};
use crate::boot::Boot;
use crate::lifecycle::Stage;
use crate::node::Node;
use crate::phases::identity::Scripts;
use crate::phases::*;
use std::sync::Arc;

fn needed<T>(input: Option<T>) -> Result<T, Idle> {
    input.ok_or(Idle::NotNeeded)
}

/// The node, for phases that work only in some stages of its life.
#[derive(Clone)]
struct During(Output<Arc<Node>>, Output<Stage>, fn(&Stage) -> bool);

impl During {
    fn get(&self) -> Result<Arc<Node>, Idle> {
        let Self(node, stage, admits) = self;
        let node = node.get()?;
        if admits(&stage.get()?) { Ok(node) } else { Err(Idle::BlockedBy(PhaseId::Lifecycle)) }
    }
}

/// Gives a closure its own handles on earlier phases' outputs, and the node if that passes `$needs`.
macro_rules! from {
    ($node:ident if $needs:expr $(, $output:ident)* => $body:expr) => {{
        let ($node, $($output),*) = ($node.clone(), $($output.clone()),*);
        move || {
            let $node: Arc<Node> = $node.get()?;
            needed($needs.then_some(()))?;
            Ok($body)
        }
    }};
}

#[rustfmt::skip]
pub(super) fn wire(it: &mut Engine, boot_config: &str) {
    let board = &it.board();
    let identity = it.add(IdentityPhase::new(boot_config, board), || Ok(()));
    let identified = identity.clone();
    let on_eks = identity.clone();
    it.add(CloudInitPhase::new(board), move || needed(Some(on_eks.get()?).filter(|identity| matches!(identity.boot, Boot::Eks { .. }))));
    let always = it.add(ConfigPhase::new(board), move || {
        let identity = identity.get()?;
        if identity.scripts == Scripts::Awaited { Err(Idle::BlockedBy(PhaseId::CloudInit)) } else { Ok(identity) }
    });

    // A warm instance only prepares its machine, and one that is leaving only lets go.
    let stage = it.add(LifecyclePhase::new(board), move || identified.get().map(drop));
    let staying = During(always.clone(), stage.clone(), |stage| !matches!(stage, Stage::Leaving(_)));
    let node = During(always.clone(), stage.clone(), |stage| *stage == Stage::InService);
    it.add(LeavePhase::new(board), from!(always if true, stage => (always, needed(Some(stage.get()?).filter(|it| *it != Stage::InService))?)));

    // Disks that the config names by device. Until they are mounted, nothing is attached or written.
    let devices = it.add(MountsPhase::default(), from!(staying if !staying.device_mounts.is_empty() => staying));
    let devices = move |node: &Node| if node.device_mounts.is_empty() { Ok(()) } else { devices.get() };

    // etcd's volumes and names. Where the agent runs etcd, the rosters say which volumes are members'.
    let keys = it.add(PkiPhase::default(), from!(node if node.quorum.is_some() => node));
    let rosters = it.add(MembersPhase::default(), from!(node if node.quorum.is_some(), keys => after(keys.get()?, node)));
    let attached = it.add(SlotPhase::new(board), from!(node if node.etcd.is_some(), rosters, devices => {
        devices(&node)?;
        let rosters = node.quorum.as_ref().map(|_| rosters.get()).transpose()?;
        (needed(slots(&node, rosters.as_deref()))?, node)
    }));
    let admitted = it.add(FoundingPhase::new(board), from!(node if node.is_member(), attached, rosters => {
        FoundingInput::new(node, attached.get()?, &*rosters.get()?)
    }));
    let slot = move |node: &Node| if node.is_member() { admitted.get() } else { attached.get() };
    let mounted = it.add(VolumesPhase::<ETCD>::default(), from!(node if node.etcd.is_some(), slot => (Target::of_slot(&node, &slot(&node)?), node)));
    it.add(GatePhase, from!(node if node.hosted_etcd.is_some(), mounted => (node, mounted.get().is_ok())));
    let slot_if_any = move |node: &Node| node.etcd.as_ref().map(|_| slot(node)).transpose();
    it.add(DnsPhase::<OWN_NAMES>::default(), from!(node if node.has_own_names(), slot_if_any => {
        DnsInput { slot: slot_if_any(&node)?, spec: needed(node.dns.clone())?, node }
    }));

    // The machine.
    let resolv_conf = it.add(HostPhase, from!(staying if true => staying));
    let packages = it.add(PackagesPhase, from!(staying if true => needed(staying.packages.clone())?));
    let packages = move |node: &Node| node.packages.as_ref().map(|_| packages.get()).transpose();
    let binaries = it.add(BinariesPhase::default(), from!(staying if true, devices => after(devices(&staying)?, staying)));
    let extras = it.add(ExtrasPhase::default(), from!(staying if true, packages, binaries => after((packages(&staying)?, binaries.get()?), staying)));
    let ephemeral = it.add(EphemeralPhase::default(), from!(staying if true, packages => {
        let spec = needed(staying.instance_store.clone())?;
        after(packages(&staying)?, (spec, staying))
    }));
    let on_instance_store = move |node: &Node| if node.instance_store.is_some() { ephemeral.get() } else { Ok(false) };
    let runtime = it.add(RuntimePhase, from!(staying if true, extras, on_instance_store => {
        after(extras.get()?, (on_instance_store(&staying)?, staying))
    }));
    let preloaded = it.add(PreloadPhase::default(), from!(staying if !staying.preloads.is_empty(), runtime => after(runtime.get()?, staying)));
    let preloaded = move |node: &Node| if node.preloads.is_empty() { Ok(()) } else { preloaded.get() };
    it.add(ImagesPhase, from!(staying if true, stage, runtime => {
        needed((stage.get()? == Stage::Warm).then_some(()))?;
        after(runtime.get()?, staying)
    }));
    let chosen = it.add(AttachPhase::default(), from!(node if !node.data_volumes.is_empty() => node));
    let data = it.add(VolumesPhase::<DATA>::default(), from!(node if !node.data_volumes.is_empty(), chosen => (chosen.get()?, node)));
    let data = move |node: &Node| if node.data_volumes.is_empty() { Ok(Vec::new()) } else { data.get() };
    it.add(PrefixPhase, from!(node if node.needs_ipv6_prefix => node));
    let held = it.add(CredentialsPhase::default(), from!(node if true, devices => after(devices(&node)?, (needed(node.credentials.clone())?, node))));
    let kubelet = it.add(KubeletPhase::default(), from!(node if true, keys, held, resolv_conf, extras, runtime, preloaded, data, on_instance_store => {
        let own = node.control_plane.as_ref().map(|_| keys.get()).transpose()?.and_then(|keys| keys.kubelet.clone());
        let resolv_conf = resolv_conf.get()?;
        let _earlier = (runtime.get()?, extras.get()?.then_some(()).ok_or(Idle::BlockedBy(PhaseId::Extras))?, preloaded(&node)?, data(&node)?);
        let held = node.credentials.as_ref().map(|_| held.get()).transpose()?;
        let embedded = held.as_ref().map(|it| it.digest.clone()).unwrap_or_default();
        let own = match held {
            Some(held) => Some(held.kubelet.ok_or(Idle::BlockedBy(PhaseId::Credentials))?),
            None => own.or(node.iam_access.clone()),
        };
        KubeletInput { on_instance_store: on_instance_store(&node)?, node, resolv_conf, own, embedded }
    }));

    // The static pods.
    let peers = it.add(PeersPhase::default(), from!(node if node.quorum.is_some(), rosters, slot_if_any => {
        PeersInput::new(slot_if_any(&node)?.as_ref(), &*rosters.get()?, node)
    }));
    let etcd = it.add(EtcdPhase::new(board), from!(node if node.quorum.is_some(), keys, rosters, slot_if_any, mounted, peers, kubelet => {
        let slot = slot_if_any(&node)?;
        let earlier = (slot.as_ref().map(|_| mounted.get()).transpose()?, peers.get()?, kubelet.get()?);
        after(earlier, EtcdInput::new(node, keys.get()?, &*rosters.get()?, slot.as_ref()))
    }));
    let admin = it.add(ApiPhase::default(), from!(node if node.control_plane.is_some(), keys, etcd => {
        ApiInput { spec: needed(node.control_plane.clone())?, node, keys: keys.get()?, etcd: etcd.get()? }
    }));
    let manifests = it.add(ManifestsPhase::default(), from!(node if !node.static_pods.is_empty(), held, mounted, kubelet => {
        // A slot that is not mounted is the cause of whatever the API server would then say.
        after((node.etcd.as_ref().map(|_| mounted.get()).transpose()?, kubelet.get()?), (node, held.get()?))
    }));

    // The Node.
    it.add(LabelsPhase::default(), from!(node if node.protokube.is_some(), held, manifests => {
        after(manifests.get()?, (node, held.get()?.protokube.ok_or(Idle::BlockedBy(PhaseId::Credentials))?))
    }));
    let registered = it.add(RegisterPhase::default(), from!(node if node.api.is_some(), kubelet, admin, manifests => {
        let kubelet = kubelet.get()?;
        (!node.static_pods.is_empty()).then(|| manifests.get()).transpose()?;
        after(node.control_plane.as_ref().map(|_| admin.get()).transpose()?, (node, kubelet))
    }));
    let cni = it.add(CniPhase::default(), from!(node if node.api.is_some(), registered => {
        let ranges = if node.cni.needs_pod_cidr() { registered.get()?.pod_cidrs } else { Vec::new() };
        (node, ranges)
    }));
    it.add(JoinPhase, from!(node if node.api.is_some(), registered, cni => {
        let access = registered.get()?.access;
        after(cni.get()?, (node, access))
    }));

    // The cluster. Nothing that would look up the API's name is let loose before Route 53 serves it.
    let api_names = it.add(DnsPhase::<API_NAMES>::default(), from!(node if node.has_api_names(), admin, slot_if_any => {
        after(admin.get()?, DnsInput { slot: slot_if_any(&node)?, spec: needed(node.dns.clone())?, node })
    }));
    let addons = it.add(AddonsPhase, from!(node if node.control_plane.is_some(), admin, registered, api_names => {
        let admin = admin.get()?;
        let earlier = (registered.get()?, node.publishes_endpoint().then(|| api_names.get()).transpose()?);
        after(earlier, (needed(node.control_plane.clone())?, node, admin))
    }));
    it.add(ChannelsPhase::default(), from!(node if node.protokube.is_some(), manifests => after(manifests.get()?, needed(node.protokube.clone())?)));
    it.add(TokensPhase, from!(node if node.control_plane.is_some(), admin, addons => after(addons.get()?, (node, admin.get()?))));
    it.add(ForwardPhase::default(), from!(node if !node.routed_pods.is_empty() => node));
    let node_list = api::NodeList::default();
    it.add(RoutesPhase::new(&node_list), from!(node if node.tends_nodes() && !node.routed_pods.is_empty(), admin => (node, admin.get()?)));
    it.add(CleanupPhase::new(&node_list), from!(node if node.control_plane.is_some(), admin, api_names => {
        let is_published = node.has_api_names() && api_names.get().is_ok();
        (node, admin.get()?, is_published)
    }));
    it.add(BackupsPhase::default(), from!(node if node.is_member(), etcd => (needed(node.backups().cloned())?, node, etcd.get()?)));
    it.add(VersionsPhase, from!(node if node.control_plane.is_some(), admin, addons => (node, admin.get()?, addons.get()?)));

    // The rest of its life.
    it.add(SpacePhase, from!(node if node.etcd.is_some() || !node.data_volumes.is_empty(), mounted, data => {
        [node.etcd.as_ref().map(|_| mounted.get()).transpose()?.unwrap_or_default(), data(&node)?].concat()
    }));
    it.add(HooksPhase::new(board), from!(always if always.hooks != Default::default(), stage => (always, stage.get()?)));
}

/// An input that must also wait for outputs that it does not use.
fn after<Earlier, In>(_: Earlier, input: In) -> In {
    input
}
