//! Looks up each match field's row: the bit vector of the rules that match the packet's value.

use bytemuck::Pod;
use xdpd_abi::context::Packet;
use xdpd_abi::fields::{Field, Lookup};
use xdpd_abi::tables::{
    AddressRow, AddressTable, Directory, Membership, Ranges, WideRow, field_table,
};
use xdpd_abi::trie;

use crate::block::membership;
use crate::parse::fields::{Fields, Value, value};
use crate::sys::barriers::{not_unrolled, reload};
use crate::sys::masks::{branchless_min, mask_if_negative};
use crate::sys::settings::{on, rarely};
use crate::sys::tables::{Bank, hide_from_verifier};

/// A row: a `u64` with the bits of up to 64 rules, or the `u32` offset of a larger row.
pub trait Row: Pod {
    /// The row at index `number` of the array at the offset `first`.
    fn nth(bank: Bank, first: u32, number: u64) -> Self;
    /// Like `nth`, for an array of [`AddressRow`]s.
    fn of_address(bank: Bank, first: u32, number: u64) -> Self;
}

impl Row for u64 {
    #[inline(always)]
    fn nth(bank: Bank, first: u32, number: u64) -> Self {
        *bank.at(u64::from(first) + number * 8)
    }

    #[inline(always)]
    fn of_address(bank: Bank, first: u32, number: u64) -> Self {
        bank.at::<AddressRow>(u32::of_address(bank, first, number).into()).summary
    }
}

impl Row for u32 {
    #[inline(always)]
    fn nth(_: Bank, first: u32, number: u64) -> Self {
        (u64::from(first) + number * size_of::<WideRow>() as u64) as u32
    }

    #[inline(always)]
    fn of_address(_: Bank, first: u32, number: u64) -> Self {
        (u64::from(first) + number * size_of::<AddressRow>() as u64) as u32
    }
}

/// Calls `take` with the row of each match field that some rule uses. An address can match a rule's
/// own prefixes or one of its sets, so it may come with a second row, for the sets.
#[inline(always)]
pub fn select_rows<'f, P: Fields<'f>, R: Row>(
    packet: &mut P,
    source_sets: Membership,
    mut take: impl FnMut(&mut P, Field, R, Option<R>),
) {
    let bank = packet.bank();
    macro_rules! select {
        ($field:ident if $is_in_group:expr) => {{
            const FIELD: Field = Field::$field;
            const TABLE: usize = field_table(FIELD);
            if $is_in_group && on!(uses.fields[FIELD as usize]) && !is_idle(bank, FIELD) {
                let row = match value(FIELD, packet) {
                    Value::Number(key) => of_number::<R, TABLE>(bank, FIELD.lookup(), key as usize),
                    address => {
                        let has_trie = (
                            || on!(uses.tries[2 * FIELD as usize]),
                            || on!(uses.tries[2 * FIELD as usize + 1]),
                        );
                        of_address(bank, bank.fixed::<_, TABLE>(), packet, address, has_trie)
                    }
                };
                // Separate calls, so that the `Option` is a constant and needs no test at run time.
                match FIELD.side() {
                    Some(0) if on!(uses.sets[0]) => {
                        take(packet, FIELD, row, Some(of_sets(bank, 0, source_sets)));
                    }
                    Some(1) if on!(uses.sets[1]) => {
                        let sets = membership(packet, packet.dst());
                        take(packet, FIELD, row, Some(of_sets(bank, 1, sets)));
                    }
                    _ => take(packet, FIELD, row, None),
                }
            }
        }};
    }
    macro_rules! select_all {
        ($($field:ident $key:ident $details:tt)+) => {
            $(select!($field if Field::$field.is_common());)+
            if rarely!(uses.rare_fields) {
                $(select!($field if Field::$field.is_rare());)+
            }
        };
    }
    xdpd_abi::match_fields!(select_all);
}

/// Whether every rule matches any value of the field.
#[inline(always)]
pub fn is_idle(bank: Bank, field: Field) -> bool {
    rarely!(uses.idle_fields)
        && reload(&bank.fixed::<Directory, 0>().idle_fields) & 1 << field as u32 != 0
}

/// The tables have 257 entries. `% 512` compiles to a mask, which gives the verifier a bound.
#[inline(always)]
fn of_number<R: Row, const TABLE: usize>(bank: Bank, lookup: Lookup, key: usize) -> R {
    if lookup == Lookup::Byte {
        return bank.fixed::<[R; 512], TABLE>()[key % 512];
    }
    let page = bank.fixed::<[u32; 512], TABLE>()[key / 256 % 512];
    bank.at::<[R; 256]>(page.into())[key % 256]
}

#[inline(always)]
fn of_address<'f, R: Row>(
    bank: Bank,
    AddressTable { ipv4, root, rows }: &AddressTable,
    packet: &impl Fields<'f>,
    address: Value,
    (has_v4, has_v6): (impl Fn() -> bool, impl Fn() -> bool),
) -> R {
    // `reload` delays reading `rows` until after the lookup, which needs all the registers.
    let (number, first) = match address {
        Value::Ip(ip) if packet.is(Packet::IPV4) && has_v4() => {
            (range_of(bank, ipv4, ip.high >> 32), reload(&ipv4.rows))
        }
        Value::Ip(ip) if packet.is(Packet::IPV6) && has_v6() => {
            (trie::lookup::<128>(&bank, *root, ip.high, ip.low).into(), reload(rows))
        }
        Value::Mac(mac) => (trie::lookup::<48>(&bank, *root, mac, 0).into(), reload(rows)),
        _ => (0, *rows),
    };
    R::of_address(bank, first, hide_from_verifier(number))
}

#[inline(always)]
fn range_of(bank: Bank, ranges: &Ranges, mut address: u64) -> u64 {
    let word = |offset: u64| u64::from(*bank.at::<u32>(offset));
    if rarely!(uses.range_windows) {
        let in_window = (address as u32).wrapping_sub(reload(&ranges.window));
        address = branchless_min(in_window.into(), reload(&ranges.window_size).into());
    }
    let start = word(u64::from(ranges.starts) + address.wrapping_shr(ranges.shift) * 4);
    // `before` is an offset in `lasts`. It always stays before the range that holds the address.
    let before_all = u64::from(ranges.lasts).wrapping_sub(4);
    let (mut before, mut step) = (before_all + start * 4, u64::from(ranges.first_step) * 4);
    for _ in not_unrolled(Ranges::MAX_STEPS.into()) {
        before += step & mask_if_negative(word(before + step).wrapping_sub(address));
        step /= 2;
        if step < 4 {
            break;
        }
    }
    before.wrapping_sub(before_all) / 4
}

#[inline(always)]
fn of_sets<R: Row>(bank: Bank, side: usize, sets: Membership) -> R {
    R::nth(bank, bank.fixed::<Directory, 0>().set_rows[side], sets.class().into())
}
