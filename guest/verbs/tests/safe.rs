//! The safe interface, in process and on both transports.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::pin::pin;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Wake, Waker};
use std::time::{Duration, Instant};
use std::{slice, thread};

use futures_lite::future::block_on;
use rustix::event::{EventfdFlags, eventfd};
use verbring_abi::ports::Verb;
use verbring_guest::{
    Device, Endpoint, Errno, Error, Options, Placement, Platform, QueuePair, Remote, Transport,
};
use verbring_host::hca::Extent;
use verbring_host::{Config, Limit, Pin, Pinner, Vmm};
use verbring_inproc::Machine;
use verbring_soft_hca::SoftHca;
use verbring_testing::with_time_limit;
use vm_memory::MmapRegion;

/// Its one interrupt is an eventfd.
struct Line(OwnedFd);

impl Vmm for Line {
    fn open_descriptor(&self, _: i32) -> io::Result<OwnedFd> {
        self.0.try_clone()
    }
}

struct Rig {
    device: Device,
    machine: Arc<Machine>,
    interrupt: File,
}

impl Rig {
    fn pair(&self, depth: u32) -> [QueuePair; 2] {
        let [a, b] = [(); 2].map(|()| self.device.queue_pair(depth).unwrap());
        a.connect(Endpoint::from_bytes(b.endpoint().to_bytes())).unwrap();
        b.connect(a.endpoint()).unwrap();
        [a, b]
    }

    fn buffer(&self, content: &[u8]) -> verbring_guest::Buffer {
        let mut buffer = self.device.buffer(content.len()).unwrap();
        buffer.copy_from_slice(content);
        buffer
    }
}

fn on_both_transports(test: fn(Rig)) {
    with_time_limit(move || {
        for transport in [Transport::Ring, Transport::Exit] {
            let line = eventfd(0, EventfdFlags::CLOEXEC).unwrap();
            let (mut config, mut options) = (Config::default(), Options::default());
            (config.vmm, options.transport) =
                (Arc::new(Line(line.try_clone().unwrap())), transport);
            config.limits[Limit::Regions] = 16;
            let machine = Machine::new(Arc::new(SoftHca::new().unwrap()), config).unwrap();
            let device = Device::connect(machine.clone(), options).unwrap();
            test(Rig { device, machine, interrupt: line.into() });
        }
    });
}

#[test]
fn ranges_are_sent_read_and_written() {
    on_both_transports(|rig| {
        let ([a, b], window) = (rig.pair(2), rig.device.expose(rig.buffer(b"012345")).unwrap());
        let incoming = b.receive(rig.buffer(b"......"), 1..);
        assert_eq!(block_on(a.send(rig.buffer(b"abcdef"), 2..=4)).0, Ok(3));
        let (len, buffer) = block_on(incoming);
        assert_eq!((len, &*buffer), (Ok(3), &b".cde.."[..]));

        let third = Remote::from_bytes(window.remote().offset(2).to_bytes());
        let (len, buffer) = block_on(a.write(buffer, 1..3, third));
        assert_eq!((len, window[3].load(Relaxed)), (Ok(2), b'd'));
        let (len, buffer) = block_on(a.read(buffer, .., window.remote()));
        assert_eq!((len, &*buffer), (Ok(6), &b"01cd45"[..]));
    });
}

#[test]
fn addresses_travel_as_bytes() {
    let remote = Remote { address: 0x0807_0605_0403_0201, key: 0x0c0b_0a09 };
    assert_eq!(remote.to_bytes(), [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12]);
    assert_eq!(Remote::try_from(&remote.to_bytes()[..]), Ok(remote));
    assert_eq!(Remote::try_from(&[0; 13][..]), Err(Error::WrongLength));
    assert_eq!(Endpoint::try_from(&[7; 32][..]).map(Endpoint::to_bytes), Ok([7; 32]));
    assert_eq!(Endpoint::try_from(&[7; 31][..]), Err(Error::WrongLength));
}

