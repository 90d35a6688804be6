//! Copies an RDMA-CM command out of guest memory once, and checks the copy. The only guest pointer
//! that leaves this module is the address for the response.

use std::mem::offset_of;
use std::net::SocketAddr;

use verbring_abi::Errno;
use verbring_abi::verbs::cm::*;
use verbring_abi::verbs::{qp_state, qp_type};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::hca::CmOption;
use crate::memory::{LegacyPointer, Memory};

/// The most bytes that are read of any command.
const LONGEST: usize = size_of::<rdma_ucm_cmd_hdr>() + size_of::<rdma_ucm_accept>();
/// The size of an `ib_path_rec_data`, and how many of them librdmacm has room for.
const PATH_LEN: u32 = 72;
const MOST_PATHS: u32 = 6;

pub struct Request {
    pub command: Command,
    pub response: Response,
}

#[expect(clippy::large_enum_variant, reason = "there is one at a time")]
pub enum Command {
    Create {
        uid: u64,
        space: u16,
        qp_type: u32,
    },
    GetEvent,
    Leave {
        group: u32,
    },
    /// Moves an identifier to the channel that takes the command.
    Migrate {
        id: u32,
    },
    On(u32, Action),
}

/// What can be done to an identifier of the channel.
pub enum Action {
    Destroy,
    SetOption(CmOption),
    Bind(SocketAddr),
    ResolveAddress { source: Option<SocketAddr>, destination: SocketAddr, timeout_ms: u32 },
    ResolveRoute { timeout_ms: u32 },
    QueryRoute,
    QpAttr { state: u32 },
    Listen,
    Connect(rdma_ucm_conn_param),
    Accept { uid: u64, param: Option<rdma_ucm_conn_param> },
    Reject { reason: u8, private_data: Vec<u8> },
    Disconnect,
    Notify { event_type: u32 },
    Join { uid: u64, address: SocketAddr },
    WriteEvent { kind: u32, status: i32, argument: u64 },
}

/// Where the answer goes, and how much room it has.
#[derive(Clone, Copy)]
pub struct Response(LegacyPointer, usize);

impl Response {
    /// Writes as much of the response as fits. An older librdmacm has no room for newer fields.
    pub fn write<T: IntoBytes + Immutable>(self, memory: &Memory, answer: &T) -> Result<(), Errno> {
        memory.write(self.0, &answer.as_bytes()[..self.1.min(size_of::<T>())])
    }
}

pub fn read(memory: &Memory, address: LegacyPointer, len: u64) -> Result<Request, Errno> {
    let bytes = &mut [0; LONGEST][..len.min(LONGEST as u64) as usize];
    memory.read_into(address, bytes)?;
    let (header, body) = rdma_ucm_cmd_hdr::read_from_prefix(bytes).map_err(|_| Errno::EINVAL)?;
    if u64::from(header.in_len) > len - size_of_val(&header) as u64 {
        return Err(Errno::EINVAL);
    }
    let body = &body[..body.len().min(header.in_len.into())];
    let mut parser = Parser { memory, header, body, response: Response(LegacyPointer(0), 0) };
    Ok(Request { command: parser.command()?, response: parser.response })
}

struct Parser<'a> {
    memory: &'a Memory,
    header: rdma_ucm_cmd_hdr,
    body: &'a [u8],
    response: Response,
}

