//! One line for each system call, with its name, arguments and result.

mod signatures;

use syscalls::{Errno, Sysno};
use verbring_vm::Vm;
use verbring_vm::debug::{CallResult, Inspector, SystemCall};

use self::signatures::{Argument, returns_address, signature};
use crate::libraries::read_string;

/// The `tracing` target of the lines, whose level is `TRACE`.
pub const SYSTEM_CALL_TARGET: &str = "verbring_debug::syscall";

/// The most bytes that are shown of a path, and of a buffer.
const MAX_PATH: usize = 256;
const MAX_BUFFER: usize = 32;

/// Makes `vm` log each system call when it returns.
pub fn trace_system_calls(vm: &mut Vm) {
    let guest = vm.inspector();
    vm.trace_system_calls(move |call| {
        tracing::trace!(target: SYSTEM_CALL_TARGET, "[{}] {}", call.thread, describe(&guest, call));
    });
}

fn describe(guest: &Inspector, call: &SystemCall) -> String {
    let known = Sysno::new(call.number as usize);
    let name = known.map_or_else(|| format!("syscall_{:#x}", call.number), |it| it.name().into());
    let mut arguments = Vec::new();
    for (index, kind) in known.map_or(&[Argument::Hex; 6][..], signature).iter().enumerate() {
        arguments.push(show_argument(guest, call, index, *kind));
    }
    let result = match call.result {
        CallResult::Value(value) if known.is_some_and(returns_address) => format!("{value:#x}"),
        CallResult::Value(value) => (value as i64).to_string(),
        CallResult::Error(number) => format!("-1 {}", Errno::new(number).name().unwrap_or("?")),
        CallResult::Restart => "? (interrupted, and starts again)".into(),
        CallResult::Unsupported => "-1 ENOSYS (verbring does not have this call)".into(),
    };
    format!("{name}({}) = {result}", arguments.join(", "))
}

fn show_argument(guest: &Inspector, call: &SystemCall, index: usize, kind: Argument) -> String {
    let value = call.args[index];
    let shown = match (kind, call.result) {
        (Argument::Folder, _) if value as i32 == libc::AT_FDCWD => Some("AT_FDCWD".into()),
        (Argument::Int | Argument::Folder, _) => Some((value as i32).to_string()),
        (Argument::Long, _) => Some((value as i64).to_string()),
        (Argument::Flags, _) => Some(format!("{:#x}", value as u32)),
        (Argument::Mode, _) => Some(format!("0{:o}", value as u32)),
        (Argument::Path, _) => {
            read_string(guest, value, MAX_PATH + 1).map(|path| quote(&path, MAX_PATH))
        }
        (Argument::Input, _) => show_buffer(guest, value, call.args[index + 1]),
        (Argument::Output, CallResult::Value(len)) => {
            show_buffer(guest, value, len.min(call.args[index + 1]))
        }
        (Argument::Output | Argument::Hex, _) => None,
    };
    shown.unwrap_or_else(|| format!("{value:#x}"))
}

fn show_buffer(guest: &Inspector, address: u64, len: u64) -> Option<String> {
    let mut bytes = vec![0; len.min(MAX_BUFFER as u64 + 1) as usize];
    guest.read(address, &mut bytes).ok()?;
    Some(quote(&bytes, MAX_BUFFER))
}

/// The first `limit` bytes as a C string, followed by `...` if there are more.
fn quote(bytes: &[u8], limit: usize) -> String {
    let more = if bytes.len() > limit { "..." } else { "" };
    format!("\"{}\"{more}", bytes[..bytes.len().min(limit)].escape_ascii())
}
