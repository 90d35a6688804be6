//! Placing a program, its dynamic loader and its first stack in guest memory.

use std::ffi::OsString;
use std::ops::Range;
use std::os::fd::AsFd;

use rustix::io::{Errno, Result};
use rustix::mm::{MapFlags, ProtFlags};
use rustix::process::{self, Resource};
use rustix::rand::{GetRandomFlags, getrandom};
use zerocopy::IntoBytes;

use crate::elf::{Elf, Segment};
use crate::limits::host_limit;
use crate::memory::layout::{HIGH_PROGRAM, LOW_PROGRAM, PAGE, VDSO, length, page_down, page_up};
use crate::memory::{Mapping, Memory, Place, READ_WRITE};
use crate::{Error, Program, signal};

/// How much of the first stack is populated in advance.
const WARM_STACK: u64 = 32 << 10;
const AT_MINSIGSTKSZ: u64 = 51;

/// What a program starts with.
pub struct Start {
    pub rip: u64,
    pub rsp: u64,
    pub auxiliary_vector: Vec<u64>,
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
    let fits_low = length(&extent(executable)?) <= length(&LOW_PROGRAM);
    let base = if fits_low { LOW_PROGRAM.start } else { HIGH_PROGRAM };
    let (bias, end) = map_image(memory, executable, Place::Vacant(base))?;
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
    let (rsp, auxiliary_vector) = build_stack(memory, program, auxiliary.as_flattened())?;
    Ok(Start { rip, rsp, auxiliary_vector })
}

/// The pages that an image covers, before relocation.
fn extent(elf: &Elf) -> Result<Range<u64>> {
    Ok(page_down(elf.segments[0].address)..page_up(elf.segments[elf.segments.len() - 1].end())?)
}

/// Maps the segments, and returns what was added to their addresses and where they end.
fn map_image(memory: &Memory, elf: &Elf, if_relocatable: Place) -> Result<(u64, u64)> {
    let extent = extent(elf)?;
    let place = if elf.relocatable { if_relocatable } else { Place::Vacant(extent.start) };
    let base = memory.map(Mapping::anonymous(place, length(&extent), ProtFlags::empty()))?;
    let bias = base.wrapping_sub(extent.start);
    for segment in &elf.segments {
        map_segment(memory, elf, segment, segment.address.wrapping_add(bias))?;
    }
    Ok((bias, base + length(&extent)))
}

/// Maps the part of a segment that is in the file, and then its zeros.
fn map_segment(memory: &Memory, elf: &Elf, segment: &Segment, address: u64) -> Result<()> {
    let start = page_down(address);
    let content_end = address + segment.file_size;
    let mut zeros = start..page_up(address + segment.memory_size)?;
    if segment.file_size > 0 {
        zeros.start = page_up(content_end)?;
        // The last page of the content may hold the first of the zeros.
        let has_zeros = segment.memory_size > segment.file_size;
        memory.map(Mapping {
            place: Place::Replace(start),
            len: zeros.start - start,
            rights: if has_zeros { READ_WRITE } else { segment.rights },
            flags: MapFlags::PRIVATE | MapFlags::DENYWRITE,
            file: Some((elf.file.as_fd(), page_down(segment.offset))),
        })?;
        if has_zeros {
            memory.write_bytes(content_end, &vec![0; (zeros.start - content_end) as usize])?;
            memory.protect(start, zeros.start - start, segment.rights)?;
        }
    }
    if !zeros.is_empty() {
        memory.map(Mapping::anonymous(
            Place::Replace(zeros.start),
            length(&zeros),
            segment.rights,
        ))?;
    }
    Ok(())
}

/// Lays out arguments, environment and auxiliary vector as the System V ABI says. Returns the
/// stack pointer, and `auxiliary` with the entries that point into the stack.
fn build_stack(memory: &Memory, program: &Program, auxiliary: &[u64]) -> Result<(u64, Vec<u64>)> {
    let mut top = memory.start_stack(host_limit(Resource::Stack)[0])?;
    memory.populate(&(top - WARM_STACK..top), true);

    let mut push = |bytes: &[u8]| {
        top -= bytes.len() as u64 + 1;
        memory.write_bytes(top, bytes).map(|()| top)
    };
    let mut random = [0; 16];
    getrandom(&mut random, GetRandomFlags::empty())?;
    let random = [libc::AT_RANDOM, push(&random)?];
    let platform = [libc::AT_PLATFORM, push(b"x86_64")?];
    let name = [libc::AT_EXECFN, push(program.name.as_encoded_bytes())?];
    // Pushed last to first, so that the strings ascend as programs that retitle themselves expect.
    let mut push_list = |strings: &[OsString]| -> Result<Vec<u64>> {
        let addresses = strings.iter().rev().map(|string| push(string.as_encoded_bytes()));
        Ok(addresses.collect::<Result<Vec<_>>>()?.into_iter().rev().chain([0]).collect())
    };
    let environment = push_list(&program.environment)?;
    let arguments = push_list(&program.arguments)?;
    let count = [program.arguments.len() as u64];
    let auxiliary = [auxiliary, &random, &platform, &name, &[libc::AT_NULL, 0]].concat();
    let words = [&count, &*arguments, &environment, &auxiliary].concat();
    let rsp = (top - words.as_bytes().len() as u64) & !15;
    memory.write_bytes(rsp, words.as_bytes())?;
    Ok((rsp, auxiliary))
}
