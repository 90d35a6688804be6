//! The verbs that query the device and its ports.

use core::ffi::{c_int, c_uint};
use core::mem::MaybeUninit;

use verbring_abi::Errno;
use verbring_abi::verbs::{
    gid_type, ibv_device_attr, ibv_device_attr_ex, ibv_gid_entry, ibv_port_attr, ibv_values_ex,
    port_state,
};

use crate::context::Context;
use crate::object::{code, minus_one, set_errno, store};

#[unsafe(no_mangle)]
extern "C" fn ibv_query_device(
    context: &Context,
    attr: &mut MaybeUninit<ibv_device_attr>,
) -> c_int {
    code(store(attr, context.raw.query_device()))
}

/// `struct ibv_device_attr_ex` as it is today.
#[repr(C)]
struct DeviceAttributes {
    old: ibv_device_attr_ex,
    unsupported: [u32; 11],
    ports: u32,
}

pub unsafe extern "C" fn query_device_ex(
    context: &Context,
    _input: *const u32,
    out: *mut u8,
    size: usize,
) -> c_int {
    const { assert!(size_of::<DeviceAttributes>() == 400) };
    code(context.raw.query_device_ex().map(|old| {
        let ports = old.orig_attr.phys_port_cnt.into();
        let attr = DeviceAttributes { old, unsupported: [0; _], ports };
        // SAFETY: by the verb's contract, `out` has `size` writable bytes.
        unsafe {
            out.write_bytes(0, size);
            out.copy_from_nonoverlapping((&raw const attr).cast(), size.min(size_of_val(&attr)));
        }
    }))
}

pub extern "C" fn query_values(context: &Context, values: &mut ibv_values_ex) -> c_int {
    code(context.raw.query_values(*values).map(|answer| *values = answer))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_port(
    context: &Context,
    port: u8,
    attr: &mut MaybeUninit<ibv_port_attr>,
) -> c_int {
    code(store(attr, context.raw.query_port(port)))
}

/// In units of 100 Mbit/s: the rate of a lane times the number of lanes.
fn port_speed(port: &ibv_port_attr) -> Result<u64, Errno> {
    // Each is indexed by the one bit that is set in its field. The rates are SDR to NDR.
    const RATES: [u64; 8] = [25, 50, 100, 100, 140, 250, 500, 1000];
    const LANES: [u64; 5] = [1, 4, 8, 12, 2];
    if port.state != port_state::ACTIVE {
        return Ok(0);
    }
    let rate = RATES.get(port.active_speed.trailing_zeros() as usize);
    let lanes = LANES.get(port.active_width.trailing_zeros() as usize);
    rate.zip(lanes).map(|(rate, lanes)| rate * lanes).ok_or(Errno::EOPNOTSUPP)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_port_speed(
    context: &Context,
    port: u32,
    speed: &mut MaybeUninit<u64>,
) -> c_int {
    let Ok(port) = u8::try_from(port) else { return set_errno(Errno::EINVAL) };
    code(store(speed, context.raw.query_port(port).and_then(|port| port_speed(&port))))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_gid(
    context: &Context,
    port: u8,
    index: c_int,
    gid: &mut MaybeUninit<[u8; 16]>,
) -> c_int {
    minus_one(store(gid, context.raw.query_gid(port, index).map(|gid| gid.raw)))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_pkey(
    context: &Context,
    port: u8,
    index: c_int,
    pkey: &mut MaybeUninit<u16>,
) -> c_int {
    minus_one(store(pkey, context.raw.query_pkey(port, index)))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_pkey_index(context: &Context, port: u8, pkey: u16) -> c_int {
    let mut table = (0..).map_while(|index| context.raw.query_pkey(port, index).ok());
    table
        .position(|known| known == pkey)
        .map_or_else(|| minus_one(Err(Errno(libc::ENOENT))), |index| index as c_int)
}

/// In the older numbering, InfiniBand and RoCE v1 are both zero.
#[unsafe(no_mangle)]
extern "C" fn ibv_query_gid_type(
    context: &Context,
    port: u8,
    index: c_uint,
    kind: &mut MaybeUninit<c_uint>,
) -> c_int {
    let found = match context.raw.query_gid_entry(port, index) {
        Err(Errno::ENODATA) => Ok(0),
        entry => entry.map(|entry| (entry.gid_type == gid_type::ROCE_V2).into()),
    };
    minus_one(store(kind, found))
}

fn gid_entry(context: &Context, port: u32, index: u32) -> Result<ibv_gid_entry, Errno> {
    context.raw.query_gid_entry(port.try_into().map_err(|_| Errno::EINVAL)?, index)
}

fn check_entry_format(flags: u32, size: usize) -> Result<(), Errno> {
    if flags == 0 && size >= size_of::<ibv_gid_entry>() { Ok(()) } else { Err(Errno::EINVAL) }
}

#[unsafe(no_mangle)]
extern "C" fn _ibv_query_gid_ex(
    context: &Context,
    port: u32,
    index: u32,
    entry: &mut MaybeUninit<ibv_gid_entry>,
    flags: u32,
    size: usize,
) -> c_int {
    let found = check_entry_format(flags, size).and_then(|()| gid_entry(context, port, index));
    code(store(entry, found))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn _ibv_query_gid_table(
    context: &Context,
    entries: *mut ibv_gid_entry,
    room: usize,
    flags: u32,
    size: usize,
) -> isize {
    let fill = || {
        check_entry_format(flags, size)?;
        let mut count = 0;
        for port in 1..=context.raw.query_device()?.phys_port_cnt {
            for index in 0..context.raw.query_port(port)?.gid_tbl_len as u32 {
                match gid_entry(context, port.into(), index) {
                    Err(Errno::ENODATA) => continue,
                    Ok(_) if count == room => return Err(Errno::EINVAL),
                    // SAFETY: by the verb's contract, `entries` has room for this many entries of
                    // `size` bytes.
                    entry => unsafe { entries.byte_add(count * size).write(entry?) },
                }
                count += 1;
            }
        }
        Ok(count as isize)
    };
    fill().unwrap_or_else(|errno| -set_errno(errno) as isize)
}
