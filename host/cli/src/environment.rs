//! The variables that MPI libraries and UCX need in a guest. The user's own always win.

use std::env;
use std::ffi::{OsStr, OsString};

use verbring_abi::ports::Verb;
use verbring_host::stats::Stats;

use crate::presence;

/// A variable, its value, and the other variables by which a user may have made the same choice.
type Setting = (&'static str, &'static str, &'static [&'static str]);

/// What MPI needs to start in a guest, and for its shared memory to make no exits.
const DEFAULTS: &[Setting] = &[
    // Single copy costs a `process_vm_readv` for each message. Open MPI 4 is told to emulate it,
    // since with `none` Debian's build cannot create a window.
    ("OMPI_MCA_btl_vader_single_copy_mechanism", "emulated", &[]),
    ("OMPI_MCA_smsc", "^cma", &[]),
    ("MPIR_CVAR_CH4_CMA_ENABLE", "0", &["MPICH_CH4_CMA_ENABLE", "MPIR_PARAM_CH4_CMA_ENABLE"]),
    // Not through `UCX_TLS`, for which UCX 1.13 warns where it has no such transport to leave out.
    ("UCX_MODULES", "^cma", &["UCX_TLS"]),
    // A long message over openib is a read, and one exit carries all the reads that are allowed at once.
    ("OMPI_MCA_btl_openib_ib_qp_ous_rd_atom", "16", &["OMPI_MCA_btl_openib_ib_max_rdma_dst_ops"]),
    ("OMPI_MCA_btl_openib_ib_max_rdma_dst_ops", "16", &[]),
    // On seeing a verbs device, Open MPI 5 gives all traffic to libfabric, which polls the device
    // even for a neighbour. These are the lists that Debian's Open MPI has anyway.
    ("OMPI_MCA_mtl", "^ofi", &["OMPI_MCA_pml", "FI_PROVIDER"]),
    ("OMPI_MCA_btl", "^ofi,openib,uct", &["OMPI_MCA_btl_openib_allow_ib"]),
    // libfabric learns of freed memory by patching `brk`, and UCX's patch of `sbrk` bypasses that. In a
    // process that loads both, as MPICH does, messages would then go to memory that is gone.
    ("FI_MR_CACHE_MONITOR", "disabled", &[]),
    // Without `mpirun`, Open MPI 4 would fork a daemon.
    ("OMPI_MCA_ess_singleton_isolated", "1", &[]),
];

/// UCX on verbs, which is the one route that Open MPI 4, Open MPI 5 and MPICH all have.
const ONLY_VERBS: &[Setting] = &[
    ("UCX_TLS", "rc_verbs,ud_verbs,self", &[]),
    // From this size on, one copy by the host is worth its exit. UCX would stay eager for longer.
    ("UCX_RNDV_THRESH", "65536", &[]),
    ("OMPI_MCA_pml", "ucx", &[]),
    ("OMPI_MCA_btl", "self", &[]),
    // In Open MPI 4 only `sm` can make a shared window. At its priority of 100 it would take those
    // of `MPI_Win_allocate` too.
    ("OMPI_MCA_osc", "ucx,sm", &[]),
    ("OMPI_MCA_osc_ucx_priority", "101", &[]),
    // Otherwise Open MPI takes UCX only for Mellanox's devices.
    ("OMPI_MCA_opal_common_ucx_tls", "any", &["OMPI_MCA_pml_ucx_tls", "OMPI_MCA_osc_ucx_tls"]),
    (
        "OMPI_MCA_opal_common_ucx_devices",
        "any",
        &["OMPI_MCA_pml_ucx_devices", "OMPI_MCA_osc_ucx_devices"],
    ),
    ("MPIR_CVAR_CH4_NETMOD", "ucx", &["MPICH_CH4_NETMOD", "MPIR_PARAM_CH4_NETMOD"]),
    (
        "MPIR_CVAR_NOLOCAL",
        "1",
        &[
            "MPICH_NOLOCAL",
            "MPICH_NO_LOCAL",
            "MPIR_CVAR_NO_LOCAL",
            "MPIR_PARAM_NOLOCAL",
            "MPIR_PARAM_NO_LOCAL",
        ],
    ),
];

/// The user's own value for a setting, as `NAME=value`.
fn users_choice((name, _, synonyms): &Setting) -> Option<String> {
    let assignment = |name: &&str| Some(format!("{name}={}", env::var_os(name)?.display()));
    [name].into_iter().chain(*synonyms).find_map(assignment)
}

/// What `--only-verbs` has asked of the guest.
pub struct OnlyVerbs {
    /// The user's variables that took the place of ours.
    overrides: Vec<String>,
}

/// Sets the variables that the guest is to inherit.
///
/// # Safety
///
/// This changes the environment, so the process must have no other thread.
pub unsafe fn prepare(only_verbs: bool) -> Option<OnlyVerbs> {
    let overrides = ONLY_VERBS.iter().filter_map(users_choice).collect();
    let first = if only_verbs { ONLY_VERBS } else { &[] };
    for setting @ (name, value, _) in first.iter().chain(DEFAULTS) {
        if users_choice(setting).is_none() {
            // SAFETY: the caller's promise.
            unsafe { env::set_var(name, value) };
        }
    }
    if only_verbs {
        // SAFETY: the caller's promise.
        unsafe { env::set_var("LD_PRELOAD", preloads_with(presence::SPIN_LIBRARY)) };
    }
    // MPICH's launchers set this. Open MPI yields only when it is short of cores.
    if env::var_os("PMI_RANK").is_some() {
        // SAFETY: the caller's promise.
        unsafe { env::set_var("LD_PRELOAD", preloads_with(presence::YIELD_LIBRARY)) };
    }
    only_verbs.then_some(OnlyVerbs { overrides })
}

/// The user's libraries come first, so that their functions win.
fn preloads_with(library: &str) -> OsString {
    match env::var_os("LD_PRELOAD") {
        Some(own) if !own.is_empty() => [own, library.into()].join(OsStr::new(":")),
        _ => library.into(),
    }
}

impl OnlyVerbs {
    /// Fails if the guest did its work without the device.
    pub fn check(&self, stats: &Stats) -> anyhow::Result<()> {
        if stats.verbs.contains_key(Verb::OpenDevice.name()) {
            return Ok(());
        }
        let reason = match &self.overrides[..] {
            [] => "it uses no verbs, or its MPI lacks UCX, or its UCX lacks verbs".into(),
            overrides => format!("your own settings were kept: {}", overrides.join(" ")),
        };
        anyhow::bail!("--only-verbs, but the program never opened the verbs device; {reason}")
    }
}
