//! Command lines for Open MPI. The MPI benchmark uses them too.

use std::path::{Path, PathBuf};
use std::process::Command;

use verbring_testing::{TIME_LIMIT, compile_once, in_repository, run};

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
    command.env("LD_PRELOAD", loopback_shim()).args(["-x", "LD_PRELOAD="]);
    command.args(options.split_whitespace());
    command
}

pub fn loopback_shim() -> PathBuf {
    build("tests/mpi/programs/loopback.c", || "-shared -fPIC".into())
}

/// Compiles an MPI program, named by its path in the repository.
pub fn compile(path: &str) -> PathBuf {
    let show = |flags| run(Command::new("mpicc").arg(flags)).success();
    build(path, || [show("--showme:compile"), show("--showme:link"), "-lm".into()].join(" "))
}

fn build(path: &str, flags: impl FnOnce() -> String) -> PathBuf {
    compile_once(&in_repository(path), &Path::new(env!("CARGO_TARGET_TMPDIR")).join("mpi"), flags)
}
