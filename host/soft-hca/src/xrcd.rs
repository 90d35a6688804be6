//! XRC domains. Within one adapter, opening the same file twice gives the same domain.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use verbring_abi::Errno;
use verbring_host::hca::{Qp, Xrcd};

use crate::adapter::{Adapter, Domain, owned};
use crate::qp;

pub struct XrcDomain {
    /// Takes a number from the protection domains, so that its tag differs from that of every key.
    pub domain: Domain,
    /// The file's device and inode numbers, and the file itself. Keeping it open stops the inode
    /// number from being reused.
    file: Option<((u64, u64), File)>,
    targets: Mutex<HashMap<u32, Weak<qp::Handle>>>,
}

impl XrcDomain {
    pub fn open(
        adapter: &Arc<Adapter>,
        file: Option<File>,
        flags: i32,
    ) -> Result<Arc<Self>, Errno> {
        let identify = |file: File| file.metadata().map(|about| ((about.dev(), about.ino()), file));
        let file = file.map(identify).transpose().map_err(|_| Errno::EIO)?;
        let mut named = adapter.xrcds.lock();
        named.retain(|domain| domain.strong_count() > 0);
        let id = |file: &Option<((u64, u64), File)>| file.as_ref().map(|(id, _)| *id);
        match named.iter().filter_map(Weak::upgrade).find(|domain| id(&domain.file) == id(&file)) {
            Some(_) if flags & libc::O_EXCL != 0 => Err(Errno::EINVAL),
            Some(known) => Ok(known),
            None if flags & libc::O_CREAT == 0 => Err(Errno::EAGAIN),
            None => {
                let domain = Domain::new(adapter)?;
                let new = Arc::new(Self { domain, file, targets: Mutex::default() });
                if new.file.is_some() {
                    named.push(Arc::downgrade(&new));
                }
                Ok(new)
            }
        }
    }

    pub fn add_target(&self, qp: &Arc<qp::Handle>) {
        self.targets.lock().insert(qp.number(), Arc::downgrade(qp));
    }

    pub fn remove_target(&self, number: u32) {
        self.targets.lock().remove(&number);
    }

    /// One of the domain's receiving queue pairs.
    pub fn target(&self, number: u32) -> Option<Arc<qp::Handle>> {
        self.targets.lock().get(&number)?.upgrade()
    }
}

impl Xrcd for XrcDomain {}

owned!(XrcDomain, domain.adapter);
