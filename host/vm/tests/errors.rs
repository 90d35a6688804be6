//! What a user is told about a program or a size that cannot work. None of this needs KVM.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use verbring_vm::{Error, Program, Vm};

#[track_caller]
fn says(error: Error, status: i32, words: &str) {
    let line = error.to_string();
    assert!(line.contains(words) && !line.contains('\n'), "{line}");
    assert_eq!(error.exit_status(), status, "{line}");
}

fn find(content: &[u8], mode: u32) -> Result<Program, Error> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, content).unwrap();
    fs::set_permissions(&file, Permissions::from_mode(mode)).unwrap();
    Program::find(file.path().as_os_str(), &[])
}

fn shell() -> Vec<u8> {
    fs::read("/bin/sh").unwrap()
}

#[test]
fn a_missing_program_is_not_found() {
    for name in ["verbring-no-such-program", "./no/such/program", ""] {
        says(Program::find(name.as_ref(), &[]).unwrap_err(), 127, "no such program");
    }
}

#[test]
fn a_folder_or_plain_file_cannot_run() {
    says(Program::find("/".as_ref(), &[]).unwrap_err(), 126, "not a regular file");
    says(find(&shell(), 0o644).unwrap_err(), 126, "Permission denied");
    says(find(b"", 0o755).unwrap_err(), 126, "not an ELF program");
}

#[test]
fn a_script_needs_its_interpreter() {
    let error = find(b"#!/bin/sh\r\necho\r\n", 0o755).unwrap_err();
    says(error, 127, r#"missing interpreter "/bin/sh\r""#);
    says(find(b"#!\n", 0o755).unwrap_err(), 126, "#! script");
    says(find(b"#!/etc/passwd\n", 0o755).unwrap_err(), 126, "Permission denied");
}

#[test]
fn a_script_cannot_be_its_own_interpreter() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, format!("#!{}\n", file.path().display())).unwrap();
    fs::set_permissions(&file, Permissions::from_mode(0o755)).unwrap();
    says(Program::find(file.path().as_os_str(), &[]).unwrap_err(), 126, "Too many levels");
}

#[test]
fn another_architecture_is_refused() {
    for (offset, value) in [(4, 1), (18, 183)] {
        let mut program = shell();
        program[offset] = value;
        says(find(&program, 0o755).unwrap_err(), 126, "another architecture");
    }
}

#[test]
fn a_truncated_program_is_refused() {
    for len in [4, 40, 100, 5000] {
        says(find(&shell()[..len], 0o755).unwrap_err(), 126, "truncated or malformed");
    }
}

#[test]
fn no_damaged_header_byte_gets_a_status_of_the_runners() {
    let mut program = shell();
    for offset in 0..800 {
        program[offset] ^= 0xff;
        let status = find(&program, 0o755).err().map(|error| error.exit_status());
        assert_ne!(status, Some(125), "byte {offset}");
        program[offset] ^= 0xff;
    }
}

#[test]
fn a_missing_loader_is_named() {
    let mut program = shell();
    let loader = program.windows(4).position(|bytes| bytes == b"/ld-").unwrap();
    program[loader + 1] = b'X';
    says(find(&program, 0o755).unwrap_err(), 127, "/Xd-");
}

#[test]
fn impossible_memory_sizes_name_the_limit() {
    says(Vm::new(1 << 20).unwrap_err(), 125, "at least 32 MiB");
    says(Vm::new(u64::MAX).unwrap_err(), 125, "at most 256 GiB");
}
