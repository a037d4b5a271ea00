//! Carries out the actions that send a packet somewhere: tx, a pool or a forward.

use xdpd_abi::ledger::Outcome;
use xdpd_abi::tables::{Action, Target};

use crate::hash;
use crate::parse::Packet;
use crate::sys::frame::Frame;
use crate::sys::maps::{CPUS, DEVICES, TURNS, update};
use crate::sys::settings::on;
use crate::sys::tables::Tables;

#[inline(always)]
pub fn send(tables: Tables, frame: Frame, packet: &Packet, action: &Action) -> Outcome {
    if on!(uses.tx) && action.kind == Action::TX {
        return bounce(frame);
    }
    let member = choose(tables, frame, packet, tables.at(action.target.into()));
    if on!(uses.cpu) && action.kind == Action::CPU {
        return match CPUS.redirect(member, 0) {
            Ok(_) => Outcome::RedirectCpu,
            Err(_) => Outcome::FallbackCpu,
        };
    }
    if on!(uses.forward) && action.kind == Action::FORWARD {
        return match DEVICES.redirect(member, 0) {
            Ok(_) if on!(interface.generic) => Outcome::RedirectForwardGeneric,
            Ok(_) => Outcome::RedirectForward,
            Err(_) => Outcome::DropNoTarget,
        };
    }
    Outcome::Aborted
}

#[inline(always)]
fn bounce(frame: Frame) -> Outcome {
    match frame.read::<[[u16; 3]; 2]>(0) {
        Some([dst, src]) if frame.write(0, [src, dst]) => Outcome::Tx,
        _ => Outcome::Aborted,
    }
}

/// The CPU or device slot for this packet.
#[inline(always)]
fn choose(tables: Tables, frame: Frame, packet: &Packet, target: &Target) -> u32 {
    let count = u64::from(target.bucket_count);
    let scale = |hash: u64| ((hash >> 32) * count) >> 32;
    let mut bucket = 0;
    if on!(uses.hashing) {
        match target.balance {
            Target::FLOW => bucket = scale(hash::flow(tables, frame, packet)),
            Target::SOURCE => bucket = scale(hash::source(tables, frame, packet)),
            _ => {}
        }
    }
    if on!(uses.round_robin) && target.balance == Target::ROUND_ROBIN {
        update(&TURNS, target.turn.into(), |turn| {
            bucket = if *turn < count { *turn } else { 0 };
            *turn = bucket + 1;
        });
    }
    (*tables.at::<u16>(u64::from(target.buckets) + tables.blur(bucket) * 2)).into()
}
