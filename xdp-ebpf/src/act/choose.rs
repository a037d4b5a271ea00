//! Picks the CPU or the device for a packet.

use xdpd_abi::ledger::{BUCKETS, Steering};
use xdpd_abi::tables::Target;

use crate::hash;
use crate::parse::fields::Fields;
use crate::parse::tunnel;
use crate::sys::barriers::hide_from_compiler;
use crate::sys::jumps::unlikely;
use crate::sys::maps::{OFFERS, STEERING, TURNS, Values};
use crate::sys::settings::{on, rarely};
use crate::sys::slot::member;

/// Returns a CPU number or a device slot.
#[inline(always)]
pub fn choose<'f>(packet: &mut impl Fields<'f>, target: &Target) -> u32 {
    let member = balance(packet, target);
    if let Some(trace) = packet.trace() {
        trace.member = member;
    }
    member
}

#[inline(always)]
fn balance<'f>(packet: &mut impl Fields<'f>, target: &Target) -> u32 {
    let mut bucket = 0;
    let (balance, bank) = (target.balance, packet.bank());
    if on!(uses.hashing) && !unlikely!(balance.into(), "<", const Target::FIRST_HASHED) {
        let (ports, by_source) = (u64::from(target.tunnel_ports), balance == Target::SOURCE);
        let hash = if on!(uses.tunnels) && ports != 0 && tunnel::may_be_tunnel(packet, bank, ports)
        {
            core::hint::cold_path();
            let (frame, context) = packet.context_with_flow();
            hash::of_innermost(frame, context, ports, by_source.into())
        } else if unlikely!(balance.into(), "==", const Target::SOURCE) {
            hash::of_packet(packet, true)
        } else {
            hash::of_packet(packet, false)
        };
        bucket = hash >> (32 - BUCKETS.ilog2());
        if rarely!(uses.adaptive) && balance == Target::ADAPTIVE {
            return adaptive_cpu(target.state.into(), bucket);
        }
    } else if on!(uses.round_robin)
        && balance == Target::ROUND_ROBIN
        && let Some(turns) = TURNS.slot(target.state.into())
    {
        let turn = turns.load();
        bucket = if turn < target.bucket_count.into() { turn as u32 } else { 0 };
        turns.store(u64::from(bucket) + 1);
    }
    bank.at::<[u16; BUCKETS]>(target.buckets.into())[bucket as usize % BUCKETS].into()
}

/// Returns an adaptive bucket's CPU. It also counts the packet and sets `unflushed`, which the
/// daemon needs to move the bucket without reordering packets.
#[inline(always)]
fn adaptive_cpu(slot: u32, bucket: u32) -> u32 {
    let Some(pool) = STEERING.slot(slot) else { return Target::NOWHERE.into() };
    let word = member!(pool, buckets).wrapping(hide_from_compiler(bucket.into()) as usize);
    let expected = word.load() as u16;
    if on!(test_run.on) {
        return expected.into();
    }
    // Set the flag first: if the daemon sees the new count, it must see the flag too.
    flag_unflushed(expected);
    let cpu = word.fetch_add(Steering::PACKET) as u16;
    if cpu != expected {
        flag_unflushed(cpu);
    }
    cpu.into()
}

#[inline(always)]
fn flag_unflushed(cpu: u16) {
    if let Some(offers) = OFFERS.slot(cpu.into()) {
        member!(offers, unflushed).store(1);
    }
}
