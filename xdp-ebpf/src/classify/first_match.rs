//! Combines a packet's rows to find its first matching rule and, for inspection, the next ones.

use xdpd_abi::context::Context;
use xdpd_abi::tables::{Action, Membership, bit_slot};

use super::search::{self, action_at};
use super::select::select_rows;
use crate::parse::fields::Fields;
use crate::sys::frame::Frame;
use crate::sys::settings::{on, rarely};

/// Returns the offset of the first matching rule's action.
#[inline(always)]
pub fn first_match<'f>(packet: &mut impl Fields<'f>, source_sets: Membership) -> Option<u64> {
    if !on!(uses.rules) {
        return None;
    }
    if !on!(uses.many_rules) {
        let bits = matching_rules(packet, source_sets);
        if rarely!(uses.inspection) {
            packet.context().1.search.candidates = bits;
        }
        return first_of(bits);
    }
    // `WideRow` and `AddressRow` both start with their summary.
    let bank = packet.bank();
    let summary_of = |row: u32| *bank.at::<u64>(row.into());
    let mut summary = summary_of(packet.interface().row as u32);
    select_rows(packet, source_sets, |packet, field, row: u32, set_row| {
        summary &= summary_of(row) | set_row.map_or(0, summary_of);
        let search = &mut packet.context().1.search;
        search.rows[field as usize] = row;
        if let Some((side, row)) = field.side().zip(set_row) {
            search.set_rows[side] = row;
        }
    });
    let (frame, context) = packet.context();
    context.search.summary = summary;
    search::run(context, |context| search::scan(frame, context))
}

/// Returns the offset of the next matching rule's action. `previous` is the last match's action.
#[inline(always)]
pub fn next_match(frame: &Frame, context: &mut Context, previous: &Action) -> Option<u64> {
    if on!(uses.many_rules) {
        let previous = previous.priority.into();
        return search::run(context, |context| search::scan_after(frame, context, previous));
    }
    let bits = &mut context.search.candidates;
    *bits &= bits.wrapping_sub(1);
    first_of(*bits)
}

/// A bit for each matching rule. Only for a policy of up to 64 rules.
#[inline(always)]
pub fn matching_rules<'f>(packet: &mut impl Fields<'f>, source_sets: Membership) -> u64 {
    let mut bits = packet.interface().row;
    select_rows(packet, source_sets, |_, _, row: u64, set_row| {
        bits &= row | set_row.unwrap_or(0);
    });
    bits
}

/// The offset of the action of the rule with this bit. Only for a policy of up to 64 rules.
#[inline(always)]
pub fn rule_at(lone_bit: u64) -> u64 {
    action_at(bit_slot(lone_bit) as u64)
}

#[inline(always)]
fn first_of(bits: u64) -> Option<u64> {
    (bits != 0).then(|| rule_at(bits & bits.wrapping_neg()))
}
