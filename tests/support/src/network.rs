//! A network namespace for programs that want an interface other than loopback.

use std::process::Command;

use crate::{has_namespaces, has_programs, run, with_time_limit};

/// Runs `test` and its children in a network of their own, which has loopback and 192.0.2.1, and
/// leads nowhere. The test is skipped where that cannot be had.
pub fn in_own_network(test: impl FnOnce() + Send + 'static) {
    if !(has_namespaces() && has_programs(&["ip"])) {
        return;
    }
    with_time_limit(|| {
        nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNET).expect("a network namespace");
        for step in [
            "link set lo up",
            "link add near type veth peer name far",
            "address add 192.0.2.1/24 dev near",
            // With the other end down, the interface never gets an IPv6 address halfway through a test.
            "link set near up",
        ] {
            run(Command::new("ip").args(step.split(' '))).success();
        }
        test();
    });
}
