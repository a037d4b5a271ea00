//! Keeps what a change has taken out of use until no packet can be using it.

use std::collections::VecDeque;
use std::sync::Arc;

use xdpd_policy::error::Result;

use super::placer::{Placer, ReleasedSlots};
use super::reclaimer::{Reclaimer, Ticket};
use crate::load::binding::Binding;
use crate::load::dispatch::Dispatch;
use crate::resources::lease::Lease;

/// What one change has taken out of use.
#[derive(Default)]
pub struct Retired {
    pub leases: Vec<Lease>,
    pub binding: Option<Arc<Binding>>,
    pub slots: ReleasedSlots,
    /// Whether the change may have left map entries or pins that are no longer needed.
    pub is_rewired: bool,
    /// Values that take long to free.
    pub bulk: Vec<Box<dyn Send>>,
}

pub struct Retirement {
    pub reclaimer: Reclaimer,
    waiting: VecDeque<(Ticket, Retired)>,
    is_untidy: bool,
}

impl Retirement {
    pub fn start() -> Result<Self> {
        Ok(Self { reclaimer: Reclaimer::spawn()?, waiting: VecDeque::new(), is_untidy: false })
    }

    pub fn add(&mut self, retired: Retired) {
        self.is_untidy |= retired.is_rewired;
        self.waiting.push_back((self.reclaimer.take_ticket(), retired));
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    /// Whether packets in flight may still need redirect targets that the new policy lacks.
    pub fn holds_old_wiring(&self) -> bool {
        self.waiting.iter().any(|(_, retired)| retired.is_rewired)
    }

    /// Whether a change since the last call may have left unused entries or pins.
    pub fn take_is_untidy(&mut self) -> bool {
        std::mem::take(&mut self.is_untidy)
    }

    /// Frees whatever has waited out its grace period. Returns false if there was nothing.
    pub fn reap(&mut self, placer: &mut Placer, dispatch: &Arc<Dispatch>) -> bool {
        let mut has_reaped = false;
        while let Some((_, retired)) =
            self.waiting.pop_front_if(|(ticket, _)| self.reclaimer.has_passed(*ticket))
        {
            let Retired { leases, slots, binding, mut bulk, .. } = retired;
            placer.give_back(slots);
            // Drop the leases on this thread, so that the sweep below sees their slots as
            // abandoned.
            drop(leases);
            bulk.extend(binding.map(|binding| Box::new(binding.tables.clone()) as _));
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
