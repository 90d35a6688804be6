//! The verbs that only look a value up. Programs print and compare the results, so they are those
//! of libibverbs.

use core::ffi::CStr;

fn name(names: &[&'static CStr], index: i32) -> &'static CStr {
    usize::try_from(index).ok().and_then(|index| names.get(index)).unwrap_or(&c"unknown")
}

pub fn wc_status(status: i32) -> &'static CStr {
    const NAMES: &[&CStr] = &[
        c"success",
        c"local length error",
        c"local QP operation error",
        c"local EE context operation error",
        c"local protection error",
        c"Work Request Flushed Error",
        c"memory management operation error",
        c"bad response error",
        c"local access error",
        c"remote invalid request error",
        c"remote access error",
        c"remote operation error",
        c"transport retry counter exceeded",
        c"RNR retry counter exceeded",
        c"local RDD violation error",
        c"remote invalid RD request",
        c"aborted error",
        c"invalid EE context number",
        c"invalid EE context state",
        c"fatal error",
        c"response timeout error",
        c"general error",
        c"TM error",
        c"TM software rendezvous",
    ];
    name(NAMES, status)
}

pub fn event_type(event: i32) -> &'static CStr {
    const NAMES: &[&CStr] = &[
        c"CQ error",
        c"local work queue catastrophic error",
        c"invalid request local work queue error",
        c"local access violation work queue error",
        c"communication established",
        c"send queue drained",
        c"path migrated",
        c"path migration request error",
        c"local catastrophic error",
        c"port active",
        c"port error",
        c"LID change",
        c"P_Key change",
        c"SM change",
        c"SRQ catastrophic error",
        c"SRQ limit reached",
        c"last WQE reached",
        c"client reregistration",
        c"GID table change",
        c"WQ fatal",
        c"Device link speed change",
    ];
    name(NAMES, event)
}

pub fn wr_opcode(opcode: i32) -> &'static CStr {
    const NAMES: &[&CStr] = &[
        c"rdma-write",
        c"rdma-write-with-imm",
        c"send",
        c"send-with-imm",
        c"rdma-read",
        c"atomic-cmp-and-swp",
        c"atomic-fetch-and-add",
        c"local-inv",
        c"bind-mw",
        c"send-with-inv",
        c"tso",
        c"driver1",
        c"unknown",
        c"unknown",
        c"flush",
        c"atomic-write",
    ];
    name(NAMES, opcode)
}

pub fn node_type(node: i32) -> &'static CStr {
    const NAMES: &[&CStr] = &[
        c"unknown",
        c"InfiniBand channel adapter",
        c"InfiniBand switch",
        c"InfiniBand router",
        c"iWARP NIC",
        c"usNIC",
        c"usNIC UDP",
        c"unspecified",
    ];
    name(NAMES, node)
}

pub fn port_state(state: i32) -> &'static CStr {
    name(&[c"no state change (NOP)", c"down", c"init", c"armed", c"active", c"active defer"], state)
}

/// One row for each `ibv_rate`, starting at `IBV_RATE_2_5_GBPS`, which is 2. A row has the rate as
/// a multiple of 2.5 Gbit/s, or -1 if it has none, and the rate in Mbit/s.
#[rustfmt::skip]
const RATES: [[i32; 2]; 23] = [
    [1, 2_500], [4, 10_000], [12, 30_000], [2, 5_000], [8, 20_000], [16, 40_000], [24, 60_000],
    [32, 80_000], [48, 120_000], [-1, 14_062], [-1, 56_250], [-1, 112_500], [-1, 168_750],
    [-1, 25_781], [-1, 103_125], [-1, 206_250], [-1, 309_375], [11, 28_125], [20, 53_125],
    [160, 425_000], [240, 637_500], [320, 850_000], [480, 1_275_000],
];

fn from_rate(rate: i32, column: usize) -> i32 {
    (2..).zip(RATES).find(|(known, _)| *known == rate).map_or(-1, |(_, row)| row[column])
}

fn to_rate(value: i32, column: usize) -> i32 {
    (2..).zip(RATES).find(|(_, row)| value > 0 && row[column] == value).map_or(0, |(rate, _)| rate)
}

pub fn rate_to_mult(rate: i32) -> i32 {
    from_rate(rate, 0)
}

pub fn mult_to_rate(mult: i32) -> i32 {
    to_rate(mult, 0)
}

pub fn rate_to_mbps(rate: i32) -> i32 {
    from_rate(rate, 1)
}

pub fn mbps_to_rate(mbps: i32) -> i32 {
    to_rate(mbps, 1)
}
