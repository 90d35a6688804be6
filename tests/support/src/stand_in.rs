//! The stand-in for a vendor's provider, which is `tests/provider`.

use std::os::unix::fs::symlink;
use std::process::Command;
use std::{env, fs};

use tempfile::TempDir;

/// Names the profile, in a process that has the stand-in for its libibverbs.
const VARIABLE: &str = "VERBRING_STAND_IN";

/// The providers that have a profile, each with the name of its device.
pub const PROFILES: [(&str, &str); 5] = [
    ("mlx4", "mlx4_0"),
    ("mlx5", "mlx5_0"),
    ("bnxt_re", "bnxt_re0"),
    ("irdma", "irdma0"),
    ("hfi1verbs", "hfi1_0"),
];

/// The files by which a process finds the stand-in, as if it were a provider of rdma-core's.
pub struct StandIn {
    provider: &'static str,
    folder: TempDir,
}

impl StandIn {
    /// Installs it under the name of `provider`, which need not have a profile. A hyphen and what
    /// follows it choose a variant of the profile.
    pub fn new(provider: &'static str) -> Self {
        let folder = tempfile::tempdir().expect("a folder");
        let built = env::current_exe().expect("a path").with_file_name("libverbring_provider.so");
        let library = format!("lib{}-rdmav34.so", provider.split('-').next().unwrap_or(provider));
        fs::copy(built, folder.path().join(&library))
            .expect("the stand-in is built with the tests");
        symlink(library, folder.path().join("libibverbs.so.1")).expect("a link");
        fs::create_dir_all(folder.path().join("class/infiniband_verbs/uverbs0")).expect("folders");
        Self { provider, folder }
    }

    /// Makes `command` use it.
    pub fn serve<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command.env(VARIABLE, self.provider);
        command.env("LD_LIBRARY_PATH", self.folder.path()).env("SYSFS_PATH", self.folder.path())
    }

    /// The provider that it stands in for in this process, if any.
    pub fn in_use() -> Option<String> {
        env::var(VARIABLE).ok()
    }
}
