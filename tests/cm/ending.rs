//! A guest that ends with a channel open. Its device must still be shut down, since that gives the
//! adapter what the guest has posted last.

#[expect(dead_code, reason = "only the command reads statistics")]
#[path = "../../host/cli/src/device.rs"]
mod device;

use std::env;
use std::process::Command;
use std::sync::Arc;

use verbring_soft_hca::SoftHca;
use verbring_testing::{has_kvm, run};
use verbring_vm::{DEFAULT_MEMORY, Exit, Program, Vm};

/// A VM takes over its process, so the test starts itself again with this.
const NESTED: &str = "VERBRING_TEST_NESTED";

#[test]
fn an_open_channel_does_not_keep_the_device() {
    if !has_kvm() {
        return;
    }
    if env::var_os(NESTED).is_none() {
        let mut this_test = Command::new(env::current_exe().unwrap());
        let printed = run(this_test.arg("an_open_channel_does_not").env(NESTED, "")).success();
        return assert!(printed.contains(" 1 passed"), "{printed}");
    }
    let mut vm = Vm::new(DEFAULT_MEMORY).unwrap();
    let adapter = Arc::new(SoftHca::new().unwrap());
    drop(device::attach(&mut vm, adapter.clone(), Default::default()).unwrap());
    let script = ["-c".into(), "exec 3<>/dev/infiniband/rdma_cm".into()];
    let end = vm.run(Program::find("sh".as_ref(), &script).unwrap()).unwrap();
    assert!(matches!(end, Exit::Code(0)), "{end:?}");
    assert_eq!(Arc::strong_count(&adapter), 1);
}
