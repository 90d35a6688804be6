//! The guest's signal actions.

mod delivery;
mod frame;
pub mod host;

use libc::{SIGCHLD, SIGCONT, SIGKILL, SIGSTOP, SIGTSTP, SIGTTIN, SIGTTOU, SIGURG, SIGWINCH};
use parking_lot::Mutex;

pub use self::delivery::ThreadSignals;
pub use self::frame::{AltStack, FRAME_SPACE};
pub use self::host::{Action, die_by};
use self::host::{Disposition, Saved};

/// The runner interrupts guest threads with this, so the guest can neither block nor ignore it
/// on the host. Linux itself never sends it.
pub const KICK: i32 = libc::SIGSTKFLT;
/// The host's C library takes this signal over when it starts its first thread.
const SETXID: i32 = 33;

pub const fn bit(signal: i32) -> u64 {
    1 << (signal - 1)
}

/// The host's mask for a thread with this guest mask.
pub fn host_mask(mask: u64) -> u64 {
    mask & !bit(KICK)
}

fn ends_by_default(signal: i32) -> bool {
    ![SIGCHLD, SIGCONT, SIGURG, SIGWINCH, SIGSTOP, SIGTSTP, SIGTTIN, SIGTTOU].contains(&signal)
}

/// Whether the signal's default action includes a core file.
pub fn dumps_core(signal: i32) -> bool {
    use libc::{
        SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGQUIT, SIGSEGV, SIGSYS, SIGTRAP, SIGXCPU, SIGXFSZ,
    };
    [SIGQUIT, SIGILL, SIGTRAP, SIGABRT, SIGBUS, SIGFPE, SIGSEGV, SIGXCPU, SIGXFSZ, SIGSYS]
        .contains(&signal)
}

pub struct Actions(Mutex<[Action; 64]>);

impl Actions {
    /// Takes over the process's signals, as `exec` would leave them.
    pub fn inherit(saved: &Saved) -> Self {
        let actions = Self(Mutex::new([Action::default(); 64]));
        for signal in (1..=64).filter(|signal| ![SIGKILL, SIGSTOP].contains(signal)) {
            let handler =
                if saved.inherited_ignore(signal) { libc::SIG_IGN } else { libc::SIG_DFL };
            actions.swap(signal, Some(Action { handler, ..Action::default() }));
        }
        actions
    }

    /// Returns the action for `signal`, from 1 to 64, and installs `new` if given.
    pub fn swap(&self, signal: i32, new: Option<Action>) -> Action {
        let slot = &mut self.0.lock()[signal as usize - 1];
        let old = *slot;
        if let Some(new) = new {
            *slot = new;
            mirror(signal, &new);
        }
        old
    }

    /// Gives every caught signal its default action, as `exec` does.
    pub fn drop_handlers(&self) {
        for (signal, action) in (1..).zip(self.0.lock().iter_mut()) {
            let ignored = action.handler == libc::SIG_IGN;
            if action.handler != libc::SIG_DFL || action.flags != 0 {
                let handler = if ignored { libc::SIG_IGN } else { libc::SIG_DFL };
                *action = Action { handler, ..Action::default() };
                mirror(signal, action);
            }
        }
    }

    /// Installs the guest's action for [`SETXID`] again, after a host thread has been started.
    pub fn reassert(&self) {
        mirror(SETXID, &self.0.lock()[SETXID as usize - 1]);
    }
}

/// Gives the host the disposition that the guest's `action` needs. A signal that ends the program by
/// default is caught too, so that the runner can shut its devices down first.
fn mirror(signal: i32, action: &Action) {
    let disposition = match action.handler {
        _ if signal == KICK => Disposition::Catch,
        libc::SIG_IGN => Disposition::Ignore,
        libc::SIG_DFL if !ends_by_default(signal) => Disposition::Default,
        _ => Disposition::Catch,
    };
    // With the guest's SA_RESTART, the host kernel decides which calls restart.
    let shared = (libc::SA_RESTART | libc::SA_NOCLDSTOP | libc::SA_NOCLDWAIT) as u64;
    host::set_disposition(signal, disposition, action.flags & shared);
}
