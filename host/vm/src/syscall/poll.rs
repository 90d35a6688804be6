//! Calls that wait on many descriptors.

use std::mem::offset_of;

use rustix::io::{Errno, Result};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Request;
use super::forward::Arg::{Fd, In, Int, Ptr};
use super::forward::{Arg, Call};
use super::signals::with_waiting_mask;
use crate::signal::host::RESTART;
use crate::thread::Thread;

#[derive(Clone, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct PollFd {
    number: i32,
    events: i16,
    results: i16,
}

/// Stands in for a number that the guest has not opened, so that the host reports POLLNVAL.
const NEVER_OPEN: i32 = i32::MAX;

pub fn poll(thread: &mut Thread, request: Request) -> Result<u64> {
    poll_with(thread, request, &[Int, Int, Int], None)
}

pub fn ppoll(thread: &mut Thread, request: Request) -> Result<u64> {
    with_waiting_mask(thread, request.args[3], |thread, mask| {
        poll_with(thread, request, &[Int, Int, Ptr, Int, Int], Some(mask))
    })
}

fn poll_with(
    thread: &Thread,
    request: Request,
    kinds: &[Arg],
    mask: Option<&mut u64>,
) -> Result<u64> {
    let address = request.args[0];
    let count = u64::from(request.args[1] as u32);
    let guest: Vec<PollFd> =
        thread.memory().read_array(address, count, thread.descriptors().limit())?;
    let mut host = guest.clone();
    let mut call = Call::new(thread, request, kinds)?;
    for entry in host.iter_mut().filter(|entry| entry.number >= 0) {
        entry.number = call.hold(entry.number).map_or(NEVER_OPEN, |number| number as i32);
    }
    if let Some(mask) = mask {
        call = call.lend(3, mask).with(4, 8);
    }
    let ready = call.lend(0, &mut host[..]).run();
    if ready != Err(RESTART) {
        // Only the results are written back, since another thread may be changing the other fields.
        for (index, (old, new)) in guest.iter().zip(&host).enumerate() {
            let offset = index * size_of::<PollFd>() + offset_of!(PollFd, results);
            if old.results != new.results {
                thread.memory().write(address + offset as u64, &new.results)?;
            }
        }
    }
    ready
}

pub fn select(thread: &mut Thread, request: Request) -> Result<u64> {
    select_with(thread, request, None)
}

pub fn pselect6(thread: &mut Thread, request: Request) -> Result<u64> {
    let mask = if request.args[5] == 0 { 0 } else { thread.memory().read(request.args[5])? };
    with_waiting_mask(thread, mask, |thread, mask| {
        select_with(thread, request, Some(&mut [&raw mut *mask as u64, 8]))
    })
}

/// A set of descriptors as `select` has it.
struct Set(Vec<u64>);

impl Set {
    fn with_room(count: u64) -> Self {
        Self(vec![0; count.div_ceil(64) as usize])
    }

    fn has(&self, number: u64) -> bool {
        self.0[number as usize / 64] & 1 << (number % 64) != 0
    }

    fn add(&mut self, number: u64) {
        self.0[number as usize / 64] |= 1 << (number % 64);
    }
}

fn select_with(thread: &Thread, request: Request, mask: Option<&mut [u64; 2]>) -> Result<u64> {
    let count = u64::try_from(request.args[0] as i32).map_err(|_| Errno::INVAL)?;
    let count = count.min(thread.descriptors().table_size());
    let mut call = Call::new(thread, request, &[Int, Int, Int, Int, Ptr])?;
    let addresses = &request.args[1..4];
    let given = || addresses.iter().copied().enumerate().filter(|(_, address)| *address != 0);
    // For each descriptor in a set: the set's index, the guest's number and the host's.
    let mut members = Vec::new();
    for (index, address) in given() {
        let set = Set(thread.memory().read_array(address, count.div_ceil(64), u64::MAX)?);
        for number in (0..count).filter(|number| set.has(*number)) {
            members.push((index, number, call.hold(number as i32)?));
        }
    }
    let host_count = members.iter().map(|(_, _, host)| host + 1).max().unwrap_or(0);
    let mut host_sets = [host_count; 3].map(Set::with_room);
    for (index, _, host) in &members {
        host_sets[*index].add(*host);
    }
    for (index, set) in host_sets.iter_mut().enumerate() {
        call = call.lend(1 + index, &mut set.0[..]);
    }
    if let Some(mask) = mask {
        call = call.lend(5, mask);
    }
    let ready = call.with(0, host_count).run()?;
    let mut sets = [count; 3].map(Set::with_room);
    for (index, number, host) in members {
        if host_sets[index].has(host) {
            sets[index].add(number);
        }
    }
    for (index, address) in given() {
        thread.memory().write(address, &sets[index].0[..])?;
    }
    Ok(ready)
}

/// Serves `epoll_wait`, `epoll_pwait` and `epoll_pwait2`.
pub fn epoll_wait(thread: &mut Thread, request: Request) -> Result<u64> {
    const EVENT_LEN: u64 = size_of::<libc::epoll_event>() as u64;
    /// Events beyond these stay for the next call.
    const MAX_EVENTS: i32 = 4096;
    let [_, address, count, _, mask, _] = request.args;
    let count = (count as i32).clamp(0, MAX_EVENTS) as u64;
    if !thread.memory().allows(address, count * EVENT_LEN, true) {
        return Err(Errno::FAULT);
    }
    // The kernel fills a buffer of the runner's. If it had the guest's, pinning that page would
    // restart the call and its time-out.
    let mut events = vec![0u8; (count * EVENT_LEN) as usize];
    let mask = if request.number == libc::SYS_epoll_wait { 0 } else { mask };
    let timeout = if request.number == libc::SYS_epoll_pwait2 { In } else { Int };
    let ready = with_waiting_mask(thread, mask, |thread, mask| {
        let call = Call::new(thread, request, &[Fd, Int, Int, timeout])?;
        call.lend(1, &mut events[..]).with(2, count).lend(4, mask).with(5, 8).run()
    })?;
    thread.memory().write_bytes(address, &events[..(ready * EVENT_LEN) as usize])?;
    Ok(ready)
}
