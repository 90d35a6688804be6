//! The variables that `verbring run` sets for MPI, and the promise of `--only-verbs`.

use std::collections::BTreeSet;
use std::process::Command;

use verbring_testing::{compile_c, has_kvm, has_programs, in_repository, run};

use crate::verbring_run;

fn with_only(variables: &[(&str, &str)], arguments: &[&str]) -> Command {
    let mut command = verbring_run();
    command.env_clear().envs(variables.iter().copied()).args(arguments);
    command
}

fn environment(variables: &[(&str, &str)], options: &[&str]) -> BTreeSet<String> {
    let printed = run(with_only(variables, options).arg("printenv")).stdout;
    printed.lines().map(String::from).collect()
}

#[test]
fn the_users_own_variables_win() {
    if !has_kvm() {
        return;
    }
    for (options, own, ours) in [
        (&[][..], ("OMPI_MCA_smsc", "cma"), "OMPI_MCA_smsc=^cma"),
        (&[], ("OMPI_MCA_smsc", ""), "OMPI_MCA_smsc=^cma"),
        (&[], ("UCX_TLS", "cma,posix"), "UCX_MODULES=^cma"),
        (&[], ("MPICH_CH4_CMA_ENABLE", "1"), "MPIR_CVAR_CH4_CMA_ENABLE=0"),
        (&["--only-verbs"], ("UCX_TLS", "ud_v"), "UCX_TLS=rc_verbs,ud_verbs,self"),
        (&["--only-verbs"], ("OMPI_MCA_pml", "ob1"), "OMPI_MCA_pml=ucx"),
        (&["--only-verbs"], ("MPIR_CVAR_NO_LOCAL", "0"), "MPIR_CVAR_NOLOCAL=1"),
    ] {
        let mut expected = environment(&[], options);
        assert!(expected.remove(ours), "no {ours} in {expected:?}");
        expected.insert(format!("{}={}", own.0, own.1));
        assert_eq!(environment(&[own], options), expected);
    }
}

#[test]
fn a_rank_of_mpich_gets_our_yield_after_its_own_preloads() {
    if !has_kvm() {
        return;
    }
    let preloads = |variables: &[(&str, &str)]| {
        let end = run(&mut with_only(variables, &["printenv", "LD_PRELOAD"]));
        assert_eq!(end.stderr, "");
        end.stdout
    };
    assert_eq!(preloads(&[]), "");
    assert_eq!(preloads(&[("PMI_RANK", "0")]), "libverbring-yield.so\n");
    let both = preloads(&[("PMI_RANK", "0"), ("LD_PRELOAD", "libm.so.6")]);
    assert_eq!(both, "libm.so.6:libverbring-yield.so\n");
}

#[test]
fn spin_locks_still_exclude_when_their_waiters_sleep() {
    if !has_kvm() {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let program = compile_c(&in_repository("tests/programs/spin.c"), folder.path(), &[]);
    let end = run(with_only(&[], &["--only-verbs"]).arg(program));
    assert_eq!(end.stdout, "passed\n", "{end:?}");
}

#[test]
fn only_verbs_fails_a_run_that_ends_well_without_the_device() {
    if !(has_kvm() && has_programs(&["ibv_devices", "ibv_devinfo"])) {
        return;
    }
    for (variables, program, reason) in [
        (&[][..], "true", "it uses no verbs"),
        // This one lists the device without opening it.
        (&[("UCX_TLS", "tcp")], "ibv_devices", "your own settings were kept: UCX_TLS=tcp\n"),
    ] {
        let end = run(&mut with_only(variables, &["--only-verbs", program]));
        assert!(end.stderr.contains("never opened the verbs device"), "{end:?}");
        assert!(end.stderr.contains(reason) && end.status.code() == Some(125), "{end:?}");
    }
    for (program, status) in [("ibv_devinfo", 0), ("false", 1)] {
        let end = run(&mut with_only(&[], &["--only-verbs", program]));
        assert_eq!((end.status.code(), &*end.stderr), (Some(status), ""));
    }
}
