//! The guest's whole "kernel": descriptor tables, and stubs that exit to the runner.

use kvm_bindings::{kvm_dtable, kvm_segment, kvm_sregs};
use zerocopy::IntoBytes;

use crate::memory::layout::{EXCEPTION_STACKS, GDT, IDT, IO_BITMAP, STUBS, TASK_SEGMENTS};
use crate::memory::{Memory, ROOT_TABLE};

pub const SYSCALL_PORT: u16 = 0xf8;
pub const EXCEPTION_PORT: u16 = 0xf9;

pub const SYSCALL_STUB: u64 = STUBS;
pub const SYSRET_STUB: u64 = SYSCALL_STUB + 2;
pub const EXCEPTION_STUBS: u64 = STUBS + STUB_SIZE;
pub const STUB_SIZE: u64 = 8;
pub const STUBS_END: u64 = EXCEPTION_STUBS + VECTORS * STUB_SIZE;
const VECTORS: u64 = 32;
pub const BREAKPOINT: u64 = 3;

const TASK_SEGMENT_SIZE: u64 = 128;
const EXCEPTION_STACK_SIZE: u64 = 64;
pub const MAX_VCPUS: u64 = (IO_BITMAP - TASK_SEGMENTS) / TASK_SEGMENT_SIZE;
const _: () = assert!(EXCEPTION_STACKS + MAX_VCPUS * EXCEPTION_STACK_SIZE <= TASK_SEGMENTS);

// Selectors as Linux lays them out, which PVM relies on.
const KERNEL_CODE: u64 = 0x10;
pub const USER_DATA: u16 = 0x2b;
pub const USER_CODE: u16 = 0x33;
pub const STAR: u64 = 0x23 << 48 | KERNEL_CODE << 32;
const SEGMENTS: [u64; 7] = [
    0,
    0x00cf_9b00_0000_ffff,
    0x00af_9b00_0000_ffff,
    0x00cf_9300_0000_ffff,
    0x00cf_fb00_0000_ffff,
    0x00cf_f300_0000_ffff,
    0x00af_fb00_0000_ffff,
];

pub fn install(memory: &Memory) {
    const OUT: u8 = 0xe6;
    memory.write_system(SYSCALL_STUB, &[OUT, SYSCALL_PORT as u8, 0x48, 0x0f, 0x07]); // sysretq
    memory.write_system(GDT, SEGMENTS.as_bytes());
    for vector in 0..VECTORS {
        let stub = EXCEPTION_STUBS + vector * STUB_SIZE;
        memory.write_system(stub, &[OUT, EXCEPTION_PORT as u8]);
        let kind: u64 = if vector == BREAKPOINT { 0xee } else { 0x8e };
        let gate = (stub & 0xffff) | KERNEL_CODE << 16 | kind << 40 | (stub >> 16) << 48;
        memory.write_system(IDT + 16 * vector, gate.as_bytes());
    }
}

pub fn exception_stack_top(vcpu: u64) -> u64 {
    EXCEPTION_STACKS + (vcpu + 1) * EXCEPTION_STACK_SIZE
}

/// Writes a vCPU's task segment and points its registers at the tables, in ring 3 of long mode.
pub fn configure(memory: &Memory, vcpu: u64, registers: &mut kvm_sregs) {
    // All task segments share one bitmap of zeros, which opens every port to ring 3.
    let base = TASK_SEGMENTS + vcpu * TASK_SEGMENT_SIZE;
    let bitmap = (IO_BITMAP - base) as u16;
    memory.write_system(base + 4, exception_stack_top(vcpu).as_bytes());
    memory.write_system(base + 102, bitmap.as_bytes());
    let limit = u32::from(bitmap) + (1 << 16) / 8;
    registers.tr =
        kvm_segment { base, limit, selector: 0x40, type_: 11, present: 1, ..Default::default() };
    registers.gdt =
        kvm_dtable { base: GDT, limit: size_of_val(&SEGMENTS) as u16 - 1, ..Default::default() };
    registers.idt = kvm_dtable { base: IDT, limit: 16 * VECTORS as u16 - 1, ..Default::default() };
    let null = kvm_segment { unusable: 1, ..Default::default() };
    [registers.ds, registers.es, registers.fs, registers.gs, registers.ldt] = [null; 5];
    registers.cr0 = 0x8005_0033; // PG, AM, WP, NE, ET, MP, PE
    registers.cr3 = ROOT_TABLE;
    registers.cr4 = 0x5_0620; // OSXSAVE, FSGSBASE, OSXMMEXCPT, OSFXSR, PAE
    registers.efer = 0xd01; // NXE, LMA, LME, SCE
    enter_ring_3(registers);
}

pub fn enter_ring_3(registers: &mut kvm_sregs) {
    let flat =
        kvm_segment { limit: u32::MAX, present: 1, dpl: 3, s: 1, g: 1, ..Default::default() };
    registers.cs = kvm_segment { selector: USER_CODE, type_: 11, l: 1, ..flat };
    registers.ss = kvm_segment { selector: USER_DATA, type_: 3, db: 1, ..flat };
}
