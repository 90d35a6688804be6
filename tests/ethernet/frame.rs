//! Frames to send, and flow rules as a C program lays them out.

use verbring_guest::verbs::{flow_spec_type, flow_type, ibv_flow_attr};
use zerocopy::IntoBytes;

pub type Mac = [u8; 6];

pub const BROADCAST: Mac = [0xff; 6];
/// Unicast addresses that are no port's own.
pub const ALICE: Mac = [0x0a, 0, 0, 0, 0, 1];
pub const BOB: Mac = [0x0a, 0, 0, 0, 0, 2];
pub const TCP: u8 = 6;
pub const UDP: u8 = 17;

/// An IP packet in a frame. Addresses of 16 bytes make it IPv6.
#[derive(Clone, Copy)]
pub struct Frame {
    pub to: Mac,
    pub from: Mac,
    pub vlan: Option<u16>,
    pub source: &'static [u8],
    pub destination: &'static [u8],
    pub tos: u8,
    pub protocol: u8,
    /// The flags and the offset of IPv4.
    pub fragment: u16,
    /// Words of IPv4 options.
    pub options: u8,
    pub source_port: u16,
    pub destination_port: u16,
}

pub const IPV4: Frame = Frame {
    to: BOB,
    from: ALICE,
    vlan: None,
    source: &[10, 1, 2, 3],
    destination: &[10, 4, 5, 6],
    tos: 0x28,
    protocol: UDP,
    fragment: 0x4000,
    options: 0,
    source_port: 1000,
    destination_port: 2000,
};
pub const IPV6: Frame = Frame { source: &[0x61; 16], destination: &[0x62; 16], ..IPV4 };
pub const FLOW_LABEL: u32 = 0xa_bcde;
pub const TTL: u8 = 33;

impl Frame {
    pub fn bytes(self) -> Vec<u8> {
        let mut bytes = [self.to, self.from].concat();
        if let Some(tag) = self.vlan {
            bytes.extend([0x8100, tag].map(u16::to_be_bytes).concat());
        }
        if self.source.len() == 4 {
            let [flags, offset] = self.fragment.to_be_bytes();
            bytes.extend([0x08, 0x00, 0x45 + self.options, self.tos, 0, 60, 0, 0]);
            bytes.extend([flags, offset, TTL, self.protocol, 0, 0]);
        } else {
            bytes.extend([0x86, 0xdd]);
            bytes.extend((6 << 28 | u32::from(self.tos) << 20 | FLOW_LABEL).to_be_bytes());
            bytes.extend([0, 40, self.protocol, TTL]);
        }
        bytes.extend([self.source, self.destination].concat());
        bytes.extend(vec![1; 4 * usize::from(self.options)]);
        bytes.extend([self.source_port, self.destination_port].map(u16::to_be_bytes).concat());
        bytes.extend(0..36);
        bytes
    }
}

#[derive(Clone)]
pub struct Rule {
    pub attr: ibv_flow_attr,
    specs: Vec<u8>,
}

impl Rule {
    pub fn of_type(flow_type: u32) -> Self {
        Self { attr: ibv_flow_attr { flow_type, port: 1, ..Default::default() }, specs: Vec::new() }
    }

    /// A rule that matches every frame, until it is given specifications.
    pub fn normal() -> Self {
        Self::of_type(flow_type::NORMAL)
    }

    pub fn priority(mut self, priority: u16) -> Self {
        self.attr.priority = priority;
        self
    }

    pub fn flags(mut self, flags: u32) -> Self {
        self.attr.flags = flags;
        self
    }

    /// Adds a specification of `len` bytes, with `body` at `offset`.
    pub fn spec(mut self, kind: u32, len: usize, offset: usize, body: &[u8]) -> Self {
        let mut spec = [kind.as_bytes(), (len as u16).as_bytes()].concat();
        spec.resize(len, 0);
        spec[offset..][..body.len()].copy_from_slice(body);
        self.specs.extend(spec);
        self.attr.num_of_specs += 1;
        self
    }

    /// Adds a specification that has `value` and `mask` at `offset` in its filters.
    pub fn filter(self, kind: u32, offset: usize, value: &[u8], mask: &[u8]) -> Self {
        let (len, start, filter_len) = match kind {
            flow_spec_type::ETH => (40, 6, 16),
            flow_spec_type::IPV4 => (24, 8, 8),
            flow_spec_type::IPV4_EXT => (32, 8, 12),
            flow_spec_type::IPV6 => (88, 8, 40),
            _ => (16, 6, 4),
        };
        let mut body = vec![0; 2 * filter_len];
        body[offset..][..value.len()].copy_from_slice(value);
        body[filter_len + offset..][..mask.len()].copy_from_slice(mask);
        self.spec(kind, len, start, &body)
    }

    /// The same with every bit of `value` in the mask.
    pub fn exactly(self, kind: u32, offset: usize, value: &[u8]) -> Self {
        self.filter(kind, offset, value, &vec![0xff; value.len()])
    }

    pub fn tag(self, tag: u32) -> Self {
        self.spec(flow_spec_type::ACTION_TAG, 12, 8, tag.as_bytes())
    }

    pub fn dropping(self) -> Self {
        self.spec(flow_spec_type::ACTION_DROP, 8, 6, &[])
    }

    pub fn bytes(&self) -> Vec<u8> {
        [self.attr.as_bytes(), &self.specs].concat()
    }
}
