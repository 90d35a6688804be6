//! How an adapter knows that no peer is still copying with a key that it has revoked.
//!
//! Before a run of copies, a peer takes a *claim* by setting a word in the segment of the memory's
//! owner. After revoking a key, the owner waits for the claim to end. If the claimant is stopped,
//! the owner *breaks* the claim instead. That is safe because the claimant's copies are restartable
//! sequences, which check the word again before they continue.

use std::fs;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

use super::descriptors::with_spare;
use super::segment::Claims;
use crate::copying::Thread;

/// The claim is held. The low 32 bits of the word are then the claimant's thread ID.
const HELD: u64 = 1 << 32;
/// The owner is waiting, so the claimant should release the claim after its current work request.
const AWAITED: u64 = 1 << 33;
pub const BROKEN: u64 = 1 << 34;
/// The C library has not registered the claimant's thread for restartable sequences.
const UNBREAKABLE: u64 = 1 << 35;
/// The remaining high bits count claims, so that a waiting owner can tell one from the next.
const ONE_CLAIM: u64 = 1 << 36;

/// How often to yield to a claimant before asking the kernel whether it runs.
const YIELDS: usize = 32;

pub struct Claim<'a> {
    pub word: &'a AtomicU64,
    released: u64,
}

impl<'a> Claim<'a> {
    /// Takes a claim without waiting. It fails only if other threads hold every word. A key or
    /// queue pair state that is checked afterwards can be relied on until the claim is dropped or
    /// broken.
    #[inline]
    pub fn take(claims: &'a Claims) -> Option<Self> {
        let thread = Thread::current();
        let holder = HELD | u64::from(thread.id) | if thread.restarts { 0 } else { UNBREAKABLE };
        for word in &claims.0 {
            let free = word.load(Relaxed) & !(ONE_CLAIM - 1);
            if word.compare_exchange(free, free | holder, Acquire, Relaxed).is_ok() {
                // Pairs with the owner's fence between revoking a key and `wait_out`. Either we see
                // the key revoked, or the owner sees this claim and waits for it.
                fence(SeqCst);
                return Some(Self { word, released: free.wrapping_add(ONE_CLAIM) });
            }
        }
        None
    }

    pub fn is_broken(&self) -> bool {
        self.word.load(SeqCst) & BROKEN != 0
    }

    #[inline]
    pub fn is_awaited(&self) -> bool {
        self.word.load(Relaxed) & AWAITED != 0
    }
}

impl Drop for Claim<'_> {
    #[inline]
    fn drop(&mut self) {
        self.word.store(self.released, Release);
    }
}

impl Claims {
    /// For the owner: returns once no claim that is held now can touch memory any more. That takes
    /// at most as long as one work request's copy.
    pub fn wait_out(&self) {
        for word in &self.0 {
            wait_out(word);
        }
    }

    /// Owner: frees the words of a peer that has died.
    pub fn clear(&self) {
        for word in &self.0 {
            word.store(0, Relaxed);
        }
    }
}

fn wait_out(word: &AtomicU64) {
    // Pairs with the release in `drop`: the copy is over before the memory is reused.
    let claim = word.load(Acquire);
    if claim & HELD == 0 {
        return;
    }
    let mut yields = if claim & BROKEN == 0 { YIELDS } else { 0 };
    loop {
        let now = word.load(Acquire);
        if (now ^ claim) & !(AWAITED | BROKEN) != 0 {
            return;
        }
        let mut request = AWAITED;
        if yields > 0 {
            yields -= 1;
        } else {
            match activity(claim as u32) {
                Activity::Ended => return,
                // The thread was seen halted after the claim was broken, so when it runs again its
                // sequence restarts and finds the claim broken.
                Activity::Halted if now & BROKEN != 0 => return,
                Activity::Halted if claim & UNBREAKABLE == 0 => request |= BROKEN,
                Activity::Halted | Activity::Working => {}
            }
        }
        if now & request != request {
            // If this fails, the claim has ended or another thread has set the bits.
            let _ = word.compare_exchange(now, now | request, SeqCst, Relaxed);
        }
        std::thread::yield_now();
    }
}

enum Activity {
    /// Running, runnable or waiting for a page. It may be inside a system call that copies.
    Working,
    /// Stopped, traced, frozen or asleep.
    Halted,
    Ended,
}

fn activity(thread: u32) -> Activity {
    let stat = match with_spare(|| fs::read(format!("/proc/{thread}/task/{thread}/stat"))) {
        Ok(stat) => stat,
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH)) => {
            return Activity::Ended;
        }
        Err(_) => return Activity::Working,
    };
    // The state follows the last `)`. The thread's name comes before it, and may hold any byte.
    match stat.rsplit(|byte| *byte == b')').next() {
        Some([_, b'Z' | b'X', ..]) => Activity::Ended,
        Some([_, b'S' | b'T' | b't', ..]) => Activity::Halted,
        _ => Activity::Working,
    }
}
