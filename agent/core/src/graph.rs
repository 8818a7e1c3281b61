//! The whole boot. A phase starts as soon as what it reads and what it comes after are ready, so many run side by side.
//!
//! `lane.after(earlier).add::<Phase>(reads)`: the compiler checks `reads` against what the phase says that it reads.
//! Each phase says in its own file which nodes need it. `agent status` lists the phases in this order.

use crate::remote::{orders::OrdersPhase, tasks::TasksPhase};
use crate::startup::identity::{Identity, IdentityPhase};
use crate::startup::{cloud_init::CloudInitPhase, config::ConfigPhase, handle::Handle};
use agent_clients::kube::NodeList;
use agent_engine::{Graph, Heading, Progress, Shared, Waker};
use agent_model::plan::NodePlan;
use agent_phases::control_plane::{
    addon_sync::AddonSyncPhase, addons::AddonsPhase, api::ApiPhase, channels::ChannelsPhase, cleanup::CleanupPhase,
    group_labels::GroupLabelsPhase,
};
use agent_phases::control_plane::{canaries::CanariesPhase, protections::ProtectionsPhase, signer::SignerPhase};
use agent_phases::control_plane::{coredns::CoreDnsPhase, pki::PkiPhase, tokens::TokensPhase, versions::VersionsPhase};
use agent_phases::control_plane::{encryption::EncryptionPhase, leftovers::LeftoversPhase, policies::PoliciesPhase};
use agent_phases::etcd::backup_proof::BackupProofPhase;
use agent_phases::etcd::{backups::BackupsPhase, etcd::EtcdPhase, founding::FoundingPhase, gate::GatePhase};
use agent_phases::etcd::{members::MembersPhase, peers::PeersPhase, slot::SlotPhase, upkeep::UpkeepPhase};
use agent_phases::lifecycle::{
    drain::{DrainPhase, Draining},
    hooks::HooksPhase,
    leave::LeavePhase,
    lifecycle::{LifecyclePhase, Scaling},
};
use agent_phases::machine::{binaries::BinariesPhase, extras::ExtrasPhase, host::HostPhase, images::ImagesPhase};
use agent_phases::machine::{
    packages::PackagesPhase, preload::PreloadPhase, runtime::RuntimePhase, sandbox::SandboxPhase,
};
use agent_phases::network::dns::{API_NAMES, DnsPhase, OWN_NAMES};
use agent_phases::network::{forward::ForwardPhase, prefix::PrefixPhase, routes::RoutesPhase};
use agent_phases::node::certs::{CertsPhase, Held};
use agent_phases::node::{cni::CniPhase, join::JoinPhase, kubelet::KubeletPhase, labels::LabelsPhase};
use agent_phases::node::{manifests::ManifestsPhase, proof::ProofPhase, register::RegisterPhase};
use agent_phases::stage::Stage;
use agent_phases::storage::volumes::{DATA, ETCD, VolumesPhase};
use agent_phases::storage::{attach::AttachPhase, ephemeral::EphemeralPhase, mounts::MountsPhase};
use agent_phases::storage::{root_disk::RootDiskPhase, space::SpacePhase};

