//! How the kernel's own SYN-ACKs leave, so that a SYN cookie from XDP can leave in the same way.
//!
//! The egress program records the MSS and the MAC addresses of each local listener's SYN-ACK. Those
//! depend on the route to the client, so a record is reused only for clients with the same
//! longest-prefix match in the daemon's trie of routes. Nothing here is pinned.

use bytemuck::{Pod, Zeroable};

use crate::flows::SECOND;

/// The size of the direct-mapped table of [`ReturnPath`]s.
pub const RETURN_PATH_SLOTS: u32 = 1 << 14;
/// How long a path is used. After that the kernel gets the SYNs, and its SYN-ACK renews the path.
pub const PATH_LIFETIME: u32 = SECOND as u32;
/// From this age on, one SYN in `RENEWAL_SHARE` goes to the kernel, to renew the path early. An
/// expired path sends the kernel the whole flood until its SYN-ACK, which a cpumap queue delays.
pub const RENEWAL_AGE: u32 = PATH_LIFETIME * 3 / 4;
pub const RENEWAL_SHARE: u32 = 256;
/// A firewall may clamp the MSS for some clients only, so the lowest MSS is kept for this long.
pub const LOWEST_MSS_LIFETIME: u32 = 600 * SECOND as u32;
/// A client can lower its own MSS by ICMP. Others on its path inherit at least this MSS.
pub const LOWEST_SHARED_MSS: u16 = 1200;

/// The kernel's SYN-ACKs for one listening port and route. Times are in the flow table's ticks.
#[repr(C, align(8))]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct ReturnPath {
    /// The destination MAC address and then the source, as they are on the wire.
    pub macs: [u32; 3],
    /// The MSS that a cookie announces: the lowest that was seen recently.
    pub mss: u16,
    /// The latest MSS if it was below what the device's MTU allows, and otherwise `u16::MAX`. The
    /// cause may be a firewall's MSS clamp, which would also limit what the host sends.
    pub send_limit: u16,
    pub seen_at: u32,
    /// When a SYN-ACK last had an MSS as low as `mss`.
    pub mss_seen_at: u32,
}

/// The three words of a [`ReturnPath`], and a check word: their XOR with the path's key. CPUs write
/// without a lock, and a reader detects a torn write because the check word does not match.
pub type StoredPath = [u64; 4];

pub const MAX_ROUTE_PREFIXES: u32 = 1 << 16;

/// A key in the trie of routes, in the layout of the kernel's LPM trie.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct RouteKey {
    /// The prefix length, including the 32 bits of `is_ipv6`.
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

/// A value in the trie of routes is a hash of the prefix and its routes, with these flag bits.
pub mod route_class {
    /// The clients are on the link, so each has a MAC address of its own.
    pub const ON_LINK: u64 = 1;
    /// The trie lacks some routes, or routing depends on firewall marks. A path is then used only
    /// for SYNs that come from the MAC address of its next hop.
    pub const SAME_NEIGHBOR: u64 = 2;
    pub const FLAGS: u64 = ON_LINK | SAME_NEIGHBOR;
}
