//! Cases under KVM. This binary runs itself as a VMM, which runs it once more as the guest. A
//! guest takes the names of cases from its standard input, until one fails.

#[expect(dead_code, reason = "only the command reads statistics")]
#[path = "../../host/cli/src/device.rs"]
mod device;

use std::os::unix::net::{UnixListener, UnixStream};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use std::{env, io, thread};

use verbring_fixture::hca::{self, Observed};
use verbring_fixture::{Guest, Rig, mirror};
use verbring_host::Config;
use verbring_testing::Running;
use verbring_vm::{Exit, PortDevice, Program, Vm};

use crate::adapters;
use crate::cases::{self, Case};
use crate::mode::{Mode, Place, Worker};
use crate::worker::Influence;

pub const VMM_ROLE: &str = "--vmm";
pub const GUEST_ROLE: &str = "--guest";
/// A write to this port returns once the worker sleeps.
const WAIT_FOR_SLEEP: u16 = 0x7f0;
/// Where the second device has its ports.
const TWIN_PORTS: u16 = 0x7a0;
/// Variables that name the socket between two VMs that mirror each other.
const LISTEN: &str = "MIRROR_LISTEN";
const CONNECT: &str = "MIRROR_CONNECT";
const MEMORY: u64 = 6 << 30;

/// The guests of one mode that are not running a case.
pub struct Guests {
    mode: Mode,
    /// The VMs of each are one, or two that mirror each other.
    idle: Mutex<Vec<Vec<Running>>>,
}

impl Guests {
    pub fn new(mode: Mode) -> Self {
        Self { mode, idle: Mutex::default() }
    }

    pub fn run(&self, case: Case) {
        let idle = self.idle.lock().unwrap().pop();
        let mut vms = idle.unwrap_or_else(|| self.start());
        vms.iter_mut().for_each(|vm| vm.say(&case.to_string()));
        for vm in &mut vms {
            vm.wait_for_line(&format!("passed {case}."));
        }
        self.idle.lock().unwrap().push(vms);
    }

    fn start(&self) -> Vec<Running> {
        let vmm = || {
            let mut vmm = Command::new(env::current_exe().unwrap());
            vmm.args([VMM_ROLE, &self.mode.to_string()]).stdin(Stdio::piped());
            vmm
        };
        if self.mode.place != Place::Vms {
            return vec![Running::start(&mut vmm())];
        }
        let folder = tempfile::tempdir().unwrap();
        let socket = folder.path().join("mirror");
        let mut first = Running::start(vmm().env(LISTEN, &socket));
        first.wait_for_line("listening");
        let mut second = Running::start(vmm().env(CONNECT, &socket));
        second.wait_for_line("joined");
        vec![first, second]
    }
}

impl Drop for Guests {
    /// The last case of a mode also answers for a clean shutdown.
    fn drop(&mut self) {
        for mut guest in
            self.idle.get_mut().unwrap().drain(..).flatten().filter(|_| !thread::panicking())
        {
            drop(guest.child().stdin.take());
            guest.finish().success();
        }
    }
}

impl PortDevice for Influence {
    fn ports(&self) -> Vec<u16> {
        vec![WAIT_FOR_SLEEP]
    }

    fn write(&self, _: u16, _: u32) {
        self.wait_for_sleep();
    }
}

pub fn vmm(mode: Mode) -> ! {
    let arguments = [GUEST_ROLE.into(), mode.to_string().into()];
    let program = Program::find(env::current_exe().unwrap().as_os_str(), &arguments).unwrap();
    let mut vm = Vm::new(MEMORY).unwrap();
    let influence = Influence::on(mode.worker);
    let mut config = Config::default();
    config.workers = mode.workers();
    device::attach(
        &mut vm,
        Arc::new(Observed::named(&adapters::chosen(), influence.clone())),
        config,
    )
    .unwrap();
    if mode.place == Place::Twins {
        let mut config = Config::default();
        (config.ports.early, config.ports.late, config.ports.extensions) = (None, None, TWIN_PORTS);
        device::attach(&mut vm, hca::open("soft").into(), config).unwrap();
    }
    vm.attach(influence).unwrap();
    let end = vm.run(program).unwrap();
    if let Exit::Fault(fault) = &end {
        eprintln!("{fault}");
    }
    end.end_process()
}

fn meet_other_vm() -> UnixStream {
    let Some(path) = env::var_os(LISTEN) else {
        return UnixStream::connect(env::var_os(CONNECT).unwrap()).unwrap();
    };
    let listener = UnixListener::bind(path).unwrap();
    println!("listening");
    listener.accept().unwrap().0
}

pub fn guest(mode: Mode) {
    let mut guest = Guest::in_runner(mode.transport);
    if mode.worker == Worker::Asleep {
        let platform = guest.platform.clone();
        // SAFETY: this port's value names no memory.
        guest = guest.paced_by(move || unsafe { platform.write_port(WAIT_FOR_SLEEP, 0) });
    }
    if mode.place == Place::Vms {
        mirror::join(&guest, meet_other_vm());
        println!("joined");
    }
    let rig = match (mode.place, mode.worker) {
        (Place::Vms, Worker::Idle) => Rig::within(guest.always_polling()),
        (Place::Twins, Worker::Idle) => {
            Rig::between(guest.always_polling(), Guest::in_runner_at(TWIN_PORTS).always_polling())
        }
        (Place::Twins, _) => Rig::between(guest, Guest::in_runner_at(TWIN_PORTS)),
        _ => Rig::within(guest),
    };
    for name in io::stdin().lines().map(Result::unwrap) {
        let case = cases::all().find(|case| case.to_string() == name).expect("the name of a case");
        (case.run)(&rig);
        println!("passed {case}.");
    }
}
