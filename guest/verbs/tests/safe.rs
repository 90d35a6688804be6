//! The safe interface, in process and on both transports.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Wake, Waker};
use std::{slice, thread};

use futures_lite::future::block_on;
use rustix::event::{EventfdFlags, eventfd};
use verbring_guest::{Device, Endpoint, Errno, Error, Options, QueuePair, Remote, Transport};
use verbring_host::{Config, Limit, Vmm};
use verbring_inproc::Machine;
use verbring_soft_hca::SoftHca;
use verbring_testing::with_time_limit;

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

        let third = Remote { address: window.remote().address + 2, ..window.remote() };
        let (len, buffer) = block_on(a.write(buffer, 1..3, third));
        assert_eq!((len, window[3].load(Relaxed)), (Ok(2), b'd'));
        let (len, buffer) = block_on(a.read(buffer, .., window.remote()));
        assert_eq!((len, &*buffer), (Ok(6), &b"01cd45"[..]));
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
