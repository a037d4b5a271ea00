//! Drops listed sources, with each kind of table that the kernel offers. Nothing is counted.

use aya_ebpf::bindings::xdp_action::{XDP_DROP, XDP_PASS};
use aya_ebpf::macros::{map, xdp};
use aya_ebpf::maps::lpm_trie::Key;
use aya_ebpf::maps::{Array, HashMap, LpmTrie};
use aya_ebpf::programs::XdpContext;

use crate::layout::FIRST_GROUP;
use crate::sys::{contains, read};
use crate::{IPV4, IPV6};

#[map]
static LPM4: LpmTrie<[u8; 4], u8> = LpmTrie::with_max_entries(1, 0);
#[map]
static LPM6: LpmTrie<[u8; 16], u8> = LpmTrie::with_max_entries(1, 0);
#[map]
static HASH4: HashMap<u32, u8> = HashMap::with_max_entries(1, 0);
/// A DIR-24-8 table: an entry for each /24, and then a group of 256 for each partly listed /24.
#[map]
static FLAT4: Array<[u32; 256]> = Array::with_max_entries(1, 0);

#[xdp]
pub fn lpm4(context: XdpContext) -> u32 {
    drop_if(source4(&context).is_some_and(|src| LPM4.get(Key::new(32, src)).is_some()))
}

#[xdp]
pub fn lpm6(context: XdpContext) -> u32 {
    let source = read::<u16>(&context, 12).filter(|&kind| kind == IPV6).and(read(&context, 22));
    drop_if(source.is_some_and(|src| LPM6.get(Key::new(128, src)).is_some()))
}

#[xdp]
pub fn hash4(context: XdpContext) -> u32 {
    drop_if(source4(&context).is_some_and(|src| contains(&HASH4, u32::from_be_bytes(src))))
}

#[xdp]
pub fn flat4(context: XdpContext) -> u32 {
    let entry = source4(&context).map(u32::from_be_bytes).and_then(|src| {
        match FLAT4.get(src >> 16)?[(src >> 8) as usize % 256] {
            entry @ ..FIRST_GROUP => Some(entry),
            group => Some(FLAT4.get(65_536 + group - FIRST_GROUP)?[src as usize % 256]),
        }
    });
    drop_if(entry == Some(1))
}

#[inline(always)]
fn source4(context: &XdpContext) -> Option<[u8; 4]> {
    let source: u32 = read(context, 26)?;
    (read::<u16>(context, 12)? == IPV4).then_some(source.to_ne_bytes())
}

#[inline(always)]
fn drop_if(listed: bool) -> u32 {
    if listed { XDP_DROP } else { XDP_PASS }
}
