//! The least VMM that can embed the device: one vCPU in ring 3, and no kernel under it.

use std::sync::Arc;

use kvm_bindings::{
    KVM_MAX_CPUID_ENTRIES, kvm_dtable, kvm_regs, kvm_segment, kvm_userspace_memory_region,
};
use kvm_ioctls::{IoEventAddress, Kvm, NoDatamatch, VcpuExit, VcpuFd};
use object::{Object, ObjectSegment};
use verbring_host::stats::Stats;
use verbring_host::{Config, Device};
use verbring_soft_hca::SoftHca;
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryMmap};

use crate::layout::{END, EXIT_PORT, HEAP, PAGE, RAM_BASE, TEXT_PORT, physical};

// Virtual addresses below any program.
const PAGE_TABLES: u64 = 0x1_0000;
const GDT: u64 = 0x3_0000;
/// Followed by an I/O bitmap of zeros, which opens every port.
const TASK_SEGMENT: u64 = 0x3_1000;
const TASK_SEGMENT_LEN: u16 = 104;
const STACK_TOP: u64 = 0x10_0000;
/// With IOPL 3. PVM heeds only the I/O bitmap, and QEMU's emulated AMD-V only the IOPL.
const FLAGS: u64 = 0x3002;

/// Runs the guest to its end, and returns its memory and what the device did.
pub fn run(image: &[u8], config: Config) -> (GuestMemoryMmap, Stats) {
    // Private and anonymous.
    let memory = GuestMemoryMmap::from_ranges(&[(GuestAddress(RAM_BASE), END as usize)]).unwrap();
    let kvm = Kvm::new().unwrap();
    let vm = kvm.create_vm().unwrap();
    let slot = kvm_userspace_memory_region {
        guest_phys_addr: RAM_BASE,
        memory_size: END,
        userspace_addr: memory.get_host_address(GuestAddress(RAM_BASE)).unwrap() as u64,
        ..Default::default()
    };
    // SAFETY: the mapping has that size, and outlives the VM.
    unsafe { vm.set_user_memory_region(slot) }.unwrap();

    let device = Device::new(memory.clone(), Arc::new(SoftHca::new().unwrap()), config).unwrap();
    let (doorbell, event) = device.doorbell();
    vm.register_ioevent(event, &IoEventAddress::Pio(doorbell.into()), NoDatamatch).unwrap();

    let mut vcpu = vm.create_vcpu(0).unwrap();
    vcpu.set_cpuid2(&kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES).unwrap()).unwrap();
    map_pages(&memory);
    enter_ring_3(&vcpu, &memory);
    let (rip, rsp) = (load(image, &memory), STACK_TOP - 8);
    vcpu.set_regs(&kvm_regs { rip, rsp, rflags: FLAGS, ..Default::default() }).unwrap();
    serve(&mut vcpu, &device);
    (memory, device.stats())
}

fn serve(vcpu: &mut VcpuFd, device: &Device) {
    let (ports, mut text) = (device.ports(), String::new());
    loop {
        let (port, value) = match vcpu.run() {
            Ok(VcpuExit::IoOut(port, data)) => (port, u32::from_le_bytes(data.try_into().unwrap())),
            Err(error) if error.errno() == libc::EINTR => continue,
            // With no interrupt table, any fault or system call ends here.
            other => {
                let exit = format!("{other:?}");
                panic!("{exit} at {:#x}", vcpu.get_regs().unwrap().rip)
            }
        };
        match port {
            TEXT_PORT => text.extend(char::from_u32(value)),
            EXIT_PORT => return assert_eq!(value, 0, "the guest {text}"),
            _ if ports.contains(&port) => device.write(port, value),
            _ => panic!("no device has port {port:#x}"),
        }
    }
}

fn write(memory: &GuestMemoryMmap, address: u64, word: u64) {
    memory.write_obj(word, GuestAddress(physical(address))).unwrap();
}

/// Returns the entry point.
fn load(image: &[u8], memory: &GuestMemoryMmap) -> u64 {
    let file = object::File::parse(image).unwrap();
    for segment in file.segments() {
        assert!(segment.address() >= STACK_TOP && segment.address() + segment.size() <= HEAP);
        let start = GuestAddress(physical(segment.address()));
        memory.write_slice(segment.data().unwrap(), start).unwrap();
    }
    file.entry()
}

/// The tables lie one after the other, from the root to the leaves.
fn map_pages(memory: &GuestMemoryMmap) {
    const PRESENT_WRITABLE_USER_ACCESSED: u64 = 0x27;
    let table = |index: u64| PAGE_TABLES + index * PAGE;
    let point = |entry, to| write(memory, entry, physical(to) | PRESENT_WRITABLE_USER_ACCESSED);
    point(table(0), table(1));
    point(table(1), table(2));
    (0..END.div_ceil(512 * PAGE)).for_each(|leaf| point(table(2) + 8 * leaf, table(3 + leaf)));
    (1..END / PAGE).for_each(|page| point(table(3) + 8 * page, page * PAGE));
}

fn enter_ring_3(vcpu: &VcpuFd, memory: &GuestMemoryMmap) {
    // Selectors as Linux lays them out, which PVM relies on.
    let (data, code) = (0x2b, 0x33);
    write(memory, GDT + 0x28, 0x00cf_f300_0000_ffff);
    write(memory, GDT + 0x30, 0x00af_fb00_0000_ffff);
    write(memory, TASK_SEGMENT + 102, TASK_SEGMENT_LEN.into());

    let mut registers = vcpu.get_sregs().unwrap();
    let present = kvm_segment { present: 1, ..Default::default() };
    let flat = kvm_segment { limit: u32::MAX, dpl: 3, s: 1, g: 1, ..present };
    registers.cs = kvm_segment { selector: code, type_: 11, l: 1, ..flat };
    registers.ss = kvm_segment { selector: data, type_: 3, db: 1, ..flat };
    let null = kvm_segment { unusable: 1, ..Default::default() };
    [registers.ds, registers.es, registers.fs, registers.gs, registers.ldt] = [null; 5];
    let limit = u32::from(TASK_SEGMENT_LEN) + (1 << 16) / 8;
    registers.tr = kvm_segment { base: TASK_SEGMENT, limit, selector: 0x40, type_: 11, ..present };
    registers.gdt = kvm_dtable { base: GDT, limit: 0x37, ..Default::default() };
    registers.idt = kvm_dtable::default();
    registers.cr0 = 0x8005_0033; // PG, AM, WP, NE, ET, MP, PE
    registers.cr3 = physical(PAGE_TABLES);
    registers.cr4 = 0x620; // OSXMMEXCPT, OSFXSR, PAE
    registers.efer = 0xd00; // NXE, LMA, LME, but no system calls
    vcpu.set_sregs(&registers).unwrap();
}
