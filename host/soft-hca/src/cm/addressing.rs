//! Binding, and resolving addresses. Every address of this machine leads to the software adapter.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use nix::ifaddrs::getifaddrs;
use verbring_abi::Errno;
use verbring_abi::verbs::cm::event;

use super::ports::{Binding, Port, Scope};
use super::route::Station;
use super::{Manager, State, errno, require, sockets};

fn is_local(address: IpAddr) -> Result<bool, Errno> {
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

fn wildcard(family: SocketAddr) -> IpAddr {
    if family.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() }
}

/// The address from which this machine reaches `destination`, if the adapter can.
fn source_for(destination: SocketAddr) -> Result<Option<IpAddr>, Errno> {
    let address = destination.ip();
    if address.is_unspecified() || address.is_multicast() {
        return Ok(Some(loopback(destination)));
    }
    Ok(is_local(address)?.then_some(address))
}

impl Manager {
    pub(super) fn bind_to(&mut self, id: u32, address: SocketAddr) -> Result<(), Errno> {
        require(self.id(id).state == State::Idle)?;
        if !address.ip().is_unspecified() && !is_local(address.ip())? {
            return Err(Errno::EADDRNOTAVAIL);
        }
        self.take_port(id, address)
    }

    fn take_port(&mut self, id: u32, mut address: SocketAddr) -> Result<(), Errno> {
        let owner = self.local.station;
        let identifier = self.id(id);
        let scope = Scope::new(address.ip(), identifier.one_family);
        let binding = Binding { space: identifier.space, number: address.port(), scope };
        let mut port = Port::take(binding, identifier.reuses_address)?;
        if identifier.is_datagram() {
            port.show_owner(&owner.to_text())?;
        }
        address.set_port(port.binding.number);
        (identifier.source, identifier.port) = (Some(address), Some(port));
        identifier.destination = Some((wildcard(address), 0).into());
        self.enter(id, State::Bound, None);
        Ok(())
    }

    pub(super) fn resolve(
        &mut self,
        id: u32,
        source: Option<SocketAddr>,
        destination: SocketAddr,
    ) -> Result<(), Errno> {
        let nearest = source_for(destination)?;
        match (self.id(id).state, source) {
            (State::Idle, Some(source)) => self.bind_to(id, source)?,
            (State::Idle, None) => {
                let mut source = destination;
                source.set_ip(nearest.unwrap_or(wildcard(destination)));
                source.set_port(0);
                self.take_port(id, source)?;
            }
            (state, _) => require(state == State::Bound)?,
        }
        let identifier = self.id(id);
        let source = identifier.source.as_mut().expect("a bound identifier has an address");
        require(source.is_ipv4() == destination.is_ipv4())?;
        identifier.destination = Some(destination);
        let Some(nearest) = nearest else {
            tracing::debug!(%destination, "the software adapter reaches only this machine");
            self.raise(id, event::ADDR_ERROR, -Errno::EHOSTUNREACH.0);
            return Ok(());
        };
        if source.ip().is_unspecified() {
            source.set_ip(nearest);
        }
        self.enter(id, State::AddressResolved, None);
        self.raise(id, event::ADDR_RESOLVED, 0);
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

    pub(super) fn start_listening(&mut self, id: u32) -> Result<(), Errno> {
        if self.id(id).state != State::Bound {
            self.bind_to(id, (Ipv4Addr::UNSPECIFIED, 0).into())?;
        }
        let identifier = self.id(id);
        let (source, port) = identifier.source.zip(identifier.port.as_mut()).expect("it is bound");
        port.make_exclusive(Scope::new(source.ip(), identifier.one_family))?;
        let socket = sockets::listen(&port.binding.listener()).map_err(errno)?;
        self.id(id).socket = Some(self.watcher.watch(socket, id).map_err(errno)?);
        self.enter(id, State::Listening, None);
        Ok(())
    }
}
