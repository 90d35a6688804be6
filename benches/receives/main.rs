//! Measures what it costs a guest that `ibv_post_recv` waits until a real adapter has the receives.
//! The adapter is the tests' model of mlx5, so every wait includes the time of that model's post.

use std::path::Path;
use std::process::Command;

use verbring_testing::{StandIn, compile_c, has_kvm, has_verbs_header, in_repository, run};

const ROUNDS: usize = 5;
/// The columns, each with its option.
const WAYS: [(&str, &str); 3] = [
    ("default", "--strict-receives"),
    ("=false", "--strict-receives=false"),
    ("exit", "--transport=exit"),
];

fn nanoseconds(stand_in: &StandIn, program: &Path, cores: &str, option: &str, count: &str) -> u64 {
    let mut command = Command::new("taskset");
    command.args(["-c", cores, env!("CARGO_BIN_EXE_verbring"), "run", "--hca=mlx5_0", option]);
    let printed = run(stand_in.serve(command.arg(program).arg(count))).success();
    printed.trim().parse().expect("a number")
}

fn main() {
    if !(has_kvm() && has_verbs_header()) {
        return;
    }
    let folder = tempfile::tempdir().expect("a folder");
    let source = in_repository("benches/receives/post.c");
    let program = compile_c(&source, folder.path(), &["-O2", "-libverbs"]);
    let stand_in = StandIn::new("mlx5");
    println!("ibv_post_recv, median ns {}", WAYS.map(|(name, _)| format!("{name:>10}")).concat());
    for (cores, count) in [("0,1", "1"), ("0,1", "16"), ("0", "1"), ("0", "16")] {
        let mut samples = WAYS.map(|_| Vec::new());
        for _ in 0..ROUNDS {
            for (column, (_, option)) in samples.iter_mut().zip(WAYS) {
                column.push(nanoseconds(&stand_in, &program, cores, option, count));
            }
        }
        let medians =
            samples.map(|mut column| format!("{:>10}", column.select_nth_unstable(ROUNDS / 2).1));
        println!("cores {cores:<4} list of {count:<5} {}", medians.concat());
    }
}
