//! Tells dependants where this crate's source is, so that they can build it for a guest.

fn main() {
    // Cargo keeps the compiled script and its output when a checkout is copied. So the folder is
    // read when the script runs, and it runs again whenever a file of this crate changes.
    let source = std::env::var("CARGO_MANIFEST_DIR").expect("cargo sets it");
    println!("cargo::metadata=source={source}");
}
