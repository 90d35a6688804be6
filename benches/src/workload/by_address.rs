//! Connections that librdmacm makes between two subjects.

use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::Result;
use verbring_abi::verbs::cm::event;
use verbring_abi::verbs::{ibv_qp_attr, qp_attr_mask, qp_state};

use super::connection::capacity;
use super::messages::Messenger;
use crate::protocol::Outcome;
use crate::verbs::Verbs;
use crate::verbs::rdmacm::{Channel, Id};

/// One end of the connections. One subject listens, and the other connects to it.
pub struct Party<V: Verbs> {
    /// The listener, and the connection that carries messages.
    kept: Vec<Id>,
    channel: Rc<Channel>,
    port: u16,
    /// The queue pair for all timed connections, with its number. It is reset after each.
    qp: (V::Qp, u32),
    _cq: V::Cq,
    verbs: V,
}

/// Moves a queue pair from RESET to RTS, with the attributes that librdmacm gives for `id`.
fn follow<V: Verbs>(verbs: &V, qp: &mut V::Qp, id: &Id) -> Result<()> {
    for state in [qp_state::INIT, qp_state::RTR, qp_state::RTS] {
        let (attr, mask) = id.qp_attr(state)?;
        verbs.modify_qp(qp, &attr, mask)?;
    }
    Ok(())
}

impl<V: Verbs> Party<V> {
    pub fn new(verbs: V) -> Result<Self> {
        let _cq = verbs.create_cq(2)?;
        let qp = verbs.create_qp(&_cq, capacity(1, 1))?;
        Ok(Self { kept: Vec::new(), channel: Channel::open()?, port: 0, qp, _cq, verbs })
    }

    pub fn listen(&mut self) -> Result<u16> {
        let (listener, port) = self.channel.listen()?;
        self.kept.push(listener);
        Ok(port)
    }

    /// Connects a new messenger to the listener at `port`. If `port` is `None`, it accepts the next
    /// connection request instead.
    pub fn meet(&mut self, port: Option<u16>) -> Result<Messenger<V>> {
        let (mut messenger, number) = Messenger::unconnected(self.verbs.clone())?;
        let id = match port {
            Some(port) => self.channel.request(port, number, 0)?,
            None => self.channel.take_request()?.0,
        };
        messenger.connect_by(|verbs, qp| follow(verbs, qp, &id))?;
        if port.is_some() { id.establish() } else { id.accept(number) }?;
        self.port = port.unwrap_or(0);
        self.kept.push(id);
        Ok(messenger)
    }

    /// Connects and disconnects for `duration`. The private data of the last request tells the
    /// listener to stop.
    pub fn dial(&mut self, duration: Duration) -> Result<Outcome> {
        let start = Instant::now();
        let mut count = 0;
        let mut is_last = false;
        while !is_last {
            is_last = start.elapsed() >= duration;
            let id = self.channel.request(self.port, self.qp.1, is_last.into())?;
            follow(&self.verbs, &mut self.qp.0, &id)?;
            id.establish()?;
            id.disconnect()?;
            self.channel.expect(event::DISCONNECTED)?;
            self.reset()?;
            count += 1;
        }
        Ok(Outcome::new(count, start.elapsed()))
    }

    /// The other end of [`Party::dial`].
    pub fn pick_up(&mut self) -> Result<Outcome> {
        let start = Instant::now();
        let mut count = 0;
        let mut is_last = false;
        while !is_last {
            let (id, note) = self.channel.take_request()?;
            follow(&self.verbs, &mut self.qp.0, &id)?;
            id.accept(self.qp.1)?;
            self.channel.expect(event::DISCONNECTED)?;
            id.disconnect()?;
            self.reset()?;
            count += 1;
            is_last = note != 0;
        }
        Ok(Outcome::new(count, start.elapsed()))
    }

    fn reset(&mut self) -> Result<()> {
        let reset = ibv_qp_attr { qp_state: qp_state::RESET, ..Default::default() };
        Ok(self.verbs.modify_qp(&mut self.qp.0, &reset, qp_attr_mask::STATE)?)
    }
}