#[test]
fn immediate_data_comes_with_sends_and_writes() {
    on_both_transports(|rig| {
        let ([a, b], window) = (rig.pair(4), rig.device.expose(rig.buffer(b"....")).unwrap());
        let incoming = [(); 3].map(|()| b.receive_message(rig.buffer(b"...."), ..));
        drop(a.send(rig.buffer(b"a"), ..));
        drop(a.send_with_immediate(rig.buffer(b"bb"), .., 0));
        let write = a.write_with_immediate(rig.buffer(b"ccc"), .., window.remote(), 0x0102_0304);
        assert_eq!(block_on(write).0, Ok(3));
        let found = incoming.map(block_on).map(|(message, buffer)| {
            let message = message.unwrap();
            (message.len, message.immediate, message.is_write, buffer[0])
        });
        let expected =
            [(1, None, false, b'a'), (2, Some(0), false, b'b'), (3, Some(0x0102_0304), true, b'.')];
        let plain = b.receive(rig.buffer(b"."), ..);
        drop(a.write_with_immediate(rig.buffer(b"ccc"), .., window.remote(), 0));
        assert_eq!(block_on(plain).0, Ok(0));
        assert_eq!((found, &*window.into_buffer()), (expected, &b"ccc."[..]));
    });
}

#[test]
fn atomics_give_the_old_value() {
    on_both_transports(|rig| {
        let ([a, _b], mut window) =
            (rig.pair(600), rig.device.expose(rig.buffer(&[0; 17])).unwrap());
        let (word, peer) = (window.remote().offset(8), &a);
        // More than one batch of result words is in use at once.
        let additions = Vec::from_iter((0..600).map(|_| peer.fetch_add(word, 1 << 33)));
        assert!(additions.into_iter().map(block_on).eq((0..600).map(|n| Ok(n << 33))));
        assert_eq!(block_on(a.fetch_add(word.offset(4), 1)), Err(Error::Misaligned));
        assert_eq!(block_on(a.compare_swap(word, 1, 2)), Ok(600 << 33));
        assert_eq!(block_on(a.compare_swap(word, 600 << 33, 7)), Ok(600 << 33));
        assert!(window.words().unwrap().iter().map(|word| word.load(Relaxed)).eq([0, 7]));
        assert_eq!(rig.machine.stats().verbs["reg_mr_extents"], 4);
        assert_eq!(block_on(a.fetch_add(word.offset(8), 1)), Err(Error::Denied));
    });
}

#[test]
fn the_parts_of_a_buffer_are_used_apart() {
    on_both_transports(|rig| {
        let ([a, b], mut first) = (rig.pair(2), rig.buffer(b"ab......"));
        assert_eq!(first.split_off(9).err(), Some(Error::OutOfBounds));
        let mut second = first.split_off(2).unwrap();
        let mut third = rig.device.expose(second.split_off(3).unwrap()).unwrap();
        assert_eq!(third.words().err(), Some(Error::Misaligned));
        let incoming = b.receive(second, ..);
        let (sent, first) = block_on(a.send(first, ..));
        let (written, first) = block_on(a.write(first, .., third.remote().offset(1)));
        let (received, second) = block_on(incoming);
        assert_eq!([sent, written, received], [Ok(2); 3]);
        // Exposing one part opens none of the others.
        let before = Remote { address: third.remote().address - 1, ..third.remote() };
        let (denied, mut first) = block_on(a.write(first, ..1, before));
        assert_eq!(denied, Err(Error::Denied));

        let third = first.unsplit(third.into_buffer()).expect_err("it is not adjacent");
        first.unsplit(second).unwrap();
        first.unsplit(third).unwrap();
        assert_eq!(&*first, b"abab..ab");
    });
}

#[test]
fn exposed_bytes_are_copied_and_taken_back() {
    on_both_transports(|rig| {
        let ([a, _b], window) = (rig.pair(1), rig.device.expose(rig.buffer(b"012345")).unwrap());
        let (mut copy, remote) = ([0; 4], window.remote());
        assert_eq!([window.write_at(3, b"abc"), window.read_at(1, &mut copy)], [Ok(()); 2]);
        assert_eq!(&copy, b"12ab");
        for offset in [3, 7, usize::MAX] {
            let outcomes = [window.write_at(offset, b"wxyz"), window.read_at(offset, &mut copy)];
            assert_eq!(outcomes, [Err(Error::OutOfBounds); 2]);
        }
        let plain = window.into_buffer();
        assert_eq!(block_on(a.write(rig.buffer(b"!"), .., remote)).0, Err(Error::Denied));
        assert_eq!(&*plain, b"012abc");
    });
}

