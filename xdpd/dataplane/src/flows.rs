//! The pinned table of flows, which exists while a policy has `state` or SYN cookies.

use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use aya_obj::generated::bpf_map_type::BPF_MAP_TYPE_ARRAY;
use nix::time::ClockId;
use xdpd_abi::context::Address;
use xdpd_abi::flows::{
    Ends, Facts, Key, Kind, Life, Line, SECRET_LINE, SEQUENCE_SLOTS, SEQUENCES_LAYOUT, Secret,
    ticks,
};
use xdpd_lists::Prefix;
use xdpd_policy::Proto;
use xdpd_policy::error::{Context, Result, error};

use super::pins;
use crate::sys::bpf::{self, Map, MapShape};
use crate::sys::mapped::{MAPPABLE, MappedArray};
use xdpd_host::conntrack::{self, Direction};

const PIN: &str = "table";
const LINE_WORDS: usize = size_of::<Line>() / 8;

pub struct Flows {
    table: MappedArray,
    /// The sequence numbers of the table's TCP connections.
    sequences: Map<u64>,
}

impl Flows {
    /// Adopts the table, or makes one with the connections that the kernel is forwarding.
    pub fn open(dir: &Path) -> Result<Self> {
        pins::make_dir(dir)?;
        let (value_size, entries) = (size_of::<Line>() as u32, SECRET_LINE + 1);
        let shape =
            MapShape { kind: BPF_MAP_TYPE_ARRAY as u32, value_size, entries, flags: MAPPABLE };
        let table =
            MappedArray::of(pins::of_shape(dir, PIN, shape)?, (value_size * entries) as usize);
        let name = format!("sequences-{SEQUENCES_LAYOUT}");
        let flows = Self {
            table: table.context("cannot map the table of flows")?,
            sequences: pins::pinned(dir, &name, BPF_MAP_TYPE_ARRAY, SEQUENCE_SLOTS, 0)?,
        };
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

    /// By their names in the object.
    pub fn maps(&self) -> [(&'static str, BorrowedFd<'_>); 2] {
        [("FLOWS", self.table.as_fd()), ("SEQUENCES", self.sequences.as_fd())]
    }

    /// The table alone, for a program that only looks.
    pub fn if_present(dir: &Path) -> Option<OwnedFd> {
        bpf::open_pin(&dir.join(PIN)).ok()
    }

    fn line(&self, number: u32) -> &[AtomicU64] {
        &self.table.long_words()[number as usize * LINE_WORDS..][..LINE_WORDS]
    }

    fn secret(&self) -> Secret {
        std::array::from_fn(|at| self.line(SECRET_LINE)[at].load(SeqCst))
    }

    /// No socket of this host answers for a container's connection, and its far end may speak first.
    pub fn take_over_connections(&self) {
        let uptime = ClockId::CLOCK_MONOTONIC.now().map(Duration::from).unwrap_or_default();
        let (now, secret) = (ticks(uptime.as_nanos() as u64), self.secret());
        let add = |Direction { from, to }| {
            let ends = Ends {
                local: address(to.ip()),
                remote: address(from.ip()),
                local_port: to.port(),
                remote_port: from.port(),
                proto: Proto::TCP.0 as u8,
                is_ipv6: to.is_ipv6(),
            };
            self.add(Key::of(Kind::Flow, &ends, secret), Facts::new(Life::Open, to.port(), now));
        };
        if let Err(cause) = conntrack::each_forwarded(add) {
            tracing::warn!(
                "cannot read conntrack, so a forwarded connection is established only once its near \
                 end sends: {cause}"
            );
        }
    }

    /// Displaces nothing.
    fn add(&self, key: Key, facts: Facts) {
        let (entries, _) = self.line(key.line()).as_chunks::<2>();
        let own = entries.iter().find(|[holder, _]| holder.load(SeqCst) == key.0);
        let has_lapsed = |[_, old]: &&[AtomicU64; 2]| Facts(old.load(SeqCst)).end() <= facts.time();
        if let Some([holder, place]) = own.or(entries.iter().find(has_lapsed)).filter(has_lapsed) {
            place.store(facts.0, SeqCst);
            holder.store(key.0, SeqCst);
        }
    }
}

fn address(address: IpAddr) -> Address {
    address_of(address.into())
}

/// Its first address, as the programs have it.
pub fn address_of(prefix: Prefix) -> Address {
    Address { high: (prefix.bits() >> 64) as u64, low: prefix.bits() as u64 }
}
