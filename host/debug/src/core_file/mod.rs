//! Writes a guest's core file in the format that Linux uses, so that gdb can read it.

mod layout;
pub(crate) mod notes;
mod pages;

use std::env;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::process::{Resource, getrlimit};
use verbring_vm::debug::{Crash, FileView, Inspector, Region};

use self::layout::Segment;
use self::pages::PAGE;
use crate::libraries::{Library, is_nameless, loaded_libraries};

/// How many file names are tried before giving up because all of them exist.
const MAX_NAMES: u32 = 1000;
/// The most libraries that are copied beside a core file.
const MAX_COPIES: usize = 16;
/// The address of an extra segment in the core file, which holds the paths of those copies. No
/// guest can map anything there, so it overlaps no real segment.
const COPY_PATHS: u64 = 1 << 20;
const BYTES_PER_WRITE: u64 = 1 << 20;

/// Why no core file was written, although `RLIMIT_CORE` is not zero.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CoreError {
    /// It would have this many bytes, which is more than `RLIMIT_CORE` or `RLIMIT_FSIZE`.
    #[error("it needs {} KiB; raise ulimit -c and -f", .0.div_ceil(1024))]
    TooLarge(u64),
    /// It could not be created or written.
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// Writes a core file to the current folder and returns its path, unless `RLIMIT_CORE` is zero.
///
/// It never overwrites a file, and only its owner can read it. It is named `core`, or gets the
/// process id as a suffix if that name is taken. If writing fails, the partial file is removed.
pub fn write_core_file(guest: &Inspector, crash: &Crash) -> Result<Option<PathBuf>, CoreError> {
    let core_limit = getrlimit(Resource::Core).current.unwrap_or(u64::MAX);
    let file_limit = getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX);
    if core_limit == 0 {
        return Ok(None);
    }
    let folder = env::current_dir()?;
    let (file, name) = create_core()?;
    let mut created = vec![name.clone()];
    let written = write(guest, crash, &file, core_limit.min(file_limit), &folder, &mut created);
    if written.is_err() {
        for name in created {
            let _ = fs::remove_file(name);
        }
    }
    written.map(|()| Some(folder.join(name)))
}

/// Creates a file in the current folder that only its owner can access. Fails if `name` exists,
/// even as a dangling symbolic link.
///
/// `name` is relative on purpose. A full path would be resolved again, and somebody may have
/// replaced one of the folders in it meanwhile.
fn create_private(name: &Path) -> io::Result<File> {
    File::options().write(true).create_new(true).mode(0o600).open(name)
}

fn create_core() -> io::Result<(File, PathBuf)> {
    let process = std::process::id();
    for attempt in 0..MAX_NAMES {
        // Ranks on different machines can share a folder and a process id.
        let name = PathBuf::from(match attempt {
            0 => "core".into(),
            1 => format!("core.{process}"),
            _ => format!("core.{process}.{attempt}"),
        });
        match create_private(&name) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            file => return Ok((file?, name)),
        }
    }
    Err(ErrorKind::AlreadyExists.into())
}

/// A library that has no file on disk, such as verbring's `libibverbs.so.1`, and its copy beside
/// the core file. gdb needs the copy, because the path that the guest used leads to a different
/// library or to none.
struct LibraryCopy {
    library: Library,
    len: u64,
    file: File,
    /// The copy's name in the current folder. `path` is its full path.
    name: PathBuf,
    path: PathBuf,
}

/// Creates an empty file for each library that needs a copy. A library is skipped if its file
/// cannot be created.
fn prepare_copies(guest: &Inspector, folder: &Path, core: &Path) -> Vec<LibraryCopy> {
    let prepare = |library: Library| {
        let len = library.file.open().ok()?.metadata().ok()?.len();
        let last_part = library.name.rsplit(|byte| *byte == b'/').next()?;
        let is_plain = |byte: &&u8| byte.is_ascii_alphanumeric() || b"._-+".contains(byte);
        let plain: String = last_part.iter().filter(is_plain).map(|byte| *byte as char).collect();
        let name = PathBuf::from(format!("{}-{plain}", core.display()));
        let path =
            Some(folder.join(&name)).filter(|path| path.as_os_str().len() < PAGE as usize)?;
        Some(LibraryCopy { library, len, file: create_private(&name).ok()?, name, path })
    };
    let nameless = loaded_libraries(guest).into_iter().filter(|library| is_nameless(&library.file));
    nameless.filter_map(prepare).take(MAX_COPIES).collect()
}

