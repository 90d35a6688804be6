//! Commands as a guest without the library writes them: what it may name, and how much it may have.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use verbring_abi::Errno;
use verbring_abi::ports::{CloseCmChannel, CloseDevice, CmCommand, DestroyQp, OpenCmChannel};
use verbring_abi::verbs::cm::*;
use verbring_abi::verbs::ibv_qp;
use verbring_fixture::adversary::{BareGuest, NOWHERE};
use verbring_fixture::wait_for;
use verbring_host::hca::Hca;
use verbring_host::{Config, Limit};
use verbring_ibverbs::RealHca;
use verbring_soft_hca::SoftHca;
use verbring_testing::{is_in_lab, run, with_time_limit};
use zerocopy::{FromBytes, IntoBytes};

use crate::{LAB_ADDRESS, turn_in_lab};

struct Caller {
    guest: BareGuest,
    channel: u64,
    host: Ipv4Addr,
}

impl Caller {
    fn on(hca: impl Hca + 'static, host: Ipv4Addr, config: Config) -> Self {
        let guest = BareGuest::on(Arc::new(hca), config).opened(0);
        Self { channel: guest.call(OpenCmChannel { context: guest.context }), guest, host }
    }

    fn new() -> Self {
        Self::limited(Limit::Flows, 0)
    }

    fn limited(limit: Limit, most: u64) -> Self {
        let mut config = Config::default();
        config.limits[limit] = most;
        Self::on(SoftHca::new().unwrap(), Ipv4Addr::LOCALHOST, config)
    }

    fn in_lab() -> Self {
        Self::on(RealHca::open("rxe0").unwrap(), LAB_ADDRESS.parse().unwrap(), Config::default())
    }

    fn write<B: IntoBytes>(
        &self,
        header: rdma_ucm_cmd_hdr,
        body: B,
        len: u32,
    ) -> Result<(), Errno> {
        let command = self.guest.allocate(512);
        self.guest.set(command, header);
        self.guest.set(command + 8, body);
        Errno::check(self.guest.call(CmCommand { channel: self.channel, command, len }))
    }

    fn ask<B: IntoBytes, T: FromBytes>(
        &self,
        cmd: u32,
        body: impl Fn(u64) -> B,
    ) -> Result<T, Errno> {
        let (in_len, out_len) = (size_of::<B>() as u16, size_of::<T>() as u16);
        let (header, place) = (rdma_ucm_cmd_hdr { cmd, in_len, out_len }, self.guest.allocate(512));
        self.write(header, body(place), 8 + u32::from(in_len)).map(|()| self.guest.get(place))
    }

    fn tell(&self, cmd: u32, body: impl IntoBytes + Copy) -> Result<(), Errno> {
        self.ask(cmd, |_| body)
    }

    fn query<T: FromBytes>(&self, cmd: u32, id: u32) -> Result<T, Errno> {
        self.ask(cmd, |response| rdma_ucm_query { response, id, option: 0 })
    }

    fn create(&self) -> Result<u32, Errno> {
        self.ask(command::CREATE_ID, creation)
    }

    fn bind(&self, id: u32, address: SocketAddr) -> Result<(), Errno> {
        self.tell(command::BIND_IP, rdma_ucm_bind_ip { response: 0, addr: address.into(), id })
    }

    fn listen_at(&self, host: Ipv4Addr) -> (u32, SocketAddr) {
        let id = self.create().unwrap();
        self.bind(id, (host, 0).into()).unwrap();
        self.tell(command::LISTEN, [id, 0]).unwrap();
        let route: rdma_ucm_query_route_resp = self.query(command::QUERY_ROUTE, id).unwrap();
        (id, route.src_addr.try_into().unwrap())
    }

    fn try_event(&self) -> Result<rdma_ucm_event_resp, Errno> {
        self.ask(command::GET_EVENT, |response| response)
    }

    /// The next event's type, status and identifier.
    fn event(&self) -> (u32, i32, u32) {
        let pause = |_: &Errno| std::thread::sleep(std::time::Duration::from_millis(1));
        let event = wait_for("an event", || self.try_event().inspect_err(pause).ok());
        (event.event, event.status, event.id)
    }

    fn resolve(&self, id: u32, address: SocketAddr) -> Result<(), Errno> {
        let (src_addr, dst_addr, timeout_ms) = (Default::default(), address.into(), 30_000);
        self.tell(command::RESOLVE_IP, rdma_ucm_resolve_ip { src_addr, dst_addr, id, timeout_ms })
    }

