//! Adapters in separate processes. This binary runs itself as the peer.

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::{env, io};

use verbring_fixture::{End, Guest, Setup, Span, Wr, pattern};
use verbring_guest::Transport;
use verbring_guest::verbs::qp_state::ERR;
use verbring_guest::verbs::wc_status::{RETRY_EXC_ERR, SUCCESS, WR_FLUSH_ERR};
use verbring_testing::{Running, is_root};

tests![
    sends_of_every_size_go_there_and_back,
    writes_and_reads_of_every_size_need_no_call_by_the_peer,
    a_send_that_waits_for_a_killed_peer_fails,
    requests_to_a_killed_peer_fail,
    another_users_adapter_is_out_of_reach,
];

pub const PEER_ROLE: &str = "--peer";
pub const STRANGER_ROLE: &str = "--stranger";
const SIZES: [usize; 8] = [1, 8, 256, 257, 4096, 100_001, 1 << 20, LARGEST];
const LARGEST: usize = 4 << 20;

fn start_end(transport: Transport) -> End {
    let (guest, _) = Guest::soft(1, transport);
    End::new(&Arc::new(guest), Setup { memory: 2 * LARGEST, ..Setup::default() })
}

/// The other process. It sends a message back for each line that it reads.
pub fn peer() {
    let (end, mut lines) = (start_end(Transport::Ring), io::stdin().lines().map(Result::unwrap));
    end.connect_elsewhere(&lines.next().unwrap());
    println!("at {}", end.describe());
    for _ in lines {
        end.receive(1, [end.at(0..LARGEST)]);
        let len = end.receives.expect(1, SUCCESS).byte_len as usize;
        end.post([Wr::send(2, [end.at(0..len)])]);
        end.sends.expect(2, SUCCESS);
    }
}

/// Runs `test` on each transport, with an end, its peer's process and that process's memory.
fn with_peer(test: impl Fn(&End, &mut Running, Span)) {
    for transport in [Transport::Ring, Transport::Exit] {
        let end = start_end(transport);
        let mut command = Command::new(env::current_exe().unwrap());
        let mut peer = Running::start(command.arg(PEER_ROLE).stdin(Stdio::piped()));
        peer.say(&end.describe());
        let memory = end.connect_elsewhere(&peer.wait_for_line("at "));
        test(&end, &mut peer, memory);
    }
}

fn echo(end: &End, peer: &mut Running, len: usize) {
    let sent = end.at(0..len).fill(len as u64);
    peer.say("echo");
    end.receive(1, [end.at(LARGEST..2 * LARGEST)]);
    end.post([Wr::send(2, [end.at(0..len)])]);
    end.sends.expect(2, SUCCESS);
    assert_eq!(end.receives.expect(1, SUCCESS).byte_len as usize, len);
    end.at(LARGEST..LARGEST + len).expect(&sent);
}

fn kill(peer: &mut Running) {
    peer.child().kill().unwrap();
    peer.child().wait().unwrap();
}

fn sends_of_every_size_go_there_and_back() {
    with_peer(|end, peer, _| SIZES.into_iter().for_each(|len| echo(end, peer, len)));
}

fn writes_and_reads_of_every_size_need_no_call_by_the_peer() {
    with_peer(|end, _, memory| {
        for (id, len) in (0..).zip(SIZES) {
            let (out, back) = (end.at(0..len), end.at(LARGEST..LARGEST + len));
            out.fill(id);
            end.post([Wr::write(id, [out], memory).unsignalled(), Wr::read(id, [back], memory)]);
            end.sends.expect(id, SUCCESS);
            back.expect(&pattern(id, len));
        }
    });
}

fn a_send_that_waits_for_a_killed_peer_fails() {
    with_peer(|end, peer, _| {
        echo(end, peer, 8);
        end.receive(3, []);
        end.post([Wr::send(1, [end.at(0..5000)]), Wr::send(2, [])]);
        end.expect_no_completion();
        kill(peer);
        end.sends.expect(1, RETRY_EXC_ERR);
        end.sends.expect(2, WR_FLUSH_ERR);
        end.receives.expect(3, WR_FLUSH_ERR);
    });
}

fn requests_to_a_killed_peer_fail() {
    let requests: [for<'a> fn(Span<'a>, Span) -> Wr<'a>; 3] = [
        |own, _| Wr::send(1, [own]),
        |own, remote| Wr::write(1, [own], remote),
        |own, remote| Wr::read(1, [own], remote),
    ];
    for request in requests {
        with_peer(|end, peer, memory| {
            // The peer's memory is mapped here, and it was alive a moment ago.
            end.post([Wr::write(1, [end.slot(0)], memory)]);
            end.sends.expect(1, SUCCESS);
            kill(peer);
            end.post([request(end.slot(0), memory)]);
            end.sends.expect(1, RETRY_EXC_ERR);
            assert_eq!(end.state(), ERR);
        });
    }
}

fn another_users_adapter_is_out_of_reach() {
    const NOBODY: u32 = 65534;
    if !is_root() {
        return;
    }
    // By this name the other user needs no right to the folders that the program lies in.
    let (end, mut command) = (start_end(Transport::Ring), Command::new("/proc/self/exe"));
    let mut peer = Running::start(command.arg(STRANGER_ROLE).uid(NOBODY).stdin(Stdio::piped()));
    let memory = end.connect_elsewhere(&peer.wait_for_line("at "));
    peer.say(&end.describe());
    assert_eq!(peer.wait_for_line("status "), RETRY_EXC_ERR.to_string());
    end.slot(0).expect_untouched();
    end.post([Wr::read(1, [end.slot(0)], memory)]);
    end.sends.expect(1, RETRY_EXC_ERR);
}

/// Another user's process, which tries one write.
pub fn stranger() {
    let (end, mut lines) = (start_end(Transport::Ring), io::stdin().lines().map(Result::unwrap));
    println!("at {}", end.describe());
    let memory = end.connect_elsewhere(&lines.next().unwrap());
    end.slot(0).fill(1);
    end.post([Wr::write(1, [end.slot(0)], memory)]);
    println!("status {}", end.sends.take().status);
    lines.next();
}
