//! The outcome of one attempt at a work request, and its encoding as a byte. Between processes,
//! that byte is the ACK or the NAK code.

use std::time::Duration;

use verbring_abi::verbs::wc_status;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Done,
    /// No queue pair accepted the request. On hardware the requester would time out.
    Lost,
    /// The peer's adapter no longer exists, so retrying is pointless.
    Gone,
    /// An RNR NAK: no receive was posted. Carries the responder's RNR timer.
    NotReady(u8),
    /// The request has revoked a memory window's key, and continues once no copy uses that key.
    Revoking,
    /// The copy was interrupted, or something that it needs, such as a peer's memory, is
    /// unavailable for now. The request is tried again soon, without using up a retry.
    Postponed,
    /// Carries the status of the request's completion.
    Failed(u8),
}

/// What a step of a work request gives, or the verdict that ends this attempt at it.
pub type Attempt<T = ()> = Result<T, Verdict>;

impl Verdict {
    /// A queue has no receive for a datagram or a frame, but may get one soon, so it should be
    /// tried again.
    pub const NO_RECEIVE: Self = Self::NotReady(0);
    pub const LOCAL_LENGTH: Self = Self::Failed(wc_status::LOC_LEN_ERR as u8);
    pub const LOCAL_PROTECTION: Self = Self::Failed(wc_status::LOC_PROT_ERR as u8);
    pub const INVALID_REQUEST: Self = Self::Failed(wc_status::REM_INV_REQ_ERR as u8);
    pub const REMOTE_ACCESS: Self = Self::Failed(wc_status::REM_ACCESS_ERR as u8);
    pub const REMOTE_OPERATION: Self = Self::Failed(wc_status::REM_OP_ERR as u8);
    pub const LOCAL_OPERATION: Self = Self::Failed(wc_status::LOC_QP_OP_ERR as u8);
    pub const BAD_BIND: Self = Self::Failed(wc_status::MW_BIND_ERR as u8);

    /// Whether the outcome arises on the requester's side, and so is reported even on an unreliable
    /// service.
    pub fn is_local(self) -> bool {
        use Verdict as V;
        matches!(
            self,
            V::LOCAL_LENGTH | V::LOCAL_PROTECTION | V::LOCAL_OPERATION | V::BAD_BIND | V::Revoking
        )
    }
}

impl From<Verdict> for u8 {
    #[inline]
    fn from(verdict: Verdict) -> Self {
        match verdict {
            Verdict::Done => 0,
            Verdict::Lost | Verdict::Revoking => 1,
            Verdict::Gone => 2,
            Verdict::Postponed => 3,
            Verdict::NotReady(timer) => 0x40 | timer,
            Verdict::Failed(status) => 0x80 | status,
        }
    }
}

impl From<u8> for Verdict {
    #[inline]
    fn from(byte: u8) -> Self {
        match byte {
            0 => Self::Done,
            2 => Self::Gone,
            3 => Self::Postponed,
            0x40..0x60 => Self::NotReady(byte & 0x1f),
            0x81.. => Self::Failed(byte & 0x7f),
            _ => Self::Lost,
        }
    }
}

/// The delay that a five-bit RNR timer stands for. It doubles every second step; zero is longest.
pub fn rnr_delay(timer: u8) -> Duration {
    Duration::from_micros(match timer {
        0 => 10 << 16,
        1 => 10,
        _ => (if timer.is_multiple_of(2) { 10 } else { 15 }) << (timer / 2),
    })
}

/// The delay that a five-bit transport timeout stands for, but at least a millisecond, as on
/// hardware. Zero means an infinite timeout: retries never run out, and are spaced as for the
/// common value 14.
pub fn retry_delay(timeout: u8) -> Duration {
    Duration::from_nanos(4096 << if timeout == 0 { 14 } else { timeout.max(8) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn timers_match_the_table_of_the_specification() {
        let micros = [0, 1, 2, 3, 12, 13, 31].map(|timer| rnr_delay(timer).as_micros());
        assert_eq!(micros, [655_360, 10, 20, 30, 640, 960, 491_520]);
        assert_eq!(retry_delay(14).as_micros(), 67_108);
    }
}
