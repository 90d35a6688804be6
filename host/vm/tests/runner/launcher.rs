//! This test binary in its role as the runner, with a device for the guests to talk to.

use std::collections::HashMap;
use std::env;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, Write};
use std::ops::Range;
use std::process::{self, Command};
use std::sync::{Arc, Mutex};

use verbring_vm::{
    DEFAULT_MEMORY, Error, Exit, Guest, Pinned, Placeholder, PortDevice, Program, Vm,
};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap, VolatileMemory};
use vmm_sys_util::eventfd::EventFd;

/// The first argument that selects this role.
pub const ROLE: &str = "--launch";
/// An argument that the launcher replaces with the mailbox's address.
pub const MAILBOX: &str = "@mailbox";
/// Names the file that stands in for `libanswer.so.1`.
pub const LIBRARY: &str = "TEST_LIBRARY";
/// Overrides the memory size.
pub const MEMORY: &str = "TEST_MEMORY";

// The same ports as in guests/devices.c.
const ADD: u16 = 0x510;
const PIN: u16 = 0x511;
const UNPIN: u16 = 0x512;
const SUM_PINNED: u16 = 0x513;
const SIGNAL_FD: u16 = 0x514;
const EXITS: u16 = 0x515;
const PEEK: u16 = 0x516;
const SHARE: u16 = 0x517;
const LEND: u16 = 0x518;
const TAKE_BACK: u16 = 0x519;
const CHANGES: u16 = 0x51a;
const DOORBELLS: u16 = 0x51b;
const DOORBELL: u16 = 0x51c;

/// A command that runs `program` as a guest.
pub fn guest(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.arg(ROLE).arg(program);
    command
}

pub fn main(words: Vec<OsString>) -> ! {
    let exit = launch(words).unwrap_or_else(|error| {
        eprintln!("{error}");
        process::exit(error.exit_status())
    });
    match &exit {
        Exit::Fault(fault) => eprintln!("{fault}"),
        Exit::Signal(signal) => eprintln!("signal {signal}"),
        _ => {}
    }
    exit.end_process()
}

fn launch(mut words: Vec<OsString>) -> Result<Exit, Error> {
    let mut vm = Vm::new(env::var(MEMORY).map_or(DEFAULT_MEMORY, |size| size.parse().unwrap()))?;
    let mailbox = vm.reserve(4096)?;
    let doorbell = EventFd::new(libc::EFD_NONBLOCK).unwrap();
    vm.attach_eventfd(DOORBELL, &doorbell)?;
    let guest = vm.guest();
    let memory = vm.memory();
    let state = Mutex::default();
    let changes: Arc<Mutex<Vec<Range<u64>>>> = Arc::default();
    let heard = changes.clone();
    guest.watch_pins(move |range| heard.lock().unwrap().push(range));
    let device = Arc::new(Device { guest, memory, mailbox, doorbell, state, changes });
    vm.attach(device.clone())?;
    assert!(matches!(vm.attach(device.clone()), Err(Error::PortTaken(ADD))));
    assert!(matches!(vm.reserve(4 << 30), Err(Error::NoRoom(_))));
    vm.add_placeholder("/no/such/folder".as_ref(), Placeholder::Folder);
    vm.add_placeholder("/no/such/device".as_ref(), Placeholder::Device);
    vm.add_placeholder("/proc".as_ref(), Placeholder::Device);
    if let Some(library) = env::var_os(LIBRARY) {
        vm.substitute_file("libanswer.so.1", &fs::read(library).unwrap())?;
    }
    for word in words.iter_mut().filter(|word| *word == MAILBOX) {
        *word = mailbox.to_string().into();
    }
    let exit = vm.run(Program::find(&words[0], &words[1..])?)?;
    assert_eq!(Arc::strong_count(&device), 1, "the VM still holds the device");
    Ok(exit)
}

struct Device {
    guest: Guest,
    memory: GuestMemoryMmap,
    mailbox: u64,
    doorbell: EventFd,
    state: Mutex<(u64, HashMap<u32, Pinned>)>,
    changes: Arc<Mutex<Vec<Range<u64>>>>,
}

impl PortDevice for Device {
    fn ports(&self) -> Vec<u16> {
        (ADD..=DOORBELLS).collect()
    }

    fn write(&self, port: u16, value: u32) {
        let (sum, pins) = &mut *self.state.lock().unwrap();
        let mailbox = GuestAddress(self.mailbox);
        let [_, address, len, writable]: [u64; 4] = self.memory.read_obj(mailbox).unwrap();
        let errno = |result: io::Result<()>| {
            result.map_or_else(|error| error.raw_os_error().unwrap() as u64, |()| 0)
        };
        let file = || File::from(self.guest.duplicate_fd(value as i32).unwrap());
        let result = match port {
            ADD => {
                *sum += u64::from(value);
                *sum
            }
            PIN => errno(
                self.guest
                    .pin(address, len, writable != 0)
                    .map(|pin| drop(pins.insert(value, pin))),
            ),
            UNPIN => pins.remove(&value).is_none().into(),
            SUM_PINNED => sum_of(&pins[&value]),
            SIGNAL_FD => {
                let event = self.guest.duplicate_fd(value as i32).map(File::from);
                errno(event.and_then(|mut event| event.write_all(&1u64.to_ne_bytes())))
            }
            PEEK => {
                let mut byte = [0];
                self.guest.read(address, &mut byte).unwrap();
                byte[0].into()
            }
            SHARE => errno(self.guest.share(address, len).map(|pin| {
                assert_eq!(pin.pieces().len(), 1);
                pins.insert(value, pin);
            })),
            LEND => errno(self.guest.map_shared(address, len, &file(), 0)),
            TAKE_BACK => errno(self.guest.unmap_shared(address, len, &file())),
            CHANGES => {
                let mut changes = self.changes.lock().unwrap();
                changes.drain(..).filter(|range| range.contains(&address)).count() as u64
            }
            EXITS => self.guest.syscall_exits(),
            _ => self.doorbell.read().unwrap(),
        };
        self.memory.write_obj(result, mailbox).unwrap();
    }

    fn restart(&self) -> io::Result<()> {
        *self.state.lock().unwrap() = Default::default();
        Ok(())
    }
}

/// Adds up the pinned bytes, and checks that each mapping's file holds the same.
fn sum_of(pinned: &Pinned) -> u64 {
    use std::os::unix::fs::FileExt;
    let bytes = pinned.pieces().iter().flat_map(|(region, offset, len)| {
        let mut mapped = vec![0; *len];
        let mut stored = vec![0; *len];
        region.as_volatile_slice().read_slice(&mut mapped, *offset).unwrap();
        if let Some(file) = region.file_offset() {
            file.file().read_exact_at(&mut stored, file.start() + *offset as u64).unwrap();
            assert_eq!(mapped, stored);
        }
        mapped
    });
    bytes.map(u64::from).sum()
}
