//! Where `--gdb` listens, and whom it lets in.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use verbring_testing::{Running, has_kvm, is_root, run};

use crate::{gdb, has_kvm_and_gdb, verbring_run_in};

/// A runner that waits for gdb, and the target that it has named.
fn waiting(folder: &Path, socket: &str) -> (Running, String) {
    let mut runner =
        Running::start(verbring_run_in(folder, "0").args(["--gdb", socket, "echo", "ran"]));
    let target = runner.wait_until("target", |runner| {
        Some(runner.stderr().split_once("target remote ")?.1.strip_suffix('\n')?.to_owned())
    });
    (runner, target)
}

fn let_run(folder: &Path, runner: Running, target: &str) -> String {
    assert_eq!(runner.stdout(), "");
    run(&mut gdb(folder, &[&format!("target remote {target}"), "continue"])).success();
    let end = runner.finish();
    assert_eq!(end.stdout, "ran\n");
    end.stderr
}

#[test]
fn a_port_is_bound_on_loopback_and_only_for_this_user() {
    if !has_kvm_and_gdb() {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let (runner, target) = waiting(folder.path(), "0");
    let port: u16 = target.strip_prefix("127.0.0.1:").unwrap().parse().unwrap();
    let table = fs::read_to_string("/proc/net/tcp").unwrap();
    assert!(table.contains(&format!("0100007F:{port:04X} 00000000:0000 0A")), "{table}");
    let tries_stranger = is_root();
    if tries_stranger {
        let script = format!("exec 3<>/dev/tcp/127.0.0.1/{port} && printf '$g#67' >&3; cat <&3");
        assert_eq!(run(Command::new("bash").args(["-c", &script]).uid(65534)).stdout, "");
    }
    assert_eq!(let_run(folder.path(), runner, &target).contains("refused"), tries_stranger);
}

#[test]
fn a_socket_is_private_and_takes_the_place_only_of_an_abandoned_one() {
    if !has_kvm_and_gdb() {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let refuse = |name| {
        let end = run(verbring_run_in(folder.path(), "0").args(["--gdb", name, "true"]));
        assert!(end.status.code() == Some(125) && end.stderr.contains("in use"), "{end:?}");
    };
    fs::write(folder.path().join("file"), "kept").unwrap();
    refuse("file");
    assert_eq!(fs::read_to_string(folder.path().join("file")).unwrap(), "kept");

    drop(waiting(folder.path(), "socket"));
    let (runner, target) = waiting(folder.path(), "socket");
    assert_eq!(fs::metadata(folder.path().join("socket")).unwrap().mode() & 0o777, 0o600);
    refuse("socket");
    let_run(folder.path(), runner, &target);
    assert!(!folder.path().join("socket").exists());
}

#[test]
fn a_peer_that_talks_nonsense_is_dropped() {
    if has_kvm() {
        let (runner, target) = waiting("/".as_ref(), "0");
        let mut peer = TcpStream::connect(target).unwrap();
        peer.write_all(b"$mffffffffffffffff,1#2a$nonsense#00").unwrap();
        let end = runner.finish();
        let mut answer = String::new();
        peer.read_to_string(&mut answer).unwrap();
        assert!(answer.starts_with("+$E") && end.stderr.contains("lost gdb"), "{answer} {end:?}");
        assert_eq!(end.success(), "ran\n");
    }
}
