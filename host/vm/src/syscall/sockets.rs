//! Socket calls whose arguments hold further pointers or descriptors.

use std::mem::offset_of;

use rustix::io::{Errno, Result};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Request;
use super::forward::Arg::{Buf, Fd, Int, Ptr};
use super::forward::{Call, IoVec, adopt, check_buffer, forward, read_iovecs};
use crate::memory::Memory;
use crate::thread::Thread;

const MAX_CONTROL_LEN: u64 = 1 << 16;
const SCM_PIDFD: i32 = 4;

/// The kernel's `struct user_msghdr`.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    name: u64,
    name_len: u64,
    buffers: u64,
    buffer_count: u64,
    control: u64,
    control_len: u64,
    flags: u64,
}

/// The kernel's `struct cmsghdr`.
#[derive(FromBytes)]
#[repr(C)]
struct ControlHeader {
    len: usize,
    level: i32,
    kind: i32,
}

/// A message whose parts are checked or copied out of the guest's reach.
struct Message {
    guest: Header,
    buffers: Vec<IoVec>,
    control: Vec<u8>,
}

impl Message {
    fn read(memory: &Memory, address: u64) -> Result<Self> {
        let guest: Header = memory.read(address)?;
        let buffers = read_iovecs(memory, guest.buffers, guest.buffer_count)?;
        let room = if guest.control == 0 { 0 } else { guest.control_len.min(MAX_CONTROL_LEN) };
        Ok(Self { guest, buffers, control: memory.read_array(guest.control, room, room)? })
    }

    fn host_header(&mut self, memory: &Memory) -> Result<Header> {
        Ok(Header {
            name: check_buffer(memory, self.guest.name, u64::from(self.guest.name_len as u32))?,
            buffers: self.buffers.as_ptr() as u64,
            control: if self.control.is_empty() { 0 } else { self.control.as_mut_ptr() as u64 },
            control_len: self.control.len() as u64,
            ..self.guest
        })
    }
}

/// Replaces each descriptor in the control messages. Those of RDS, which hold pointers, are refused.
fn renumber(mut control: &mut [u8], mut replace: impl FnMut(i32) -> Result<i32>) -> Result<()> {
    while let Ok((header, _)) = ControlHeader::read_from_prefix(control) {
        let data = control.get_mut(size_of::<ControlHeader>()..header.len).ok_or(Errno::INVAL)?;
        if header.level == libc::SOL_RDS {
            return Err(Errno::INVAL);
        }
        if header.level == libc::SOL_SOCKET && [libc::SCM_RIGHTS, SCM_PIDFD].contains(&header.kind)
        {
            for number in data.as_chunks_mut().0 {
                *number = replace(i32::from_ne_bytes(*number))?.to_ne_bytes();
            }
        }
        control = control.get_mut(header.len.next_multiple_of(8)..).unwrap_or_default();
    }
    Ok(())
}

pub fn sendmsg(thread: &mut Thread, request: Request) -> Result<u64> {
    let mut message = Message::read(thread.memory(), request.args[1])?;
    let mut call = Call::new(thread, request, &[Fd, Int, Int])?;
    renumber(&mut message.control, |number| Ok(call.hold(number)? as i32))?;
    call.lend(1, &mut message.host_header(thread.memory())?).run()
}

/// Receives into the runner's buffer and copies to `buffers` afterwards. That is for `MSG_WAITALL`,
/// because pinning the guest's buffer would interrupt the call and cut the message short.
fn receive_whole(
    memory: &Memory,
    buffers: &[IoVec],
    receive: impl FnOnce(&mut [u8]) -> Result<u64>,
) -> Result<u64> {
    if !buffers.iter().all(|[address, len]| memory.allows(*address, *len, true)) {
        return Err(Errno::FAULT);
    }
    let room: u64 = buffers.iter().map(|[_, len]| len).sum();
    let mut bytes = vec![0; room.min(i32::MAX as u64) as usize];
    let received = receive(&mut bytes)?;
    let mut rest = &bytes[..bytes.len().min(received as usize)];
    for [address, len] in buffers {
        let (part, after) = rest.split_at(rest.len().min(*len as usize));
        memory.write_bytes(*address, part)?;
        rest = after;
    }
    Ok(received)
}

/// Whether the call needs [`receive_whole`]. With `MSG_TRUNC` it cannot have that, since the result
/// then does not say how much was written.
fn waits_for_all(flags: u64) -> bool {
    flags as i32 & (libc::MSG_WAITALL | libc::MSG_TRUNC) == libc::MSG_WAITALL
}

