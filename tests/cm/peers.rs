//! Peers that die, stop, talk nonsense or belong to another user. None may harm a guest.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::net::UnixStream;
use std::pin::pin;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::task::{Context, Waker};
use std::{env, thread};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketType};
use rustix::process::{Uid, geteuid};
use verbring_guest::{Connection, Device, Errno, Error, Listener, Options};
use verbring_inproc::Machine;
use verbring_soft_hca::SoftHca;
use verbring_testing::{Running, is_root, seeded_inputs, with_time_limit};

/// Makes a test a listener that accepts whoever comes, until its input ends.
const SERVER_ROLE: &str = "VERBRING_TEST_SERVER";
/// The length of a message between two connection managers.
const MESSAGE_LEN: usize = 356;

fn guest() -> Device {
    let machine = Machine::new(Arc::new(SoftHca::new().unwrap()), Default::default()).unwrap();
    Device::connect(machine, Options::default()).unwrap()
}

fn listen(guest: &Device) -> Listener {
    guest.listen((Ipv4Addr::LOCALHOST, 0).into()).unwrap()
}

fn dial(guest: &Device, address: SocketAddr) -> impl Future<Output = Result<Connection, Error>> {
    Connection::connect(guest.queue_pair(2).unwrap(), address)
}

fn expect_service(server: &Device, listener: &Listener) {
    let address = listener.local_address();
    let client = thread::spawn(move || {
        let client = guest();
        client.block_on(dial(&client, address)).unwrap()
    });
    let accepted = server.block_on(listener.accept(server.queue_pair(2).unwrap())).unwrap();
    assert_eq!(accepted.peer_address(), client.join().unwrap().local_address());
}

fn serve() -> ! {
    let server = guest();
    let listener = listen(&server);
    println!("\nat {}", listener.local_address());
    thread::spawn(|| std::process::exit(io::stdin().lines().count() as i32));
    let mut connections = Vec::new();
    loop {
        connections.push(server.block_on(listener.accept(server.queue_pair(2).unwrap())));
    }
}

#[test]
fn a_stopped_peer_stalls_no_call_and_a_dead_one_disconnects_and_frees_its_port() {
    if env::var_os(SERVER_ROLE).is_some() {
        serve();
    }
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--nocapture", "a_stopped_peer_stalls_no_call"]).env(SERVER_ROLE, "");
    let mut server = Running::start(command.stdin(Stdio::piped()));
    with_time_limit(move || {
        let (address, client) = (server.wait_for_line("at ").parse().unwrap(), guest());
        let connection = client.block_on(dial(&client, address)).unwrap();
        assert_eq!(client.listen(address).err(), Some(Error::Refused(Errno::EADDRINUSE)));

        let process = Pid::from_raw(server.child().id() as i32);
        kill(process, Signal::SIGSTOP).unwrap();
        nix::sys::wait::waitpid(process, Some(nix::sys::wait::WaitPidFlag::WUNTRACED)).unwrap();
        let mut unanswered = pin!(dial(&client, address));
        assert!(unanswered.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
        expect_service(&client, &listen(&client));

        drop(server);
        assert_eq!(client.block_on(connection.disconnected()), Ok(()));
        assert_eq!(client.block_on(unanswered).err(), Some(Error::Rejected));
        expect_service(&client, &client.listen(address).unwrap());
    });
}

/// The socket behind a listener at `port` of 127.0.0.1.
fn socket_name(port: u16) -> SocketAddrUnix {
    let name = format!("verbring-listen-{}-106-{port}-127.0.0.1", geteuid().as_raw());
    SocketAddrUnix::new_abstract_name(name.as_bytes()).unwrap()
}

fn socket() -> std::os::fd::OwnedFd {
    let flags = net::SocketFlags::CLOEXEC;
    net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None).unwrap()
}

fn call(name: &SocketAddrUnix) -> UnixStream {
    let socket = socket();
    net::connect(&socket, name).unwrap();
    socket.into()
}

#[track_caller]
fn expect_end(mut stream: UnixStream) {
    let outcome = stream.read(&mut [0; MESSAGE_LEN]).map_err(|error| error.kind());
    assert!(matches!(outcome, Ok(0) | Err(ErrorKind::ConnectionReset)), "{outcome:?}");
}

