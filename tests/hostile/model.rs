//! Random posts, polls and state changes, against a model of what a queue pair owes its program.

use std::collections::VecDeque;

use verbring_fixture::{Completions, End, Guest, Receive, Rig, Setup, Wr};
use verbring_guest::verbs::qp_state::{ERR, RESET};
use verbring_guest::verbs::wc_status::{SUCCESS, WR_FLUSH_ERR};
use verbring_guest::{Errno, Transport};
use verbring_testing::{seeded_inputs, with_time_limit};

const DEPTH: u32 = 4;

#[derive(Clone, Copy)]
struct Request {
    id: u64,
    signalled: bool,
    needs_receive: bool,
}

#[derive(Default)]
struct Queue {
    waiting: VecDeque<Request>,
    /// With their statuses. They keep their places until a completion is polled.
    finished: VecDeque<(Request, u32)>,
}

impl Queue {
    fn post(&mut self, request: Request, depth: u32) -> Result<(), (usize, Errno)> {
        let has_room = self.waiting.len() + self.finished.len() < depth as usize;
        has_room.then(|| self.waiting.push_back(request)).ok_or((0, Errno::ENOMEM))
    }

    fn finish(&mut self, status: u32) -> Option<()> {
        self.waiting.pop_front().map(|request| self.finished.push_back((request, status)))
    }

    /// Expects the next completion, or that there is none.
    fn poll(&mut self, real: &Completions) {
        let shows = |(request, status): &(Request, u32)| request.signalled || *status != SUCCESS;
        match self.finished.iter().position(shows) {
            Some(place) => {
                let (request, status) = self.finished.drain(..=place).next_back().unwrap();
                real.expect(request.id, status);
            }
            None => assert_eq!(real.poll(), Ok(None)),
        }
    }
}

/// One end's send queue and the other's receive queue.
#[derive(Default)]
struct Model {
    sends: Queue,
    receives: Queue,
    failed: bool,
}

impl Model {
    fn run(&mut self) {
        while self.failed && self.sends.finish(WR_FLUSH_ERR).is_some() {}
        while self.failed && self.receives.finish(WR_FLUSH_ERR).is_some() {}
        while let Some(request) = self.sends.waiting.front()
            && (!request.needs_receive || self.receives.finish(SUCCESS).is_some())
        {
            self.sends.finish(SUCCESS);
        }
    }

    /// Waits until the adapter has done what the model has, which it may do late but never early.
    fn catch_up(&mut self, a: &End, b: &End) {
        while self.receives.finished.front().is_some() {
            self.receives.poll(&b.receives);
        }
        self.sends.poll(&a.sends);
    }
}

fn play(rig: &Rig, steps: &[u8]) {
    let (a, b) = rig.pair_with(Setup { depth: DEPTH, ..Setup::default() });
    let mut model = Model::default();
    for (id, step) in (0..).zip(steps) {
        let (signalled, needs_receive) = (step & 0x10 != 0 || id % 3 == 0, step & 0x20 != 0);
        match step % 16 {
            0..5 => {
                let wr =
                    if needs_receive { Wr::send(id, []) } else { Wr::write(id, [], b.slot(0)) };
                let posted = a.try_post([if signalled { wr } else { wr.unsignalled() }]);
                let request = Request { id, signalled, needs_receive };
                assert_eq!(posted, model.sends.post(request, a.qp.cap().max_send_wr));
            }
            5..8 => {
                let request = Request { id, signalled: true, needs_receive };
                assert_eq!(
                    b.try_receive([Receive::new(id, [])]),
                    model.receives.post(request, DEPTH)
                );
            }
            8..12 => model.sends.poll(&a.sends),
            12..15 => model.receives.poll(&b.receives),
            // A retry may be pending, so only with nothing finished is it certain what gets flushed.
            _ if *step < 0x80 => {
                model.catch_up(&a, &b);
                if model.sends.finished.is_empty() {
                    [&a, &b].iter().for_each(|end| end.enter(ERR));
                    model.failed = true;
                }
            }
            _ => {
                [&a, &b].iter().for_each(|end| end.enter(RESET));
                End::join(&a, &b);
                model = Model::default();
            }
        }
        model.run();
    }
}

#[test]
fn queues_behave_as_the_model_says() {
    with_time_limit(|| {
        for transport in [Transport::Ring, Transport::Exit] {
            let guest = || Guest::soft(1, transport).0;
            for rig in [Rig::within(guest()), Rig::between(guest(), guest())] {
                seeded_inputs(40, 300, |steps| play(&rig, steps));
            }
        }
    });
}
