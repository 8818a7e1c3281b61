//! What a phase is.

use crate::finding::Finding;
use crate::ports::Ports;
use std::fmt::Display;
use std::time::Duration;

macro_rules! phases {
    ($($phase:ident $name:literal)*) => {
        /// In the order in which causes flow: no phase depends on a later one.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum PhaseId { $($phase),* }

        impl PhaseId {
            pub const ALL: [Self; [$($name),*].len()] = [$(Self::$phase),*];

            pub fn name(self) -> &'static str {
                match self { $(Self::$phase => $name),* }
            }
        }
    };
}

phases! {
    Identity "identity"
    CloudInit "cloud-init"
    Config "config"
    Lifecycle "lifecycle"
    Leave "leave"
    Mounts "mounts"
    Pki "pki"
    Members "members"
    Slot "slot"
    Founding "founding"
    Volumes "volumes"
    Gate "gate"
    Dns "dns"
    Host "host"
    Packages "packages"
    Binaries "binaries"
    Extras "extras"
    Ephemeral "ephemeral"
    Runtime "runtime"
    Preload "preload"
    Images "images"
    Attach "attach"
    Data "data"
    Prefix "prefix"
    Credentials "certs"
    Kubelet "kubelet"
    Peers "peers"
    Etcd "etcd"
    Api "api"
    Manifests "manifests"
    Labels "labels"
    Register "register"
    Cni "cni"
    Join "join"
    ApiDns "api-dns"
    Addons "addons"
    Channels "channels"
    Tokens "tokens"
    Forward "forward"
    Routes "routes"
    Cleanup "cleanup"
    Backups "backups"
    Versions "versions"
    Space "space"
    Hooks "hooks"
}

impl PhaseId {
    /// Those that should look again when a disk comes or goes.
    pub const OF_DISKS: [Self; 8] =
        [Self::Leave, Self::Mounts, Self::Slot, Self::Volumes, Self::Gate, Self::Ephemeral, Self::Attach, Self::Data];
}

/// A phase observes, decides, and makes one change. The engine then starts it over, so first boot, retry,
/// crash recovery and repair are one path. What a phase keeps in `self` is lost in a crash, and so may
/// only save calls or time a wait.
pub(crate) trait Phase {
    const ID: PhaseId;
    const PACE: Pace;
    /// Work for the cluster, which this node is ready without. What stops it is a warning.
    const IS_CHORE: bool = false;
    /// The cluster's chores go on during a pause, since they do not touch this machine.
    const CAN_BE_PAUSED: bool = !Self::IS_CHORE;
    /// It repairs things that another tool may also manage. What etcd's data depends on is never held back.
    const YIELDS_IN_A_FIGHT: bool = false;
    /// Its output only says where a service is. One late health check then does not make later phases start over,
    /// which would add to the load that made it late.
    const OUTLASTS_BLIPS: bool = false;
    type In: PartialEq;
    type Seen;
    type Act: Display;
    type Out: Clone + PartialEq;

    /// Reads only.
    async fn observe(&mut self, ports: &Ports, input: &Self::In) -> Result<Self::Seen, Finding>;

    fn decide(input: &Self::In, seen: &Self::Seen) -> Next<Self::Act, Self::Out>;

    /// One attempt, no loop.
    async fn apply(&mut self, ports: &Ports, input: &Self::In, act: &Self::Act) -> Result<(), Finding>;

    /// Findings that do not stop the phase.
    fn notes(_input: &Self::In, _seen: &Self::Seen) -> Vec<Finding> {
        Vec::new()
    }

    /// The output that the pending changes will lead to, so that `agent plan` can look past them.
    fn preview(_input: &Self::In, _seen: &Self::Seen) -> Option<Self::Out> {
        None
    }

    /// An output that later phases can use although this one is not ready.
    fn meanwhile(_input: &Self::In, _seen: &Self::Seen) -> Option<Self::Out> {
        None
    }

    /// Whether a change is only a note to self, during which a ready phase stays ready.
    fn is_bookkeeping(_act: &Self::Act) -> bool {
        false
    }

    /// How soon to look again when ready.
    fn rest(&self) -> Duration {
        Duration::from_secs(30)
    }
}

#[derive(Debug, PartialEq)]
pub(crate) enum Next<Act, Out> {
    /// With a few words for the status.
    Ready(Out, String),
    /// The changes foreseen, in order. The engine makes the first and looks again; a plan lists them all.
    Do(Vec<Act>),
    /// Several such lists that do not depend on each other. When a change fails, the engine turns to the next list.
    DoEach(Vec<Vec<Act>>),
    /// What was seen is not to be acted on, since it was changing.
    LookAgain,
    /// Likely to pass by itself.
    Wait(Finding),
    /// Needs a person, so the engine looks less often.
    Refuse(Finding),
}

impl<Act, Out> Next<Act, Out> {
    pub fn act(act: Act) -> Self {
        Self::Do(vec![act])
    }

    /// Changes of which none depends on another.
    pub fn in_any_order(acts: impl IntoIterator<Item = Act>) -> Self {
        Self::DoEach(acts.into_iter().map(|act| vec![act]).collect())
    }
}

/// The delays between passes while a phase is not ready. Jitter adds up to as much again.
#[derive(Clone, Copy)]
pub(crate) struct Pace {
    pub first: Duration,
    /// The longest delay in the first minutes, while somebody is probably waiting.
    pub eager: Duration,
}

impl Pace {
    /// For looks that cost only this machine.
    pub const LOCAL: Self = Self { first: Duration::from_millis(100), eager: Duration::from_secs(1) };
    /// For calls to a regional service or the API server.
    pub const REMOTE: Self = Self { first: Duration::from_millis(250), eager: Duration::from_secs(2) };
    /// For Route 53, which allows a whole account ten calls a second.
    pub const SCARCE: Self = Self { first: Duration::from_secs(2), eager: Duration::from_secs(6) };
}
