//! Two guests that meet by socket address, in the safe interface.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Wake, Waker};

use futures_lite::future::{block_on, zip};
use rustix::event::{EventfdFlags, eventfd};
use verbring_guest::{Buffer, Connection, Device, Errno, Error, Listener, Options, Transport};
use verbring_host::{Config, Vmm};
use verbring_inproc::Machine;
use verbring_soft_hca::SoftHca;
use verbring_testing::with_time_limit;

const ANY_PORT: (Ipv4Addr, u16) = (Ipv4Addr::LOCALHOST, 0);

fn guest_with(config: Config, transport: Transport) -> Device {
    let mut options = Options::default();
    options.transport = transport;
    let machine = Machine::new(Arc::new(SoftHca::new().unwrap()), config).unwrap();
    Device::connect(machine, options).unwrap()
}

fn guest() -> Device {
    guest_with(Config::default(), Transport::Ring)
}

fn filled(guest: &Device, content: &[u8]) -> Buffer {
    let mut buffer = guest.buffer(content.len()).unwrap();
    buffer.copy_from_slice(content);
    buffer
}

fn dial(client: &Device, address: SocketAddr) -> impl Future<Output = Result<Connection, Error>> {
    Connection::connect(client.queue_pair(4).unwrap(), address)
}

/// The server's end and the client's.
fn meet(server: &Device, listener: &Listener, client: &Device) -> (Connection, Connection) {
    let accepting = listener.accept(server.queue_pair(4).unwrap());
    let (accepted, made) = block_on(zip(accepting, dial(client, listener.local_address())));
    (accepted.unwrap(), made.unwrap())
}

#[test]
fn guests_meet_by_address_and_use_each_others_memory() {
    with_time_limit(|| {
        let addresses = [ANY_PORT.into(), SocketAddr::from((Ipv6Addr::LOCALHOST, 0))];
        for (transport, address) in [Transport::Ring, Transport::Exit].into_iter().zip(addresses) {
            let [server, client] = [(); 2].map(|()| guest_with(Config::default(), transport));
            let listener = server.listen(address).unwrap();
            let (accepted, made) = meet(&server, &listener, &client);
            assert_eq!(made.peer_address(), listener.local_address());
            assert_eq!(made.peer_address(), accepted.local_address());
            assert_eq!(made.local_address(), accepted.peer_address());
            assert_ne!(made.local_address().port(), 0);

            let exposed = server.expose(filled(&server, b"01234567")).unwrap();
            let incoming = made.receive(client.buffer(12).unwrap(), ..);
            let place = filled(&server, &exposed.remote().to_bytes());
            let ((sent, _), (_, place)) = block_on(zip(accepted.send(place, ..), incoming));
            assert_eq!(sent, Ok(12));
            let remote = place[..].try_into().unwrap();
            let (read, copy) = block_on(made.read(client.buffer(8).unwrap(), .., remote));
            assert_eq!((read, &copy[..]), (Ok(8), &b"01234567"[..]));
        }
    });
}

#[test]
fn each_failure_has_its_error() {
    with_time_limit(|| {
        let (server, client) = (guest(), guest());
        let listener = server.listen(ANY_PORT.into()).unwrap();
        let address = listener.local_address();
        assert_eq!(client.listen(address).err(), Some(Error::Refused(Errno::EADDRINUSE)));
        let elsewhere = (Ipv4Addr::new(203, 0, 113, 77), address.port()).into();
        assert_eq!(client.listen(elsewhere).err(), Some(Error::Refused(Errno::EADDRNOTAVAIL)));
        assert_eq!(block_on(dial(&client, elsewhere)).err(), Some(Error::NoRoute));

        let refusing = async { drop(listener.request().await.unwrap()) };
        assert_eq!(block_on(zip(refusing, dial(&client, address))).1.err(), Some(Error::Rejected));
        drop(listener);
        assert_eq!(block_on(dial(&client, address)).err(), Some(Error::Rejected));
        assert_eq!(client.listen(address).map(|new| new.local_address()), Ok(address));
    });
}

#[test]
fn a_client_that_gave_up_is_skipped() {
    with_time_limit(|| {
        let (server, client) = (guest(), guest());
        let listener = server.listen(ANY_PORT.into()).unwrap();
        let mut idle = Context::from_waker(Waker::noop());
        assert!(pin!(dial(&client, listener.local_address())).poll(&mut idle).is_pending());
        let (accepted, made) = meet(&server, &listener, &client);
        assert_eq!(accepted.peer_address(), made.local_address());
    });
}

