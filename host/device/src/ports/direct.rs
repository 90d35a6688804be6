//! The ports that set the direct path up.

use std::sync::Arc;

use verbring_abi::direct::{CONTROL_LINES, Control};
use verbring_abi::inbox::INBOX_LINES;
use verbring_abi::ports::{EnableDirect, MapPeer, Mapped, ShareQp, UnmapPeer, WakePeer, feature};
use verbring_abi::{Errno, Line};

use super::Handlers;
use super::queue_pairs::QueuePair;
use super::shared_queues::SharedQueue;
use crate::direct::Direct;
use crate::log::warn_rarely;
use crate::memory::Physical;

const INBOX_LEN: u64 = (INBOX_LINES * size_of::<Line>()) as u64;
const PAGE: u64 = 4096;

impl Handlers {
    fn direct(&self) -> Result<&Arc<Direct>, Errno> {
        self.workers.direct().ok_or(Errno::EOPNOTSUPP)
    }

    pub(super) fn enable_direct(&self, call: EnableDirect) -> Result<(), Errno> {
        let _objects = self.objects.write();
        let path = self.hca.direct_path().filter(|_| self.has_enabled(feature::DIRECT));
        let path = path.filter(|_| self.has_enabled(feature::RINGS)).ok_or(Errno::EOPNOTSUPP)?;
        let lines = self.memory.lines(Physical(call.control), CONTROL_LINES, &self.budget)?;
        let control = lines.map(Control::new);
        path.enable(control.clone())?;
        self.workers.use_direct(Direct::new(path, control));
        Ok(())
    }

    pub(super) fn share_qp(&self, call: ShareQp) -> Result<u64, Errno> {
        self.direct()?;
        let objects = self.after_submitting();
        let pair = objects.get::<QueuePair>(call.qp)?;
        let receives = match pair.init.srq {
            0 => &pair.receives,
            srq => &objects.get::<SharedQueue>(srq)?.receives,
        };
        let (sends, receives) =
            pair.sends.ring.as_ref().zip(receives.ring.as_ref()).ok_or(Errno::EINVAL)?;
        let permit = pair.qp.permit().ok_or(Errno::EOPNOTSUPP)?;
        // Share the receive ring first: the adapter lets the guest take the direct path as soon as
        // it has the send ring.
        receives.share()?;
        sends.share()?;
        Ok(permit)
    }

    pub(super) fn map_peer(&self, call: MapPeer) -> Mapped {
        self.try_map_peer(call)
            .unwrap_or_else(|errno| Mapped { errno: errno.0, ..Mapped::default() })
    }

    fn try_map_peer(&self, MapPeer { address }: MapPeer) -> Result<Mapped, Errno> {
        let direct = self.direct()?;
        let mapper = self.mapper.as_ref().ok_or(Errno::EOPNOTSUPP)?;
        if !address.is_multiple_of(PAGE) {
            return Err(Errno::EINVAL);
        }
        self.memory.check(Physical(address), 2 * INBOX_LEN as usize)?;
        if direct.mappings.lock().len() >= verbring_abi::direct::MAX_LINKS {
            return Err(Errno::ENOMEM);
        }
        let offer = direct.path.next_offer().ok_or(Errno::ENOENT)?;
        let map = |index: usize| {
            let (file, offset) = &offer.inboxes[index];
            let mapping = mapper.map(address + index as u64 * INBOX_LEN, INBOX_LEN, file, *offset);
            mapping.map_err(|error| {
                warn_rarely!(%error, "cannot map a peer's inbox; its messages go through the host");
                Errno::EFAULT
            })
        };
        let mappings = [map(0)?, map(1)?];
        direct.mappings.lock().insert(offer.peer, mappings);
        direct.path.link(offer.peer);
        Ok(Mapped { errno: 0, peer: offer.peer, link: offer.link, lid: offer.lid.into() })
    }

    pub(super) fn unmap_peer(&self, UnmapPeer { peer }: UnmapPeer) -> Result<(), Errno> {
        let direct = self.direct()?;
        let mappings = direct.mappings.lock().remove(&peer).ok_or(Errno::EINVAL)?;
        direct.path.unlink(peer);
        drop(mappings);
        Ok(())
    }

    pub(super) fn wake_peer(&self, WakePeer { peer }: WakePeer) {
        if let Ok(direct) = self.direct() {
            direct.path.wake_peer(peer);
        }
    }
}
