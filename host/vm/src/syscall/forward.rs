//! Passing a system call to the host kernel, with its arguments checked and translated.
//!
//! The runner's safety rests on each call being described truly: every pointer, length and
//! descriptor among its arguments must have its [`Arg`], or be replaced with [`Call::lend`].
#![allow(unsafe_code)]

use std::ffi::CString;
use std::marker::PhantomData;
use std::ops::Range;
use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::Arc;

use rustix::io::Result;
use zerocopy::{FromBytes, IntoBytes};

use super::{Request, device_files, paths};
use crate::descriptors::Descriptor;
#[cfg(any(test, fuzzing))]
use crate::fuzzing as host;
use crate::memory::Memory;
use crate::memory::layout::PAGE;
#[cfg(not(any(test, fuzzing)))]
use crate::signal::host;
use crate::thread::Thread;

/// The kind of an argument. Those past the end of a description are passed as zero.
#[derive(Clone, Copy)]
pub enum Arg {
    Int,
    Fd,
    /// A descriptor, or a negative constant such as `AT_FDCWD`.
    At,
    /// A path, or null.
    Path,
    /// A string or a small structure without pointers or descriptors, or null.
    Ptr,
    /// Bytes, as many as the next argument says.
    Buf,
    /// `iovec`s, as many as the next argument says.
    Iov,
    /// [`Arg::Ptr`], [`Arg::Buf`] and [`Arg::Iov`] for what the kernel only reads. Pinning a page
    /// restarts every blocked call that may write to it, so a call that can block should use these.
    In,
    InBuf,
    InIov,
    /// A structure of this size, or null, that the kernel fills after a long wait. The kernel gets a copy
    /// of the runner's to fill, so that a pin does not restart the wait.
    Late(usize),
}

pub type IoVec = [u64; 2];

/// Copies a list of buffers out of the guest's reach, and checks the copy.
pub fn read_iovecs(memory: &Memory, address: u64, count: u64) -> Result<Vec<IoVec>> {
    let mut list: Vec<IoVec> = memory.read_array(address, count, libc::UIO_MAXIOV as u64)?;
    for [base, len] in &mut list {
        *base = check_buffer(memory, *base, *len)?;
    }
    Ok(list)
}

/// Like [`Memory::check`], but any pointer will do for no bytes, as on Linux.
pub fn check_buffer(memory: &Memory, address: u64, len: u64) -> Result<u64> {
    memory.check(address, len).or_else(|error| if len == 0 { Ok(0) } else { Err(error) })
}

pub fn forward(thread: &Thread, request: Request, kinds: &[Arg]) -> Result<u64> {
    Call::new(thread, request, kinds)?.run()
}

/// A call that is ready for the host, with everything that its arguments refer to.
pub struct Call<'a> {
    thread: &'a Thread,
    number: i64,
    args: [u64; 6],
    descriptors: Vec<Arc<Descriptor>>,
    paths: Vec<CString>,
    lists: Vec<Vec<IoVec>>,
    /// The guest memory that the kernel may write.
    outputs: Vec<Range<u64>>,
    /// The guest's address for the [`Arg::Late`], and the runner's copy.
    late: Option<(u64, Vec<u8>)>,
    lent: PhantomData<&'a mut [u8]>,
}

impl<'a> Call<'a> {
    pub fn new(thread: &'a Thread, request: Request, kinds: &[Arg]) -> Result<Self> {
        let mut call = Self {
            thread,
            number: request.number,
            args: [0; 6],
            descriptors: Vec::new(),
            paths: Vec::new(),
            lists: Vec::new(),
            outputs: Vec::new(),
            late: None,
            lent: PhantomData,
        };
        let memory = thread.memory();
        for (index, (kind, value)) in kinds.iter().zip(request.args).enumerate() {
            call.args[index] = match kind {
                Arg::Int => value,
                Arg::At if (value as i32) < 0 => value,
                Arg::Fd | Arg::At => call.hold(value as i32)?,
                Arg::Path if value == 0 => 0,
                Arg::Path => {
                    let folder = match kinds[..index] {
                        [.., Arg::At] => request.args[index - 1] as i32,
                        _ => libc::AT_FDCWD,
                    };
                    let path = memory.read_path(value)?;
                    let path = paths::translate(thread, folder, path, &mut call.descriptors)?;
                    call.keep_path(path)
                }
                Arg::Ptr => {
                    call.outputs.extend((value != 0).then_some(value..value.saturating_add(PAGE)));
                    memory.check(value, 1)?
                }
                Arg::Buf => call.output(value, request.args[index + 1])?,
                Arg::In => memory.check(value, 1)?,
                Arg::InBuf => check_buffer(memory, value, request.args[index + 1])?,
                Arg::Iov | Arg::InIov => {
                    let list = read_iovecs(memory, value, request.args[index + 1])?;
                    if let Arg::Iov = kind {
                        call.output_list(&list)?;
                    }
                    call.lists.push(list);
                    call.lists[call.lists.len() - 1].as_ptr() as u64
                }
                Arg::Late(_) if value == 0 => 0,
                Arg::Late(len) => call.late.insert((value, vec![0; *len])).1.as_mut_ptr() as u64,
            };
        }
        Ok(call)
    }

