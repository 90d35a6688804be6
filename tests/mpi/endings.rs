//! However a job is cut short, it ends and leaves nothing behind.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use verbring_testing::{Finished, Running, TIME_LIMIT};

use crate::job::{Job, processes, program};
use crate::mpirun::{OPENIB, UCX};

/// What the ranks have that could outlive them.
#[derive(Debug, Default, PartialEq)]
struct Belongings {
    processes: BTreeSet<u32>,
    /// By inode.
    sockets: BTreeSet<String>,
    shared_files: BTreeSet<PathBuf>,
}

impl Belongings {
    fn of(processes: &[u32]) -> Self {
        let mut all = Self::default();
        for process in processes {
            all.processes.insert(*process);
            let descriptors = fs::read_dir(format!("/proc/{process}/fd")).unwrap().flatten();
            all.sockets.extend(descriptors.filter_map(|entry| {
                let target = fs::read_link(entry.path()).ok()?;
                Some(target.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.to_owned())
            }));
            for line in fs::read_to_string(format!("/proc/{process}/maps")).unwrap().lines() {
                if let [_, "rw-s" | "r--s", _, _, _, path] =
                    line.split_whitespace().collect::<Vec<_>>()[..]
                {
                    all.shared_files.insert(path.into());
                }
            }
        }
        all.retain_existing();
        all
    }

    fn retain_existing(&mut self) {
        // A zombie has no `exe`. Whoever adopted it may never collect it.
        self.processes.retain(|process| Path::new(&format!("/proc/{process}/exe")).exists());
        let tables = [("unix", 6), ("tcp", 9)].map(|(name, inode_column)| {
            (fs::read_to_string(Path::new("/proc/net").join(name)).unwrap(), inode_column)
        });
        self.sockets.retain(|inode| {
            tables.iter().any(|(table, column)| {
                table.lines().any(|line| line.split_whitespace().nth(*column) == Some(inode))
            })
        });
        self.shared_files.retain(|path| path.exists());
    }
}

fn pid(process: u32) -> Pid {
    Pid::from_raw(process as i32).unwrap()
}

/// Starts endless traffic, and calls `cut` with the ids of `mpirun` and the ranks.
fn cut_short(options: &str, cut: impl FnOnce(&Job, u32, &[u32])) -> Option<Finished> {
    let job = Job::new(3)?;
    let mut command = job.command(options, &program("endless"));
    let mut running = Running::start(command.arg("abort").process_group(0));
    let ranks = processes(&mut running);
    let mut left = Belongings::of(&ranks);
    assert!(left.processes.len() == job.ranks && left.sockets.len() >= 2 * job.ranks, "{left:?}");

    cut(&job, running.child().id(), &ranks);
    let (end, start) = (running.finish(), Instant::now());
    assert!(!end.status.success() && !end.stderr.contains("time limit"), "{end:#?}");
    while left != Belongings::default() {
        assert!(start.elapsed() < TIME_LIMIT, "{left:?}");
        sleep(Duration::from_millis(20));
        left.retain_existing();
    }
    Some(end)
}

#[test]
fn ctrl_c() {
    // A terminal signals the whole foreground group.
    cut_short(OPENIB, |_, mpirun, _| kill_process_group(pid(mpirun), Signal::INT).unwrap());
}

#[test]
fn mpi_abort() {
    let end =
        cut_short(OPENIB, |job, _, _| drop(File::create(job.folder().join("abort")).unwrap()));
    end.inspect(|end| assert_eq!(end.status.code(), Some(42), "{end:#?}"));
}

#[test]
fn a_killed_rank() {
    cut_short(OPENIB, |_, _, ranks| kill_process(pid(ranks[1]), Signal::KILL).unwrap());
}

#[test]
fn a_killed_rank_under_ucx() {
    cut_short(UCX, |_, _, ranks| kill_process(pid(ranks[1]), Signal::KILL).unwrap());
}
