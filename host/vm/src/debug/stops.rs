//! Where a guest thread meets its debugger.

use std::io;

use zerocopy::{FromBytes, IntoBytes};

use super::{Event, Resume, ThreadState};
use crate::Exit;
use crate::cpu::{Fpu, MSR_FS_BASE, MSR_GS_BASE};
use crate::process::Outcome;
use crate::signal::host;
use crate::thread::Thread;

impl Thread {
    /// Tells the debugger, if there is one. Returns whether to deliver the event's own signal.
    pub(crate) fn report(&mut self, event: Event) -> bool {
        let Some(debugger) = self.process.hooks.debugger.clone() else { return true };
        if self.process.is_ending() && event != Event::ProgramEnd {
            return false;
        }
        let resume = self.with_state(|state| debugger.on_event(state, event));
        let resume = resume.unwrap_or_else(|error| {
            tracing::warn!("cannot exchange registers with the debugger: {error}");
            Resume::undisturbed(event)
        });
        self.is_stepping = resume.step;
        match resume.signal {
            None => {}
            own if own == Resume::undisturbed(event).signal => return true,
            // The host would end the runner before it has shut its devices down.
            Some(libc::SIGKILL) => self.process.end(Outcome::Exit(Exit::Signal(libc::SIGKILL))),
            Some(other) => host::raise(other),
        }
        false
    }

    /// Lends the thread's registers to `edit`, and loads those that it has changed.
    fn with_state<T>(&mut self, edit: impl FnOnce(&mut ThreadState) -> T) -> io::Result<T> {
        let before = self.state()?;
        let mut after = before.clone();
        let result = edit(&mut after);
        self.vcpu.regs = after.regs;
        if (after.fs_base, after.gs_base) != (before.fs_base, before.gs_base) {
            self.vcpu.set_msrs(&[(MSR_FS_BASE, after.fs_base), (MSR_GS_BASE, after.gs_base)])?;
        }
        if after.xsave != before.xsave {
            let fpu = Fpu::read_from_bytes(&after.xsave).or(Err(io::ErrorKind::InvalidInput))?;
            self.vcpu.set_fpu(&fpu)?;
        }
        Ok(result)
    }

    fn state(&self) -> io::Result<ThreadState> {
        Ok(ThreadState {
            id: self.id,
            regs: self.vcpu.regs,
            fs_base: self.vcpu.msr(MSR_FS_BASE)?,
            gs_base: self.vcpu.msr(MSR_GS_BASE)?,
            xsave: self.vcpu.fpu()?.as_bytes().to_vec(),
        })
    }

    /// Reports that the thread has left the guest for good, and adds it to the record of a crash.
    pub(crate) fn report_end(&mut self) {
        if !self.process.is_ending() {
            self.report(Event::ThreadEnd);
            return;
        }
        self.report(Event::ProgramEnd);
        let ended_it = self.process.was_ended_by(self.id);
        if let Some(crash) = &mut self.process.guest.records.lock().crash
            && let Ok(state) = self.state()
        {
            let place = if ended_it { 0 } else { crash.threads.len() };
            crash.threads.insert(place, state);
        }
    }
}
