//! A sampling profiler. `perf` can sample a guest's addresses, but cannot resolve them to
//! functions.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::time::{ClockId, clock_gettime};
use verbring_vm::Vm;
use verbring_vm::debug::{Debugger, Event, Resume, ThreadState};

use crate::modules::{Location, Modules};
use crate::symbols::Names;
use crate::unwind;

/// The processor time between two samples of a thread. Linux rounds it up to a timer tick.
const PERIOD: Duration = Duration::from_millis(4);
const NAMING_LIMIT: Duration = Duration::from_secs(60);

/// Samples the stack of each guest thread, at intervals of that thread's processor time.
pub struct Profiler(Mutex<Samples>);

struct Samples {
    modules: Modules,
    threads: HashMap<i32, Sampled>,
    /// Each distinct stack, innermost frame first, with the time that was spent in it.
    stacks: HashMap<Vec<Option<(usize, u64)>>, Duration>,
    locations: HashMap<(usize, u64), Location>,
}

struct Sampled {
    _timer: Box<dyn Send>,
    /// The thread's processor time at the end of its last sample.
    last: Duration,
}

fn thread_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

impl Profiler {
    /// Profiles the program that `vm` is going to run. The profiler uses the VM's debugger hook, so
    /// no debugger can be attached as well.
    pub fn attach(vm: &mut Vm) -> Arc<Self> {
        let profiler = Arc::new(Self(Mutex::new(Samples {
            modules: Modules::new(vm.inspector()),
            threads: HashMap::new(),
            stacks: HashMap::new(),
            locations: HashMap::new(),
        })));
        vm.set_debugger(profiler.clone());
        profiler
    }

    /// The profile in the format that flame graph tools read. Each stack has one line, and those
    /// with the most time come first. A line lists the functions, outermost first and separated by
    /// `;`, and then the time in microseconds.
    pub fn folded_stacks(&self) -> String {
        let samples = self.0.lock();
        let names = Names::find(samples.locations.values(), Instant::now() + NAMING_LIMIT);
        let mut times = BTreeMap::<String, Duration>::new();
        for (stack, time) in &samples.stacks {
            let mut functions = Vec::new();
            for key in stack.iter().rev() {
                functions.extend(function_names(key.map(|key| &samples.locations[&key]), &names));
            }
            if functions.is_empty() {
                functions.push("[unsampled]".into());
            }
            *times.entry(functions.join(";")).or_default() += *time;
        }
        let mut lines = Vec::from_iter(times);
        lines.sort_by_key(|(_, time)| std::cmp::Reverse(*time));
        lines.iter().map(|(stack, time)| format!("{stack} {}\n", time.as_micros())).collect()
    }
}

/// The functions at a location, outermost first. If none has a name, it returns the module's
/// name in brackets.
fn function_names(location: Option<&Location>, names: &Names) -> Vec<String> {
    let Some(location) = location else { return vec!["[unknown]".into()] };
    let named = names.at(location).iter().rev().filter_map(|function| function.name.clone());
    let mut functions = Vec::from_iter(named);
    if functions.is_empty() {
        functions.push(format!("[{}]", location.module.name));
    }
    functions.iter().map(|name| name.replace(';', ",")).collect()
}

impl Samples {
    fn start(&mut self, thread: i32) {
        match self.modules.guest.interrupt_every(PERIOD) {
            Ok(timer) => {
                self.threads
                    .insert(thread, Sampled { _timer: Box::new(timer), last: thread_time() });
            }
            Err(error) => tracing::warn!("cannot profile thread {thread}: {error}"),
        }
    }

    /// Charges the thread's time since its last sample to the stack that it has now.
    fn take(&mut self, thread: &ThreadState) {
        let Some(sampled) = self.threads.get_mut(&thread.id) else { return };
        let time = thread_time().saturating_sub(sampled.last);
        let mut stack = Vec::new();
        unwind::walk(&mut self.modules, thread, |frame| {
            stack.push(frame.location.as_ref().map(Location::key));
            self.locations.extend(frame.location.map(|location| (location.key(), location)));
        });
        *self.stacks.entry(stack).or_default() += time;
        sampled.last = thread_time();
    }

    /// Charges the thread's time since its last sample to the empty stack, which is shown as
    /// `[unsampled]`. For a short-lived thread that may be all of its time.
    fn end(&mut self, thread: i32) {
        if let Some(sampled) = self.threads.remove(&thread) {
            *self.stacks.entry(Vec::new()).or_default() +=
                thread_time().saturating_sub(sampled.last);
        }
    }
}

impl Debugger for Profiler {
    fn on_event(&self, thread: &mut ThreadState, event: Event) -> Resume {
        match event {
            Event::ProgramStart | Event::ThreadStart => self.0.lock().start(thread.id),
            Event::Interrupt => self.0.lock().take(thread),
            Event::ThreadEnd | Event::ProgramEnd => self.0.lock().end(thread.id),
            Event::Step | Event::Signal(_) | Event::Fault(_) => {}
        }
        Resume::undisturbed(event)
    }
}
