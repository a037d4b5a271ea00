//! Finds an address's sets and a packet's first rule, at a cost that does not grow with either.

use core::mem::offset_of;

use xdpd_abi::settings::FieldSettings;
use xdpd_abi::tables::{
    Action, CHUNK_WORDS, CHUNKS, FIELDS, Field, MAX_WORDS, Membership, NO_BYTE, WideRow, bit_slot,
};
use xdpd_abi::trie::{self, Cells, Root};

use crate::act::rx_queue;
use crate::parse::{Address, Packet, macs};
use crate::sys::calls::{reload, separately};
use crate::sys::frame::Frame;
use crate::sys::maps::SetCells;
use crate::sys::settings::{on, setting};
use crate::sys::tables::Tables;

/// A field's table, which is zero when no rule matches on it.
macro_rules! table {
    ($field:ident) => {
        setting!(rules.fields, Field::$field as usize * size_of::<FieldSettings>())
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
            Field::$field as usize * size_of::<FieldSettings>() + offset_of!(FieldSettings, roots),
            $index
        )
    };
}

#[inline(always)]
fn lookup(
    cells: &impl Cells,
    packet: &Packet,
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
pub fn membership(tables: Tables, packet: &Packet, address: Address) -> Membership {
    let leaf =
        lookup(&SetCells, packet, address, || root!(set_roots, 0, 0), || root!(set_roots, 0, 1));
    Membership(tables.blur(leaf.into()) as u32)
}

/// The offset of the first matching rule's action, or zero.
#[inline(always)]
pub fn first_match(tables: Tables, frame: Frame, packet: &Packet, source: Membership) -> u64 {
    match setting!(rules.words) {
        0 => 0,
        1 => {
            let mut bits: u64 = *tables.at(setting!(interface.row));
            select_rows(tables, frame, packet, source, |_, row, set_row| {
                bits &= *tables.at::<u64>(row) | set_row.map_or(0, |row| *tables.at(row));
            });
            if bits == 0 { 0 } else { action_at(lowest_bit(tables, bits)) }
        }
        _ => {
            let mut rows = Rows { fields: [0; FIELDS], sets: [0; 2] };
            select_rows(tables, frame, packet, source, |field, row, set_row| {
                rows.fields[field as usize] = row as u32;
                if let Some(row) = set_row {
                    rows.sets[usize::from(field == Field::Dst)] = row as u32;
                }
            });
            search(frame, &mut rows).into()
        }
    }
}

/// Gives `take` the offset of the row that each field selects. An address may match in the rule
/// itself or by a set, so it may come with a second row.
#[inline(always)]
fn select_rows(
    tables: Tables,
    frame: Frame,
    packet: &Packet,
    source: Membership,
    mut take: impl FnMut(Field, u64, Option<u64>),
) {
    let byte = |table: u64, key: u64| u64::from(*tables.at::<u32>(table + key * 4));
    let short = |table: u64, key: u64| byte(byte(table, key >> 8), key & 0xFF);
    let row = |first: u64, number: u32| {
        first + (tables.blur(number.into()) << (setting!(rules.row_shift) & 63))
    };
    macro_rules! select {
        ($($field:ident: $find:ident($key:expr) $(or $sets:ident[$class:expr])?),+ $(,)?) => {$(
            let table = table!($field);
            if table != 0 {
                let found = $find(table, $key);
                $(if on!(rules.$sets) {
                    let class = $class;
                    take(Field::$field, found, Some(row(setting!(rules.$sets), class)));
                } else)? {
                    take(Field::$field, found, None);
                }
            }
        )+};
    }
    let Packet { src, dst, rare, .. } = packet;
    select!(
        Proto: byte(packet.proto),
        Sport: short(packet.sport),
        Dport: short(packet.dport),
        Src: row(lookup(&tables, packet, *src, || root!(Src, 0), || root!(Src, 1)))
            or source_set_rows[source.class()],
        Dst: row(lookup(&tables, packet, *dst, || root!(Dst, 0), || root!(Dst, 1)))
            or destination_set_rows[membership(tables, packet, *dst).class()],
    );
    if on!(uses.rare_fields) {
        select!(
            TcpFlags: byte(rare.tcp_flags.into()),
            IcmpType: byte(rare.icmp_type.into()),
            Length: short(rare.length.into()),
            HopLimit: byte(rare.hop_limit.into()),
            Vlan: short(rare.vlan.into()),
            EtherType: short(rare.ether_type.into()),
            Fragment: byte(if packet.is(Packet::IP) { packet.is(Packet::FRAGMENT).into() } else { NO_BYTE.into() }),
            RxQueue: short((rx_queue(frame) & 0xFFFF).into()),
            SrcMac: row(trie::lookup::<48>(&tables, root!(SrcMac, 1), macs(frame, 0).0, 0)),
            DstMac: row(trie::lookup::<48>(&tables, root!(DstMac, 1), macs(frame, 0).1, 0)),
        );
    }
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
        Tables::get().map_or(0, |tables| rows.first_of_many(tables) as u32)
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
