//! `verbring bench`.

/// What to measure, and where to put the results.
#[derive(Clone, Debug, clap::Args)]
pub struct Options {
    /// Take fewer and shorter samples, for a few seconds in all
    #[arg(long)]
    quick: bool,
}

/// Runs the benchmark and prints its report.
pub fn run(options: Options) -> anyhow::Result<()> {
    anyhow::bail!("nothing to measure with quick = {}", options.quick)
}