#[test]
fn what_arrived_before_a_disconnect_counts_and_the_rest_is_flushed() {
    with_time_limit(|| {
        let (server, client) = (guest(), guest());
        let listener = server.listen(ANY_PORT.into()).unwrap();
        for _ in 0..200 {
            let (accepted, made) = meet(&server, &listener, &client);
            let incoming = accepted.receive(server.buffer(4).unwrap(), ..);
            let unanswered = made.receive(client.buffer(4).unwrap(), ..);
            let sending = made.send(filled(&client, b"last"), ..);
            assert_eq!(block_on(incoming).0, Ok(4));
            drop(accepted);
            assert_eq!(block_on(made.disconnected()), Ok(()));
            assert_eq!((block_on(sending).0, block_on(unanswered).0), (Ok(4), Err(Error::Flushed)));
        }
    });
}

#[test]
fn a_receive_alone_learns_that_its_peer_has_gone() {
    with_time_limit(|| {
        let (server, client) = (guest(), guest());
        let (accepted, made) = meet(&server, &server.listen(ANY_PORT.into()).unwrap(), &client);
        let incoming = accepted.receive(server.buffer(4).unwrap(), ..);
        drop(made);
        assert_eq!(block_on(incoming).0, Err(Error::Flushed));
    });
}

#[test]
fn a_queue_pair_of_another_device_is_refused() {
    with_time_limit(|| {
        let (server, client) = (guest(), guest());
        let listener = server.listen(ANY_PORT.into()).unwrap();
        let (foreign, refusal) = (|| client.queue_pair(1).unwrap(), Error::Refused(Errno::EINVAL));
        assert_eq!(block_on(listener.accept(foreign())).err(), Some(refusal));
        let accepting = async { listener.request().await?.accept(foreign()).await };
        let (accepted, made) = block_on(zip(accepting, dial(&client, listener.local_address())));
        assert_eq!((accepted.err(), made.err()), (Some(refusal), Some(Error::Rejected)));
    });
}

#[test]
fn one_interrupt_takes_a_bounded_number_of_events() {
    with_time_limit(|| {
        let machine = Machine::new(Arc::new(SoftHca::new().unwrap()), Config::default()).unwrap();
        let (server, client) =
            (Device::connect(machine.clone(), Options::default()).unwrap(), guest());
        let listener = server.listen(ANY_PORT.into()).unwrap();
        let mut calls =
            Vec::from_iter((0..100).map(|_| Box::pin(dial(&client, listener.local_address()))));
        for call in &mut calls {
            assert!(call.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
        }
        let before = machine.stats().verbs["cm_command"];
        server.handle_interrupt().unwrap();
        assert_eq!(machine.stats().verbs["cm_command"] - before, 64);
    });
}

/// Its one interrupt is an eventfd, and it counts wake-ups.
struct Sleeper(OwnedFd, AtomicUsize);

impl Vmm for Sleeper {
    fn open_descriptor(&self, _: i32) -> io::Result<OwnedFd> {
        self.0.try_clone()
    }
}

impl Wake for Sleeper {
    fn wake(self: Arc<Self>) {
        self.1.fetch_add(1, Relaxed);
    }
}

#[test]
fn a_listener_sleeps_until_its_interrupt() {
    with_time_limit(|| {
        let line = eventfd(0, EventfdFlags::CLOEXEC).unwrap();
        let sleeper = Arc::new(Sleeper(line.try_clone().unwrap(), AtomicUsize::new(0)));
        let (mut config, waker) = (Config::default(), Waker::from(sleeper.clone()));
        config.vmm = sleeper.clone();
        let (server, client) = (guest_with(config, Transport::Ring), guest());
        server.use_interrupt(5).unwrap();
        let listener = server.listen(ANY_PORT.into()).unwrap();
        let (mut request, mut context) = (pin!(listener.request()), Context::from_waker(&waker));
        assert!(request.as_mut().poll(&mut context).is_pending());

        let mut dialling = pin!(dial(&client, listener.local_address()));
        assert!(dialling.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
        let (mut line, mut count) = (File::from(line), [0; 8]);
        line.read_exact(&mut count).unwrap();
        assert_eq!(sleeper.1.load(Relaxed), 0);
        server.handle_interrupt().unwrap();
        assert_eq!(sleeper.1.load(Relaxed), 1);

        // Completions signal the same line, and looking for events must not swallow that.
        line.write_all(&7_u64.to_ne_bytes()).unwrap();
        assert!(matches!(request.poll(&mut context), Poll::Ready(Ok(_))));
        line.write_all(&1_u64.to_ne_bytes()).unwrap();
        line.read_exact(&mut count).unwrap();
        assert_eq!(u64::from_ne_bytes(count), 8);
    });
}
