//! Runs guests. A process can have only one VM, so each test executes this binary as the runner.
#![forbid(unsafe_code)]

mod cases;
mod guests;
mod launcher;
mod programs;

use std::env;

use libtest_mimic::{Arguments, Trial};
use verbring_testing::has_kvm;

fn main() {
    match env::args_os().nth(1) {
        Some(role) if role == launcher::ROLE => launcher::main(env::args_os().skip(2).collect()),
        Some(role) if role == programs::RUST_ROLE => programs::rust_guest(),
        _ => {
            let trials = [programs::trials(), cases::trials()].into_iter().flatten().collect();
            libtest_mimic::run(&Arguments::from_args(), trials).exit()
        }
    }
}

fn test(name: &str, body: impl FnOnce() + Send + 'static) -> Trial {
    Trial::test(name, || {
        body();
        Ok(())
    })
}

fn kvm_test(name: &str, body: impl FnOnce() + Send + 'static) -> Trial {
    test(name, || {
        if has_kvm() {
            body();
        }
    })
}

macro_rules! kvm_tests {
    ($($function:ident),*) => { vec![$(crate::kvm_test(stringify!($function), $function)),*] };
}
use kvm_tests;
