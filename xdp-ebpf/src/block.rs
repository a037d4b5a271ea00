//! Finds the sets that an address is in, and stops banned sources.

use xdpd_abi::context::{Address, Packet};
use xdpd_abi::tables::{Membership, Selector};
use xdpd_abi::trie::{self, Root};

use crate::parse::fields::{Fields, Flow};
use crate::sys::barriers::keep;
use crate::sys::jumps::unlikely;
use crate::sys::maps::SetCells;
use crate::sys::settings::{on, rarely, setting};
use crate::sys::tables::hide_from_verifier;

/// Looks up the source's sets, if rules or bans need them. Returns `None` if the source is banned.
#[inline(always)]
pub fn check_source<'f>(packet: &impl Fields<'f>) -> Option<Membership> {
    if rarely!(uses.sets[0])
        || on!(uses.block) && unlikely!(packet.selector().0.into(), "&", const Selector::BANS)
    {
        let sets = membership(packet, packet.src());
        if on!(uses.block) && sets.blocked() {
            return None;
        }
        keep(sets.0.into());
        return Some(sets);
    }
    Some(Membership(0))
}

#[inline(always)]
pub fn membership(packet: &impl Flow, address: Address) -> Membership {
    macro_rules! root {
        ($family:literal) => {
            Root {
                first_word: setting!(tables.set_roots[2 * $family]) as u32,
                bits: setting!(tables.set_roots[2 * $family + 1]) as u32,
            }
        };
    }
    let leaf = if packet.is(Packet::IPV4) {
        trie::lookup::<32>(&SetCells, root!(0), address.high, 0)
    } else if packet.is(Packet::IPV6) {
        trie::lookup::<128>(&SetCells, root!(1), address.high, address.low)
    } else {
        0
    };
    Membership(hide_from_verifier(leaf.into()) as u32)
}
