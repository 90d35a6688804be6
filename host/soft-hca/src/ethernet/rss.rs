//! Receive-side scaling: the Toeplitz hash over a frame's addresses and ports.

use verbring_abi::Errno;
use verbring_abi::verbs::{rx_hash_fields, rx_hash_function};

use super::headers::{Headers, layer};

/// The `IBV_RX_HASH_*` fields that can be hashed.
pub const FIELDS: u64 = 0xff;

pub struct Hash {
    /// Four bytes more than the longest input: two IPv6 addresses and two ports.
    key: [u8; 40],
    fields: u32,
}

impl Hash {
    pub fn new(function: u8, key: &[u8], fields: u64) -> Result<Self, Errno> {
        if u32::from(function) != rx_hash_function::TOEPLITZ || fields & !FIELDS != 0 {
            return Err(Errno::EOPNOTSUPP);
        }
        Ok(Self { key: key.try_into().map_err(|_| Errno::EINVAL)?, fields: fields as u32 })
    }

    /// The hash of the chosen fields that the frame has. It is zero if it has none of them.
    pub fn of(&self, headers: &Headers) -> u32 {
        use rx_hash_fields::*;
        let Headers { ipv4, ipv6, ports, .. } = headers;
        let candidates = [
            (SRC_IPV4, layer::IPV4, &ipv4[..4]),
            (DST_IPV4, layer::IPV4, &ipv4[4..8]),
            (SRC_IPV6, layer::IPV6, &ipv6[..16]),
            (DST_IPV6, layer::IPV6, &ipv6[16..32]),
            (SRC_PORT_TCP, layer::TCP, &ports[2..]),
            (DST_PORT_TCP, layer::TCP, &ports[..2]),
            (SRC_PORT_UDP, layer::UDP, &ports[2..]),
            (DST_PORT_UDP, layer::UDP, &ports[..2]),
        ];
        let input = candidates
            .into_iter()
            .filter(|(field, layer, _)| self.fields & field != 0 && headers.has(*layer))
            .flat_map(|(_, _, bytes)| bytes);

        // Each set bit of the input adds the 32 bits of the key that start at its position.
        let mut hash = 0;
        for (byte, key) in input.zip(self.key.windows(5)) {
            let key = u64::from_be_bytes([0, 0, 0, key[0], key[1], key[2], key[3], key[4]]);
            for bit in 0..8 {
                hash ^= (key >> (bit + 1)) as u32 * u32::from(byte >> bit & 1);
            }
        }
        hash
    }
}

#[test]
fn the_hash_has_the_values_of_microsofts_verification_table() {
    use std::net::{IpAddr, SocketAddr};

    use zerocopy::FromZeros;

    const KEY: [u64; 5] = [
        0x6d5a_56da_255b_0ec2,
        0x4167_253d_43a3_8fb0,
        0xd0ca_2bcb_ae7b_30b4,
        0x77cb_2da3_8030_f20c,
        0x6a42_b73b_beac_01fa,
    ];
    // From "Verifying the RSS Hash Calculation" in Microsoft's driver documentation: the source,
    // the destination, the hash of the addresses, and that of the addresses and TCP ports.
    let table = [
        ("66.9.149.187:2794", "161.142.100.80:1766", 0x323e_8fc2, 0x51cc_c178),
        ("199.92.111.2:14230", "65.69.140.83:4739", 0xd718_262a, 0xc626_b0ea),
        ("24.19.198.95:12898", "12.22.207.184:38024", 0xd2d0_a5de, 0x5c2b_394a),
        ("38.27.205.30:48228", "209.142.163.6:2217", 0x8298_9176, 0xafc7_327f),
        ("153.39.163.191:44251", "202.188.127.2:1303", 0x5d18_09c5, 0x10e8_28a2),
        ("[3ffe:2501:200:1fff::7]:2794", "[3ffe:2501:200:3::1]:1766", 0x2cc1_8cd5, 0x4020_7d3d),
        ("[3ffe:501:8::260:97ff:fe40:efab]:14230", "[ff02::1]:4739", 0x0f0c_461c, 0xdde5_1bbf),
        (
            "[3ffe:1900:4545:3:200:f8ff:fe21:67cf]:44251",
            "[fe80::200:f8ff:fe21:67cf]:38024",
            0x4b61_e985,
            0x02d1_feef,
        ),
    ];
    let key = KEY.map(u64::to_be_bytes).concat();
    for (source, destination, of_addresses, with_ports) in table {
        let [source, destination]: [SocketAddr; 2] =
            [source, destination].map(|a| a.parse().unwrap());
        let mut headers = Headers::new_zeroed();
        match (source.ip(), destination.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                headers.layers = layer::TCP | layer::IPV4;
                headers.ipv4[..8].copy_from_slice(&[from.octets(), to.octets()].concat());
            }
            (IpAddr::V6(from), IpAddr::V6(to)) => {
                headers.layers = layer::TCP | layer::IPV6;
                headers.ipv6[..32].copy_from_slice(&[from.octets(), to.octets()].concat());
            }
            _ => unreachable!(),
        }
        headers
            .ports
            .copy_from_slice(&[destination, source].map(|a| a.port().to_be_bytes()).concat());
        let hash = |fields| Hash::new(1, &key, fields).unwrap().of(&headers);
        assert_eq!([hash(0x0f), hash(FIELDS)], [of_addresses, with_ports], "{source}");
    }
}
