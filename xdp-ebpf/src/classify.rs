//! Finds an address's sets and a packet's first rule, at a cost that does not grow with either.

use core::mem::offset_of;

use xdpd_abi::settings::FieldSettings;
use xdpd_abi::tables::{
    Action, CHUNK_WORDS, CHUNKS, FIELDS, Field, MAX_WORDS, Membership, NO_BYTE, WideRow, bit_slot,
};
use xdpd_abi::trie::{self, Cells, Root};

use crate::parse::{Address, Packet, Traits, macs};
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
    traits: Traits,
    address: Address,
    v4: impl FnOnce() -> Root,
    v6: impl FnOnce() -> Root,
) -> u32 {
    if traits.any(Traits::IPV4) {
        trie::lookup::<32>(cells, v4(), address.high, 0)
    } else if traits.any(Traits::IPV6) {
        trie::lookup::<128>(cells, v6(), address.high, address.low)
    } else {
        0
    }
}

#[inline(always)]
pub fn membership(tables: Tables, traits: Traits, address: Address) -> Membership {
    let leaf =
        lookup(&SetCells, traits, address, || root!(set_roots, 0, 0), || root!(set_roots, 0, 1));
    Membership(tables.blur(leaf.into()) as u32)
}

/// The offset of the row that each field selected.
pub struct Rows {
    fields: [u32; FIELDS],
    source_sets: u32,
    destination_sets: u32,
}

impl Rows {
    /// Looks up the numbers. They come first, so that the parser's paths merge before the tries.
    #[inline(always)]
    pub fn of_numbers(tables: Tables, frame: Frame, packet: &Packet) -> Self {
        let mut rows = Self { fields: [0; FIELDS], source_sets: 0, destination_sets: 0 };
        let byte = |table: u64, key: u64| *tables.at::<u32>(table + key * 4);
        let short = |table: u64, key: u64| byte(byte(table, key >> 8).into(), key & 0xFF);
        macro_rules! select {
            ($($field:ident: $width:ident($key:expr)),+ $(,)?) => {$(
                let table = table!($field);
                if table != 0 {
                    rows.fields[Field::$field as usize] = $width(table, $key.into());
                }
            )+};
        }
        select!(Proto: byte(packet.proto), Sport: short(packet.sport), Dport: short(packet.dport));
        if on!(uses.rare_fields) {
            let (rare, traits) = (&packet.rare, packet.traits);
            let is_ip = traits.any(Traits::IPV4 | Traits::IPV6);
            select!(
                TcpFlags: byte(rare.tcp_flags),
                IcmpType: byte(rare.icmp_type),
                Length: short(rare.length),
                HopLimit: byte(rare.hop_limit),
                Vlan: short(rare.vlan),
                EtherType: short(rare.ether_type),
                Fragment: byte(if is_ip { traits.any(Traits::FRAGMENT).into() } else { NO_BYTE }),
                RxQueue: short(frame.rx_queue() & 0xFFFF),
            );
        }
        rows
    }

    #[inline(always)]
    pub fn add_addresses(
        &mut self,
        tables: Tables,
        frame: Frame,
        packet: &Packet,
        source: Membership,
    ) {
        let row = |first: u64, number: u32| {
            (first + (tables.blur(number.into()) << (setting!(rules.row_shift) & 63))) as u32
        };
        macro_rules! select {
            ($field:ident, $number:expr) => {
                if table!($field) != 0 {
                    let number = $number;
                    self.fields[Field::$field as usize] = row(table!($field), number);
                }
            };
        }
        let Packet { traits, src, dst, .. } = *packet;
        select!(Src, lookup(&tables, traits, src, || root!(Src, 0), || root!(Src, 1)));
        select!(Dst, lookup(&tables, traits, dst, || root!(Dst, 0), || root!(Dst, 1)));
        if on!(rules.source_set_rows) {
            self.source_sets = row(setting!(rules.source_set_rows), source.class());
        }
        if on!(rules.destination_set_rows) {
            let class = membership(tables, traits, dst).class();
            self.destination_sets = row(setting!(rules.destination_set_rows), class);
        }
        if on!(uses.rare_fields) {
            select!(SrcMac, trie::lookup::<48>(&tables, root!(SrcMac, 1), macs(frame).0, 0));
            select!(DstMac, trie::lookup::<48>(&tables, root!(DstMac, 1), macs(frame).1, 0));
        }
    }

    /// The AND of one word of every row. An address may match in the rule itself or by a set.
    #[inline(always)]
    fn intersect(&self, word_of: impl Fn(u64) -> u64) -> u64 {
        let mut bits = word_of(setting!(interface.row));
        macro_rules! narrow {
            ($($field:ident $(or $sets:ident if $used:ident)?),+) => {$(
                if table!($field) != 0 {
                    let word = word_of(self.fields[Field::$field as usize].into());
                    $(let word = match on!(rules.$used) {
                        true => word | word_of(self.$sets.into()),
                        false => word,
                    };)?
                    bits &= word;
                }
            )+};
        }
        narrow!(Proto, Sport, Dport);
        narrow!(Src or source_sets if source_set_rows);
        narrow!(Dst or destination_sets if destination_set_rows);
        if on!(uses.rare_fields) {
            narrow!(RxQueue, TcpFlags, IcmpType, Length, HopLimit, Fragment, Vlan, EtherType);
            narrow!(SrcMac, DstMac);
        }
        bits
    }

    /// The offset of the first matching rule's action, or zero.
    #[inline(always)]
    pub fn first_match(&self, tables: Tables) -> u64 {
        if setting!(rules.words) > 1 {
            return self.first_of_many(tables);
        }
        match self.intersect(|row| *tables.at(row)) {
            0 => 0,
            bits => action_at(lowest_bit(tables, bits)),
        }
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
