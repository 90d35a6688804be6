//! RDMA-CM: unchanged programs, the device file, the commands' limits, and peers that misbehave.

mod commands;
mod ending;
mod guests;
mod multicast;
mod peers;
mod programs;
mod sequences;

use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError};

use verbring_testing::verbring_run;

/// Where a program runs.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Side {
    /// In a guest on the software adapter.
    Soft,
    /// The same with its Ethernet port.
    SoftEthernet,
    /// In a guest on the lab's Soft-RoCE.
    Guest,
    /// On the lab's Soft-RoCE, with no VM.
    Native,
}

impl Side {
    fn is_soft(self) -> bool {
        matches!(self, Self::Soft | Self::SoftEthernet)
    }

    /// A command that is ready for a program.
    fn command(self) -> Command {
        match self {
            Self::Soft => verbring_run!("soft"),
            Self::SoftEthernet => verbring_run!("soft-eth"),
            Self::Guest => verbring_run!("rxe0"),
            Self::Native => Command::new("env"),
        }
    }
}

/// The address of the lab's Soft-RoCE.
const LAB_ADDRESS: &str = "192.0.2.1";

/// The lab is slow enough with one test at a time, and some wait until it is idle.
fn turn_in_lab() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}
