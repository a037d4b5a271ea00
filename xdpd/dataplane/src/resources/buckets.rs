//! The rate limiters' token buckets. The map is large, so it is not created until a limit needs it.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use xdpd_abi::context::Packet;
use xdpd_abi::hash;
use xdpd_abi::ledger::{Bucket, BucketLine, line_of};
use xdpd_abi::maps::BUCKETS;
use xdpd_lists::{Family, Prefix};
use xdpd_policy::error::Result;

use super::flows::address_of;
use crate::maps::pins::PinDir;
use crate::sys::mapped::MappedArray;

const LINE_WORDS: usize = size_of::<BucketLine>() / 8;

/// Refills the token buckets of these sources. `identity` is the hash that names the rate limit.
pub fn refill(pins: &PinDir, secret: [u64; 3], identity: u64, sources: &[Prefix]) -> Result<()> {
    let buckets: MappedArray<AtomicU64> = pins.open_mapped(BUCKETS)?;
    for &source in sources {
        let family = if source.family() == Family::V4 { Packet::IPV4 } else { Packet::IPV6 };
        let owner = hash::of_address(address_of(source), identity ^ u64::from(family), secret);
        let line = &buckets[line_of(owner) as usize * LINE_WORDS..][..LINE_WORDS];
        for [owner_word, full_at] in line.as_chunks().0 {
            if (owner_word.load(SeqCst) ^ owner) & !Bucket::SEEN_AGAIN == 0 {
                full_at.store(0, SeqCst);
            }
        }
    }
    Ok(())
}