#[test]
fn an_operation_outlives_its_time_out() {
    on_both_transports(|rig| {
        let ([a, b], device, limit) = (rig.pair(1), &rig.device, Duration::from_millis(20));
        let (mut incoming, start) = (b.receive(rig.buffer(b"."), ..), Instant::now());
        let waited = device.block_on(device.timeout(limit, &mut incoming));
        assert!(waited.err() == Some(Error::TimedOut) && start.elapsed() >= limit);
        assert_eq!(device.block_on(a.send(rig.buffer(b"x"), ..)).0, Ok(1));
        let (len, buffer) = block_on(device.timeout(Duration::MAX, incoming)).unwrap();
        assert_eq!((len, &*buffer), (Ok(1), &b"x"[..]));
    });
}

#[test]
fn each_failure_has_its_error_and_gives_the_buffer_back() {
    on_both_transports(|rig| {
        let fails = |operation, error| {
            let (outcome, buffer): (_, verbring_guest::Buffer) = block_on(operation);
            assert_eq!((outcome, &*buffer), (Err(error), &b"data"[..]));
        };
        let (data, unconnected) = (|| rig.buffer(b"data"), rig.device.queue_pair(1).unwrap());
        fails(unconnected.send(data(), ..), Error::Refused(Errno::EINVAL));
        let [a, b] = rig.pair(1);
        fails(a.send(data(), 2..5), Error::OutOfBounds);
        let short = b.receive(data(), ..1);
        fails(b.receive(data(), ..), Error::QueueFull);
        fails(a.send(data(), ..), Error::Denied);
        fails(short, Error::TooLong);
        fails(a.send(data(), ..), Error::Flushed);

        let ([a, _b], gone) = (rig.pair(1), rig.device.expose(data()).unwrap().remote());
        fails(a.write(data(), .., gone), Error::Denied);
        let [a, b] = rig.pair(1);
        let unanswered = b.receive(data(), ..);
        drop(b);
        fails(unanswered, Error::Flushed);
        fails(a.send(data(), ..), Error::PeerLost);
    });
}

/// Puts whatever is registered in private memory.
struct Private;

impl Pinner for Private {
    fn pin(&self, _: u64, len: u64, _: bool) -> Result<Pin, Errno> {
        let memory = Arc::new(MmapRegion::new(len as usize).unwrap());
        Ok(Pin::new(vec![Extent::new(memory, 0, len as usize).unwrap()], ()))
    }
}

#[test]
fn a_peers_private_memory_has_an_error_of_its_own() {
    on_both_transports(|rig| {
        let mut config = Config::default();
        config.pinner = Some(Arc::new(Private));
        let machine = Machine::new(Arc::new(SoftHca::new().unwrap()), config).unwrap();
        let peer = Device::connect(machine, Options::default()).unwrap();
        let window = peer.expose(peer.buffer(8).unwrap()).unwrap();
        for (offset, error) in [(0, Error::PeerMemory), (8, Error::Denied)] {
            let (a, b) = (rig.device.queue_pair(1).unwrap(), peer.queue_pair(1).unwrap());
            a.connect(b.endpoint()).unwrap();
            b.connect(a.endpoint()).unwrap();
            let write = a.write(rig.buffer(b"data"), .., window.remote().offset(offset));
            assert_eq!(block_on(write).0, Err(error));
        }
    });
}

/// Guest memory that counts its drops.
struct Counted(&'static mut [u8], #[allow(dead_code)] Arc<()>);

impl AsMut<[u8]> for Counted {
    fn as_mut(&mut self) -> &mut [u8] {
        self.0
    }
}

#[test]
fn a_buffer_is_freed_only_once_the_adapter_is_done() {
    on_both_transports(|rig| {
        let ([a, b], alive) = (rig.pair(1), Arc::new(()));
        let counted = || {
            // SAFETY: the bytes are fresh, and the machine outlives the buffer.
            let bytes =
                unsafe { slice::from_raw_parts_mut(rig.machine.buffer(8).unwrap().as_ptr(), 8) };
            rig.device.register(Counted(bytes, alive.clone())).unwrap()
        };
        // More rounds than the guest may have regions.
        for _ in 0..40 {
            drop(b.receive(counted(), ..));
            assert_eq!(Arc::strong_count(&alive), 2);
            assert_eq!(block_on(a.send(rig.buffer(b"late"), ..)).0, Ok(4));
        }
        drop(b.receive(counted(), ..));
        drop(b);
        assert_eq!(Arc::strong_count(&alive), 1);
    });
}

#[test]
fn objects_outlive_their_device_and_all_go_in_the_end() {
    on_both_transports(|rig| {
        let ([a, b], message) = (rig.pair(1), rig.buffer(b"x"));
        let (incoming, machine) = (b.receive(rig.buffer(b"."), ..), rig.machine.clone());
        drop(rig);
        let sent = thread::spawn(move || block_on(a.send(message, ..)).0);
        assert_eq!((&*block_on(incoming).1, sent.join().unwrap()), (&b"x"[..], Ok(1)));
        drop(b);
        let calls = machine.stats().verbs;
        let gone = ["destroy_qp", "destroy_cq", "dereg_mr", "dealloc_pd", "close_device"];
        assert_eq!(gone.map(|verb| calls[verb]), [2, 2, 2, 1, 1]);
    });
}

#[derive(Default)]
struct Wakes(AtomicUsize);

impl Wake for Wakes {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, Relaxed);
    }
}

