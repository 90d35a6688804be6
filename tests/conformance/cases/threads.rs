//! Any verb from any thread.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use verbring_fixture::{End, Receive, Rig, Setup, Wr, wait_for};
use verbring_guest::Errno;
use verbring_guest::verbs::wc_status::SUCCESS;

cases![
    lists_from_several_threads_stay_unbroken,
    several_pollers_get_each_completion_once,
    threads_share_the_slots_of_a_short_queue,
    control_verbs_run_beside_traffic,
];

const THREADS: u64 = 4;

/// Runs `job` on several threads, each with its number, and joins what they return.
fn on_threads(job: impl Fn(u64) -> Vec<u64> + Sync) -> Vec<u64> {
    thread::scope(|scope| {
        let job = &job;
        let threads: Vec<_> = (0..THREADS).map(|own| scope.spawn(move || job(own))).collect();
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    })
}

fn deep() -> Setup {
    Setup { depth: 1024, cq_entries: 1024, ..Setup::default() }
}

fn lists_from_several_threads_stay_unbroken(rig: &Rig) {
    // Longer than one batch of the host's.
    const LIST: u64 = 40;
    const LISTS: u64 = 6;
    let (a, b) = rig.pair_with(deep());
    let mut posted = on_threads(|own| {
        let ids = own * LISTS * LIST..(own + 1) * LISTS * LIST;
        for first in ids.clone().step_by(LIST as usize) {
            b.receive_all((first..first + LIST).map(|id| Receive::new(id, [])));
            a.post((first..first + LIST).map(|id| Wr::send(id, [])));
        }
        ids.collect()
    });
    posted.sort_unstable();
    for queue in [&a.sends, &b.receives] {
        let mut firsts = Vec::new();
        for _ in 0..THREADS * LISTS {
            let first = queue.take().wr_id;
            queue.expect_all(first + 1..first + LIST, SUCCESS);
            firsts.push(first);
        }
        // Stable, so each thread's lists must have been in order already.
        firsts.sort_by_key(|first| first / (LISTS * LIST));
        assert_eq!(firsts, Vec::from_iter(posted.iter().copied().step_by(LIST as usize)));
    }
}

fn several_pollers_get_each_completion_once(rig: &Rig) {
    const EACH: u64 = 250;
    let (a, b) = rig.pair_with(deep());
    let mut seen = on_threads(|own| {
        let ids = own * EACH..(own + 1) * EACH;
        a.post(ids.map(|id| Wr::write(id, [a.slot(0)], b.slot(0))));
        (0..EACH).map(|_| a.sends.take().wr_id).collect()
    });
    seen.sort_unstable();
    assert_eq!(seen, Vec::from_iter(0..THREADS * EACH));
    a.expect_no_completion();
}

fn threads_share_the_slots_of_a_short_queue(rig: &Rig) {
    const EACH: u64 = 100;
    let (a, b) = rig.pair_with(Setup { depth: 3, cq_entries: 16, ..Setup::default() });
    let polled = AtomicU64::new(0);
    let mut seen = on_threads(|own| {
        let (mut ids, mut seen) = (own * EACH..(own + 1) * EACH, Vec::new());
        wait_for("every completion", || {
            if !ids.is_empty() {
                match a.try_post([Wr::fetch_add(ids.start, a.slot(ids.start), b.slot(0), 1)]) {
                    Ok(()) => ids.start += 1,
                    Err(refusal) => assert_eq!(refusal, (0, Errno::ENOMEM)),
                }
            }
            if let Some(wc) = a.sends.poll().unwrap() {
                assert_eq!(wc.status, SUCCESS);
                seen.push(wc.wr_id);
                polled.fetch_add(1, Relaxed);
            }
            (polled.load(Relaxed) == THREADS * EACH).then_some(())
        });
        seen
    });
    seen.sort_unstable();
    assert_eq!(seen, Vec::from_iter(0..THREADS * EACH));
    assert_eq!(b.slot(0).word(), THREADS * EACH);
}

fn control_verbs_run_beside_traffic(rig: &Rig) {
    let (a, b) = rig.pair();
    thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| {
                for _ in 0..10 {
                    let (_region, c, d) = (a.register(0..8, 0), a.sibling(), b.sibling());
                    End::join(&c, &d);
                    assert_eq!(a.qp.query().unwrap().dest_qp_num, b.qp.number());
                }
            });
        }
        for id in 0..200 {
            let sent = a.at(0..500).fill(id);
            b.receive(id, [b.at(0..500)]);
            a.post([Wr::send(id, [a.at(0..500)])]);
            a.sends.expect(id, SUCCESS);
            b.receives.expect(id, SUCCESS);
            b.at(0..500).expect(&sent);
        }
    });
}
