//! A guest that misbehaves: by hand in tests, or as a string of bytes dictates.
//!
//! [`ports`] and [`rings`] are the bodies of the fuzzers and of their seeded twins. They panic if the
//! device panics, or if a bystander on the same fabric comes to harm.
#![allow(missing_docs, reason = "test code, whose names are those of the verbs")]

mod attack;
mod bare_guest;
mod bystander;
mod calls;
mod entries;

use attack::Attack;
pub use bare_guest::{BareGuest, DEPTH, NOWHERE};

/// Calls verbs in any order, from before the pool and the boards exist to the end of the device.
pub fn ports(input: &[u8]) {
    Attack::run(input, |attack| {
        if attack.choose(8) != 0 {
            attack.honestly(Attack::set_up);
        }
        while attack.goes_on() {
            if attack.choose(8) == 0 { attack.touch_a_ring() } else { attack.call_a_verb() }
        }
    });
}

/// Writes to the rings and boards of working queues, and now and then changes a queue.
pub fn rings(input: &[u8]) {
    Attack::run(input, |attack| {
        attack.honestly(|attack| {
            attack.set_up();
            attack.attach_every_ring();
        });
        while attack.goes_on() {
            if attack.choose(16) == 0 { attack.call_a_verb() } else { attack.touch_a_ring() }
        }
    });
}
