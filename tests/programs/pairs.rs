//! Debian's verbs programs, server and client each in a VM of its own.

use std::fs;

use verbring_fixture::{expect_carried_by, sends_in};
use verbring_host::stats::Stats;
use verbring_testing::{has_kvm, has_programs, run, run_server_and_client};

use crate::{TRANSPORTS, verbring_run};

#[test]
fn devinfo_describes_an_active_port() {
    if !(has_kvm() && has_programs(&["ibv_devinfo"])) {
        return;
    }
    for transport in TRANSPORTS {
        let found = run(verbring_run().args(["--transport", transport, "ibv_devinfo", "-v"]));
        assert_eq!(found.stderr, "");
        let report = squeezed(&found.success());
        for line in ["hca_id: soft0", "state: PORT_ACTIVE", "link_layer: InfiniBand", "GID[ 0]:"] {
            assert!(report.contains(line), "no {line:?} in {report}");
        }
    }
}

fn squeezed(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

/// Returns how many sends the client posted, unless the test is skipped.
pub fn run_pair(transport: &str, command: &str, report: &str) -> Option<u64> {
    let words: Vec<&str> = command.split(' ').collect();
    if !(has_kvm() && has_programs(&words[..1])) {
        return None;
    }
    let folder = tempfile::tempdir().unwrap();
    let printed = run_server_and_client(|name| {
        let mut side = verbring_run();
        side.args(["--transport", transport, "--stats"]).arg(folder.path().join(name)).args(&words);
        side
    });
    assert!(printed.contains(report) && !printed.contains("invalid data"), "{printed}");

    let [server, client] = ["server", "client"].map(|name| {
        serde_json::from_slice::<Stats>(&fs::read(folder.path().join(name)).unwrap()).unwrap()
    });
    let by_host = client.batches.send.mean >= 1.0 && client.completions > 0;
    assert!(by_host || client.direct.sent > 0, "{client:#?}");
    expect_carried_by(transport, &server);
    expect_carried_by(transport, &client);
    Some(sends_in(&client))
}
