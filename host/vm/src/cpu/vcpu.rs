//! Running one vCPU.
//!
//! A system call or an exception leaves the processor inside one of the stubs of `tables`. This
//! module undoes that entry, so the rest of the runner only ever sees the program's own registers.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use kvm_bindings::{KVM_SYNC_X86_REGS, Msrs, kvm_msr_entry, kvm_regs, kvm_sregs};
use kvm_ioctls::{SyncReg, VcpuExit, VcpuFd};
use vmm_sys_util::errno;

use super::fault::{
    DEBUG, Exception, GENERAL_PROTECTION, PAGE_FAULT, UNADDRESSED, UNBACKED, UNSERVED_PORT,
};
use super::state::Fpu;
use super::tables::{
    self, BREAKPOINT, EXCEPTION_PORT, EXCEPTION_STUBS, STUB_SIZE, STUBS_END, SYSCALL_PORT,
    SYSCALL_STUB, SYSRET_STUB,
};
use crate::memory::{Memory, Probe, ROOT_TABLE};
use crate::ports::Ports;

pub const MSR_FS_BASE: u32 = 0xc000_0100;
pub const MSR_GS_BASE: u32 = 0xc000_0101;

/// The flags that a program can change.
const USER_FLAGS: u64 = 0x24_0dd5;
/// IF, and IOPL 3. PVM heeds only the I/O bitmap, and QEMU's emulated AMD-V only the IOPL.
const FIXED_FLAGS: u64 = 0x3202;
const TRAP_FLAG: u64 = 0x100;

/// Why [`Vcpu::run`] returned.
pub enum Stop {
    Syscall,
    /// A host signal arrived, or a fault needs nothing more than another try.
    Interrupted,
    Exception(Exception),
    /// [`Vcpu::step`] has run its instruction.
    Stepped,
}

/// How the processor is stopped, which decides how it returns to the program.
#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Ring3,
    /// In ring 0 after `syscall`, as on hardware. PVM stays in ring 3.
    Syscall,
    /// In ring 0 after an exception.
    Exception,
}

pub struct Vcpu {
    /// The program's registers.
    pub regs: kvm_regs,
    /// The TSC's frequency, if the counter is the host's.
    pub tsc_khz: Option<u64>,
    fd: VcpuFd,
    index: u64,
    memory: Arc<Memory>,
    mode: Mode,
    /// The mode that `syscall` leads to, once one has shown it.
    syscall_mode: Option<Mode>,
}

impl Vcpu {
    pub(super) fn new(fd: VcpuFd, index: u64, memory: Arc<Memory>, tsc_khz: Option<u64>) -> Self {
        let regs = kvm_regs::default();
        Self { regs, tsc_khz, fd, index, memory, mode: Mode::Ring3, syscall_mode: None }
    }

    /// The byte that, once set, makes the current or next [`Self::run`] return `Interrupted`.
    pub fn interrupt_flag(&mut self) -> *mut u8 {
        &raw mut self.fd.get_kvm_run().immediate_exit
    }

    /// Runs the program, and serves its port writes, until it needs the runner.
    pub fn run(&mut self, ports: &Ports) -> io::Result<Stop> {
        // The program chooses rip when it installs a signal handler or returns from one. With an rip
        // that is not canonical, Intel's processors refuse to enter the guest, or fault in ring 0
        // on the program's stack. So the runner raises the #GP itself.
        if !matches!(self.regs.rip as i64 >> 47, 0 | -1) {
            return Ok(Stop::Exception(Exception::bare(GENERAL_PROTECTION)));
        }
        let mut stop = self.enter(ports, || {})?;
        if stop.is_none() {
            // The host refused an access. A page is read-only while it moves to a frame, so wait for
            // any such move and try once more.
            self.memory.wait_for_changes();
            stop = self.enter(ports, || {})?;
        }
        let Some(stop) = stop else { return self.locate_fault(ports) };
        if let Stop::Exception(exception) = stop
            && let Some(address) = exception.missing_page()
        {
            match self.memory.admit(address) {
                Ok(true) => return Ok(Stop::Interrupted),
                Ok(false) => {}
                Err(_) => {
                    return Ok(Stop::Exception(Exception { vector: UNADDRESSED, ..exception }));
                }
            }
        }
        Ok(stop)
    }

