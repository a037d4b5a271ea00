//! The depths of the CPUs' queues, which are kept only while a pool has a reserve or spills.

use std::os::fd::AsFd;

use aya_obj::generated::bpf_map_type::BPF_MAP_TYPE_ARRAY;
use xdpd_abi::queues::Queue;
use xdpd_policy::error::Result;

use super::binding::Kernel;
use super::{pins, tracepoints};
use crate::sys::bpf::Map;
use crate::sys::mapped::MAPPABLE;

/// Each program, and its tracepoint.
pub const PROGRAMS: [(&str, &str); 2] =
    [("xdpd_dequeue", "xdp_cpumap_kthread"), ("xdpd_overflow", "xdp_cpumap_enqueue")];

/// Adopts or makes the map, and has the tracepoints follow the queues from now on.
pub fn watch(Kernel { loader, ledger, .. }: &Kernel) -> Result<Map<Queue>> {
    let dir = ledger.queues_dir();
    pins::make_dir(&dir)?;
    // It is mappable only because that makes its values start on cache lines.
    let map =
        pins::pinned(&dir, "depths", BPF_MAP_TYPE_ARRAY, ledger.cpus.shape.entries, MAPPABLE)?;
    if PROGRAMS.iter().any(|(name, _)| !dir.join(name).exists()) {
        let (mut object, btf) = tracepoints::prepare(loader, ledger, &[("QUEUES", map.as_fd())])?;
        for (name, tracepoint) in PROGRAMS.into_iter().filter(|it| !dir.join(it.0).exists()) {
            tracepoints::attach_one(&mut object, &btf, (name, tracepoint), dir.join(name))?;
        }
    }
    Ok(map)
}
