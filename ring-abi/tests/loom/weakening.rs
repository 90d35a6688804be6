//! No fence or ordering is stronger than the models need, so the models watch over every one.

use std::env;
use std::process::Command;

use crate::sync::VARIABLE;

/// The lines that have an ordering other than `Relaxed`.
fn strong_lines() -> Vec<String> {
    let sources = [
        ("ring.rs", include_str!("../../src/ring.rs")),
        ("handshake.rs", include_str!("../../src/handshake.rs")),
        ("inbox.rs", include_str!("../../src/inbox.rs")),
        ("direct.rs", include_str!("../../src/direct.rs")),
    ];
    let strong = |line: &str| {
        let orders = ["Acquire)", "Acquire, Relaxed)", "Release)", "AcqRel)", "SeqCst)"];
        let count: usize = orders.iter().map(|order| line.matches(order).count()).sum();
        assert!(count < 2, "two orderings share a line: {line}");
        count == 1 && !line.contains("// Not modelled")
    };
    let lines = sources.into_iter().flat_map(|(name, text)| {
        (1..).zip(text.lines()).map(move |(number, line)| (format!("{name}:{number}"), line))
    });
    lines.filter(|(_, line)| strong(line)).map(|(place, _)| place).collect()
}

fn models_pass(weakened: &str) -> bool {
    let mut models = Command::new(env::current_exe().unwrap());
    models.arg("rule").env(VARIABLE, weakened).env("RUST_BACKTRACE", "0");
    models.output().unwrap().status.success()
}

#[test]
fn any_weaker_ordering_fails_a_model() {
    let mut lines = strong_lines();
    assert!(lines.len() > 10 && models_pass("no line"));
    lines.retain(|line| models_pass(line));
    assert_eq!(lines, [""; 0], "no model needs these orderings");
}
