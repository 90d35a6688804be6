//! Entering and leaving the guest's signal handlers.

use std::mem::offset_of;

use rustix::io::{Errno, Result};

use super::frame::{AltStack, Context, Frame, RED_ZONE, in_context_order};
use super::host::{self, ALL, Info, RESTART, SA_RESTORER};
use super::{Action, bit, ends_by_default, host_mask};
use crate::cpu::{Exception, Fpu, USER_CODE, USER_DATA};
use crate::debug::Event;
use crate::kvm::from_kvm;
use crate::process::Outcome;
use crate::thread::Thread;
use crate::{Exit, Fault};

const UNBLOCKABLE: u64 = bit(libc::SIGKILL) | bit(libc::SIGSTOP);
/// The direction and trap flags.
const CLEARED_FLAGS: u64 = 0x500;

#[derive(Default)]
pub struct ThreadSignals {
    pub mask: u64,
    /// The mask that `sigsuspend`, `ppoll` or the like waited with, if a signal ended the wait.
    pub waiting_mask: Option<u64>,
    pub stack: AltStack,
}

impl Thread {
    /// Changes the mask, or gives [`RESTART`] if a signal came first.
    pub fn set_mask(&mut self, mask: u64) -> Result<()> {
        host::try_set_mask(host_mask(mask))?;
        self.signals.mask = mask & !UNBLOCKABLE;
        Ok(())
    }

    /// Delivers every signal that the thread's mask lets through.
    pub fn deliver_signals(&mut self) {
        while let Some(info) = host::take_parked() {
            if self.process.is_ending() {
                return info.pass_on();
            }
            let event = if info.is_kick() { Event::Interrupt } else { Event::Signal(info.signal) };
            let is_wanted = self.report(event) && !info.is_kick();
            let action = self.process.actions.swap(info.signal, None);
            match action.handler {
                _ if !is_wanted => {}
                libc::SIG_DFL if ends_by_default(info.signal) => {
                    return self.process.end(Outcome::Exit(Exit::Signal(info.signal)));
                }
                libc::SIG_DFL | libc::SIG_IGN => {}
                _ if self.enter_handler(&action, info, Exception::default()).is_ok() => {}
                _ => return self.end_by_bad_frame("no stack for a signal handler"),
            }
            host::swap_mask(host_mask(self.signals.mask));
        }
        self.signals.waiting_mask = None;
    }

    /// Hands a fault to the program's handler, or ends the program.
    pub fn deliver_fault(&mut self, exception: Exception) {
        let regs = self.vcpu.regs;
        let fault = exception.explain(self.memory(), regs.rip, regs.rsp);
        if !self.report(Event::Fault(fault.signal)) {
            return;
        }
        host::swap_mask(ALL);
        let action = self.process.actions.swap(fault.signal, None);
        let otherwise = if fault.code == libc::SI_KERNEL { 0 } else { fault.rip };
        let info = Info::new(fault.signal, fault.code, fault.address.unwrap_or(otherwise));
        let handled = action.handler > libc::SIG_IGN
            && self.signals.mask & bit(fault.signal) == 0
            && self.enter_handler(&action, info, exception).is_ok();
        if !handled {
            self.process.end(Outcome::Exit(Exit::Fault(fault)));
        } else if !host::is_parked() {
            host::swap_mask(host_mask(self.signals.mask));
        }
    }

    fn enter_handler(&mut self, action: &Action, info: Info, exception: Exception) -> Result<()> {
        let has = |flag: i32| action.flags & u64::from(flag as u32) != 0;
        let mut regs = self.vcpu.regs;
        let stack = self.signals.stack;
        let switch = has(libc::SA_ONSTACK) && stack.size > 0 && !stack.holds(regs.rsp);
        let top = if switch {
            stack.base.wrapping_add(stack.size)
        } else {
            regs.rsp.wrapping_sub(RED_ZONE)
        };
        let fpu = top.wrapping_sub(size_of::<Fpu>() as u64) & !63;
        let rsp = (fpu.wrapping_sub(size_of::<Frame>() as u64) & !15).wrapping_sub(8);
        let overflows = (switch || stack.holds(regs.rsp)) && !stack.holds(rsp);
        if overflows || action.flags & SA_RESTORER == 0 {
            return Err(Errno::FAULT);
        }
        let context = Context {
            stack: stack.seen_from(regs.rsp),
            registers: in_context_order(&mut regs).map(|register| *register),
            segments: [USER_CODE, 0, 0, USER_DATA],
            error_code: exception.error_code,
            vector: exception.vector,
            fault_address: exception.address.unwrap_or(0),
            fpu,
            mask: self.signals.mask,
            ..Context::default()
        };
        self.memory().write(fpu, &self.vcpu.fpu().map_err(from_kvm)?)?;
        self.memory().write(rsp, &Frame { return_address: action.restorer, context, info })?;
        self.vcpu.set_fpu(&Fpu::initial()).map_err(from_kvm)?;

        regs.rip = action.handler as u64;
        regs.rsp = rsp;
        regs.rax = 0;
        regs.rdi = info.signal as u64;
        regs.rsi = rsp + offset_of!(Frame, info) as u64;
        regs.rdx = rsp + offset_of!(Frame, context) as u64;
        regs.rflags &= !CLEARED_FLAGS;
        self.vcpu.regs = regs;
        let own = if has(libc::SA_NODEFER) { 0 } else { bit(info.signal) };
        let base = self.signals.waiting_mask.take().unwrap_or(self.signals.mask);
        self.signals.mask = (base | action.mask | own) & !UNBLOCKABLE;
        if has(libc::SA_RESETHAND) {
            self.process
                .actions
                .swap(info.signal, Some(Action { handler: libc::SIG_DFL, ..*action }));
        }
        Ok(())
    }

    /// Serves `rt_sigreturn`, whose result is the restored rax.
    pub fn leave_handler(&mut self) -> Result<u64> {
        match self.restore_context() {
            Err(RESTART) => return Err(RESTART),
            Err(_) => self.end_by_bad_frame("return from a signal handler with a damaged frame"),
            Ok(()) => {}
        }
        Ok(self.vcpu.regs.rax)
    }

    fn restore_context(&mut self) -> Result<()> {
        let context: Context = self.memory().read(self.vcpu.regs.rsp)?;
        self.set_mask(context.mask)?;
        let fpu =
            if context.fpu == 0 { Fpu::initial() } else { self.memory().read(context.fpu)? };
        self.vcpu.set_fpu(&fpu).map_err(from_kvm)?;
        for (register, value) in
            in_context_order(&mut self.vcpu.regs).into_iter().zip(context.registers)
        {
            *register = value;
        }
        Ok(())
    }

    fn end_by_bad_frame(&self, cause: &'static str) {
        let rip = self.vcpu.regs.rip;
        let address = Some(self.vcpu.regs.rsp);
        let fault = Fault { cause, signal: libc::SIGSEGV, code: libc::SI_KERNEL, rip, address };
        self.process.end(Outcome::Exit(Exit::Fault(fault)));
    }
}
