//! One suite of verbs cases, run in every mode. A test is named `place::transport::worker::topic::
//! case`, so that `cargo test --test conformance kvm::ring::` picks some of them. With
//! `VERBRING_TEST_HCA=NAME` the cases run on that adapter.
//!
//! To add a case, write a function in a file of `cases/` and name it in that file's `CASES`.

mod adapters;
mod cases;
mod coverage;
mod kvm;
mod mode;
mod worker;

use std::sync::Arc;
use std::{env, thread};

use libtest_mimic::{Arguments, FormatSetting, Trial};
use verbring_testing::{PROFILES, has_kvm, with_time_limit_as};

use coverage::every_verb_is_exercised;
use mode::{Mode, Place};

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
    let coverage = trial("every_verb_is_exercised".into(), every_verb_is_exercised);
    let mut trials = vec![coverage.with_ignored_flag(!adapters::is_default())];
    if adapters::is_default() {
        trials.push(trial("on_ethernet".into(), adapters::suite_passes_on_ethernet));
    }
    for (provider, device) in PROFILES.into_iter().filter(|_| adapters::is_default()) {
        let name = format!("stand_in::{provider}");
        trials.push(trial(name, move || adapters::suite_passes_on(provider, device)));
    }
    for (case, reason) in cases::all().filter_map(|case| Some((case, adapters::gap(case)?))) {
        eprintln!("SKIPPED {case} on {}: {reason}", adapters::name());
    }
    for mode in Mode::all().filter(|mode| has_kvm || !mode.place.needs_kvm()) {
        let guests = Arc::new(kvm::Guests::new(mode));
        for case in cases::all() {
            let (guests, name) = (guests.clone(), format!("{mode}::{case}"));
            let trial = trial(name.clone(), move || match mode.place {
                Place::Kvm | Place::Twins | Place::Vms => guests.run(case),
                _ => with_time_limit_as(&name, move || (case.run)(&mode.start_in_process().0)),
            });
            mode.gap(case).inspect(|reason| eprintln!("SKIPPED {mode}::{case}: {reason}"));
            trials.push(trial.with_ignored_flag(adapters::gap(case).or(mode.gap(case)).is_some()));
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
