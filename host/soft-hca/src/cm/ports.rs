//! Allocates RDMA-CM port numbers among a user's guests. A binding is a name in the abstract socket
//! namespace.
//!
//! Bindings with different names can conflict too: a wildcard conflicts with every address that it
//! covers. So a binder first takes its own name and then looks for conflicting ones. If two race,
//! at least one sees the other.

use std::collections::HashSet;
use std::fmt;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::os::fd::OwnedFd;

use rustix::net::{self, Shutdown, SocketType};
use rustix::process::geteuid;
use verbring_abi::Errno;

use super::{errno, random};
use crate::fabric::{self, abstract_address, unix_socket};

/// Linux's default range.
const EPHEMERAL: RangeInclusive<u16> = 32768..=60999;
/// How many seemingly free ports a wildcard bind tries, in case others take them first.
const MOST_RACES: usize = 16;
/// A shared binding's name has a random suffix, so nobody can probe for it. It therefore also holds
/// one of this many *marks*: fixed names that show that the port is in use.
const MARKS: usize = 16;

/// The addresses that a binding covers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    One(IpAddr),
    Ipv4,
    Ipv6,
    All,
}

impl Scope {
    pub fn new(address: IpAddr, one_family: Option<bool>) -> Self {
        match (address, one_family) {
            _ if !address.is_unspecified() => Self::One(address),
            (IpAddr::V4(_), None | Some(true)) => Self::Ipv4,
            (IpAddr::V6(_), Some(true)) => Self::Ipv6,
            _ => Self::All,
        }
    }

    /// The scopes that cover `address`, narrowest first.
    pub fn around(address: IpAddr) -> [Self; 3] {
        [Self::One(address), if address.is_ipv4() { Self::Ipv4 } else { Self::Ipv6 }, Self::All]
    }

    pub fn covers(self, other: Self) -> bool {
        match other {
            Self::One(address) => Self::around(address).contains(&self),
            _ => self == other || self == Self::All,
        }
    }

