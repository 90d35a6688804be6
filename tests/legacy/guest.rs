//! The guest's kernel: its memory, its window and its calling convention.

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use verbring_abi::ports::{Call, LEGACY_POOL_LEN, SetPoolAddress, Verb};
use verbring_host::hca::Hca;
use verbring_host::{Config, Device};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::recorder::{Log, Recorder};

/// What the guest adds to a physical address.
pub const WINDOW: u64 = 0x7f12_3400_0000;
/// What memory holds until somebody writes to it.
pub const UNTOUCHED: u8 = 0xa5;
const HEAP: u64 = 0x1000;
const POOL: u64 = 4 << 20;
const RAM_LEN: u64 = POOL + LEGACY_POOL_LEN + 0x1000;
const GUARD: u64 = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Map {
    At510,
    At610,
}

impl Map {
    pub fn port(self, verb: Verb) -> Option<u16> {
        let first = if self == Self::At510 { 0x510 } else { 0x610 };
        verb.ports().iter().copied().find(|port| (first..first + 0x70).contains(port))
    }
}

/// All addresses are legacy pointers.
pub struct Guest {
    pub map: Map,
    pub device: Device,
    /// What reached the adapter's Ethernet half.
    pub log: Log,
    ram: GuestMemoryMmap,
    /// Where each allocation ends and its guard begins.
    guards: Mutex<Vec<u64>>,
    asserted: Mutex<BTreeSet<u16>>,
}

impl Guest {
    pub const POOL: Range<u64> = WINDOW + POOL..WINDOW + POOL + LEGACY_POOL_LEN;

    pub fn new(map: Map) -> Self {
        let log = Log::default();
        Self { log: log.clone(), ..Self::on(Arc::new(Recorder::new(log)), map) }
    }

    pub fn on(hca: Arc<dyn Hca>, map: Map) -> Self {
        let ram = GuestMemoryMmap::from_ranges(&[(GuestAddress(0), RAM_LEN as usize)]).unwrap();
        ram.write_slice(&vec![UNTOUCHED; RAM_LEN as usize], GuestAddress(0)).unwrap();
        let mut config = Config::default();
        config.window_base = WINDOW;
        config.pool = (map == Map::At510).then_some(POOL..POOL + LEGACY_POOL_LEN);
        let device = Device::new(ram.clone(), hca, config).unwrap();
        let (log, guards, asserted) = Default::default();
        let guest = Self { map, device, log, ram, guards, asserted };
        if map == Map::At610 {
            guest.call(SetPoolAddress { pool: Self::POOL.start });
        }
        guest
    }

    /// Checks every guard, and returns the ports whose results were asserted.
    pub fn finish(self) -> BTreeSet<u16> {
        for guard in self.guards.lock().unwrap().iter().chain([&Self::POOL.end]) {
            assert_eq!(self.get::<[u8; GUARD as usize]>(*guard), [UNTOUCHED; _], "at {guard:#x}");
        }
        self.asserted.into_inner().unwrap()
    }

    pub fn allocate(&self, len: usize) -> u64 {
        let mut guards = self.guards.lock().unwrap();
        let start = guards.last().map_or(WINDOW + HEAP, |last| (last + GUARD).next_multiple_of(8));
        assert!(start + len as u64 + GUARD <= Self::POOL.start);
        guards.push(start + len as u64);
        start
    }

    pub fn get<T: FromBytes + IntoBytes>(&self, address: u64) -> T {
        let mut value = T::new_zeroed();
        self.ram.read_slice(value.as_mut_bytes(), GuestAddress(address - WINDOW)).unwrap();
        value
    }

    pub fn set<T: IntoBytes + Immutable + ?Sized>(&self, address: u64, value: &T) {
        self.ram.write_slice(value.as_bytes(), GuestAddress(address - WINDOW)).unwrap();
    }

    pub fn put<T: IntoBytes + Immutable + ?Sized>(&self, value: &T) -> u64 {
        let address = self.allocate(size_of_val(value));
        self.set(address, value);
        address
    }

    /// Puts `value` where the next byte does not exist.
    pub fn put_last<T: IntoBytes + Immutable>(&self, value: &T) -> u64 {
        let address = WINDOW + RAM_LEN - size_of_val(value) as u64;
        self.set(address, value);
        address
    }

    pub fn text(&self, address: u64) -> String {
        (address..).map(|at| char::from(self.get::<u8>(at))).take_while(|c| *c != '\0').collect()
    }

    pub fn has(&self, verb: Verb) -> bool {
        self.map.port(verb).is_some()
    }

    /// Makes the call from `block`, whose result is left unset as it is on a stub's stack.
    pub fn call_at<C: Call>(&self, block: u64, call: C) -> C::Result {
        self.set(block, &call);
        self.device.write(self.map.port(C::VERB).expect("a port"), (block - WINDOW) as u32);
        self.get(block + size_of::<C>() as u64)
    }

    /// Makes the call from a block at an odd address. It does not count as asserted.
    pub fn call<C: Call>(&self, call: C) -> C::Result {
        self.call_at(self.allocate(1 + size_of::<C>() + size_of::<C::Result>()) + 1, call)
    }

    /// Asserts that what `look` sees after the call is `expected`.
    #[track_caller]
    pub fn observe<C: Call, T: PartialEq + Debug>(
        &self,
        call: C,
        look: impl FnOnce(C::Result) -> T,
        expected: T,
    ) {
        assert_eq!(look(self.call(call)), expected, "{}", C::VERB.name());
        self.asserted.lock().unwrap().extend(self.map.port(C::VERB));
    }

    #[track_caller]
    pub fn expect<C: Call<Result: PartialEq + Debug>>(&self, call: C, expected: C::Result) {
        self.observe(call, |result| result, expected);
    }

    #[track_caller]
    pub fn ok(&self, call: impl Call<Result = i32>) {
        self.expect(call, 0);
    }

    /// Asserts that the call returns something in the pool.
    #[track_caller]
    pub fn make(&self, call: impl Call<Result = u64>) -> u64 {
        let mut made = 0;
        let look = |result| {
            made = result;
            Self::POOL.contains(&result)
        };
        self.observe(call, look, true);
        made
    }

    /// Asserts that the call succeeds, and returns what it wrote to the address that it was given.
    #[track_caller]
    pub fn ask<T: FromBytes + IntoBytes, C: Call<Result = i32>>(
        &self,
        call: impl FnOnce(u64) -> C,
    ) -> T {
        let answer = self.allocate(size_of::<T>());
        self.ok(call(answer));
        self.get(answer)
    }
}
