//! The options of `verbring run` that look inside the guest, and the report of a crash.

use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use nix::sys::signal::{SigSet, Signal};
use verbring_debug::{GdbAddress, GdbListener, GdbSession, Profiler};
use verbring_vm::debug::{Crash, Inspector};
use verbring_vm::{Exit, Vm};

use crate::output_file::OutputFile;

/// What `--trace` adds to the log.
pub const TRACE_TARGETS: [&str; 2] = [verbring_debug::SYSTEM_CALL_TARGET, "verbring_host::verb"];

/// Enough for the modules of a usual backtrace, and then for a core file.
const SPARE_DESCRIPTORS: usize = 8;

#[derive(clap::Args)]
pub struct DebugOptions {
    /// Before the program starts, wait for gdb on this Unix socket, or on this TCP port of 127.0.0.1
    #[arg(long, value_name = "SOCKET")]
    gdb: Option<GdbAddress>,
    /// Print each system call and each verb that the host serves, with arguments and result
    #[arg(long)]
    pub trace: bool,
    /// At the end, write the processor time of each call stack to this file, for a flame graph. In
    /// its name, %r is the MPI rank and %p the process id
    #[arg(long, value_name = "FILE", conflicts_with = "gdb")]
    profile: Option<PathBuf>,
}

/// All that watches a guest.
pub struct Aids {
    guest: Inspector,
    gdb: Option<GdbSession>,
    profile: Option<(Arc<Profiler>, OutputFile)>,
    /// Closed at the end, so that a guest that has used up all descriptors still gets its report.
    spare_descriptors: Vec<File>,
}

impl Aids {
    /// With `--gdb`, this returns once gdb has connected.
    pub fn attach(options: &DebugOptions, vm: &mut Vm) -> Result<Self> {
        let spare_descriptors =
            (0..SPARE_DESCRIPTORS).map(|_| File::open("/dev/null")).collect::<io::Result<_>>()?;
        let mut aids = Self { guest: vm.inspector(), gdb: None, profile: None, spare_descriptors };
        if options.trace {
            verbring_debug::trace_system_calls(vm);
        }
        if let Some(name) = &options.profile {
            let file = OutputFile::prepare("--profile", "the profile", name)?;
            aids.profile = Some((Profiler::attach(vm), file));
        }
        if let Some(address) = &options.gdb {
            let listener = GdbListener::bind(address)
                .with_context(|| format!("cannot wait for gdb on {address}"))?;
            say(&format!("waiting for gdb: target remote {}\n", listener.target()));
            aids.gdb = Some(GdbSession::accept(listener, vm).context("cannot let gdb connect")?);
        }
        Ok(aids)
    }

    pub fn finish(self, end: &Exit) -> Result<()> {
        drop(self.spare_descriptors);
        if let Some(crash) = self.guest.crash() {
            report_crash(&self.guest, &crash, end);
        }
        if let Some(gdb) = self.gdb {
            gdb.finish(end);
        }
        match self.profile {
            Some((profiler, file)) => file.write(&profiler.folded_stacks()),
            None => Ok(()),
        }
    }
}

/// Makes one write, so that the lines of several ranks do not mix. A closed pipe is no reason to
/// lose the core file or the exit status.
fn say(text: &str) {
    let _ = io::stderr().write_all(format!("verbring: {text}").as_bytes());
}

fn report_crash(guest: &Inspector, crash: &Crash, end: &Exit) {
    // When one rank has died, `mpirun` sends SIGTERM to the others, which may be crashing too. As
    // under Linux, only SIGKILL cuts a core file short. The runner then dies by the guest's signal.
    SigSet::all().thread_block().expect("a valid set");
    let mut report = match end {
        Exit::Fault(fault) => format!("{fault}\n"),
        _ => format!(
            "killed by {}\n",
            Signal::try_from(crash.signal).map_or("a signal", Signal::as_str)
        ),
    };
    if let Some(thread) = crash.threads.first() {
        report += &format!("  in thread {} of process {}:\n", thread.id, std::process::id());
        report += &verbring_debug::backtrace(guest, thread);
    }
    say(&report);
    match verbring_debug::write_core_file(guest, crash) {
        Ok(Some(path)) => say(&format!("core dumped to {path:?}\n")),
        Ok(None) => {}
        Err(error) => say(&format!("cannot dump core: {error}\n")),
    }
}
