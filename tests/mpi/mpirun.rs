//! The MPIs, and their command lines. The MPI benchmark uses them too.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use verbring_testing::{TIME_LIMIT, compile_once, conda_prefix, has_programs, in_repository, run};

pub const VERBRING: &str = env!("CARGO_BIN_EXE_verbring");

pub const OPENIB: &str = "--mca pml ob1 --mca btl self,openib --mca btl_openib_allow_ib 1";
pub const UCX: &str = "--mca pml ucx --mca osc ucx --mca btl self \
    --mca opal_common_ucx_tls any --mca opal_common_ucx_devices any -x UCX_TLS=rc_v,ud_v,self";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mpi {
    /// Debian's. The others are conda-forge's.
    OpenMpi4,
    OpenMpi5,
    Mpich5,
}

impl Mpi {
    fn prefix(self) -> Option<PathBuf> {
        match self {
            Self::OpenMpi4 => has_programs(&["mpirun", "mpicc"]).then(|| "/usr".into()),
            Self::OpenMpi5 => conda_prefix("openmpi-5"),
            Self::Mpich5 => conda_prefix("mpich-5"),
        }
    }

    /// If not, the test must return.
    pub fn is_installed(self) -> bool {
        self.prefix().is_some()
    }

    fn command(self, name: &str) -> Command {
        Command::new(self.prefix().expect("an installed MPI").join("bin").join(name))
    }

    /// `mpirun` on loopback, with its files in `folder`. It ends its ranks if they hang.
    pub fn mpirun(self, folder: &Path, ranks: usize, options: &str) -> Command {
        let mut command = self.command("mpirun");
        command.current_dir(folder).env("TMPDIR", folder).env_remove("RUST_LOG");
        for (name, _) in env::vars_os() {
            let families = ["OMPI_", "PMIX_", "MPIR_", "MPICH_", "UCX_", "FI_"];
            if families.iter().any(|start| name.to_string_lossy().starts_with(start)) {
                command.env_remove(name);
            }
        }
        command.env("LD_PRELOAD", loopback_shim());
        let seconds = (TIME_LIMIT.as_secs() - 5).to_string();
        if self == Self::Mpich5 {
            command.env("MPIEXEC_TIMEOUT", seconds).args([
                "-iface",
                "lo",
                "-genv",
                "LD_PRELOAD",
                "",
            ]);
        } else {
            command.args(["--allow-run-as-root", "--oversubscribe", "--timeout", &seconds]);
            command.args(["--mca", "btl_tcp_if_include", "lo", "-x", "LD_PRELOAD="]);
        }
        // Open MPI 5 refuses this, and on one machine has no use for the socket.
        if self == Self::OpenMpi4 {
            command.args(["--mca", "oob_tcp_if_include", "lo"]);
        }
        command.args(["-np", &ranks.to_string()]).args(options.split_whitespace());
        command
    }

    /// Compiles an MPI program, named by its path in the repository.
    pub fn compile(self, path: &str) -> PathBuf {
        self.compile_as("mpicc", path)
    }

    /// The same with the flags of another wrapper, such as `oshcc`.
    pub fn compile_as(self, wrapper: &str, path: &str) -> PathBuf {
        build(path, &format!("{self:?}"), || {
            let line = run(self.command(wrapper).arg("-show")).success();
            let (_compiler, flags) = line.split_once(' ').expect("a compiler and its flags");
            let libraries = self.prefix().expect("an installed MPI").join("lib");
            // GCC takes MPICH's `MPI_STATUSES_IGNORE` for an array that is too short.
            let own = "-lm -rdynamic -Wno-stringop-overflow";
            format!("{flags} -Wl,-rpath,{} {own}", libraries.display())
        })
    }
}

pub fn loopback_shim() -> PathBuf {
    build("tests/mpi/programs/loopback.c", "", || "-shared -fPIC".into())
}

fn build(path: &str, folder: &str, flags: impl FnOnce() -> String) -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("mpi").join(folder);
    compile_once(&in_repository(path), &folder, flags)
}
