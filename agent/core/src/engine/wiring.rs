//! The whole boot. Each phase starts when its own inputs are ready.

use super::runner::{Idle, Output};
use super::{Engine, PhaseId};
use crate::lifecycle::Stage;
use crate::node::{CniSpec, Node};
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
    let always = it.add(ConfigPhase::new(board), move || identity.get());

    // A warm instance only prepares its machine, and one that is leaving only lets go.
    let stage = it.add(LifecyclePhase::new(board), move || identified.get().map(drop));
    let staying = During(always.clone(), stage.clone(), |stage| !matches!(stage, Stage::Leaving(_)));
    let node = During(always.clone(), stage.clone(), |stage| *stage == Stage::InService);
    it.add(LeavePhase::new(board), from!(always if true, stage => (always, needed(Some(stage.get()?).filter(|it| *it != Stage::InService))?)));

    // etcd's volumes and names. Where the agent runs etcd, the rosters say which volumes are members'.
    let keys = it.add(PkiPhase::default(), from!(node if node.quorum.is_some() => node));
    let rosters = it.add(MembersPhase::default(), from!(node if node.quorum.is_some(), keys => after(keys.get()?, node)));
    let attached = it.add(SlotPhase::new(board), from!(node if node.etcd.is_some(), rosters => {
        let rosters = node.quorum.as_ref().map(|_| rosters.get()).transpose()?;
        (needed(slots(&node, rosters.as_deref()))?, node)
    }));
    let admitted = it.add(FoundingPhase::new(board), from!(node if node.is_member(), attached, rosters => {
        FoundingInput::new(node, attached.get()?, &*rosters.get()?)
    }));
    let slot = move |node: &Node| if node.is_member() { admitted.get() } else { attached.get() };
    let mounted = it.add(VolumesPhase::<ETCD>::default(), from!(node if node.etcd.is_some(), slot => (Target::of_slot(&node, &slot(&node)?), node)));
    let slot_if_any = move |node: &Node| node.etcd.as_ref().map(|_| slot(node)).transpose();
    it.add(DnsPhase::<OWN_NAMES>::default(), from!(node if node.has_own_names(), slot_if_any => {
        DnsInput { slot: slot_if_any(&node)?, spec: needed(node.dns.clone())?, node }
    }));

    // The machine.
    let resolv_conf = it.add(HostPhase, from!(staying if true => staying));
    let binaries = it.add(BinariesPhase::default(), from!(staying if true => staying));
    let extras = it.add(ExtrasPhase::default(), from!(staying if true, binaries => after(binaries.get()?, staying)));
    let ephemeral = it.add(EphemeralPhase, from!(staying if staying.instance_store => staying));
    let on_instance_store = move |node: &Node| if node.instance_store { ephemeral.get() } else { Ok(false) };
    let runtime = it.add(RuntimePhase, from!(staying if true, extras, on_instance_store => {
        after(extras.get()?, (on_instance_store(&staying)?, staying))
    }));
    it.add(ImagesPhase, from!(staying if true, stage, runtime => {
        needed((stage.get()? == Stage::Warm).then_some(()))?;
        after(runtime.get()?, staying)
    }));
    let chosen = it.add(AttachPhase::default(), from!(node if !node.data_volumes.is_empty() => node));
    let data = it.add(VolumesPhase::<DATA>::default(), from!(node if !node.data_volumes.is_empty(), chosen => (chosen.get()?, node)));
    let data = move |node: &Node| if node.data_volumes.is_empty() { Ok(Vec::new()) } else { data.get() };
    let kubelet = it.add(KubeletPhase::default(), from!(node if true, keys, resolv_conf, runtime, data, on_instance_store => {
        let own = node.control_plane.as_ref().map(|_| keys.get()).transpose()?.and_then(|keys| keys.kubelet.clone());
        let resolv_conf = resolv_conf.get()?;
        after((runtime.get()?, data(&node)?), KubeletInput { on_instance_store: on_instance_store(&node)?, node, resolv_conf, own })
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

    // The Node.
    let registered = it.add(RegisterPhase::default(), from!(node if node.api.is_some(), kubelet, admin => {
        let kubelet = kubelet.get()?;
        after(node.control_plane.as_ref().map(|_| admin.get()).transpose()?, (node, kubelet))
    }));
    let cni = it.add(CniPhase::default(), from!(node if node.api.is_some(), registered => {
        let needs_range = matches!(node.cni, CniSpec::FromPodCidr(_));
        (node, if needs_range { registered.get()?.pod_cidrs } else { Vec::new() })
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
    it.add(TokensPhase, from!(node if node.control_plane.is_some(), admin, addons => after(addons.get()?, (node, admin.get()?))));
    it.add(ForwardPhase::default(), from!(node if !node.routed_pods.is_empty() => node));
    it.add(RoutesPhase::default(), from!(node if node.tends_nodes() && !node.routed_pods.is_empty(), admin => (node, admin.get()?)));
    it.add(CleanupPhase::default(), from!(node if node.control_plane.is_some(), admin => (node, admin.get()?)));
    it.add(BackupsPhase, from!(node if node.is_member(), etcd => (needed(node.backups().cloned())?, node, etcd.get()?)));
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