/// The path at which gdb finds the content of a mapped file.
fn path_for_gdb(view: &FileView, copies: &[LibraryCopy]) -> Option<PathBuf> {
    let copy = copies.iter().find(|copy| copy.library.file.identity() == view.identity());
    match copy {
        Some(copy) => Some(copy.path.clone()),
        None => view.path().filter(|_| !is_nameless(view)),
    }
}

/// Writes the core file and the library copies. On entry `created` holds only the core file's name
/// in `folder`. The names of the copies are added, so that the caller can remove them all after a
/// failure.
fn write(
    guest: &Inspector,
    crash: &Crash,
    mut core: &File,
    limit: u64,
    folder: &Path,
    created: &mut Vec<PathBuf>,
) -> Result<(), CoreError> {
    let copies = prepare_copies(guest, folder, &created[0]);
    created.extend(copies.iter().map(|copy| copy.name.clone()));
    let mut regions = guest.regions();
    regions.retain(|region| region.rights != libc::PROT_NONE && region.is_dumpable);
    let mut segments = Vec::new();
    let mut files = Vec::<(&Region, PathBuf)>::new();
    for region in &regions {
        segments.extend(layout::segments_of(region, &pages::pages_in_use(guest, region)?));
        let path = region.file.as_ref().and_then(|view| path_for_gdb(view, &copies));
        files.extend(path.map(|path| (region, path)));
    }
    // Add the segment at `COPY_PATHS`, which has one page for each copy's path.
    let paths_len = copies.len() as u64 * PAGE;
    if paths_len > 0 {
        let addresses = COPY_PATHS..COPY_PATHS + paths_len;
        let place = segments.partition_point(|segment| segment.addresses.start < COPY_PATHS);
        segments
            .insert(place, Segment { addresses, stored_len: paths_len, rights: libc::PROT_READ });
    }

    let head = layout::head(&segments, &notes::notes(guest, crash, &files));
    let core_len =
        head.len() as u64 + segments.iter().map(|segment| segment.stored_len).sum::<u64>();
    let total = copies.iter().fold(core_len, |total, copy| total.saturating_add(copy.len));
    if total > limit {
        return Err(CoreError::TooLarge(total));
    }
    core.write_all(&head)?;
    for segment in &segments {
        write_content(guest, segment, core)?;
    }
    let overwrite = |address, bytes: &[u8]| match offset_of(&segments, address, bytes.len()) {
        Some(offset) => core.write_all_at(bytes, head.len() as u64 + offset),
        None => Ok(()),
    };
    for (copy, address) in copies.iter().zip((COPY_PATHS..).step_by(PAGE as usize)) {
        copy.fill()?;
        // gdb finds libraries through the dynamic loader's list. Patch that list in the core file,
        // so that this library's entry points to the path of the copy.
        overwrite(address, copy.path.as_os_str().as_bytes())?;
        overwrite(copy.library.name_pointer, &address.to_le_bytes())?;
    }
    Ok(())
}

impl LibraryCopy {
    fn fill(&self) -> io::Result<()> {
        let source = self.library.file.open()?;
        copy_in_pieces(self.len, &self.file, |piece, offset| source.read_exact_at(piece, offset))
    }
}

fn write_content(guest: &Inspector, segment: &Segment, core: &File) -> io::Result<()> {
    copy_in_pieces(segment.stored_len, core, |piece, offset| {
        // The read fails for the segment at `COPY_PATHS`, which is filled in later. It also fails
        // if a mapped file has just been truncated.
        if guest.read(segment.addresses.start + offset, piece).is_err() {
            piece.fill(0);
        }
        Ok(())
    })
}

/// Appends `len` bytes to `file`. `read` fills each piece, and is told the piece's offset.
fn copy_in_pieces(
    len: u64,
    mut file: &File,
    read: impl Fn(&mut [u8], u64) -> io::Result<()>,
) -> io::Result<()> {
    let mut buffer = vec![0; len.min(BYTES_PER_WRITE) as usize];
    for offset in (0..len).step_by(BYTES_PER_WRITE as usize) {
        let piece = &mut buffer[..(len - offset).min(BYTES_PER_WRITE) as usize];
        read(piece, offset)?;
        file.write_all(piece)?;
    }
    Ok(())
}

/// The position of `address` in the core file, counted from the end of the head. Returns `None`
/// unless all `len` bytes are stored, and in one segment.
fn offset_of(segments: &[Segment], address: u64, len: usize) -> Option<u64> {
    let index = segments.iter().position(|segment| segment.addresses.contains(&address))?;
    let within = address - segments[index].addresses.start;
    let before: u64 = segments[..index].iter().map(|segment| segment.stored_len).sum();
    (within + len as u64 <= segments[index].stored_len).then_some(before + within)
}
