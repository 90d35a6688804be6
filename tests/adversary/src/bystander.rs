//! Another guest on the fabric, which offers the attacker one queue pair and one region.

use verbring_abi::verbs::wc_status::SUCCESS;
use verbring_fixture::{End, Guest, Receive, Rig, Setup, Wr, pattern};
use verbring_guest::Transport;
use verbring_soft_hca::SoftHca;

pub const LEN: usize = 4096;

pub struct Bystander {
    pub exposed: End,
    /// Connected to each other, with their memory on either side of the exposed end's.
    pub private: [End; 2],
}

impl Bystander {
    pub fn new() -> Self {
        let (guest, _) = Guest::in_process(SoftHca::new().unwrap(), 1, Transport::Exit);
        let (rig, setup) = (Rig::within(guest), Setup { memory: LEN, ..Setup::default() });
        let ((before, exposed), (after, _)) = (rig.unconnected(setup), rig.unconnected(setup));
        End::join(&before, &after);
        for (seed, end) in (0..).zip([&before, &after]) {
            end.at(0..LEN).fill(seed);
            end.receive(seed, [end.at(0..LEN)]);
        }
        exposed.initialise();
        exposed.receive_all((0..8).map(|id| Receive::new(id, [exposed.at(0..LEN / 2)])));
        Self { exposed, private: [before, after] }
    }

    pub fn expect_unharmed(&self) {
        let [a, b] = &self.private;
        assert_eq!([a.receives.poll(), b.receives.poll()], [Ok(None); 2]);
        a.at(0..LEN).expect(&pattern(0, LEN));
        b.at(0..LEN).expect(&pattern(1, LEN));
        a.post([Wr::send(7, [a.slot(0)])]);
        a.sends.expect(7, SUCCESS);
        b.receives.expect(1, SUCCESS);
    }
}
