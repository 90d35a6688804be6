//! Implements `gdbstub`'s target traits for a guest: threads, registers, memory and breakpoints.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use gdbstub::common::{Pid, Signal, Tid};
use gdbstub::target::ext::auxv::{Auxv, AuxvOps};
use gdbstub::target::ext::base::BaseOps;
use gdbstub::target::ext::base::multithread::*;
use gdbstub::target::ext::breakpoints::*;
use gdbstub::target::ext::exec_file::{ExecFile, ExecFileOps};
use gdbstub::target::ext::host_io::HostIoOps;
use gdbstub::target::ext::thread_extra_info::{ThreadExtraInfo, ThreadExtraInfoOps};
use gdbstub::target::{Target, TargetError, TargetResult};
use verbring_vm::debug::Resume;
use zerocopy::IntoBytes;

use super::files::OpenFiles;
use super::registers::{Linux64, RegisterPacket};
use super::signals;
use super::threads::{Orders, Threads};
use crate::libraries::program_path;
use crate::text::printable;

const PAGE: u64 = 4096;

pub struct Debuggee {
    pub threads: Arc<Threads>,
    pub breakpoints: BTreeSet<u64>,
    pub files: OpenFiles,
    /// True from when the guest is resumed until its next stop is reported to gdb.
    pub is_running: bool,
    orders: Orders,
}

impl Debuggee {
    pub fn new(threads: Arc<Threads>) -> Self {
        Self {
            threads,
            breakpoints: BTreeSet::new(),
            files: OpenFiles::default(),
            is_running: true,
            orders: Orders::default(),
        }
    }

    fn order(&mut self, thread: Tid, step: bool, signal: Option<Signal>) -> Result<(), Infallible> {
        let resume = Resume { step, signal: signal.and_then(signals::from_gdb) };
        // If gdb gives several actions for one thread, the first one applies.
        self.orders.by_thread.entry(thread.get() as i32).or_insert(resume);
        Ok(())
    }
}

pub fn tid(thread: i32) -> Tid {
    Tid::new(thread as usize).expect("no thread has the id zero")
}

/// Copies up to `wanted` bytes of `content`, starting at `offset`, to `buffer`. Returns the number
/// of bytes copied.
pub fn copy_part(content: &[u8], offset: u64, wanted: usize, buffer: &mut [u8]) -> usize {
    let rest = content.get(offset as usize..).unwrap_or_default();
    let len = rest.len().min(wanted).min(buffer.len());
    buffer[..len].copy_from_slice(&rest[..len]);
    len
}

impl Target for Debuggee {
    type Arch = Linux64;
    type Error = Infallible;

    fn base_ops(&mut self) -> BaseOps<'_, Linux64, Infallible> {
        BaseOps::MultiThread(self)
    }

    fn support_breakpoints(&mut self) -> Option<BreakpointsOps<'_, Self>> {
        Some(self)
    }

    fn support_auxv(&mut self) -> Option<AuxvOps<'_, Self>> {
        Some(self)
    }

    fn support_exec_file(&mut self) -> Option<ExecFileOps<'_, Self>> {
        Some(self)
    }

    fn support_host_io(&mut self) -> Option<HostIoOps<'_, Self>> {
        Some(self)
    }
}

impl MultiThreadBase for Debuggee {
    fn read_registers(
        &mut self,
        packet: &mut RegisterPacket,
        thread: Tid,
    ) -> TargetResult<(), Self> {
        *packet =
            self.threads.with_registers(thread.get() as i32, RegisterPacket::read).ok_or(())?;
        Ok(())
    }

    fn write_registers(&mut self, packet: &RegisterPacket, thread: Tid) -> TargetResult<(), Self> {
        let written = self.threads.with_registers(thread.get() as i32, |state| packet.write(state));
        written.ok_or(TargetError::NonFatal)
    }

    fn read_addrs(&mut self, address: u64, bytes: &mut [u8], _: Tid) -> TargetResult<usize, Self> {
        if self.threads.guest.read(address, bytes).is_ok() {
            return Ok(bytes.len());
        }
        // Part of the range is unreadable, so try its first page alone. gdb accepts a short read,
        // and then asks for the rest.
        let len = bytes.len().min((PAGE - address % PAGE) as usize);
        self.threads.guest.read(address, &mut bytes[..len])?;
        Ok(len)
    }

