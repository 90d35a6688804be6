//! Debian's verbs programs, server and client each in a VM of its own.

use std::fs;
use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;
use std::sync::Mutex;

use verbring_host::stats::Stats;
use verbring_testing::{Finished, Running, has_kvm, has_programs, run};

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

fn is_listening(port: u16) -> bool {
    let tables = ["tcp", "tcp6"].map(|name| fs::read_to_string(Path::new("/proc/net").join(name)));
    tables.iter().flatten().flat_map(|table| table.lines()).any(|line| {
        let fields: Vec<_> = line.split_whitespace().collect();
        fields[1].ends_with(&format!(":{port:04X}")) && fields[3] == "0A"
    })
}

/// Runs server and client, which leave their statistics in `folder`.
fn run_sides(transport: &str, words: &[&str], folder: &Path) -> [Finished; 2] {
    // Keeps this process's other tests from a port between its choice and its use.
    static CHOOSING: Mutex<()> = Mutex::new(());

    let choosing = CHOOSING.lock();
    let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap().local_addr().unwrap().port();
    let side = |name: &str| {
        let mut side = verbring_run();
        side.args(["--transport", transport, "--stats"]).arg(folder.join(name));
        side.args(words).args(["-p", &port.to_string()]);
        side
    };
    let mut server = Running::start(&mut side("server"));
    // Connecting to find out would use up the one client that it accepts.
    server.wait_until("listening server", |_| is_listening(port).then_some(()));
    drop(choosing);
    let client = run(side("client").arg("127.0.0.1"));
    if !client.status.success() {
        // It may be waiting for a client that never came.
        let _ = server.child().kill();
    }
    [client, server.finish()]
}

/// perftest gives up when noise spoils its comparison of the TSC with the clock.
fn failed_to_calibrate(side: &Finished) -> bool {
    !side.status.success() && side.stderr.contains("Correlation coefficient r^2")
}

/// Returns how many sends the client posted, unless the test is skipped.
pub fn run_pair(transport: &str, command: &str, report: &str) -> Option<u64> {
    const ATTEMPTS: usize = 8;
    const DATA_PATH: &[&str] = &[
        "post_send",
        "post_send_all",
        "post_recv",
        "post_srq_recv",
        "poll_cq",
        "poll_cq_extended",
    ];

    let words: Vec<&str> = command.split(' ').collect();
    if !(has_kvm() && has_programs(&words[..1])) {
        return None;
    }
    let folder = tempfile::tempdir().unwrap();
    let mut attempts = (0..ATTEMPTS).map(|_| run_sides(transport, &words, folder.path()));
    let sides = attempts.find(|sides| !sides.iter().any(failed_to_calibrate));
    let sides = sides.expect("perftest to calibrate its clock");
    assert!(sides.iter().all(|side| side.status.success()), "{sides:#?}");
    let printed = squeezed(&sides.map(Finished::success).concat());
    assert!(printed.contains(report) && !printed.contains("invalid data"), "{printed}");

    let [server, client] = ["server", "client"].map(|name| {
        serde_json::from_slice::<Stats>(&fs::read(folder.path().join(name)).unwrap()).unwrap()
    });
    let batches = &client.batches.send;
    let sends = batches.sizes.iter().map(|(size, calls)| u64::from(*size) * calls).sum();
    assert!(batches.mean >= 1.0 && client.completions > 0, "{client:#?}");
    for stats in [server, client] {
        let by_ring: u64 = stats.workers.iter().map(|worker| worker.requests).sum();
        let exits = DATA_PATH.iter().any(|verb| stats.verbs.contains_key(*verb));
        match transport {
            "ring" => assert_eq!((by_ring, exits), (stats.requests, false)),
            _ => assert_eq!((by_ring, exits), (0, stats.requests > 0)),
        }
    }
    Some(sends)
}
