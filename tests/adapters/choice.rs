//! `--hca`, and what a guest learns of the adapter that it gets.

use std::process::Command;

use verbring_testing::{has_kvm, has_no_real_adapter, is_in_lab, run, verbring_run};

use crate::devices::Device;

#[test]
fn auto_takes_the_first_active_adapter_and_a_name_takes_any() {
    if !(is_in_lab() && has_kvm()) {
        return;
    }
    let down = Device::add("down0", 1);
    let native = run(Command::new("ibv_devinfo").args(["-v", "-d", "rxe0"])).success();
    let guest = run(verbring_run!("auto").args(["ibv_devinfo", "-v"]));
    assert_eq!(guest.stderr, "");
    let guest = guest.success();
    for start in ["hca_id:", "node_guid:", "state:", "link_layer:", "active_mtu:", "GID["] {
        let lines = |text: &str| -> Vec<String> {
            text.lines().filter(|line| line.trim().starts_with(start)).map(Into::into).collect()
        };
        assert!(!lines(&native).is_empty() && lines(&guest) == lines(&native), "{start} {guest}");
    }
    let named = run(verbring_run!(down.0).arg("ibv_devinfo")).success();
    assert!(named.contains(down.0) && named.contains("PORT_DOWN"), "{named}");

    let refused = run(verbring_run!("rxe9").arg("true"));
    assert_eq!(refused.status.code(), Some(125));
    for part in ["\"rxe9\"", "down0, ", "rxe0", "soft0"] {
        assert!(refused.stderr.contains(part), "{}", refused.stderr);
    }
}

#[test]
fn auto_is_quiet_and_loads_no_library_where_there_is_no_adapter() {
    if !(has_no_real_adapter() && has_kvm()) {
        return;
    }
    // The guest's own loader would report the library too, if the guest used it.
    let found = run(verbring_run!("auto").arg("true").env("LD_DEBUG", "files"));
    let is_linked = cfg!(feature = "rdma-sys");
    assert_eq!(found.stderr.contains("libibverbs"), is_linked, "{}", found.stderr);
    assert!(found.stderr.contains("libc.so") && !found.stderr.contains("WARN"));
    found.success();
}

#[test]
fn the_benchmark_compares_three_ways_on_a_real_adapter() {
    if !(is_in_lab() && has_kvm()) {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("results.json");
    let mut bench = Command::new(env!("CARGO_BIN_EXE_verbring"));
    bench.args(["bench", "--hca", "rxe0", "--quick", "--rounds", "1", "--only", "write-latency"]);
    assert!(run(bench.arg("--json").arg(&file)).success().contains("The adapter is rxe0"));
    let results: serde_json::Value = serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap();
    for (index, route) in ["native", "ring", "exit"].into_iter().enumerate() {
        let series = &results["rows"][0]["series"][index];
        assert!(
            series["name"] == route && series["samples"][0]["operations"].as_u64() > Some(0),
            "{series}"
        );
    }
}
