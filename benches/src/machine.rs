//! A description of the machine, which is reported with a run's figures.

use std::fmt;

use serde::Serialize;

use crate::SOFTWARE_ADAPTER;
use crate::cores::Cores;
use crate::load::Load;
use crate::reference::ucx;

#[derive(Serialize)]
pub struct Machine {
    pub processor: String,
    pub cpus: usize,
    pub kernel: String,
    pub adapter: String,
    /// Whether the run compares with UCX over shared memory. That needs `ucx_perftest`, and is done
    /// only for the software adapter.
    pub ucx: bool,
    /// The KVM back end.
    pub kvm: Option<String>,
    /// Why KVM cannot be used, if `kvm` is `None`.
    pub kvm_error: Option<String>,
    pub debug_build: bool,
    /// The load from other work during the run. It is `None` until the run has ended, and if the
    /// counters cannot be read.
    pub load: Option<Load>,
}

impl Machine {
    pub fn describe(cores: &Cores, adapter: &str) -> Self {
        let info = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let model = info.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'));
        let kvm = verbring_vm::backend();
        Self {
            processor: model.map_or("unknown processor", |(_, name)| name.trim()).to_owned(),
            cpus: cores.count(),
            kernel: rustix::system::uname().release().to_string_lossy().into_owned(),
            kvm_error: kvm.as_ref().err().map(ToString::to_string),
            kvm: kvm.ok(),
            adapter: adapter.into(),
            ucx: adapter == SOFTWARE_ADAPTER && ucx::is_installed(),
            debug_build: cfg!(debug_assertions),
            load: None,
        }
    }

    /// The load, if it was too high for the figures to mean anything.
    pub fn excess_load(&self) -> Option<Load> {
        self.load.filter(|load| load.is_busy)
    }

    pub fn has_real_adapter(&self) -> bool {
        self.adapter != SOFTWARE_ADAPTER
    }
}

impl fmt::Display for Machine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { processor, cpus, kernel, .. } = self;
        let plural = if *cpus == 1 { "" } else { "s" };
        write!(f, "{processor}, {cpus} CPU{plural}, Linux {kernel}, ")?;
        match &self.kvm {
            Some(backend) => write!(f, "KVM back end {backend}"),
            None => write!(f, "no KVM"),
        }
    }
}
