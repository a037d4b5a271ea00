//! Builds the [`Ranges`] that map an IPv4 address to its row.

use itertools::Itertools;
use xdpd_abi::tables::{AddressRow, Ranges};

use crate::block::Block;
use crate::memory::NoRoom;
use crate::trie::Item;

/// The items are IPv4 prefixes, and their values are positions in `rows`.
///
/// With `has_window`, the index covers only the addresses between the first prefix and the last.
/// That saves most of the search for the victims of an attack, who tend to be neighbours.
pub fn build(
    block: &mut Block,
    items: &[Item],
    rows: &[AddressRow],
    has_window: bool,
) -> Result<Ranges, NoRoom> {
    let (mut lasts, mut rows): (Vec<u32>, Vec<_>) =
        flattened(items).map(|(last, row)| (last, rows[row as usize])).unzip();
    let (mut window, mut window_size) = (0, u32::MAX);
    if has_window
        && rows.first() == rows.last()
        && let [first, .., last, _] = lasts[..]
    {
        (window, window_size) = (first + 1, last - first);
        // Addresses wrap around, so the range before the window comes last.
        lasts.iter_mut().for_each(|last| *last = last.wrapping_sub(window));
        lasts.rotate_left(1);
        rows.rotate_left(1);
    }
    // The index `starts` has fewer entries than there are ranges, so that it stays in the cache.
    let bits = (lasts.len() / 4).max(256).ilog2();
    let shift = (u32::BITS - window_size.leading_zeros()).saturating_sub(bits);
    let range_of = |address: u32| lasts.partition_point(|&last| last < address) as u32;
    let starts = (0..=window_size >> shift).map(|entry| range_of(entry << shift));
    let starts = starts.chain([range_of(u32::MAX)]).collect_vec();
    let max_ranges = starts.iter().tuple_windows().map(|(start, next)| next - start + 1).max();
    let covered = max_ranges.unwrap_or(0).next_power_of_two().max(2);
    lasts.resize(lasts.len() + covered as usize, u32::MAX);
    Ok(Ranges {
        starts: block.push(&starts)?,
        shift,
        window,
        window_size,
        first_step: covered / 2,
        lasts: block.push(&lasts)?,
        rows: block.push(&rows)?,
    })
}

/// Splits the IPv4 space into disjoint ranges, and returns each one's last address and value.
fn flattened(items: &[Item]) -> impl Iterator<Item = (u32, u32)> {
    let (mut ranges, mut open) = (Vec::new(), vec![(u32::MAX, 0)]);
    for Item { prefix, value } in items {
        let [first, last] = [prefix.bits(), prefix.last_bits()].map(|bits| (bits >> 96) as u32);
        ranges.extend(std::iter::from_fn(|| open.pop_if(|(end, _)| *end < first)));
        ranges.extend(first.checked_sub(1).zip(open.last().map(|&(_, around)| around)));
        open.push((last, *value));
    }
    let ranges = ranges.into_iter().chain(open.into_iter().rev());
    // Where several ranges end at the same address, all but the first are empty.
    ranges.dedup_by(|one, next| one.0 == next.0)
}
