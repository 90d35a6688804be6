//! Binding, and resolving addresses. Every address of this machine leads to the software adapter.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use nix::ifaddrs::getifaddrs;
use verbring_abi::Errno;

use super::ports::{Binding, Port, Scope};
use super::route::Station;
use super::{Manager, State, errno};

pub fn is_local(address: IpAddr) -> Result<bool, Errno> {
    let address = address.to_canonical();
    if address.is_loopback() {
        return Ok(true);
    }
    let mut known = getifaddrs().map_err(errno)?.filter_map(|interface| interface.address);
    Ok(known.any(|known| match address {
        IpAddr::V4(v4) => known.as_sockaddr_in().is_some_and(|known| known.ip() == v4),
        IpAddr::V6(v6) => known.as_sockaddr_in6().is_some_and(|known| known.ip() == v6),
    }))
}

fn loopback(family: SocketAddr) -> IpAddr {
    if family.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() }
}

pub fn wildcard(family: SocketAddr) -> IpAddr {
    if family.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() }
}

/// The address from which this machine reaches `destination`, if the adapter can.
pub fn source_for(destination: SocketAddr) -> Result<Option<IpAddr>, Errno> {
    let address = destination.ip();
    if address.is_unspecified() || address.is_multicast() {
        return Ok(Some(loopback(destination)));
    }
    Ok(is_local(address)?.then_some(address))
}

impl Manager {
    pub(super) fn take_port(&mut self, id: u32, mut address: SocketAddr) -> Result<(), Errno> {
        let owner = self.local.station;
        let identifier = self.id(id);
        let scope = Scope::new(address.ip(), identifier.one_family);
        let binding = Binding { space: identifier.space, number: address.port(), scope };
        let mut port = Port::take(binding, identifier.reuses_address)?;
        if identifier.is_datagram() {
            port.show_owner(&owner.to_text())?;
        }
        address.set_port(port.binding.number);
        identifier.source = Some(address);
        identifier.port = Some(port);
        identifier.destination = Some((wildcard(address), 0).into());
        self.enter(id, State::Bound, None);
        Ok(())
    }

    /// Where an identifier's request goes. A wildcard stands for this machine.
    pub(super) fn target(&self, id: u32) -> SocketAddr {
        let mut target = self.ids[&id].destination.expect("the address is resolved");
        if target.ip().is_unspecified() {
            target.set_ip(loopback(target));
        }
        target
    }

    /// The best guess at the remote port when a route is resolved.
    ///
    /// All guests share this machine's IP addresses, so only the port number tells them apart.
    /// Datagrams may use a route without any handshake, so their route leads to the adapter that
    /// holds that port number. A connection gets this adapter for now, and learns the real peer
    /// from the REP.
    pub(super) fn likely_peer(&self, id: u32) -> Station {
        let identifier = &self.ids[&id];
        let target = self.target(id);
        let scope = Scope::One(target.ip());
        let binding = Binding { space: identifier.space, number: target.port(), scope };
        let owner = identifier.is_datagram().then(|| Station::from_text(&binding.owner()?));
        owner.flatten().unwrap_or(self.local.station)
    }
}
