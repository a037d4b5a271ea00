//! Token buckets that all CPUs share.
//!
//! A bucket is one word, the time at which it will be full again, so an atomic add charges it with
//! no lock and no retry. A packet over the limit only reads, so a flood bounces no cache line.

use xdpd_abi::ledger::{Bucket, RULE_SLOTS, SOURCE_LINES, TICKS_PER_NANOSECOND};
use xdpd_abi::tables::{Action, Limit, MAX_LIMITS};

use crate::hash;
use crate::parse::{Address, Packet};
use crate::sys::calls::separately;
use crate::sys::kernel::monotonic_nanoseconds;
use crate::sys::maps::{SharedBucket, bucket_line};
use crate::sys::settings::{on, setting};
use crate::sys::tables::Tables;

separately! {
    /// Whether all of a rule's limits admit the packet, which is then charged to each.
    pub fn admits as xdpd_limit(frame, packet: &mut Packet, rule) {
        if !on!(uses.limits) {
            return 0;
        }
        let tables = Tables::get();
        all_admit(tables, tables.at(rule), packet, frame.length).into()
    }
}

#[inline(always)]
fn all_admit(tables: Tables, action: &Action, packet: &Packet, bytes: u64) -> bool {
    let now = monotonic_nanoseconds().wrapping_mul(TICKS_PER_NANOSECOND);
    let most = setting!(uses.limits).min(MAX_LIMITS as u64);
    // With several limits, all are asked before any is charged: a source over its own limit must
    // not use up the total.
    let rounds = if most > 1 { 2 } else { 1 };
    for step in 0..rounds * most {
        let (charging, position) =
            if step < most { (most == 1, step) } else { (true, step - most) };
        if position >= tables.blur(action.limit_count.into()) {
            continue;
        }
        let limit: &Limit =
            tables.at(u64::from(action.extras) + 8 + position * size_of::<Limit>() as u64);
        let Some((bucket, owner)) = locate(tables, action, position, limit, packet, now) else {
            continue;
        };
        let cost =
            limit.packet_cost + (bytes.wrapping_mul(limit.byte_cost) >> Limit::BYTE_COST_SHIFT);
        // A full bucket admits any one packet, even one that is larger than the burst.
        let latest = now + limit.burst.saturating_sub(cost);
        let charge = (charging && !on!(interface.explaining)).then_some(cost);
        if !pay(bucket, owner, now, latest, charge) {
            return false;
        }
    }
    true
}

/// The bucket that belongs to this packet, or else the one that it would take over.
#[inline(always)]
fn locate(
    tables: Tables,
    action: &Action,
    position: u64,
    limit: &Limit,
    packet: &Packet,
    now: u64,
) -> Option<(&'static SharedBucket, u64)> {
    if !on!(uses.source_limits) || limit.per_source == 0 {
        let line = bucket_line(action.slot.into())?;
        return Some((&line[tables.blur(position) as usize % MAX_LIMITS], limit.identity));
    }
    let Address { high, low } = packet.src;
    let source = match packet.traits & Packet::IP {
        Packet::IPV4 => Address { high: high & limit.mask4, low: 0 },
        Packet::IPV6 => Address { high: high & limit.mask6[0], low: low & limit.mask6[1] },
        _ => packet.src,
    };
    let owner =
        tables.blur(hash::source(tables, source, limit.identity ^ packet.traits & Packet::IP));
    let line = bucket_line(RULE_SLOTS + (owner >> 32) as u32 % SOURCE_LINES)?;

    // The newcomer displaces whoever has least to lose: a full bucket, then a source seen only
    // once, then the least debt. Spoofed sources therefore displace each other, not a heavy one.
    let (mut choice, mut least) = (0, u64::MAX);
    for (way, bucket) in line.iter().enumerate() {
        // In this order, a bucket that another CPU has just charged shows its new owner too.
        let full_at = bucket.full_at.load();
        let holder = bucket.owner.load();
        let stake = match full_at.saturating_sub(now) {
            _ if is_same(holder, owner) => 0,
            0 => 1,
            debt => debt | holder << 63 | 2,
        };
        if stake < least {
            (choice, least) = (way as u64, stake);
        }
        (choice, least) = (tables.blur(choice), tables.blur(least));
    }
    Some((&line[choice as usize % MAX_LIMITS], owner))
}

#[inline(always)]
fn is_same(holder: u64, owner: u64) -> bool {
    (holder ^ owner) & !Bucket::SEEN_AGAIN == 0
}

/// Admits a packet if the bucket is full by `latest`. With a cost, takes the bucket and charges it.
#[inline(always)]
fn pay(bucket: &SharedBucket, owner: u64, now: u64, latest: u64, cost: Option<u64>) -> bool {
    let full_at = bucket.full_at.load();
    let holder = bucket.owner.load();
    let owned = is_same(holder, owner);
    if owned {
        if holder & Bucket::SEEN_AGAIN == 0 && !on!(interface.explaining) {
            bucket.owner.compare_and_swap(holder, holder | Bucket::SEEN_AGAIN);
        }
        if full_at > latest {
            return false;
        }
    }
    let Some(cost) = cost else { return true };
    if !owned {
        bucket.owner.compare_and_swap(holder, owner & !Bucket::SEEN_AGAIN);
    }
    // Of several CPUs that find the same stale time, one resets it, and all then add to that.
    if !owned || full_at < now {
        bucket.full_at.compare_and_swap(full_at, now);
    }
    let before = bucket.full_at.fetch_add(cost);
    // Another CPU's clock reading may be a little ahead; half a packet's cost allows for that.
    if before > latest + cost / 2 {
        bucket.full_at.fetch_add(cost.wrapping_neg());
        return false;
    }
    true
}