    fn write_addrs(&mut self, address: u64, bytes: &[u8], _: Tid) -> TargetResult<(), Self> {
        Ok(self.threads.guest.write(address, bytes)?)
    }

    fn list_active_threads(&mut self, list: &mut dyn FnMut(Tid)) -> Result<(), Infallible> {
        for thread in self.threads.ids() {
            list(tid(thread));
        }
        Ok(())
    }

    fn support_resume(&mut self) -> Option<MultiThreadResumeOps<'_, Self>> {
        Some(self)
    }

    fn support_thread_extra_info(&mut self) -> Option<ThreadExtraInfoOps<'_, Self>> {
        Some(self)
    }
}

impl MultiThreadResume for Debuggee {
    fn resume(&mut self) -> Result<(), Infallible> {
        if !self.is_running {
            self.threads.resume(&self.orders, &self.breakpoints);
            self.is_running = true;
        }
        Ok(())
    }

    fn clear_resume_actions(&mut self) -> Result<(), Infallible> {
        self.orders = Orders::default();
        Ok(())
    }

    fn set_resume_action_continue(
        &mut self,
        thread: Tid,
        signal: Option<Signal>,
    ) -> Result<(), Infallible> {
        self.order(thread, false, signal)
    }

    fn support_single_step(&mut self) -> Option<MultiThreadSingleStepOps<'_, Self>> {
        Some(self)
    }

    fn support_scheduler_locking(&mut self) -> Option<MultiThreadSchedulerLockingOps<'_, Self>> {
        Some(self)
    }
}

impl MultiThreadSingleStep for Debuggee {
    fn set_resume_action_step(
        &mut self,
        thread: Tid,
        signal: Option<Signal>,
    ) -> Result<(), Infallible> {
        self.order(thread, true, signal)
    }
}

impl MultiThreadSchedulerLocking for Debuggee {
    fn set_resume_action_scheduler_lock(&mut self) -> Result<(), Infallible> {
        self.orders.holds_others = true;
        Ok(())
    }
}

impl Breakpoints for Debuggee {
    fn support_sw_breakpoint(&mut self) -> Option<SwBreakpointOps<'_, Self>> {
        Some(self)
    }
}

impl SwBreakpoint for Debuggee {
    fn add_sw_breakpoint(&mut self, address: u64, _: usize) -> TargetResult<bool, Self> {
        // The breakpoint is written only when the guest resumes, and an error cannot be reported
        // then. So test now that the address can be read and written.
        let mut byte = [0];
        self.threads.guest.read(address, &mut byte)?;
        self.threads.guest.write(address, &byte)?;
        self.breakpoints.insert(address);
        Ok(true)
    }

    fn remove_sw_breakpoint(&mut self, address: u64, _: usize) -> TargetResult<bool, Self> {
        self.breakpoints.remove(&address);
        Ok(true)
    }
}

impl Auxv for Debuggee {
    fn get_auxv(&self, offset: u64, wanted: usize, buffer: &mut [u8]) -> TargetResult<usize, Self> {
        Ok(copy_part(self.threads.guest.auxiliary_vector().as_bytes(), offset, wanted, buffer))
    }
}

impl ExecFile for Debuggee {
    fn get_exec_file(
        &self,
        _: Option<Pid>,
        offset: u64,
        wanted: usize,
        buffer: &mut [u8],
    ) -> TargetResult<usize, Self> {
        let path = program_path(&self.threads.guest).ok_or(())?;
        Ok(copy_part(path.as_os_str().as_bytes(), offset, wanted, buffer))
    }
}

impl ThreadExtraInfo for Debuggee {
    fn thread_extra_info(&self, thread: Tid, buffer: &mut [u8]) -> Result<usize, Infallible> {
        let name = fs::read(format!("/proc/self/task/{thread}/comm")).unwrap_or_default();
        Ok(copy_part(printable(name.trim_ascii_end()).as_bytes(), 0, usize::MAX, buffer))
    }
}
