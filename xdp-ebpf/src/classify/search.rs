//! Finds the first rule that is in all of a packet's rows, for a policy of more than 64 rules.

use xdpd_abi::context::{Context, Search};
use xdpd_abi::fields::{Field, Lookup};
use xdpd_abi::tables::{
    ACTIONS, Action, AddressRow, CHUNK_RULES, CHUNKS, Chunk, Directory, Selector, WideRow, bit_slot,
};

use super::select::is_idle;
use crate::sys::barriers::{hide_from_compiler, not_unrolled, reload};
use crate::sys::frame::Frame;
use crate::sys::masks::{branchless_min, mask_if_negative, mask_if_zero};
use crate::sys::programs::global_fn;
use crate::sys::settings::on;
use crate::sys::tables::{Bank, constants, interface};

/// The verifier walks every iteration of a loop, but a global function only once. So one call reads
/// only this many chunks, which is enough for nearly every packet. A longer search calls again.
const CHUNKS_PER_CALL: usize = 8;
const NO_MATCH: u64 = u32::MAX as u64 >> 1;

#[inline(always)]
pub fn action_at(position: u64) -> u64 {
    ACTIONS as u64 + position * size_of::<Action>() as u64
}

/// Returns the offset of the best match's action. The closure calls [`scan`] or [`scan_after`].
#[inline(always)]
pub fn run(context: &mut Context, scan: impl Fn(&mut Context) -> u32) -> Option<u64> {
    let search = &mut context.search;
    (search.candidates, search.best) = (search.summary, NO_MATCH);
    for _ in not_unrolled((CHUNKS / CHUNKS_PER_CALL) as u64) {
        if reload(&context.search.candidates) == 0 || scan(context) == 0 {
            break;
        }
    }
    let best = reload(&context.search.best);
    (best != NO_MATCH).then(|| action_at(best & 0xFFFF))
}

global_fn! {
    /// Searches the next few chunks. Returns zero once the search is over.
    pub fn scan as xdpd_search(_frame: &Frame, context: &mut Context) {
        steps(context, |_, _, bits| bits)
    }
}

global_fn! {
    /// Like `scan`, but only among the rules that come after the priority `previous`.
    pub fn scan_after as xdpd_search_after(_frame: &Frame, context: &mut Context, previous) {
        steps(context, |bank, chunk, bits| later_in_chunk(bank, chunk, bits, previous))
    }
}

/// `narrow` gets a chunk's number and its matches, and returns the matches to keep.
#[inline(always)]
fn steps(context: &mut Context, narrow: impl Fn(Bank, u64, Chunk) -> Chunk) -> u32 {
    if !on!(uses.many_rules) {
        return 0;
    }
    let selector = Selector(context.selector);
    let (bank, interface_row) = (Bank::of(selector), &interface(selector).row);
    (0..CHUNKS_PER_CALL).all(|_| step(&mut context.search, bank, interface_row, &narrow)).into()
}

/// Keeps the rules after the priority `previous`. A chunk is sorted, so this is a binary search.
#[inline(always)]
fn later_in_chunk(bank: Bank, chunk: u64, [a, b, c, d]: Chunk, previous: u64) -> Chunk {
    let is_done = |position: u64| {
        let priority = priority_at(bank, chunk * CHUNK_RULES as u64 + position);
        hide_from_compiler(priority.wrapping_sub(previous).wrapping_sub(1)) >> 63
    };
    let mut first = 0;
    for power in (0..CHUNK_RULES.ilog2()).rev() {
        first += is_done(first + (1 << power) - 1) << power;
    }
    first += is_done(first);
    let later = |word: u64| {
        let start = first.wrapping_sub(word * 64);
        (u64::MAX << (start & 63) | mask_if_negative(start))
            & mask_if_negative(start.wrapping_sub(64))
    };
    [a & later(0), b & later(1), c & later(2), d & later(3)]
}

