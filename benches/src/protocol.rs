//! The line-based protocol with which the benchmark controls a subject. `c/workload.c` implements
//! it too, except for the jobs for ranks, for librdmacm and for peers that do more than poll.
//!
//! A job is `NAME MICROSECONDS [NUMBER...]`, and its reply is `ok [NUMBER...]`. A subject also says
//! `ok` once it has opened the device. It exits at the end of its input, or with a message if a
//! job fails.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

/// Requests outstanding on a busy queue pair.
pub const TX_DEPTH: u64 = 128;
/// Receives kept posted.
pub const RECEIVES: u64 = 512;
/// Messages that a rank sends before it waits for an acknowledgement.
pub const RANK_TX_DEPTH: u64 = 64;
/// The number of sends to a receiver that does not poll. It is below `RECEIVES`, because such a
/// receiver posts no further receives.
pub const LONE_SENDS: u64 = 400;
/// Frames outstanding, and receives kept posted for them. It is the size of DPDK's usual rings.
pub const FRAME_RING: u64 = 1024;
/// Completions asked for in one poll.
pub const POLL: usize = 32;

macro_rules! tasks {
    ($($(#[$doc:meta])* $word:literal => $name:ident $({ $($field:ident),* })?,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Task {
            $($(#[$doc])* $name $({ $($field: u64),* })?,)*
        }

        impl Task {
            fn to_words(self) -> (&'static str, Vec<u64>) {
                match self {
                    $(Self::$name $({ $($field),* })? => ($word, vec![$($($field),*)?]),)*
                }
            }

            fn from_words(word: &str, numbers: &[u64]) -> Option<Self> {
                match (word, numbers) {
                    $(($word, &[$($($field),*)?]) => Some(Self::$name $({ $($field),* })?),)*
                    _ => None,
                }
            }
        }
    };
}

tasks! {
    /// Keeps the send queues of `qps` queue pairs full of writes, `chain` to a call.
    "write" => Write { size, chain, qps },
    /// Writes 8 bytes at a time, and rings the doorbell after every post.
    "doorbell" => Doorbell,
    /// Writes 8 bytes at a time from each of `count` threads.
    "threads" => Threads { count },
    /// Does the copying of [`Task::Write`] with `memcpy`.
    "copy" => Copy { size },
    /// Times one write at a time, starting one every `period` microseconds unless that is zero.
    "latency" => Latency { period },
    /// Sends to a queue pair of its own, and receives there.
    "send" => Send,
    /// Adds connected queue pairs that stay idle.
    "idle" => Idle { count, depth },
    /// Replies with the LID and number of a new queue pair for another subject. Earlier ones stay
    /// connected, and idle.
    "address" => Address,
    /// Connects the queue pair from [`Task::Address`] to the given peer.
    "connect" => Connect { lid, qp },
    /// Keeps the send queue to the other subject full of sends.
    "stream" => Stream,
    /// Receives until the end of the other's stream.
    "sink" => Sink,
    /// Times round trips to the other subject.
    "ping" => Ping,
    /// Answers until the other's last ping.
    "pong" => Pong,
    /// Like [`Task::Pong`], but sleeps on a completion channel between pings.
    "doze" => Doze,
    /// Times [`LONE_SENDS`] sends, each until it completes.
    "lone" => Lone,
    /// Receives the sends of [`Task::Lone`], but does not poll until it sees the last one's data
    /// in its memory.
    "absent" => Absent,
    /// Repeatedly computes for `work` thousand steps, and then exchanges a message with the other
    /// subject. The subject for which `leads` is not zero decides when to stop.
    "swap" => Swap { work, leads },
    /// Polls a completion queue that stays empty.
    "wait" => Wait,
    /// Listens with librdmacm, and replies with the port.
    "listen" => Listen,
    /// Makes and connects a queue pair, like [`Task::Address`] and [`Task::Connect`], but through
    /// librdmacm and the listener at `port`. The listening subject itself is given port zero.
    "meet" => Meet { port },
    /// Connects to that listener and disconnects, again and again.
    "dial" => Dial,
    /// Accepts until the other's last connection.
    "pick-up" => PickUp,
    /// Makes a raw-packet queue pair with receives, and replies with its MAC address.
    "plug" => Plug,
    /// Makes a raw-packet queue pair that sends to the MAC address `address`.
    "aim" => Aim { address },
    /// Keeps its send queue full of frames.
    "frames" => Frames,
    /// Receives until the last of the other's frames.
    "frame-sink" => FrameSink,
    /// Becomes a rank, and replies with its LID and its queue pair for each rank.
    "join" => Join { rank, ranks, cores },
    /// Connects the queue pair for another rank.
    "link" => Link { peer, lid, qp },
    /// This task and the next three are given to all ranks at once.
    "bursts" => Bursts,
    "allreduce" => Allreduce,
    "all-to-all" => AllToAll,
    "halo" => Halo,
}

impl Task {
    /// The workload that most rows vary.
    pub const SMALL_WRITES: Self = Self::Write { size: 8, chain: 1, qps: 1 };

    pub fn lasting(self, duration: Duration) -> Job {
        Job { task: self, duration }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Job {
    pub task: Task,
    pub duration: Duration,
}

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (word, numbers) = self.task.to_words();
        write!(f, "{word} {}", self.duration.as_micros())?;
        numbers.iter().try_for_each(|number| write!(f, " {number}"))
    }
}

impl FromStr for Job {
    type Err = anyhow::Error;

    fn from_str(line: &str) -> Result<Self> {
        let (word, numbers) = split(line)?;
        let job = numbers.split_first().and_then(|(micros, rest)| {
            Some(Task::from_words(word, rest)?.lasting(Duration::from_micros(*micros)))
        });
        job.with_context(|| format!("{line:?} is no job"))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Reply(pub Vec<u64>);

impl fmt::Display for Reply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ok")?;
        self.0.iter().try_for_each(|number| write!(f, " {number}"))
    }
}

impl FromStr for Reply {
    type Err = anyhow::Error;

    fn from_str(line: &str) -> Result<Self> {
        let (word, numbers) = split(line)?;
        ensure!(word == "ok", "{line:?} is no reply");
        Ok(Self(numbers))
    }
}

fn split(line: &str) -> Result<(&str, Vec<u64>)> {
    let mut words = line.split_whitespace();
    let word = words.next().unwrap_or_default();
    let numbers: Result<_, _> = words.map(str::parse).collect();
    Ok((word, numbers.with_context(|| format!("{line:?} is not a word and numbers"))?))
}

/// The reply to a timed job. What the job does not measure is zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Outcome {
    pub operations: u64,
    pub elapsed: Duration,
    /// The median and the 99th percentile, in nanoseconds.
    pub latency: [u64; 2],
    /// The number of operations on the queue pair that completed the fewest.
    pub fewest: u64,
}

impl Outcome {
    pub fn new(operations: u64, elapsed: Duration) -> Self {
        Self { operations, elapsed, ..Self::default() }
    }
}

impl From<Outcome> for Reply {
    fn from(Outcome { operations, elapsed, latency: [p50, p99], fewest }: Outcome) -> Self {
        Self(vec![operations, elapsed.as_nanos() as u64, p50, p99, fewest])
    }
}

impl TryFrom<Reply> for Outcome {
    type Error = anyhow::Error;

    fn try_from(reply: Reply) -> Result<Self> {
        let [operations @ (1..), nanos @ (1..), p50, p99, fewest] = reply.0[..] else {
            bail!("\"{reply}\" reports no work");
        };
        Ok(Self { operations, elapsed: Duration::from_nanos(nanos), latency: [p50, p99], fewest })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn jobs_have_the_form_that_the_c_twin_reads() {
        for (task, line) in [
            (Task::Write { size: 4096, chain: 16, qps: 64 }, "write 30000 4096 16 64"),
            (Task::Connect { lid: 7, qp: 9 }, "connect 30000 7 9"),
            (Task::Ping, "ping 30000"),
        ] {
            let job = task.lasting(Duration::from_millis(30));
            assert_eq!(job.to_string(), line);
            assert_eq!(line.parse::<Job>().unwrap(), job);
        }
    }

    #[test]
    fn malformed_jobs_are_refused() {
        for line in ["", "ping", "ping 1 2", "write 1 8 1", "copy 1 -8", "jump 1"] {
            assert!(line.parse::<Job>().is_err(), "{line:?}");
        }
    }

    #[test]
    fn an_outcome_survives_its_line() {
        let elapsed = Duration::from_nanos(1234);
        let outcome = Outcome { operations: 5, elapsed, latency: [60, 70], fewest: 2 };
        let line = Reply::from(outcome).to_string();
        assert_eq!(line, "ok 5 1234 60 70 2");
        assert_eq!(Outcome::try_from(line.parse::<Reply>().unwrap()).unwrap(), outcome);
    }

    #[test]
    fn a_reply_without_work_is_no_outcome() {
        for line in ["ok", "ok 0 9 0 0 0", "ok 9 0 0 0 0", "ok 1 2 3", "no 1 2 3 4 5"] {
            assert!(line.parse::<Reply>().and_then(Outcome::try_from).is_err(), "{line:?}");
        }
    }
}
