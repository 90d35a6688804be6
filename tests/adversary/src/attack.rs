//! What an attack knows, and how it spoils calls that would be sound.
//!
//! Noise alone seldom gets past a handler's first check. So each step builds a sound call from the
//! objects that exist, and the input then overwrites parts of it, mostly with values that mean
//! something elsewhere.

use std::collections::HashMap;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Once};
use std::{io, panic};

use arbitrary::Unstructured;
use verbring_abi::ports::{Call, Verb, WANT_ERRNO};
use verbring_abi::ring::Producer;
use verbring_guest::Platform;
use verbring_host::{Config, Limit, Vmm};
use verbring_soft_hca::SoftHca;
use zerocopy::IntoBytes;

use crate::bystander::{self, Bystander};
use crate::{BareGuest, NOWHERE};

pub const BUFFER_LEN: u64 = 16 << 10;
const SCRATCH_PLACES: u64 = 32;
const PLACE_LEN: u64 = 512;
const MOST_STEPS: u32 = 400;

/// The device catches its own panics, so they are counted where they begin.
static PANICS: AtomicUsize = AtomicUsize::new(0);

/// Ends every wait for an event at once, and has an eventfd for every number.
struct Impatient;

impl Vmm for Impatient {
    fn open_descriptor(&self, _: i32) -> io::Result<std::os::fd::OwnedFd> {
        let notifier = verbring_fixture::Notifier::default();
        // SAFETY: the notifier outlives the borrow.
        unsafe { std::os::fd::BorrowedFd::borrow_raw(notifier.descriptor()) }.try_clone_to_owned()
    }

    fn is_interrupted(&self) -> bool {
        true
    }
}

pub struct AttachedRing {
    pub producer: Producer,
    pub address: u64,
    pub kind: u32,
    /// Its board, and its number there.
    pub place: (u32, u32),
}

pub struct Attack<'a> {
    /// Dropped before the memory that they lie in.
    pub rings: Vec<AttachedRing>,
    pub guest: BareGuest,
    pub bystander: &'a Bystander,
    pub workers: usize,
    /// The memory to register.
    pub buffer: u64,
    pub lid: u16,
    /// The key of the newest region.
    pub lkey: u32,
    /// Keys, and numbers of queue pairs, address handles and shared queues.
    pub numbers: Vec<u32>,
    input: Unstructured<'a>,
    /// What each verb has returned, whether or not it still exists.
    made: HashMap<&'static str, Vec<u64>>,
    words: Vec<u64>,
    scratch: u64,
    puts: u64,
    steps: u32,
    honest: bool,
}

impl<'a> Attack<'a> {
    pub fn run(input: &[u8], steps: impl FnOnce(&mut Attack)) {
        static COUNT_PANICS: Once = Once::new();
        COUNT_PANICS.call_once(|| {
            let report = panic::take_hook();
            panic::set_hook(Box::new(move |about| {
                PANICS.fetch_add(1, Relaxed);
                report(about);
            }));
        });
        let (before, bystander) = (PANICS.load(Relaxed), Bystander::new());
        steps(&mut Attack::new(input, &bystander));
        bystander.expect_unharmed();
        assert_eq!(PANICS.load(Relaxed), before, "something panicked");
    }

    fn new(input: &'a [u8], bystander: &'a Bystander) -> Self {
        let mut config = Config::default();
        let workers = 1 + input.len() % 2;
        (config.workers, config.vmm) = (workers, Arc::new(Impatient));
        // Low enough to be met, and to keep a run small.
        Limit::ALL.iter().for_each(|limit| config.limits[*limit] = 24);
        for limit in [Limit::RegisteredBytes, Limit::RingBytes, Limit::QueueBytes] {
            config.limits[limit] = 1 << 20;
        }
        let guest = BareGuest::on(Arc::new(SoftHca::new().unwrap()), config);
        let [buffer, scratch] =
            [BUFFER_LEN, SCRATCH_PLACES * PLACE_LEN].map(|len| guest.allocate(len as usize));
        let mut words = vec![0, 1, 8, 1 << 31, u32::MAX.into(), 1 << 63, u64::MAX, NOWHERE];
        words.extend([buffer, buffer + BUFFER_LEN - 8, scratch, WANT_ERRNO]);
        let mut numbers = vec![0];
        for end in bystander.private.iter().chain([&bystander.exposed]) {
            let memory = end.at(0..0);
            words.extend([memory.address, memory.address + bystander::LEN as u64 - 4]);
            numbers.extend([memory.rkey, end.qp.number()]);
        }
        let ((rings, made, lid, lkey, puts, steps, honest), input) =
            (Default::default(), Unstructured::new(input));
        Self {
            rings,
            guest,
            bystander,
            workers,
            buffer,
            lid,
            lkey,
            numbers,
            input,
            made,
            words,
            scratch,
            puts,
            steps,
            honest,
        }
    }

