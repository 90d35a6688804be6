//! Child processes that cannot hang a test or outlive it.

use std::io::Write;
use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};
use std::{fs, thread};

use tempfile::NamedTempFile;
use wait_timeout::ChildExt;

use crate::TIME_LIMIT;

/// A child whose output is being collected. Dropping it kills the child.
pub struct Running {
    child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

/// How a child ended, and what it printed.
#[derive(Debug)]
pub struct Finished {
    /// The exit status.
    pub status: ExitStatus,
    /// Standard output.
    pub stdout: String,
    /// Standard error.
    pub stderr: String,
}

impl Running {
    /// Starts `command`.
    pub fn start(command: &mut Command) -> Self {
        let [stdout, stderr] = [(); 2].map(|()| NamedTempFile::new().expect("a temporary file"));
        let child = command
            .stdout(stdout.reopen().expect("the temporary file"))
            .stderr(stderr.reopen().expect("the temporary file"))
            .spawn()
            .unwrap_or_else(|error| panic!("{command:?}: {error}"));
        Self { child, stdout, stderr }
    }

    /// The child, for its process id or its standard input.
    pub fn child(&mut self) -> &mut Child {
        &mut self.child
    }

    /// What the child has written to standard output so far.
    pub fn stdout(&self) -> String {
        text(&self.stdout)
    }

    /// What the child has written to standard error so far.
    pub fn stderr(&self) -> String {
        text(&self.stderr)
    }

    /// Writes a line to the child's standard input, which must be piped.
    pub fn say(&mut self, line: &str) {
        let input = self.child.stdin.as_mut().expect("a piped standard input");
        // A child that has died is reported, with its output, by whatever waits for it next.
        let _ = input.write_all(format!("{line}\n").as_bytes());
    }

    /// Waits for a whole line that begins with `start`, and returns the rest of it.
    #[track_caller]
    pub fn wait_for_line(&mut self, start: &str) -> String {
        self.wait_until(start, |running| {
            let stdout = running.stdout();
            let rest = |line: &str| Some(line.strip_prefix(start)?.strip_suffix('\n')?.to_owned());
            stdout.split_inclusive('\n').find_map(rest)
        })
    }

    /// Waits until `look` finds `what`. Fails if the child ends first, or after [`TIME_LIMIT`].
    #[track_caller]
    pub fn wait_until<T>(&mut self, what: &str, mut look: impl FnMut(&Self) -> Option<T>) -> T {
        let start = Instant::now();
        loop {
            let status = self.child.try_wait().expect("the child's status");
            if let Some(found) = look(self) {
                return found;
            }
            if status.is_some() || start.elapsed() > TIME_LIMIT {
                let end = status.map_or("timed out".into(), |status| status.to_string());
                panic!("no {what:?}; {end}\n{}\n{}", self.stdout(), text(&self.stderr));
            }
            thread::sleep((start.elapsed() / 8).min(Duration::from_millis(50)));
        }
    }

    /// Waits for the end for at most `limit`, and returns whether it has come.
    pub fn ends_within(&mut self, limit: Duration) -> bool {
        self.child.wait_timeout(limit).expect("the child's status").is_some()
    }

    /// Waits for the end, and fails after [`TIME_LIMIT`].
    pub fn finish(self) -> Finished {
        self.finish_within(TIME_LIMIT)
    }

    /// Waits for the end, and fails after `limit`.
    pub fn finish_within(mut self, limit: Duration) -> Finished {
        let status = self.child.wait_timeout(limit).expect("the child's status");
        let (stdout, stderr) = (text(&self.stdout), text(&self.stderr));
        let status = status.unwrap_or_else(|| panic!("timed out:\n{stdout}\n{stderr}"));
        Finished { status, stdout, stderr }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Finished {
    /// Fails unless the child succeeded, and returns its standard output.
    #[track_caller]
    pub fn success(self) -> String {
        assert!(self.status.success(), "{}\n{}\n{}", self.status, self.stdout, self.stderr);
        self.stdout
    }
}

/// Runs `command` to its end, and fails after [`TIME_LIMIT`].
pub fn run(command: &mut Command) -> Finished {
    Running::start(command).finish()
}

/// The command `verbring run` on the adapter `$hca`, ready for more options and a program. It is a
/// macro because only the tests of the package `verbring` are told where that program is.
#[macro_export]
macro_rules! verbring_run {
    ($hca:expr) => {{
        let mut command = ::std::process::Command::new(env!("CARGO_BIN_EXE_verbring"));
        command.args(["run", "--hca", $hca]).env_remove("RUST_LOG");
        command
    }};
}

fn text(file: &NamedTempFile) -> String {
    String::from_utf8_lossy(&fs::read(file.path()).expect("the temporary file")).into_owned()
}
