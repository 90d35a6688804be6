//! One log line for each verb, with its arguments and its result.

use std::fmt::Debug;

use tracing::Level;
use verbring_abi::Errno;
use verbring_abi::ports::Verb;
use verbring_abi::verbs::{ibv_qp_attr, ibv_qp_init_attr, ibv_qp_init_attr_ex, ibv_srq_init_attr};
use zerocopy::{FromBytes, IntoBytes};

use crate::memory::{LegacyPointer, Memory};

const TARGET: &str = "verbring_host::verb";

pub(super) fn is_enabled() -> bool {
    tracing::enabled!(target: TARGET, Level::TRACE)
}

/// `arguments` and `result` are the two parts of the verb's block.
#[cold]
pub(super) fn log(
    memory: &Memory,
    verb: Verb,
    mut arguments: &[u8],
    result: &[u8],
    error: Option<Errno>,
) {
    let found_nothing = match verb {
        Verb::PollCq | Verb::PollCqExtended => result == [0; 4],
        Verb::StartPoll => error == Some(Errno::ENOENT),
        _ => false,
    };
    // Do not log empty polls: a waiting program makes thousands a second.
    if found_nothing {
        return;
    }
    let mut shown = Vec::new();
    for (name, len) in verb.arguments() {
        let bytes = arguments.split_off(..*len).unwrap_or_default();
        let value = attributes(memory, verb, name, bytes).unwrap_or_else(|| number(name, bytes));
        shown.push(format!("{name}={value}"));
    }
    let outcome = match error {
        Some(errno) => format!(" failed: {errno}"),
        None if result.is_empty() => String::new(),
        None => format!(" = {}", number("", result)),
    };
    let thread = rustix::thread::gettid().as_raw_pid();
    tracing::trace!(target: TARGET, "[{thread}] {}({}){outcome}", verb.name(), shown.join(", "));
}

/// Formats the attribute structure that an argument points to, for the verbs that mostly fail
/// because of their attributes.
fn attributes(memory: &Memory, verb: Verb, name: &str, pointer: &[u8]) -> Option<String> {
    fn show<T: FromBytes + IntoBytes + Debug>(
        memory: &Memory,
        address: LegacyPointer,
    ) -> Option<String> {
        memory.read(address).ok().map(|value: T| format!("{value:?}"))
    }
    let address = LegacyPointer(u64::read_from_bytes(pointer).ok()?);
    match (verb, name) {
        (Verb::CreateQp, "init_attr") => show::<ibv_qp_init_attr>(memory, address),
        (Verb::CreateQpEx, "init_attr") => show::<ibv_qp_init_attr_ex>(memory, address),
        (Verb::CreateSrq, "init_attr") => show::<ibv_srq_init_attr>(memory, address),
        (Verb::ModifyQp, "attr") => show::<ibv_qp_attr>(memory, address),
        _ => None,
    }
}

/// Handles, addresses and sets of bits are hexadecimal. Anything longer is a list of 32-bit words.
fn number(name: &str, bytes: &[u8]) -> String {
    let is_bits = ["mask", "flags", "access"].iter().any(|end| name.ends_with(end));
    let value = bytes.iter().rfold(0, |high, byte| high << 8 | u64::from(*byte));
    match bytes.len() {
        ..=4 if !is_bits => (value as i32).to_string(),
        ..=8 => format!("{value:#x}"),
        _ => {
            format!("[{}]", Vec::from_iter(bytes.chunks(4).map(|word| number("", word))).join(", "))
        }
    }
}
