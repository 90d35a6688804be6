//! C programs on `<infiniband/verbs.h>`, for what only the guests' `libibverbs.so.1` does.

use std::path::Path;

use verbring_testing::{compile_c, has_file, has_kvm, run};

use crate::{HEADER, TRANSPORTS, verbring_run};

macro_rules! programs {
    ($($name:ident)*) => {$(
        #[test]
        fn $name() {
            passes(concat!("../../tests/programs/api/", stringify!($name), ".c"));
        }
    )*};
}

programs!(errors events objects tables work);

fn passes(source: &str) {
    if !has_file(HEADER) {
        return;
    }
    let (source, folder) =
        (Path::new(env!("CARGO_MANIFEST_DIR")).join(source), tempfile::tempdir().unwrap());
    let program = compile_c(&source, folder.path(), &["-libverbs"]);
    if !has_kvm() {
        return;
    }
    for transport in TRANSPORTS {
        let found = run(verbring_run().args(["--transport", transport]).arg(&program));
        assert_eq!((&*found.stderr, &*found.stdout), ("", "passed\n"), "on {transport}");
        found.success();
    }
}
