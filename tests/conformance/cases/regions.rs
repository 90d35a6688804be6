//! What can be registered, and re-registration.

use verbring_fixture::{ALL_RIGHTS, Rig, Span, Wr};
use verbring_guest::Errno;
use verbring_guest::raw::{Mr, Rereg};
use verbring_guest::verbs::access::{LOCAL_WRITE, REMOTE_READ, REMOTE_WRITE};
use verbring_guest::verbs::wc_status::{LOC_PROT_ERR, REM_ACCESS_ERR, SUCCESS};

use super::windows::write;

cases![
    the_stack_and_the_heap_can_be_registered_if_the_guest_maps_them,
    a_region_moves_to_other_memory,
    rights_come_and_go,
    a_region_moves_to_another_domain,
    a_refused_change_leaves_the_region_as_it_was,
    a_change_comes_after_earlier_posts,
];

fn change<'a>(region: &Mr, choose: impl FnOnce(&mut Rereg<'a>)) -> Result<(), Errno> {
    let mut change = Rereg::default();
    choose(&mut change);
    // SAFETY: the memory of an end is never freed, and the test touches it only atomically.
    unsafe { region.reregister(&change) }
}

fn memory(span: Span) -> Option<(*mut u8, usize)> {
    Some((std::ptr::with_exposed_provenance_mut(span.address as usize), span.sge().length as usize))
}

fn the_stack_and_the_heap_can_be_registered_if_the_guest_maps_them(rig: &Rig) {
    let (a, b) = rig.pair();
    let sent = b.at(0..5000).fill(1);
    for bytes in [&mut [0; 5001][1..], &mut vec![0; 5003][3..]] {
        let span = Span::unregistered(bytes);
        let (start, len) = memory(span).unwrap();
        // SAFETY: the bytes outlive the region, and are touched only atomically meanwhile.
        let region = unsafe { a.pd.reg_mr(start, len, span.address, LOCAL_WRITE) };
        // A guest in this process maps only what it has allocated.
        if rig.platform().translate(start.addr(), len).is_none() {
            assert_eq!(region.err(), Some(Errno::EFAULT));
            continue;
        }
        let region = region.unwrap();
        a.post([Wr::read(1, [span.under(&region)], b.at(0..5000))]);
        a.sends.expect(1, SUCCESS);
        span.expect(&sent);
    }
}

fn a_region_moves_to_other_memory(rig: &Rig) {
    let (a, b) = rig.pair();
    let (region, sent) = (b.register(0..8, ALL_RIGHTS), a.slot(0).fill(1));
    assert_eq!(write(&a, b.slot(0).under(&region)), SUCCESS);
    change(&region, |to| to.memory = memory(b.at(5000..20_000))).unwrap();
    assert_eq!(write(&a, b.at(19_992..20_000).under(&region)), SUCCESS);
    b.at(19_992..20_000).expect(&sent);
    assert_eq!(write(&a, b.slot(0).under(&region)), REM_ACCESS_ERR);
}

fn rights_come_and_go(rig: &Rig) {
    let (a, b) = rig.pair();
    let region = b.register(0..8, 0);
    for (access, status) in [(LOCAL_WRITE | REMOTE_WRITE, SUCCESS), (REMOTE_READ, REM_ACCESS_ERR)] {
        change(&region, |to| to.access = Some(access)).unwrap();
        assert_eq!(write(&a, b.slot(0).under(&region)), status);
    }
}

fn a_region_moves_to_another_domain(rig: &Rig) {
    let (a, b) = rig.pair();
    let [old, new] = [(); 2].map(|()| b.context.alloc_pd().unwrap());
    let region = b.try_register(&old, 0..8, b.slot(0).address, ALL_RIGHTS).unwrap();
    change(&region, |to| to.pd = Some(&b.pd)).unwrap();
    assert_eq!(write(&a, b.slot(0).under(&region)), SUCCESS);
    change(&region, |to| to.pd = Some(&new)).unwrap();
    assert_eq!(write(&a, b.slot(0).under(&region)), REM_ACCESS_ERR);
    assert_eq!([old.destroy(), new.destroy()], [Ok(()), Err(Errno::EBUSY)]);
}

fn a_refused_change_leaves_the_region_as_it_was(rig: &Rig) {
    let (a, b) = rig.pair();
    let region = b.register(0..8, ALL_RIGHTS);
    let outcomes = [
        change(&region, |_| ()),
        change(&region, |to| (to.memory, to.access) = (memory(b.slot(1)), Some(REMOTE_WRITE))),
        change(&region, |to| to.memory = memory(b.at(0..0))),
        change(&region, |to| to.pd = Some(&a.pd)),
    ];
    assert_eq!(outcomes, [Err(Errno::EINVAL); 4]);
    assert_eq!(write(&a, b.slot(0).under(&region)), SUCCESS);
}

fn a_change_comes_after_earlier_posts(rig: &Rig) {
    let (a, b) = rig.pair();
    let (region, sent) = (a.register(0..8, 0), a.slot(0).fill(1));
    let write = |id| Wr::write(id, [a.slot(0).under(&region)], b.slot(id));
    a.post([write(1)]);
    change(&region, |to| to.memory = memory(a.slot(1))).unwrap();
    a.post([write(2)]);
    a.sends.expect(1, SUCCESS);
    a.sends.expect(2, LOC_PROT_ERR);
    b.slot(1).expect(&sent);
}
