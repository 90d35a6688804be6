//! One suite of verbs cases, run in every mode. A test is named `place::transport::worker::topic::
//! case`, so that `cargo test --test conformance kvm::ring::` picks some of them.
//!
//! To add a case, write a function in a file of `cases/` and name it in that file's `CASES`.

mod cases;
mod kvm;
mod mode;
mod worker;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::{env, thread};

use libtest_mimic::{Arguments, FormatSetting, Trial};
use verbring_abi::ports::Verb;
use verbring_guest::Transport;
use verbring_testing::{has_kvm, with_time_limit, with_time_limit_as};

use mode::{Mode, Place, Worker};

/// The guest library has no use for these ports, so the device's own tests call them.
const LEGACY_ONLY: &[Verb] = &[Verb::FreeDeviceList, Verb::GetDeviceName];

fn main() {
    match &env::args().collect::<Vec<_>>()[1..] {
        [role, mode] if role == kvm::VMM_ROLE => kvm::vmm(Mode::named(mode)),
        [role, mode] if role == kvm::GUEST_ROLE => kvm::guest(Mode::named(mode)),
        _ => {
            let mut arguments = Arguments::from_args();
            if !arguments.quiet {
                arguments.format.get_or_insert(FormatSetting::Terse);
            }
            libtest_mimic::run(&arguments, trials()).exit()
        }
    }
}

fn trials() -> Vec<Trial> {
    // A skip is reported under the name of its thread.
    let asking = thread::Builder::new().name("conformance under KVM".into()).spawn(has_kvm);
    let has_kvm = asking.unwrap().join().unwrap();
    let mut trials = vec![trial("every_verb_is_exercised".into(), every_verb_is_exercised)];
    for mode in Mode::all().filter(|mode| has_kvm || mode.place != Place::Kvm) {
        let guests = Arc::new(kvm::Guests::new(mode));
        for case in cases::all() {
            let (guests, name) = (guests.clone(), format!("{mode}::{case}"));
            trials.push(trial(name.clone(), move || match mode.place {
                Place::Kvm => guests.run(case),
                _ => with_time_limit_as(&name, move || (case.run)(&mode.start_in_process().0)),
            }));
        }
    }
    trials
}

fn trial(name: String, body: impl FnOnce() + Send + 'static) -> Trial {
    Trial::test(name, || {
        body();
        Ok(())
    })
}

fn every_verb_is_exercised() {
    with_time_limit(|| {
        let mut called = BTreeSet::new();
        for transport in [Transport::Ring, Transport::Exit] {
            let mode = Mode { place: Place::Process, transport, worker: Worker::Normal };
            let (rig, machine) = mode.start_in_process();
            cases::all().for_each(|case| (case.run)(&rig));
            called.extend(machine.device().stats().verbs.into_keys());
        }
        let wanted = Verb::ALL.iter().filter(|verb| !LEGACY_ONLY.contains(verb));
        let missed: Vec<_> = wanted.filter(|verb| !called.contains(verb.name())).collect();
        assert!(missed.is_empty(), "no case calls {missed:?}");
    });
}
