//! Token buckets that all CPUs share.
//!
//! A bucket is one word, the time at which it will be full again, so an atomic add charges it with
//! no lock and no retry. A packet over the limit only reads, so a flood bounces no cache line.

use xdpd_abi::context::{Address, Context, Packet};
use xdpd_abi::ledger::{Bucket, TICKS_PER_NANOSECOND, line_of};
use xdpd_abi::tables::{Action, Extras, Limit, MAX_LIMITS, Selector};

use crate::parse::fields::Fields;
use crate::sys::frame::Frame;
use crate::sys::kernel::monotonic_nanoseconds;
use crate::sys::maps::{BUCKETS, Values};
use crate::sys::programs::global_fn;
use crate::sys::settings::{on, rarely, setting};
use crate::sys::slot::{Slot, member};
use crate::sys::tables::{Bank, hide_from_verifier};
use crate::{account, hash};

/// Zero if all of a rule's limits admit the packet, which is then charged to each. Otherwise the
/// position plus one of the limit that refuses it. `rule` is the offset of the action.
#[inline(always)]
pub fn refusal<'f>(packet: &mut impl Fields<'f>, action: &Action, rule: u64) -> u32 {
    if rarely!(uses.limits) && action.limit_count != 0 {
        let (frame, context) = packet.filled_context();
        return charge(frame, context, rule);
    }
    0
}

global_fn! {
    fn charge as xdpd_limit(_frame: &Frame, context: &mut Context, rule) {
        if !on!(uses.limits) {
            return 0;
        }
        let bank = Bank::of(Selector(context.selector));
        let refusal = first_refusal(bank, bank.at(rule), &context.packet);
        if refusal != 0 {
            account::over_limit(bank.at(rule));
        }
        refusal
    }
}

#[inline(always)]
fn first_refusal(bank: Bank, action: &Action, packet: &Packet) -> u32 {
    let now = monotonic_nanoseconds().wrapping_mul(TICKS_PER_NANOSECOND);
    let most = setting!(uses.limits).min(MAX_LIMITS as u64);
    // With several limits, all are asked before any is charged: a source over its own limit must
    // not use up the total.
    let rounds = if most > 1 { 2 } else { 1 };
    for step in 0..rounds * most {
        let (charging, position) =
            if step < most { (most == 1, step) } else { (true, step - most) };
        if position >= hide_from_verifier(action.limit_count.into()) {
            continue;
        }
        let first = u64::from(action.extras) + size_of::<Extras>() as u64;
        let limit: &Limit = bank.at(first + position * size_of::<Limit>() as u64);
        let Some((bucket, owner)) = locate(action, position, limit, packet, now) else {
            continue;
        };
        let bytes = u64::from(packet.frame_length);
        let cost =
            limit.packet_cost + (bytes.wrapping_mul(limit.byte_cost) >> Limit::BYTE_COST_SHIFT);
        // A full bucket admits any one packet, even one that is larger than the burst.
        let latest = now + limit.burst.saturating_sub(cost);
        let charge = (charging && !on!(test_run.on)).then_some(cost);
        if !pay(bucket, owner, now, latest, charge) {
            return hide_from_verifier(position + 1) as u32;
        }
    }
    0
}

/// The bucket that belongs to this packet, or else the one that it would take over.
#[inline(always)]
fn locate(
    action: &Action,
    position: u64,
    limit: &Limit,
    packet: &Packet,
    now: u64,
) -> Option<(Slot<Bucket>, u64)> {
    if !on!(uses.address_limits) || limit.per == Limit::PER_RULE {
        let line = BUCKETS.slot(action.slot.into())?;
        return Some((line.wrapping(hide_from_verifier(position) as usize), limit.identity));
    }
    let is_per_destination = rarely!(uses.destination_limits) && limit.per != Limit::PER_SOURCE;
    let address @ Address { high, low } = if is_per_destination { packet.dst } else { packet.src };
    let source = match packet.traits & Packet::IP {
        Packet::IPV4 => Address { high: high & limit.mask4, low: 0 },
        Packet::IPV6 => Address { high: high & limit.mask6[0], low: low & limit.mask6[1] },
        _ => address,
    };
    let owner = hide_from_verifier(hash::source(
        source,
        limit.identity ^ u64::from(packet.traits & Packet::IP),
    ));
    let line = BUCKETS.slot(line_of(owner))?;

    // The newcomer displaces whoever has least to lose: a full bucket, then a source seen only
    // once, then the least debt. Spoofed sources therefore displace each other, not a heavy one.
    let (mut choice, mut least) = (0, u64::MAX);
    for way in 0..MAX_LIMITS {
        let bucket = line.wrapping(way);
        let (full_at, holder) = read(bucket);
        let stake = match full_at.saturating_sub(now) {
            _ if is_same(holder, owner) => 0,
            0 => 1,
            debt => debt | holder << 63 | 2,
        };
        if stake < least {
            (choice, least) = (way as u64, stake);
        }
        (choice, least) = (hide_from_verifier(choice), hide_from_verifier(least));
    }
    Some((line.wrapping(choice as usize), owner))
}

/// Its time and its owner. In this order, a bucket that another CPU has just charged shows its new
/// owner too.
#[inline(always)]
fn read(bucket: Slot<Bucket>) -> (u64, u64) {
    let full_at = member!(bucket, full_at).load();
    (full_at, member!(bucket, owner).after(full_at).load())
}

#[inline(always)]
fn is_same(holder: u64, owner: u64) -> bool {
    (holder ^ owner) & !Bucket::SEEN_AGAIN == 0
}

/// Admits a packet if the bucket is full by `latest`. With a cost, takes the bucket and charges it.
#[inline(always)]
fn pay(bucket: Slot<Bucket>, owner: u64, now: u64, latest: u64, cost: Option<u64>) -> bool {
    let (full_at, holder) = read(bucket);
    let owned = is_same(holder, owner);
    if owned {
        if holder & Bucket::SEEN_AGAIN == 0 && !on!(test_run.on) {
            member!(bucket, owner).compare_and_swap(holder, holder | Bucket::SEEN_AGAIN);
        }
        if full_at > latest {
            return false;
        }
    }
    let Some(cost) = cost else { return true };
    if !owned {
        member!(bucket, owner).compare_and_swap(holder, owner & !Bucket::SEEN_AGAIN);
    }
    // Of several CPUs that find the same stale time, one resets it, and all then add to that.
    if !owned || full_at < now {
        member!(bucket, full_at).compare_and_swap(full_at, now);
    }
    let before = member!(bucket, full_at).fetch_add(cost);
    // Another CPU's clock reading may be a little ahead; half a packet's cost allows for that.
    if before > latest + cost / 2 {
        member!(bucket, full_at).fetch_add(cost.wrapping_neg());
        return false;
    }
    true
}
