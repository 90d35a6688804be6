//! `--profile`, and the manual's recipe for reading its file.

use std::fs;
use std::process::Command;

use verbring_testing::{has_kvm, in_repository, run};

use crate::guests::program;
use crate::verbring_run_in;

#[test]
fn processor_time_goes_to_the_functions_that_used_it() {
    if !has_kvm() {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let mut runner = verbring_run_in(folder.path(), "0");
    run(runner.args(["--profile", "app.folded", "env"]).arg(program("running")).arg("jobs"))
        .success();
    let profile = fs::read_to_string(folder.path().join("app.folded")).unwrap();
    let milliseconds_in = |functions: &str| {
        let stacks = profile.lines().filter(|line| line.contains(functions));
        stacks.map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).sum::<u64>()
            / 1000
    };
    // The guest watches its own processor time, so these do not depend on the machine's speed.
    assert!(milliseconds_in(";long_job;burn") > 300, "{profile}");
    assert!(milliseconds_in(";main;jobs;short_job;burn") > 100, "{profile}");
    assert!(profile.contains("[unsampled] "), "{profile}");
    assert!(milliseconds_in(";nap") < 100, "{profile}");

    let manual = fs::read_to_string(in_repository("docs/debugging.md")).unwrap();
    let recipe = manual.lines().find(|line| line.starts_with("awk ")).unwrap();
    let ranking = run(Command::new("sh").args(["-c", recipe]).current_dir(&folder)).success();
    let dearest = Vec::from_iter(ranking.lines().take(3));
    assert!(dearest.iter().any(|line| line.ends_with("% scale")), "{ranking}");
}
