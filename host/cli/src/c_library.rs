//! `verbring c-library`.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};

macro_rules! header {
    ($name:literal) => {
        (concat!("include/", $name), include_bytes!(concat!(env!("VERBRING_INCLUDE"), "/", $name)))
    };
}

const FILES: [(&str, &[u8]); 5] = [
    ("lib/libverbring.a", include_bytes!(concat!(env!("OUT_DIR"), "/libverbring.a"))),
    header!("verbring.h"),
    header!("verbring/constants.h"),
    header!("verbring/structures.h"),
    header!("verbring/verbs.h"),
];

#[derive(clap::Args)]
pub struct Options {
    /// Where to put include/ and lib/
    #[arg(value_name = "FOLDER")]
    prefix: PathBuf,
}

pub fn run(Options { prefix }: Options) -> Result<()> {
    for (name, content) in FILES {
        let path = prefix.join(name);
        let written =
            path.parent().map_or(Ok(()), fs::create_dir_all).and(fs::write(&path, content));
        written.with_context(|| format!("cannot write {path:?}"))?;
    }
    Ok(())
}
