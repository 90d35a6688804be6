//! Programs for Ethernet adapters, in real guests.

use std::fs;
use std::process::Command;

use verbring_testing::{
    Running, StandIn, compile_c, has_kvm, has_programs, has_verbs_header, in_repository, run,
    run_calibrated, run_server_and_client, verbring_run,
};

use crate::alone;

fn guest() -> Command {
    verbring_run!("soft-eth")
}

#[test]
fn a_port_starts_as_under_dpdk() {
    alone(|| {
        if !(has_verbs_header() && has_kvm()) {
            return;
        }
        let (source, folder) =
            (in_repository("tests/ethernet/dpdk.c"), tempfile::tempdir().unwrap());
        let program = compile_c(&source, folder.path(), &["-lmlx4", "-libverbs"]);
        let stand_in = StandIn::new("mlx4-ethernet");
        for transport in ["ring", "exit"] {
            let mut through_libibverbs = verbring_run!("mlx4_0");
            stand_in.serve(&mut through_libibverbs);
            for mut runner in [guest(), through_libibverbs] {
                let found = run(runner.args(["--transport", transport]).arg(&program));
                assert_eq!((&*found.stderr, &*found.stdout), ("", "passed\n"), "{runner:?}");
            }
        }
    });
}

#[test]
fn the_ping_pongs_connect_by_gid() {
    alone(|| {
        let programs = ["ibv_rc_pingpong", "ibv_uc_pingpong", "ibv_ud_pingpong"];
        if !(has_kvm() && has_programs(&programs)) {
            return;
        }
        for (program, index) in programs.into_iter().flat_map(|name| [(name, "0"), (name, "1")]) {
            let printed = run_server_and_client(|_| {
                let mut side = guest();
                side.args([program, "--chk", "-n", "100", "-g", index]);
                side
            });
            assert!(
                printed.contains("100 iters") && !printed.contains("invalid data"),
                "{printed}"
            );
        }
    });
}

/// The processor time of a process, in hundredths of a second.
fn ticks_of(process: u32) -> u64 {
    let status = fs::read_to_string(format!("/proc/{process}/stat")).unwrap();
    let fields = status.rsplit_once(')').unwrap().1.split_whitespace();
    fields.skip(11).take(2).map(|ticks| ticks.parse::<u64>().unwrap()).sum()
}

#[test]
fn perftest_sends_raw_packets() {
    const ADDRESSES: [&str; 2] = ["0a:00:00:00:00:01", "0a:00:00:00:00:02"];
    // Each with the size that its report shows.
    let runs = [("raw_ethernet_bw", 1518), ("raw_ethernet_bw -s 64", 64), ("raw_ethernet_lat", 64)];
    alone(move || {
        if !(has_kvm() && has_programs(&["raw_ethernet_bw", "raw_ethernet_lat", "stdbuf"])) {
            return;
        }
        for (command, size) in runs {
            let side = |role: &str, own: usize| {
                let mut side = guest();
                side.args(["stdbuf", "-oL"]).args(command.split(' ')).arg(role);
                side.args(["--local_mac", ADDRESSES[own], "--remote_mac", ADDRESSES[1 - own]]);
                side
            };
            let printed = run_calibrated(|| {
                let mut server = Running::start(&mut side("--server", 0));
                // It has no way to say that its receives are posted, but from then on it spins.
                server.wait_for_line("MAC attached");
                let process = server.child().id();
                let ready = ticks_of(process) + 50;
                server.wait_until("spinning", |_| (ticks_of(process) > ready).then_some(()));
                [run(&mut side("--client", 1)), server.finish()]
            });
            assert_eq!(printed.matches(&format!(" {size} 1000 ")).count(), 2, "{printed}");
        }
    });
}
