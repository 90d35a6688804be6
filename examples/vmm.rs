//! A whole VMM around the verbring device: `vmm [--ring-0] GUEST`.
//!
//! It has one private anonymous mapping for RAM, and no legacy ports. The guest is a static ELF with
//! no kernel under it. It starts with the device's first port in `rdi`, its interrupt in `rsi`, or -1
//! in ring 3, and the physical address of its RAM in `rdx`. `layout.rs` has the rest.

#[allow(dead_code, reason = "some of it is the guests' concern")]
#[path = "rust-guest/src/layout.rs"]
mod layout;

use std::io::{self, Write};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use kvm_bindings::{
    KVM_MAX_CPUID_ENTRIES, kvm_dtable, kvm_regs, kvm_segment, kvm_userspace_memory_region,
};
use kvm_ioctls::{IoEventAddress, Kvm, NoDatamatch, VcpuExit, VcpuFd};
use object::{Object, ObjectSegment};
use verbring_host::stats::Stats;
use verbring_host::{Config, Device, Vmm};
use verbring_soft_hca::SoftHca;
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion};
use vmm_sys_util::eventfd::{EFD_NONBLOCK, EventFd};

use layout::{END, EXIT_PORT, HEAP, PAGE, TEXT_PORT, physical};

const RAM_BASE: u64 = 1 << 30;
const INTERRUPT: u32 = 5;

// Virtual addresses below any program.
const PAGE_TABLES: u64 = 0x1_0000;
const GDT: u64 = 0x3_0000;
/// Followed by an I/O bitmap of zeros, which opens every port.
const TASK_SEGMENT: u64 = 0x3_1000;
const TASK_SEGMENT_LEN: u16 = 104;
const STACK_TOP: u64 = 0x10_0000;
/// With IOPL 3. PVM heeds only the I/O bitmap, and QEMU's emulated AMD-V only the IOPL.
const FLAGS: u64 = 0x3002;
/// Present, writable, open to ring 3, and accessed.
const PAGE_FLAGS: u64 = 0x27;

fn main() -> Result<()> {
    let (ring, path) = match &Vec::from_iter(std::env::args())[1..] {
        [flag, path] if flag == "--ring-0" => (0, path.clone()),
        [path] => (3, path.clone()),
        _ => bail!("usage: vmm [--ring-0] GUEST"),
    };
    let image = std::fs::read(&path).with_context(|| format!("cannot read {path}"))?;
    let mut config = Config::default();
    config.ports.early = None;
    config.ports.late = None;
    config.ports.extensions = 0x7a0;
    let stats = run(&image, ring, RAM_BASE, config, &mut io::stdout())?;
    println!("{} requests and {} completions", stats.requests, stats.completions);
    Ok(())
}

/// The eventfd that raises the guest's one interrupt.
struct Interrupt(EventFd);

impl Vmm for Interrupt {
    fn open_descriptor(&self, number: i32) -> io::Result<OwnedFd> {
        if number != INTERRUPT as i32 {
            return Err(io::Error::from_raw_os_error(libc::EBADF));
        }
        // SAFETY: the eventfd outlives the borrow.
        unsafe { BorrowedFd::borrow_raw(self.0.as_raw_fd()) }.try_clone_to_owned()
    }
}

/// Runs the guest to its end in this `ring`, with its RAM at `base`, and returns what the device did.
pub fn run(
    image: &[u8],
    ring: u8,
    base: u64,
    mut config: Config,
    console: &mut dyn Write,
) -> Result<Stats> {
    let memory = GuestMemoryMmap::from_ranges(&[(GuestAddress(base), END as usize)])?;
    let kvm = Kvm::new().context("cannot open /dev/kvm")?;
    let vm = kvm.create_vm()?;
    let slot = kvm_userspace_memory_region {
        guest_phys_addr: base,
        memory_size: END,
        userspace_addr: memory.get_host_address(GuestAddress(base))? as u64,
        ..Default::default()
    };
    // SAFETY: the mapping has that size, and outlives the VM.
    unsafe { vm.set_user_memory_region(slot) }?;

    let mut regs = kvm_regs { rsp: STACK_TOP - 8, rdx: base, rflags: FLAGS, ..Default::default() };
    regs.rdi = config.ports.extensions.into();
    regs.rsi = if ring == 0 { INTERRUPT.into() } else { !0 };

    // These lines, and `Device::write` below, are all that the device asks of a VMM.
    if ring == 0 {
        let interrupt = Interrupt(EventFd::new(EFD_NONBLOCK)?);
        vm.create_irq_chip()?;
        vm.register_irqfd(&interrupt.0, INTERRUPT)?;
        config.vmm = Arc::new(interrupt);
    }
    let device = Device::new(memory.clone(), Arc::new(SoftHca::new()?), config)?;
    let (doorbell, event) = device.doorbell();
    vm.register_ioevent(event, &IoEventAddress::Pio(doorbell.into()), NoDatamatch)?;

    let mut vcpu = vm.create_vcpu(0)?;
    vcpu.set_cpuid2(&kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES)?)?;
    map_pages(&memory);
    enter_long_mode(&vcpu, &memory, ring)?;
    regs.rip = load(image, &memory)?;
    vcpu.set_regs(&regs)?;
    serve(&mut vcpu, &device, console)?;
    let stats = device.stats();
    device.shut_down()?;
    Ok(stats)
}

