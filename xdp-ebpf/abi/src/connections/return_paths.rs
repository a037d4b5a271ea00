//! How the kernel's own SYN-ACKs leave, so that a SYN cookie from XDP can leave in the same way.
//!
//! The egress program notes the MSS and the MAC addresses of each SYN-ACK that a local listener sends.
//! Both depend on the route to the client. So the daemon keeps a trie of the routes' prefixes, and
//! what was seen for one client holds only for those with the same longest match. Nothing here is pinned.

use bytemuck::{Pod, Zeroable};

use crate::flows::SECOND;

/// The size of the table of [`ReturnPath`]s. Each has only one place where it can be.
pub const RETURN_PATH_SLOTS: u32 = 1 << 14;
/// A path is used for this long. Then the kernel gets the SYNs again, and its answer renews the path.
pub const PATH_LIFETIME: u32 = SECOND as u32;
/// From this age on, the kernel already gets one SYN in `RENEWAL_SHARE`. Otherwise it would get all of
/// a flood for as long as its answer takes, which is long behind a pool's queue.
pub const RENEWAL_AGE: u32 = PATH_LIFETIME * 3 / 4;
pub const RENEWAL_SHARE: u32 = 256;
/// A firewall may clamp the MSS for some clients only, so the lowest one is kept for this long.
pub const LOWEST_MSS_LIFETIME: u32 = 600 * SECOND as u32;
/// One client can bring its own MSS down to a few hundred bytes by ICMP. Others follow it only this far.
pub const LOWEST_SHARED_MSS: u16 = 1200;

/// What the kernel has sent from one listening port by one route. Times are in ticks.
#[repr(C, align(8))]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct ReturnPath {
    /// The destination MAC address and then the source, as they are on the wire.
    pub macs: [u32; 3],
    /// What a cookie announces: the lowest MSS of late.
    pub mss: u16,
    /// The latest MSS, if that was less than the device allows, and else `u16::MAX`. The cause may be
    /// a firewall's clamp, which would also have limited the segments that the host sends.
    pub send_limit: u16,
    pub seen_at: u32,
    /// When a SYN-ACK last had an MSS as low as `mss`.
    pub mss_seen_at: u32,
}

/// The words of a [`ReturnPath`], and then its key XOR all of them. CPUs write these without a lock,
/// and a reader who catches half of a write finds that the key does not match.
pub type StoredPath = [u64; 4];

/// The trie of routes holds at most this many prefixes.
pub const MAX_ROUTE_PREFIXES: u32 = 1 << 16;

/// A key in the trie of routes, as the kernel's LPM trie wants it.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct RouteKey {
    /// In bits, with those of `is_ipv6`.
    pub length: u32,
    pub is_ipv6: u32,
    /// In network order.
    pub address: [u64; 2],
}

impl RouteKey {
    #[inline(always)]
    pub const fn new(is_ipv6: bool, [high, low]: [u64; 2], prefix_length: u8) -> Self {
        Self {
            length: u32::BITS + prefix_length as u32,
            is_ipv6: is_ipv6 as u32,
            address: [high.to_be(), low.to_be()],
        }
    }
}

/// The size of a [`RouteKey`] without its length.
pub const ROUTE_KEY_BYTES: usize = size_of::<RouteKey>() - size_of::<u32>();

/// A value in the trie of routes is a hash of the prefix and of the routes, with these flags in its low bits.
pub mod route_class {
    /// The clients are on the link, so each has a MAC address of its own.
    pub const ON_LINK: u64 = 1;
    /// The trie lacks some routes, or marks choose among them. A path then holds only for SYNs that
    /// come from its own next hop.
    pub const SAME_NEIGHBOR: u64 = 2;
    pub const FLAGS: u64 = ON_LINK | SAME_NEIGHBOR;
}
