//! Takes each field of a packet to its row: the rules that this value satisfies.

use core::mem::offset_of;

use bytemuck::Pod;
use xdpd_abi::settings::FieldSettings;
use xdpd_abi::tables::{AddressRow, Field, Membership, NO_BYTE, WideRow};
use xdpd_abi::trie::{self, Root};

use super::{field_settings, lookup, membership};
use crate::act::rx_queue;
use crate::parse::{Fields, Packet, macs};
use crate::sys::frame::Frame;
use crate::sys::settings::{on, rarely, setting};
use crate::sys::tables::{Tables, record};

/// What a field selects: a row of one word, or the offset of a wide one.
pub trait Row: Pod {
    /// One of the rows that lie side by side from an offset on.
    fn nth(first: u64, number: u64) -> Self;
    /// The same among [`AddressRow`]s.
    fn of_address(first: u64, number: u64) -> Self;
}

impl Row for u64 {
    #[inline(always)]
    fn nth(first: u64, number: u64) -> Self {
        *Tables::get().at(first + number * 8)
    }

    #[inline(always)]
    fn of_address(first: u64, number: u64) -> Self {
        Tables::get().at::<AddressRow>(u32::of_address(first, number).into()).bits
    }
}

impl Row for u32 {
    #[inline(always)]
    fn nth(first: u64, number: u64) -> Self {
        (first + number * size_of::<WideRow>() as u64) as u32
    }

    #[inline(always)]
    fn of_address(first: u64, number: u64) -> Self {
        (first + number * size_of::<AddressRow>() as u64) as u32
    }
}

/// Gives `take` the row that each field selects. An address may match in the rule itself or by a
/// set, so it may come with a second row.
#[inline(always)]
pub fn select_rows<R: Row>(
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
            R::of_address(table!($field), tables.blur(number.into()))
        }};
    }
    macro_rules! mac {
        ($field:ident, $mac:expr) => {{
            let tables = Tables::get();
            let number = trie::lookup::<48>(&tables, root!($field, 1), $mac, 0);
            R::of_address(table!($field), tables.blur(number.into()))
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