fn serve(vcpu: &mut VcpuFd, device: &Device, console: &mut dyn Write) -> Result<()> {
    loop {
        let (port, value) = match vcpu.run() {
            Ok(VcpuExit::IoOut(port, &[a, b, c, d])) => (port, u32::from_le_bytes([a, b, c, d])),
            Err(error) if error.errno() == libc::EINTR => continue,
            // With no handlers, any fault or system call ends here.
            other => {
                let exit = format!("{other:?}");
                bail!("the guest stopped with {exit} at {:#x}", vcpu.get_regs()?.rip)
            }
        };
        match port {
            TEXT_PORT => console.write_all(&[value as u8])?,
            EXIT_PORT if value == 0 => return Ok(()),
            EXIT_PORT => bail!("the guest failed"),
            _ => ensure!(device.write(port, value), "no device has port {port:#x}"),
        }
    }
}

/// Where a virtual address lies in `memory`.
fn place(memory: &GuestMemoryMmap, address: u64) -> GuestAddress {
    GuestAddress(physical(memory.iter().next().expect("one region").start_addr().0, address))
}

fn write(memory: &GuestMemoryMmap, address: u64, word: u64) {
    memory.write_obj(word, place(memory, address)).expect("an address in RAM");
}

/// Returns the entry point.
fn load(image: &[u8], memory: &GuestMemoryMmap) -> Result<u64> {
    let file = object::File::parse(image).context("the guest is no ELF file")?;
    for segment in file.segments() {
        let fits = segment.address() >= STACK_TOP
            && segment.address().saturating_add(segment.size()) <= HEAP;
        ensure!(fits, "link the guest statically, from {STACK_TOP:#x} to {HEAP:#x}");
        memory.write_slice(segment.data()?, place(memory, segment.address()))?;
    }
    Ok(file.entry())
}

/// The tables lie one after the other, from the root to the leaves.
fn map_pages(memory: &GuestMemoryMmap) {
    let table = |index: u64| PAGE_TABLES + index * PAGE;
    let point = |entry, to| write(memory, entry, place(memory, to).0 | PAGE_FLAGS);
    point(table(0), table(1));
    point(table(1), table(2));
    (0..END.div_ceil(512 * PAGE)).for_each(|leaf| point(table(2) + 8 * leaf, table(3 + leaf)));
    (1..END / PAGE).for_each(|page| point(table(3) + 8 * page, page * PAGE));
}

fn enter_long_mode(vcpu: &VcpuFd, memory: &GuestMemoryMmap, ring: u8) -> Result<()> {
    // Selectors as Linux lays them out, which PVM relies on.
    let (data, code) = if ring == 0 { (0x18, 0x10) } else { (0x2b, 0x33) };
    write(memory, GDT + u64::from(data & !3), 0x00cf_9300_0000_ffff | u64::from(ring) << 45);
    write(memory, GDT + u64::from(code & !3), 0x00af_9b00_0000_ffff | u64::from(ring) << 45);
    write(memory, TASK_SEGMENT + 102, TASK_SEGMENT_LEN.into());

    let mut registers = vcpu.get_sregs()?;
    let present = kvm_segment { present: 1, ..Default::default() };
    let flat = kvm_segment { limit: u32::MAX, dpl: ring, s: 1, g: 1, ..present };
    registers.cs = kvm_segment { selector: code, type_: 11, l: 1, ..flat };
    registers.ss = kvm_segment { selector: data, type_: 3, db: 1, ..flat };
    let null = kvm_segment { unusable: 1, ..Default::default() };
    [registers.ds, registers.es, registers.fs, registers.gs, registers.ldt] = [null; 5];
    let limit = u32::from(TASK_SEGMENT_LEN) + (1 << 16) / 8;
    registers.tr = kvm_segment { base: TASK_SEGMENT, limit, selector: 0x40, type_: 11, ..present };
    registers.gdt = kvm_dtable { base: GDT, limit: 0x37, ..Default::default() };
    registers.idt = kvm_dtable::default();
    registers.cr0 = 0x8005_0033; // PG, AM, WP, NE, ET, MP, PE
    registers.cr3 = place(memory, PAGE_TABLES).0;
    registers.cr4 = 0x620; // OSXMMEXCPT, OSFXSR, PAE
    registers.efer = 0xd00; // NXE, LMA, LME, but no system calls
    Ok(vcpu.set_sregs(&registers)?)
}
