//! Debian's and conda-forge's programs that connect by address, as they come.

use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{env, fs};

use verbring_testing::{
    Finished, Running, conda_prefix, has_kvm, has_programs, in_own_network, is_in_lab, run,
};

use crate::{LAB_ADDRESS, Side, turn_in_lab};

/// The server's command, the client's, and what the client prints. PORT and HOST are filled in.
type Pair = (&'static str, &'static str, &'static str);

const RPING: Pair =
    ("rping -s -V -C 5 -p PORT", "rping -c -V -v -C 5 -p PORT -a HOST", "ping-4: EFGH");
const UCMATOSE: Pair =
    ("ucmatose -c 3 -p PORT", "ucmatose -c 3 -p PORT -s HOST", "return status 0");
const RDMA_SERVER: Pair =
    ("rdma_server -p PORT", "rdma_client -p PORT -s HOST", "rdma_client: end 0");
const RSTREAM: Pair = (
    "rstream -T v -S 4096 -C 5 -I 4 -p PORT",
    "rstream -T v -S 4096 -C 5 -I 4 -p PORT -s HOST",
    "custom 4k 5 4 160k",
);
/// With `-F` it goes on when noise spoils its comparison of the TSC with the clock.
const WRITE_BW: Pair =
    ("ib_write_bw -R -F -n 16 -p PORT", "ib_write_bw -R -F -n 16 -p PORT HOST", " 65536 16 ");
const FABRIC_MSG: Pair = (
    "fi_pingpong -p verbs -e msg -c -I 10 -S 4096 -B PORT",
    "fi_pingpong -p verbs -e msg -c -I 10 -S 4096 -P PORT HOST",
    "4k 10 =10",
);
const FABRIC_RXM: Pair = (
    "fi_pingpong -p verbs;ofi_rxm -e rdm -c -I 10 -B PORT",
    "fi_pingpong -p verbs;ofi_rxm -e rdm -c -I 10 -P PORT HOST",
    "1m 10 =10",
);
const FIO: Pair = (
    "fio --thread --name=in --ioengine=rdma --port=PORT --rw=read --bs=64k --size=1m",
    "fio --thread --name=out --ioengine=rdma --port=PORT --rw=write --bs=64k --size=1m \
     --hostname=HOST --verb=write",
    "issued rwts: total=0,16,0,0",
);
const UDADDY: Pair = ("udaddy", "udaddy -s HOST", "return status 0");
/// It has no option for another.
const UDADDY_PORT: u16 = 7174;
const MIGRATION: Pair = ("ucmatose -m -p PORT", "ucmatose -m -p PORT -s HOST", "return status 0");
const XRC: Pair =
    ("rdma_xserver -c x -p PORT", "rdma_xclient -c x -p PORT -s HOST", "rdma_xclient: end 0");
const IPV6: Pair =
    ("rping -s -C 1 -p PORT -a ::", "rping -c -V -v -C 1 -p PORT -a ::1", "ping-0: ABCD");

/// A port that no other test has, below those that are handed out for port zero.
fn new_port() -> u16 {
    static NEXT: AtomicU16 = AtomicU16::new(0);
    10_000 + (std::process::id() % 300) as u16 * 64 + NEXT.fetch_add(1, Relaxed)
}

/// Connecting to find out would use up the one client that a server accepts.
fn is_listening(side: Side, server: &str, port: u16) -> bool {
    let table = |name| fs::read_to_string(format!("/proc/thread-self/net/{name}")).unwrap();
    if server.starts_with("fi_pingpong") {
        // It meets its client over TCP first.
        table("tcp").contains(&format!(":{port:04X} 00000000:0000 0A"))
    } else if side.is_soft() {
        let is_it =
            |line: &str| line.contains("@verbring-listen-") && line.contains(&format!("-{port}-"));
        table("unix").lines().any(is_it)
    } else {
        let ids = run(Command::new("rdma").args(["resource", "show", "cm_id"])).success();
        ids.lines().any(|line| line.contains("LISTEN") && line.contains(&format!(":{port} ")))
    }
}

/// `release` is the prefix of another rdma-core than Debian's.
fn command(side: Side, line: &str, port: u16, release: Option<&PathBuf>) -> Command {
    let host = if side.is_soft() { "127.0.0.1" } else { LAB_ADDRESS };
    let line = line.replace("PORT", &port.to_string()).replace("HOST", host);
    let mut command = side.command();
    if let Some(prefix) = release {
        let path = format!("{}:{}", prefix.join("bin").display(), env::var("PATH").unwrap());
        command.env("PATH", path).env("LD_LIBRARY_PATH", prefix.join("lib"));
    }
    command.args(line.split_whitespace());
    command
}

fn can_run((server, client, _): Pair) -> bool {
    has_kvm() && has_programs(&[server, client].map(|line| line.split(' ').next().unwrap()))
}

/// perftest lets its client race the server's second `rdma_listen`, and crashes if a real adapter
/// then rejects that.
fn has_overtaken_its_server(client: &Finished) -> bool {
    client.stderr.contains("Event: RDMA_CM_EVENT_REJECTED; error: 8")
}

/// The rping of release 65 polls its blocking channel on one thread, and destroys its identifier on
/// another. That discards a waiting event, as on Linux. If the server's answer to the disconnect has
/// just ended the poll, the client then waits for the event for ever, after its server has ended.
fn has_lost_its_last_event(client: &mut Running, server: &mut Running) -> bool {
    !client.ends_within(Duration::from_secs(10))
        && server.ends_within(Duration::ZERO)
        && server.stderr().contains("server DISCONNECT EVENT")
        && client.stderr().is_empty()
}

fn passes(pair @ (server, client, report): Pair, sides: [Side; 2], release: Option<&PathBuf>) {
    let may_overtake = pair == WRITE_BW && !sides[0].is_soft();
    let may_lose_an_event = pair == RPING && release.is_some();
    let attempts = if may_overtake || may_lose_an_event { 4 } else { 1 };
    for attempt in 1..=attempts {
        let port = if pair == UDADDY { UDADDY_PORT } else { new_port() };
        let mut serving = Running::start(&mut command(sides[0], server, port, release));
        serving.wait_until("a listener", |_| is_listening(sides[0], server, port).then_some(()));
        let mut calling = Running::start(&mut command(sides[1], client, port, release));
        let may_retry = attempt < attempts;
        if may_retry && may_lose_an_event && has_lost_its_last_event(&mut calling, &mut serving) {
            serving.finish().success();
            continue;
        }
        let end = calling.finish();
        if may_retry && may_overtake && has_overtaken_its_server(&end) {
            continue;
        }
        let printed = Vec::from_iter(end.success().split_whitespace()).join(" ");
        assert!(printed.contains(report), "{printed}");
        serving.finish().success();
        return;
    }
}

fn between_guests(pair: Pair, side: Side, release: Option<&str>) {
    let prefix = release.map(conda_prefix);
    if prefix == Some(None) || !can_run(pair) {
        return;
    }
    let test = move || passes(pair, [side; 2], prefix.flatten().as_ref());
    // libfabric ignores the loopback interface, and two of udaddy would want the same port.
    let needs_a_network = pair.0.starts_with("fi_pingpong") || pair == UDADDY;
    if needs_a_network { in_own_network(test) } else { test() }
}

fn with_a_native_peer(pair: Pair) {
    if is_in_lab() && can_run(pair) {
        let _turn = turn_in_lab();
        passes(pair, [Side::Guest, Side::Native], None);
        passes(pair, [Side::Native, Side::Guest], None);
    }
}

macro_rules! tests {
    ($module:ident, $run:expr, $($name:ident: $pair:ident)*) => {
        mod $module {$(
            #[test]
            fn $name() {
                use super::*;
                $run($pair)
            }
        )*}
    };
}

tests!(rdma_core_44, |pair| between_guests(pair, Side::Soft, None),
    rping: RPING ucmatose: UCMATOSE rdma_server: RDMA_SERVER rstream: RSTREAM write_bw: WRITE_BW
    fabric_msg: FABRIC_MSG fabric_rxm: FABRIC_RXM fio: FIO udaddy: UDADDY migration: MIGRATION
    xrc: XRC ipv6: IPV6
);
// conda-forge has no perftest and no fio, so Debian's load its libraries.
tests!(rdma_core_65, |pair| between_guests(pair, Side::Soft, Some("mpich-5")),
    rping: RPING ucmatose: UCMATOSE rdma_server: RDMA_SERVER rstream: RSTREAM write_bw: WRITE_BW
    fabric_msg: FABRIC_MSG fabric_rxm: FABRIC_RXM fio: FIO udaddy: UDADDY
);
tests!(on_the_ethernet_port, |pair| between_guests(pair, Side::SoftEthernet, None),
    rping: RPING rstream: RSTREAM write_bw: WRITE_BW fabric_msg: FABRIC_MSG udaddy: UDADDY
);
tests!(on_soft_roce, with_a_native_peer,
    rping: RPING ucmatose: UCMATOSE rdma_server: RDMA_SERVER rstream: RSTREAM write_bw: WRITE_BW
    fabric_msg: FABRIC_MSG fio: FIO udaddy: UDADDY
);

/// Datagram rsockets send along a resolved route, with no handshake that could correct it.
#[test]
fn datagram_sockets_find_the_guest_that_has_the_port() {
    if !can_run(("udpong", "udpong", "")) {
        return;
    }
    let port = new_port();
    let mut server = Running::start(&mut command(Side::Soft, "udpong -b HOST -p PORT", port, None));
    let is_bound =
        || fs::read_to_string("/proc/net/udp").unwrap().contains(&format!(":{port:04X} "));
    server.wait_until("a socket", |_| is_bound().then_some(()));
    let printed = run(&mut command(Side::Soft, "udpong -s HOST -p PORT -C 20 -S 100", port, None));
    let printed = Vec::from_iter(printed.success().split_whitespace()).join(" ");
    assert!(printed.contains("custom 100 20 "), "{printed}");
}

#[test]
fn a_group_reaches_its_member() {
    if !can_run(("mckey", "mckey", "")) {
        return;
    }
    for side in [Side::Soft, Side::SoftEthernet] {
        let line = format!("mckey -b HOST -m 239.7.{}.1", std::process::id() % 256);
        // The sender waits three seconds after joining, and the member ends when it has every datagram.
        let member = Running::start(&mut command(side, &line, 0, None));
        run(command(side, &line, 0, None).arg("-s")).success();
        assert!(member.finish().success().contains("data transfers complete"));
    }
}
