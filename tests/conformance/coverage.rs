//! Whether the cases call every verb that the guest library uses with the software adapter.

use std::collections::BTreeSet;

use verbring_abi::ports::Verb::{self, *};
use verbring_guest::Transport;
use verbring_testing::with_time_limit;

use crate::cases;
use crate::mode::{Mode, Place, Worker};

/// The verbs that `tests/legacy` answers for. The guest library has no use for the first groups,
/// and the last needs an Ethernet adapter. `Submit` is for real adapters, and `tests/adapters`.
#[rustfmt::skip]
const LEFT_TO_THE_LEGACY_GUEST: &[Verb] = &[
    WcStatusStr, NodeTypeStr, PortStateStr, EventTypeStr, RateToMult, MultToRate, RateToMbps,
    MbpsToRate, IncRkey, IsQptSupported, GetMrLkey, GetQpNum, VerbsGetCtx, GetDeviceName,

    CqExToCq, StartPoll, NextPoll, EndPoll, WcReadOpcode, WcReadVendorErr, WcReadByteLen,
    WcReadImmData, WcReadInvalidatedRkey, WcReadQpNum, WcReadSrcQp, WcReadWcFlags, WcReadSlid,
    WcReadSl, WcReadDlidPathBits, WcReadCompletionTs, WcReadCvlan, WcReadFlowTag,

    SetPoolAddress, ForkInit, FreeDeviceList, QueryPortInline, ReregMr, CreateAhFromWc,
    AckAsyncEvent, AckCqEvents,

    CreateWq, ModifyWq, DestroyWq, PostWqRecv, CreateRwqIndTable, DestroyRwqIndTable, CreateFlow,
    DestroyFlow, Submit,
];

/// These take a peer, and `tests/device` answers for them.
const LEFT_TO_THE_DIRECT_PATH: &[Verb] = &[MapPeer, UnmapPeer, WakePeer];

/// `tests/cm` answers for these.
const LEFT_TO_THE_CONNECTION_MANAGER: &[Verb] = &[OpenCmChannel, CloseCmChannel, CmCommand];

pub fn every_verb_is_exercised() {
    with_time_limit(|| {
        let mut called = BTreeSet::new();
        for transport in [Transport::Ring, Transport::Exit] {
            let mode = Mode { place: Place::Process, transport, worker: Worker::Normal };
            let (rig, machine) = mode.start_in_process();
            cases::all().for_each(|case| (case.run)(&rig));
            called.extend(machine.stats().verbs.into_keys());
        }
        let left =
            [LEFT_TO_THE_LEGACY_GUEST, LEFT_TO_THE_DIRECT_PATH, LEFT_TO_THE_CONNECTION_MANAGER]
                .concat();
        let is_wrong = |verb: &&Verb| called.contains(verb.name()) == left.contains(verb);
        let wrong: Vec<_> = Verb::ALL.iter().filter(is_wrong).collect();
        assert!(wrong.is_empty(), "both or neither called and left to the legacy guest: {wrong:?}");
    });
}
