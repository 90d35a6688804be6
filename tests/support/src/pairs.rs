//! The verbs programs that come as a server and a client, and meet on a TCP port.

use std::fs;
use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;
use std::process::Command;
use std::sync::Mutex;

use crate::{Finished, Running, run};

/// Runs the commands that `side` makes for `server` and `client`, which must both succeed. Returns
/// what the client and then the server printed, with single spaces.
pub fn run_server_and_client(side: impl Fn(&str) -> Command) -> String {
    run_calibrated(|| run_sides(&side))
}

/// Repeats `attempt` while perftest cannot calibrate its clock. Both sides must succeed. Returns
/// what they printed, with single spaces.
pub fn run_calibrated(attempt: impl Fn() -> [Finished; 2]) -> String {
    const ATTEMPTS: usize = 8;
    let mut attempts = (0..ATTEMPTS).map(|_| attempt());
    let sides = attempts.find(|sides| !sides.iter().any(failed_to_calibrate));
    let sides = sides.expect("perftest to calibrate its clock");
    assert!(sides.iter().all(|side| side.status.success()), "{sides:#?}");
    sides.map(Finished::success).concat().split_whitespace().collect::<Vec<_>>().join(" ")
}

fn is_listening(port: u16) -> bool {
    let tables = ["tcp", "tcp6"].map(|name| fs::read_to_string(Path::new("/proc/net").join(name)));
    tables.iter().flatten().flat_map(|table| table.lines()).any(|line| {
        let fields: Vec<_> = line.split_whitespace().collect();
        fields[1].ends_with(&format!(":{port:04X}")) && fields[3] == "0A"
    })
}

fn run_sides(side: impl Fn(&str) -> Command) -> [Finished; 2] {
    // Keeps this process's other tests from a port between its choice and its use.
    static CHOOSING: Mutex<()> = Mutex::new(());

    let choosing = CHOOSING.lock();
    let any_port = || TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap().local_addr().unwrap();
    // A child that another thread is starting holds a copy of that listener until it has begun.
    let port = (0..100).map(|_| any_port().port()).find(|port| !is_listening(*port));
    let port = port.expect("a free port");
    let option = ["-p".to_owned(), port.to_string()];
    let mut server = Running::start(side("server").args(&option));
    // Connecting to find out would use up the one client that it accepts.
    server.wait_until("listening server", |_| is_listening(port).then_some(()));
    drop(choosing);
    let client = run(side("client").args(&option).arg("127.0.0.1"));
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
