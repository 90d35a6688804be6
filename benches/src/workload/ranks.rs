//! The traffic of an MPI program, among several subjects.
//!
//! Every rank makes the same number of steps. Rank 0 watches the clock, chooses the step at which
//! to stop, and puts it in the header of its messages. The other ranks pass it on in theirs. The
//! step is far enough ahead for every rank to learn of it before getting there.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::mesh::Mesh;
use crate::protocol::{Outcome, RANK_TX_DEPTH};
use crate::verbs::Verbs;

/// The words that an all-to-all sends to every other rank: 1 KiB.
const BLOCK: u64 = 128;
/// The words that a halo exchange sends to each neighbour: 2 KiB.
const HALO: u64 = 256;

pub struct Rank<V: Verbs> {
    pub mesh: Mesh<V>,
    step: u64,
}

/// The expected content of one word of a message. It depends on the step, the sender, the receiver
/// and the word's index, so that misplaced or stale data fails the check.
fn word(step: u64, from: u64, to: u64, index: u64) -> u64 {
    (step << 24 | from << 18 | to << 12 | index).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

impl<V: Verbs> Rank<V> {
    pub fn new(verbs: V, rank: u64, ranks: u64, yields: bool) -> Result<Self> {
        ensure!(ranks > 1 && ranks.is_power_of_two() && rank < ranks, "no rank {rank} of {ranks}");
        let mesh = Mesh::new(verbs, rank, ranks, HALO, yields)?;
        Ok(Self { mesh, step: 0 })
    }

    /// In each step, sends `RANK_TX_DEPTH` one-word messages to the right neighbour and receives as
    /// many from the left. An empty message acknowledges each such burst.
    pub fn bursts(&mut self, duration: Duration) -> Result<Outcome> {
        let [left, right] = self.neighbours();
        let outcome = self.repeat(duration, |this| {
            (0..RANK_TX_DEPTH).try_for_each(|index| this.send(right, index, 1))?;
            (0..RANK_TX_DEPTH).try_for_each(|index| this.receive(left, index, 1))?;
            this.send(left, 0, 0)?;
            this.receive(right, 0, 0)
        })?;
        Ok(Outcome::new(outcome.operations * RANK_TX_DEPTH * self.mesh.ranks(), outcome.elapsed))
    }

    /// Sums one word of every rank, by recursive doubling.
    pub fn allreduce(&mut self, duration: Duration) -> Result<Outcome> {
        let rank = self.mesh.rank;
        let ranks = self.mesh.ranks();
        self.repeat(duration, |Self { mesh, step }| {
            let share = |rank| word(*step, rank, 0, 0);
            let mut sum = share(rank);
            for partner in (0..ranks.ilog2()).map(|bit| rank ^ 1 << bit) {
                mesh.send(partner, 1, |_| sum)?;
                mesh.receive(partner, 1, |_, other| sum = sum.wrapping_add(other))?;
            }
            let expected = (0..ranks).map(share).fold(0, u64::wrapping_add);
            ensure!(sum == expected, "the sum of step {step} is {sum:#x}, not {expected:#x}");
            Ok(())
        })
    }

    pub fn all_to_all(&mut self, duration: Duration) -> Result<Outcome> {
        let ranks = self.mesh.ranks();
        let peers = Vec::from_iter((1..ranks).map(|by| (self.mesh.rank + by) % ranks));
        self.exchange(duration, &peers, BLOCK)
    }

    pub fn halo(&mut self, duration: Duration) -> Result<Outcome> {
        self.exchange(duration, &self.neighbours(), HALO)
    }

    fn exchange(&mut self, duration: Duration, peers: &[u64], len: u64) -> Result<Outcome> {
        self.repeat(duration, |this| {
            peers.iter().try_for_each(|peer| this.send(*peer, 0, len))?;
            peers.iter().try_for_each(|peer| this.receive(*peer, 0, len))
        })
    }

    fn neighbours(&self) -> [u64; 2] {
        let ranks = self.mesh.ranks();
        [(self.mesh.rank + ranks - 1) % ranks, (self.mesh.rank + 1) % ranks]
    }

    fn send(&mut self, to: u64, first: u64, len: u64) -> Result<()> {
        let step = self.step;
        let rank = self.mesh.rank;
        self.mesh.send(to, len, |index| word(step, rank, to, first + index))
    }

    fn receive(&mut self, from: u64, first: u64, len: u64) -> Result<()> {
        let step = self.step;
        let rank = self.mesh.rank;
        let mut intact = true;
        self.mesh.receive(from, len, |index, found| {
            intact &= found == word(step, from, rank, first + index);
        })?;
        ensure!(intact, "the message of step {step} from rank {from} did not arrive as sent");
        Ok(())
    }

    /// Repeats `step` for about `duration`. The first step is not timed, because it includes the
    /// wait for the other ranks to start.
    fn repeat(
        &mut self,
        duration: Duration,
        step: impl Fn(&mut Self) -> Result<()>,
    ) -> Result<Outcome> {
        let advance = |this: &mut Self| step(this).map(|()| this.step += 1);
        self.mesh.header = u64::MAX;
        advance(self)?;
        let first = self.step;
        let start = Instant::now();
        while self.step < self.mesh.header {
            if self.mesh.rank == 0 && start.elapsed() >= duration {
                self.mesh.header = self.mesh.header.min(self.step + self.mesh.ranks());
            }
            advance(self)?;
        }
        let outcome = Outcome::new(self.step - first, start.elapsed());
        self.mesh.flush().map(|()| outcome)
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;
    use crate::verbs::Native;

    type Job = fn(&mut Rank<Native>, Duration) -> Result<Outcome>;

    fn connected(count: u64) -> Vec<Rank<Native>> {
        let new = |rank| Rank::new(Native::open().unwrap(), rank, count, true).unwrap();
        let mut ranks = Vec::from_iter((0..count).map(new));
        let addresses = Vec::from_iter(ranks.iter().map(|rank| rank.mesh.address()));
        for (own, rank) in ranks.iter_mut().enumerate() {
            for (peer, address) in addresses.iter().enumerate().filter(|(peer, _)| *peer != own) {
                rank.mesh.connect(peer as u64, address[0] as u16, address[1 + own] as u32).unwrap();
            }
        }
        ranks
    }

    #[test]
    fn all_ranks_stop_after_the_same_step() {
        let jobs: [Job; 4] = [Rank::bursts, Rank::allreduce, Rank::all_to_all, Rank::halo];
        for count in [2, 8] {
            let mut ranks = connected(count);
            for job in jobs {
                let done = thread::scope(|scope| {
                    let threads = ranks.iter_mut().map(|rank| {
                        scope.spawn(move || job(rank, Duration::ZERO).unwrap().operations)
                    });
                    Vec::from_iter(Vec::from_iter(threads).into_iter().map(|t| t.join().unwrap()))
                });
                assert!(done[0] >= count && done.iter().all(|n| *n == done[0]), "{done:?}");
            }
        }
    }

    #[test]
    fn a_message_of_another_step_or_length_fails_the_check() {
        let [mut a, mut b] = connected(2).try_into().ok().unwrap();
        for (step, len, passes) in [(0, 2, true), (1, 2, false), (0, 1, false)] {
            a.step = step;
            a.send(1, 0, len).unwrap();
            assert_eq!(b.receive(0, 0, 2).is_ok(), passes);
        }
    }
}
