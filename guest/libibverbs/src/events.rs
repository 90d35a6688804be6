//! Completion channels and asynchronous events.

use alloc::collections::BTreeMap;
use core::ffi::{c_int, c_uint};
use core::mem::MaybeUninit;

use verbring_abi::Errno;
use verbring_abi::verbs::{ibv_async_event, ibv_comp_channel};
use verbring_guest::raw::{self, Id};

use crate::context::Context;
use crate::cq::Cq;
use crate::mutex::Mutex;
use crate::object::{Object, minus_one, pointer};
use crate::system::{self, Notifier};

/// The objects that events can name.
struct Subjects {
    addresses: BTreeMap<Id, u64>,
    /// The number of unacknowledged events, by the object's address. Zero has no entry.
    unacknowledged: BTreeMap<u64, u32>,
}

static SUBJECTS: Mutex<Subjects> =
    Mutex::new(Subjects { addresses: BTreeMap::new(), unacknowledged: BTreeMap::new() });

/// Records a new object's address, so that events with its `id` can point to it.
pub fn register<T>(id: Id, object: *mut T) -> *mut T {
    SUBJECTS.lock().addresses.insert(id, object.expose_provenance() as u64);
    object
}

/// Destroys an object by calling `verb`, and then waits until the program has acknowledged all the
/// events that it fetched for the object.
pub fn destroy(id: Id, verb: impl FnOnce() -> Result<(), Errno>) -> Result<(), Errno> {
    let mut subjects = SUBJECTS.lock();
    verb()?;
    let address = subjects.addresses.remove(&id).unwrap_or(0);
    while subjects.unacknowledged.contains_key(&address) {
        system::wait(&mut subjects);
    }
    Ok(())
}

fn acknowledge(address: u64, count: u32) {
    let mut subjects = SUBJECTS.lock();
    let left = subjects.unacknowledged.remove(&address).unwrap_or(0).saturating_sub(count);
    if left > 0 {
        subjects.unacknowledged.insert(address, left);
    }
    system::notify_all(&subjects);
}

impl Notifier {
    /// Waits for an event and fetches it with `take`, which also gives the ID of the object that it
    /// concerns. Returns that object's address, or zero, and the event.
    fn next<T>(
        &self,
        take: impl Fn() -> Result<Option<(Option<Id>, T)>, Errno>,
    ) -> Result<(u64, T), Errno> {
        let mut looks = 0;
        loop {
            self.wait(looks)?;
            looks += 1;
            // Held from here on, so that the subject cannot be freed before its event is counted.
            let mut subjects = SUBJECTS.lock();
            // There may be no event after all: the host withdraws those of a destroyed object.
            if let Some((subject, event)) = take()? {
                let address = subject.and_then(|id| subjects.addresses.get(&id).copied());
                if let Some(address) = address {
                    *subjects.unacknowledged.entry(address).or_default() += 1;
                }
                return Ok((address.unwrap_or(0), event));
            }
        }
    }
}

pub type Channel = Object<ibv_comp_channel, (raw::Channel, Notifier)>;

#[unsafe(no_mangle)]
extern "C" fn ibv_create_comp_channel(context: &Context) -> *mut Channel {
    pointer(|| {
        let channel = context.raw.create_channel()?;
        let notifier = Notifier::new(|descriptor| channel.attach_notifier(descriptor))?;
        let fd = notifier.descriptor();
        let shown = ibv_comp_channel { context: context.address(), fd, refcnt: 0 };
        Ok(Object::new(shown, (channel, notifier)))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_destroy_comp_channel(channel: *mut Channel) -> c_int {
    // SAFETY: by the verb's contract, this library created `channel` and no other thread is using
    // it.
    unsafe { Object::destroy(channel, |(channel, _)| channel.destroy()) }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_cq_event(
    channel: &Channel,
    cq: &mut MaybeUninit<u64>,
    cq_context: &mut MaybeUninit<u64>,
) -> c_int {
    let event = channel.1.next(|| Ok(channel.0.take_event()?.map(|id| (Some(id), ()))));
    minus_one(event.and_then(|(address, ())| {
        // SAFETY: the queue lives until this event is acknowledged.
        cq_context.write(unsafe { (*Cq::at(address)?.shown.get()).cq.cq.cq_context });
        cq.write(address);
        Ok(())
    }))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_ack_cq_events(cq: *const Cq, count: c_uint) {
    acknowledge(cq as u64, count);
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_async_event(
    context: &Context,
    out: &mut MaybeUninit<ibv_async_event>,
) -> c_int {
    let event =
        context.notifier.next(|| Ok(context.raw.take_event()?.map(|event| (event.subject, event))));
    minus_one(event.map(|(subject, event)| {
        let element = event.port.map_or(subject, u64::from);
        out.write(ibv_async_event { element, event_type: event.kind, _padding: 0 });
    }))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_ack_async_event(event: &ibv_async_event) {
    acknowledge(event.element, 1);
}
