//! Converts between Linux's signal numbers and those of gdb's protocol, which differ.

use gdbstub::common::Signal;

/// gdb's number for each of Linux's signals 1 to 32. It has none for `SIGSTKFLT`.
#[rustfmt::skip]
const FIRST_SIGNALS: [Signal; 32] = [
    Signal::SIGHUP, Signal::SIGINT, Signal::SIGQUIT, Signal::SIGILL,
    Signal::SIGTRAP, Signal::SIGABRT, Signal::SIGBUS, Signal::SIGFPE,
    Signal::SIGKILL, Signal::SIGUSR1, Signal::SIGSEGV, Signal::SIGUSR2,
    Signal::SIGPIPE, Signal::SIGALRM, Signal::SIGTERM, Signal::UNKNOWN,
    Signal::SIGCHLD, Signal::SIGCONT, Signal::SIGSTOP, Signal::SIGTSTP,
    Signal::SIGTTIN, Signal::SIGTTOU, Signal::SIGURG, Signal::SIGXCPU,
    Signal::SIGXFSZ, Signal::SIGVTALRM, Signal::SIGPROF, Signal::SIGWINCH,
    Signal::SIGIO, Signal::SIGPWR, Signal::SIGSYS, Signal::SIG32,
];

pub fn to_gdb(signal: i32) -> Signal {
    match signal {
        1..=32 => FIRST_SIGNALS[signal as usize - 1],
        33..=63 => Signal(Signal::SIG33.0 + (signal - 33) as u8),
        64 => Signal::SIG64,
        _ => Signal::UNKNOWN,
    }
}

pub fn from_gdb(signal: Signal) -> Option<i32> {
    (1..=64).find(|number| to_gdb(*number) == signal)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_signal_has_its_own_number_and_its_usual_name() {
        for number in 1..=64 {
            assert_eq!(from_gdb(to_gdb(number)), Some(number));
        }
        for signal in
            nix::sys::signal::Signal::iterator().filter(|it| *it as i32 != libc::SIGSTKFLT)
        {
            let described = to_gdb(signal as i32).to_string();
            assert_eq!(described.split(' ').next(), Some(signal.as_str()));
        }
    }
}
