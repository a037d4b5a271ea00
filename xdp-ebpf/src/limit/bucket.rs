//! Token buckets that all CPUs share.
//!
//! A bucket is one word, the time at which it will be full again, so an atomic add charges it with
//! no lock and no retry. A packet over the limit only reads, so a flood bounces no cache line.

use xdpd_abi::context::{Address, Packet, RecentLimits};
use xdpd_abi::ledger::{Bucket, BucketLine, line_of};
use xdpd_abi::tables::{Action, Limit, MAX_LIMITS};

use super::jiffy;
use crate::hash;
use crate::sys::maps::{BUCKETS, Values};
use crate::sys::masks::{branchless_min, mask_if_negative};
use crate::sys::settings::{on, rarely};
use crate::sys::slot::{Slot, member};
use crate::sys::tables::hide_from_verifier;

/// A bucket, and the owner hash of the current packet. The bucket may still have another owner.
pub struct BucketRef {
    bucket: Slot<Bucket>,
    owner: u64,
}

/// Finds this packet's bucket, or else the bucket that it would evict.
#[inline(always)]
pub fn locate(
    action: &Action,
    position: u64,
    limit: &Limit,
    packet: &Packet,
    now: u64,
) -> Option<BucketRef> {
    if !on!(uses.address_limits) || limit.per == Limit::PER_RULE {
        let line = BUCKETS.slot(action.slot.into())?;
        let bucket = line.wrapping(hide_from_verifier(position) as usize);
        return Some(BucketRef { bucket, owner: limit.identity });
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

    let way = hide_from_verifier(choose_way(line, owner, now));
    Some(BucketRef { bucket: line.wrapping(way as usize), owner })
}

/// Returns the owner's way, or else the one to evict: first a full bucket, then a source seen only
/// once, then the least debt. Spoofed sources therefore evict each other, and not a heavy sender.
///
/// Under a flood the line is not cached. The early returns let the CPU speculate past the miss.
#[inline(always)]
fn choose_way(line: Slot<BucketLine>, owner: u64, now: u64) -> u64 {
    let stored_owner = |way: u64| member!(line.wrapping(way as usize), owner).load();
    let full_at = |way: u64| member!(line.wrapping(way as usize), full_at).load();
    let ways = || 0..MAX_LIMITS as u64;
    if let Some(own) = ways().find(|&way| is_same(stored_owner(way), owner)) {
        return own;
    }
    if full_at(0) <= now {
        return 0;
    }
    let eviction_priority = |way| {
        let (full_at, seen_again) = (full_at(way), (stored_owner(way) & Bucket::SEEN_AGAIN) << 62);
        let debt = full_at.wrapping_sub(now) >> 4 << 2 | seen_again;
        debt & mask_if_negative(now.wrapping_sub(full_at)) | way
    };
    ways()
        .skip(1)
        .fold(eviction_priority(0), |least, way| branchless_min(least, eviction_priority(way)))
}

#[inline(always)]
fn is_same(stored_owner: u64, owner: u64) -> bool {
    (stored_owner ^ owner) & !Bucket::SEEN_AGAIN == 0
}

impl BucketRef {
    #[inline(always)]
    pub fn full_at(&self) -> u64 {
        member!(self.bucket, full_at).load()
    }

    /// Admits a packet if the bucket will be full within `credit` ticks. Given a `cost`, it also
    /// claims and charges the bucket. A full one is charged at the cached time, up to a jiffy ago.
    #[inline(always)]
    pub fn admit(&self, recent: &mut RecentLimits, credit: u64, cost: Option<u64>) -> bool {
        let (time, owner) = (member!(self.bucket, full_at), member!(self.bucket, owner));
        // Read the time first, so that a bucket which another CPU just charged shows its new owner.
        let full_at = time.load();
        let stored_owner = owner.after(full_at).load();
        let is_owned = is_same(stored_owner, self.owner);
        if is_owned {
            if stored_owner & Bucket::SEEN_AGAIN == 0 && !on!(test_run.on) {
                owner.compare_and_swap(stored_owner, stored_owner | Bucket::SEEN_AGAIN);
            }
            if full_at > jiffy::now(recent) && full_at > jiffy::exactly_now(recent) + credit {
                return false;
            }
        }
        let Some(cost) = cost else { return true };
        if !is_owned {
            owner.store(self.owner & !Bucket::SEEN_AGAIN);
        }
        // If several CPUs see the same stale time, one resets it, and the others add to the result.
        let now = jiffy::now(recent);
        if (!is_owned || full_at <= now) && time.compare_and_swap(full_at, now + cost) == full_at {
            return true;
        }
        // Another CPU's clock reading may be a little ahead; half a packet's cost allows for that.
        let latest = jiffy::exactly_now(recent) + credit + cost / 2;
        if time.fetch_add(cost) > latest {
            time.fetch_add(cost.wrapping_neg());
            return false;
        }
        true
    }
}
