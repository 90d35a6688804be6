//! A file of results, such as that of `--stats`: its name, and writing it so that it is whole or absent.

use std::env;
use std::ffi::OsString;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::PermissionsExt;
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result};
use tempfile::NamedTempFile;

/// Where launchers put the rank. Slurm's comes last, since `mpirun` in a batch job inherits it.
const RANK_VARIABLES: [&str; 4] = ["OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID"];

fn rank(option: &str) -> Result<u32> {
    let found = RANK_VARIABLES.iter().find_map(|name| Some((name, env::var(name).ok()?)));
    let (name, value) = found.with_context(|| {
        format!("{option} has %r, but no launcher has set one of {}", RANK_VARIABLES.join(", "))
    })?;
    value.parse().with_context(|| format!("{option} has %r, but {name}={value} is no rank"))
}

/// Replaces `%r`, `%p` and `%%`. Any other percent sign stands for itself.
fn expand(option: &str, pattern: &Path) -> Result<PathBuf> {
    let mut rest = pattern.as_os_str().as_bytes();
    let mut name = Vec::new();
    while !rest.is_empty() {
        let (text, used) = match rest {
            [b'%', b'r', ..] => (rank(option)?.to_string().into_bytes(), 2),
            [b'%', b'p', ..] => (std::process::id().to_string().into_bytes(), 2),
            [b'%', b'%', ..] => (vec![b'%'], 2),
            _ => (vec![rest[0]], 1),
        };
        name.extend(text);
        rest = &rest[used..];
    }
    Ok(OsString::from_vec(name).into())
}

enum Target {
    /// A pipe, a device or an inherited descriptor, which cannot be replaced.
    Stream(File),
    /// A regular file. The path is absolute, since the guest may change the current folder.
    File(PathBuf),
}

pub struct OutputFile {
    /// What to say if it cannot be written.
    complaint: String,
    target: Target,
}

impl OutputFile {
    /// Checks that the file can be written, so that a long run does not end in that error.
    /// Errors name the `option` that gave the pattern, and the `content` that the file is for.
    pub fn prepare(option: &str, content: &str, pattern: &Path) -> Result<Self> {
        let name = expand(option, pattern)?;
        let complaint = format!("cannot write {content} to {name:?}");
        let target = find_target(&name).context(complaint.clone())?;
        Ok(Self { complaint, target })
    }

    pub fn write(self, text: &str) -> Result<()> {
        let written = match self.target {
            Target::Stream(mut stream) => stream.write_all(text.as_bytes()),
            Target::File(path) => replace(&path, text),
        };
        written.context(self.complaint)
    }
}

fn find_target(name: &Path) -> io::Result<Target> {
    // These may lead to a regular file that has the guest's output, which must not be replaced.
    let descriptors = ["/dev/stdout", "/dev/stderr", "/dev/fd", "/proc/self/fd"];
    let is_descriptor = descriptors.iter().any(|start| name.starts_with(start));
    let is_folder = name.as_os_str().as_bytes().ends_with(b"/");
    let path = match File::options().append(true).open(name) {
        Ok(file) if is_descriptor || !file.metadata()?.is_file() => {
            return Ok(Target::Stream(file));
        }
        // A symbolic link stays, and its target is replaced.
        Ok(_) => fs::canonicalize(name)?,
        Err(error) if error.kind() == ErrorKind::NotFound && !is_folder => path::absolute(name)?,
        Err(error) => return Err(error),
    };
    draft_beside(&path)?;
    Ok(Target::File(path))
}

fn draft_beside(path: &Path) -> io::Result<NamedTempFile> {
    let permissions =
        fs::metadata(path).map_or(Permissions::from_mode(0o666), |old| old.permissions());
    let folder = path.parent().unwrap_or(path);
    tempfile::Builder::new().prefix(".verbring-").permissions(permissions).tempfile_in(folder)
}

/// Writes a temporary file and renames it. So even after a kill or on a full disk, `path` has either
/// its old content or all of the new.
fn replace(path: &Path, text: &str) -> io::Result<()> {
    let mut draft = draft_beside(path)?;
    draft.write_all(text.as_bytes())?;
    draft.as_file().sync_data()?;
    draft.persist(path)?;
    Ok(())
}
