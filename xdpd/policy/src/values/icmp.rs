//! The names of ICMP and ICMPv6 types.

use std::str::FromStr;

use derive_more::Display;
use itertools::Itertools;
use xdpd_abi::fields::ICMPV6_TYPES;

use crate::error::quoted;

/// A name with its number in ICMP and in ICMPv6, so that one rule serves both.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display)]
#[display("{_0}")]
pub struct IcmpName(&'static str, Option<u32>, Option<u32>);

const NAMES: &[IcmpName] = &[
    IcmpName("echo-request", Some(8), Some(128)),
    IcmpName("echo-reply", Some(0), Some(129)),
    IcmpName("destination-unreachable", Some(3), Some(1)),
    IcmpName("packet-too-big", None, Some(2)),
    IcmpName("time-exceeded", Some(11), Some(3)),
    IcmpName("parameter-problem", Some(12), Some(4)),
    IcmpName("redirect", Some(5), Some(137)),
    IcmpName("router-solicitation", Some(10), Some(133)),
    IcmpName("router-advertisement", Some(9), Some(134)),
    IcmpName("neighbor-solicitation", None, Some(135)),
    IcmpName("neighbor-advertisement", None, Some(136)),
    IcmpName("router-renumbering", None, Some(138)),
    IcmpName("source-quench", Some(4), None),
    IcmpName("timestamp-request", Some(13), None),
    IcmpName("timestamp-reply", Some(14), None),
    IcmpName("info-request", Some(15), None),
    IcmpName("info-reply", Some(16), None),
    IcmpName("address-mask-request", Some(17), None),
    IcmpName("address-mask-reply", Some(18), None),
    IcmpName("mld-listener-query", None, Some(130)),
    IcmpName("mld-listener-report", None, Some(131)),
    IcmpName("mld-listener-done", None, Some(132)),
    IcmpName("mld2-listener-report", None, Some(143)),
    // As nftables spells these.
    IcmpName("nd-router-solicit", None, Some(133)),
    IcmpName("nd-router-advert", None, Some(134)),
    IcmpName("nd-neighbor-solicit", None, Some(135)),
    IcmpName("nd-neighbor-advert", None, Some(136)),
    IcmpName("nd-redirect", None, Some(137)),
];

impl IcmpName {
    pub fn in_icmp(self) -> Option<u32> {
        self.1
    }

    pub fn in_icmpv6(self) -> Option<u32> {
        self.2
    }

    /// Returns the type's numbers as the datapath matches them: ICMPv6 types have an offset added.
    pub(crate) fn keys(self) -> impl Iterator<Item = u32> {
        self.1.into_iter().chain(self.2.map(|number| number + ICMPV6_TYPES))
    }
}

impl FromStr for IcmpName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        NAMES.iter().copied().find(|name| name.0.eq_ignore_ascii_case(text)).ok_or_else(|| {
            let names = NAMES.iter().map(|name| name.0).join(", ");
            format!("{} is not an ICMP type; use 0 to 255, or one of {names}", quoted(text))
        })
    }
}
