//! The event ring of the rules that log, ban or reply, and the rate limits on their events.

use std::mem::offset_of;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

use aya::maps::{MapData, RingBuf};
use xdpd_abi::inspection::{Event, Shared, Throttle};
use xdpd_abi::maps::{REPORTS, SHARED, THROTTLES};
use xdpd_policy::error::{Context, Result};

use crate::maps::bindings::Bindings;
use crate::maps::{create, ring};
use crate::sys::mapped::MappedArray;
use xdpd_host::{conntrack, sysctls};

/// These maps are not pinned. After a restart, the old programs keep the old maps until replaced.
pub struct Reports {
    events: OwnedFd,
    throttles: MappedArray<AtomicU64>,
    shared: MappedArray<AtomicU32>,
}

impl Reports {
    pub(crate) fn create() -> Result<Self> {
        let create = || {
            std::io::Result::Ok(Self {
                events: create::unpinned(REPORTS)?,
                throttles: create::mapped(THROTTLES)?,
                shared: create::mapped(SHARED)?,
            })
        };
        create().inspect(Self::follow_sysctls).context("cannot set up logs, bans and replies")
    }

    pub(crate) fn bind(&self, bindings: &mut Bindings) {
        bindings.bind(REPORTS, &self.events);
        bindings.bind(THROTTLES, &self.throttles);
        bindings.bind(SHARED, &self.shared);
    }

    /// Copies the TCP sysctls for SYN cookies. Called every second, as changes are not announced.
    pub fn follow_sysctls(&self) {
        let options = bytemuck::cast(sysctls::cookie_options());
        self.shared[offset_of!(Shared, cookie_options) / 4].store(options, SeqCst);
        self.shared[offset_of!(Shared, has_conntrack) / 4]
            .store(conntrack::is_in_use().into(), SeqCst);
    }

    /// Returns and resets the number of a rule's packets that the rate limit kept out of the log.
    pub fn take_left_out(&self, rule_slot: u16) -> u64 {
        let offset =
            usize::from(rule_slot) * size_of::<Throttle>() + offset_of!(Throttle, left_out);
        self.throttles.get(offset / 8).map_or(0, |count| count.swap(0, SeqCst))
    }

    /// Call this only once: a ring buffer supports a single reader.
    pub fn reader(&self) -> Result<EventReader> {
        ring::reader(&self.events).map(EventReader)
    }
}

pub struct EventReader(RingBuf<MapData>);

impl EventReader {
    /// Waits for an event or the timeout, and returns all events that are in the ring.
    pub fn take(&mut self, timeout: Duration) -> Vec<Event> {
        ring::wait(&self.0, timeout);
        let next = || self.0.next().and_then(|item| bytemuck::try_pod_read_unaligned(&item).ok());
        std::iter::from_fn(next).take(REPORTS.entries as usize / size_of::<Event>()).collect()
    }
}
