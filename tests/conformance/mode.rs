//! The matrix that every case runs over.

use std::fmt;
use std::sync::Arc;

use verbring_fixture::hca::Observed;
use verbring_fixture::{Guest, Rig};
use verbring_guest::Transport;
use verbring_inproc::Machine;

use crate::adapters;
use crate::worker::Influence;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// Both ends in one guest, whose vCPUs are the test's threads.
    Process,
    /// Two such guests with an adapter each, which talk as those of separate processes do.
    Fabric,
    /// Both ends in one real guest.
    Kvm,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Worker {
    Normal,
    /// The guest lets it fall asleep before posting.
    Asleep,
    /// It stalls at random in its calls to the adapter.
    Delayed,
    /// There are two.
    Two,
}

#[derive(Clone, Copy)]
pub struct Mode {
    pub place: Place,
    pub transport: Transport,
    pub worker: Worker,
}

impl Mode {
    pub fn all() -> impl Iterator<Item = Self> {
        [Place::Process, Place::Fabric, Place::Kvm].into_iter().flat_map(|place| {
            [Transport::Ring, Transport::Exit].into_iter().flat_map(move |transport| {
                let workers = [Worker::Normal, Worker::Asleep, Worker::Delayed, Worker::Two];
                // Without rings a second worker has nothing to do.
                let useful =
                    move |worker: &Worker| transport == Transport::Ring || *worker != Worker::Two;
                workers.into_iter().filter(useful).map(move |worker| Self {
                    place,
                    transport,
                    worker,
                })
            })
        })
    }

    pub fn named(name: &str) -> Self {
        Self::all().find(|mode| mode.to_string() == name).expect("the name of a mode")
    }

    pub fn workers(self) -> usize {
        if self.worker == Worker::Two { 2 } else { 1 }
    }

    /// New guests, and the machine of the first.
    pub fn start_in_process(self) -> (Rig, Arc<Machine>) {
        let (first, machine) = self.start_guest();
        match self.place {
            Place::Fabric => (Rig::between(first, self.start_guest().0), machine),
            _ => (Rig::within(first), machine),
        }
    }

    fn start_guest(self) -> (Guest, Arc<Machine>) {
        let influence = Influence::on(self.worker);
        let hca = Observed::named(&adapters::chosen(), influence.clone());
        let (guest, machine) = Guest::in_process(hca, self.workers(), self.transport);
        match self.worker {
            Worker::Asleep => (guest.paced_by(move || influence.wait_for_sleep()), machine),
            _ => (guest, machine),
        }
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { place, transport, worker } = self;
        f.write_str(&format!("{place:?}::{transport:?}::{worker:?}").to_lowercase())
    }
}
