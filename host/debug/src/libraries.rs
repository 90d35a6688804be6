//! Finds the guest's program and libraries, from its auxiliary vector and from the dynamic loader's
//! list in its memory.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use object::elf::{DT_DEBUG, DT_NULL, PT_DYNAMIC, PT_PHDR};
use verbring_vm::debug::{FileView, Inspector};
use zerocopy::{FromBytes, IntoBytes};

/// The most entries that are read from a list in guest memory. A longer list is assumed to be
/// corrupt.
const MAX_ENTRIES: u64 = 4096;

pub fn read<T: FromBytes + IntoBytes>(guest: &Inspector, address: u64) -> Option<T> {
    let mut value = T::new_zeroed();
    guest.read(address, value.as_mut_bytes()).ok()?;
    Some(value)
}

/// The string at `address`, or its first `limit` bytes.
pub fn read_string(guest: &Inspector, address: u64, limit: usize) -> Option<Vec<u8>> {
    let mut string = Vec::new();
    while string.len() < limit {
        match read(guest, address.checked_add(string.len() as u64)?)? {
            0u8 => break,
            byte => string.push(byte),
        }
    }
    Some(string)
}

pub fn auxiliary_value(guest: &Inspector, key: u64) -> Option<u64> {
    let vector = guest.auxiliary_vector();
    vector.as_chunks().0.iter().find(|[found, _]| *found == key).map(|[_, value]| *value)
}

/// The file of the program that the guest runs.
pub fn program_path(guest: &Inspector) -> Option<PathBuf> {
    guest.region_at(auxiliary_value(guest, libc::AT_ENTRY)?)?.file?.path()
}

/// Whether no path leads to the file, because it has been deleted or exists only in memory.
pub fn is_nameless(view: &FileView) -> bool {
    view.open().and_then(|file| file.metadata()).is_ok_and(|status| status.nlink() == 0)
}

/// One entry of the dynamic loader's list, which is where gdb finds libraries.
pub struct Library {
    /// The path that the loader opened. verbring may have substituted a file of its own for it.
    pub name: Vec<u8>,
    /// The guest address of the entry's `l_name` field, which points to that path.
    pub name_pointer: u64,
    /// The file that is really mapped.
    pub file: FileView,
}

/// The libraries, as far as the list can be followed. A static program has none.
pub fn loaded_libraries(guest: &Inspector) -> Vec<Library> {
    let mut libraries = Vec::new();
    let mut entry = first_entry(guest).unwrap_or(0);
    for _ in 0..MAX_ENTRIES {
        // The public fields of `struct link_map`.
        let Some([_, name, dynamic_section, next]) = read::<[u64; 4]>(guest, entry) else { break };
        if let Some(name) = read_string(guest, name, libc::PATH_MAX as usize)
            && let Some(file) = guest.region_at(dynamic_section).and_then(|region| region.file)
            && !name.is_empty()
        {
            libraries.push(Library { name, name_pointer: entry + 8, file });
        }
        entry = next;
    }
    libraries
}

/// Follows the program's `DT_DEBUG` to the loader's `struct r_debug`, whose second word points
/// to the list's first entry.
fn first_entry(guest: &Inspector) -> Option<u64> {
    let headers = auxiliary_value(guest, libc::AT_PHDR)?;
    let linked_address_of = |wanted: u32| {
        for index in 0..auxiliary_value(guest, libc::AT_PHNUM)? {
            let header = headers.wrapping_add(index * size_of::<libc::Elf64_Phdr>() as u64);
            let [kind, _, address] = read::<[u64; 3]>(guest, header)?;
            if kind as u32 == wanted {
                return Some(address);
            }
        }
        None
    };
    let bias = headers.wrapping_sub(linked_address_of(PT_PHDR)?);
    let dynamic_section = linked_address_of(PT_DYNAMIC)?.wrapping_add(bias);
    for index in 0..MAX_ENTRIES {
        let [tag, value] = read::<[u64; 2]>(guest, dynamic_section.wrapping_add(16 * index))?;
        match u32::try_from(tag) {
            Ok(DT_NULL) => break,
            Ok(DT_DEBUG) => return read(guest, value.wrapping_add(8)),
            _ => {}
        }
    }
    None
}
