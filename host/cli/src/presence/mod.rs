//! The files by which programs in the guest find the verbs device, and those that MPI needs there.

mod library;

use verbring_host::hca::Hca;
use verbring_soft_hca::SoftHca;
use verbring_vm::{Placeholder, Vm};

// The guest's loader finds `spin.c` and `yield.c` under these names, in the first folder that it tries.
pub const SPIN_LIBRARY: &str = "libverbring-spin.so";
pub const YIELD_LIBRARY: &str = "libverbring-yield.so";

/// The software adapter's entry in Open MPI's table of devices, without which every job begins with
/// a warning. Eager RDMA needs the last byte of a write to arrive last, which a copy does not promise.
const OPEN_MPI_PROFILE: &str = "\
[verbring software adapter]
vendor_id = 0xffffff
vendor_part_id = 0
use_eager_rdma = 0
mtu = 4096
max_inline_data = 128
";

pub fn announce(vm: &mut Vm, hca: &dyn Hca) -> anyhow::Result<()> {
    // Some programs pass the second name to `dlopen`.
    for name in [library::NAME, "libibverbs.so"] {
        vm.substitute_file_with(name, library::in_place_of);
    }
    vm.substitute_file(SPIN_LIBRARY, include_bytes!(concat!(env!("OUT_DIR"), "/spin.so")))?;
    vm.substitute_file(YIELD_LIBRARY, include_bytes!(concat!(env!("OUT_DIR"), "/yield.so")))?;
    // Open MPI tests the first before it calls any verb, and UCX the second, by the `dev_name`
    // that the library gives.
    vm.add_placeholder("/sys/class/infiniband".as_ref(), Placeholder::Folder);
    vm.add_placeholder("/dev/infiniband/verbring0".as_ref(), Placeholder::Device);
    if hca.name() == SoftHca::NAME {
        vm.substitute_file("mca-btl-openib-device-params.ini", OPEN_MPI_PROFILE.as_bytes())?;
    }
    Ok(())
}
