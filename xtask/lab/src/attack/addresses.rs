//! The addresses of the lab's internet. The peer answers for the real ones, and for no forged one.
//!
//! Real addresses are N.77.0.0/16 for N from 11 to 99, and 3fff:N77::/32 for N from 0 to f. Forged
//! ones lie between those blocks, so no short prefix separates a flood from the clients.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use fastrand::Rng;

use crate::network::{Lab, Peer};
use crate::os::shell::run;

const REAL_BYTE: u8 = 77;
const REAL_BYTE6: u16 = 0x77;
const FIRST_BLOCK: u32 = 11;
const BLOCKS: u32 = 89;
const BLOCKS6: u32 = 16;
/// Multiplying by an odd number scatters 16-bit numbers, and maps no two to the same result.
const SCATTER: u32 = 40_503;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    /// Returns a real address that this process has not used yet. Each IPv6 address has its own
    /// /64, in one of 4,096 /48s.
    pub fn new_real_address(self) -> IpAddr {
        static USED: [AtomicU32; 2] = [AtomicU32::new(0), AtomicU32::new(0)];
        let number = USED[self as usize].fetch_add(1, Relaxed);
        let scattered = |number: u32| number.wrapping_mul(SCATTER) as u16;
        match self {
            Self::V4 => {
                let [third, fourth] = scattered(number / BLOCKS + 1).to_be_bytes();
                [(FIRST_BLOCK + number % BLOCKS) as u8, REAL_BYTE, third, fourth].into()
            }
            Self::V6 => {
                let block = ((number % BLOCKS6) << 8) as u16 | REAL_BYTE6;
                let (site, subnet) = (scattered(number / BLOCKS6 % 256), scattered(number >> 12));
                [0x3FFF, block, site, subnet, 0, 0, 0, fastrand::u16(1..)].into()
            }
        }
    }

    /// Returns a random address for which nobody answers.
    pub fn forged_address(self, random: &mut Rng) -> IpAddr {
        loop {
            let address = match self {
                Self::V4 => {
                    Ipv4Addr::from(random.u32(FIRST_BLOCK << 24..(FIRST_BLOCK + BLOCKS) << 24))
                        .into()
                }
                Self::V6 => Ipv6Addr::from(0x3FFF << 112 | random.u128(..1 << 108)).into(),
            };
            if !is_in_real_block(address) {
                return address;
            }
        }
    }
}

/// Returns `count` real addresses that this process has not used yet.
pub fn real_addresses(family: Family, count: usize) -> Vec<IpAddr> {
    (0..count).map(|_| family.new_real_address()).collect()
}

fn is_in_real_block(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => address.octets()[1] == REAL_BYTE,
        IpAddr::V6(address) => address.segments()[1] & 0xFF == REAL_BYTE6,
    }
}

/// Lets the peer use every real address, and makes it discard packets for the forged ones.
pub(super) fn give_to(peer: &Peer, lab: &Lab) {
    let blocks = (0..BLOCKS).map(|block| format!("{}.{REAL_BYTE}.0.0/16", FIRST_BLOCK + block));
    let blocks6 = (0..BLOCKS6).map(|block| format!("3fff:{block:x}{REAL_BYTE6:x}::/32"));
    let mut routes: String =
        blocks.chain(blocks6).map(|block| format!("route add local {block} dev lo\n")).collect();
    routes += "route add blackhole 3fff::/20\n";
    // Sources that send raw frames have no socket for their answers. Without this firewall, the
    // peer would refuse those answers, which a real client does not.
    let firewall = "table inet lab { chain out { type filter hook output priority 0; \
        icmp type destination-unreachable drop; icmpv6 type destination-unreachable drop; }; }";
    let (routes, firewall) = (lab.write("routes", routes), lab.write("peer.nft", firewall));
    peer.namespace.inside(|| {
        run(&format!("ip -batch {}", routes.display()));
        run(&format!("nft -f {}", firewall.display()));
        // Generated frames have no "don't fragment" flag and no flow label. The last two settings
        // take those from the clients too, so that a forged copy of a request is a true copy.
        for (name, value) in [
            ("ipv6/ip_nonlocal_bind", "1"),
            ("ipv4/ip_no_pmtu_disc", "1"),
            ("ipv6/auto_flowlabels", "0"),
        ] {
            fs::write(format!("/proc/sys/net/{name}"), value).unwrap();
        }
    });
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn real_sources_are_distinct_and_never_forged() {
        let random = &mut Rng::with_seed(1);
        for family in [Family::V4, Family::V6] {
            let real = real_addresses(family, 20_000);
            let source = |address: &IpAddr| match address {
                IpAddr::V4(address) => u128::from(address.to_bits()),
                IpAddr::V6(address) => address.to_bits() >> 64,
            };
            assert_eq!(real.iter().map(source).collect::<HashSet<_>>().len(), real.len());
            assert!(real.into_iter().all(is_in_real_block));
            assert!(!(0..20_000).any(|_| is_in_real_block(family.forged_address(random))));
        }
    }
}
