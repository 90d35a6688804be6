//! Flow rules: checking them, and finding those that take a frame.

use std::sync::Arc;

use verbring_abi::Errno;
use verbring_abi::verbs::{flow_flags, flow_spec_type, flow_type, ibv_flow_spec, ibv_gid};
use verbring_host::hca::FlowRule;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::headers::{Headers, is_multicast, layer};
use super::rss::Hash;
use crate::attributes::PORT;
use crate::qp::QueuePair;

/// Where a queue pair's frames go.
pub enum Receiver {
    /// Its own receive queue.
    Own(Arc<QueuePair>),
    /// RSS: the hash picks a work queue from an indirection table.
    Scaled(Hash, Arc<[Arc<QueuePair>]>),
}

impl Receiver {
    pub fn queue_for(&self, headers: &Headers) -> &Arc<QueuePair> {
        match self {
            Self::Own(queue) => queue,
            Self::Scaled(hash, table) => &table[hash.of(headers) as usize % table.len()],
        }
    }
}

pub struct Rule {
    pub receiver: Arc<Receiver>,
    /// Its queue pair's protection domain.
    pub pd: u32,
    /// An `IBV_FLOW_ATTR_*` type.
    kind: u32,
    /// A lower number is tried first.
    priority: u16,
    /// Whether a frame that it matches is kept from later rules.
    traps: bool,
    value: Headers,
    mask: Headers,
    pub tag: Option<u32>,
    drops: bool,
}

impl Rule {
    fn for_every_frame(receiver: Arc<Receiver>, pd: u32) -> Self {
        Self {
            receiver,
            pd,
            kind: flow_type::NORMAL,
            priority: 0,
            traps: true,
            value: Headers::new_zeroed(),
            mask: Headers::new_zeroed(),
            tag: None,
            drops: false,
        }
    }

    /// The rule for `ibv_attach_mcast` on a raw-packet queue pair. The last six bytes of the GID
    /// are the multicast MAC address.
    pub fn for_group(gid: ibv_gid, receiver: Arc<Receiver>, pd: u32) -> Result<Self, Errno> {
        let [.., a, b, c, d, e, f] = gid.raw;
        let group = [a, b, c, d, e, f];
        if !is_multicast(group) {
            return Err(Errno::EINVAL);
        }
        let mut rule = Self::for_every_frame(receiver, pd);
        rule.value.ethernet[..group.len()].copy_from_slice(&group);
        rule.mask.ethernet[..group.len()].fill(0xff);
        Ok(rule)
    }

    pub fn new(rule: &FlowRule, receiver: Arc<Receiver>, pd: u32) -> Result<Self, Errno> {
        let attr = rule.attr;
        if attr.flags & flow_flags::EGRESS != 0 {
            return Err(Errno::EOPNOTSUPP);
        }
        let mut checked = Self {
            kind: attr.flow_type,
            priority: attr.priority,
            traps: attr.flags & flow_flags::DONT_TRAP == 0,
            ..Self::for_every_frame(receiver, pd)
        };
        // One bit for the actions, and one for each of the layers 2 to 4.
        let mut levels = 0_u8;
        for spec in &rule.specs {
            let level = 1 << checked.add(spec)?;
            if levels & level != 0 {
                return Err(Errno::EINVAL);
            }
            levels |= level;
        }
        let is_sound = match attr.flow_type {
            flow_type::NORMAL => checked.traps || !checked.drops,
            flow_type::ALL_DEFAULT | flow_type::MC_DEFAULT => levels <= 1 && checked.traps,
            flow_type::SNIFFER => levels <= 1 && !checked.drops,
            _ => false,
        };
        if !is_sound || attr.port != PORT {
            return Err(Errno::EINVAL);
        }
        checked.value.layers = checked.mask.layers;
        for (value, mask) in checked.value.as_mut_bytes().iter_mut().zip(checked.mask.as_bytes()) {
            *value &= mask;
        }
        Ok(checked)
    }

