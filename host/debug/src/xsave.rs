//! The floating-point and vector registers in the layout of Intel's `xsave`, which is the one that
//! every gdb knows. AMD's processors put the AVX-512 registers at other offsets.

use std::arch::x86_64::__cpuid_count;
use std::ops::Range;

/// The x87 and SSE registers, as `fxsave` stores them.
pub const LEGACY_LEN: usize = 512;
/// The bytes in which Linux stores, for debuggers, the mask of the supported state components.
const SUPPORTED: Range<usize> = 464..472;
/// The offset of the `xsave` header's first byte. It has a bit for each component, which is set if
/// the component is not in its initial state.
const IN_USE: usize = 512;
const HEADER_END: usize = 576;
const X87_AND_SSE: u8 = 0b11;

/// A group of registers beyond the legacy ones.
pub struct Component {
    bit: u32,
    pub offset: usize,
    len: usize,
}

pub const YMM_HIGH_HALVES: Component = Component { bit: 2, offset: 576, len: 256 };
pub const MASKS: Component = Component { bit: 5, offset: 1088, len: 64 };
pub const ZMM_HIGH_HALVES: Component = Component { bit: 6, offset: 1152, len: 512 };
pub const ZMM_16_TO_31: Component = Component { bit: 7, offset: 1664, len: 1024 };

impl Component {
    pub fn is_supported(&self) -> bool {
        __cpuid_count(13, 0).eax & 1 << self.bit != 0
    }

    fn in_intel_layout(&self) -> Range<usize> {
        self.offset..self.offset + self.len
    }

    fn in_own_layout(&self) -> Range<usize> {
        let offset = __cpuid_count(13, self.bit).ebx as usize;
        offset..offset + self.len
    }
}

fn supported_components() -> impl Iterator<Item = Component> {
    let all = [YMM_HIGH_HALVES, MASKS, ZMM_HIGH_HALVES, ZMM_16_TO_31];
    all.into_iter().filter(Component::is_supported)
}

/// Converts an `xsave` area from this processor's layout to Intel's. The result ends with the last
/// component that the processor supports.
pub fn to_intel_layout(own: &[u8]) -> Vec<u8> {
    let mut intel = own[..HEADER_END].to_vec();
    let mut supported = u64::from(X87_AND_SSE);
    for component in supported_components() {
        intel.resize(component.offset, 0);
        intel.extend(&own[component.in_own_layout()]);
        supported |= 1 << component.bit;
    }
    intel[SUPPORTED].copy_from_slice(&supported.to_le_bytes());
    intel
}

/// Copies the registers in `intel` back to `own`.
pub fn update_own_layout(own: &mut [u8], intel: &[u8]) {
    if own[..SUPPORTED.start] != intel[..SUPPORTED.start] {
        own[..SUPPORTED.start].copy_from_slice(&intel[..SUPPORTED.start]);
        own[IN_USE] |= X87_AND_SSE;
    }
    for component in supported_components() {
        let registers = &intel[component.in_intel_layout()];
        if own[component.in_own_layout()] != *registers {
            own[component.in_own_layout()].copy_from_slice(registers);
            own[IN_USE] |= 1 << component.bit;
        }
    }
}
