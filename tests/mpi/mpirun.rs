//! Command lines for Open MPI. The MPI benchmark uses them too.

use std::path::{Path, PathBuf};
use std::process::Command;

use verbring_testing::{TIME_LIMIT, compile_c, run};

pub const VERBRING: &str = env!("CARGO_BIN_EXE_verbring");

pub const OPENIB: &str = "--mca pml ob1 --mca btl self,openib --mca btl_openib_allow_ib 1";
pub const UCX: &str = "--mca pml ucx --mca osc ucx --mca btl self \
    --mca opal_common_ucx_tls any --mca opal_common_ucx_devices any -x UCX_TLS=rc_v,ud_v,self";

/// `mpirun` on loopback, with its files in `folder`. It ends its ranks if they hang.
pub fn mpirun(folder: &Path, ranks: usize, options: &str) -> Command {
    let mut command = Command::new("mpirun");
    command.current_dir(folder).env("TMPDIR", folder).env_remove("RUST_LOG");
    command.args(["--allow-run-as-root", "--oversubscribe", "-np", &ranks.to_string()]);
    command.args(["--timeout", &(TIME_LIMIT.as_secs() - 5).to_string()]);
    for framework in ["oob", "btl"] {
        command.args(["--mca", &format!("{framework}_tcp_if_include"), "lo"]);
    }
    let shim = compile_c(&source("tests/mpi/programs/loopback.c"), folder, &["-shared", "-fPIC"]);
    command.env("LD_PRELOAD", shim).args(["-x", "LD_PRELOAD="]);
    command.args(["--mca", "oob_tcp_disable_ipv6_family", "1"]);
    command.args(options.split_whitespace());
    command
}

/// Compiles an MPI program, named by its path in the repository, into `folder`.
pub fn compile(path: &str, folder: &Path) -> PathBuf {
    let flags = ["--showme:compile", "--showme:link"]
        .map(|which| run(Command::new("mpicc").arg(which)).success());
    let flags: Vec<&str> =
        flags.iter().flat_map(|line| line.split_whitespace()).chain(["-lm"]).collect();
    compile_c(&source(path), folder, &flags)
}

fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}
