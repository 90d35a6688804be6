//! Loads or links the functions of libibverbs into one table, and converts their several error
//! conventions to `Result`.

use std::ffi::{c_int, c_void};
use std::io;
use std::ptr::NonNull;
use std::sync::LazyLock;

use verbring_abi::Errno;
use verbring_abi::verbs::*;

/// A pointer to something that the library made. It owns nothing.
#[repr(transparent)]
pub struct Object<T>(NonNull<T>);

// SAFETY: verbs objects may be used from any thread, and from several at once.
unsafe impl<T> Send for Object<T> {}
// SAFETY: libibverbs is thread-safe, so several threads may use one object at once.
unsafe impl<T> Sync for Object<T> {}

impl<T> Copy for Object<T> {}

impl<T> Clone for Object<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Object<T> {
    pub fn as_ptr(self) -> *mut T {
        self.0.as_ptr()
    }

    /// The pointer as our copies of the C structures hold it.
    pub fn address(self) -> u64 {
        self.0.expose_provenance().get() as u64
    }

    pub fn cast<U>(self) -> Object<U> {
        Object(self.0.cast())
    }
}

/// The result of a verb that returns a pointer. On failure it is null, and `errno` is set.
pub type Created<T> = Option<Object<T>>;

/// The address of `value`, for a pointer field in one of our copies of the C structures.
pub fn address_of<T: ?Sized>(value: &T) -> u64 {
    std::ptr::from_ref(value).expose_provenance() as u64
}

/// A verbs structure with zeroed space after it. Ours have the layout of libibverbs in 2017, and a
/// newer library may access fields that were added since.
#[derive(Default)]
#[repr(C)]
pub struct Grown<T> {
    pub known: T,
    pub later: [u64; 4],
}

impl<T> From<T> for Grown<T> {
    fn from(known: T) -> Self {
        Self { known, later: [0; _] }
    }
}

macro_rules! functions {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        pub struct Functions {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl Functions {
            #[cfg(not(feature = "rdma-sys"))]
            fn find() -> Result<Self, String> {
                let describe = |error: libloading::Error| error.to_string();
                // SAFETY: loading libibverbs has no preconditions. The library is leaked, so the
                // function pointers stay valid, and their types are those in its header.
                unsafe {
                    let library = libloading::Library::new("libibverbs.so.1").map_err(describe)?;
                    let library = Box::leak(Box::new(library));
                    Ok(Self {
                        $($name: *library.get(stringify!($name).as_bytes()).map_err(describe)?,)*
                    })
                }
            }

            #[cfg(feature = "rdma-sys")]
            #[allow(clippy::missing_transmute_annotations, reason = "each field has its type")]
            fn find() -> Result<Self, String> {
                // SAFETY: rdma-sys and this table declare the same C functions, with structures of
                // the same layout.
                unsafe { Ok(Self { $($name: std::mem::transmute(linked::$name as *const ()),)* }) }
            }
        }
    };
}

#[cfg(feature = "rdma-sys")]
mod linked {
    pub use rdma_sys::*;

    // rdma-sys leaves this one out. Only its address is taken.
    unsafe extern "C" {
        pub fn _ibv_query_gid_ex();
    }
}

