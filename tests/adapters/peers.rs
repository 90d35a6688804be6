//! Debian's verbs programs, one side in a guest and the other native.

use std::process::Command;

use verbring_testing::{has_kvm, is_in_lab, run_server_and_client, verbring_run};

fn converse(guest: &str, command: &str, report: &str) {
    if !(is_in_lab() && has_kvm()) {
        return;
    }
    let printed = run_server_and_client(|name| {
        let mut side = if name == guest { verbring_run!("rxe0") } else { Command::new("env") };
        side.args(command.split(' ')).args(["-d", "rxe0"]);
        side
    });
    assert!(printed.contains(report) && !printed.contains("invalid data"), "{printed}");
}

macro_rules! commands {
    ($($name:ident: $command:literal, $report:literal,)*) => {$(
        mod $name {
            #[test]
            fn as_client() {
                super::converse("client", $command, $report);
            }

            #[test]
            fn as_server() {
                super::converse("server", $command, $report);
            }
        }
    )*};
}

commands! {
    rc_pingpong: "ibv_rc_pingpong -g 1 -c -n 20", "20 iters in",
    ud_pingpong: "ibv_ud_pingpong -g 1 -c -e -n 20", "20 iters in",
    send_bw: "ib_send_bw -x 1 -F -s 4096 -n 20", " 4096 20 ",
    write_bw: "ib_write_bw -x 1 -F -s 4096 -n 20", " 4096 20 ",
    read_lat: "ib_read_lat -x 1 -F -n 20", " 2 20 ",
}
