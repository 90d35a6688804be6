//! Choosing the adapter.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use verbring_host::hca::Hca;
use verbring_ibverbs::{ENVIRONMENT, Error, RealHca};
use verbring_soft_hca::SoftHca;

/// Sets what real adapters need.
///
/// # Safety
///
/// This changes the environment, so the process must have no other thread.
pub unsafe fn prepare_environment() {
    for (variable, value) in ENVIRONMENT {
        // SAFETY: the caller's promise.
        unsafe { std::env::set_var(variable, value) };
    }
}

/// Opens what `--hca` names.
pub fn open(name: &str) -> Result<Arc<dyn Hca>> {
    let real = match name {
        "soft" | SoftHca::NAME => None,
        SoftHca::ETHERNET_NAME => {
            return Ok(Arc::new(SoftHca::ethernet().context("cannot start the software adapter")?));
        }
        "auto" => RealHca::first_active(),
        _ => Some(RealHca::open(name).map_err(|error| explain(name, error))?),
    };
    Ok(match real {
        Some(real) => Arc::new(real),
        None => Arc::new(SoftHca::new().context("cannot start the software adapter")?),
    })
}

fn explain(name: &str, error: Error) -> anyhow::Error {
    let others = match &error {
        Error::NotFound(names) if !names.is_empty() => format!("are {},", names.join(", ")),
        Error::NotFound(_) => "are only".into(),
        Error::Library(_) => format!("is no real one ({error}), only"),
        _ => return anyhow!(error).context(format!("cannot use the adapter {name}")),
    };
    anyhow!(
        "no adapter is named {name:?}; there {others} soft0 and soft-eth, the software adapters"
    )
}
