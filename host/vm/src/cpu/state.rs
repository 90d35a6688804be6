//! The parts of a processor's state that have no safe interface: the FPU and the TSC.
#![allow(unsafe_code)]

use std::arch::x86_64::{_mm_lfence, _rdtsc};

use kvm_bindings::{KVM_VCPU_TSC_CTRL, KVM_VCPU_TSC_OFFSET, KVMIO, kvm_device_attr, kvm_xsave};
use kvm_ioctls::VcpuFd;
use vmm_sys_util::errno::Result;
use vmm_sys_util::ioctl::ioctl_with_ref;
use vmm_sys_util::ioctl_iow_nr;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

/// The x87, SSE, AVX and AVX-512 components.
pub const FPU_COMPONENTS: u64 = 0xe7;

/// [`FPU_COMPONENTS`] in the standard `xsave` format.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Fpu {
    control: u16,
    x87_status: [u16; 11],
    mxcsr: u32,
    registers: [u32; 121],
    components: u64,
    extended: [u64; 271],
}

impl Fpu {
    /// The state that a program or signal handler starts with.
    pub fn initial() -> Self {
        Self { control: 0x37f, mxcsr: 0x1f80, components: 3, ..Self::new_zeroed() }
    }

    pub(super) fn save(vcpu: &VcpuFd) -> Result<Self> {
        let area = vcpu.get_xsave()?;
        let (fpu, _) = Self::read_from_prefix(area.region.as_bytes()).expect("a 4 KiB area");
        Ok(Self { components: fpu.components & FPU_COMPONENTS, ..fpu })
    }

    pub(super) fn load(&self, vcpu: &VcpuFd) -> Result<()> {
        let mut area = kvm_xsave::default();
        area.region.as_mut_bytes()[..size_of::<Self>()].copy_from_slice(self.as_bytes());
        // SAFETY: KVM reads past the end of `kvm_xsave` only if the process has enabled large
        // components, such as AMX, with `arch_prctl`. The runner never does.
        unsafe { vcpu.set_xsave(&area) }
    }
}

ioctl_iow_nr!(KVM_SET_DEVICE_ATTR, KVMIO, 0xe1, kvm_device_attr);

/// Makes the vCPU's TSC equal the host's, and tells whether KVM can.
pub(super) fn share_host_tsc(vcpu: &VcpuFd) -> bool {
    let offset = 0u64;
    let attribute = kvm_device_attr {
        group: KVM_VCPU_TSC_CTRL,
        attr: KVM_VCPU_TSC_OFFSET.into(),
        addr: &raw const offset as u64,
        flags: 0,
    };
    // SAFETY: KVM only reads the attribute and the offset, which both outlive the call.
    unsafe { ioctl_with_ref(vcpu, KVM_SET_DEVICE_ATTR(), &attribute) == 0 }
}

pub fn host_tsc() -> u64 {
    // SAFETY: Every x86-64 processor has both instructions.
    unsafe {
        _mm_lfence();
        _rdtsc()
    }
}
