//! Binding memory windows of both types, and what they then allow.

use verbring_fixture::{ALL_RIGHTS, End, Rig, Setup, Span, Wr};
use verbring_guest::Errno;
use verbring_guest::raw::{Mr, Mw, Rereg};
use verbring_guest::verbs::access::*;
use verbring_guest::verbs::mw_type::{TYPE_1, TYPE_2};
use verbring_guest::verbs::qp_type::{RC, UC};
use verbring_guest::verbs::wc_status::{LOC_PROT_ERR, MW_BIND_ERR, REM_ACCESS_ERR, SUCCESS};
use verbring_guest::verbs::{ibv_mw_bind, next_rkey, send_flags, wc_opcode};

cases![
    a_window_grants_what_its_region_does_not,
    bounds_and_rights_are_exact,
    a_zero_based_window_is_addressed_by_offset,
    a_window_cannot_exceed_its_region,
    only_a_type_2_window_is_tied_to_its_queue_pair,
    a_window_is_no_local_key,
    a_bound_region_is_busy,
    each_type_has_its_own_way_of_being_bound,
    a_window_stays_in_its_domain,
    a_bind_takes_effect_before_the_next_request,
];

pub const REMOTE: u32 = REMOTE_READ | REMOTE_WRITE | REMOTE_ATOMIC;

/// A window, and a region over the first 4 KiB of its end that grants peers nothing.
pub struct Window<'a> {
    pub mw: Mw,
    pub region: Mr,
    kind: u32,
    end: &'a End,
}

impl<'a> Window<'a> {
    pub fn new(end: &'a End, kind: u32) -> Self {
        let region = end.register(0..4096, LOCAL_WRITE | MW_BIND);
        Self { mw: end.pd.alloc_mw(kind).unwrap(), region, kind, end }
    }

    /// Posts a bind with the id 0, in the way of the window's type, and returns the new key.
    fn post_bind(&self, span: Span, rights: u32) -> u32 {
        let key = next_rkey(self.mw.rkey());
        if self.kind == TYPE_1 {
            self.end.qp.bind_mw(&self.mw, Some(&self.region), binding(span, rights)).unwrap();
            assert_eq!(self.mw.rkey(), key);
        } else {
            self.end.post([Wr::bind(0, &self.mw, key, &self.region, span, rights)]);
        }
        key
    }

    #[track_caller]
    pub fn bind(&self, span: Span, rights: u32) -> u32 {
        let key = self.post_bind(span, rights);
        assert_eq!(self.end.sends.expect(0, SUCCESS).opcode, wc_opcode::BIND_MW);
        key
    }
}

pub fn binding(span: Span, rights: u32) -> ibv_mw_bind {
    let (send_flags, bind_info) = (send_flags::SIGNALED, span.binding(rights));
    ibv_mw_bind { send_flags, bind_info, ..Default::default() }
}

/// The status of a write of eight bytes.
pub fn write(from: &End, to: Span) -> u32 {
    from.post([Wr::write(9, [from.slot(0)], to)]);
    from.sends.take().status
}

fn for_both_types(rig: &Rig, test: impl Fn(&End, &End, Window)) {
    for kind in [TYPE_1, TYPE_2] {
        let (a, b) = rig.pair();
        test(&a, &b, Window::new(&b, kind));
    }
}

fn a_window_grants_what_its_region_does_not(rig: &Rig) {
    for_both_types(rig, |a, b, window| {
        let open = b.at(64..1064).keyed(window.bind(b.at(64..1064), REMOTE));
        let sent = a.at(0..992).fill(1);
        b.receive(5, []);
        a.post([
            Wr::write(1, [a.at(0..500)], open.at(8..508)),
            Wr::write(2, [a.at(500..992)], open.at(508..1000)).with_immediate(0),
            Wr::fetch_add(3, a.slot(500), open.at(0..8), 6),
            Wr::read(4, [a.at(1000..2000)], open),
        ]);
        a.sends.expect_all(1..=4, SUCCESS);
        let whole = [&6_u64.to_ne_bytes(), &sent[..]].concat();
        [open, a.at(1000..2000)].into_iter().for_each(|span| span.expect(&whole));
        assert_eq!(write(a, open.under(&window.region)), REM_ACCESS_ERR);
    });
}

fn bounds_and_rights_are_exact(rig: &Rig) {
    for (start, rights) in [(63, REMOTE), (121, REMOTE), (64, REMOTE & !REMOTE_WRITE)] {
        for_both_types(rig, |a, b, window| {
            let key = window.bind(b.at(64..128), rights);
            a.slot(0).fill(1);
            assert_eq!(write(a, b.at(start..start + 8).keyed(key)), REM_ACCESS_ERR);
            b.at(0..200).expect_untouched();
        });
    }
}

