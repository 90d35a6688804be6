//! The libibverbs providers that may serve a guest, and how they differ.
//!
//! A provider gets work requests that hold guest addresses, for regions whose IOVA may differ from
//! their host address. That is safe only if the provider never dereferences those addresses, and if
//! its kernel driver does not confuse the IOVA with the host address. So a provider is accepted
//! only if its source has been read for both.

use std::ffi::{CStr, OsStr, c_void};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use verbring_abi::verbs::wc_fields::{DLID_PATH_BITS, SL, SLID};
use verbring_abi::verbs::wr_opcode::{BIND_MW, LOCAL_INV, SEND_WITH_INV};

/// What a kernel driver needs of a region's host address, given its IOVA.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placing {
    /// The address and the IOVA need only have the same offset within a page.
    Anywhere,
    /// They must be equal modulo the driver's largest page size. The driver chooses the page size
    /// from the address but programs the IOVA, so the adapter would otherwise access the wrong
    /// pages.
    Congruent,
    /// They must be equal, because the driver checks local SGEs against the host address.
    Equal,
}

/// How a receive that is posted in the error state comes to be flushed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LateFlush {
    /// By the adapter, or by the provider in the next poll and with no interrupt.
    Unaided,
    /// Only if the provider knew of the error state at the time of the post. It learns the state
    /// from `ibv_query_qp`.
    OnceQueried,
    /// When the queue pair is moved to the error state again. With such a provider, a queue pair
    /// may also enter that state without an event.
    OnceModified,
    /// Not at all, so the back end does it.
    Never,
}

#[derive(Debug)]
pub struct Provider {
    /// As in the name of its library.
    pub name: &'static str,
    pub placing: Placing,
    pub late_flush: LateFlush,
    /// The opcodes that its `ibv_post_send` refuses or garbles, one bit each.
    pub missing_opcodes: u32,
    /// The standard completion fields that it refuses in an extended CQ: first for a CQ without
    /// timestamps, then for one with them.
    pub missing_fields: (u32, u32),
    /// How many bytes it reads from a raw packet's first SGE without checking the SGE's length.
    pub packet_header: u32,
    /// Whether it copies inline data during the post. If not, it treats the SGE as one in
    /// registered memory.
    pub copies_inline_data: bool,
}

const PLAIN: Provider = Provider {
    name: "",
    placing: Placing::Anywhere,
    late_flush: LateFlush::Unaided,
    missing_opcodes: 0,
    missing_fields: (0, 0),
    packet_header: 0,
    copies_inline_data: true,
};

const WINDOW_OPCODES: u32 = 1 << LOCAL_INV | 1 << BIND_MW | 1 << SEND_WITH_INV;

/// The two providers of the kernel's rdmavt.
const RDMAVT: Provider = Provider {
    placing: Placing::Equal,
    late_flush: LateFlush::Never,
    copies_inline_data: false,
    ..PLAIN
};

/// The accepted providers. The entries describe their source in rdma-core 65.
const ACCEPTED: &[Provider] = &[
    Provider { name: "bnxt_re", missing_opcodes: WINDOW_OPCODES, ..PLAIN },
    Provider { name: "hfi1verbs", missing_opcodes: 1 << BIND_MW, ..RDMAVT },
    Provider { name: "ionic", ..PLAIN },
    Provider { name: "ipathverbs", missing_opcodes: WINDOW_OPCODES, ..RDMAVT },
    Provider {
        name: "irdma",
        late_flush: LateFlush::OnceQueried,
        missing_fields: (DLID_PATH_BITS, DLID_PATH_BITS),
        ..PLAIN
    },
    Provider {
        name: "mlx4",
        placing: Placing::Congruent,
        missing_fields: (0, SLID | SL),
        packet_header: 6,
        ..PLAIN
    },
    // Its driver chose page sizes as mlx4's does until about Linux 5.11.
    Provider { name: MLX5, placing: Placing::Congruent, ..PLAIN },
    Provider { name: "mthca", missing_opcodes: WINDOW_OPCODES, ..PLAIN },
    Provider { name: "qedr", missing_opcodes: 1 << LOCAL_INV | 1 << BIND_MW, ..PLAIN },
    Provider { name: "rxe", late_flush: LateFlush::OnceModified, ..PLAIN },
    Provider {
        name: "vmw_pvrdma",
        placing: Placing::Equal,
        missing_opcodes: WINDOW_OPCODES,
        copies_inline_data: false,
        ..PLAIN
    },
];

pub const MLX5: &str = "mlx5";

/// A guest's own `libibverbs.so.1`, which is library and provider in one.
const VERBRING: Provider = Provider { name: "ibverbs", ..PLAIN };
const VERBRING_VENDOR: u32 = 0xff_ffff;

/// The provider of this name, or why it is refused.
pub fn find(name: &str, vendor: u32) -> Result<&'static Provider, &'static str> {
    match (ACCEPTED.iter().find(|provider| provider.name == name), name) {
        (Some(provider), _) => Ok(provider),
        (None, "ibverbs") if vendor == VERBRING_VENDOR => Ok(&VERBRING),
        (None, "hns") => Err(
            "its provider copies small messages to the address in a request, which is the guest's",
        ),
        (None, "erdma" | "mana" | "ocrdma") => {
            Err("its provider refuses posts in the error state, so they could never be flushed")
        }
        (None, _) => Err("its provider has not been checked for following a guest's addresses"),
    }
}

/// The name of the provider whose library contains `function`. No public field of a device names
/// its provider, and the vendor ID is not enough, because a vendor can have several.
pub fn name_of(function: *const c_void) -> String {
    let mut info = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: on success the call has filled the structure, whose file name lasts while the
    // library is loaded.
    let file = unsafe {
        if libc::dladdr(function, info.as_mut_ptr()) == 0 {
            return String::new();
        }
        Path::new(OsStr::from_bytes(CStr::from_ptr(info.assume_init().dli_fname).to_bytes()))
    };
    name_in(&file.canonicalize().unwrap_or_else(|_| file.into()))
}

fn name_in(file: &Path) -> String {
    let file = file.file_name().unwrap_or_default().to_string_lossy();
    file.trim_start_matches("lib").split(['-', '.']).next().unwrap_or_default().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_provider_is_known_by_its_library() {
        let files = ["/usr/lib/libmlx5.so.1.24.44.0", "libibverbs/libbnxt_re-rdmav34.so"];
        assert_eq!(files.map(|file| name_in(file.as_ref())), ["mlx5", "bnxt_re"]);
        assert_eq!(name_of(libc::getpid as *const c_void), "c");
    }

    #[test]
    fn only_a_provider_that_has_been_read_is_accepted() {
        assert_eq!(find("mlx4", 0x02c9).unwrap().placing, Placing::Congruent);
        for name in ["hns", "mana", "tomorrow", "ibverbs", ""] {
            assert!(find(name, 0x02c9).is_err(), "{name}");
        }
    }
}
