//! Finds an address's sets and a packet's first rule, at a cost that does not grow with either.

use core::mem::offset_of;

use bytemuck::Pod;
use xdpd_abi::settings::FieldSettings;
use xdpd_abi::tables::{
    Action, CHUNK_WORDS, CHUNKS, FIELDS, Field, MAX_WORDS, Membership, NO_BYTE, WideRow, bit_slot,
};
use xdpd_abi::trie::{self, Cells, Root};

use crate::act::rx_queue;
use crate::parse::{Address, Fields, Packet, macs};
use crate::sys::calls::{reload, separately};
use crate::sys::frame::Frame;
use crate::sys::maps::SetCells;
use crate::sys::settings::{on, rarely, setting};
use crate::sys::tables::{Tables, record};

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

/// What a field selects: a row of one word, or the offset of a wide one.
trait Row: Pod {
    /// One of the rows that lie side by side from an offset on.
    fn nth(first: u64, number: u64) -> Self;
}

impl Row for u64 {
    #[inline(always)]
    fn nth(first: u64, number: u64) -> Self {
        *Tables::get().at(first + number * 8)
    }
}

impl Row for u32 {
    #[inline(always)]
    fn nth(first: u64, number: u64) -> Self {
        (first + number * size_of::<WideRow>() as u64) as u32
    }
}

/// Gives `take` the row that each field selects. An address may match in the rule itself or by a
/// set, so it may come with a second row.
#[inline(always)]
fn select_rows<R: Row>(
    frame: Frame,
    packet: &impl Fields,
    source: Membership,
    mut take: impl FnMut(Field, R, Option<R>),
) {
    // The tables have 257 entries, but the verifier sees a bound only in a power of two.
    macro_rules! byte {
        ($field:ident, $key:expr) => {{
            let table: &[R; 512] = record!(rules.fields, field_settings(Field::$field));
            table[$key as usize % 512]
        }};
    }
    macro_rules! short {
        ($field:ident, $key:expr) => {{
            let key = $key as usize;
            let pages: &[u32; 512] = record!(rules.fields, field_settings(Field::$field));
            let page = pages[key / 256 % 512];
            Tables::get().at::<[R; 256]>(page.into())[key % 256]
        }};
    }
    macro_rules! address {
        ($field:ident, $address:expr) => {{
            let tables = Tables::get();
            let number =
                lookup(&tables, packet, $address, || root!($field, 0), || root!($field, 1));
            R::nth(table!($field), tables.blur(number.into()))
        }};
    }
    macro_rules! mac {
        ($field:ident, $mac:expr) => {{
            let tables = Tables::get();
            let number = trie::lookup::<48>(&tables, root!($field, 1), $mac, 0);
            R::nth(table!($field), tables.blur(number.into()))
        }};
    }
    macro_rules! select {
        ($($field:ident: $find:ident($key:expr) $(or $sets:ident[$class:expr])?),+ $(,)?) => {$(
            if table!($field) != 0 {
                let found = $find!($field, $key);
                $(if on!(rules.$sets) {
                    let class = $class.into();
                    take(Field::$field, found, Some(R::nth(setting!(rules.$sets), class)));
                } else)? {
                    take(Field::$field, found, None);
                }
            }
        )+};
    }
    select!(
        Proto: byte(packet.proto()),
        Sport: short(packet.sport()),
        Dport: short(packet.dport()),
        Src: address(packet.src()) or source_set_rows[source.class()],
        Dst: address(packet.dst())
            or destination_set_rows[membership(packet, packet.dst()).class()],
    );
    if rarely!(uses.rare_fields) {
        select!(
            TcpFlags: byte(packet.tcp_flags()),
            IcmpType: byte(packet.icmp_type()),
            Length: short(packet.length()),
            HopLimit: byte(packet.hop_limit()),
            Vlan: short(packet.vlan()),
            EtherType: short(packet.ether_type()),
            Fragment: byte(fragment(packet)),
            RxQueue: short(rx_queue(frame) & 0xFFFF),
            SrcMac: mac(macs(frame, 0).0),
            DstMac: mac(macs(frame, 0).1),
        );
    }
}

#[inline(always)]
fn fragment(packet: &impl Fields) -> u32 {
    if packet.is(Packet::IP) { packet.is(Packet::FRAGMENT).into() } else { NO_BYTE }
}

/// The offsets of a packet's rows, where there are more than 64 rules.
#[repr(C)]
struct Rows {
    fields: [u32; FIELDS],
    /// For the source's sets and the destination's.
    sets: [u32; 2],
}

separately! {
    fn search as xdpd_search(_frame, rows: &mut Rows) {
        if setting!(rules.words) <= 1 {
            return 0;
        }
        rows.first_of_many(Tables::get()) as u32
    }
}

impl Rows {
    /// The AND of one word of every row. Copies of the offsets would overflow the stack.
    #[inline(always)]
    fn intersect(&self, word_of: impl Fn(u64) -> u64) -> u64 {
        let mut bits = word_of(setting!(interface.row));
        macro_rules! narrow {
            ($($field:ident $(or $side:literal if $used:ident)?),+) => {$(
                if table!($field) != 0 {
                    let word = word_of(reload(&self.fields[Field::$field as usize]).into());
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
                candidates = self.intersect(|row| *tables.at(row + next_group * 8));
                next_group += 1;
                continue;
            }
            let word = (next_group - 1) * 64 + lowest_bit(tables, candidates);
            candidates &= candidates - 1;
            let first: u16 = *tables.at(setting!(rules.word_priorities) + word * 2);
            if u64::from(first) > tables.blur(best_priority) {
                break;
            }
            let bits = self.intersect(|row| wide_word(tables, row, word));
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

#[inline(always)]
fn wide_word(tables: Tables, row: u64, word: u64) -> u64 {
    let chunk = tables.at::<WideRow>(row).chunks[word as usize / CHUNK_WORDS % CHUNKS];
    *tables.at(u64::from(chunk) + word % CHUNK_WORDS as u64 * 8)
}

#[inline(always)]
fn action_at(position: u64) -> u64 {
    setting!(rules.actions) + position * size_of::<Action>() as u64
}

/// BPF has no instruction for this.
#[inline(always)]
fn lowest_bit(tables: Tables, bits: u64) -> u64 {
    tables.header().bit_positions[bit_slot(bits & bits.wrapping_neg())].into()
}