    fn routed_to(&self, address: SocketAddr) -> u32 {
        let id = self.create().unwrap();
        self.resolve(id, address).unwrap();
        assert_eq!(self.event(), (event::ADDR_RESOLVED, 0, id));
        self.tell(command::RESOLVE_ROUTE, [id, 30_000]).unwrap();
        assert_eq!(self.event(), (event::ROUTE_RESOLVED, 0, id));
        id
    }

    /// Its handle, and parameters that name it.
    fn queue_pair(&self) -> (u64, rdma_ucm_conn_param) {
        let qp = self.guest.create_qp(self.guest.pd, self.guest.cq);
        let qp_num = self.guest.get::<ibv_qp>(qp).qp_num;
        (qp, rdma_ucm_conn_param { qp_num, valid: 1, ..Default::default() })
    }

    fn connect(&self, id: u32, conn_param: rdma_ucm_conn_param) -> Result<(), Errno> {
        self.tell(command::CONNECT, rdma_ucm_connect { conn_param, id, reserved: 0 })
    }

    fn dial(&self, address: SocketAddr) -> u32 {
        let id = self.routed_to(address);
        self.connect(id, self.queue_pair().1).unwrap();
        id
    }

    fn accept(&self, id: u32, conn_param: rdma_ucm_conn_param) -> Result<(), Errno> {
        self.tell(command::ACCEPT, rdma_ucm_accept { uid: 2, conn_param, id, reserved: 0 })
    }
}

fn creation(response: u64) -> rdma_ucm_create_id {
    rdma_ucm_create_id { uid: 1, response, ps: port_space::TCP, ..Default::default() }
}

const REFUSED: i32 = reject_reason::CONSUMER_DEFINED as i32;

fn names_only_what_is_its_own(server: &Caller, client: &Caller) {
    // The server's numbers are not all the client's too.
    let [.., (listener, address)] = [(); 3].map(|()| server.listen_at(server.host));
    let [.., (_, foreign)] = [(); 3].map(|()| server.queue_pair());
    for cmd in [command::DESTROY_ID, command::MIGRATE_ID, command::LEAVE_MCAST] {
        assert_eq!(client.query::<u32>(cmd, listener), Err(Errno::ENOENT));
    }
    let (id, (qp, destroyed)) = (client.routed_to(address), client.queue_pair());
    assert_eq!(client.guest.call(DestroyQp { qp }), 0);
    assert_eq!([foreign, destroyed].map(|it| client.connect(id, it)), [Err(Errno::EINVAL); 2]);
    assert_eq!(client.connect(id, client.queue_pair().1), Ok(()));

    let (kind, _, request) = server.event();
    assert_eq!(kind, event::CONNECT_REQUEST);
    let nobodys = rdma_ucm_conn_param { qp_num: 0xff_fff0, ..foreign };
    assert_eq!(server.accept(request, nobodys), Err(Errno::EINVAL));
    assert_eq!(server.accept(request, foreign), Ok(()));
    assert_eq!(client.event(), (event::CONNECT_RESPONSE, 0, id));
}

#[test]
fn a_guest_names_only_its_own_identifiers_and_queue_pairs() {
    with_time_limit(|| names_only_what_is_its_own(&Caller::new(), &Caller::new()));
}

#[test]
fn a_guest_names_only_its_own_on_soft_roce() {
    if is_in_lab() {
        let _turn = turn_in_lab();
        with_time_limit(|| names_only_what_is_its_own(&Caller::in_lab(), &Caller::in_lab()));
    }
}

#[test]
fn a_guest_cannot_block_the_hosts_kernel_on_soft_roce() {
    if !is_in_lab() {
        return;
    }
    let _turn = turn_in_lab();
    with_time_limit(|| {
        let (server, client) = (Caller::in_lab(), Caller::in_lab());
        let id = client.dial(server.listen_at(server.host).1);
        let request = server.event().2;
        let reject = |id| rdma_ucm_reject { id, ..Default::default() };
        assert_eq!(client.tell(command::REJECT, reject(id)), Err(Errno::EINVAL));
        assert_eq!(server.accept(request, server.queue_pair().1), Ok(()));
        assert_eq!(server.tell(command::REJECT, reject(request)), Err(Errno::EINVAL));
        assert_eq!(client.event(), (event::CONNECT_RESPONSE, 0, id));
        assert_eq!(client.tell(command::REJECT, reject(id)), Ok(()));
        assert_eq!(server.event(), (event::REJECTED, REFUSED, request));
    });
}