fn a_zero_based_window_is_addressed_by_offset(rig: &Rig) {
    let (a, b) = rig.pair();
    let (window, sent) = (Window::new(&b, TYPE_2), a.slot(0).fill(1));
    let key = window.bind(b.at(64..128), REMOTE | ZERO_BASED);
    assert_eq!(write(&a, Span::elsewhere(56, key)), SUCCESS);
    b.at(120..128).expect(&sent);
    assert_eq!(write(&a, b.at(64..72).keyed(key)), REM_ACCESS_ERR);
}

fn a_window_cannot_exceed_its_region(rig: &Rig) {
    for (len, rights) in [(7, LOCAL_WRITE | MW_BIND), (8, ALL_RIGHTS), (8, MW_BIND)] {
        for_both_types(rig, |_, b, window| {
            let window = Window { region: b.register(0..len, rights), ..window };
            window.post_bind(b.slot(0), REMOTE_WRITE);
            b.sends.expect(0, MW_BIND_ERR);
            assert_eq!(window.region.destroy(), Ok(()));
        });
    }
}

fn only_a_type_2_window_is_tied_to_its_queue_pair(rig: &Rig) {
    for_both_types(rig, |a, b, window| {
        let (c, d) = (a.sibling(), b.sibling());
        End::join(&c, &d);
        let open = b.slot(0).keyed(window.bind(b.slot(0), REMOTE));
        assert_eq!(write(&c, open), if window.kind == TYPE_1 { SUCCESS } else { REM_ACCESS_ERR });
        assert_eq!(write(a, open), SUCCESS);
    });
}

fn a_window_is_no_local_key(rig: &Rig) {
    for reads in [false, true] {
        for_both_types(rig, |a, b, window| {
            let own = [b.slot(0).keyed(window.bind(b.slot(0), ALL_RIGHTS))];
            b.post([if reads {
                Wr::read(1, own, a.slot(0))
            } else {
                Wr::write(1, own, a.slot(0))
            }]);
            b.sends.expect(1, LOC_PROT_ERR);
        });
    }
}

fn a_bound_region_is_busy(rig: &Rig) {
    for_both_types(rig, |a, b, window| {
        let open = b.slot(0).keyed(window.post_bind(b.slot(0), REMOTE));
        b.give_time();
        let mut change = Rereg::default();
        change.access = Some(0);
        assert_eq!(window.region.destroy(), Err(Errno::EBUSY));
        // SAFETY: the memory stays the same.
        assert_eq!(unsafe { window.region.reregister(&change) }, Err(Errno::EBUSY));
        assert_eq!(write(a, open), SUCCESS);
        assert_eq!([window.mw.destroy(), window.region.destroy()], [Ok(()); 2]);
        assert_eq!(write(a, open), REM_ACCESS_ERR);
    });
}

fn each_type_has_its_own_way_of_being_bound(rig: &Rig) {
    let (_a, b) = rig.pair();
    let [first, second] = [TYPE_1, TYPE_2].map(|kind| Window::new(&b, kind));
    let request = Wr::bind(1, &first.mw, first.mw.rkey(), &first.region, b.slot(0), REMOTE);
    assert_eq!(b.try_post([request]), Err((0, Errno::EINVAL)));
    let bind = binding(b.slot(0), REMOTE);
    assert_eq!(b.qp.bind_mw(&second.mw, Some(&second.region), bind), Err(Errno::EINVAL));
    assert_eq!(b.qp.bind_mw(&first.mw, None, bind), Err(Errno::EINVAL));
    assert_eq!(b.pd.alloc_mw(3).err(), Some(Errno::EINVAL));
    b.expect_no_completion();
}

fn a_window_stays_in_its_domain(rig: &Rig) {
    let (_a, b) = rig.pair();
    let (pd, region) = (b.context.alloc_pd().unwrap(), b.register(0..8, ALL_RIGHTS | MW_BIND));
    let [first, second] = [TYPE_1, TYPE_2].map(|kind| pd.alloc_mw(kind).unwrap());
    assert_eq!(pd.destroy(), Err(Errno::EBUSY));
    assert_eq!(b.qp.bind_mw(&first, Some(&region), binding(b.slot(0), REMOTE)), Err(Errno::EPERM));
    b.post([Wr::bind(1, &second, second.rkey(), &region, b.slot(0), REMOTE)]);
    b.sends.expect(1, MW_BIND_ERR);
}

fn a_bind_takes_effect_before_the_next_request(rig: &Rig) {
    for (service, kind) in [(RC, TYPE_1), (RC, TYPE_2), (UC, TYPE_1), (UC, TYPE_2)] {
        let (a, b) = rig.pair_with(Setup::of(service));
        let (window, sent) = (Window::new(&b, kind), a.slot(0).fill(1));
        a.receive(1, []);
        let key = window.post_bind(b.slot(0), REMOTE_WRITE);
        b.post([Wr::send(2, []).with_immediate(key)]);
        let told = a.receives.expect(1, SUCCESS).imm_data;
        assert_eq!(write(&a, b.slot(0).keyed(told)), SUCCESS);
        b.slot(0).watch_for(&sent);
    }
}