    /// Like [`Self::run`], but for one instruction.
    pub fn step(&mut self, ports: &Ports) -> io::Result<Stop> {
        let own_trap_flag = self.regs.rflags & TRAP_FLAG;
        self.regs.rflags |= TRAP_FLAG;
        let stop = self.run(ports);
        self.regs.rflags = self.regs.rflags & !TRAP_FLAG | own_trap_flag;
        match stop? {
            Stop::Exception(Exception { vector: DEBUG, .. }) => Ok(Stop::Stepped),
            Stop::Syscall => {
                // The instruction has copied the flags to r11.
                self.regs.r11 = self.regs.rflags;
                Ok(Stop::Syscall)
            }
            other => Ok(other),
        }
    }

    /// Runs the vCPU until it needs more than a device. Returns `None` if the host's mappings refused
    /// an access. `before_device` is called before each port write is served.
    fn enter(
        &mut self,
        ports: &Ports,
        mut before_device: impl FnMut(),
    ) -> io::Result<Option<Stop>> {
        self.load_registers()?;
        loop {
            let port = match self.fd.run() {
                Ok(VcpuExit::IoOut(port, data)) => {
                    if let (Some(device), Ok(value)) = (ports.device(port), data.try_into()) {
                        before_device();
                        device.write(port, u32::from_le_bytes(value));
                        if self.regs.rflags & TRAP_FLAG != 0 {
                            return self.trap_after_port_write().map(Some);
                        }
                        // The next exit is likely to be a port write too, so spare KVM the copying of
                        // the registers.
                        self.fd.clear_sync_valid_reg(SyncReg::Register);
                        continue;
                    }
                    port
                }
                Ok(VcpuExit::IoIn(..)) => 0,
                Ok(VcpuExit::MemoryFault { .. }) => return self.save_registers().map(|()| None),
                Ok(exit) => {
                    let cause = format!("unexpected exit {exit:x?}");
                    return Err(failure(&self.fd, cause));
                }
                Err(error) => match error.errno() {
                    libc::EFAULT => return self.save_registers().map(|()| None),
                    libc::EINTR | libc::EAGAIN if self.stop_for_signal()? => {
                        return Ok(Some(Stop::Interrupted));
                    }
                    libc::EINTR | libc::EAGAIN => continue,
                    _ => return Err(failure(&self.fd, error.to_string())),
                },
            };
            self.save_registers()?;
            return Ok(Some(match (port, self.regs.rip) {
                (SYSCALL_PORT, SYSCALL_STUB..=SYSRET_STUB) => {
                    self.unwind_syscall()?;
                    Stop::Syscall
                }
                (EXCEPTION_PORT, EXCEPTION_STUBS..STUBS_END) => {
                    Stop::Exception(self.unwind_exception()?)
                }
                _ => {
                    self.complete_port_access()?;
                    Stop::Exception(Exception::bare(UNSERVED_PORT))
                }
            }));
        }
    }

    fn load_registers(&mut self) -> io::Result<()> {
        let mut regs = self.regs;
        regs.rflags = regs.rflags & USER_FLAGS | FIXED_FLAGS;
        if self.mode == Mode::Syscall && (regs.rcx, regs.r11) == (regs.rip, regs.rflags) {
            // `sysretq` takes rip and the flags from those two, and is cheaper than new segments.
            regs.rip = SYSRET_STUB;
            regs.rflags = 2;
        } else if self.mode != Mode::Ring3 {
            self.edit_special(tables::enter_ring_3)?;
        }
        self.mode = Mode::Ring3;
        self.fd.sync_regs_mut().regs = regs;
        self.fd.set_sync_dirty_reg(SyncReg::Register);
        self.fd.set_sync_valid_reg(SyncReg::Register);
        Ok(())
    }

    fn save_registers(&mut self) -> io::Result<()> {
        let synced = self.fd.get_kvm_run().kvm_valid_regs & u64::from(KVM_SYNC_X86_REGS) != 0;
        self.regs = if synced { self.fd.sync_regs_mut().regs } else { self.fd.get_regs()? };
        Ok(())
    }

