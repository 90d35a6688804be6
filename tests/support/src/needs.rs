//! Checks for what a test needs from the machine. Each says why when it answers no.

use std::env;
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

/// Whether `/dev/kvm` opens. If not, the test must return; under `VERBRING_NEED_KVM` it fails.
pub fn has_kvm() -> bool {
    match File::options().read(true).write(true).open("/dev/kvm") {
        Ok(_) => true,
        Err(error) => skip(&format!("/dev/kvm: {error}"), "VERBRING_NEED_KVM"),
    }
}

/// Whether KVM can run an ordinary kernel, which its PVM back end cannot. Otherwise as [`has_kvm`].
pub fn has_ring_0() -> bool {
    has_kvm()
        && (!Path::new("/sys/module/kvm_pvm").exists()
            || skip("PVM has no ring 0", "VERBRING_NEED_KVM"))
}

/// Whether this is `tests/rxe-lab`, where a test may add and remove devices. If not, it must return.
pub fn is_in_lab() -> bool {
    env::var_os("RXE_LAB").is_some() || announce_skip("it runs only in tests/rxe-lab")
}

/// Whether the machine has no real adapter. If it has one, the test must return.
pub fn has_no_real_adapter() -> bool {
    !Path::new("/sys/class/infiniband_verbs/uverbs0").exists()
        || announce_skip("the machine has a real adapter")
}

/// Whether all of `names` are on `PATH`. If not, the test must return; under `CI` it fails.
pub fn has_programs(names: &[&str]) -> bool {
    let path = env::var_os("PATH").unwrap_or_default();
    names.iter().all(|name| {
        env::split_paths(&path).any(|folder| folder.join(name).is_file())
            || skip(&format!("{name} is not installed"), "CI")
    })
}

/// Whether `path` exists. If not, the test must return; under `CI` it fails.
pub fn has_file(path: &str) -> bool {
    Path::new(path).exists() || skip(&format!("{path} is not installed"), "CI")
}

/// Whether rdma-core's header is installed. Otherwise as [`has_file`].
pub fn has_verbs_header() -> bool {
    has_file("/usr/include/infiniband/verbs.h")
}

/// The prefix of an environment that `.ci/conda` installs. Without it, as [`has_file`].
pub fn conda_prefix(name: &str) -> Option<PathBuf> {
    let prefix = env::home_dir().unwrap_or_default().join(".cache/verbring/conda").join(name);
    let is_there = prefix.join("installed").exists()
        || skip(&format!("{name} is not installed; .ci/conda installs it"), "CI");
    is_there.then_some(prefix)
}

/// Whether this process can become another user. If not, the test must return.
pub fn is_root() -> bool {
    Path::new("/proc/self").metadata().is_ok_and(|own| own.uid() == 0)
        || skip("only root can act as another user", "VERBRING_NEED_ROOT")
}

/// Whether this process can make PID and network namespaces. If not, the test must return.
pub fn has_namespaces() -> bool {
    let trial = Command::new("unshare").args(["--pid", "--net", "--fork", "true"]).output();
    trial.is_ok_and(|trial| trial.status.success()) || announce_skip("unshare is not allowed")
}

/// Whether the machine has this many GiB, without which Linux refuses a mapping of that size.
pub fn has_memory(gib: u64) -> bool {
    let list = std::fs::read_to_string("/proc/meminfo").expect("a list of memory");
    let total = list.split_whitespace().nth(1).and_then(|kib| kib.parse::<u64>().ok());
    total >= Some(gib << 20) || announce_skip(&format!("the machine has less than {gib} GiB"))
}

fn skip(reason: &str, fatal_under: &str) -> bool {
    assert!(env::var_os(fatal_under).is_none(), "{reason}");
    announce_skip(reason)
}

fn announce_skip(reason: &str) -> bool {
    let thread = std::thread::current();
    let line = format!("SKIPPED {}: {reason}\n", thread.name().unwrap_or("test"));
    // The test harness swallows `eprintln!` from a test that passes, but not a direct write.
    let _ = std::io::stderr().write_all(line.as_bytes());
    false
}
