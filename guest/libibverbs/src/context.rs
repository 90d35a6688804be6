//! Device contexts, and the function tables through which the inline functions of `verbs.h` call
//! the library.

use alloc::boxed::Box;
use core::ffi::c_int;
use core::mem::offset_of;
use core::ptr;

use verbring_abi::Errno;
use verbring_abi::verbs::ibv_context;
use verbring_guest::raw;

use crate::device::Device;
use crate::object::{Object, minus_one, pointer};
use crate::system::Notifier;
use crate::{cq, ethernet, qp, qp_init, queries, srq, windows};

pub struct Open {
    pub raw: raw::Context,
    pub(crate) notifier: Notifier,
    /// Stands in for the kernel's descriptor, which programs duplicate to share a context.
    _commands: Notifier,
}

pub type Context = Object<ibv_context, Open>;

/// `struct verbs_context`: a table of functions, followed by the `ibv_context`. The table's last
/// word holds the size of the C structure.
#[repr(C)]
struct Extended {
    functions: [u64; 40],
    context: Context,
}

/// The functions, each with its byte offset from the `ibv_context`. The others stay null, and the
/// inline functions of `verbs.h` then report them as unsupported.
fn functions() -> [(isize, *const ()); 24] {
    [
        (-168, ethernet::destroy_table as _),
        (-160, ethernet::create_table as _),
        (-152, ethernet::destroy_wq as _),
        (-144, ethernet::modify_wq as _),
        (-136, ethernet::create_wq as _),
        (-128, queries::query_values as _),
        (-120, cq::create_extended as _),
        (-104, queries::query_device_ex as _),
        (-96, ethernet::destroy_flow as _),
        (-80, ethernet::create_flow as _),
        (-64, qp_init::open as _),
        (-56, qp_init::create_extended as _),
        (-48, srq::number as _),
        (-40, srq::create_extended as _),
        (-32, srq::open_xrcd as _),
        (-24, srq::close_xrcd as _),
        (64, windows::allocate as _),
        (72, windows::bind as _),
        (80, windows::deallocate as _),
        (96, cq::poll as _),
        (104, cq::notify as _),
        (168, srq::post_recv as _),
        (208, qp::post_send as _),
        (216, qp::post_recv as _),
    ]
}

#[unsafe(no_mangle)]
extern "C" fn ibv_open_device(device: Option<&Device>) -> *mut Context {
    pointer(|| {
        let device = device.ok_or(Errno::EINVAL)?;
        let raw = device.raw.open()?;
        let notifier = Notifier::new(|descriptor| raw.attach_notifier(descriptor))?;
        let _commands = Notifier::new(|_| Ok(()))?;
        let mut shown = ibv_context {
            device: ptr::from_ref(device).expose_provenance() as u64,
            cmd_fd: _commands.descriptor(),
            async_fd: notifier.descriptor(),
            num_comp_vectors: 1,
            abi_compat: u64::MAX,
            ..ibv_context::default()
        };
        let mut extension = [0; 40];
        extension[39] = (size_of_val(&extension) + size_of::<ibv_context>()) as u64;
        for (offset, function) in functions() {
            let place = match offset {
                ..0 => &mut extension[(40 + offset / 8) as usize],
                _ => &mut shown.ops[(offset as usize - offset_of!(ibv_context, ops)) / 8],
            };
            *place = function.expose_provenance() as u64;
        }
        let context = Object::from_parts(shown, Open { raw, notifier, _commands });
        Ok(Box::into_raw(Box::new(Extended { functions: extension, context }))
            .wrapping_byte_add(offset_of!(Extended, context))
            .cast())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_close_device(context: *mut Context) -> c_int {
    // SAFETY: the verb's contract, by which the context came from `ibv_open_device`.
    minus_one(unsafe {
        let whole = context.wrapping_byte_sub(offset_of!(Extended, context)).cast::<Extended>();
        context
            .as_ref()
            .map_or(Err(Errno::EINVAL), |open| open.raw.destroy())
            .map(|()| drop(Box::from_raw(whole)))
    })
}
