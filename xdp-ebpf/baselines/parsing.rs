//! Runs xdpd's full parser on an skb, to test that it gives the same result there as in XDP.

use aya_ebpf::bindings::TC_ACT_OK;
use aya_ebpf::macros::{classifier, map};
use aya_ebpf::maps::PerCpuArray;
use aya_ebpf::programs::TcContext;
use xdpd_abi::context::Packet;

use crate::sys;

#[path = "../src/parse/full.rs"]
mod full;
// Parts of this module are used only by the tunnel parser.
#[allow(dead_code)]
#[path = "../src/parse/headers.rs"]
mod headers;

#[map]
static PARSED: PerCpuArray<Packet> = PerCpuArray::with_max_entries(1, 0);

#[classifier]
pub fn parse_skb(skb: TcContext) -> i32 {
    sys::update(&PARSED, 0, |packet| {
        packet.frame_length = skb.len();
        full::parse(&skb, packet, 0, headers::ether::ETHERNET);
    });
    TC_ACT_OK
}
