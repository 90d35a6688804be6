//! The matrix that every case runs over.

use std::fmt;
use std::sync::Arc;

use verbring_fixture::hca::Observed;
use verbring_fixture::{Guest, Rig};
use verbring_guest::Transport;
use verbring_host::Config;
use verbring_inproc::Machine;

use crate::adapters;
use crate::cases::Case;
use crate::worker::Influence;

/// Cases that two VMs cannot play in step. Twins play them.
const UNMIRRORED: &[(&str, &str)] = &[
    ("control_verbs_run_beside", "its threads number their queue pairs differently in each VM"),
    ("a_bind_from_another_thread", "its threads post a different number of requests in each VM"),
    ("outside_the_verbs", "its two ends talk through the memory of one process"),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// Both ends in one guest, whose vCPUs are the test's threads.
    Process,
    /// Two such guests with an adapter each, which talk as those of separate processes do.
    Fabric,
    /// Both ends in one real guest.
    Kvm,
    /// A real guest with two devices, which reach each other as those of two guests do.
    Twins,
    /// Two real guests that [mirror](verbring_fixture::mirror) each other.
    Vms,
}

impl Place {
    pub fn needs_kvm(self) -> bool {
        matches!(self, Self::Kvm | Self::Twins | Self::Vms)
    }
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
    /// A thread of each guest polls all the time, so that the direct path carries what it can.
    Idle,
    /// One guest has no direct path, like one that was built before there was any.
    Alone,
}

#[derive(Clone, Copy)]
pub struct Mode {
    pub place: Place,
    pub transport: Transport,
    pub worker: Worker,
}

impl Mode {
    pub fn all() -> impl Iterator<Item = Self> {
        use Transport::{Exit, Ring};
        use Worker::{Alone, Asleep, Delayed, Idle, Normal, Two};
        // Without rings a second worker has nothing to do.
        let matrix: [(Place, Transport, &[Worker]); _] = [
            (Place::Process, Ring, &[Normal, Asleep, Delayed, Two]),
            (Place::Process, Exit, &[Normal, Asleep, Delayed]),
            (Place::Fabric, Ring, &[Normal, Asleep, Delayed, Two, Idle, Alone]),
            (Place::Fabric, Exit, &[Normal, Asleep, Delayed]),
            (Place::Kvm, Ring, &[Normal, Asleep, Delayed, Two]),
            (Place::Kvm, Exit, &[Normal, Asleep, Delayed]),
            (Place::Twins, Ring, &[Normal, Idle]),
            (Place::Vms, Ring, &[Normal, Idle]),
        ];
        let modes = matrix.into_iter().flat_map(|(place, transport, workers)| {
            workers.iter().map(move |&worker| Self { place, transport, worker })
        });
        // Real adapters have no direct path, and the second device of a real guest is `soft0`.
        modes.filter(|mode| match (mode.place, mode.worker) {
            (Place::Twins | Place::Vms, _) => adapters::is_default(),
            (_, Idle | Alone) => !adapters::is_real(),
            _ => true,
        })
    }

    pub fn named(name: &str) -> Self {
        Self::all().find(|mode| mode.to_string() == name).expect("the name of a mode")
    }

    /// Why `case` cannot run in this mode, if it cannot.
    pub fn gap(self, case: Case) -> Option<&'static str> {
        let (name, gaps) =
            (case.to_string(), if self.place == Place::Vms { UNMIRRORED } else { &[] });
        gaps.iter().find(|(part, _)| name.contains(part)).map(|(_, reason)| *reason)
    }

    pub fn workers(self) -> usize {
        if self.worker == Worker::Two { 2 } else { 1 }
    }

    /// New guests, and the machine of the first.
    pub fn start_in_process(self) -> (Rig, Arc<Machine>) {
        let (first, machine) = self.start_guest(true);
        match self.place {
            // Only the second goes alone, so that both kinds of guest send to the other.
            Place::Fabric => {
                (Rig::between(first, self.start_guest(self.worker != Worker::Alone).0), machine)
            }
            _ => (Rig::within(first), machine),
        }
    }

    fn start_guest(self, direct: bool) -> (Guest, Arc<Machine>) {
        let influence = Influence::on(self.worker);
        let hca = Observed::named(&adapters::chosen(), influence.clone());
        let mut config = Config::default();
        (config.workers, config.direct) = (self.workers(), direct);
        let (guest, machine) = Guest::configured(hca, config, self.transport);
        match self.worker {
            Worker::Asleep => (guest.paced_by(move || influence.wait_for_sleep()), machine),
            Worker::Idle => (guest.always_polling(), machine),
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