/// What a guest says when it dials `address`, where nobody may be listening.
fn overhear_request(address: SocketAddr) -> [u8; MESSAGE_LEN] {
    let (client, fake, mut request) = (guest(), socket(), [0; MESSAGE_LEN]);
    net::bind(&fake, &socket_name(address.port())).unwrap();
    net::listen(&fake, 1).unwrap();
    assert!(
        pin!(dial(&client, address)).poll(&mut Context::from_waker(Waker::noop())).is_pending()
    );
    let heard = net::recv(net::accept(&fake).unwrap(), &mut request, net::RecvFlags::TRUNC);
    assert_eq!(heard.unwrap().1, MESSAGE_LEN);
    net::shutdown(&fake, net::Shutdown::Both).unwrap();
    request
}

/// A listener, and a request that it would take.
fn listener_and_request(server: &Device) -> (Listener, [u8; MESSAGE_LEN]) {
    let address = listen(server).local_address();
    let request = overhear_request(address);
    // A child that another test is starting may hold a copy of a socket for a moment.
    (verbring_fixture::wait_for("the port", || server.listen(address).ok()), request)
}

#[test]
fn silence_nonsense_and_floods_end_only_their_own_connections() {
    with_time_limit(|| {
        let server = guest();
        let (listener, request) = listener_and_request(&server);
        let name = socket_name(listener.local_address().port());
        let mut silent = Vec::from_iter((0..200).map(|_| call(&name)));
        expect_end(silent.remove(0));
        for nonsense in [&[1][..], &[0xff; MESSAGE_LEN], &[1; 2 * MESSAGE_LEN]] {
            let mut stream = call(&name);
            stream.write_all(nonsense).unwrap();
            expect_end(stream);
        }
        let mut flood = call(&name);
        while flood.write_all(&request).is_ok() {}
        expect_service(&server, &listener);
        drop(listener);
        silent.into_iter().for_each(expect_end);
    });
}

#[test]
fn spoiled_messages_do_no_harm() {
    with_time_limit(|| {
        let server = guest();
        let (listener, request) = listener_and_request(&server);
        let name = socket_name(listener.local_address().port());
        seeded_inputs(300, 24, |input| {
            let mut stream = call(&name);
            let mut accepting = pin!(listener.accept(server.queue_pair(2).unwrap()));
            for (index, changes) in input.chunks_exact(4).enumerate() {
                let mut message = request;
                message[0] = if index == 0 { request[0] } else { changes[0] % 8 };
                message[usize::from(changes[1]) * MESSAGE_LEN / 256] ^= changes[2];
                let _ = stream.write_all(&message);
                if accepting.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_ready() {
                    break;
                }
            }
        });
        // Its backlog may still hold some of those.
        let address = listener.local_address();
        drop(listener);
        expect_service(
            &server,
            &verbring_fixture::wait_for("the port", || server.listen(address).ok()),
        );
    });
}

fn as_another_user<T: Send>(job: impl FnOnce() -> T + Send) -> T {
    let as_nobody = || {
        rustix::thread::set_thread_uid(Uid::from_raw(65534)).unwrap();
        job()
    };
    thread::scope(|scope| scope.spawn(as_nobody).join().unwrap())
}

#[test]
fn another_user_can_be_neither_client_nor_listener() {
    if !is_root() {
        return;
    }
    // Changing a thread's user shields the process, whose guests then cannot reach each other.
    if env::var_os(SERVER_ROLE).is_none() {
        let mut command = Command::new(env::current_exe().unwrap());
        let printed = verbring_testing::run(command.arg("another_user_can").env(SERVER_ROLE, ""));
        return assert!(printed.success().contains(" 1 passed"));
    }
    let guest = guest();
    let (listener, request) = listener_and_request(&guest);
    let (address, name) = (listener.local_address(), socket_name(listener.local_address().port()));
    let mut stranger = as_another_user(|| call(&name));
    let _ = stranger.write_all(&request);
    expect_end(stranger);

    drop(listener);
    let squatter = as_another_user(|| {
        let socket = socket();
        net::bind(&socket, &name).and_then(|()| net::listen(&socket, 1)).map(|()| socket).unwrap()
    });
    assert_eq!(guest.block_on(dial(&guest, address)).err(), Some(Error::Rejected));
    expect_end(net::accept(&squatter).unwrap().into());
}
