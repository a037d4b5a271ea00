//! Picks the CPU or the device for a packet.

use xdpd_abi::ledger::{BUCKETS, Steering};
use xdpd_abi::tables::Target;

use crate::hash;
use crate::parse::{Packet, tunnel};
use crate::sys::frame::Frame;
use crate::sys::maps::{OFFERS, TURNS, steering_bucket, update};
use crate::sys::settings::on;
use crate::sys::tables::Tables;

/// A CPU's number, or a device's slot.
#[inline(always)]
pub fn member(tables: Tables, frame: Frame, packet: &mut Packet, target: &Target) -> u32 {
    let mut bucket = 0;
    let balance = target.balance;
    if on!(uses.hashing) && matches!(balance, Target::FLOW | Target::SOURCE | Target::ADAPTIVE) {
        let (ports, by_source) = (u64::from(target.tunnel_ports), balance == Target::SOURCE);
        let hash = if on!(uses.tunnels) && ports != 0 && tunnel::may_be_one(tables, packet, ports) {
            hash::of_innermost(frame, packet, ports, by_source.into())
        } else {
            hash::of_packet(tables, packet, by_source)
        };
        bucket = hash >> (32 - BUCKETS.ilog2());
        if on!(uses.adaptive) && balance == Target::ADAPTIVE {
            return steered(target.state.into(), bucket);
        }
    } else if on!(uses.round_robin) && balance == Target::ROUND_ROBIN {
        update(&TURNS, target.state.into(), |turn| {
            bucket = if *turn < target.bucket_count.into() { *turn as u32 } else { 0 };
            *turn = u64::from(bucket) + 1;
        });
    }
    (*tables.at::<u16>(u64::from(target.buckets) + u64::from(bucket) * 2)).into()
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
