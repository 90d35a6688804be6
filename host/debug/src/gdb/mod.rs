//! A server for gdb's remote protocol. A thread of its own talks to gdb, while the guest's threads
//! run or are stopped.

mod files;
mod registers;
mod signals;
mod socket;
mod target;
mod threads;

use std::error::Error;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;
use std::thread::JoinHandle;

use gdbstub::common::Signal;
use gdbstub::conn::Connection as _;
use gdbstub::stub::state_machine::{GdbStubStateMachine, GdbStubStateMachineInner, state};
use gdbstub::stub::{DisconnectReason, GdbStub, MultiThreadStopReason};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use verbring_vm::{Exit, Vm};

use self::socket::Connection;
pub use self::socket::{GdbAddress, GdbListener};
use self::target::{Debuggee, tid};
use self::threads::{Cause, News, Threads};
use crate::libraries::program_path;
use crate::text::hexadecimal;

/// The largest packet. gdb reads whole libraries through the connection in packets of this size.
const PACKET_LEN: usize = 128 << 10;
/// What gdb is told if the runner itself fails.
const RUNNER_FAILURE: Exit = Exit::Code(125);

type Stub = GdbStubStateMachine<'static, Debuggee, Connection>;
type RunningStub = GdbStubStateMachineInner<'static, state::Running, Debuggee, Connection>;
type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// A connection over which gdb controls a guest. It must outlive [`Vm::run`].
pub struct GdbSession {
    threads: Arc<Threads>,
    server: Option<JoinHandle<()>>,
}

impl GdbSession {
    /// Waits until gdb connects. The program that `vm` then runs stops before its first instruction.
    pub fn accept(listener: GdbListener, vm: &mut Vm) -> io::Result<Self> {
        let connection = listener.accept()?;
        let threads = Arc::new(Threads::new(vm.inspector())?);
        let debuggee = Debuggee::new(threads.clone());
        let server = crate::spawn("verbring-gdb", move || serve(connection, debuggee))?;
        vm.set_debugger(threads.clone());
        Ok(Self { threads, server: Some(server) })
    }

    /// Tells gdb how the program has ended.
    pub fn finish(self, exit: &Exit) {
        self.threads.finish(exit.clone());
    }
}

impl Drop for GdbSession {
    fn drop(&mut self) {
        self.threads.finish(RUNNER_FAILURE);
        if let Some(server) = self.server.take() {
            let _ = server.join();
        }
    }
}

/// The server's thread. However the session ends, it removes all breakpoints from the guest and
/// releases every stopped thread.
fn serve(connection: Connection, mut debuggee: Debuggee) {
    let reason = converse(connection, &mut debuggee);
    if let Err(error) = &reason {
        tracing::warn!("lost gdb, so the program runs on without it: {error}");
    }
    if debuggee.is_running {
        debuggee.threads.halt();
        wait_for_news(&debuggee.threads);
    }
    let is_killed = matches!(reason, Ok(DisconnectReason::Kill));
    debuggee.threads.detach(is_killed.then_some(libc::SIGKILL));
}

fn wait_for_news(threads: &Threads) -> News {
    loop {
        if let Some(news) = threads.take_news() {
            return news;
        }
        // A failed poll is harmless, because the loop just checks for news again.
        let _ = poll(&mut [PollFd::new(&threads.alarm, PollFlags::IN)], None);
    }
}

