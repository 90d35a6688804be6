//! The backtrace of a crash.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use verbring_vm::debug::{Inspector, ThreadState};

use crate::modules::Modules;
use crate::symbols::{Function, Names};
use crate::unwind::{self, End, Frame};

/// The time allowed for unwinding and for looking up names. After it, the backtrace is shown with
/// whatever has been found so far.
const TIME_LIMIT: Duration = Duration::from_secs(10);
const MAX_LINES: usize = 48;

/// The call stack of `thread`, innermost call first, with one indented line for each call. The
/// text has at most 50 lines.
pub fn backtrace(guest: &Inspector, thread: &ThreadState) -> String {
    let deadline = Instant::now() + TIME_LIMIT;
    let (frames, mut end) = walk_until(guest, thread, deadline);
    let names = Names::find(frames.iter().filter_map(|frame| frame.location.as_ref()), deadline);
    let mut lines = Vec::new();
    let mut number = 0;
    for repeats in frames.chunk_by(|inner, outer| inner.address == outer.address) {
        for description in describe(&repeats[0], &names) {
            lines.push(format!("#{number:<2} {description}"));
        }
        if repeats.len() > 1 {
            lines.push(format!("    and {} more of the same", repeats.len() - 1));
        }
        number += repeats.len();
    }
    if lines.len() > MAX_LINES {
        lines.truncate(MAX_LINES);
        end = End::Cut;
    }
    match end {
        End::Outermost => {}
        End::Lost => lines
            .push("no caller found: the stack is damaged, or the code has no unwind table".into()),
        End::Cut => lines.push("further frames are left out".into()),
    }
    lines.iter().map(|line| format!("  {line}\n")).collect()
}

/// Unwinds the stack on a helper thread. If a slow or crafted ELF file keeps that thread busy past
/// the deadline, it is abandoned, and the frames found so far are returned.
fn walk_until(guest: &Inspector, thread: &ThreadState, deadline: Instant) -> (Vec<Frame>, End) {
    let (sender, receiver) = mpsc::channel();
    let mut modules = Modules::new(guest.clone());
    let thread = thread.clone();
    let walker = crate::spawn("verbring-unwind", move || {
        unwind::walk(&mut modules, &thread, |frame| drop(sender.send(frame)))
    });
    let mut frames = Vec::new();
    loop {
        match receiver.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
            Ok(frame) => frames.push(frame),
            Err(RecvTimeoutError::Timeout) => return (frames, End::Cut),
            Err(RecvTimeoutError::Disconnected) => {
                let end = walker.ok().and_then(|walker| walker.join().ok());
                return (frames, end.unwrap_or(End::Cut));
            }
        }
    }
}

/// The lines for one frame: one for each function that is inlined at its address, and then one for
/// the function that contains them.
fn describe(frame: &Frame, names: &Names) -> Vec<String> {
    let Some(location) = &frame.location else {
        return vec![format!("{:#x}, in no module", frame.address)];
    };
    let place = format!("{}+{:#x}", location.module.name, location.address);
    let functions = names.at(location);
    if functions.is_empty() {
        return vec![place];
    }
    let mut lines = Vec::new();
    for (index, Function { name, source }) in functions.iter().enumerate() {
        let name = name.as_deref().unwrap_or("?");
        let source = source.as_ref().map(|source| format!(" at {source}")).unwrap_or_default();
        let inlined = if index + 1 < functions.len() { " (inlined)" } else { "" };
        lines.push(format!("{place} in {name}{source}{inlined}"));
    }
    lines
}
