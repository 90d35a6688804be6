//! Programs on each release of rdma-core. Release 44 is Debian's, and the others conda-forge's.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use verbring_fixture::{expect_carried_by, sends_in};
use verbring_host::stats::Stats;
use verbring_testing::{conda_prefix, has_kvm, has_programs, run, run_server_and_client};

use crate::library::exports;
use crate::verbring_run;

struct Release {
    programs: PathBuf,
    libraries: PathBuf,
}

impl Release {
    /// Nothing if the test must be skipped.
    fn find(environment: Option<&str>) -> Option<Self> {
        if !(has_kvm() && has_programs(&["ibv_devinfo", "ib_write_bw", "ucx_perftest"])) {
            return None;
        }
        let (prefix, libraries) = match environment {
            Some(name) => (conda_prefix(name)?, "lib"),
            None => ("/usr".into(), "lib/x86_64-linux-gnu"),
        };
        Some(Self { programs: prefix.join("bin"), libraries: prefix.join(libraries) })
    }

    fn the_guests_library_has_every_name_of_the_original(&self) {
        let copy = tempfile::NamedTempFile::new().unwrap();
        let original = self.libraries.join("libibverbs.so.1");
        let mut cat = verbring_run();
        let status = cat.arg("cat").arg(&original).stdout(copy.reopen().unwrap()).status();
        assert!(status.unwrap().success());
        let ours = exports(copy.path());
        assert!(ours.contains("verbring_spare_tables@@VERBRING_SPARE"));
        // Ours keeps the default version of the two private functions that it really has.
        let mut missing = &exports(&original) - &ours;
        missing.retain(|name| !name.contains("query_gid_type") && !name.contains("wr_opcode_str"));
        assert_eq!(Vec::from_iter(missing), [""; 0]);
    }

    fn devinfo(&self) {
        let found = run(verbring_run().arg(self.programs.join("ibv_devinfo")).arg("-v"));
        assert_eq!(found.stderr, "");
        let report = found.success();
        for words in ["soft0", "PORT_ACTIVE", "GID[  0]"] {
            assert!(report.contains(words), "no {words:?} in {report}");
        }
    }

    /// conda-forge has no perftest, so Debian's loads each release's libraries and providers.
    fn perftest(&self) {
        let (printed, sends) = on_rings(|side| {
            side.env("LD_LIBRARY_PATH", &self.libraries).args(["ib_write_bw", "-n", "64"]);
        });
        assert!(printed.contains(" 65536 64 "), "{printed}");
        assert_eq!(sends, 64);
    }

    fn ucx_on_rc_verbs(&self) {
        let (printed, sends) = on_rings(|side| {
            side.arg(self.programs.join("ucx_perftest")).args(["-x", "rc_verbs", "-d", "soft0:1"]);
            side.args(["-t", "put_bw", "-D", "zcopy", "-s", "4096", "-n", "200", "-w", "10"]);
        });
        assert!(printed.contains("Final: 200 "), "{printed}");
        assert!(sends >= 200, "{sends} sends");
    }

    fn ucx_with_its_defaults(&self) {
        let found = run(verbring_run().arg(self.programs.join("ucx_info")).arg("-d"));
        assert!(!found.stdout.contains("ERROR") && found.stderr.is_empty(), "{found:?}");
        let transports = found.success();
        for (name, is_there) in [("posix", true), ("rc_verbs", true), ("cma", false)] {
            assert_eq!(transports.contains(&format!("Transport: {name}")), is_there, "{name}");
        }
        let printed = run_server_and_client(|_| {
            let mut side = verbring_run();
            side.arg(self.programs.join("ucx_perftest"));
            side.args(["-t", "tag_bw", "-s", "65536", "-n", "200", "-w", "10"]);
            side
        });
        assert!(printed.contains("Final: 200 ") && !printed.contains("UCX"), "{printed}");
    }
}

/// Runs a server and a client. Returns what they printed, and how many sends the client posted.
fn on_rings(add_program: impl Fn(&mut Command)) -> (String, u64) {
    let folder = tempfile::tempdir().unwrap();
    let printed = run_server_and_client(|name| {
        let mut side = verbring_run();
        add_program(side.arg("--stats").arg(folder.path().join(name)));
        side
    });
    let client = stats_in(&folder.path().join("client"));
    expect_carried_by("ring", &client);
    (printed, sends_in(&client))
}

fn stats_in(file: &Path) -> Stats {
    serde_json::from_slice(&fs::read(file).unwrap()).unwrap()
}

macro_rules! releases {
    ($($release:ident: $environment:expr,)*) => {$(
        mod $release {
            releases!(@tests $environment,
                the_guests_library_has_every_name_of_the_original devinfo perftest ucx_on_rc_verbs
                ucx_with_its_defaults
            );
        }
    )*};
    (@tests $environment:expr, $($test:ident)*) => {$(
        #[test]
        fn $test() {
            if let Some(release) = super::Release::find($environment) {
                release.$test();
            }
        }
    )*};
}

releases! {
    rdma_core_44: None,
    rdma_core_53: Some("rdma-core-53"),
    rdma_core_57: Some("rdma-core-57"),
    rdma_core_65: Some("openmpi-5"),
}
