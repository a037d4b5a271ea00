//! Tells the daemon about single packets: to a capture's ring, or as the answer to a test run.

use xdpd_abi::observe::{MAX_SNAP_LENGTH, Record, Scratch, TAPS};
use xdpd_abi::tables::Action;

use crate::parse::headers::ether;
use crate::parse::{Packet, any};
use crate::sys::calls::{separately, unknown};
use crate::sys::frame::Frame;
use crate::sys::kernel::{cpu, monotonic_nanoseconds};
use crate::sys::maps::{SCRATCH, answer, send_record, tap, update};
use crate::sys::settings::{on, setting};
use crate::sys::tables::Tables;

separately! {
    /// `rule` is the offset of the matching rule's action, or zero.
    pub fn report as xdpd_observe(frame, packet: &mut Packet, outcome, rule) {
        if !on!(interface.observed) {
            return 0;
        }
        let slot = || u32::from(Tables::get().at::<Action>(rule).slot);
        let rule = if rule == 0 { 0 } else { slot() + 1 };
        if on!(interface.explaining) {
            // Hashing may have left an inner packet here.
            any::parse(frame, packet, 0, ether::ETHERNET.into());
            answer(|record| describe(record, frame, packet, outcome as u32, rule));
        } else {
            update(&SCRATCH, 0, |scratch| {
                (0..TAPS).for_each(|index| offer(scratch, index, frame, packet, outcome as u32, rule));
            });
        }
        0
    }
}

#[inline(always)]
fn describe(record: &mut Record, frame: Frame, packet: &Packet, outcome: u32, rule: u32) {
    (record.src, record.dst) = (bytemuck::cast(packet.src), bytemuck::cast(packet.dst));
    record.version =
        ((packet.traits & Packet::IPV4) * 4 + (packet.traits & Packet::IPV6) * 3) as u32;
    (record.member, record.notes) = (packet.trail as u32, (packet.trail >> 32) as u32);
    (record.outcome, record.rule, record.length) = (outcome, rule, frame.length as u32);
}

#[inline(always)]
fn offer(
    scratch: &mut Scratch,
    index: usize,
    frame: Frame,
    packet: &Packet,
    outcome: u32,
    rule: u32,
) {
    let Some((tap, skipped)) = tap(index as u32) else { return };
    let is_wanted = tap.outcomes.wrapping_shr(outcome) & 1 != 0
        && (tap.interface == 0 || tap.interface == setting!(interface.slot) as u32)
        && (tap.rule == 0 || tap.rule == rule);
    if !is_wanted {
        return;
    }
    let passed_over = &mut scratch.passed_over[index];
    *passed_over += 1;
    if *passed_over < tap.sample.into() {
        return;
    }
    *passed_over = 0;

    // A rewrite may have changed the length.
    let frame = frame.measured();
    describe(&mut scratch.record, frame, packet, outcome, rule);
    let record = &mut scratch.record;
    (record.time, record.cpu) = (monotonic_nanoseconds(), cpu());
    (record.serial, record.sample) = (tap.serial, tap.sample.into());
    let wanted = unknown(frame.length.min(tap.snap_length.into()));
    // Written so that the verifier sees a length from 1 to the limit.
    let length = (wanted.wrapping_sub(1) as usize % MAX_SNAP_LENGTH) + 1;
    if !(frame.copy_start(&mut scratch.frame[..length]) && send_record(scratch, length)) {
        skipped.fetch_add(1);
    }
}
