//! Tests Hermit's platform from within a unikernel: the seams of its heap, its threads and its clock.

use std::thread;
use std::time::{Duration, Instant};

use verbring_app::{Buffer, Device, Error, Placement, Platform, QueuePair};

/// So many blocks of this size reach beyond the heap's first seam, which lies 2 MiB in.
const BLOCKS: usize = 20;
const BLOCK: usize = 200_000;
const PAGE: usize = 4 << 10;

fn pair(device: &Device) -> [QueuePair; 2] {
    let [a, b] = [(); 2].map(|()| device.queue_pair(2).unwrap());
    a.connect(b.endpoint()).unwrap();
    b.connect(a.endpoint()).unwrap();
    [a, b]
}

/// The offset of the first byte that does not physically follow the one before.
fn seam(platform: &dyn Platform, start: usize, len: usize) -> Option<usize> {
    let physical = |offset| platform.translate(start + offset, 1).unwrap().address;
    let mut pages = (PAGE - start % PAGE..len).step_by(PAGE);
    pages.find(|offset| physical(*offset) != physical(offset - 1) + 1)
}

fn an_allocation_avoids_the_seam(platform: &dyn Platform) {
    let blocks = [(); BLOCKS].map(|()| platform.allocate(BLOCK, Placement::default()).unwrap());
    let starts = blocks.map(|block| block.addr().get());
    assert!(starts.iter().all(|start| seam(platform, *start, BLOCK).is_none()));
    let (lowest, highest) = (starts.iter().min().unwrap(), starts.iter().max().unwrap());
    assert!(seam(platform, *lowest, highest - lowest).is_some(), "there was no seam to avoid");
    for block in blocks {
        // SAFETY: that is an allocation, and nothing uses it.
        unsafe { platform.free(block, BLOCK) };
    }
    assert_eq!(platform.translate(1 << 46 | 1 << 45, 1), None);
}

fn a_buffer_lies_across_the_seam(platform: &dyn Platform, device: &Device) {
    let buffers = [(); BLOCKS].map(|()| device.buffer(BLOCK).unwrap());
    let with_seam = |buffer: Buffer| Some((seam(platform, buffer.as_ptr().addr(), BLOCK)?, buffer));
    let (seam, mut large) = buffers.into_iter().find_map(with_seam).expect("a buffer with a seam");
    let (across, [a, _b]) = (seam - 4..seam + 4, pair(device));
    let small = device.expose(device.register(*b"........").unwrap()).unwrap();
    large[across.clone()].copy_from_slice(b"outbound");
    let (written, large) = device.block_on(a.write(large, across.clone(), small.remote()));
    assert_eq!((written, &*small.into_buffer()), (Ok(8), &b"outbound"[..]));

    let (large, message) = (device.expose(large).unwrap(), device.register(*b"incoming").unwrap());
    let written = device.block_on(a.write(message, .., large.remote().offset(across.start))).0;
    assert_eq!((written, &large.into_buffer()[across]), (Ok(8), &b"incoming"[..]));
}

/// There are more threads than vCPUs, and each waits for another.
fn threads_share_the_device(device: &Device) {
    let play = |qp: QueuePair| {
        for round in 0..10 {
            let incoming = qp.receive(device.buffer(1).unwrap(), ..);
            assert_eq!(device.block_on(qp.send(device.register([round]).unwrap(), ..)).0, Ok(1));
            assert_eq!(*device.block_on(incoming).1, [round]);
        }
    };
    thread::scope(|scope| {
        for qp in [pair(device), pair(device)].into_iter().flatten() {
            scope.spawn(|| play(qp));
        }
    });
}

fn a_wait_times_out(device: &Device) {
    let ([a, _b], limit, start) = (pair(device), Duration::from_millis(50), Instant::now());
    let waited = device.block_on(device.timeout(limit, a.receive(device.buffer(1).unwrap(), ..)));
    assert!(waited.err() == Some(Error::TimedOut) && start.elapsed() >= limit);
}

fn main() {
    let platform = verbring_app::platform().unwrap();
    an_allocation_avoids_the_seam(&*platform);
    let device = verbring_app::connect().unwrap();
    assert!(verbring_app::connect().is_err_and(|error| error.to_string().contains("already")));
    a_buffer_lies_across_the_seam(&*platform, &device);
    threads_share_the_device(&device);
    a_wait_times_out(&device);
    println!("the platform works on {} vCPUs", thread::available_parallelism().unwrap());
}
