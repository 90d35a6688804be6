//! The guest libraries and the device with none of the runner's comforts: the example guests, which
//! have no system calls and scattered pages, in the example VMM.

mod guests;
mod header;
#[allow(dead_code, reason = "its `main` is not called")]
#[path = "../../examples/vmm.rs"]
mod vmm;

use object::{Object, ObjectKind, ObjectSection};
use verbring_host::Config;
use verbring_host::stats::Stats;
use verbring_testing::{has_kvm, has_ring_0, with_time_limit};

#[test]
fn the_guests_are_static_programs() {
    for image in [guests::rust(), guests::c()] {
        let file = object::File::parse(&*image).unwrap();
        assert_eq!(file.kind(), ObjectKind::Executable);
        assert!(
            file.sections().all(|section| !matches!(section.name(), Ok(".interp" | ".dynamic")))
        );
    }
}

/// The usual ports; moved ones behind a legacy window; and no legacy maps.
fn configurations() -> [Config; 3] {
    let [usual, mut moved, mut bare] = [(); 3].map(|()| Config::default());
    (moved.ports.early, moved.ports.extensions) = (Some(0x1510), 0xffe0);
    moved.window_base = 0x7f00_0000_0000;
    (bare.ports.early, bare.ports.late, bare.ports.extensions) = (None, None, 0x540);
    [usual, moved, bare]
}

/// Returns what the guest printed. It checks its data itself.
fn boot(image: &[u8], ring: u8, config: Config) -> String {
    boot_at(1 << 30, image, ring, config)
}

fn boot_at(base: u64, image: &[u8], ring: u8, config: Config) -> String {
    let image = image.to_vec();
    let (stats, text) = with_time_limit(move || {
        let mut console = Vec::new();
        (vmm::run(&image, ring, base, config, &mut console), String::from_utf8(console).unwrap())
    });
    let Stats { requests, verbs, .. } =
        stats.unwrap_or_else(|error| panic!("{base:#x}, {error}: {text}"));
    assert!(requests == 3 && verbs.contains_key("reg_mr_extents"), "{requests}, {verbs:?}");
    assert_eq!(["post_send", "post_recv", "poll_cq"].map(|verb| verbs.get(verb)), [None; 3]);
    text
}

#[test]
fn the_rust_guest_uses_the_rings() {
    for config in configurations().into_iter().filter(|_| has_kvm()) {
        let text = boot(&guests::rust(), 3, config);
        assert_eq!(text, "wrote and sent 12305 scattered bytes, with 0 interrupts\n");
    }
}

#[test]
fn the_c_guest_uses_the_rings() {
    for config in configurations().into_iter().filter(|_| has_kvm()) {
        assert_eq!(boot(&guests::c(), 3, config), "wrote scattered bytes through soft0\n");
    }
}

#[test]
fn guests_need_no_memory_below_4_gib() {
    // The last puts the heap, where the blocks lie, across 4 GiB.
    let bases = [1 << 32, 63 << 30, (1 << 32) - (9 << 20) - (32 << 10)];
    for (base, config) in bases.into_iter().zip(configurations()).filter(|_| has_kvm()) {
        assert!(boot_at(base, &guests::rust(), 3, config.clone()).starts_with("wrote and sent"));
        assert_eq!(boot_at(base, &guests::c(), 3, config), "wrote scattered bytes through soft0\n");
    }
}

#[test]
fn in_ring_0_an_interrupt_announces_a_completion() {
    if has_ring_0() {
        let text = boot(&guests::rust(), 0, Config::default());
        assert!(text.starts_with("wrote and sent") && !text.contains(" 0 interrupts"), "{text}");
    }
}
