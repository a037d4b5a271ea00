//! Reaches into the rate limiters' state.

use std::os::fd::AsFd;
use std::sync::atomic::Ordering::SeqCst;

use xdpd_abi::context::Packet;
use xdpd_abi::hash;
use xdpd_abi::ledger::{Bucket, BucketLine, line_of};
use xdpd_lists::{Family, Prefix};
use xdpd_policy::Rule;
use xdpd_policy::error::{Context, Result};

use super::flows::address_of;
use super::view::View;
use crate::sys::mapped::MappedArray;

const LINE_WORDS: usize = size_of::<BucketLine>() / 8;

impl View {
    /// Fills the buckets that these sources have under a rule's limit, by its position.
    pub fn refill(&self, rule: &Rule, limit: usize, sources: &[Prefix]) -> Result<()> {
        let map = self.ledger.buckets()?;
        let bytes = map.shape.entries as usize * size_of::<BucketLine>();
        let buckets = map.as_fd().try_clone_to_owned().and_then(|fd| MappedArray::of(fd, bytes));
        let buckets = buckets.context("cannot map the limits' buckets")?;
        let identity = xdpd_compile::limit_record(rule, limit).identity;
        for &source in sources {
            let family = if source.family() == Family::V4 { Packet::IPV4 } else { Packet::IPV6 };
            let extra = identity ^ u64::from(family);
            let owner = hash::of_address(address_of(source), extra, self.kernel.secret);
            let line = &buckets.long_words()[line_of(owner) as usize * LINE_WORDS..][..LINE_WORDS];
            for [holder, full_at] in line.as_chunks().0 {
                if (holder.load(SeqCst) ^ owner) & !Bucket::SEEN_AGAIN == 0 {
                    full_at.store(0, SeqCst);
                }
            }
        }
        Ok(())
    }
}
