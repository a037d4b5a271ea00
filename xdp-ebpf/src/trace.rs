//! Counts what happens to this daemon's packets after the XDP program has returned.
//!
//! Tracepoints fire for the whole machine. Our events are recognised by map id, by program id, or
//! by device and network namespace. One tracepoint can interrupt another on the same CPU, so
//! counters use atomic adds unless only one program on one CPU writes them.

use aya_ebpf::bindings::bpf_map_type::{
    BPF_MAP_TYPE_CPUMAP, BPF_MAP_TYPE_DEVMAP_HASH, BPF_MAP_TYPE_XSKMAP,
};
use aya_ebpf::macros::btf_tracepoint;
use aya_ebpf::programs::BtfTracePointContext;
use xdpd_abi::ledger::{
    Bulks, CPUMAP_BULK, DEVICE_SLOTS, DeviceRole, ERRNOS, EXCEPTION_ACTIONS, ErrorSite, Events,
    ProgramOwner, device_pair,
};

use crate::sys::kernel::{jiffies, local_device_index, program_id};
use crate::sys::maps::{OFFERS, OWNERS, RECENT_PAIRS, ROLES, THREADS, TRANSMITS, Values, events};
use crate::sys::settings::setting;
use crate::sys::slot::{Slot, member};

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
    let Some(events) = events(owner.slot) else { return 0 };
    count_error(events, site, error, 1);
    if owner.generic != 0 && matches!(site, ErrorSite::RedirectForward | ErrorSite::RedirectRoute) {
        member!(events, generic_errors).fetch_add(1);
    }
    0
}

#[btf_tracepoint(function = "xdp_exception")]
pub fn xdp_exception(context: BtfTracePointContext) -> i32 {
    let Some(owner) = owner(&context, 1) else { return 0 };
    let action = (context.arg::<u32>(2) as usize).min(EXCEPTION_ACTIONS - 1);
    let count = events(owner.slot).and_then(|events| member!(events, exceptions).get(action));
    count.map(|count| count.fetch_add(1));
    0
}

#[btf_tracepoint(function = "xdp_cpumap_enqueue")]
pub fn xdp_cpumap_enqueue(context: BtfTracePointContext) -> i32 {
    if is_our_cpumap(&context)
        && let Some(offers) = OFFERS.slot(context.arg(3))
    {
        let (processed, dropped): (u32, u32) = (context.arg(1), context.arg(2));
        // Native mode includes the drops in `processed`; generic mode reports 1 and 0, or 0 and 1.
        count_own_bulk(member!(offers, counts), processed.saturating_sub(dropped), dropped);
        // Keep the flag after a full bulk: the packet that forced its flush may still be waiting.
        if processed < CPUMAP_BULK {
            member!(offers, unflushed).store(0);
        }
    }
    0
}

#[btf_tracepoint(function = "xdp_cpumap_kthread")]
pub fn xdp_cpumap_kthread(context: BtfTracePointContext) -> i32 {
    if is_our_cpumap(&context)
        && let Some(thread) = THREADS.slot(0)
    {
        member!(thread, processed).count(context.arg::<u32>(1).into());
        member!(thread, alloc_failures).count(context.arg::<u32>(2).into());
        member!(thread, schedules).count(context.arg::<u32>(3).into());
    }
    0
}

#[btf_tracepoint(function = "xdp_devmap_xmit")]
pub fn xdp_devmap_xmit(context: BtfTracePointContext) -> i32 {
    let Some(pair) = devices(&context) else { return 0 };
    let (sent, dropped, error): (u32, u32, i32) = (context.arg(2), context.arg(3), context.arg(4));
    let ingress = pair / DEVICE_SLOTS;
    if let Some(bulks) = TRANSMITS.slot(pair) {
        count_own_bulk(bulks, sent, dropped);
    } else if let Some(events) = events(ingress) {
        count_bulk(member!(events, other_egress), sent, dropped);
    }
    if error != 0
        && let Some(events) = events(ingress)
    {
        count_error(events, ErrorSite::DevmapTransmit, error, dropped);
    }
    0
}

#[btf_tracepoint(function = "xdp_bulk_tx")]
pub fn xdp_bulk_tx(context: BtfTracePointContext) -> i32 {
    let Some(events) = ingress(&context).and_then(events) else { return 0 };
    let (sent, dropped, error): (u32, u32, i32) = (context.arg(1), context.arg(2), context.arg(3));
    count_bulk(member!(events, tx), sent, dropped);
    if error != 0 {
        count_error(events, ErrorSite::TxTransmit, error, dropped);
    }
    0
}

#[inline(always)]
pub fn is_our_cpumap(context: &BtfTracePointContext) -> bool {
    context.arg::<u32>(0) == setting!(trace.cpumap_id) as u32
}

#[inline(always)]
fn owner(context: &BtfTracePointContext, argument: usize) -> Option<ProgramOwner> {
    OWNERS.slot(program_id(context, argument)).map(Slot::load)
}

#[inline(always)]
fn role(context: &BtfTracePointContext, argument: usize) -> DeviceRole {
    let role = local_device_index(context, argument).and_then(|index| ROLES.slot(index));
    role.map(Slot::load).unwrap_or_default()
}

/// The [`device_pair`] of a transmit from one of our interfaces. The two lookups in `ROLES` would
/// be most of the event's cost, so each CPU caches the result for one jiffy.
#[inline(always)]
fn devices(context: &BtfTracePointContext) -> Option<u32> {
    let (from, to) = (local_device_index(context, 0)?, local_device_index(context, 1).unwrap_or(0));
    let (indexes, jiffy) = (u64::from(from) << 32 | u64::from(to), jiffies());
    let recent = RECENT_PAIRS
        .slot(from.wrapping_mul(5).wrapping_add(to) % xdpd_abi::maps::RECENT_PAIRS.entries)?;
    let [known, known_at, pair] = recent.load();
    if known == indexes && known_at == jiffy {
        return Some(pair as u32);
    }
    let (ingress, egress) = (ingress(context)?, role(context, 1).egress);
    // Do not cache a miss: a device can get its role at any time, and its first packet must count.
    if egress != 0 {
        recent.store([indexes, jiffy, device_pair(ingress, egress).into()]);
    }
    Some(device_pair(ingress, egress))
}

/// The slot of the device in the first argument, if it is one of our interfaces.
#[inline(always)]
fn ingress(context: &BtfTracePointContext) -> Option<u32> {
    Some(role(context, 0).ingress).filter(|&slot| slot != 0)
}

#[inline(always)]
fn count_bulk(bulks: Slot<Bulks>, accepted: u32, dropped: u32) {
    member!(bulks, accepted).fetch_add(accepted.into());
    member!(bulks, dropped).fetch_add(dropped.into());
    member!(bulks, bulks).fetch_add(1);
}

#[inline(always)]
fn count_own_bulk(bulks: Slot<Bulks>, accepted: u32, dropped: u32) {
    member!(bulks, accepted).count(accepted.into());
    member!(bulks, dropped).count(dropped.into());
    member!(bulks, bulks).count(1);
}

#[inline(always)]
fn count_error(events: Slot<Events>, site: ErrorSite, error: i32, packets: u32) {
    let known = ERRNOS.iter().position(|&(number, _)| -number == error);
    let errors = member!(events, errors).get(site as usize);
    let count = errors.and_then(|errors| errors.get(known.unwrap_or(ERRNOS.len())));
    count.map(|count| count.fetch_add(packets.into()));
}
