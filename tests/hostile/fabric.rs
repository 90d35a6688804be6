//! Adapters that must not reach each other.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use verbring_fixture::{End, Guest, Setup, Wr};
use verbring_guest::Transport;
use verbring_guest::verbs::wc_status::RETRY_EXC_ERR;
use verbring_testing::with_time_limit;

use crate::log::{record_warnings, warnings};

fn end() -> End {
    let (guest, _) = Guest::soft(1, Transport::Ring);
    End::new(&Arc::new(guest), Setup::default())
}

/// Makes the end's adapter look like one of another version, whose segment begins differently.
fn change_version(end: &End) {
    let name = format!("-{} (deleted)", end.address().lid);
    let mut paths = fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().path());
    let segment = paths
        .find(|path| fs::read_link(path).is_ok_and(|to| to.to_string_lossy().ends_with(&name)));
    File::options().write(true).open(segment.unwrap()).unwrap().write_all_at(b"?", 7).unwrap();
}

#[test]
fn another_version_is_refused_with_one_clear_line() {
    with_time_limit(|| {
        record_warnings();
        let (a, b) = (end(), end());
        change_version(&b);
        End::join(&a, &b);
        a.slot(0).fill(1);
        a.post([Wr::write(1, [a.slot(0)], b.slot(0))]);
        a.sends.expect(1, RETRY_EXC_ERR);
        b.slot(0).expect_untouched();
        assert_eq!(warnings("incompatible version of verbring; use one version"), 1);
    });
}