pub fn build(graph: &Graph, handle: &Handle, boot_config: &str) {
    // All that passes between phases outside their edges.
    let progress = || Progress::of(&handle.board);
    let heading = Heading::of(&handle.board);
    let wake_identity = Waker::of::<IdentityPhase>(&handle.board);
    let wake_members = || Waker::of::<MembersPhase>(&handle.board);
    let wake_slot = Waker::of::<SlotPhase>(&handle.board);
    let wake_attach = Waker::of::<AttachPhase>(&handle.board);
    let wake_volumes = Waker::of::<VolumesPhase<ETCD>>(&handle.board);
    let wake_encryption = Waker::of::<EncryptionPhase>(&handle.board);
    let draining = Draining::new(Waker::of::<DrainPhase>(&handle.board));
    let held_hook = Shared::default();
    let node_list = NodeList::default();

    // What the node is to be. A warm instance only prepares its machine, and one that is leaving only lets go.
    let identity = graph.add(IdentityPhase::new(boot_config, handle), ());
    let on_eks = identity.only_if(Identity::is_on_eks);
    let cloud_init = graph.add(CloudInitPhase::new(wake_identity), &on_eks);
    let after_scripts = identity.held_up_by(&cloud_init, Identity::awaits_scripts);
    let plan = graph.add(ConfigPhase::new(handle), &after_scripts);
    let stage = graph.add(LifecyclePhase::new(progress()), &plan.map(Scaling::of));
    let always = graph.lane(&plan);
    let staying = always.behind(&stage.until(Stage::is_staying));
    let serving = always.behind(&stage.until(Stage::is_in_service));
    always.add_with(LeavePhase::new(progress(), &draining), &stage);
    let mounts = staying.add::<MountsPhase>(());

    // etcd's volumes and names. Where the agent runs etcd, a slot is used only once `founding` has admitted it.
    let pki = serving.add::<PkiPhase>(());
    let members = serving.after(&pki).add::<MembersPhase>(());
    let slot_phase = SlotPhase::new(heading.clone(), &held_hook);
    let attached = serving.after(&mounts).add_with(slot_phase, &members.optional());
    let admitted = serving.add_with(FoundingPhase::new(wake_members()), (&attached, &members));
    let slot = admitted.or(&attached); // Only if `founding` is skipped, and never while it is blocked.
    let volumes = serving.add_with(VolumesPhase::<ETCD>::new(wake_slot), &slot);
    serving.add::<GatePhase>(&volumes.peek());
    serving.add::<DnsPhase<OWN_NAMES>>(&slot.optional());

    // The machine, up to kubelet.
    let host = staying.add::<HostPhase>(());
    let packages = staying.add::<PackagesPhase>(());
    let binaries = staying.after(&mounts).add::<BinariesPhase>(());
    let extras = staying.after((&packages, &binaries)).add::<ExtrasPhase>(());
    let ephemeral = staying.after(&packages).add::<EphemeralPhase>(()).optional();
    let runtime = staying.after(&extras).add::<RuntimePhase>(&ephemeral);
    let preload = staying.after(&runtime).add::<PreloadPhase>(());
    staying.after((&runtime, &preload)).add::<SandboxPhase>(());
    staying.after(&runtime).add::<ImagesPhase>(&stage);
    let attach = serving.add::<AttachPhase>(());
    let data = serving.add_with(VolumesPhase::<DATA>::new(wake_attach), &attach);
    serving.add::<PrefixPhase>(());
    let certs = serving.after(&mounts).add::<CertsPhase>(());
    let proof = serving.after(&mounts).add::<ProofPhase>(());
    let keys = pki.when(&plan, NodePlan::runs_kubeadm);
    let login = certs.until(Held::has_kubelet_login).or(&proof).optional();
    let early_units = extras.until(|may_start_kubelet| *may_start_kubelet);
    let prepared = serving.after((&runtime, &early_units, &preload, &data));
    let kubelet = prepared.add::<KubeletPhase>((&keys, &host, &login, &ephemeral));

    // The static pods, then the Node.
    let peers = serving.add::<PeersPhase>((&slot.optional(), &members));
    let pods_can_start = serving.after((&volumes, &kubelet));
    let peers_known = pods_can_start.after(&peers);
    let etcd_phase = EtcdPhase::new(wake_members(), wake_volumes);
    let etcd = peers_known.add_with(etcd_phase, (&slot.optional(), &pki, &members));
    let api = serving.after(&extras).add::<ApiPhase>((&pki, &etcd));
    let admin = serving.add::<PoliciesPhase>((&api, &pki));
    let manifests = pods_can_start.add::<ManifestsPhase>(&certs);
    let labeller = certs.until(Held::has_protokube_login);
    serving.after(&manifests).add::<LabelsPhase>(&labeller);
    let register = serving.after((&manifests, &api)).add::<RegisterPhase>(&kubelet);
    let cni = serving.add::<CniPhase>(&register.when(&plan, NodePlan::needs_pod_cidr));
    serving.after(&cni).add::<JoinPhase>(&register);

    // The cluster. Nothing that would look up the API's name is let loose before Route 53 serves it.
    let api_dns = serving.after(&api).add::<DnsPhase<API_NAMES>>(&slot.optional());
    let endpoint = api_dns.when(&plan, NodePlan::publishes_endpoint);
    let reachable = serving.after((&register, &endpoint));
    let addons = reachable.add_with(AddonsPhase::new(&node_list), &admin);

    // In the background.
    serving.after(&manifests).add::<ChannelsPhase>(());
    serving.add::<AddonSyncPhase>((&admin, &addons));
    serving.add_with(GroupLabelsPhase::new(&node_list), &admin);
    serving.after(&addons).add::<TokensPhase>(&admin);
    serving.after(&addons).add::<SignerPhase>(&pki);
    serving.after(&addons).add::<EncryptionPhase>((&admin, &pki));
    serving.add_with(ProtectionsPhase::new(&node_list), &admin.optional());
    serving.add::<ForwardPhase>(());
    serving.add_with(RoutesPhase::new(&node_list), &admin);
    serving.add_with(CleanupPhase::new(&node_list), (&admin, &api_dns.peek()));
    serving.after(&addons).add::<LeftoversPhase>(());
    serving.after(&addons).add_with(CoreDnsPhase::new(&node_list), &admin);
    serving.add_with(BackupsPhase::new(heading), &etcd);
    serving.add::<BackupProofPhase>(&etcd);
    serving.add::<UpkeepPhase>(&etcd);
    serving.add_with(VersionsPhase::new(&node_list), (&admin, &addons));
    serving.add::<SpacePhase>((&volumes.optional(), &data.optional()));
    staying.add::<RootDiskPhase>(());
    always.add_with(HooksPhase::new(progress(), &held_hook, &draining), &stage);

    // What a laptop asks for, through the store.
    serving.add_with(OrdersPhase::new(handle, &draining), &identity);
    always.add_with(DrainPhase::new(&draining), &stage);
    serving.add_with(TasksPhase::new(wake_encryption), &pki);
    serving.after(&addons).add::<CanariesPhase>(());
}
