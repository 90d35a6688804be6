//! The ports of the connection manager.

use verbring_abi::Errno;
use verbring_abi::ports::{CloseCmChannel, CmCommand, OpenCmChannel};

use super::Handlers;
use super::discovery::Context;
use crate::cm::CmChannel;
use crate::limits::Limit;
use crate::memory::LegacyPointer;

impl Handlers {
    pub fn new_cm_channel(&self) -> Result<CmChannel, Errno> {
        self.connections.open_channel(&*self.hca, &self.budget)
    }

    pub fn run_cm_command(&self, channel: &CmChannel, address: u64, len: u64) -> Result<(), Errno> {
        // Catch up with the rings first. Once a command reaches a peer, the peer may send at once,
        // so our receives must be posted. And an event must not overtake earlier completions.
        self.workers.submit_published();
        channel.write(&self.memory, LegacyPointer(address), len)
    }

    pub(super) fn open_cm_channel(&self, call: OpenCmChannel) -> Result<u64, Errno> {
        let mut objects = self.objects.write();
        let context = call.context;
        objects.get::<Context>(context)?;
        // The channel holds its own charge against the limit, so its table entry costs nothing.
        let charge = self.budget.overdraw(Limit::Channels, 0);
        objects.create(&self.memory, charge, &[context], |_| Ok((self.new_cm_channel()?, context)))
    }

    pub(super) fn close_cm_channel(&self, call: CloseCmChannel) -> Result<(), Errno> {
        self.after_submitting().destroy::<CmChannel>(call.channel)
    }

    pub(super) fn cm_command(&self, call: CmCommand) -> Result<(), Errno> {
        self.run_cm_command(self.objects.read().get(call.channel)?, call.command, call.len.into())
    }
}