#[test]
fn another_adapter_is_out_of_reach_on_soft_roce() {
    if !is_in_lab() {
        return;
    }
    let _turn = turn_in_lab();
    let shell = |script| run(std::process::Command::new("sh").args(["-ec", script])).success();
    shell(
        "ip link add other type dummy; ip address add 198.51.100.1/24 dev other
         ip link set other up; rdma link add rxe_other type rxe netdev other",
    );
    with_time_limit(|| {
        let (guest, host) = (Caller::in_lab(), Ipv4Addr::new(198, 51, 100, 1));
        let stranger = Caller::on(RealHca::open("rxe_other").unwrap(), host, Config::default());
        // The adapter's GIDs come a moment after it.
        wait_for("the address", || stranger.bind(stranger.create().ok()?, (host, 0).into()).ok());
        assert_eq!(guest.bind(guest.create().unwrap(), (host, 0).into()), Err(Errno::ENODEV));
        let id = guest.create().unwrap();
        guest.resolve(id, (host, 7).into()).unwrap();
        assert_eq!(guest.event(), (event::ADDR_ERROR, -Errno::ENODEV.0, id));
        assert_eq!(guest.tell(command::RESOLVE_ROUTE, [id, 1000]), Err(Errno::ENODEV));

        let (_, everywhere) = guest.listen_at(Ipv4Addr::UNSPECIFIED);
        let id = stranger.dial((host, everywhere.port()).into());
        assert_eq!(stranger.event(), (event::REJECTED, REFUSED, id));
        assert_eq!(guest.try_event(), Err(Errno::EAGAIN));
    });
    shell("rdma link delete rxe_other; ip link delete other");
}

#[test]
fn an_identifier_belongs_to_one_channel_and_ends_with_it() {
    with_time_limit(|| {
        let (mut guest, client) = (Caller::new(), Caller::new());
        let (first, context) = (guest.channel, guest.guest.context);
        let (listener, address) = guest.listen_at(guest.host);
        guest.channel = guest.guest.call(OpenCmChannel { context });
        assert_eq!(guest.query::<u32>(command::DESTROY_ID, listener), Err(Errno::EINVAL));
        let id = client.dial(address);
        assert_eq!(guest.guest.call(CloseCmChannel { channel: first }), 0);
        assert_eq!(client.event(), (event::REJECTED, REFUSED, id));

        assert_eq!(guest.bind(guest.create().unwrap(), address), Ok(()));
        assert_eq!(guest.guest.call(CloseDevice { context }), 0);
        assert_eq!(guest.create(), Err(Errno::EINVAL));
        assert_eq!(client.bind(client.create().unwrap(), address), Ok(()));
    });
}

#[test]
fn a_malformed_command_has_its_error_and_no_effect() {
    with_time_limit(|| {
        let guest = Caller::limited(Limit::CmIdentifiers, 1);
        let header = rdma_ucm_cmd_hdr { cmd: command::CREATE_ID, in_len: 24, out_len: 4 };
        let good = creation(guest.guest.allocate(4));
        for (header, body, len, errno) in [
            (header, good, 7, Errno::EINVAL),
            (header, good, 31, Errno::EINVAL),
            (rdma_ucm_cmd_hdr { in_len: 23, ..header }, good, 32, Errno::EINVAL),
            (rdma_ucm_cmd_hdr { out_len: 3, ..header }, good, 32, Errno::ENOSPC),
            (rdma_ucm_cmd_hdr { cmd: 20, ..header }, good, 32, Errno::ENOSYS),
            (rdma_ucm_cmd_hdr { cmd: 25, ..header }, good, 32, Errno::EINVAL),
            (header, creation(NOWHERE), 32, Errno::EFAULT),
            (header, rdma_ucm_create_id { ps: 7, ..good }, 32, Errno::EINVAL),
        ] {
            assert_eq!(guest.write(header, body, len), Err(errno), "{header:?} {body:?} {len}");
        }
        let id = guest.create().unwrap();
        guest.resolve(id, (guest.host, 7).into()).unwrap();
        let lost = guest.ask::<_, rdma_ucm_event_resp>(command::GET_EVENT, |_| NOWHERE);
        assert_eq!((lost, guest.event()), (Err(Errno::EFAULT), (event::ADDR_RESOLVED, 0, id)));
        assert_eq!(guest.query(command::DESTROY_ID, id), Ok(1_u32), "the events that were fetched");
    });
}

#[test]
fn identifiers_have_a_limit_which_requests_count_towards() {
    with_time_limit(|| {
        let (guest, client) = (Caller::limited(Limit::CmIdentifiers, 2), Caller::new());
        let ((_, address), spare) = (guest.listen_at(guest.host), guest.create().unwrap());
        assert_eq!(guest.create(), Err(Errno::ENOMEM));
        let id = client.dial(address);
        assert_eq!(client.event(), (event::REJECTED, REFUSED, id));
        guest.query::<u32>(command::DESTROY_ID, spare).unwrap();
        client.dial(address);
        assert_eq!((guest.event().0, guest.create()), (event::CONNECT_REQUEST, Err(Errno::ENOMEM)));
    });
}