    /// Adds one `ibv_flow_spec_*` to the rule. Returns its protocol layer, or zero for an action.
    fn add(&mut self, spec: &[u8]) -> Result<u8, Errno> {
        let (start, _) = ibv_flow_spec::read_from_prefix(spec).map_err(|_| Errno::EINVAL)?;
        // The value starts where its alignment puts it, and the mask follows.
        let filters = |offset: usize, value: &mut [u8], mask: &mut [u8]| {
            let both = spec.get(offset..offset + 2 * value.len()).ok_or(Errno::EINVAL)?;
            value.copy_from_slice(&both[..mask.len()]);
            mask.copy_from_slice(&both[value.len()..]);
            Ok::<(), Errno>(())
        };
        let Self { value, mask, .. } = self;
        match start.spec_type {
            flow_spec_type::ETH => {
                filters(6, &mut value.ethernet, &mut mask.ethernet)?;
                if mask.ethernet[14..] != [0, 0] {
                    mask.layers |= layer::VLAN;
                }
                Ok(2)
            }
            kind @ (flow_spec_type::IPV4 | flow_spec_type::IPV4_EXT) => {
                let len = if kind == flow_spec_type::IPV4 { 8 } else { 12 };
                filters(8, &mut value.ipv4[..len], &mut mask.ipv4[..len])?;
                mask.layers |= layer::IPV4;
                Ok(3)
            }
            flow_spec_type::IPV6 => {
                filters(8, &mut value.ipv6, &mut mask.ipv6)?;
                // The last byte is padding, and a flow label has 20 bits.
                mask.ipv6[39] = 0;
                mask.layers |= layer::IPV6;
                if value.ipv6[32..34] > [0, 0xf][..] { Err(Errno::EINVAL) } else { Ok(3) }
            }
            kind @ (flow_spec_type::TCP | flow_spec_type::UDP) => {
                filters(6, &mut value.ports, &mut mask.ports)?;
                mask.layers |= if kind == flow_spec_type::TCP { layer::TCP } else { layer::UDP };
                Ok(4)
            }
            flow_spec_type::ACTION_TAG => {
                let tag = spec.get(8..).and_then(|tag| u32::read_from_bytes(tag).ok());
                self.tag = Some(tag.ok_or(Errno::EINVAL)?);
                Ok(0)
            }
            flow_spec_type::ACTION_DROP => {
                self.drops = true;
                Ok(0)
            }
            _ => Err(Errno::EOPNOTSUPP),
        }
    }

    pub fn is_sniffer(&self) -> bool {
        self.kind == flow_type::SNIFFER
    }

    /// Rules are tried in ascending rank. Matching rules of equal rank all get the frame.
    fn rank(&self) -> u32 {
        match self.kind {
            flow_type::SNIFFER => 0,
            flow_type::NORMAL => 1 + u32::from(self.priority),
            _ => u32::MAX,
        }
    }

    fn matches(&self, headers: &Headers) -> bool {
        let [destination, _] = super::headers::addresses(&headers.ethernet);
        headers.matches(&self.value, &self.mask)
            && (self.kind != flow_type::MC_DEFAULT || is_multicast(destination))
    }
}

/// A port's rules, by rank.
#[derive(Default)]
pub struct Rules(Vec<Arc<Rule>>);

impl Rules {
    pub fn insert(&mut self, rule: Arc<Rule>) {
        let place = self.0.partition_point(|known| known.rank() <= rule.rank());
        self.0.insert(place, rule);
    }

    pub fn remove(&mut self, rule: &Arc<Rule>) {
        self.0.retain(|known| !Arc::ptr_eq(known, rule));
    }

    pub fn has_sniffer(&self) -> bool {
        self.0.first().is_some_and(|rule| rule.is_sniffer())
    }

    pub fn get(&self, index: usize) -> &Rule {
        &self.0[index]
    }

    /// Sets `found` to the indices of the rules that get a frame, among those that `may_take`
    /// accepts, with at most one rule for each queue pair. Returns whether a rule drops the frame.
    pub fn find(
        &self,
        headers: &Headers,
        may_take: impl Fn(&Rule) -> bool,
        found: &mut Vec<usize>,
    ) -> bool {
        found.clear();
        let mut trapped_at = None;
        let mut is_dropped = false;
        for (index, rule) in self.0.iter().enumerate() {
            if trapped_at.is_some_and(|rank| rank < rule.rank()) {
                break;
            }
            if !(may_take(rule) && rule.matches(headers)) {
                continue;
            }
            if rule.drops {
                found.retain(|earlier| self.0[*earlier].rank() < rule.rank());
                is_dropped = true;
                break;
            }
            if rule.traps && !rule.is_sniffer() {
                trapped_at = Some(rule.rank());
            }
            found.push(index);
        }
        // Keep each queue pair's first matching rule, but prefer any other rule to a sniffer.
        let receiver = |index: usize| Arc::as_ptr(&self.0[index].receiver);
        found.sort_unstable_by_key(|index| (receiver(*index), self.0[*index].is_sniffer(), *index));
        found.dedup_by_key(|index| receiver(*index));
        is_dropped
    }
}