pub fn recvfrom(thread: &mut Thread, request: Request) -> Result<u64> {
    let [_, address, len, flags, ..] = request.args;
    if !waits_for_all(flags) {
        return forward(thread, request, &[Fd, Buf, Int, Int, Ptr, Ptr]);
    }
    let call = Call::new(thread, request, &[Fd, Int, Int, Int, Ptr, Ptr])?;
    receive_whole(thread.memory(), &[[address, len]], |bytes| {
        call.with(2, bytes.len() as u64).lend(1, bytes).run()
    })
}

pub fn recvmsg(thread: &mut Thread, request: Request) -> Result<u64> {
    let memory = thread.memory();
    let address = request.args[1];
    let mut message = Message::read(memory, address)?;
    let mut host = message.host_header(memory)?;
    let mut call = Call::new(thread, request, &[Fd, Int, Int])?;
    call.output(host.name, u64::from(host.name_len as u32))?;
    let received = if waits_for_all(request.args[2]) {
        receive_whole(memory, &message.buffers, |bytes| {
            let buffer: IoVec = [bytes.as_mut_ptr() as u64, bytes.len() as u64];
            host.buffers = buffer.as_ptr() as u64;
            host.buffer_count = 1;
            call.lend(1, &mut host).run()
        })?
    } else {
        call.output_list(&message.buffers)?;
        call.lend(1, &mut host).run()?
    };
    let control = &mut message.control[..host.control_len as usize];
    renumber(control, |number| Ok(if number < 0 { number } else { adopt(thread, number, false) }))?;
    memory.write_bytes(message.guest.control, control)?;
    memory.write(address + offset_of!(Header, name_len) as u64, &(host.name_len as u32))?;
    memory
        .write(address + offset_of!(Header, control_len) as u64, &[host.control_len, host.flags])?;
    Ok(received)
}

/// Sends the messages one by one. The resolver uses this for its pair of queries.
pub fn sendmmsg(thread: &mut Thread, request: Request) -> Result<u64> {
    const LEN: u64 = size_of::<Header>() as u64;
    let [socket, first, count, flags, ..] = request.args;
    let count = u64::from(count as u32).min(libc::UIO_MAXIOV as u64);
    for index in 0..count {
        let address = first.wrapping_add(index * (LEN + 8));
        let one = Request { number: libc::SYS_sendmsg, args: [socket, address, flags, 0, 0, 0] };
        match sendmsg(thread, one) {
            Ok(sent) => thread.memory().write(address + LEN, &(sent as u32))?,
            Err(error) if index == 0 => return Err(error),
            Err(_) => return Ok(index),
        }
    }
    Ok(count)
}

/// Whether an option's value is known to hold neither a pointer nor a descriptor. The ranges end
/// before the packet filters' tables, and before what Linux has added since 6.1.
fn is_plain(level: i32, option: i32) -> bool {
    use libc::{SO_ATTACH_BPF, SO_ATTACH_FILTER, SO_ATTACH_REUSEPORT_EBPF, TCP_ZEROCOPY_RECEIVE};
    match (level, option) {
        (libc::SOL_SOCKET, SO_ATTACH_FILTER | SO_ATTACH_BPF..=SO_ATTACH_REUSEPORT_EBPF)
        | (libc::SOL_TCP, TCP_ZEROCOPY_RECEIVE) => false,
        (libc::SOL_SOCKET, 1..=75)
        | (libc::SOL_IP, 1..=52)
        | (libc::SOL_IPV6, 1..=63 | 66 | 67 | 70..=78)
        | (libc::SOL_TCP, 1..=37)
        | (libc::SOL_UDP, 1 | 100..=104)
        | (libc::SOL_NETLINK, 1..=12) => true,
        _ => false,
    }
}

/// Serves `setsockopt` and `getsockopt`.
pub fn option(thread: &mut Thread, request: Request) -> Result<u64> {
    if !is_plain(request.args[1] as i32, request.args[2] as i32) {
        Err(Errno::NOPROTOOPT)
    } else if request.number == libc::SYS_setsockopt {
        forward(thread, request, &[Fd, Int, Int, Buf, Int])
    } else {
        forward(thread, request, &[Fd, Int, Int, Ptr, Ptr])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn options_that_hold_pointers_are_refused() {
        let replace_table = 64;
        let fanout_filter = 22;
        let mptcp_full_info = (284, 4);
        let options = [
            (libc::SOL_IP, replace_table),
            (libc::SOL_IPV6, replace_table),
            (libc::SOL_PACKET, fanout_filter),
            (libc::SOL_SOCKET, libc::SO_ATTACH_REUSEPORT_CBPF),
            mptcp_full_info,
        ];
        assert_eq!(options.map(|(level, option)| is_plain(level, option)), [false; 5]);
    }

    #[test]
    fn control_messages_that_hold_pointers_are_refused() {
        let mut message = [16, libc::SOL_RDS as u64 | 1 << 32];
        assert_eq!(renumber(message.as_mut_bytes(), Ok), Err(Errno::INVAL));
    }
}
