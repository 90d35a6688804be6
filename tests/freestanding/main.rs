//! The guest library and the device with none of the runner's comforts: a guest with no system
//! calls and scattered pages, in a VMM that knows the device only by its public interface.

mod image;
#[path = "guest/layout.rs"]
mod layout;
mod vmm;

use object::{Object, ObjectKind, ObjectSection};
use verbring_host::Config;
use verbring_testing::{has_kvm, with_time_limit};
use vm_memory::{Bytes, GuestAddress};

#[test]
fn the_guest_is_a_static_program() {
    let image = image::build();
    let file = object::File::parse(&*image).unwrap();
    assert_eq!(file.kind(), ObjectKind::Executable);
    assert!(file.sections().all(|section| !matches!(section.name(), Ok(".interp" | ".dynamic"))));
}

fn a_write_goes_through_the_rings(window_base: u64) {
    if !has_kvm() {
        return;
    }
    let image = image::build();
    with_time_limit(move || {
        let mut config = Config::default();
        config.window_base = window_base;
        let (memory, stats) = vmm::run(&image, config);
        for offset in 0..layout::MESSAGE_LEN {
            let address = GuestAddress(layout::physical(layout::TARGET + offset));
            assert_eq!(memory.read_obj::<u8>(address).unwrap(), layout::message(offset));
        }
        assert_eq!((stats.requests, stats.completions), (1, 1));
        assert_eq!(stats.verbs.get("reg_mr_extents"), Some(&1));
        assert_eq!((stats.verbs.get("post_send"), stats.verbs.get("poll_cq")), (None, None));
    });
}

#[test]
fn a_write_completes() {
    a_write_goes_through_the_rings(0);
}

#[test]
fn a_write_completes_behind_a_legacy_window() {
    a_write_goes_through_the_rings(0x7f00_0000_0000);
}
