//! C programs on `<infiniband/verbs.h>`, for what only the guests' `libibverbs.so.1` does.

use verbring_testing::{compile_c, has_kvm, has_verbs_header, in_repository, run};

use crate::{TRANSPORTS, verbring_run};

macro_rules! programs {
    ($($name:ident)*) => {$(
        #[test]
        fn $name() {
            passes(concat!("tests/programs/api/", stringify!($name), ".c"));
        }
    )*};
}

programs!(errors events exec objects tables work);

fn passes(source: &str) {
    if !has_verbs_header() {
        return;
    }
    let (source, folder) = (in_repository(source), tempfile::tempdir().unwrap());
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
