//! Finds the first rule that all of a packet's rows have, where there are more than 64 rules.

use xdpd_abi::tables::{
    Action, AddressRow, CHUNK_WORDS, CHUNKS, FIELDS, Field, MAX_WORDS, WideRow, bit_slot,
};

use super::{action_at, field_settings};
use crate::sys::calls::{reload, separately};
use crate::sys::settings::{on, setting};
use crate::sys::tables::Tables;

/// The offsets of a packet's rows.
#[repr(C)]
pub struct Rows {
    pub fields: [u32; FIELDS],
    /// For the source's sets and the destination's.
    pub sets: [u32; 2],
}

separately! {
    /// The offset of its action, or zero.
    pub fn search as xdpd_search(_frame, rows: &mut Rows) {
        if setting!(rules.words) <= 1 {
            return 0;
        }
        rows.first_of_many(Tables::get()) as u32
    }
}

impl Rows {
    /// The AND of one word of every row. Copies of the offsets would overflow the stack.
    #[inline(always)]
    fn intersect(
        &self,
        tables: Tables,
        word_of: impl Fn(u64) -> u64,
        own_part: impl Fn(&AddressRow) -> u64,
    ) -> u64 {
        let mut bits = word_of(setting!(interface.row));
        macro_rules! narrow {
            ($($field:ident $(or $side:literal if $used:ident)?),+) => {$(
                if table!($field) != 0 {
                    let offset = reload(&self.fields[Field::$field as usize]).into();
                    let word = if Field::$field.is_address() {
                        let row: &AddressRow = tables.at(offset);
                        word_of(row.shared.into()) | own_part(row)
                    } else {
                        word_of(offset)
                    };
                    $(let word = match on!(rules.$used) {
                        true => word | word_of(reload(&self.sets[$side]).into()),
                        false => word,
                    };)?
                    bits &= word;
                }
            )+};
        }
        narrow!(Proto, Sport, Dport, Src or 0 if source_set_rows, Dst or 1 if destination_set_rows);
        if on!(uses.rare_fields) {
            narrow!(RxQueue, TcpFlags, IcmpType, Length, HopLimit, Fragment, Vlan, EtherType);
            narrow!(SrcMac, DstMac);
        }
        bits
    }

    /// Rules that depend on the same field share words, so few words survive the summaries. Words
    /// are in the order of their best rule, so the search ends at one that cannot beat the match.
    #[inline(always)]
    fn first_of_many(&self, tables: Tables) -> u64 {
        let (mut best, mut best_priority) = (tables.blur(0), tables.blur(u64::MAX));
        let (mut candidates, mut next_group) = (tables.blur(0), tables.blur(0));
        // Each step takes one summary word or one candidate.
        for _ in 0..(setting!(rules.words) as usize).min(MAX_WORDS) + MAX_WORDS / 64 {
            if tables.blur(candidates) == 0 {
                if tables.blur(next_group) * 64 >= setting!(rules.words) {
                    break;
                }
                candidates = self.intersect(
                    tables,
                    |row| *tables.at(row + next_group * 8),
                    |row| if_equal(tables, row.word / 64, next_group) & 1 << (row.word % 64),
                );
                next_group += 1;
                continue;
            }
            let word = (next_group - 1) * 64 + lowest_bit(tables, candidates);
            candidates &= candidates - 1;
            let first: u16 = *tables.at(setting!(rules.word_priorities) + word * 2);
            if u64::from(first) > tables.blur(best_priority) {
                break;
            }
            let bits = self.intersect(
                tables,
                |row| wide_word(tables, row, word),
                |row| if_equal(tables, row.word, word) & row.bits,
            );
            if bits != 0 {
                let action = action_at(word * 64 + lowest_bit(tables, bits));
                let priority = u64::from(tables.at::<Action>(action).priority);
                if priority < tables.blur(best_priority) {
                    (best, best_priority) = (tables.blur(action), tables.blur(priority));
                }
            }
        }
        best
    }
}

/// All ones or none. A branch would be mispredicted, and would double the verifier's work.
#[inline(always)]
fn if_equal(tables: Tables, one: u32, other: u64) -> u64 {
    (tables.blur(u64::from(one) ^ other).wrapping_sub(1) as i64 >> 63) as u64
}

#[inline(always)]
fn wide_word(tables: Tables, row: u64, word: u64) -> u64 {
    let chunk = tables.at::<WideRow>(row).chunks[word as usize / CHUNK_WORDS % CHUNKS];
    *tables.at(u64::from(chunk) + word % CHUNK_WORDS as u64 * 8)
}

/// BPF has no instruction for this.
#[inline(always)]
fn lowest_bit(tables: Tables, bits: u64) -> u64 {
    tables.header().bit_positions[bit_slot(bits & bits.wrapping_neg())].into()
}
