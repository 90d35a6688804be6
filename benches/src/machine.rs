//! What a run's figures depend on.

use std::fmt;

use serde::Serialize;

use crate::cores::Cores;
use crate::reference::ucx;

#[derive(Serialize)]
pub struct Machine {
    pub processor: String,
    pub cpus: usize,
    pub kernel: String,
    /// The KVM back end.
    pub kvm: Option<String>,
    /// Why there is none.
    pub kvm_error: Option<String>,
    pub ucx: bool,
    pub debug_build: bool,
}

impl Machine {
    pub fn describe(cores: &Cores) -> Self {
        let info = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let model = info.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'));
        let kvm = verbring_vm::backend();
        Self {
            processor: model.map_or("unknown processor", |(_, name)| name.trim()).to_owned(),
            cpus: cores.count(),
            kernel: rustix::system::uname().release().to_string_lossy().into_owned(),
            kvm_error: kvm.as_ref().err().map(ToString::to_string),
            kvm: kvm.ok(),
            ucx: ucx::is_installed(),
            debug_build: cfg!(debug_assertions),
        }
    }
}

impl fmt::Display for Machine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { processor, cpus, kernel, .. } = self;
        write!(
            f,
            "{processor}, {cpus} CPU{}, Linux {kernel}, ",
            if *cpus == 1 { "" } else { "s" }
        )?;
        match &self.kvm {
            Some(backend) => write!(f, "KVM back end {backend}"),
            None => write!(f, "no KVM"),
        }
    }
}
