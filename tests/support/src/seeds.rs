//! Random inputs that are the same in every run.

use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;

/// Calls `test` with `count` inputs of up to `longest` bytes, and names the seed of one that fails.
pub fn seeded_inputs(count: u64, longest: usize, test: impl Fn(&[u8])) {
    for seed in 0..count {
        let mut random = Rng::with_seed(seed);
        let mut input = vec![0; random.usize(..=longest)];
        random.fill(&mut input);
        assert!(catch_unwind(AssertUnwindSafe(|| test(&input))).is_ok(), "with seed {seed}");
    }
}
