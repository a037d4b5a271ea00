//! Tracks the depths of the cpumap queues. That is done only while a pool has `reserve` or `spill`.

use xdpd_abi::maps::QUEUES;
use xdpd_abi::queues::Queue;
use xdpd_policy::error::Result;

use super::kernel::Kernel;
use super::tracepoints;
use crate::maps::bindings::Bindings;
use crate::sys::bpf::Map;

/// Each program, and its tracepoint.
pub const PROGRAMS: [(&str, &str); 2] =
    [("xdpd_dequeue", "xdp_cpumap_kthread"), ("xdpd_overflow", "xdp_cpumap_enqueue")];

/// Opens or creates the map of depths, and attaches the tracepoint programs that update it.
pub fn watch(kernel: &Kernel) -> Result<Map<Queue>> {
    let dir = kernel.pins.queues();
    let map = kernel.pins.open_map(QUEUES)?;
    let is_missing = |(name, _): &(&str, &str)| !dir.join(name).exists();
    if PROGRAMS.iter().any(is_missing) {
        let mut maps = Bindings::default();
        maps.bind(QUEUES, &map);
        let (mut object, btf) = tracepoints::prepare(kernel, &maps)?;
        for (name, tracepoint) in PROGRAMS.into_iter().filter(is_missing) {
            tracepoints::attach_one(&mut object, &btf, (name, tracepoint), dir.join(name))?;
        }
    }
    Ok(map)
}
