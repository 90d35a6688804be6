//! Time-outs, with the clock put forward.

use verbring_abi::verbs::cm::port_space;

use super::*;
use crate::SoftHca;

/// The types and statuses of the events so far, and the last request.
fn news(manager: &mut Manager) -> (Vec<(u32, i32)>, u32) {
    let mut events = Vec::new();
    let mut request = 0;
    manager.progress(&mut events);
    for event in &events {
        if let CmSubject::Request { id, .. } = event.subject {
            request = id;
        }
    }
    (events.iter().map(|event| (event.kind, event.status)).collect(), request)
}

fn after(manager: &mut Manager, seconds: u64) -> Vec<(u32, i32)> {
    manager.pass_deadlines(Instant::now() + Duration::from_secs(seconds));
    news(manager).0
}

fn dial(client: &mut Manager, address: SocketAddr) -> u32 {
    let id = client.create(port_space::TCP, qp_type::RC).unwrap();
    client.resolve_address(id, None, address, 1).unwrap();
    client.resolve_route(id, 1).unwrap();
    client.connect(id, &Default::default()).unwrap();
    news(client);
    id
}

#[test]
fn a_peer_that_never_answers_is_given_up() {
    let adapter = SoftHca::new().unwrap();
    let [server, client] = &mut [(); 2].map(|()| Manager::new(&adapter).unwrap());
    let listener = server.create(port_space::TCP, qp_type::RC).unwrap();
    server.bind(listener, (Ipv4Addr::LOCALHOST, 0).into()).unwrap();
    server.listen(listener).unwrap();
    let address = server.id(listener).source.unwrap();
    let param = Default::default();
    let id = dial(client, address);
    let request = news(server).1;
    server.accept(request, Some(&param)).unwrap();
    assert_eq!(news(client).0, [(event::CONNECT_RESPONSE, 0)]);
    client.accept(id, None).unwrap();
    client.disconnect(id).unwrap();
    assert_eq!(after(client, 60), []);
    assert_eq!(after(client, 80), [(event::DISCONNECTED, -Errno::ETIMEDOUT.0)]);
    // This one comes by the real timer.
    let mut wake =
        [rustix::event::PollFd::from_borrowed_fd(client.wake_fd(), rustix::event::PollFlags::IN)];
    let patience = verbring_testing::TIME_LIMIT.try_into().unwrap();
    assert_eq!(rustix::event::poll(&mut wake, Some(&patience)), Ok(1));
    assert_eq!(news(client).0, [(event::TIMEWAIT_EXIT, 0)]);

    dial(client, address);
    assert_eq!(after(client, 1000), []);
    assert_eq!(after(client, 1200), [(event::UNREACHABLE, -Errno::ETIMEDOUT.0)]);
}

#[test]
fn a_full_backlog_hides_no_wider_listener_and_is_given_up() {
    let adapter = SoftHca::new().unwrap();
    let [server, client] = &mut [(); 2].map(|()| Manager::new(&adapter).unwrap());
    let listener = server.create(port_space::TCP, qp_type::RC).unwrap();
    server.listen(listener).unwrap();
    let wide = server.id(listener).port.as_ref().unwrap().binding;
    let address = SocketAddr::from((Ipv4Addr::LOCALHOST, wide.number));
    let name = ports::Binding { scope: ports::Scope::One(address.ip()), ..wide }.listener();
    let full = sockets::listen(&name).unwrap();
    rustix::net::listen(&full, 0).unwrap();
    let _waiting = sockets::connect(&name).unwrap();

    let id = dial(client, address);
    assert_eq!(news(server).0, [(event::CONNECT_REQUEST, 0)]);
    client.destroy(id);
    server.destroy(listener);
    dial(client, address);
    assert_eq!([after(client, 1), after(client, 1000)], [[], []]);
    assert_eq!(after(client, 1200), [(event::UNREACHABLE, -Errno::ETIMEDOUT.0)]);
}
