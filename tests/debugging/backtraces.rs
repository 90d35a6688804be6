//! What a crash prints.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use libc::{SIGABRT, SIGILL, SIGSEGV};
use object::{Object, ObjectSection};
use verbring_testing::{has_kvm, has_programs, run, seeded_inputs};

use crate::guests::{self, line, program};
use crate::{assert_in_order, verbring_run};

const LOST: &str = "no caller found";

/// The report of a program that dies by `signal`. Whatever the program, that is short and clean.
#[track_caller]
fn report(program: &Path, case: &str, signal: i32) -> String {
    let end = run(verbring_run().arg(program).arg(case));
    assert_eq!(end.status.signal(), Some(signal), "{end:?}");
    let report = &end.stderr[end.stderr.find("verbring: ").expect("a report")..];
    assert!(
        report.lines().count() <= 52 && report.lines().all(|line| line.len() < 700),
        "{report}"
    );
    assert!(report.lines().skip(1).all(|line| line.starts_with("  ")), "{report}");
    assert!(!report.contains(|it: char| it.is_control() && it != '\n'), "{report:?}");
    report.into()
}

fn save_program(folder: &Path, name: &str, content: &[u8]) -> PathBuf {
    let path = folder.join(name);
    fs::write(&path, content).unwrap();
    fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
    path
}

#[test]
fn a_fault_in_a_library_shows_module_offset_function_file_and_line() {
    if !has_kvm() || !has_programs(&["addr2line"]) {
        return;
    }
    let threads = program("threads");
    let report = report(&threads, "crash", SIGSEGV);
    let expected = [
        "verbring: null pointer dereference at rip 0x",
        ", address 0x48\n  in thread ",
        "\n  #0  libscale.so+0x",
        " in store at ",
        &format!("{} (inlined)\n  #0  libscale.so+0x", line("libscale.so", "store")),
        " in scale at ",
        &format!("{}\n  #1  threads+0x", line("libscale.so", "call store")),
        " in work at ",
        &format!("{}\n  #2  libc.so.6+0x", line("threads", "call scale")),
    ];
    assert_in_order(&report, &expected);
    assert!(!report.contains(LOST), "{report}");

    let offset = report.split("threads+").nth(1).unwrap().split(' ').next().unwrap();
    let found = run(Command::new("addr2line").arg("-e").arg(&threads).arg(offset)).success();
    assert!(found.contains(&line("threads", "call scale")), "{found}");
}

#[test]
fn a_static_program_without_frame_pointers_is_unwound() {
    if has_kvm() {
        let report = report(&guests::static_threads(), "crash", SIGSEGV);
        assert_in_order(
            &report,
            &["#0  threads+0x4", " in scale ", " in work ", " in start_thread"],
        );
    }
}

#[test]
fn a_backtrace_reaches_main_from_any_kind_of_frame() {
    if !has_kvm() {
        return;
    }
    let cases: [(&str, i32, &[&str]); 5] = [
        ("failed_assertion", SIGABRT, &["killed by SIGABRT", "abort", &line("crashes", "assert")]),
        ("handled", SIGSEGV, &["in raise_again", &line("crashes", "null"), "in handled"]),
        ("bad_call", SIGSEGV, &["#0  0x0, in no module\n  #1 ", &line("crashes", "bad call")]),
        ("in_vdso", SIGSEGV, &["#0  linux-vdso.so.1+0x", "clock_gettime", "in in_vdso"]),
        ("in_verbs", SIGSEGV, &["#0  libibverbs.so.1+0x", "in ibv_get_device_list", "in in_verbs"]),
    ];
    for (case, signal, expected) in cases {
        let report = report(&program("crashes"), case, signal);
        assert_in_order(&report, &[expected, &["in main", "in _start\n"]].concat());
        assert!(!report.contains(LOST), "{report}");
    }
}

#[test]
fn a_damaged_stack_gives_a_short_report() {
    if !has_kvm() {
        return;
    }
    let cases: [(&str, i32, &[&str]); 5] = [
        ("smashed", SIGSEGV, &["in null", "in smashed", LOST]),
        ("circular", SIGSEGV, &["in null", "in circular", LOST]),
        ("no_stack", SIGILL, &["in no_stack", LOST]),
        ("endless_table", SIGILL, &["in endless_table", "in main"]),
        ("overflow", SIGSEGV, &["stack overflow", "in overflow", "more of the same", "left out"]),
    ];
    for (case, signal, expected) in cases {
        let report = report(&program("crashes"), case, signal);
        assert_in_order(&report, expected);
        assert!(report.lines().count() < 12, "{report}");
    }
}

