//! Peers that stop, die or lose their memory, and what becomes of the others.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;
use std::{env, io, iter, thread};

use rustix::process::{
    Pid, Resource, Rlimit, Signal, WaitOptions, kill_process, setrlimit, waitpid,
};
use verbring_fixture::{End, Guest, PREFIX, Setup, Span, Wr, pattern, wait_for};
use verbring_guest::verbs::ibv_ah_attr;
use verbring_guest::verbs::qp_state::{ERR, RTS};
use verbring_guest::verbs::qp_type::{RC, UD};
use verbring_guest::verbs::wc_status::{
    LOC_PROT_ERR, REM_ACCESS_ERR, REM_OP_ERR, RETRY_EXC_ERR, SUCCESS,
};
use verbring_guest::{Errno, Transport};
use verbring_host::hca::Extent;
use verbring_host::{Config, Pin, Pinner};
use verbring_soft_hca::SoftHca;
use verbring_testing::{Running, has_namespaces};
use vm_memory::{FileOffset, MmapRegion};

tests![
    a_stopped_writer_holds_no_verb_up_and_writes_nothing_afterwards,
    a_stopped_writer_goes_on_if_its_key_still_holds,
    a_receiver_that_stops_in_a_copy_holds_no_verb_up,
    a_send_to_a_stopped_peer_waits_for_it,
    datagrams_to_a_stopped_peer_do_not_block_those_to_others,
    a_file_that_may_shrink_carries_every_request,
    a_file_that_has_shrunk_fails_the_request,
    a_dead_peers_memory_is_freed_without_a_request,
    a_peer_without_descriptors_still_writes,
    a_peer_in_another_namespace_is_told_so,
];

pub const ROLE: &str = "--harmed";
/// Long enough that a peer that copies this again and again is stopped within a copy.
const LARGE: usize = 8 << 20;
const DEPTH: u64 = 64;

fn start_end(kind: u32) -> End {
    let (guest, _) = Guest::soft(1, Transport::Ring);
    End::new(&Arc::new(guest), Setup { memory: LARGE, ..Setup::of(kind) })
}

/// The other process. It reads the type of its queue pair, its peer, and then commands.
pub fn peer() {
    tracing_subscriber::fmt().with_writer(io::stdout).init();
    let mut lines = io::stdin().lines().map(Result::unwrap);
    let end = start_end(lines.next().unwrap().parse().unwrap());
    let (whole, remote) = (end.at(0..LARGE), end.connect_elsewhere(&lines.next().unwrap()));
    println!("at {}", end.describe());
    for command in lines {
        match &*command {
            "flood" => {
                whole.fill(1);
                (0..DEPTH).for_each(|id| end.post([Wr::write(id, [whole], remote)]));
                let failure = (0..DEPTH).map(|_| end.sends.take().status).find(|its| *its != 0);
                println!("status {}", failure.unwrap_or(SUCCESS));
            }
            "receive" => {
                (0..DEPTH).for_each(|id| end.receive(id, [whole]));
                println!("ready now");
            }
            "write" => {
                end.post([Wr::write(1, [end.slot(0)], remote)]);
                println!("status {}", end.sends.take().status);
            }
            "squander" => {
                setrlimit(Resource::Nofile, Rlimit { current: Some(64), maximum: Some(64) })
                    .unwrap();
                iter::from_fn(|| File::open("/dev/null").ok()).for_each(std::mem::forget);
            }
            other => panic!("{other:?}"),
        }
    }
}

struct Peer {
    process: Running,
    /// What [`End::describe`] said there.
    description: String,
}

impl Peer {
    /// Starts a peer of `end`, under the command `wrapper` if that is not empty.
    fn start(end: &End, wrapper: &[&str]) -> Self {
        let own = env::current_exe().unwrap();
        let mut words = wrapper.iter().copied().chain([own.to_str().unwrap(), ROLE]);
        let mut command = Command::new(words.next().unwrap());
        let mut process = Running::start(command.args(words).stdin(Stdio::piped()));
        process.say(&end.setup.kind.to_string());
        process.say(&end.describe());
        Self { description: process.wait_for_line("at "), process }
    }

    /// An end, its peer and that peer's memory.
    fn connected() -> (End, Self, Span<'static>) {
        let end = start_end(RC);
        let peer = Self::start(&end, &[]);
        let memory = end.connect_elsewhere(&peer.description);
        (end, peer, memory)
    }

    fn pid(&mut self) -> Pid {
        Pid::from_child(self.process.child())
    }

    fn stop(&mut self) {
        kill_process(self.pid(), Signal::STOP).unwrap();
        waitpid(Some(self.pid()), WaitOptions::UNTRACED).unwrap();
    }

    fn go_on(&mut self) {
        kill_process(self.pid(), Signal::CONT).unwrap();
    }

    fn status(&mut self) -> u32 {
        self.process.wait_for_line("status ").parse().unwrap()
    }