    fn parse(text: &str) -> Option<Self> {
        let wildcard =
            [Self::Ipv4, Self::Ipv6, Self::All].into_iter().find(|it| it.to_string() == text);
        wildcard.or_else(|| text.parse().ok().map(Self::One))
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::One(address) => address.fmt(f),
            Self::Ipv4 => f.write_str("ipv4"),
            Self::Ipv6 => f.write_str("ipv6"),
            Self::All => f.write_str("all"),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Binding {
    pub space: u16,
    pub number: u16,
    pub scope: Scope,
}

impl Binding {
    /// The prefix of all names of this `kind` in the port space.
    fn space_prefix(self, kind: &str) -> String {
        format!("verbring-{kind}-{}-{:x}-", geteuid().as_raw(), self.space)
    }

    /// The prefix of all names of this `kind` for this port number, whatever their scope.
    fn prefix(self, kind: &str) -> String {
        format!("{}{}-", self.space_prefix(kind), self.number)
    }

    fn marks(self) -> impl Iterator<Item = String> {
        let prefix = self.prefix("mark");
        (0..MARKS).map(move |index| format!("{prefix}{index}"))
    }

    fn name(self, kind: &str) -> String {
        format!("{}{}", self.prefix(kind), self.scope)
    }

    /// The socket name on which this binding's listener accepts connections.
    pub fn listener(self) -> String {
        self.name("listen")
    }

    /// Lists the names of this `kind` for the port number, each as its scope and its suffix.
    fn neighbours(self, kind: &str) -> Result<Vec<(Scope, String)>, Errno> {
        let parse = |rest: &String| {
            let (scope, suffix) = rest.split_once('-').unwrap_or((rest, ""));
            Some((Scope::parse(scope)?, suffix.to_owned()))
        };
        let names = fabric::names_after(&self.prefix(kind)).map_err(errno)?;
        Ok(names.iter().filter_map(parse).collect())
    }

    /// The text that the port's holder has published with [`Port::show_owner`].
    pub fn owner(self) -> Option<String> {
        let mut owners = self.neighbours("owner").ok()?.into_iter();
        owners.find(|(scope, _)| scope.covers(self.scope)).map(|(_, owner)| owner)
    }
}

/// A binding that is held.
pub struct Port {
    pub binding: Binding,
    /// The random suffix of a shared binding's name. Empty for an exclusive binding.
    share: String,
    names: Vec<OwnedFd>,
}

/// Binds `name`. It uses a datagram socket, because others can probe that with `connect` without
/// queueing anything on it.
fn hold(name: &str) -> Result<OwnedFd, Errno> {
    let socket = unix_socket(SocketType::DGRAM).map_err(errno)?;
    net::shutdown(&socket, Shutdown::Read).map_err(errno)?;
    net::bind(&socket, &abstract_address(name).map_err(errno)?).map_err(errno)?;
    Ok(socket)
}

fn is_any_held(mut names: impl Iterator<Item = String>) -> Result<bool, Errno> {
    let probe = unix_socket(SocketType::DGRAM).map_err(errno)?;
    let reach = |name: &str| net::connect(&probe, &abstract_address(name)?);
    Ok(names.any(|name| reach(&name) != Err(rustix::io::Errno::CONNREFUSED)))
}

impl Port {
    /// Holds the name of an exclusive binding, without looking for conflicts with other names.
    fn exclusive(binding: Binding) -> Result<Self, Errno> {
        Ok(Self { binding, share: String::new(), names: vec![hold(&binding.name("port"))?] })
    }

    /// Port zero stands for any free one. Bindings that are all `shared` do not conflict.
    pub fn take(binding: Binding, shared: bool) -> Result<Self, Errno> {
        if binding.number == 0 {
            return Self::take_any(binding);
        }
        let port = if shared {
            let share = format!("{:x}{:x}", random()?, random()?);
            let mut names = vec![hold(&format!("{}-{share}", binding.name("port")))?];
            // If every mark is taken, their holders already show that the port is in use.
            names.extend(binding.marks().find_map(|mark| hold(&mark).ok()));
            Self { binding, share, names }
        } else {
            Self::exclusive(binding)?
        };
        port.check_neighbours(None).map(|()| port)
    }

    fn take_any(binding: Binding) -> Result<Self, Errno> {
        let start = random()? as usize % EPHEMERAL.len();
        let numbers = EPHEMERAL.cycle().skip(start).take(EPHEMERAL.len());
        let mut candidates = numbers.map(|number| Binding { number, ..binding });
        let is_decided = |outcome: &Result<Self, Errno>| !matches!(outcome, Err(Errno::EADDRINUSE));
        let outcome = if let Scope::One(address) = binding.scope {
            candidates.find_map(|next| Some(Self::take_unlisted(next, address)).filter(is_decided))
        } else {
            // Each try reads the list of all names, which is slow. Read it once first, to skip the
            // ports that are taken.
            let names = fabric::names_after(&binding.space_prefix("port")).map_err(errno)?;
            let number = |name: &String| name.split('-').next()?.parse::<u16>().ok();
            let taken = HashSet::<u16>::from_iter(names.iter().filter_map(number));
            let free = candidates.filter(|next| !taken.contains(&next.number)).take(MOST_RACES);
            free.map(|next| Self::take(next, false)).find(is_decided)
        };
        outcome.unwrap_or(Err(Errno::EADDRNOTAVAIL))
    }

    /// Binds one address exclusively. Every outgoing connection does this, so it probes the few
    /// names that could conflict instead of listing all names.
    fn take_unlisted(binding: Binding, address: IpAddr) -> Result<Self, Errno> {
        let port = Self::exclusive(binding)?;
        let [_, wildcards @ ..] = Scope::around(address).map(|scope| Binding { scope, ..binding });
        let rivals = wildcards.into_iter().map(|wildcard| wildcard.name("port"));
        if is_any_held(rivals.chain(binding.marks()))? {
            return Err(Errno::EADDRINUSE);
        }
        Ok(port)
    }

    /// Fails if a binding conflicts with this one, other than the `predecessor` that it will
    /// replace.
    fn check_neighbours(&self, predecessor: Option<&Self>) -> Result<(), Errno> {
        let own = self.binding.scope;
        for (scope, share) in self.binding.neighbours("port")? {
            let is = |port: &Self| port.binding.scope == scope && port.share == share;
            let is_shared = !share.is_empty() && !self.share.is_empty();
            let overlaps = own.covers(scope) || scope.covers(own);
            if overlaps && !is_shared && !is(self) && !predecessor.is_some_and(is) {
                return Err(Errno::EADDRINUSE);
            }
        }
        Ok(())
    }

    /// Makes the binding exclusive, as a listener's must be, and changes its scope to `scope`.
    pub fn make_exclusive(&mut self, scope: Scope) -> Result<(), Errno> {
        if self.share.is_empty() && self.binding.scope == scope {
            return Ok(());
        }
        let mut new = Self::exclusive(Binding { scope, ..self.binding })?;
        new.check_neighbours(Some(self))?;
        new.names.extend(self.names.drain(1..));
        *self = new;
        Ok(())
    }

    /// Publishes `owner` as the port's holder, for [`Binding::owner`] to find.
    pub fn show_owner(&mut self, owner: &str) -> Result<(), Errno> {
        match hold(&format!("{}-{owner}", self.binding.name("owner"))) {
            // Another of this adapter's identifiers shares the port.
            Err(Errno::EADDRINUSE) => Ok(()),
            held => held.map(|name| self.names.push(name)),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

    /// In a port space that nobody else has.
    fn binding(number: u16, scope: Scope) -> Binding {
        Binding { space: 0x8000 | std::process::id() as u16, number, scope }
    }

    #[test]
    fn a_shared_port_is_not_handed_out_while_anybody_has_it() {
        let own = binding(7, Scope::One(LOOPBACK));
        let [first, second] =
            [own.scope, Scope::Ipv4].map(|scope| Port::take(binding(7, scope), true));
        for sharer in [first, second] {
            assert_eq!(Port::take_unlisted(own, LOOPBACK).err(), Some(Errno::EADDRINUSE));
            drop(sharer.unwrap());
        }
        assert!(Port::take_unlisted(own, LOOPBACK).is_ok());
    }

    /// More ports in a row are taken than it may try, so it must skip them without trying.
    #[test]
    fn a_wildcard_passes_over_the_ports_that_are_taken() {
        let taken = EPHEMERAL.take(600).map(|number| binding(number, Scope::One(LOOPBACK)));
        let _held = Vec::from_iter(taken.map(|it| hold(&it.name("port")).unwrap()));
        for _ in 0..300 {
            let number = Port::take(binding(0, Scope::Ipv4), false).unwrap().binding.number;
            assert!(number >= EPHEMERAL.start() + 600, "{number}");
        }
    }
}