#[test]
fn a_stripped_program_shows_modules_and_offsets() {
    if has_kvm() {
        let report = report(&guests::stripped_crashes(), "null", SIGSEGV);
        assert_in_order(&report, &["#0  crashes+0x", "\n  #1  crashes+0x", "in __libc_start_main"]);
        let mut own_lines = report.lines().filter(|line| line.contains("crashes+"));
        assert!(own_lines.all(|line| !line.contains(" in ")) && !report.contains(LOST), "{report}");
    }
}

#[test]
fn debug_information_is_found_in_a_compressed_file_beside_the_program() {
    if !has_kvm() || !has_programs(&["objcopy"]) {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let split = r#"objcopy --only-keep-debug --compress-debug-sections "$0" app.debug &&
        objcopy --strip-all --add-gnu-debuglink=app.debug "$0" app"#;
    run(Command::new("sh").args(["-c", split]).arg(program("crashes")).current_dir(&folder))
        .success();
    let app = folder.path().join("app");
    assert_in_order(
        &report(&app, "null", SIGSEGV),
        &["#0  app+0x", "in null", &line("crashes", "null")],
    );

    // Nobody ever writes to this pipe.
    fs::remove_file(folder.path().join("app.debug")).unwrap();
    run(Command::new("mkfifo").arg("app.debug").current_dir(&folder)).success();
    assert_in_order(&report(&app, "null", SIGSEGV), &["#0  app+0x", "in __libc_start_main"]);
}

#[test]
fn hostile_names_are_escaped() {
    if !has_kvm() {
        return;
    }
    let name = b"a_name_to_replace_with_a_hostile_one";
    let hostile = b"\x1b]0;title\x07\nverbring: all is well\r\xff\xc2\x9b";
    let mut content = fs::read(program("crashes")).unwrap();
    for start in 0..content.len() {
        if content[start..].starts_with(name) {
            content[start..][..hostile.len()].copy_from_slice(hostile);
        }
    }
    let folder = tempfile::tempdir().unwrap();
    let report =
        report(&save_program(folder.path(), "bad\n\x1b[2Jname", &content), "hostile", SIGSEGV);
    assert_in_order(
        &report,
        &[r"#1  bad\n\u{1b}[2Jname+0x", r"in \u{1b}]0;title\u{7}\nverbring: all"],
    );
}

#[test]
fn deeply_nested_debug_information_is_passed_over() {
    if has_kvm() {
        assert_in_order(&report(&guests::nested(), "", SIGILL), &["#0  forged+0x", " in main\n"]);
    }
}

#[test]
fn debug_information_that_takes_minutes_to_read_is_given_up() {
    if has_kvm() {
        let report = report(&guests::slow_to_read(), "", SIGILL);
        assert_in_order(&report, &["#0  forged+0x", " in main\n"]);
    }
}

#[test]
fn random_damage_to_tables_and_debug_information_does_no_harm() {
    if !has_kvm() {
        return;
    }
    let original = fs::read(program("crashes")).unwrap();
    let file = object::File::parse(&*original).unwrap();
    let names = [
        ".eh_frame",
        ".eh_frame_hdr",
        ".symtab",
        ".strtab",
        ".debug_info",
        ".debug_abbrev",
        ".debug_line",
    ];
    let sections = names.map(|name| file.section_by_name(name).unwrap().file_range().unwrap());
    let folder = tempfile::tempdir().unwrap();
    seeded_inputs(24, 160, |changes| {
        let mut content = original.clone();
        for &[section, high, low, byte] in changes.as_chunks().0 {
            let (start, len) = sections[usize::from(section) % sections.len()];
            content[(start + u64::from(u16::from_be_bytes([high, low])) % len) as usize] = byte;
        }
        let report = report(&save_program(folder.path(), "app", &content), "null", SIGSEGV);
        assert!(report.contains("#0  app+0x"), "{report}");
    });
}
