//! Tracepoint programs that keep [`Queue`] depths correct, attached only while a pool needs them.

use aya_ebpf::macros::btf_tracepoint;
use aya_ebpf::programs::BtfTracePointContext;
use xdpd_abi::ledger::CPUMAP_BULK;
use xdpd_abi::queues::Queue;

use crate::sys::kernel::{cpu, jiffies};
use crate::sys::maps::{QUEUES, Values};
use crate::sys::slot::{Slot, member};
use crate::trace::is_our_cpumap;

/// After this long, a packet that was counted as sent has surely been flushed into the queue.
const FLUSH_JIFFIES: u64 = 2;

#[btf_tracepoint(function = "xdp_cpumap_enqueue")]
pub fn xdpd_overflow(context: BtfTracePointContext) -> i32 {
    if context.arg::<u32>(2) != 0
        && is_our_cpumap(&context)
        && let Some(queue) = QUEUES.slot(context.arg(3))
    {
        let size = member!(queue, size).load();
        member!(queue, sent).store(member!(queue, taken).load() + size);
    }
    0
}

#[btf_tracepoint(function = "xdp_cpumap_kthread")]
pub fn xdpd_dequeue(context: BtfTracePointContext) -> i32 {
    if is_our_cpumap(&context)
        && let Some(queue) = QUEUES.slot(cpu())
    {
        let batch: u32 = context.arg(1);
        let mut taken = member!(queue, taken).load() + u64::from(batch);
        if batch < CPUMAP_BULK {
            taken = taken.max(drained_count(queue));
        }
        // The queue may have held uncounted packets, so `taken` must not overtake `sent`.
        member!(queue, taken).store(taken.min(member!(queue, sent).load()));
    }
    0
}

/// For a queue that was just emptied: an old value of `sent`, whose packets have all left it, or 0.
#[inline(always)]
fn drained_count(queue: Slot<Queue>) -> u64 {
    let (now, gone) = (jiffies(), member!(queue, noted_sent).load());
    if now.wrapping_sub(member!(queue, noted_jiffy).load()) < FLUSH_JIFFIES {
        return 0;
    }
    member!(queue, noted_jiffy).store(now);
    member!(queue, noted_sent).store(member!(queue, sent).load());
    gone
}
