//! Finds an address's sets and a packet's first rule, at a cost that does not grow with either.

use core::mem::offset_of;

use xdpd_abi::settings::FieldSettings;
use xdpd_abi::tables::{Action, FIELDS, Field, Membership, bit_slot};
use xdpd_abi::trie::{self, Cells, Root};

use crate::parse::{Address, Fields, Packet};
use crate::sys::frame::Frame;
use crate::sys::maps::SetCells;
use crate::sys::settings::setting;
use crate::sys::tables::{Tables, record};
use search::{Rows, search};
use select::select_rows;

const fn field_settings(field: Field) -> usize {
    field as usize * size_of::<FieldSettings>()
}

/// A field's table, which is zero when no rule matches on it.
macro_rules! table {
    ($field:ident) => {
        setting!(rules.fields, field_settings(Field::$field))
    };
}

/// One of a pair of roots in the settings.
macro_rules! root {
    ($($path:ident).+, $offset:expr, $index:expr) => {
        Root {
            first_word: setting!($($path).+, $offset + $index * size_of::<Root>()) as u32,
            bits: setting!($($path).+, $offset + $index * size_of::<Root>() + offset_of!(Root, bits))
                as u32,
        }
    };
    ($field:ident, $index:expr) => {
        root!(
            rules.fields,
            field_settings(Field::$field) + offset_of!(FieldSettings, roots),
            $index
        )
    };
}

mod search;
mod select;

#[inline(always)]
fn lookup(
    cells: &impl Cells,
    packet: &impl Fields,
    address: Address,
    v4: impl FnOnce() -> Root,
    v6: impl FnOnce() -> Root,
) -> u32 {
    if packet.is(Packet::IPV4) {
        trie::lookup::<32>(cells, v4(), address.high, 0)
    } else if packet.is(Packet::IPV6) {
        trie::lookup::<128>(cells, v6(), address.high, address.low)
    } else {
        0
    }
}

#[inline(always)]
pub fn membership(packet: &impl Fields, address: Address) -> Membership {
    let leaf =
        lookup(&SetCells, packet, address, || root!(set_roots, 0, 0), || root!(set_roots, 0, 1));
    Membership(Tables::get().blur(leaf.into()) as u32)
}

/// The offset of the first matching rule's action.
#[inline(always)]
pub fn first_match(frame: Frame, packet: &impl Fields, source: Membership) -> Option<u64> {
    match setting!(rules.words) {
        0 => None,
        1 => {
            let mut bits: u64 = *record!(interface.row);
            select_rows(frame, packet, source, |_, row: u64, set_row| {
                bits &= row | set_row.unwrap_or(0);
            });
            (bits != 0).then(|| action_at(bit_slot(bits & bits.wrapping_neg()) as u64))
        }
        _ => {
            let mut rows = Rows { fields: [0; FIELDS], sets: [0; 2] };
            select_rows(frame, packet, source, |field, row: u32, set_row| {
                rows.fields[field as usize] = row;
                if let Some(row) = set_row {
                    rows.sets[usize::from(field == Field::Dst)] = row;
                }
            });
            Some(search(frame, &mut rows).into()).filter(|&offset| offset != 0)
        }
    }
}

#[inline(always)]
fn action_at(position: u64) -> u64 {
    setting!(rules.actions) + position * size_of::<Action>() as u64
}