/// Searches one chunk, and returns false once the search is over. Chunks are sorted by their best
/// rule, so the search ends at the first chunk that cannot beat the match so far.
///
/// The search's state is read from memory each time, so that the verifier can merge its paths.
#[inline(always)]
fn step(
    search: &mut Search,
    bank: Bank,
    interface_row: &u64,
    narrow: impl Fn(Bank, u64, Chunk) -> Chunk,
) -> bool {
    let candidates = reload(&search.candidates);
    let chunk = lowest_bit(candidates) % CHUNKS as u64;
    let first_priority = bank.fixed::<Directory, 0>().chunk_priorities[chunk as usize];
    if u64::from(first_priority) << 16 > reload(&search.best) {
        return false;
    }
    search.candidates = candidates & candidates.wrapping_sub(1);
    let bits = narrow(bank, chunk, intersect(search, bank, *interface_row, chunk));
    if let Some(position) = first_in(bits).map(|bit| chunk * CHUNK_RULES as u64 + bit) {
        search.best =
            branchless_min(reload(&search.best), priority_at(bank, position) << 16 | position);
    }
    reload(&search.candidates) != 0
}

#[inline(always)]
fn priority_at(bank: Bank, position: u64) -> u64 {
    bank.at::<Action>(action_at(position)).priority.into()
}

#[inline(always)]
fn first_in([a, b, c, d]: Chunk) -> Option<u64> {
    if a | b | c | d == 0 {
        return None;
    }
    let in_second_half = mask_if_zero(a | b);
    let (even, odd) = (a | c & in_second_half, b | d & in_second_half);
    let in_odd = mask_if_zero(even);
    Some(in_second_half & 128 | in_odd & 64 | lowest_bit(even | odd & in_odd))
}

/// The AND of one chunk of every row.
#[inline(always)]
fn intersect(search: &Search, bank: Bank, interface_row: u64, chunk: u64) -> Chunk {
    let offset_in = |row: u64| u64::from(bank.at::<WideRow>(row).chunks[chunk as usize]);
    let mut bits: Chunk = *bank.at(offset_in(interface_row));
    macro_rules! narrow {
        ($field:ident if $is_in_group:expr) => {{
            const FIELD: Field = Field::$field;
            if $is_in_group && on!(uses.fields[FIELD as usize]) && !is_idle(bank, FIELD) {
                let row = reload(&search.rows[FIELD as usize]).into();
                let offset = if FIELD.lookup() == Lookup::Address {
                    let AddressRow { shared, own, .. } = *bank.at(row);
                    let is_own =
                        mask_if_negative((u64::from(own.number()) ^ chunk).wrapping_sub(1));
                    let shared = offset_in(shared.into());
                    shared ^ (shared ^ u64::from(own.offset())) & is_own
                } else {
                    offset_in(row)
                };
                let of_field: &Chunk = bank.at(offset);
                let of_sets =
                    |side: usize| bank.at(offset_in(reload(&search.set_rows[side]).into()));
                match FIELD.side() {
                    Some(0) if on!(uses.sets[0]) => keep_either(&mut bits, of_field, of_sets(0)),
                    Some(1) if on!(uses.sets[1]) => keep_either(&mut bits, of_field, of_sets(1)),
                    _ => keep_either(&mut bits, of_field, &[0; _]),
                }
            }
        }};
    }
    macro_rules! narrow_all {
        ($($field:ident $key:ident $details:tt)+) => {
            $(narrow!($field if Field::$field.is_common());)+
            if on!(uses.rare_fields) {
                $(narrow!($field if Field::$field.is_rare());)+
            }
        };
    }
    xdpd_abi::match_fields!(narrow_all);
    bits
}

#[inline(always)]
fn keep_either(bits: &mut Chunk, one: &Chunk, other: &Chunk) {
    for word in 0..bits.len() {
        bits[word] &= one[word] | other[word];
    }
}

/// The index of the lowest set bit. BPF has no instruction for this.
#[inline(always)]
fn lowest_bit(bits: u64) -> u64 {
    constants().bit_positions[bit_slot(bits & bits.wrapping_neg())].into()
}