    pub fn goes_on(&mut self) -> bool {
        self.steps += 1;
        !self.input.is_empty() && self.steps < MOST_STEPS
    }

    /// Runs `steps` with nothing spoiled, and with the newest of everything.
    pub fn honestly(&mut self, steps: impl FnOnce(&mut Self)) {
        self.honest = true;
        steps(self);
        self.honest = false;
    }

    /// A number below `count`.
    pub fn choose(&mut self, count: usize) -> usize {
        if self.honest { 0 } else { self.input.choose_index(count).unwrap_or(0) }
    }

    pub fn among<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.choose(choices.len())]
    }

    /// A number that the attack has seen, the newest being the likeliest.
    pub fn number(&mut self) -> u32 {
        let back = self.choose(self.numbers.len());
        self.numbers[self.numbers.len() - 1 - back]
    }

    pub fn word(&mut self) -> u64 {
        match self.choose(4) {
            0 => self.choose(256) as u64,
            1 => self.number().into(),
            2 => self.input.arbitrary().unwrap_or(0),
            _ => *self.input.choose(&self.words).unwrap_or(&0),
        }
    }

    pub fn all_made_by<C: Call>(&self) -> Vec<u64> {
        self.made.get(C::VERB.name()).cloned().unwrap_or_default()
    }

    /// Something that a verb of type `C` has returned, or null.
    pub fn made_by<C: Call>(&mut self) -> u64 {
        let made = self.all_made_by::<C>();
        made.iter().rev().nth(self.choose(made.len())).copied().unwrap_or(0)
    }

    /// Overwrites some of the `len` bytes at `address`, one time in four.
    pub fn spoil(&mut self, address: u64, len: usize) {
        while self.choose(4) == 3 {
            let step = self.among(&[8, 4, 1]);
            let (place, word) = (address + (self.choose(len / step) * step) as u64, self.word());
            (place..)
                .zip(&word.as_bytes()[..step])
                .for_each(|(to, byte)| self.guest.set(to, *byte));
        }
    }

    /// Puts `value` in guest memory for a while, perhaps spoiled.
    pub fn put<T: IntoBytes>(&mut self, value: T) -> u64 {
        self.puts += 1;
        let address = self.scratch + self.puts % SCRATCH_PLACES * PLACE_LEN;
        self.guest.set(address, value);
        self.spoil(address, size_of::<T>());
        address
    }

    pub fn call<C: Call>(&mut self, call: C) -> C::Result {
        let block = self.put(call);
        let result = block + size_of::<C>() as u64;
        self.guest.set(result, [0_u64; 4]);
        self.write_port(C::VERB, block);
        self.guest.get(result)
    }

    pub fn write_port(&mut self, verb: Verb, block: u64) {
        let port = self.among(verb.ports());
        self.guest.machine.write_port(port, block as u32);
    }

    /// Calls a verb that creates something, and remembers it as if `Like` had.
    pub fn make<Like: Call>(&mut self, call: impl Call<Result = u64>) -> Option<u64> {
        let handle = Some(self.call(call)).filter(|handle| (1..NOWHERE).contains(handle))?;
        self.made.entry(Like::VERB.name()).or_default().push(handle);
        self.remember_address(handle);
        Some(handle)
    }

    pub fn remember_address(&mut self, address: u64) {
        self.words.push(address);
    }
}
