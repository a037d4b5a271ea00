//! Tells whether something could take a packet for a port that has no socket.

use std::fs;
use std::io::ErrorKind;

use netlink_sys::protocols::NETLINK_NETFILTER;

use super::socket::{Attributes, Socket};
use crate::kernel::sysctls;

/// `NFNL_SUBSYS_NFTABLES` and `NFT_MSG_GETCHAIN`
const GET_CHAINS: u16 = 10 << 8 | 4;
/// An `nfgenmsg` for every family.
const HEADER: [u8; 4] = [0; 4];
const NFTA_CHAIN_TYPE: u16 = 7;
/// `/proc/net/ip_vs` starts with this many lines, and then lists the services.
const IPVS_HEADER_LINES: usize = 3;

pub fn has_ipvs_services() -> bool {
    fs::read_to_string("/proc/net/ip_vs").is_ok_and(|text| text.lines().count() > IPVS_HEADER_LINES)
}

/// Whether nftables or iptables has a NAT table. In doubt, the answer is yes.
pub fn may_translate() -> bool {
    // NAT needs conntrack. Do not ask without it, because the request would load a module.
    let Some(connections) = sysctls::number("net/netfilter/nf_conntrack_count") else {
        return false;
    };
    let has_legacy_table = |file| match fs::read_to_string(file) {
        Ok(names) => names.lines().any(|name| name == "nat"),
        Err(cause) => cause.kind() != ErrorKind::NotFound,
    };
    let is_nat = |chain: &Vec<u8>| {
        let attributes = Attributes::after_header(HEADER.len(), chain);
        attributes.is_ok_and(|all| all.bytes(NFTA_CHAIN_TYPE) == Some(b"nat\0"))
    };
    let chains = || Socket::open(NETLINK_NETFILTER)?.dump(GET_CHAINS, &HEADER);
    connections > 0
        || ["/proc/net/ip_tables_names", "/proc/net/ip6_tables_names"]
            .into_iter()
            .any(has_legacy_table)
        || chains().is_ok_and(|chains| chains.iter().any(is_nat))
}
