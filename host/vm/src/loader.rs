//! Placing a program, its dynamic loader and its first stack in guest memory.

use std::ffi::OsString;
use std::os::fd::AsFd;

use rustix::io::{Errno, Result};
use rustix::mm::ProtFlags;
use rustix::process::{self, Resource};
use rustix::rand::{GetRandomFlags, getrandom};
use zerocopy::IntoBytes;

use crate::elf::Elf;
use crate::memory::layout::{PAGE, USER_START, VDSO, page_down, page_up};
use crate::memory::{Mapping, Memory, Place, READ_WRITE, Source};
use crate::{Error, Program, signal};

/// Where a relocatable program goes: low, so that its data and heap have 32-bit addresses.
const PROGRAM_BASE: u64 = 2 * USER_START;
/// Inaccessible space on either side of the first stack.
const STACK_GUARD: u64 = 1 << 20;
const MAX_STACK: u64 = 1 << 30;
/// How much of the stack a program is taken to touch.
const WARM_STACK: u64 = 32 << 10;
const AT_MINSIGSTKSZ: u64 = 51;

/// The registers that a program starts with.
pub struct Start {
    pub rip: u64,
    pub rsp: u64,
}

pub fn load(memory: &Memory, program: &Program) -> std::result::Result<Start, Error> {
    place(memory, program).map_err(|error| match error {
        Errno::NOMEM | Errno::EXIST | Errno::FAULT => {
            Error::DoesNotFit(program.executable.path.clone())
        }
        _ => Error::Host("load the program", error.into()),
    })
}

fn place(memory: &Memory, program: &Program) -> Result<Start> {
    let executable = &program.executable;
    let (bias, end) = map_image(memory, executable, Place::Vacant(PROGRAM_BASE))?;
    memory.start_heap(end);
    let entry = executable.entry.wrapping_add(bias);
    let (loader_bias, rip) = match &program.loader {
        Some(loader) => {
            let (bias, _) = map_image(memory, loader, Place::Anywhere)?;
            (bias, loader.entry.wrapping_add(bias))
        }
        None => (0, entry),
    };
    let auxiliary = [
        [libc::AT_PHDR, executable.headers.wrapping_add(bias)],
        [libc::AT_PHENT, size_of::<libc::Elf64_Phdr>() as u64],
        [libc::AT_PHNUM, executable.header_count],
        [libc::AT_BASE, loader_bias],
        [libc::AT_ENTRY, entry],
        [libc::AT_SYSINFO_EHDR, VDSO],
        [libc::AT_PAGESZ, PAGE],
        [libc::AT_CLKTCK, 100],
        [libc::AT_SECURE, 0],
        [libc::AT_UID, process::getuid().as_raw().into()],
        [libc::AT_EUID, process::geteuid().as_raw().into()],
        [libc::AT_GID, process::getgid().as_raw().into()],
        [libc::AT_EGID, process::getegid().as_raw().into()],
        [AT_MINSIGSTKSZ, signal::FRAME_SPACE],
    ];
    Ok(Start { rip, rsp: build_stack(memory, program, auxiliary.as_flattened())? })
}

/// Maps the segments, and returns what was added to their addresses and where they end.
fn map_image(memory: &Memory, elf: &Elf, if_relocatable: Place) -> Result<(u64, u64)> {
    let start = page_down(elf.segments[0].address);
    let len = page_up(elf.segments[elf.segments.len() - 1].end())? - start;
    let place = if elf.relocatable { if_relocatable } else { Place::Vacant(start) };
    let base = memory.map(Mapping::zeroed(place, len, ProtFlags::empty()))?;
    let bias = base.wrapping_sub(start);
    for segment in &elf.segments {
        let lead = segment.address % PAGE;
        let place = Place::Replace(page_down(segment.address).wrapping_add(bias));
        let (offset, len) = (segment.offset - lead, lead + segment.file_size);
        memory.map(Mapping {
            source: Source::Copy { file: elf.file.as_fd(), offset, len },
            ..Mapping::zeroed(place, lead + segment.memory_size, segment.rights)
        })?;
    }
    Ok((bias, base + len))
}

/// Lays out arguments, environment and auxiliary vector as the System V ABI says.
fn build_stack(memory: &Memory, program: &Program, auxiliary: &[u64]) -> Result<u64> {
    let limit = process::getrlimit(Resource::Stack).current.unwrap_or(MAX_STACK);
    let size = page_down(limit.clamp(128 << 10, MAX_STACK.min(memory.size() / 4)));
    let guarded = Mapping::zeroed(Place::Below4G, size + 2 * STACK_GUARD, ProtFlags::empty());
    let bottom = memory.map(guarded)? + STACK_GUARD;
    memory.protect(bottom, size, READ_WRITE)?;
    let mut top = bottom + size;
    memory.populate(top - WARM_STACK..top);

    let mut push = |bytes: &[u8]| {
        top -= bytes.len() as u64 + 1;
        memory.write_bytes(top, bytes).map(|()| top)
    };
    let mut random = [0; 16];
    getrandom(&mut random, GetRandomFlags::empty())?;
    let random = [libc::AT_RANDOM, push(&random)?];
    let platform = [libc::AT_PLATFORM, push(b"x86_64")?];
    let name = [libc::AT_EXECFN, push(program.executable.path.as_os_str().as_encoded_bytes())?];
    // Pushed last to first, so that the strings ascend as programs that retitle themselves expect.
    let mut push_list = |strings: &[OsString]| -> Result<Vec<u64>> {
        let addresses = strings.iter().rev().map(|string| push(string.as_encoded_bytes()));
        Ok(addresses.collect::<Result<Vec<_>>>()?.into_iter().rev().chain([0]).collect())
    };
    let environment = push_list(&program.environment)?;
    let arguments = push_list(&program.arguments)?;
    let count = [program.arguments.len() as u64];
    let end = [libc::AT_NULL, 0];
    let words =
        [&count, &*arguments, &environment, auxiliary, &random, &platform, &name, &end].concat();
    let rsp = (top - words.as_bytes().len() as u64) & !15;
    memory.write_bytes(rsp, words.as_bytes())?;
    Ok(rsp)
}
