//! The depths of the CPUs' queues, which are kept only while a pool has a reserve or spills.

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

/// Adopts or makes the map, and has the tracepoints follow the queues from now on.
pub fn watch(kernel: &Kernel) -> Result<Map<Queue>> {
    let dir = kernel.pins.queues();
    let map = kernel.pins.open_map(QUEUES)?;
    if PROGRAMS.iter().any(|(name, _)| !dir.join(name).exists()) {
        let mut maps = Bindings::default();
        maps.bind(QUEUES, &map);
        let (mut object, btf) = tracepoints::prepare(kernel, &maps)?;
        for (name, tracepoint) in PROGRAMS.into_iter().filter(|it| !dir.join(it.0).exists()) {
            tracepoints::attach_one(&mut object, &btf, (name, tracepoint), dir.join(name))?;
        }
    }
    Ok(map)
}
