//! Tells `verbring-libibverbs` where this crate's source is.

fn main() {
    let source = std::env::var("CARGO_MANIFEST_DIR").expect("cargo sets it");
    println!("cargo::metadata=source={source}");
}
