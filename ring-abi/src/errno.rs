use core::fmt;

/// A positive Linux error number, which is how verbs report failure.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Errno(pub i32);

macro_rules! error_numbers {
    ($($name:ident = $number:literal, $text:literal;)*) => {
        impl Errno {
            $(#[doc = $text] pub const $name: Self = Self($number);)*
        }

        impl fmt::Display for Errno {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self.0 {
                    $($number => write!(f, "{} ({})", $text, stringify!($name)),)*
                    number => write!(f, "error number {number}"),
                }
            }
        }
    };
}

error_numbers! {
    EPERM = 1, "not permitted";
    ENOENT = 2, "no such entry";
    EINTR = 4, "interrupted";
    EIO = 5, "input/output error";
    EAGAIN = 11, "nothing is waiting";
    ENOMEM = 12, "out of memory, queue space or objects";
    EFAULT = 14, "bad address";
    EBUSY = 16, "still in use";
    EEXIST = 17, "exists already";
    ENODEV = 19, "no such device";
    EINVAL = 22, "invalid argument";
    ENOSPC = 28, "no room for the answer";
    ENOSYS = 38, "no such command";
    ENODATA = 61, "the entry is empty";
    EPROTONOSUPPORT = 93, "not a header of this protocol";
    EOPNOTSUPP = 95, "not supported";
    EADDRINUSE = 98, "the port is in use";
    EADDRNOTAVAIL = 99, "the address is not available";
    EISCONN = 106, "connected already";
    ETIMEDOUT = 110, "timed out";
    EHOSTUNREACH = 113, "no route to the address";
}

impl Errno {
    /// The C form of a result: zero or the error number.
    pub fn code(result: Result<(), Self>) -> i32 {
        result.map_or_else(|errno| errno.0, |()| 0)
    }

    /// The reverse of [`Errno::code`].
    pub fn check(code: i32) -> Result<(), Self> {
        if code == 0 { Ok(()) } else { Err(Self(code)) }
    }
}

impl fmt::Debug for Errno {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl core::error::Error for Errno {}
