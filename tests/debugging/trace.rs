//! `--trace`.

use verbring_testing::{has_kvm, has_verbs_header, run};

use crate::guests::{self, program};
use crate::{assert_in_order, verbring_run};

#[test]
fn system_calls_have_their_names_arguments_and_results() {
    if !has_kvm() {
        return;
    }
    let end = run(verbring_run().arg("--trace").arg(program("running")).arg("calls"));
    let expected = [
        "] openat(AT_FDCWD, \"",
        "/libscale.so\", 0x80000, 00) = 3\n",
        r#"] read(3, "\x7fELF"#,
        r#"] access("/no such\n\x1b[2Jfile", 0x4) = -1 ENOENT"#,
        "] kcmp(0x1, 0x2, 0x3, 0x4, 0x5, 0x6) = -1 ENOSYS (verbring does not have this call)\n",
        "] syscall_0x3e7(",
        "] write(1, \"a line that is longer than a tra\"..., 41) = 41\n",
        "] exit_group(0)",
    ];
    assert_in_order(&end.stderr, &expected);
    assert!(end.stderr.lines().all(|line| line.contains(" TRACE ")), "{}", end.stderr);
}

#[test]
fn the_debug_log_names_an_unsupported_call() {
    if has_kvm() {
        let end = run(verbring_run().env("RUST_LOG", "debug").arg(program("running")).arg("calls"));
        assert_in_order(
            &end.stderr,
            &["unsupported system call kcmp\n", "unsupported system call 999\n"],
        );
    }
}

#[test]
fn verbs_have_their_names_arguments_and_results() {
    if !has_kvm() || !has_verbs_header() {
        return;
    }
    let end = run(verbring_run().arg("--trace").arg(guests::verbs()));
    let expected = [
        "] alloc_pd(context=0x",
        ") = 0x",
        ", cqe=77, cq_context=0x",
        "max_send_wr: ",
        "] modify_qp(qp=0x",
        "port_num: 9, ",
        ", attr_mask=0x39) failed: invalid argument (EINVAL)\n",
        "] destroy_qp(qp=0x",
        ") = 0\n",
    ];
    assert_in_order(&end.stderr, &expected);
}
