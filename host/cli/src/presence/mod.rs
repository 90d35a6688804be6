//! The files by which programs in the guest find the verbs device, and those that MPI needs there.

mod library;

use verbring_host::hca::Hca;
use verbring_soft_hca::SoftHca;
use verbring_vm::{Placeholder, Vm};

// The guest's loader finds `spin.c` and `yield.c` under these names, in the first folder that it tries.
pub const SPIN_LIBRARY: &str = "libverbring-spin.so";
pub const YIELD_LIBRARY: &str = "libverbring-yield.so";

/// Open MPI's entry for the vendor that every adapter shows. Without one, each job begins with a
/// warning and runs at an MTU of 1024. The port's MTU still applies if it is lower.
const OPEN_MPI_PROFILE: &str = "\
[verbring]
vendor_id = 0xffffff
vendor_part_id = 0
mtu = 4096
";
/// Eager RDMA would turn short sends, which guests carry themselves, into writes, which cost an exit.
const ON_SOFT_HCA: &str = "use_eager_rdma = 0\nmax_inline_data = 128\n";
/// Eager RDMA needs the last byte of a write to arrive last, which verbs do not promise. Open MPI
/// finds the inline size by trying.
const ON_REAL_HCA: &str = "use_eager_rdma = 0\n";

pub fn announce(vm: &mut Vm, hca: &dyn Hca) -> anyhow::Result<()> {
    // Some programs pass the second name to `dlopen`.
    for name in [library::NAME, "libibverbs.so"] {
        vm.substitute_file_with(name, library::in_place_of);
    }
    vm.substitute_file(SPIN_LIBRARY, include_bytes!(concat!(env!("OUT_DIR"), "/spin.so")))?;
    vm.substitute_file(YIELD_LIBRARY, include_bytes!(concat!(env!("OUT_DIR"), "/yield.so")))?;
    vm.substitute_file("libmlx4.so.1", include_bytes!(concat!(env!("OUT_DIR"), "/mlx4.so")))?;
    // Open MPI tests the first before it calls any verb, and UCX the second, by the `dev_name`
    // that the library gives.
    vm.add_placeholder("/sys/class/infiniband".as_ref(), Placeholder::Folder);
    vm.add_placeholder("/dev/infiniband/verbring0".as_ref(), Placeholder::Device);
    let rest = if SoftHca::is_named(hca.name()) { ON_SOFT_HCA } else { ON_REAL_HCA };
    vm.substitute_file(
        "mca-btl-openib-device-params.ini",
        [OPEN_MPI_PROFILE, rest].concat().as_bytes(),
    )?;
    Ok(())
}