    /// Tells whether the program can take a signal where the vCPU has stopped. If not, the vCPU is
    /// about to exit for another reason, and the signal is taken then.
    fn stop_for_signal(&mut self) -> io::Result<bool> {
        self.fd.set_kvm_immediate_exit(0);
        self.save_registers()?;
        if self.regs.rip == SYSRET_STUB {
            self.unwind_syscall()?;
        }
        let is_in_stub = (SYSCALL_STUB..STUBS_END).contains(&self.regs.rip);
        Ok(!is_in_stub && !self.has_queued_exception()?)
    }

    /// Whether KVM holds an exception that it has yet to deliver. New registers would make it drop
    /// that one, or deliver it at another instruction.
    fn has_queued_exception(&self) -> io::Result<bool> {
        let exception = self.fd.get_vcpu_events()?.exception;
        // KVM does not flag a queued breakpoint, but tells the vector that it has queued last.
        Ok(exception.injected != 0
            || exception.pending != 0
            || u64::from(exception.nr) == BREAKPOINT)
    }

    /// Clears that vector, so that [`Self::has_queued_exception`] does not see the same breakpoint again.
    fn forget_breakpoint(&self) -> io::Result<()> {
        let mut events = self.fd.get_vcpu_events()?;
        events.exception.nr = 0;
        Ok(self.fd.set_vcpu_events(&events)?)
    }

    /// KVM completes a port access at the next `KVM_RUN`. This makes it do so now, before the runner
    /// gives the vCPU other registers.
    fn complete_port_access(&mut self) -> io::Result<()> {
        self.fd.set_kvm_immediate_exit(1);
        match self.fd.run() {
            Err(error) if error.errno() != libc::EINTR => Err(error.into()),
            _ => Ok(()),
        }
    }

    /// Gives the single-step trap that follows a port write. PVM would run one more instruction
    /// first. Other back ends queue the trap, and drop it when the registers are loaded again.
    fn trap_after_port_write(&mut self) -> io::Result<Stop> {
        self.complete_port_access()?;
        self.regs = self.fd.get_regs()?;
        Ok(Stop::Exception(Exception::bare(DEBUG)))
    }

    fn unwind_syscall(&mut self) -> io::Result<()> {
        self.mode = match self.syscall_mode {
            Some(mode) => mode,
            None if self.fd.get_sregs()?.cs.selector & 3 == 3 => Mode::Ring3,
            None => Mode::Syscall,
        };
        self.syscall_mode = Some(self.mode);
        self.regs.rip = self.regs.rcx;
        self.regs.rflags = self.regs.r11;
        Ok(())
    }

    fn unwind_exception(&mut self) -> io::Result<Exception> {
        // The processor has pushed ss, rsp, the flags, cs, rip and perhaps an error code.
        let top = tables::exception_stack_top(self.index);
        let pushed = |slot: u64| self.memory.system_word(top - 8 * slot).load(Ordering::Relaxed);
        let vector = (self.regs.rip - EXCEPTION_STUBS) / STUB_SIZE;
        let error_code = if self.regs.rsp == top - 8 * 6 { pushed(6) } else { 0 };
        self.regs.rsp = pushed(2);
        self.regs.rflags = pushed(3);
        self.regs.rip = pushed(5);
        self.mode = Mode::Exception;
        if vector == BREAKPOINT {
            self.forget_breakpoint()?;
        }
        let address = if vector == PAGE_FAULT { Some(self.fd.get_sregs()?.cr2) } else { None };
        Ok(Exception { vector, error_code, address })
    }

    /// Finds the address for which the host refused an instruction, by single-stepping it under the
    /// page tables of a [`Probe`].
    fn locate_fault(&mut self, ports: &Ports) -> io::Result<Stop> {
        let memory = self.memory.clone();
        let Ok(mut probe) = memory.probe() else {
            return Ok(Stop::Exception(Exception::bare(PAGE_FAULT)));
        };
        let own_trap_flag = self.regs.rflags & TRAP_FLAG;
        self.edit_special(|special| special.cr3 = probe.root)?;
        let stop = self.step_under_probe(ports, &mut probe, own_trap_flag != 0);
        self.regs.rflags = self.regs.rflags & !TRAP_FLAG | own_trap_flag;
        self.edit_special(|special| special.cr3 = ROOT_TABLE)?;
        stop
    }

