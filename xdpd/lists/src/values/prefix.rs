//! An IPv4 or IPv6 prefix, stored in 18 bytes because sets hold millions.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub const ALL: [Self; 2] = [Self::V4, Self::V6];

    /// Bits in an address.
    pub const fn width(self) -> u8 {
        match self {
            Self::V4 => 32,
            Self::V6 => 128,
        }
    }
}

/// A network with its host bits clear.
///
/// Sorting puts IPv4 first, and a prefix directly before everything inside it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(Rust, packed(2))]
pub struct Prefix {
    family: Family,
    high: u64,
    low: u64,
    length: u8,
}

impl Prefix {
    /// `bits` holds the address left-aligned, so IPv4 is in the top 32 bits. Host bits are cleared,
    /// and `length` is clamped to the family's width.
    pub fn from_bits(family: Family, bits: u128, length: u8) -> Self {
        let length = length.min(family.width());
        let bits = bits & !host_mask(length);
        Self { family, high: (bits >> 64) as u64, low: bits as u64, length }
    }

    /// Every address of a family.
    pub fn everything(family: Family) -> Self {
        Self::from_bits(family, 0, 0)
    }

    /// `::ffff:0:0/96`, in which a dual-stack socket shows its IPv4 peers.
    pub fn mapped_v4() -> Self {
        Self::from_bits(Family::V6, 0xffff << 32, 96)
    }

    /// Converts `::ffff:a.b.c.d/128` to IPv4. Any other prefix is returned unchanged.
    pub fn unmapped(self) -> Self {
        if self.length == 128 { self.address().to_canonical().into() } else { self }
    }

    pub fn family(self) -> Family {
        self.family
    }

    /// The first address, left-aligned: an IPv4 address is in the top 32 bits.
    #[inline]
    pub fn bits(self) -> u128 {
        u128::from(self.high) << 64 | u128::from(self.low)
    }

    /// The address, left-aligned in 128 bits, with every bit after the prefix set to 1.
    #[inline]
    pub fn last_bits(self) -> u128 {
        self.bits() | host_mask(self.length)
    }

    pub fn length(self) -> u8 {
        self.length
    }

    pub fn address(self) -> IpAddr {
        match self.family {
            Family::V4 => Ipv4Addr::from_bits((self.high >> 32) as u32).into(),
            Family::V6 => Ipv6Addr::from_bits(self.bits()).into(),
        }
    }

    /// The last address, which sorts after everything else inside the prefix.
    pub fn last_host(self) -> Self {
        Self::from_bits(self.family, self.last_bits(), u8::MAX)
    }

    pub fn is_one_address(self) -> bool {
        self.length == self.family.width()
    }

    /// The prefix of at most `length` bits that contains this one.
    pub fn widened(self, length: u8) -> Self {
        Self::from_bits(self.family, self.bits(), length.min(self.length))
    }

    #[inline]
    pub fn contains(self, other: Self) -> bool {
        self.family == other.family
            && self.length <= other.length
            && other.bits() & !host_mask(self.length) == self.bits()
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.contains(other) || other.contains(self)
    }

    /// The fewest prefixes that cover `first..=last`. IPv4 addresses go in the top 32 bits.
    pub fn covering(family: Family, first: u128, last: u128) -> impl Iterator<Item = Self> {
        let last = last | host_mask(family.width());
        let mut next = (first <= last).then_some(first & !host_mask(family.width()));
        std::iter::from_fn(move || {
            let start = next?;
            let aligned = 128 - start.trailing_zeros();
            let fitting = (last - start).checked_add(1).map_or(0, |size| 128 - size.ilog2());
            let prefix = Self::from_bits(family, start, aligned.max(fitting) as u8);
            next = (prefix.last_bits() < last).then(|| prefix.last_bits() + 1);
            Some(prefix)
        })
    }

    /// Appends the packed form: a length byte (IPv4 as it is, IPv6 plus 64), then the address.
    pub fn pack(self, out: &mut Vec<u8>) {
        let bytes = self.bits().to_be_bytes();
        let (tag, address) = match self.family {
            Family::V4 => (self.length, &bytes[..4]),
            Family::V6 => (self.length + PACKED_V6, &bytes[..]),
        };
        out.push(tag);
        out.extend_from_slice(address);
    }

    /// Takes one packed prefix off the front of `input`.
    pub fn unpack(input: &mut &[u8]) -> Option<Self> {
        let (&tag, rest) = input.split_first()?;
        let (family, length) = match tag.checked_sub(PACKED_V6) {
            Some(length) => (Family::V6, length),
            None => (Family::V4, tag),
        };
        let (address, rest) = rest.split_at_checked(usize::from(family.width() / 8))?;
        let mut bytes = [0; 16];
        bytes[..address.len()].copy_from_slice(address);
        *input = rest;
        (length <= family.width())
            .then(|| Self::from_bits(family, u128::from_be_bytes(bytes), length))
    }
}

const PACKED_V6: u8 = 64;

fn host_mask(length: u8) -> u128 {
    u128::MAX.checked_shr(length.into()).unwrap_or(0)
}

impl From<IpAddr> for Prefix {
    fn from(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(v4) => Self::from_bits(Family::V4, u128::from(v4.to_bits()) << 96, 32),
            IpAddr::V6(v6) => Self::from_bits(Family::V6, v6.to_bits(), 128),
        }
    }
}

/// A single address is written without its length.
impl fmt::Display for Prefix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.length == self.family.width() {
            write!(f, "{}", self.address())
        } else {
            write!(f, "{}/{}", self.address(), self.length)
        }
    }
}

impl fmt::Debug for Prefix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
