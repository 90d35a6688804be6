//! Creating vCPUs, and pooling them because KVM cannot destroy one.

mod fault;
mod state;
mod tables;
mod vcpu;

use std::sync::Arc;

use kvm_bindings::{CpuId, KVM_MAX_CPUID_ENTRIES, kvm_xcrs};
use kvm_ioctls::Kvm;
use parking_lot::Mutex;
use vmm_sys_util::errno;

pub use self::fault::Exception;
pub use self::state::{Fpu, host_tsc};
pub use self::tables::{EXCEPTION_PORT, SYSCALL_PORT, USER_CODE, USER_DATA};
pub use self::vcpu::{MSR_FS_BASE, MSR_GS_BASE, Stop, Vcpu};
use crate::Error;
use crate::error::Step;
use crate::memory::Memory;

const MSR_STAR: u32 = 0xc000_0081;
const MSR_LSTAR: u32 = 0xc000_0082;
const MSR_SYSCALL_MASK: u32 = 0xc000_0084;

pub struct Processors {
    pool: Mutex<Pool>,
    memory: Arc<Memory>,
    cpuid: CpuId,
}

#[derive(Default)]
struct Pool {
    idle: Vec<Vcpu>,
    created: u64,
}

impl Processors {
    pub fn new(kvm: &Kvm, memory: Arc<Memory>) -> Result<Self, Error> {
        let cpuid = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES).step("read KVM's CPUID")?;
        let sizes = cpuid.as_slice().iter().find(|leaf| leaf.function == 0x8000_0008);
        let addressable = 1 << sizes.map_or(36, |leaf| leaf.eax & 0x3f);
        if memory.size() > addressable {
            return Err(Error::MemoryTooLarge(memory.size(), addressable));
        }
        tables::install(&memory);
        Ok(Self { pool: Mutex::default(), memory, cpuid })
    }

    /// Takes an idle vCPU or creates one. The caller must set all of its registers.
    pub fn take(&self) -> errno::Result<Vcpu> {
        let mut pool = self.pool.lock();
        if let Some(vcpu) = pool.idle.pop() {
            return Ok(vcpu);
        }
        if pool.created == tables::MAX_VCPUS {
            return Err(errno::Error::new(libc::EAGAIN));
        }
        pool.created += 1;
        self.create(pool.created - 1)
    }

    pub fn give_back(&self, vcpu: Vcpu) {
        self.pool.lock().idle.push(vcpu);
    }

    fn create(&self, index: u64) -> errno::Result<Vcpu> {
        let fd = self.memory.vm().create_vcpu(index)?;
        fd.set_cpuid2(&self.cpuid)?;
        let mut special = fd.get_sregs()?;
        tables::configure(&self.memory, index, &mut special);
        fd.set_sregs(&special)?;
        let xsave =
            self.cpuid.as_slice().iter().find(|leaf| (leaf.function, leaf.index) == (13, 0));
        let mut xcrs = kvm_xcrs { nr_xcrs: 1, ..Default::default() };
        xcrs.xcrs[0].value = xsave.map_or(3, |leaf| u64::from(leaf.eax) & state::FPU_COMPONENTS);
        fd.set_xcrs(&xcrs)?;
        let shares_tsc = state::share_host_tsc(&fd);
        let khz = fd.get_tsc_khz().ok().filter(|khz| shares_tsc && *khz > 0);
        let vcpu = Vcpu::new(fd, index, self.memory.clone(), khz.map(u64::from));
        vcpu.set_msrs(&[
            (MSR_STAR, tables::STAR),
            (MSR_LSTAR, tables::SYSCALL_STUB),
            (MSR_SYSCALL_MASK, 0x4_0700), // AC, DF, IF, TF
        ])?;
        Ok(vcpu)
    }
}