fn converse(connection: Connection, debuggee: &mut Debuggee) -> Result<DisconnectReason> {
    // Wait for the stop at the program's start, because gdb's first requests need a loaded program.
    if let News::Ended(_) = wait_for_news(&debuggee.threads) {
        return Ok(DisconnectReason::Disconnect);
    }
    debuggee.is_running = false;
    let stub = GdbStub::builder(connection).packet_buffer_size(PACKET_LEN).build()?;
    let mut stub = stub.run_state_machine(debuggee)?;
    let mut input = Vec::new().into_iter();
    loop {
        stub = match stub {
            Stub::Idle(mut idle) => match input.next() {
                Some(byte) => idle.incoming_data(debuggee, byte)?,
                None => {
                    input = idle.borrow_conn().receive()?.into_iter();
                    idle.into()
                }
            },
            Stub::Running(mut running) => {
                if let Some(byte) = input.next() {
                    running.incoming_data(debuggee, byte)?
                } else if let Some(news) = debuggee.threads.take_news() {
                    report(running, debuggee, news)?
                } else {
                    input = wait_for_input(running.borrow_conn(), &debuggee.threads)?.into_iter();
                    running.into()
                }
            }
            Stub::CtrlCInterrupt(interrupted) => {
                debuggee.threads.halt();
                interrupted.interrupt_handled(debuggee, None::<MultiThreadStopReason<u64>>)?
            }
            Stub::Disconnected(mut ended) => {
                if ended.get_reason() == DisconnectReason::Kill {
                    // gdb waits for this answer, which `gdbstub` gives only in extended mode.
                    let _ = ended.borrow_conn().send_packet("OK");
                }
                return Ok(ended.get_reason());
            }
        };
    }
}

/// Waits while the guest runs, and returns the next bytes from gdb. It returns no bytes if the
/// guest may have stopped or ended first.
fn wait_for_input(connection: &mut Connection, threads: &Threads) -> io::Result<Vec<u8>> {
    connection.flush()?;
    let mut awaited =
        [PollFd::new(connection, PollFlags::IN), PollFd::new(&threads.alarm, PollFlags::IN)];
    retry_on_intr(|| poll(&mut awaited, None))?;
    if awaited[0].revents().is_empty() { Ok(Vec::new()) } else { connection.receive() }
}

fn report(running: RunningStub, debuggee: &mut Debuggee, news: News) -> Result<Stub> {
    debuggee.is_running = false;
    let stop =
        |thread, signal| MultiThreadStopReason::SignalWithThread { tid: tid(thread), signal };
    let reason = match news {
        News::Stopped(thread, Cause::NewProgram) => return report_exec(running, debuggee, thread),
        News::Stopped(thread, Cause::Breakpoint) => MultiThreadStopReason::SwBreak(tid(thread)),
        News::Stopped(thread, Cause::Step) => stop(thread, Signal::SIGTRAP),
        News::Stopped(thread, Cause::Interrupt) => stop(thread, Signal::SIGINT),
        News::Stopped(thread, Cause::Signal(signal)) => stop(thread, signals::to_gdb(signal)),
        News::Ended(Exit::Code(code)) => MultiThreadStopReason::Exited(code as u8),
        News::Ended(exit) => {
            MultiThreadStopReason::Terminated(signals::to_gdb(exit.signal().unwrap_or(0)))
        }
    };
    Ok(running.report_stop(debuggee, reason)?)
}

/// Tells gdb of an `exec`, so that it loads the new program and sets its breakpoints there.
///
/// `gdbstub` has no stop reason for an `exec`. So this reports an ordinary stop to it, to advance
/// its state machine, discards the packet that it writes, and sends the `exec` packet instead.
fn report_exec(mut running: RunningStub, debuggee: &mut Debuggee, thread: i32) -> Result<Stub> {
    debuggee.breakpoints.clear();
    running.borrow_conn().is_muted = true;
    let plain =
        MultiThreadStopReason::SignalWithThread { tid: tid(thread), signal: Signal::SIGTRAP };
    let mut stub = running.report_stop(debuggee, plain)?;
    if let Stub::Idle(idle) = &mut stub {
        let path = program_path(&debuggee.threads.guest).unwrap_or_default();
        let path = hexadecimal(path.as_os_str().as_bytes());
        idle.borrow_conn().is_muted = false;
        idle.borrow_conn().send_packet(&format!("T05exec:{path};thread:p1.{thread:x};"))?;
    }
    Ok(stub)
}
