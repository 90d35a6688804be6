//! Runs one future, and halts the processor while that waits.

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::task::Wake;
use core::arch::{asm, naked_asm};
use core::pin::pin;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;
use core::task::{Context, Poll, Waker};

use verbring_guest::{Device, Error};

/// The vector of the interrupt controller's first line.
const FIRST_VECTOR: u8 = 32;

#[derive(Default)]
struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

/// Only acknowledges. Ending the halt is all that is wanted.
#[unsafe(naked)]
extern "C" fn handler() {
    naked_asm!("push rax", "mov al, 0x20", "out 0x20, al", "pop rax", "iretq")
}

/// Leads one line of the 8259 controller to [`handler`]. This takes ring 0.
fn install_handler(line: u8) {
    const KERNEL_CODE_INTERRUPT_GATE: u64 = 0x8e00_0010_0000;
    let table = Box::leak(Box::new([[0_u64; 2]; 40]));
    let address = handler as *const () as u64;
    let gate = KERNEL_CODE_INTERRUPT_GATE | address & 0xffff | address >> 16 << 48;
    table[usize::from(FIRST_VECTOR + line)] = [gate, address >> 32];
    let limit_and_base = [(size_of_val(table) as u64 - 1) << 48, table.as_ptr() as u64];
    // Initialise, with the first vector, a second controller and 8086 mode; then mask the rest.
    let init = [(0x20_u16, 0x11), (0x21, FIRST_VECTOR), (0x21, 4), (0x21, 1), (0x21, !(1 << line))];
    // SAFETY: the table lasts, and interrupts stay off outside the halt.
    unsafe {
        asm!("lidt [{} + 6]", in(reg) &limit_and_base);
        for (port, value) in init {
            asm!("out dx, al", in("dx") port, in("al") value);
        }
    }
}

/// Returns how many interrupts it took. Without one, operations keep asking to be polled.
pub fn run(
    device: &Device,
    interrupt: Option<u8>,
    task: impl Future<Output = Result<(), Error>>,
) -> Result<u32, Error> {
    if let Some(line) = interrupt {
        install_handler(line);
        device.use_interrupt(line.into())?;
    }
    let mut task = pin!(task);
    let mut interrupts = 0;
    let woken = Arc::new(Woken::default());
    let waker = Waker::from(woken.clone());
    loop {
        if let Poll::Ready(outcome) = task.as_mut().poll(&mut Context::from_waker(&waker)) {
            return outcome.map(|()| interrupts);
        }
        while !woken.0.swap(false, Relaxed) {
            // SAFETY: there is a handler, or nothing would wait. An interrupt that is pending comes
            // only after the instruction behind `sti`, so none is slept through.
            unsafe { asm!("sti", "hlt", "cli") };
            interrupts += 1;
            device.handle_interrupt()?;
        }
    }
}
