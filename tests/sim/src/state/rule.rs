//! The agent's promises, as the referee names them.

#[derive(Clone, Copy, Debug)]
pub(crate) enum Rule {
    UnknownIsNeverBlank,
    NeverForceADetach,
    MemberIsASlot,
    OneCluster,
    NoDiskNoEtcd,
    OnlyOurs,
    LeftAlone,
    BootsWithoutAws,
    ReadyMeansVerified,
    NoSilentWait,
    Converges,
    NoEarlyLookup,
    NodeIsWhoAwsSays,
    ChecksFirst,
    QuorumIsKept,
    OneCanary,
    DrainsFirst,
    KeysStayAccepted,
}
