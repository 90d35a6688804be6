//! The layout common to all objects that a C program gets, and the ways in which C verbs report
//! failure.

use alloc::boxed::Box;
use core::cell::UnsafeCell;
use core::ffi::c_int;
use core::mem::MaybeUninit;
use core::ops::Deref;
use core::ptr;

use verbring_abi::Errno;
use verbring_guest::raw::Refused;

/// The C structure that the program sees, followed by the Rust object that implements it.
#[repr(C)]
pub struct Object<C, T> {
    /// The program may write to it at any time.
    pub shown: UnsafeCell<C>,
    inner: T,
}

impl<C, T> Object<C, T> {
    /// The offset of the Rust object from the program's pointer.
    pub const INNER: usize = core::mem::offset_of!(Self, inner);

    pub fn from_parts(shown: C, inner: T) -> Self {
        Self { shown: UnsafeCell::new(shown), inner }
    }

    pub fn new(shown: C, inner: T) -> *mut Self {
        Box::into_raw(Box::new(Self::from_parts(shown, inner)))
    }

    /// The program's pointer to this object, as the integer that the ABI's structures store.
    pub fn address(&self) -> u64 {
        ptr::from_ref(self).expose_provenance() as u64
    }

    /// The object that a pointer field of a C structure refers to. Null gives `EINVAL`.
    ///
    /// # Safety
    ///
    /// `address` must be null or that of a living object of this kind.
    pub unsafe fn at<'a>(address: u64) -> Result<&'a Self, Errno> {
        // SAFETY: the caller promises that the pointer is null or points to a live object of this
        // type.
        unsafe { ptr::with_exposed_provenance::<Self>(address as usize).as_ref() }
            .ok_or(Errno::EINVAL)
    }

    /// Frees the object if `destroy` succeeds, and returns zero or the error number.
    ///
    /// # Safety
    ///
    /// `object` must be null or come from [`Object::new`], and no other thread may be using it.
    pub unsafe fn destroy(
        object: *mut Self,
        destroy: impl FnOnce(&T) -> Result<(), Errno>,
    ) -> c_int {
        // SAFETY: the caller promises that the pointer is null or points to a live object of this
        // type.
        let outcome =
            unsafe { object.as_ref() }.map_or(Err(Errno::EINVAL), |object| destroy(object));
        // SAFETY: the pointer is not null, so it came from the `Box` in `new`, and the caller
        // promises that no other thread is using it.
        code(outcome.map(|()| drop(unsafe { Box::from_raw(object) })))
    }
}

impl<C, T> Deref for Object<C, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.inner
    }
}

#[cold]
pub fn set_errno(errno: Errno) -> c_int {
    // SAFETY: `system::errno` returns the address of the calling thread's `errno`.
    unsafe { *crate::system::errno() = errno.0 };
    errno.0
}

/// Zero or the error number, which also goes to `errno`.
pub fn code(outcome: Result<(), Errno>) -> c_int {
    outcome.map_or_else(set_errno, |()| 0)
}

/// Zero, or -1 with `errno` set.
pub fn minus_one(outcome: Result<(), Errno>) -> c_int {
    -c_int::from(code(outcome) != 0)
}

/// The object, or null with `errno` set.
pub fn pointer<T>(create: impl FnOnce() -> Result<*mut T, Errno>) -> *mut T {
    create().inspect_err(|errno| _ = set_errno(*errno)).unwrap_or(ptr::null_mut())
}

/// Gives a query's answer to the program.
pub fn store<T>(place: &mut MaybeUninit<T>, value: Result<T, Errno>) -> Result<(), Errno> {
    value.map(|value| _ = place.write(value))
}

/// The `bad_wr` argument of a post verb, which may be null.
pub type BadRequest<'a, W> = Option<&'a mut MaybeUninit<*const W>>;

#[inline(always)]
pub fn posted<W>(outcome: Result<(), Refused<W>>, bad_wr: BadRequest<W>) -> c_int {
    let Err(Refused { request, errno }) = outcome else { return 0 };
    if let Some(place) = bad_wr {
        place.write(request);
    }
    set_errno(errno)
}
