//! The pinned table of flows, which exists while a policy has `state` or SYN cookies.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use nix::time::ClockId;
use xdpd_abi::context::Address;
use xdpd_abi::flows::{Endpoints, Key, Kind, Line, Phase, SECRET_LINE, Secret, Status, ticks};
use xdpd_abi::maps::{FLOWS, SEQUENCES};
use xdpd_lists::Prefix;
use xdpd_policy::Proto;
use xdpd_policy::error::{Result, error};

use crate::maps::bindings::Bindings;
use crate::maps::pins::PinDir;
use crate::sys::bpf::{self, Map};
use crate::sys::mapped::MappedArray;
use xdpd_host::conntrack::{self, Direction};

const LINE_WORDS: usize = size_of::<Line>() / 8;

pub struct Flows {
    table: MappedArray<AtomicU64>,
    /// The sequence numbers of the table's TCP connections.
    sequences: Map<u64>,
}

impl Flows {
    /// Opens the pinned table. A new one gets a random key and conntrack's forwarded connections.
    pub fn open(pins: &PinDir) -> Result<Self> {
        let flows = Self { table: pins.open_mapped(FLOWS)?, sequences: pins.open_map(SEQUENCES)? };
        if flows.secret() == [0; 2] {
            for word in &flows.line(SECRET_LINE)[..2] {
                let random = getrandom::u64()
                    .map_err(|why| error!(Failed, "cannot get random numbers: {why}"))?;
                word.store(random, SeqCst);
            }
            flows.take_over_connections();
        }
        Ok(flows)
    }

    pub fn bind(&self, bindings: &mut Bindings) {
        bindings.bind(FLOWS, &self.table);
        bindings.bind(SEQUENCES, &self.sequences);
    }

    /// Binds the flow table for a program that only reads it, or an empty table if there is none.
    pub fn bind_for_reading(pins: &PinDir, bindings: &mut Bindings) {
        bindings.use_placeholder(SEQUENCES);
        match bpf::open_pin(&pins.path_of(&FLOWS)) {
            Ok(table) => bindings.bind(FLOWS, table),
            Err(_) => bindings.use_placeholder(FLOWS),
        }
    }

    fn line(&self, number: u32) -> &[AtomicU64] {
        &self.table[number as usize * LINE_WORDS..][..LINE_WORDS]
    }

    fn secret(&self) -> Secret {
        std::array::from_fn(|at| self.line(SECRET_LINE)[at].load(SeqCst))
    }

    /// Copies conntrack's forwarded TCP connections, such as a container's, into the table. They
    /// have no socket here, so packets from the remote end would otherwise look unsolicited.
    pub fn take_over_connections(&self) {
        let uptime = ClockId::CLOCK_MONOTONIC.now().map(Duration::from).unwrap_or_default();
        let (now, secret) = (ticks(uptime.as_nanos() as u64), self.secret());
        let add = |Direction { from, to }| {
            let ends = Endpoints {
                local: address_of(to.ip().into()),
                remote: address_of(from.ip().into()),
                local_port: to.port(),
                remote_port: from.port(),
                proto: Proto::TCP.0 as u8,
                is_ipv6: to.is_ipv6(),
            };
            self.add(Key::of(Kind::Flow, &ends, secret), Status::new(Phase::Open, to.port(), now));
        };
        if let Err(cause) = conntrack::each_forwarded(add) {
            tracing::warn!(
                "cannot read conntrack, so a forwarded connection is established only once its near \
                 end sends: {cause}"
            );
        }
    }

    /// Adds a flow into a free or expired entry. It never evicts or overwrites a live one.
    fn add(&self, key: Key, status: Status) {
        let (entries, _) = self.line(key.line()).as_chunks::<2>();
        let own = entries.iter().find(|[stored_key, _]| stored_key.load(SeqCst) == key.0);
        let has_lapsed =
            |[_, old]: &&[AtomicU64; 2]| Status(old.load(SeqCst)).expires_at() <= status.time();
        let free = own.or(entries.iter().find(has_lapsed)).filter(has_lapsed);
        if let Some([stored_key, stored_status]) = free {
            stored_status.store(status.0, SeqCst);
            stored_key.store(key.0, SeqCst);
        }
    }
}

/// A prefix's first address, in the form that the programs use.
pub fn address_of(prefix: Prefix) -> Address {
    Address { high: (prefix.bits() >> 64) as u64, low: prefix.bits() as u64 }
}
