//! Hands out numbers, such as banks and program slots. Any clone of a lease keeps its number.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

/// Dropping a lease changes nothing in the kernel, so the programs outlive the daemon.
#[derive(Clone)]
pub struct Lease(Arc<u32>);

impl Lease {
    pub fn number(&self) -> u32 {
        *self.0
    }
}

#[derive(Default)]
pub struct Leases(Mutex<BTreeMap<u32, Weak<u32>>>);

impl Leases {
    /// Leases the lowest free number in the range.
    pub fn take(&self, mut among: Range<u32>) -> Option<Lease> {
        let mut leases = self.0.lock();
        let lease = Arc::new(among.find(|number| !leases.contains_key(number))?);
        leases.insert(*lease, Arc::downgrade(&lease));
        Some(Lease(lease))
    }

    /// Frees the numbers whose leases have all been dropped.
    pub fn free_abandoned(&self) {
        self.0.lock().retain(|_, lease| lease.strong_count() > 0);
    }

    /// Takes new leases on the numbers whose leases have all been dropped. The caller cleans up
    /// each number, then calls [`Self::free`].
    pub fn take_abandoned(&self) -> Vec<Lease> {
        let mut leases = self.0.lock();
        let abandoned = leases.iter_mut().filter(|(_, lease)| lease.strong_count() == 0);
        let renew = |(&number, old): (&u32, &mut Weak<u32>)| {
            let lease = Arc::new(number);
            *old = Arc::downgrade(&lease);
            Lease(lease)
        };
        abandoned.map(renew).collect()
    }

    pub fn free(&self, lease: Lease) {
        self.0.lock().remove(&lease.number());
    }
}
