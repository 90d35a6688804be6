//! Links the guest with nothing else, at a fixed address.

fn main() {
    for argument in ["-nostartfiles", "-nostdlib", "-static", "-no-pie"] {
        println!("cargo::rustc-link-arg={argument}");
    }
}