    /// Checks a buffer that the kernel may write, and returns the pointer to give it.
    pub fn output(&mut self, address: u64, len: u64) -> Result<u64> {
        let address = check_buffer(self.thread.memory(), address, len)?;
        self.outputs.push(address..address + len);
        Ok(address)
    }

    pub fn output_list(&mut self, list: &[IoVec]) -> Result<()> {
        for [address, len] in list {
            self.output(*address, *len)?;
        }
        Ok(())
    }

    /// Keeps a guest descriptor open until the call ends, and returns its host number.
    pub fn hold(&mut self, number: i32) -> Result<u64> {
        let descriptor = self.thread.descriptors().get(number)?;
        if descriptor.device.is_some() && device_files::moves_bytes(self.number) {
            return Err(rustix::io::Errno::INVAL);
        }
        let host = descriptor.raw();
        self.descriptors.push(descriptor);
        Ok(host)
    }

    fn keep_path(&mut self, path: CString) -> u64 {
        self.paths.push(path);
        self.paths[self.paths.len() - 1].as_ptr() as u64
    }

    /// The first path, as the host will see it.
    pub fn path(&self) -> &[u8] {
        self.paths.first().map_or(&[], |path| path.as_bytes())
    }

    pub fn with_path(mut self, index: usize, path: CString) -> Self {
        self.args[index] = self.keep_path(path);
        self
    }

    pub fn with(mut self, index: usize, value: u64) -> Self {
        self.args[index] = value;
        self
    }

    /// Points an argument at a buffer of the runner's, which must be as large as the call expects.
    pub fn lend<T: FromBytes + IntoBytes + ?Sized>(self, index: usize, buffer: &'a mut T) -> Self {
        self.with(index, buffer.as_mut_bytes().as_mut_ptr() as u64)
    }

    pub fn run(self) -> Result<u64> {
        let memory = self.thread.memory();
        let result = memory.writers.during_call(self.thread.id, &self.outputs, || {
            // SAFETY: Each pointer is checked to lie in guest memory or leads to a buffer that
            // `self` owns or borrows, and each descriptor is held.
            unsafe { host::interruptible(self.number, &self.args) }
        });
        // The copy starts as zeros, and every such structure has a field that is not zero. So a copy
        // that is still all zeros has not been filled.
        if let Some((address, copy)) = &self.late
            && copy.iter().any(|byte| *byte != 0)
        {
            memory.write_bytes(*address, copy)?;
        }
        result
    }

    /// Runs a call that returns a descriptor, and gives that to the guest.
    pub fn open(self) -> Result<u64> {
        let thread = self.thread;
        let lists_table = paths::is_descriptor_folder(self.path());
        thread.descriptors().check_room(1, 0)?;
        Ok(adopt(thread, self.run()? as i32, lists_table) as u64)
    }
}

/// Gives the guest a descriptor that a forwarded call has just created, and returns its number.
pub fn adopt(thread: &Thread, created: i32, lists_table: bool) -> i32 {
    // SAFETY: The kernel has just returned the descriptor, so nothing else owns it.
    let host = unsafe { OwnedFd::from_raw_fd(created) };
    thread.descriptors().insert(Descriptor::new(host, lists_table), 0)
}

/// `FUTEX_PRIVATE_FLAG` if the word at `address` lies in private memory.
/// Without the flag the kernel identifies a futex by the page that is mapped at its address. That
/// changes when the page moves to a frame, and a thread that began to wait before would never be woken.
pub fn futex_scope(memory: &Memory, address: u64) -> i32 {
    if memory.is_private(address, 1) { libc::FUTEX_PRIVATE_FLAG } else { 0 }
}

/// Wakes one waiter, in any process, on a word of guest memory.
pub fn wake_futex(memory: &Memory, address: u64) {
    if let Ok(address) = memory.check(address, 4) {
        let command = libc::FUTEX_WAKE | futex_scope(memory, address);
        // SAFETY: The word lies in guest memory, and waking does not touch it.
        unsafe { libc::syscall(libc::SYS_futex, address, command, 1) };
    }
}
