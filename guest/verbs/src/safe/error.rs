//! What can go wrong.

use verbring_abi::Errno;
use verbring_abi::verbs::{names, wc_status};

/// Why a call or an operation failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The device refused a verb.
    #[error("the device refused: {0}")]
    Refused(#[from] Errno),
    /// As many operations of this kind are outstanding as the queue pair is deep.
    #[error("the queue is full; await an earlier operation first")]
    QueueFull,
    /// A range does not lie within its buffer.
    #[error("the range does not lie within its buffer")]
    OutOfBounds,
    /// An atomic word does not lie at a multiple of 8.
    #[error("an atomic word must lie at a multiple of 8")]
    Misaligned,
    /// The bytes are too many or too few for an [`Endpoint`](crate::Endpoint) or a
    /// [`Remote`](crate::Remote).
    #[error("an endpoint has 32 bytes, and a remote place 12")]
    WrongLength,
    /// The message is longer than the range that was to receive it.
    #[error("the message is longer than its receive")]
    TooLong,
    /// The peer refused the key, the range or the length.
    #[error("the peer refused the request")]
    Denied,
    /// The request was allowed, but the peer's memory could not be used.
    #[error(
        "the peer's memory is out of reach; for the software adapter, its VMM must keep its RAM in a shared file"
    )]
    PeerMemory,
    /// The peer does not answer.
    #[error("the peer does not answer")]
    PeerLost,
    /// The adapter has no route to the address.
    #[error("the adapter has no route to the address")]
    NoRoute,
    /// Nobody listens at the address, or the peer has turned the connection down.
    #[error("nobody listens, or the peer has rejected the connection")]
    Rejected,
    /// The queue pair has failed, or was dropped or disconnected, before this operation's turn.
    #[error("the queue pair has failed or is gone")]
    Flushed,
    /// The limit of [`Device::timeout`](crate::Device::timeout) has passed.
    #[error("the time is over")]
    TimedOut,
    /// A time-out needs [`Platform::now`](crate::Platform::now).
    #[error("the platform has no clock for time-outs")]
    NoClock,
    /// Any other `IBV_WC_*` status.
    #[error("{:?}", names::wc_status(*.0 as i32))]
    Status(u32),
}

impl Error {
    pub(super) fn check(status: u32) -> Result<(), Self> {
        Err(match status {
            wc_status::SUCCESS => return Ok(()),
            wc_status::LOC_LEN_ERR => Self::TooLong,
            wc_status::REM_ACCESS_ERR | wc_status::REM_INV_REQ_ERR => Self::Denied,
            wc_status::REM_OP_ERR => Self::PeerMemory,
            wc_status::RETRY_EXC_ERR => Self::PeerLost,
            wc_status::WR_FLUSH_ERR => Self::Flushed,
            other => Self::Status(other),
        })
    }
}
