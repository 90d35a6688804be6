//! The adapter that the suite runs on, and what that adapter lacks.

use std::env;

/// Names an adapter of libibverbs, to use in place of the software adapter.
const VARIABLE: &str = "VERBRING_TEST_HCA";

pub fn chosen() -> String {
    env::var(VARIABLE).unwrap_or_else(|_| "soft".into())
}