    fn expect_warning(&mut self, words: &str) {
        self.process.wait_until(words, |peer| peer.stdout().contains(words).then_some(()));
    }
}

fn with_stopped_writer() -> (End, Peer) {
    let (end, mut peer, _) = Peer::connected();
    peer.process.say("flood");
    wait_for("the first write", || (end.slot(0).word() != 0).then_some(()));
    peer.stop();
    (end, peer)
}

/// Fails unless the guest of `end` can still talk to a third.
fn expect_traffic_with_another(end: &End) {
    let (own, other) = (end.cousin(RC), start_end(RC));
    End::join(&own, &other);
    own.receive(1, []);
    other.post([Wr::send(2, [])]);
    other.sends.expect(2, SUCCESS);
    own.receives.expect(1, SUCCESS);
}

fn a_stopped_writer_holds_no_verb_up_and_writes_nothing_afterwards() {
    type Revocation = fn(&End);
    let revocations: [(Revocation, u32); 2] = [
        (|end| end.enter(ERR), RETRY_EXC_ERR),
        (|end| end.region.destroy().unwrap(), REM_ACCESS_ERR),
    ];
    for (revoke, status) in revocations {
        let (end, mut peer) = with_stopped_writer();
        revoke(&end);
        end.at(0..LARGE).set(&vec![0; LARGE]);
        expect_traffic_with_another(&end);
        peer.go_on();
        let found = peer.status();
        // On a busy machine the peer may have been done before it was stopped.
        assert!([status, SUCCESS].contains(&found), "{found}");
        end.at(0..LARGE).expect_untouched();
    }
}

fn a_stopped_writer_goes_on_if_its_key_still_holds() {
    let (end, mut peer) = with_stopped_writer();
    end.register(0..8, 0).destroy().unwrap();
    peer.go_on();
    assert_eq!(peer.status(), SUCCESS);
    end.at(0..LARGE).expect(&pattern(1, LARGE));
}

fn a_receiver_that_stops_in_a_copy_holds_no_verb_up() {
    let (end, mut peer, _) = Peer::connected();
    peer.process.say("receive");
    peer.process.wait_for_line("ready ");
    (0..DEPTH).for_each(|id| end.post([Wr::send(id, [end.at(0..LARGE)])]));
    thread::sleep(Duration::from_millis(10));
    peer.stop();
    end.register(0..8, 0).destroy().unwrap();
    expect_traffic_with_another(&end);
    peer.go_on();
    end.sends.expect_all(0..DEPTH, SUCCESS);
}

fn a_send_to_a_stopped_peer_waits_for_it() {
    let (end, mut peer, _) = Peer::connected();
    peer.process.say("receive");
    peer.process.wait_for_line("ready ");
    peer.stop();
    end.post([Wr::send(1, [end.slot(0)]), Wr::send(2, [end.at(0..100_000)])]);
    // Many times as long as all its retries would take.
    thread::sleep(Duration::from_millis(200));
    end.expect_no_completion();
    expect_traffic_with_another(&end);
    peer.go_on();
    end.sends.expect_all([1, 2], SUCCESS);
}

fn datagrams_to_a_stopped_peer_do_not_block_those_to_others() {
    let (end, healthy) = (start_end(UD), start_end(UD));
    End::join(&end, &healthy);
    let mut peer = Peer::start(&end, &[]);
    let [dlid, qp] = [0, 1].map(|at| peer.description.split(' ').nth(at).unwrap().parse().unwrap());
    let stopped = end.path(&ibv_ah_attr { dlid: dlid as u16, ..end.port_address() }, qp);
    peer.stop();
    for id in 0..200 {
        end.post([Wr::send(id, [end.at(0..4096)]).along(&stopped)]);
        end.sends.expect(id, SUCCESS);
    }
    healthy.receive(1, [healthy.at(0..PREFIX)]);
    end.post([Wr::send(2, []).along(&end.path_to(&healthy))]);
    healthy.receives.expect(1, SUCCESS);
}

/// Has every region lie in one file.
struct InFile(Arc<MmapRegion>);

impl Pinner for InFile {
    fn pin(&self, _: u64, len: u64, _: bool) -> Result<Pin, Errno> {
        Ok(Pin::new(Vec::from_iter(Extent::new(self.0.clone(), 0, len as usize)), ()))
    }
}

/// An ordinary end, a peer whose memory is a file, and that file.
fn pair_with_file() -> (End, End, File) {
    let (file, setup) = (tempfile::tempfile().unwrap(), Setup::default());
    file.set_len(setup.memory as u64).unwrap();
    let place = FileOffset::new(file.try_clone().unwrap(), 0);
    let mut config = Config::default();
    config.pinner =
        Some(Arc::new(InFile(MmapRegion::from_file(place, setup.memory).unwrap().into())));
    let (guest, _) = Guest::configured(SoftHca::new().unwrap(), config, Transport::Ring);
    let (plain, filed) = (start_end(RC), End::new(&Arc::new(guest), setup));
    End::join(&plain, &filed);
    (plain, filed, file)
}