impl Parser<'_> {
    fn body<T: FromBytes>(&self) -> Result<T, Errno> {
        T::read_from_prefix(self.body).map(|(body, _)| body).map_err(|_| Errno::EINVAL)
    }

    /// Records where a response of type `T` goes. The guest must have room for at least its first
    /// `least` bytes. This is checked first, because a command must not take effect if its response
    /// cannot be written.
    fn answer<T>(&mut self, address: u64, least: usize) -> Result<(), Errno> {
        let room = size_of::<T>().min(self.header.out_len.into());
        if room < least {
            return Err(Errno::ENOSPC);
        }
        self.response = Response(LegacyPointer(address), room);
        self.memory.check(LegacyPointer(address), room)
    }

    fn query<T>(&mut self, least: usize) -> Result<rdma_ucm_query, Errno> {
        let query: rdma_ucm_query = self.body()?;
        self.answer::<T>(query.response, least).map(|()| query)
    }

    fn command(&mut self) -> Result<Command, Errno> {
        Ok(match self.header.cmd {
            command::CREATE_ID => {
                let create: rdma_ucm_create_id = self.body()?;
                self.answer::<u32>(create.response, 4)?;
                let qp_type = match create.ps {
                    port_space::TCP => qp_type::RC,
                    port_space::UDP | port_space::IPOIB => qp_type::UD,
                    port_space::IB => create.qp_type.into(),
                    _ => return Err(Errno::EINVAL),
                };
                Command::Create { uid: create.uid, space: create.ps, qp_type }
            }
            command::GET_EVENT => {
                let least = offset_of!(rdma_ucm_event_resp, reserved);
                self.answer::<rdma_ucm_event_resp>(self.body()?, least)?;
                Command::GetEvent
            }
            command::LEAVE_MCAST => Command::Leave { group: self.query::<u32>(4)?.id },
            // The command also gives the old channel's descriptor. That is ignored, since the
            // identifier's channel is known.
            command::MIGRATE_ID => Command::Migrate { id: self.query::<u32>(4)?.id },
            _ => self.action().map(|(id, action)| Command::On(id, action))?,
        })
    }

    fn action(&mut self) -> Result<(u32, Action), Errno> {
        Ok(match self.header.cmd {
            command::DESTROY_ID => (self.query::<u32>(4)?.id, Action::Destroy),
            command::SET_OPTION => {
                let set: rdma_ucm_set_option = self.body()?;
                (set.id, Action::SetOption(self.option(set)?))
            }
            command::BIND_IP => {
                let bind: rdma_ucm_bind_ip = self.body()?;
                (bind.id, Action::Bind(bind.addr.try_into()?))
            }
            command::RESOLVE_IP => {
                let rdma_ucm_resolve_ip { src_addr, dst_addr, id, timeout_ms } = self.body()?;
                let source = (src_addr.family != 0).then(|| src_addr.try_into()).transpose()?;
                let destination = dst_addr.try_into()?;
                (id, Action::ResolveAddress { source, destination, timeout_ms })
            }
            command::RESOLVE_ROUTE => {
                let rdma_ucm_resolve_route { id, timeout_ms } = self.body()?;
                (id, Action::ResolveRoute { timeout_ms })
            }
            command::QUERY_ROUTE => {
                let least = offset_of!(rdma_ucm_query_route_resp, ibdev_index);
                (self.query::<rdma_ucm_query_route_resp>(least)?.id, Action::QueryRoute)
            }
            command::INIT_QP_ATTR => {
                let query = self.query::<ib_uverbs_qp_attr>(size_of::<ib_uverbs_qp_attr>())?;
                require(query.option <= qp_state::ERR)?;
                (query.id, Action::QpAttr { state: query.option })
            }
            command::LISTEN => (self.body::<rdma_ucm_listen>()?.id, Action::Listen),
            command::CONNECT => {
                let connect: rdma_ucm_connect = self.body()?;
                (connect.id, Action::Connect(parameters(connect.conn_param).ok_or(Errno::EINVAL)?))
            }
            command::ACCEPT => {
                let rdma_ucm_accept { uid, conn_param, id, .. } = self.body()?;
                (id, Action::Accept { uid, param: parameters(conn_param) })
            }
            command::REJECT => {
                use reject_reason::{CONSUMER_DEFINED, VENDOR_OPTION_NOT_SUPPORTED};
                let reject: rdma_ucm_reject = self.body()?;
                let reason = if reject.reason == 0 { CONSUMER_DEFINED } else { reject.reason };
                require(matches!(reason, CONSUMER_DEFINED | VENDOR_OPTION_NOT_SUPPORTED))?;
                let private_data = reject.private_data[..reject.private_data_len.into()].to_vec();
                (reject.id, Action::Reject { reason, private_data })
            }
            command::DISCONNECT => (self.body()?, Action::Disconnect),
            command::NOTIFY => {
                let rdma_ucm_notify { id, event } = self.body()?;
                (id, Action::Notify { event_type: event })
            }
            command::JOIN_IP_MCAST => {
                let join: rdma_ucm_join_ip_mcast = self.body()?;
                self.answer::<u32>(join.response, 4)?;
                (join.id, Action::Join { uid: join.uid, address: join.addr.try_into()? })
            }
            command::WRITE_CM_EVENT => {
                let rdma_ucm_write_cm_event { id, event, status, arg, .. } = self.body()?;
                require(matches!(event, event::USER | event::INTERNAL))?;
                (id, Action::WriteEvent { kind: event, status, argument: arg })
            }
            // The remaining commands are for `AF_IB` addresses. librdmacm tries one, and when it
            // fails uses only those above.
            ..command::WRITE_CM_EVENT => return Err(Errno::ENOSYS),
            _ => return Err(Errno::EINVAL),
        })
    }

    fn option(&self, set: rdma_ucm_set_option) -> Result<CmOption, Errno> {
        let memory = self.memory;
        let value = LegacyPointer(set.optval);
        let byte = || require(set.optlen == 1).and_then(|()| memory.read::<u8>(value));
        let flag = || require(set.optlen == 4).and_then(|()| memory.read::<u32>(value));
        Ok(match (set.level, set.optname) {
            option::TOS => CmOption::TypeOfService(byte()?),
            option::REUSEADDR => CmOption::ReuseAddress(flag()? != 0),
            option::AFONLY => CmOption::OneFamily(flag()? != 0),
            option::ACK_TIMEOUT => CmOption::AckTimeout(byte()?),
            option::IB_PATH => {
                let count = set.optlen / PATH_LEN;
                let rest = set.optlen % PATH_LEN;
                require(rest == 0 && (1..=MOST_PATHS).contains(&count))?;
                let mut paths = vec![0; set.optlen as usize];
                memory.read_into(value, &mut paths[..])?;
                CmOption::Paths(paths)
            }
            _ => return Err(Errno::ENOSYS),
        })
    }
}

fn require(condition: bool) -> Result<(), Errno> {
    if condition { Ok(()) } else { Err(Errno::EINVAL) }
}

/// The parameters, if they are marked as valid, with the bytes after the private data zeroed.
fn parameters(mut param: rdma_ucm_conn_param) -> Option<rdma_ucm_conn_param> {
    param.private_data[param.private_data_len.into()..].fill(0);
    (param.valid != 0).then_some(rdma_ucm_conn_param {
        qp_num: param.qp_num & 0xff_ffff,
        qkey: 0,
        ..param
    })
}
