//! Picks the CPU or the device for a packet.

use xdpd_abi::ledger::{BUCKETS, Steering};
use xdpd_abi::tables::Target;

use crate::hash;
use crate::parse::{Fields, tunnel};
use crate::sys::frame::Frame;
use crate::sys::maps::{OFFERS, TURNS, steering_bucket, update};
use crate::sys::settings::{on, rarely};
use crate::sys::tables::Tables;

/// A CPU's number, or a device's slot.
#[inline(always)]
pub fn member(frame: Frame, packet: &mut impl Fields, target: &Target) -> u32 {
    let mut bucket = 0;
    let balance = target.balance;
    if on!(uses.hashing) && target.is_hashed() {
        let (ports, by_source) = (u64::from(target.tunnel_ports), balance == Target::SOURCE);
        let hash = if on!(uses.tunnels) && ports != 0 && tunnel::may_be_one(packet, ports) {
            core::hint::cold_path();
            hash::of_innermost(frame, packet.copied(), ports, by_source.into())
        } else {
            hash::of_packet(packet, by_source)
        };
        bucket = hash >> (32 - BUCKETS.ilog2());
        if rarely!(uses.adaptive) && balance == Target::ADAPTIVE {
            return steered(target.state.into(), bucket);
        }
    } else if on!(uses.round_robin) && balance == Target::ROUND_ROBIN {
        update(&TURNS, target.state.into(), |turn| {
            bucket = if *turn < target.bucket_count.into() { *turn as u32 } else { 0 };
            *turn = u64::from(bucket) + 1;
        });
    }
    Tables::get().at::<[u16; BUCKETS]>(target.buckets.into())[bucket as usize % BUCKETS].into()
}

/// Leaves the daemon the two signs that it needs to move the bucket without reordering.
#[inline(always)]
fn steered(slot: u32, bucket: u32) -> u32 {
    let Some(word) = steering_bucket(slot, bucket) else { return Target::NOWHERE.into() };
    let expected = word.load() as u16;
    if on!(interface.explaining) {
        return expected.into();
    }
    // The flag goes up first: whoever sees the count must see the flag too.
    update(&OFFERS, expected.into(), |offers| offers.unflushed = 1);
    let cpu = word.fetch_add(Steering::PACKET) as u16;
    if cpu != expected {
        update(&OFFERS, cpu.into(), |offers| offers.unflushed = 1);
    }
    cpu.into()
}
