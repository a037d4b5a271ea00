//! Counts what happens to this daemon's packets after the XDP program has returned.
//!
//! Tracepoints fire for the whole machine. An event is ours by its map id, its program id, or its
//! device together with that device's network namespace.

use aya_ebpf::bindings::bpf_map_type::{
    BPF_MAP_TYPE_CPUMAP, BPF_MAP_TYPE_DEVMAP_HASH, BPF_MAP_TYPE_XSKMAP,
};
use aya_ebpf::macros::btf_tracepoint;
use aya_ebpf::programs::BtfTracePointContext;
use xdpd_abi::ledger::{
    Bulks, CPUMAP_BULK, DeviceRole, ERRNOS, EXCEPTION_ACTIONS, ErrorSite, Events, ProgramOwner,
    device_pair,
};

use crate::sys::atomic::add;
use crate::sys::kernel::{local_device_index, program_id};
use crate::sys::maps::{EVENTS, OFFERS, OWNERS, ROLES, THREADS, find, update, update_transmits};
use crate::sys::settings::setting;

const ENOSPC: i32 = 28;

#[btf_tracepoint(function = "xdp_redirect_err")]
pub fn xdp_redirect_err(context: BtfTracePointContext) -> i32 {
    let Some(owner) = owner(&context, 1) else { return 0 };
    let (error, map_type): (i32, u32) = (context.arg(3), context.arg(4));
    let site = match map_type {
        // A full queue in generic mode is reported here too, but counts as a cpumap drop.
        BPF_MAP_TYPE_CPUMAP if error == -ENOSPC => return 0,
        BPF_MAP_TYPE_CPUMAP => ErrorSite::RedirectCpu,
        BPF_MAP_TYPE_XSKMAP => ErrorSite::RedirectXsk,
        BPF_MAP_TYPE_DEVMAP_HASH => ErrorSite::RedirectRoute,
        _ => ErrorSite::RedirectForward,
    };
    update(&EVENTS, owner.slot, |events| {
        count_error(events, site, error, 1);
        if owner.generic != 0
            && matches!(site, ErrorSite::RedirectForward | ErrorSite::RedirectRoute)
        {
            add(&mut events.generic_errors, 1);
        }
    });
    0
}

#[btf_tracepoint(function = "xdp_exception")]
pub fn xdp_exception(context: BtfTracePointContext) -> i32 {
    let Some(owner) = owner(&context, 1) else { return 0 };
    let action = (context.arg::<u32>(2) as usize).min(EXCEPTION_ACTIONS - 1);
    update(&EVENTS, owner.slot, |events| {
        events.exceptions.get_mut(action).into_iter().for_each(|count| add(count, 1))
    });
    0
}

#[btf_tracepoint(function = "xdp_cpumap_enqueue")]
pub fn xdp_cpumap_enqueue(context: BtfTracePointContext) -> i32 {
    if is_our_cpumap(&context) {
        let (processed, dropped): (u32, u32) = (context.arg(1), context.arg(2));
        // Native mode includes the drops in `processed`; generic mode reports 1 and 0, or 0 and 1.
        let accepted = processed.saturating_sub(dropped);
        update(&OFFERS, context.arg(3), |offers| {
            count_bulk(&mut offers.counts, accepted, dropped);
            // A full bulk may have been flushed only to make room for one more packet.
            if processed < CPUMAP_BULK {
                offers.unflushed = 0;
            }
        });
    }
    0
}

#[btf_tracepoint(function = "xdp_cpumap_kthread")]
pub fn xdp_cpumap_kthread(context: BtfTracePointContext) -> i32 {
    if is_our_cpumap(&context) {
        update(&THREADS, 0, |thread| {
            add(&mut thread.processed, context.arg::<u32>(1).into());
            add(&mut thread.alloc_failures, context.arg::<u32>(2).into());
            add(&mut thread.schedules, context.arg::<u32>(3).into());
        });
    }
    0
}

#[btf_tracepoint(function = "xdp_devmap_xmit")]
pub fn xdp_devmap_xmit(context: BtfTracePointContext) -> i32 {
    let ingress = role(&context, 0).ingress;
    if ingress == 0 {
        return 0;
    }
    let (sent, dropped, error): (u32, u32, i32) = (context.arg(2), context.arg(3), context.arg(4));
    let pair = device_pair(ingress, role(&context, 1).egress);
    if !update_transmits(pair, |bulks| count_bulk(bulks, sent, dropped)) {
        update(&EVENTS, ingress, |events| count_bulk(&mut events.other_egress, sent, dropped));
    }
    if error != 0 {
        update(&EVENTS, ingress, |events| {
            count_error(events, ErrorSite::DevmapTransmit, error, dropped);
        });
    }
    0
}

#[btf_tracepoint(function = "xdp_bulk_tx")]
pub fn xdp_bulk_tx(context: BtfTracePointContext) -> i32 {
    let ingress = role(&context, 0).ingress;
    if ingress != 0 {
        let (sent, dropped, error): (u32, u32, i32) =
            (context.arg(1), context.arg(2), context.arg(3));
        update(&EVENTS, ingress, |events| {
            count_bulk(&mut events.tx, sent, dropped);
            if error != 0 {
                count_error(events, ErrorSite::TxTransmit, error, dropped);
            }
        });
    }
    0
}

#[inline(always)]
fn is_our_cpumap(context: &BtfTracePointContext) -> bool {
    context.arg::<u32>(0) == setting!(trace.cpumap_id) as u32
}

#[inline(always)]
fn owner(context: &BtfTracePointContext, argument: usize) -> Option<ProgramOwner> {
    find(&OWNERS, program_id(context, argument))
}

#[inline(always)]
fn role(context: &BtfTracePointContext, argument: usize) -> DeviceRole {
    local_device_index(context, argument).and_then(|index| find(&ROLES, index)).unwrap_or_default()
}

#[inline(always)]
fn count_bulk(bulks: &mut Bulks, accepted: u32, dropped: u32) {
    add(&mut bulks.accepted, accepted.into());
    add(&mut bulks.dropped, dropped.into());
    add(&mut bulks.bulks, 1);
}

#[inline(always)]
fn count_error(events: &mut Events, site: ErrorSite, error: i32, packets: u32) {
    let known = ERRNOS.iter().position(|&(number, _)| -number == error);
    add(&mut events.errors[site as usize][known.unwrap_or(ERRNOS.len())], packets.into());
}