#[test]
fn with_an_interrupt_an_operation_sleeps_until_it_comes() {
    on_both_transports(|rig| {
        rig.device.use_interrupt(5).unwrap();
        let ([a, b], wakes) = (rig.pair(2), Arc::new(Wakes::default()));
        let waker = Waker::from(wakes.clone());
        let mut context = Context::from_waker(&waker);
        for round in 0..20 {
            let mut incoming = pin!(b.receive(rig.buffer(b"."), ..));
            assert!(incoming.as_mut().poll(&mut context).is_pending());
            assert_eq!(wakes.0.load(Relaxed), round);
            drop(a.send(rig.buffer(b"x"), ..));
            (&rig.interrupt).read_exact(&mut [0; 8]).unwrap();
            rig.device.handle_interrupt().unwrap();
            assert_eq!(wakes.0.load(Relaxed), round + 1);
            assert!(incoming.poll(&mut context).is_ready());
        }
    });
}

#[test]
fn sleeping_operations_are_woken_by_a_flush_and_not_by_each_other() {
    on_both_transports(|rig| {
        rig.device.use_interrupt(5).unwrap();
        let [a, b] = rig.pair(4);
        let wakes = Arc::new(Wakes::default());
        let waker = Waker::from(wakes.clone());
        let mut context = Context::from_waker(&waker);
        let mut poll = |receives: &mut [verbring_guest::Operation]| {
            Vec::from_iter(receives.iter_mut().map(|its| pin!(its).poll(&mut context).is_ready()))
        };
        let mut receives = [(); 3].map(|()| b.receive(rig.buffer(b"."), ..));
        assert_eq!(poll(&mut receives), [false; 3]);
        drop(a.send(rig.buffer(b"x"), ..));
        (&rig.interrupt).read_exact(&mut [0; 8]).unwrap();
        rig.device.handle_interrupt().unwrap();
        assert_eq!(poll(&mut receives), [true, false, false]);
        for _ in 0..10 {
            assert_eq!(poll(&mut receives[1..]), [false; 2]);
        }
        assert_eq!(wakes.0.load(Relaxed), 3);
        drop(b);
        assert_eq!(wakes.0.load(Relaxed), 5);
        assert_eq!(poll(&mut receives[1..]), [true; 2]);
    });
}

/// A host that does not answer one verb.
struct Lacking(Arc<Machine>, Verb);

// SAFETY: the machine answers for everything.
unsafe impl Platform for Lacking {
    unsafe fn write_port(&self, port: u16, value: u32) {
        if !self.1.ports().contains(&port) {
            // SAFETY: the caller promises the same as the machine requires.
            unsafe { self.0.write_port(port, value) };
        }
    }

    fn allocate(&self, len: usize, placement: Placement) -> Option<NonNull<u8>> {
        self.0.allocate(len, placement)
    }

    unsafe fn free(&self, _: NonNull<u8>, _: usize) {}

    fn translate(&self, address: usize, len: usize) -> Option<verbring_guest::Extent> {
        self.0.translate(address, len)
    }
}

#[test]
fn a_verb_that_the_host_lacks_is_refused() {
    with_time_limit(|| {
        let machine = Machine::new(Arc::new(SoftHca::new().unwrap()), Config::default()).unwrap();
        let platform = Arc::new(Lacking(machine, Verb::CreateQp));
        let device = Device::connect(platform, Options::default()).unwrap();
        assert_eq!(device.queue_pair(1).err(), Some(Error::Refused(Errno::EOPNOTSUPP)));
    });
}