functions! {
    ibv_get_device_list(&mut c_int) -> Created<Object<ibv_device>>;
    ibv_free_device_list(Object<Object<ibv_device>>);
    ibv_open_device(Object<ibv_device>) -> Created<ibv_context>;
    ibv_close_device(Object<ibv_context>) -> c_int;
    ibv_query_device(Object<ibv_context>, &mut ibv_device_attr) -> c_int;
    ibv_query_port(Object<ibv_context>, u8, &mut Grown<ibv_port_attr>) -> c_int;
    ibv_query_gid(Object<ibv_context>, u8, u32, &mut ibv_gid) -> c_int;
    _ibv_query_gid_ex(Object<ibv_context>, u32, u32, &mut ibv_gid_entry, u32, usize) -> c_int;
    ibv_query_pkey(Object<ibv_context>, u8, u32, &mut u16) -> c_int;
    ibv_get_async_event(Object<ibv_context>, &mut ibv_async_event) -> c_int;
    ibv_ack_async_event(&ibv_async_event);
    ibv_alloc_pd(Object<ibv_context>) -> Created<ibv_pd>;
    ibv_dealloc_pd(Object<ibv_pd>) -> c_int;
    ibv_reg_mr_iova2(Object<ibv_pd>, *mut u8, usize, u64, u32) -> Created<ibv_mr>;
    ibv_dereg_mr(Object<ibv_mr>) -> c_int;
    ibv_create_comp_channel(Object<ibv_context>) -> Created<ibv_comp_channel>;
    ibv_destroy_comp_channel(Object<ibv_comp_channel>) -> c_int;
    ibv_create_cq(Object<ibv_context>, u32, *mut c_void, Object<ibv_comp_channel>, u32)
        -> Created<ibv_cq>;
    ibv_resize_cq(Object<ibv_cq>, u32) -> c_int;
    ibv_destroy_cq(Object<ibv_cq>) -> c_int;
    ibv_get_cq_event(Object<ibv_comp_channel>, &mut Created<ibv_cq>, &mut u64) -> c_int;
    ibv_ack_cq_events(Object<ibv_cq>, u32);
    ibv_create_srq(Object<ibv_pd>, &mut ibv_srq_init_attr) -> Created<ibv_srq>;
    ibv_modify_srq(Object<ibv_srq>, &mut ibv_srq_attr, u32) -> c_int;
    ibv_query_srq(Object<ibv_srq>, &mut ibv_srq_attr) -> c_int;
    ibv_destroy_srq(Object<ibv_srq>) -> c_int;
    ibv_create_qp(Object<ibv_pd>, &mut ibv_qp_init_attr) -> Created<ibv_qp>;
    ibv_modify_qp(Object<ibv_qp>, &mut ibv_qp_attr, u32) -> c_int;
    ibv_query_qp(Object<ibv_qp>, &mut ibv_qp_attr, u32, &mut ibv_qp_init_attr) -> c_int;
    ibv_destroy_qp(Object<ibv_qp>) -> c_int;
    ibv_create_ah(Object<ibv_pd>, &mut ibv_ah_attr) -> Created<ibv_ah>;
    ibv_init_ah_from_wc(Object<ibv_context>, u8, &ibv_wc, &ibv_grh, &mut ibv_ah_attr) -> c_int;
    ibv_destroy_ah(Object<ibv_ah>) -> c_int;
    ibv_attach_mcast(Object<ibv_qp>, &ibv_gid, u16) -> c_int;
    ibv_detach_mcast(Object<ibv_qp>, &ibv_gid, u16) -> c_int;
    ibv_resolve_eth_l2_from_gid(Object<ibv_context>, &mut ibv_ah_attr, &mut [u8; 6], &mut u16)
        -> c_int;
}

/// The function table, or the reason why the library could not be loaded.
pub fn functions() -> Result<&'static Functions, &'static str> {
    static FUNCTIONS: LazyLock<Result<Functions, String>> = LazyLock::new(Functions::find);
    FUNCTIONS.as_ref().map_err(String::as_str)
}

/// Runs a verb, and returns its result and the `errno` that it set. Not every failure sets one, so
/// the default is `EINVAL`.
fn with_errno<T>(verb: impl FnOnce() -> T) -> (T, Errno) {
    // SAFETY: every thread has its own `errno`.
    unsafe { libc::__errno_location().write(0) };
    let result = verb();
    let errno = io::Error::last_os_error().raw_os_error().filter(|errno| *errno != 0);
    (result, errno.map_or(Errno::EINVAL, |errno| Errno(errno.saturating_abs())))
}

/// Runs a verb that returns a pointer, and retries it after `EINTR`.
pub fn created<T>(mut verb: impl FnMut() -> Created<T>) -> Result<Object<T>, Errno> {
    loop {
        match with_errno(&mut verb) {
            (None, Errno::EINTR) => continue,
            (object, errno) => return object.ok_or(errno),
        }
    }
}

/// Runs a verb that returns a status. Most verbs return an error number, some return -1 and set
/// `errno`, and some providers return a negated error number. All three are accepted.
pub fn done(verb: impl FnOnce() -> c_int) -> Result<(), Errno> {
    match with_errno(verb) {
        (-1, errno) => Err(errno),
        (code, _) => Errno::check(code.saturating_abs()),
    }
}

/// Runs a verb that returns a status and fills in a value, and returns that value.
pub fn filled<T: Default>(verb: impl FnOnce(&mut T) -> c_int) -> Result<T, Errno> {
    let mut value = T::default();
    done(|| verb(&mut value))?;
    Ok(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn failing_with<T>(errno: c_int, result: T) -> T {
        // SAFETY: every thread has its own `errno`.
        unsafe { libc::__errno_location().write(errno) };
        result
    }

    #[test]
    fn every_way_of_failing_gives_its_error_number() {
        let outcomes = [libc::ENOMEM, -libc::ENOMEM].map(|code| done(|| code));
        assert_eq!(outcomes, [Err(Errno::ENOMEM); 2]);
        assert_eq!(done(|| failing_with(libc::EAGAIN, -1)), Err(Errno::EAGAIN));
        assert_eq!(done(|| failing_with(libc::EAGAIN, 0)), Ok(()));
        failing_with(libc::EBUSY, ());
        assert_eq!(done(|| -1), Err(Errno::EINVAL));
        let mut errors = [libc::EINTR, libc::EPERM].into_iter();
        let outcome = created::<u8>(|| failing_with(errors.next().unwrap(), None));
        assert_eq!(outcome.err(), Some(Errno::EPERM));
    }
}
