//! Remembers the UDP ports of other hosts that get packets and answer none.
//!
//! Such a port may be a syslog server, or closed behind a firewall that says nothing. Only its
//! history tells them apart: it counts as open once it has been in use outside an attack.

use std::hash::{BuildHasher, Hash};

use foldhash::fast::FixedState;

use crate::SECOND;

const SLOTS: usize = 1 << 16;
/// A port is in use after this many packets, over at least this time. A flood is found sooner.
const MIN_PACKETS: u32 = 3;
const MIN_TIME: u64 = 2 * SECOND;
/// How long a refusal counts. A server sends only a few ICMP errors, however large the flood.
const REFUSAL_TIME: u64 = 30 * SECOND;
const MEMORY: u64 = 600 * SECOND;

#[derive(Clone, Copy, Default)]
struct Port {
    hash: u64,
    first_at: u64,
    refused_at: Option<u64>,
    packets: u32,
}

/// A table by hash, in which a new port replaces the old one.
#[derive(Default)]
pub struct QuietPorts(Vec<Port>);

impl QuietPorts {
    fn entry(&mut self, key: impl Hash, now: u64) -> &mut Port {
        self.0.resize(SLOTS, Port::default());
        let hash = FixedState::default().hash_one(key);
        let port = &mut self.0[hash as usize % SLOTS];
        if port.hash != hash || now - port.first_at > MEMORY {
            *port = Port { hash, first_at: now, ..Port::default() };
        }
        port
    }

    pub fn note_refusal(&mut self, key: impl Hash, now: u64) {
        let port = self.entry(key, now);
        (port.refused_at, port.packets) = (Some(now), 0);
    }

    /// Notes a packet from outside an attack, and returns whether the port is in use. With
    /// `is_just_started`, nothing is known of the past, so any traffic may be the usual one.
    pub fn note_use(&mut self, key: impl Hash, is_just_started: bool, now: u64) -> bool {
        let port = self.entry(key, now);
        port.packets = port.packets.saturating_add(1);
        port.packets >= MIN_PACKETS && (is_just_started || now - port.first_at >= MIN_TIME)
    }

    pub fn has_refused(&self, key: impl Hash, now: u64) -> bool {
        let hash = FixedState::default().hash_one(key);
        let port = self.0.get(hash as usize % SLOTS).filter(|port| port.hash == hash);
        port.and_then(|port| port.refused_at).is_some_and(|time| now - time < REFUSAL_TIME)
    }
}
