//! Tells dependants where the guest crates' sources are, so that they can build them for a guest.

fn main() {
    // Cargo keeps the compiled script and its output when a checkout is copied. So the folders are
    // read when the script runs, and it runs again whenever a file of this crate changes.
    for (key, variable) in [
        ("source", "CARGO_MANIFEST_DIR"),
        ("guest", "DEP_VERBRING_GUEST_SOURCE"),
        ("abi", "DEP_VERBRING_ABI_SOURCE"),
    ] {
        println!("cargo::metadata={key}={}", std::env::var(variable).expect("cargo sets it"));
    }
}
