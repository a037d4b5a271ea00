//! Writes the records that limit how full a CPU's queue may get, for pools that reserve or spill.

use std::collections::BTreeMap;

use xdpd_abi::queues::{Admission, QueueLimit};
use xdpd_policy::{Name, Policy};

use crate::block::Block;
use crate::memory::NoRoom;
use crate::placement::Placement;

/// One CPU's queue, which is shared by all pools that have this CPU.
#[derive(Clone, Copy, Default)]
pub struct Queue {
    pub size: u32,
    reserve: u32,
    /// Some pool on this CPU has `reserve` or `spill`, so every pool must count what it sends here.
    is_watched: bool,
}

/// Returns each CPU's queue, by CPU number. `pools` has each pool's CPUs.
pub fn queues(policy: &Policy, pools: &BTreeMap<Name, Vec<u32>>) -> BTreeMap<u32, Queue> {
    let mut queues = BTreeMap::<u32, Queue>::new();
    for (name, pool) in &policy.pools {
        for &cpu in pools.get(name).into_iter().flatten() {
            let queue = queues.entry(cpu).or_default();
            queue.size = queue.size.max(pool.queue_size());
            queue.reserve = queue.reserve.max(pool.reserve());
            queue.is_watched |= pool.reserve() > 0 || pool.spills();
        }
    }
    queues
}

/// Writes a pool's [`Admission`], and returns its offset, or zero if the pool needs none.
pub fn write(
    block: &mut Block,
    queues: &BTreeMap<u32, Queue>,
    placement: &Placement,
    pool: &Name,
    has_priority: bool,
) -> Result<u32, NoRoom> {
    let cpus = placement.pools.get(pool).map_or(&[][..], Vec::as_slice);
    if !cpus.iter().any(|cpu| queues[cpu].is_watched) {
        return Ok(0);
    }
    let length = cpus.iter().max().map_or(0, |&last| last as usize + 1);
    let mut limits = vec![QueueLimit::default(); length];
    for cpu in cpus {
        let Queue { size, reserve, .. } = queues[cpu];
        limits[*cpu as usize] = QueueLimit::new(size, if has_priority { 0 } else { reserve });
    }
    let spill_slot = placement.spill_slots.get(pool).copied();
    let choices: Vec<u16> = spill_slot.iter().flat_map(|_| cpus).map(|&cpu| cpu as u16).collect();
    let admission = Admission {
        limits: block.push(&limits)?,
        limit_count: limits.len() as u32,
        cpus: block.push(&choices)?,
        cpu_count: choices.len() as u32,
        spill_slot: spill_slot.unwrap_or(0),
    };
    block.push(&[admission])
}
