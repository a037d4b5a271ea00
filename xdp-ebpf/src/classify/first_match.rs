//! Combines a packet's rows into its first matching rule.

use xdpd_abi::tables::{Membership, bit_slot};

use super::search::{self, action_at};
use super::select::select_rows;
use crate::parse::fields::Fields;
use crate::sys::settings::on;

/// The offset of that rule's action.
#[inline(always)]
pub fn first_match<'f>(packet: &mut impl Fields<'f>, source_sets: Membership) -> Option<u64> {
    if !on!(uses.rules) {
        return None;
    }
    if !on!(uses.many_rules) {
        let mut bits = packet.interface().row;
        select_rows(packet, source_sets, |_, _, row: u64, set_row| {
            bits &= row | set_row.unwrap_or(0);
        });
        return (bits != 0).then(|| action_at(bit_slot(bits & bits.wrapping_neg()) as u64));
    }
    select_rows(packet, source_sets, |packet, field, row: u32, set_row| {
        let search = &mut packet.context().1.search;
        search.rows[field as usize] = row;
        if let Some((side, row)) = field.side().zip(set_row) {
            search.set_rows[side] = row;
        }
    });
    let (frame, context) = packet.context();
    search::run(frame, context)
}
