//! Calling a verb through a port. A *mailbox* is the shared memory for one call: it holds the
//! argument block, and whatever the block points to.

use verbring_abi::Errno;
use verbring_abi::ports::{ANY_VERB, ANY_VERB_BY_PAGE, Call, PAGE, Verb, WANT_ERRNO};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::Host;
use crate::platform::{Placement, Shared};

const LEN: usize = 64 << 10;
/// The offset of the argument block from the word that holds the verb's port number.
const BLOCK: usize = 8;
/// The bytes reserved for that word, the block and its result, at the start of the mailbox.
const BLOCK_LEN: usize = 128;

/// A mailbox that one thread has to itself until it drops it. What is put into it is named by a
/// legacy pointer, which can go straight into an argument block.
pub(crate) struct Mailbox<'a> {
    host: &'a Host,
    /// Absent only while it is being given back.
    memory: Option<Shared>,
    /// The legacy pointer to its first byte.
    base: u64,
    /// The offset of the word that names the verb.
    first: usize,
    used: usize,
}

/// Whether `memory` ends above 4 GiB, so that a 32-bit port write must give its page number.
fn is_high(memory: &Shared) -> bool {
    memory.physical + LEN as u64 > 1 << 32
}

impl<'a> Mailbox<'a> {
    pub fn take(host: &'a Host) -> Result<Self, Errno> {
        let spare = host.lock(&host.spare_mailboxes).pop();
        let low = Placement { low: true, ..Placement::default() };
        let memory = spare.map_or_else(|| Shared::new(&host.platform, LEN, low), Ok)?;
        let base = memory.physical + host.window_base;
        let lead = memory.physical.next_multiple_of(PAGE) - memory.physical;
        let first = if is_high(&memory) { lead as usize } else { 0 };
        Ok(Self { host, memory: Some(memory), base, first, used: first + BLOCK_LEN })
    }

    fn memory(&mut self) -> &mut Shared {
        self.memory.as_mut().expect("a mailbox has memory")
    }

    /// The bytes that are still free.
    pub fn room(&self) -> usize {
        LEN - self.used
    }

    /// Frees everything that was reserved in the mailbox.
    pub fn clear(&mut self) {
        self.used = self.first + BLOCK_LEN;
    }

    /// Reserves `len` bytes, and returns a legacy pointer to them. Panics if they do not fit.
    pub fn reserve(&mut self, len: usize) -> u64 {
        let pointer = self.base + self.used as u64;
        self.used += len.next_multiple_of(8);
        assert!(self.used <= LEN);
        pointer
    }

    /// Copies `value` into the mailbox, and returns a legacy pointer to it.
    pub fn put<T: IntoBytes + Immutable + ?Sized>(&mut self, value: &T) -> u64 {
        let pointer = self.reserve(size_of_val(value));
        self.set(pointer, value);
        pointer
    }

    pub fn set<T: IntoBytes + Immutable + ?Sized>(&mut self, pointer: u64, value: &T) {
        let offset = (pointer - self.base) as usize;
        self.memory().write(offset, value);
    }

    pub fn get<T: FromBytes>(&mut self, pointer: u64) -> T {
        let offset = (pointer - self.base) as usize;
        self.memory().read(offset)
    }

    /// The arguments of the last call, as the host left them.
    pub fn block<C: Call>(&mut self) -> C {
        self.get(self.base + (self.first + BLOCK) as u64)
    }

    /// Calls a verb. The result is zero if no device answers.
    pub fn call<C: Call>(&mut self, call: C) -> C::Result {
        self.call_with(call, C::Result::new_zeroed())
    }

    /// Calls a verb that returns a handle.
    pub fn create<C: Call<Result = u64>>(&mut self, call: C) -> Result<u64, Errno> {
        match self.call_with(call, WANT_ERRNO) as i64 {
            negated @ -4095..0 => Err(Errno(-negated as i32)),
            // A host that lacks the verb's port leaves the result untouched.
            handle if handle as u64 == WANT_ERRNO => Err(Errno::EOPNOTSUPP),
            handle => Ok(handle as u64),
        }
    }

    /// Calls a verb that fills in a `T`. `call` builds the arguments from the address of that `T`.
    pub fn query<C, T>(&mut self, call: impl FnOnce(u64) -> C) -> Result<T, Errno>
    where
        C: Call<Result = i32>,
        T: FromBytes,
    {
        let pointer = self.reserve(size_of::<T>());
        // Some queries return -1 on failure, with no error number.
        let code = self.call(call(pointer));
        Errno::check(if code < 0 { Errno::EINVAL.0 } else { code }).map(|()| self.get(pointer))
    }

    fn call_with<C: Call>(&mut self, call: C, preset: C::Result) -> C::Result {
        const { assert!(BLOCK + size_of::<C>() + size_of::<C::Result>() <= BLOCK_LEN) };
        let host = self.host;
        let first = self.first;
        let usual = C::VERB.ports()[0];
        let block = first + BLOCK;
        let memory = self.memory();
        // No other thread may take the control block's lock during a verb (ABI rule 17), so hold
        // the direct path's tables. The direct path calls these three verbs itself, and already
        // holds them.
        let own = matches!(C::VERB, Verb::MapPeer | Verb::UnmapPeer | Verb::WakePeer);
        let _tables = host.direct.as_ref().filter(|_| !own).map(|direct| host.lock(&direct.tables));
        memory.write(first, &u64::from(usual));
        memory.write(block, &call);
        memory.write(block + size_of::<C>(), &preset);
        let word = memory.physical + first as u64;
        let (usual, value) = if is_high(memory) {
            (ANY_VERB_BY_PAGE, word / PAGE)
        } else if host.ports.actual(usual).is_some() {
            (usual, word + BLOCK as u64)
        } else {
            (ANY_VERB, word)
        };
        let port = host.ports.actual(usual).expect("the extensions are always on");
        // SAFETY: the block lies in this mailbox. It points only there, to memory that the library
        // keeps for the host, or to memory that the caller of an unsafe verb has vouched for.
        unsafe { host.platform.write_port(port, value as u32) };
        memory.read(block + size_of::<C>())
    }
}

impl Drop for Mailbox<'_> {
    fn drop(&mut self) {
        self.host.lock(&self.host.spare_mailboxes).extend(self.memory.take());
    }
}