fn a_file_that_may_shrink_carries_every_request() {
    let (plain, filed, file) = pair_with_file();
    for len in [1, 8, 300, 20_000] {
        let (sent, back) = (plain.at(0..len).fill(len as u64), plain.at(30_000..30_000 + len));
        let (first, second) = (filed.at(0..len), filed.at(30_000..30_000 + len));
        filed.receive(1, [second]);
        plain.post([Wr::write(2, [plain.at(0..len)], first), Wr::read(3, [back], first)]);
        plain.post([Wr::send(4, [back])]);
        plain.sends.expect_all(2..=4, SUCCESS);
        filed.receives.expect(1, SUCCESS);
        let mut stored = vec![0; len];
        file.read_exact_at(&mut stored, 30_000).unwrap();
        assert_eq!(stored, sent);
    }
    file.write_all_at(&5_u64.to_ne_bytes(), 0).unwrap();
    plain.post([0, 1].map(|id| Wr::fetch_add(id, plain.slot(id), filed.slot(0), 2)));
    plain.sends.expect_all([0, 1], SUCCESS);
    assert_eq!([plain.slot(0).word(), plain.slot(1).word()], [5, 7]);
}

fn a_file_that_has_shrunk_fails_the_request() {
    type Request = for<'a> fn(&'a End, &End) -> Wr<'a>;
    let write: Request = |own, peer| Wr::write(1, [own.at(0..64)], peer.slot(0));
    let read: Request = |own, peer| Wr::read(1, [own.at(0..64)], peer.slot(0));
    let add: Request = |own, peer| Wr::fetch_add(1, own.slot(0), peer.slot(0), 1);
    let short: Request = |own, _| Wr::send(1, [own.at(0..64)]);
    let long: Request = |own, _| Wr::send(1, [own.at(0..20_000)]);
    let remote = [REM_ACCESS_ERR, REM_ACCESS_ERR, REM_ACCESS_ERR, REM_OP_ERR, REM_OP_ERR];
    for (request, remote) in [write, read, add, short, long].into_iter().zip(remote) {
        for owner_asks in [false, true] {
            let (plain, filed, file) = pair_with_file();
            // From here on the other adapter has the file mapped.
            plain.post([write(&plain, &filed)]);
            plain.sends.expect(1, SUCCESS);
            file.set_len(0).unwrap();
            let (own, peer) = if owner_asks { (&filed, &plain) } else { (&plain, &filed) };
            peer.receive(2, [peer.at(0..20_000)]);
            own.post([request(own, peer)]);
            own.sends.expect(1, if owner_asks { LOC_PROT_ERR } else { remote });
            assert!(!owner_asks || plain.state() == RTS);
        }
    }
}

fn a_dead_peers_memory_is_freed_without_a_request() {
    let (end, mut peer, memory) = Peer::connected();
    let folder = fs::read_dir(format!("/proc/{}/fd", peer.pid().as_raw_nonzero())).unwrap();
    let is_ram = |path: &_| fs::read_link(path).unwrap().to_string_lossy().contains("verbring-ram");
    let ram =
        folder.map(|entry| entry.unwrap().path()).find(|path: &std::path::PathBuf| is_ram(path));
    let inode = fs::metadata(ram.unwrap()).unwrap().ino().to_string();
    let is_mapped = || {
        let is_its = |line: &str| line.split_whitespace().nth(4) == Some(&inode);
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        maps.lines().any(|line| line.contains("verbring-ram") && is_its(line))
    };
    end.post([Wr::write(1, [end.slot(0)], memory)]);
    end.sends.expect(1, SUCCESS);
    assert!(is_mapped());
    drop(peer);
    wait_for("the mapping to go", || {
        thread::sleep(Duration::from_millis(10));
        (!is_mapped()).then_some(())
    });
}

fn a_peer_without_descriptors_still_writes() {
    let (end, mut peer, _) = Peer::connected();
    peer.process.say("squander");
    peer.process.say("write");
    assert_eq!((peer.status(), end.state()), (SUCCESS, RTS));
}

fn a_peer_in_another_namespace_is_told_so() {
    if !has_namespaces() {
        return;
    }
    let cases: [(&[&str], &str); 2] = [
        (&["unshare", "--pid", "--kill-child"], "it is in another PID namespace"),
        (&["unshare", "--net"], "another user, network namespace or machine"),
    ];
    for (wrapper, words) in cases {
        let end = start_end(RC);
        let mut peer = Peer::start(&end, wrapper);
        peer.expect_warning(words);
        let memory = end.connect_elsewhere(&peer.description);
        end.post([Wr::write(1, [end.slot(0)], memory)]);
        end.sends.expect(1, RETRY_EXC_ERR);
    }
}