    /// `wants_trap` says that the trap flag was set before, by the program or by a debugger.
    fn step_under_probe(
        &mut self,
        ports: &Ports,
        probe: &mut Probe,
        wants_trap: bool,
    ) -> io::Result<Stop> {
        let mut admitted = None;
        loop {
            self.regs.rflags |= TRAP_FLAG;
            let exception = match self.enter(ports, || probe.abandon())? {
                // The signal stays parked until the probe is done. If each signal began a new probe,
                // a fast timer could keep any from finishing.
                Some(Stop::Interrupted) => continue,
                Some(stop @ (Stop::Syscall | Stop::Stepped)) => return Ok(stop),
                Some(trap @ Stop::Exception(Exception { vector: DEBUG, .. })) if wants_trap => {
                    return Ok(trap);
                }
                _ if probe.is_abandoned() => return Ok(Stop::Interrupted),
                None => Exception { address: admitted, ..Exception::bare(UNBACKED) },
                // Another thread has made the access legal meanwhile.
                Some(Stop::Exception(Exception { vector: DEBUG, .. })) => {
                    return Ok(Stop::Interrupted);
                }
                Some(Stop::Exception(exception)) => exception,
            };
            admitted = exception.missing_page();
            match admitted.map(|address| probe.admit(address)) {
                Some(Ok(true)) => {}
                None | Some(Ok(false)) => return Ok(Stop::Exception(exception)),
                Some(Err(_)) => {
                    return Ok(Stop::Exception(Exception { vector: UNADDRESSED, ..exception }));
                }
            }
        }
    }

    /// Gives the registers the values with which a program starts.
    pub fn reset(&mut self, rip: u64, rsp: u64) -> errno::Result<()> {
        self.regs = kvm_regs { rip, rsp, ..kvm_regs::default() };
        self.set_msrs(&[(MSR_FS_BASE, 0), (MSR_GS_BASE, 0)])?;
        self.set_fpu(&Fpu::initial())
    }

    fn edit_special(&self, edit: impl FnOnce(&mut kvm_sregs)) -> io::Result<()> {
        let mut special = self.fd.get_sregs()?;
        edit(&mut special);
        Ok(self.fd.set_sregs(&special)?)
    }

    pub fn fpu(&self) -> errno::Result<Fpu> {
        Fpu::save(&self.fd)
    }

    pub fn set_fpu(&self, fpu: &Fpu) -> errno::Result<()> {
        fpu.load(&self.fd)
    }

    pub fn msr(&self, index: u32) -> errno::Result<u64> {
        let mut msrs = msr_list(&[(index, 0)]);
        self.fd.get_msrs(&mut msrs)?;
        Ok(msrs.as_slice()[0].data)
    }

    pub fn set_msrs(&self, values: &[(u32, u64)]) -> errno::Result<()> {
        let all = self.fd.set_msrs(&msr_list(values))? == values.len();
        all.then_some(()).ok_or(errno::Error::new(libc::EPERM))
    }
}

/// Adds where the vCPU is to the `cause` of its failure, if KVM can still tell.
fn failure(fd: &VcpuFd, cause: String) -> io::Error {
    io::Error::other(match (fd.get_regs(), fd.get_sregs()) {
        (Ok(kvm_regs { rip, rsp, .. }), Ok(kvm_sregs { cr2, .. })) => {
            format!("{cause} at rip {rip:#x}, rsp {rsp:#x}, cr2 {cr2:#x}")
        }
        _ => cause,
    })
}

fn msr_list(values: &[(u32, u64)]) -> Msrs {
    let entry = |&(index, data)| kvm_msr_entry { index, data, reserved: 0 };
    Msrs::from_entries(&values.iter().map(entry).collect::<Vec<_>>()).expect("a short list")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_says_where_the_vcpu_is() {
        if !verbring_testing::has_kvm() {
            return;
        }
        let fd = crate::kvm::open().unwrap().create_vm().unwrap().create_vcpu(0).unwrap();
        fd.set_regs(&kvm_regs { rip: 0x10, rsp: 0x20, rflags: 2, ..Default::default() }).unwrap();
        fd.set_sregs(&kvm_sregs { cr2: 0x30, ..fd.get_sregs().unwrap() }).unwrap();
        let line = failure(&fd, "Shutdown".into()).to_string();
        assert_eq!(line, "Shutdown at rip 0x10, rsp 0x20, cr2 0x30");
    }
}
