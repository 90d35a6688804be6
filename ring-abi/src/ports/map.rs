//! Where a VMM has placed the device's I/O ports. All other code names a port by its *usual*
//! (default) number, and this module translates between that and the actual one.

use core::ops::Range;

const EARLY: Range<u16> = 0x510..0x571;
const LATE: Range<u16> = 0x610..0x66a;
/// Includes ports that are reserved for later versions.
const EXTENSIONS: Range<u16> = 0x6a0..0x6c0;

/// The first port of each of a device's three ranges. Start from [`PortMap::default`], which has
/// all three in their usual places.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PortMap {
    /// HermitCore's 97 ports from 0x510, unless they are off.
    pub early: Option<u16>,
    /// Its 90 from 0x610, unless they are off.
    pub late: Option<u16>,
    /// The 32 from 0x6a0. They are all that a guest with verbring's library needs.
    pub extensions: u16,
}

impl Default for PortMap {
    fn default() -> Self {
        Self { early: Some(EARLY.start), late: Some(LATE.start), extensions: EXTENSIONS.start }
    }
}

impl PortMap {
    /// The enabled ranges: each one's usual ports, and its actual first port.
    fn ranges(self) -> impl Iterator<Item = (Range<u16>, u16)> + Clone {
        let all = [(EARLY, self.early), (LATE, self.late), (EXTENSIONS, Some(self.extensions))];
        all.into_iter().filter_map(|(usual, first)| Some((usual, first?)))
    }

    /// Whether the ranges do not overlap, do not include port 0, and end within the 65,536 ports.
    pub fn is_sound(self) -> bool {
        let spans =
            self.ranges().map(|(usual, first)| (first.into(), usize::from(first) + usual.len()));
        let apart = |(start, end): (usize, usize)| {
            spans.clone().filter(|other| other.0 < end && start < other.1).count() == 1
        };
        spans.clone().all(|span| span.0 > 0 && span.1 <= 1 << 16 && apart(span))
    }

    /// Every port.
    pub fn ports(self) -> impl Iterator<Item = u16> {
        self.ranges().flat_map(|(usual, first)| (first..=u16::MAX).take(usual.len()))
    }

    /// Translates an actual port to its usual number.
    pub fn usual(self, port: u16) -> Option<u16> {
        self.ranges().find_map(|(mut usual, first)| usual.nth(port.checked_sub(first)?.into()))
    }

    /// Translates a usual number to the actual port. `None` if its range is switched off.
    pub fn actual(self, usual: u16) -> Option<u16> {
        let (range, first) = self.ranges().find(|(range, _)| range.contains(&usual))?;
        first.checked_add(usual - range.start)
    }
}
