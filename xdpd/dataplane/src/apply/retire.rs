//! Keeps what a change has taken out of use until no packet can be using it.

use std::collections::VecDeque;
use std::sync::Arc;

use xdpd_policy::error::Result;

use super::placer::{Placer, ReleasedSlots};
use super::reclaimer::{Reclaimer, Ticket};
use crate::load::dispatch::Dispatch;
use crate::load::programs::Programs;
use crate::resources::lease::Lease;

/// What one change has taken out of use.
#[derive(Default)]
pub struct Retired {
    pub leases: Vec<Lease>,
    pub programs: Option<Arc<Programs>>,
    pub slots: ReleasedSlots,
    /// Whether the change may have left map entries or pins that are no longer needed.
    pub is_rewired: bool,
    /// Values that take long to free.
    pub bulk: Vec<Box<dyn Send>>,
}

pub struct Retirement {
    pub reclaimer: Reclaimer,
    waiting: VecDeque<(Ticket, Retired)>,
    /// Whether a change since the last tidying may have left unused entries or pins.
    pub needs_tidying: bool,
}

impl Retirement {
    pub fn start() -> Result<Self> {
        Ok(Self { reclaimer: Reclaimer::spawn()?, waiting: VecDeque::new(), needs_tidying: false })
    }

    pub fn add(&mut self, retired: Retired) {
        self.needs_tidying |= retired.is_rewired;
        self.waiting.push_back((self.reclaimer.take_ticket(), retired));
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    /// Whether packets in flight may still need redirect targets that the new policy lacks.
    pub fn holds_old_wiring(&self) -> bool {
        self.waiting.iter().any(|(_, retired)| retired.is_rewired)
    }

    /// Frees whatever has waited out its grace period. Returns false if there was nothing.
    pub fn reap(&mut self, placer: &mut Placer, dispatch: &Arc<Dispatch>) -> bool {
        let mut has_reaped = false;
        while let Some((_, retired)) =
            self.waiting.pop_front_if(|(ticket, _)| self.reclaimer.has_passed(*ticket))
        {
            let Retired { leases, slots, programs, mut bulk, .. } = retired;
            placer.give_back(slots);
            // Drop the leases on this thread, so that the sweep below finds their slots abandoned.
            drop(leases);
            bulk.extend(programs.map(|programs| Box::new(programs.tables.clone()) as _));
            if !bulk.is_empty() {
                self.reclaimer.run(|| drop(bulk));
            }
            has_reaped = true;
        }
        if let Some(sweep) = has_reaped.then(|| dispatch.sweep()).flatten() {
            self.reclaimer.run(sweep);
        }
        has_reaped
    }
}
