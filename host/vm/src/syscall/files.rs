//! Calls that create, renumber, list or close descriptors.

use rustix::fs::{self, SeekFrom};
use rustix::io::{self, Errno, FdFlags, Result};
use zerocopy::IntoBytes;

use super::Request;
use super::forward::Arg::{Buf, Fd, Int};
use super::forward::{Arg, Call, adopt, forward};
use crate::descriptors::Descriptor;
use crate::thread::Thread;

fn copy(thread: &Thread, number: u64, close_on_exec: bool) -> Result<Descriptor> {
    let old = thread.descriptors().get(number as i32)?;
    let host = if close_on_exec { io::fcntl_dupfd_cloexec(&old, 0)? } else { io::dup(&old)? };
    let mut copy = Descriptor::new(host, old.lists_table);
    copy.device = old.device.clone();
    Ok(copy)
}

pub fn duplicate(thread: &Thread, number: u64, lowest: u32, close_on_exec: bool) -> Result<u64> {
    if u64::from(lowest) >= thread.descriptors().limit() {
        return Err(Errno::INVAL);
    }
    let copy = copy(thread, number, close_on_exec)?;
    thread.descriptors().check_room(1, lowest as i32)?;
    Ok(thread.descriptors().insert(copy, lowest as i32) as u64)
}

pub fn dup2(thread: &mut Thread, Request { number, args: [old, new, ..] }: Request) -> Result<u64> {
    if old as i32 == new as i32 {
        return thread.descriptors().get(old as i32).map(|_| new);
    }
    dup3(thread, Request { number, args: [old, new, 0, 0, 0, 0] })
}

pub fn dup3(thread: &mut Thread, request: Request) -> Result<u64> {
    let [old, new, flags, ..] = request.args.map(|value| u64::from(value as u32));
    if old == new || flags & !(libc::O_CLOEXEC as u64) != 0 {
        return Err(Errno::INVAL);
    }
    if new >= thread.descriptors().limit() {
        return Err(Errno::BADF);
    }
    thread.descriptors().replace(new as i32, copy(thread, old, flags != 0)?);
    Ok(new)
}

pub fn close_range(thread: &mut Thread, request: Request) -> Result<u64> {
    let [first, last, flags, ..] = request.args.map(|value| value as u32);
    if first > last || flags & !libc::CLOSE_RANGE_CLOEXEC != 0 {
        return Err(Errno::INVAL);
    }
    let table = thread.descriptors();
    for number in
        table.numbers().into_iter().filter(|number| (first..=last).contains(&(*number as u32)))
    {
        // Another thread may have closed it meanwhile.
        let _ = match flags {
            0 => table.close(number),
            _ => table.get(number).and_then(|open| io::fcntl_setfd(open, FdFlags::CLOEXEC)),
        };
    }
    Ok(0)
}

/// Serves a call whose argument `index` receives two descriptors.
pub fn open_pair(thread: &Thread, request: Request, kinds: &[Arg], index: usize) -> Result<u64> {
    let mut pair = [0i32; 2];
    thread.descriptors().check_room(2, 0)?;
    thread.memory().write(request.args[index], &[-1i32; 2])?;
    Call::new(thread, request, kinds)?.lend(index, &mut pair).run()?;
    thread.memory().write(request.args[index], &pair.map(|host| adopt(thread, host, false)))?;
    Ok(0)
}

pub fn getdents64(thread: &mut Thread, request: Request) -> Result<u64> {
    const ENTRY_LEN: u16 = 32;
    let [number, buffer, size, ..] = request.args;
    let folder = thread.descriptors().get(number as i32)?;
    if !folder.lists_table {
        return forward(thread, request, &[Fd, Buf, Int]);
    }
    // The folder's position is the next descriptor to list.
    let mut position = fs::tell(&folder)?;
    let mut entries = Vec::new();
    let numbers = thread.descriptors().numbers().into_iter().map(|number| number as u64);
    let numbers = numbers.filter(move |number| *number >= position);
    for number in numbers.take((size as u32 / u32::from(ENTRY_LEN)) as usize) {
        position = number + 1;
        let end = entries.len() + usize::from(ENTRY_LEN);
        let name = number.to_string();
        let inode_and_next = [position; 2];
        entries.extend(
            [inode_and_next.as_bytes(), ENTRY_LEN.as_bytes(), &[libc::DT_UNKNOWN], name.as_bytes()]
                .concat(),
        );
        entries.resize(end, 0);
    }
    thread.memory().write_bytes(buffer, &entries)?;
    fs::seek(&folder, SeekFrom::Start(position))?;
    Ok(entries.len() as u64)
}
