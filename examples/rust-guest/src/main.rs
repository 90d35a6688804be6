//! A guest that is its own kernel. It sends and writes from physically scattered memory, and in
//! ring 0 sleeps until each completion's interrupt.
#![no_std]
#![no_main]

extern crate alloc;

mod executor;
mod kernel;
mod layout;

use alloc::sync::Arc;
use core::fmt::Write;
use core::future::poll_fn;
use core::pin::pin;
use core::slice;
use core::sync::atomic::Ordering::Relaxed;

use verbring_guest::{Device, Error, Options};

use kernel::Kernel;
use layout::{PAGE, SCATTERED};

const LEN: usize = 3 * PAGE as usize + 17;

fn message() -> impl Iterator<Item = u8> {
    (1..=251).cycle().take(LEN)
}

async fn exchange(device: &Device) -> Result<(), Error> {
    let a = device.queue_pair(2)?;
    let b = device.queue_pair(2)?;
    a.connect(b.endpoint())?;
    b.connect(a.endpoint())?;
    // SAFETY: the scattered pages are mapped, and nothing else uses them.
    let at = |offset| unsafe { slice::from_raw_parts_mut((SCATTERED + offset) as *mut u8, LEN) };
    let mut source = device.register(at(99))?;
    let target = device.expose(device.register(at(8 * PAGE + 1234))?)?;
    source.iter_mut().zip(message()).for_each(|(to, byte)| *to = byte);

    let (written, source) = a.write(source, .., target.remote()).await;
    assert!(written? == LEN && target.iter().map(|byte| byte.load(Relaxed)).eq(message()));

    // The message leaves only once its receiver waits, so that there is somebody to wake.
    let mut incoming = pin!(b.receive(device.buffer(LEN)?, ..));
    let mut source = Some(source);
    let (received, buffer) = poll_fn(|context| {
        let state = incoming.as_mut().poll(context);
        drop(source.take().map(|source| a.send(source, ..)));
        state
    })
    .await;
    assert!(received? == LEN && buffer.iter().copied().eq(message()));
    Ok(())
}

fn main(first_port: u16, interrupt: Option<u8>) -> Result<(), Error> {
    let mut options = Options::default();
    options.first_port = first_port;
    let device = Device::connect(Arc::new(Kernel), options)?;
    let interrupts = executor::run(&device, interrupt, exchange(&device))?;
    let _ = writeln!(Kernel, "wrote and sent {LEN} scattered bytes, with {interrupts} interrupts");
    Ok(())
}
