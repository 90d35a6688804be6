//! The fields of a frame that flow rules and the hash look at.

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::port::Mac;

/// Two addresses and the EtherType.
pub const ETHERNET_HEADER_LEN: usize = 14;
/// Where an 802.1Q tag lies in a frame that has one.
pub const VLAN_TAG: std::ops::Range<usize> = 12..16;

/// The headers that a frame has.
pub mod layer {
    pub const VLAN: u64 = 1 << 0;
    pub const IPV4: u64 = 1 << 1;
    pub const IPV6: u64 = 1 << 2;
    pub const TCP: u64 = 1 << 3;
    pub const UDP: u64 = 1 << 4;
}

/// Each array has the layout of its `ibv_flow_*_filter`, in network byte order, so a rule's value
/// and mask are of this type too. The array of a header that is missing or cut short is zero.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Headers {
    pub layers: u64,
    /// Destination, source, EtherType and VLAN tag.
    pub ethernet: [u8; 16],
    /// Source, destination, protocol, TOS, TTL and flags.
    pub ipv4: [u8; 12],
    /// Source, destination, flow label, next header, traffic class, hop limit and padding.
    pub ipv6: [u8; 40],
    /// Destination and source.
    pub ports: [u8; 4],
}

/// The destination and the source of a frame, which must have an Ethernet header.
pub fn addresses(frame: &[u8]) -> [Mac; 2] {
    FromBytes::read_from_prefix(frame).expect("the length was checked").0
}

pub fn is_multicast(mac: Mac) -> bool {
    mac[0] & 1 != 0
}

impl Headers {
    /// Reads as many headers as are whole and well formed. The frame may be any bytes.
    pub fn of(frame: &[u8]) -> Self {
        let mut headers = Self::new_zeroed();
        headers.read_ethernet(frame);
        headers
    }

    pub fn has(&self, layer: u64) -> bool {
        self.layers & layer != 0
    }

    /// Priority, drop eligibility and VLAN identifier, if the frame has a tag.
    pub fn vlan_tag(&self) -> Option<u16> {
        self.has(layer::VLAN).then(|| u16::from_be_bytes([self.ethernet[14], self.ethernet[15]]))
    }

    /// Whether the headers equal `value` in the bits of `mask`. `value` must be zero outside
    /// `mask`.
    pub fn matches(&self, value: &Self, mask: &Self) -> bool {
        let [own, value, mask]: [&[u64; 10]; 3] =
            [self, value, mask].map(|headers| zerocopy::transmute_ref!(headers));
        (0..own.len()).all(|index| own[index] & mask[index] == value[index])
    }

    fn read_ethernet(&mut self, frame: &[u8]) -> Option<()> {
        let (header, mut rest) = frame.split_first_chunk::<ETHERNET_HEADER_LEN>()?;
        self.ethernet[..ETHERNET_HEADER_LEN].copy_from_slice(header);
        if header[12..] == [0x81, 0x00] {
            let (tag_and_type, behind) = rest.split_first_chunk::<4>()?;
            self.ethernet[12..14].copy_from_slice(&tag_and_type[2..]);
            self.ethernet[14..].copy_from_slice(&tag_and_type[..2]);
            self.layers |= layer::VLAN;
            rest = behind;
        }
        match self.ethernet[12..14] {
            [0x08, 0x00] => self.read_ipv4(rest),
            [0x86, 0xdd] => self.read_ipv6(rest),
            _ => None,
        }
    }

    fn read_ipv4(&mut self, packet: &[u8]) -> Option<()> {
        const MORE_FRAGMENTS_AND_OFFSET: u16 = 0x3fff;
        let header = packet.first_chunk::<20>()?;
        let header_len = 4 * usize::from(header[0] & 0xf);
        if header[0] >> 4 != 4 || header_len < header.len() {
            return None;
        }
        let payload = packet.get(header_len..)?;
        let protocol = header[9];
        self.ipv4[..8].copy_from_slice(&header[12..]);
        self.ipv4[8..].copy_from_slice(&[protocol, header[1], header[8], header[6] >> 5]);
        self.layers |= layer::IPV4;
        // Only the first fragment has ports, and all of them must go to the same queue.
        if u16::from_be_bytes([header[6], header[7]]) & MORE_FRAGMENTS_AND_OFFSET != 0 {
            return None;
        }
        self.read_ports(protocol, payload)
    }

    fn read_ipv6(&mut self, packet: &[u8]) -> Option<()> {
        let (header, payload) = packet.split_first_chunk::<40>()?;
        let first_word = u32::from_be_bytes(*header.first_chunk()?);
        if first_word >> 28 != 6 {
            return None;
        }
        let next_header = header[6];
        self.ipv6[..32].copy_from_slice(&header[8..]);
        self.ipv6[32..36].copy_from_slice(&(first_word & 0xf_ffff).to_be_bytes());
        self.ipv6[36..39].copy_from_slice(&[next_header, (first_word >> 20) as u8, header[7]]);
        self.layers |= layer::IPV6;
        self.read_ports(next_header, payload)
    }

    fn read_ports(&mut self, protocol: u8, segment: &[u8]) -> Option<()> {
        let (layer, header_len) = match protocol {
            6 => (layer::TCP, 20),
            17 => (layer::UDP, 8),
            _ => return None,
        };
        let header = segment.get(..header_len)?;
        self.ports = [header[2], header[3], header[0], header[1]];
        self.layers |= layer;
        Some(())
    }
}
