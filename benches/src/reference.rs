//! Reference measurements, which show what the machine can do without verbring.

#[allow(unsafe_code)]
pub mod bare_ring;
pub mod cache_line;
pub mod ucx;
