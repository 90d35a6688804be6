//! The guests' `libibverbs.so.1`, made to fit the library that it replaces.
//!
//! Programs and providers bind every name and version that they use when they load, and rdma-core
//! changes its private version in most releases. So no list of ours can be complete. When the
//! guest's loader opens the original, it gets our library with the original's other names added.

mod exports;
mod tables;

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use exports::{Export, exports};

pub const NAME: &str = "libibverbs.so.1";

const OURS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libibverbs.so.1"));

/// Where distributions install the original.
const SYSTEM_FOLDERS: [&str; 3] = ["/usr/lib/x86_64-linux-gnu", "/usr/lib64", "/usr/lib"];
/// The last folder that a dynamic loader tries is one of these.
const LAST_FOLDERS: [&str; 2] = ["/usr/lib64", "/usr/lib"];

/// The library that the guest gets when it opens `path`, or `None` to let it open the host's file.
pub fn in_place_of(path: &Path) -> Option<Vec<u8>> {
    if !path.is_file() {
        // The loader is trying folder after folder. Let it go on until it reaches the original. If the
        // machine has none, give it ours in the last folder that it tries.
        let is_last = LAST_FOLDERS.iter().any(|folder| path == Path::new(folder).join(NAME));
        let is_installed = || SYSTEM_FOLDERS.iter().any(|at| Path::new(at).join(NAME).is_file());
        return (is_last && !is_installed()).then(|| OURS.to_vec());
    }
    // Leave other files to the loader. It skips a library for another processor, and reports a file
    // that is not a library.
    let original = fs::read(path).ok().filter(|file| exports::is_for_x86_64(file))?;
    Some(fitted_to(&original).unwrap_or_else(|error| {
        tracing::warn!("cannot take the names of {path:?}, so its users may not load: {error:#}");
        OURS.to_vec()
    }))
}

fn fitted_to(original: &[u8]) -> Result<Vec<u8>> {
    let ours = exports(OURS)?;
    let named = |name: &str| ours.iter().find(|export| export.name == name);
    let spare = |name: &str| named(name).with_context(|| format!("our library has no {name}"));
    let variables = spare("verbring_spare_variables")?;
    let mut variables_used = 0;

    let mut added = Vec::new();
    for wanted in exports(original)? {
        let namesake = named(wanted.name);
        let place = match namesake {
            Some(own) if own.version == wanted.version => continue,
            // The private version changes though these functions do not. A public name gets a new
            // version only when its arguments change, so our function would misread them.
            Some(own) if own.version.starts_with("IBVERBS_PRIVATE") => *own,
            _ if wanted.is_function => *spare(refusal(wanted.name))?,
            _ => {
                let address = variables.address + variables_used;
                ensure!(wanted.size <= variables.size - variables_used, "too many variables");
                variables_used += wanted.size.next_multiple_of(16);
                Export { address, size: wanted.size, ..*variables }
            }
        };
        // If a name has two default versions, `dlsym` finds neither. So ours stays the only one.
        let is_default = namesake.is_none();
        added.push(Export { name: wanted.name, version: wanted.version, is_default, ..place });
    }
    tables::with_exports(OURS, &added, spare("verbring_spare_tables")?)
}

/// The function that fails with `EOPNOTSUPP` in the way that the callers of `name` expect.
///
/// A symbol has no type, but rdma-core's names tell what a function returns.
fn refusal(name: &str) -> &'static str {
    let words: Vec<&str> = name.split('_').filter(|word| !word.is_empty()).collect();
    let makes_object = |word: &&str| ["alloc", "create", "import", "open", "reg"].contains(word);
    match words[..] {
        ["ibv", "cmd", ..] => "verbring_refuse_with_code",
        [.., "str" | "name"] => "verbring_refuse_with_text",
        [.., "fd" | "index" | "file"] => "verbring_refuse_with_minus_one",
        _ if words.iter().any(makes_object) => "verbring_refuse_with_null",
        _ => "verbring_refuse_with_code",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(library: &[u8]) -> Vec<(&str, &str)> {
        exports(library).unwrap().iter().map(|export| (export.name, export.version)).collect()
    }

    #[test]
    fn a_library_that_has_all_names_gains_none() {
        assert!(names(OURS).contains(&("ibv_create_qp", "IBVERBS_1.1")));
        assert_eq!(names(&fitted_to(OURS).unwrap()), names(OURS));
    }

    #[test]
    fn the_loader_searches_on_past_what_is_not_the_original() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join(NAME);
        assert_eq!(in_place_of(&path), None);
        let mut for_32_bits = OURS.to_vec();
        for_32_bits[4] = object::elf::ELFCLASS32;
        for content in [&b"INPUT(libibverbs.so.1)"[..], &for_32_bits] {
            fs::write(&path, content).unwrap();
            assert_eq!(in_place_of(&path), None);
        }
    }

    #[test]
    fn an_original_that_is_cut_short_is_still_replaced() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, &OURS[..OURS.len() / 2]).unwrap();
        assert!(in_place_of(file.path()).is_some_and(|library| library == OURS));
    }
}
