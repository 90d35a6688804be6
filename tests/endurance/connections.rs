//! Connections by address, many at once and many in turn.

use std::fs;
use std::net::Ipv4Addr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use verbring_guest::{Connection, Device, Error, Listener, Options};
use verbring_host::{Config, Limit};
use verbring_inproc::Machine;
use verbring_soft_hca::SoftHca;

use crate::leaks::expect_flat;

const AT_ONCE: usize = 1000;

/// A guest that would run out of identifiers if it lost one in each round.
fn guest(identifiers: usize) -> Device {
    let mut config = Config::default();
    config.limits[Limit::CmIdentifiers] = identifiers as u64 + 1;
    let machine = Machine::new(Arc::new(SoftHca::new().unwrap()), config).unwrap();
    Device::connect(machine, Options::default()).unwrap()
}

type Handshake<'a> = Pin<Box<dyn Future<Output = Result<Connection, Error>> + 'a>>;

/// Makes `count` connections at once, passes a message over each, and ends them from both sides.
fn meet(server: &Device, listener: &Listener, client: &Device, count: usize) {
    let mut handshakes: Vec<Handshake> = Vec::new();
    for _ in 0..count {
        let address = listener.local_address();
        handshakes.push(Box::pin(Connection::connect(client.queue_pair(1).unwrap(), address)));
        handshakes.push(Box::pin(listener.accept(server.queue_pair(1).unwrap())));
    }
    let mut ends = Vec::new();
    while !handshakes.is_empty() {
        handshakes.retain_mut(|next| {
            match next.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
                Poll::Ready(end) => {
                    ends.push(end.unwrap());
                    false
                }
                Poll::Pending => true,
            }
        });
    }
    let (mut accepted, mut made): (Vec<_>, Vec<_>) =
        ends.into_iter().partition(|end| end.local_address() == listener.local_address());
    accepted.sort_by_key(Connection::peer_address);
    made.sort_by_key(Connection::local_address);
    for (index, (accepted, made)) in accepted.into_iter().zip(made).enumerate() {
        let incoming = accepted.receive(server.buffer(8).unwrap(), ..);
        let mut message = client.buffer(8).unwrap();
        message.copy_from_slice(&index.to_ne_bytes());
        let _sending = made.send(message, ..);
        assert_eq!(server.block_on(incoming).1[..], index.to_ne_bytes());
        let [first, second] = if index % 2 == 0 { [accepted, made] } else { [made, accepted] };
        drop(first);
        server.block_on(second.disconnected()).unwrap();
    }
}

fn expect_no_leak(at_once: usize, warm_up: u64, rounds: u64) {
    let (server, client) = (guest(at_once), guest(at_once));
    let listener = server.listen((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
    expect_flat(warm_up, rounds, |_| meet(&server, &listener, &client, at_once), || ());
    // Each accepted socket bears the listener's name.
    let name = format!("-106-{}-", listener.local_address().port());
    drop(listener);
    assert!(!fs::read_to_string("/proc/net/unix").unwrap().contains(&name));
}

pub fn in_turn(count: u64) {
    expect_no_leak(1, 1000, count);
}

pub fn at_once(rounds: u64) {
    // The runner does this for its guest.
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    expect_no_leak(AT_ONCE, 3, rounds);
}
