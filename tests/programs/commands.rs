//! The commands of Debian's verbs programs that must work, with every option that each accepts.

/// Makes a test for each transport that a line of the table names.
macro_rules! commands {
    ($($name:ident [$($transport:ident)*]: $command:literal, $report:literal, $sends:pat,)*) => {$(
        mod $name {$(
            #[test]
            fn $transport() {
                let sends = crate::pairs::run_pair(stringify!($transport), $command, $report);
                assert!(matches!(sends, None | Some($sends)), "{sends:?} sends");
            }
        )*}
    )*};
}

// The command of both sides, what the client prints, and how many sends it posts.
commands! {
    rc_pingpong [ring exit]: "ibv_rc_pingpong -c -n 100", "100 iters in", 100,
    rc_pingpong_events [ring exit]: "ibv_rc_pingpong -e -n 100", "100 iters in", 100,
    uc_pingpong [ring exit]: "ibv_uc_pingpong -c -n 100", "100 iters in", 100,
    uc_pingpong_events [ring exit]: "ibv_uc_pingpong -e -n 100", "100 iters in", 100,
    ud_pingpong [ring exit]: "ibv_ud_pingpong -c -n 100", "100 iters in", 100,
    ud_pingpong_events [ring exit]: "ibv_ud_pingpong -e -n 100", "100 iters in", 100,
    srq_pingpong [ring exit]: "ibv_srq_pingpong -c -n 100", "100 iters in", 100..,
    srq_pingpong_events [ring exit]: "ibv_srq_pingpong -e -n 100", "100 iters in", 100..,
    xsrq_pingpong [ring exit]: "ibv_xsrq_pingpong -n 100", "success", 100,
    xsrq_pingpong_events [ring exit]: "ibv_xsrq_pingpong -e -n 100", "success", 100,
    rc_pingpong_large [ring exit]: "ibv_rc_pingpong -c -s 1000000 -n 20", "20 iters in", 20,
    rc_pingpong_batches [ring exit]: "ibv_rc_pingpong -N -n 100", "100 iters in", 100,
    rc_pingpong_stamps [ring exit]: "ibv_rc_pingpong -t -n 100", "completion clock cycles", 100,

    send_bw [ring exit]: "ib_send_bw -n 64", " 65536 64 ", 64,
    send_bw_sizes [ring]: "ib_send_bw -a -n 5", " 8388608 5 ", 115,
    send_bw_duration [ring]: "ib_send_bw -D 1", " 65536 ", 1..,
    send_bw_events [ring exit]: "ib_send_bw -e -n 64", " 65536 64 ", 64,
    send_bw_both_ways [ring]: "ib_send_bw -b -n 64", " 65536 64 ", 64,
    send_bw_queues [ring]: "ib_send_bw -q 16 -n 8", " 65536 128 ", 128,
    send_bw_lists [ring exit]: "ib_send_bw -l 16 -n 64", " 65536 64 ", 64,
    send_bw_uc [ring exit]: "ib_send_bw -c UC -n 64", " 65536 64 ", 64,
    send_bw_ud [ring exit]: "ib_send_bw -c UD -n 64", " 4096 64 ", 64,
    send_bw_srq [ring exit]: "ib_send_bw --use-srq -n 64", " 65536 64 ", 64,

    write_bw [ring exit]: "ib_write_bw -n 64", " 65536 64 ", 64,
    write_bw_sizes [ring]: "ib_write_bw -a -n 5", " 8388608 5 ", 115,
    write_bw_duration [ring]: "ib_write_bw -D 1", " 65536 ", 1..,
    write_bw_both_ways [ring exit]: "ib_write_bw -b -n 64", " 65536 64 ", 64,
    write_bw_queues [ring exit]: "ib_write_bw -q 16 -n 8", " 65536 128 ", 128,
    write_bw_lists [ring]: "ib_write_bw -l 16 -n 64", " 65536 64 ", 64,
    write_bw_uc [ring]: "ib_write_bw -c UC -n 64", " 65536 64 ", 64,

    read_bw [ring exit]: "ib_read_bw -n 64", " 65536 64 ", 64,
    read_bw_sizes [ring exit]: "ib_read_bw -a -n 5", " 8388608 5 ", 115,
    read_bw_duration [ring]: "ib_read_bw -D 1", " 65536 ", 1..,
    read_bw_events [ring]: "ib_read_bw -e -n 64", " 65536 64 ", 64,
    read_bw_both_ways [ring]: "ib_read_bw -b -n 64", " 65536 64 ", 64,
    read_bw_queues [ring]: "ib_read_bw -q 16 -n 8", " 65536 128 ", 128,
    read_bw_lists [ring]: "ib_read_bw -l 16 -n 64", " 65536 64 ", 64,

    atomic_bw [ring exit]: "ib_atomic_bw -n 64", " 8 64 ", 64,
    atomic_bw_duration [ring exit]: "ib_atomic_bw -D 1", " 8 ", 1..,
    atomic_bw_events [ring]: "ib_atomic_bw -e -n 64", " 8 64 ", 64,
    atomic_bw_both_ways [ring]: "ib_atomic_bw -b -n 64", " 8 64 ", 64,
    atomic_bw_queues [ring]: "ib_atomic_bw -q 16 -n 8", " 8 128 ", 128,
    atomic_bw_lists [ring]: "ib_atomic_bw -l 16 -n 64", " 8 64 ", 64,

    send_lat [ring exit]: "ib_send_lat -n 64", " 2 64 ", 64,
    send_lat_sizes [ring]: "ib_send_lat -a -n 5", " 8388608 5 ", 115,
    send_lat_duration [ring]: "ib_send_lat -D 1", " 2 ", 1..,
    // Long, since it fails only when a reply overtakes the completion of its request.
    send_lat_events [ring exit]: "ib_send_lat -e -n 2000", " 2 2000 ", 2000,
    send_lat_uc [ring]: "ib_send_lat -c UC -n 64", " 2 64 ", 64,
    send_lat_ud [ring exit]: "ib_send_lat -c UD -n 64", " 2 64 ", 64,
    send_lat_srq [ring]: "ib_send_lat --use-srq -n 64", " 2 64 ", 64,

    write_lat [ring exit]: "ib_write_lat -n 64", " 2 64 ", 64,
    write_lat_sizes [ring]: "ib_write_lat -a -n 5", " 8388608 5 ", 115,
    write_lat_duration [ring]: "ib_write_lat -D 1", " 2 ", 1..,
    write_lat_uc [ring]: "ib_write_lat -c UC -n 64", " 2 64 ", 64,

    read_lat [ring exit]: "ib_read_lat -n 64", " 2 64 ", 64,
    read_lat_sizes [ring]: "ib_read_lat -a -n 5", " 8388608 5 ", 115,
    read_lat_duration [ring]: "ib_read_lat -D 1", " 2 ", 1..,
    read_lat_events [ring exit]: "ib_read_lat -e -n 64", " 2 64 ", 64,

    atomic_lat [ring exit]: "ib_atomic_lat -n 64", " 8 64 ", 64,
    atomic_lat_duration [ring]: "ib_atomic_lat -D 1", " 8 ", 1..,
    atomic_lat_events [ring]: "ib_atomic_lat -e -n 64", " 8 64 ", 64,
}