#[test]
fn a_request_too_many_is_rejected() {
    with_time_limit(|| {
        let (guest, client) = (Caller::limited(Limit::CmRequests, 2), Caller::new());
        let (_, address) = guest.listen_at(guest.host);
        let [_, _, third] = [(); 3].map(|()| client.dial(address));
        assert_eq!(client.event(), (event::REJECTED, REFUSED, third));
        assert_eq!(guest.event().0, event::CONNECT_REQUEST);
        client.dial(address);
        assert_eq!([guest.event().0, guest.event().0], [event::CONNECT_REQUEST; 2]);
        assert_eq!(client.try_event(), Err(Errno::EAGAIN));
    });
}

#[test]
fn events_that_the_guest_asks_for_have_a_limit() {
    with_time_limit(|| {
        let guest = Caller::limited(Limit::CmEvents, 2);
        let (id, unknown) = (guest.create().unwrap(), (Ipv4Addr::new(203, 0, 113, 77), 7).into());
        let (event, status, arg) = (event::USER, 5, 0x1122_3344_5566_7788);
        let own = rdma_ucm_write_cm_event { id, event, status, arg, reserved: 0 };
        assert_eq!(
            [guest.tell(command::WRITE_CM_EVENT, own), guest.resolve(id, unknown)],
            [Ok(()); 2]
        );
        assert_eq!(guest.resolve(id, unknown), Err(Errno::ENOMEM));
        assert_eq!(guest.tell(command::WRITE_CM_EVENT, own), Err(Errno::ENOMEM));
        let first = guest.try_event().unwrap();
        assert_eq!((first.event, first.status, &first.param[..8]), (event, status, arg.as_bytes()));
        assert_eq!(guest.event(), (event::ADDR_ERROR, -Errno::EHOSTUNREACH.0, id));
        assert_eq!(guest.resolve(id, unknown), Ok(()));
    });
}

#[test]
fn bindings_conflict_where_their_addresses_overlap() {
    with_time_limit(|| {
        let guests = [Caller::new(), Caller::new()];
        // An address, and the option that is set before it is bound.
        let (plain, reuse, one_family) = (option::TOS, option::REUSEADDR, option::AFONLY);
        for (bindings, conflict) in [
            ([("127.0.0.1", plain), ("127.0.0.1", plain)], true),
            ([("127.0.0.1", plain), ("127.0.0.2", plain)], false),
            ([("127.0.0.1", plain), ("0.0.0.0", plain)], true),
            ([("0.0.0.0", plain), ("127.0.0.1", plain)], true),
            ([("0.0.0.0", plain), ("::1", plain)], false),
            ([("0.0.0.0", plain), ("::", plain)], true),
            ([("0.0.0.0", plain), ("::", one_family)], false),
            ([("::1", plain), ("::", one_family)], true),
            ([("127.0.0.1", reuse), ("0.0.0.0", reuse)], false),
            ([("127.0.0.1", reuse), ("127.0.0.1", plain)], true),
        ] {
            let port = 9000 + (std::process::id() % 1000) as u16;
            let ids = guests.each_ref().map(|guest| guest.create().unwrap());
            let outcomes = [0, 1].map(|side| {
                let (guest, id, (address, (level, optname))) =
                    (&guests[side], ids[side], bindings[side]);
                let (optval, optlen) =
                    (guest.guest.put(1_u32), if optname == plain.1 { 1 } else { 4 });
                let set = rdma_ucm_set_option { optval, id, level, optname, optlen };
                guest.tell(command::SET_OPTION, set).unwrap();
                guest.bind(id, SocketAddr::new(address.parse().unwrap(), port))
            });
            let second = if conflict { Err(Errno::EADDRINUSE) } else { Ok(()) };
            assert_eq!(outcomes, [Ok(()), second], "{bindings:?}");
            let is_shared = bindings.map(|binding| binding.1) == [reuse; 2];
            let listening = if is_shared { Err(Errno::EADDRINUSE) } else { Ok(()) };
            assert_eq!(guests[0].tell(command::LISTEN, [ids[0], 0]), listening, "{bindings:?}");
            for (guest, id) in guests.iter().zip(ids) {
                guest.query::<u32>(command::DESTROY_ID, id).unwrap();
            }
        }
    });
}
