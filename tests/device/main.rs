//! The device as its adapter, the host's scheduler and a misbehaving guest see it.

/// Lists a file's tests. Each runs under the time limit, on a thread that has its name.
macro_rules! tests {
    ($($function:ident),* $(,)?) => {
        pub fn trials() -> Vec<libtest_mimic::Trial> {
            vec![$(crate::trial(module_path!(), stringify!($function), $function)),*]
        }
    };
}

mod batching;
mod direct;
mod exits;
mod harm;
mod idle;
mod peers;
mod ports;
mod refusals;
mod rings;
mod shutdown;
mod signals;
mod sizes;

use std::env;
use std::sync::Arc;

use libtest_mimic::{Arguments, Trial};
use verbring_fixture::hca::{Observed, Observer};
use verbring_fixture::{Guest, Rig};
use verbring_guest::Transport;
use verbring_inproc::Machine;
use verbring_testing::with_time_limit_as;

fn main() {
    match env::args().nth(1).as_deref() {
        Some(direct::GUEST_ROLE) => direct::guest(),
        Some(harm::ROLE) => harm::peer(),
        Some(idle::GUEST_ROLE) => idle::guest(),
        Some(peers::PEER_ROLE) => peers::peer(),
        Some(peers::STRANGER_ROLE) => peers::stranger(),
        _ => {
            let files = [
                batching::trials(),
                direct::trials(),
                exits::trials(),
                harm::trials(),
                idle::trials(),
                peers::trials(),
                ports::trials(),
                refusals::trials(),
                rings::trials(),
                shutdown::trials(),
                signals::trials(),
                sizes::trials(),
            ];
            libtest_mimic::run(&Arguments::from_args(), files.into_iter().flatten().collect())
                .exit()
        }
    }
}

fn trial(module: &str, function: &str, body: fn()) -> Trial {
    let name = format!("{}::{function}", module.trim_start_matches("device::"));
    Trial::test(name.clone(), move || {
        with_time_limit_as(&name, body);
        Ok(())
    })
}

/// One guest on the rings, whose adapter `observer` watches.
fn observed_rig(observer: Arc<dyn Observer>, workers: usize) -> (Rig, Arc<Machine>) {
    let (guest, machine) = Guest::in_process(Observed::by(observer), workers, Transport::Ring);
    (Rig::within(guest), machine)
}
