//! The map of sources, the keys of a packet in it, and the writes that several programs share.

use xdpd_abi::context::{Address, Packet};
use xdpd_abi::sources::known::Proof;
use xdpd_abi::sources::traffic;
use xdpd_abi::sources::{Client, LINE_WORDS, Line, Memory, Service, Source};

use crate::parse::fields::Flow;
use crate::sys::barriers::hide_from_compiler;
use crate::sys::kernel::coarse_nanoseconds;
use crate::sys::maps::{SOURCES, Values};
use crate::sys::programs::global_fn;
use crate::sys::settings::on;
use crate::sys::slot::Slot;

pub struct Table;

impl Memory for Table {
    type Line<'a> = Slot<[u64; LINE_WORDS]>;

    #[inline(always)]
    fn line(&self, number: u32) -> Option<Self::Line<'_>> {
        SOURCES.slot(number)
    }

    #[inline(always)]
    fn opaque(value: u64) -> u64 {
        hide_from_compiler(value)
    }
}

impl Line for Slot<[u64; LINE_WORDS]> {
    #[inline(always)]
    fn load(self, at: usize) -> u64 {
        Slot::load(self.wrapping(at))
    }

    #[inline(always)]
    fn store(self, at: usize, value: u64) {
        Slot::store(self.wrapping(at), value);
    }

    #[inline(always)]
    fn add(self, at: usize, more: u64) {
        self.wrapping(at).fetch_add(more);
    }

    #[inline(always)]
    fn set_bits(self, at: usize, bits: u64) {
        self.wrapping(at).set_bits(bits);
    }
}

/// Whether this program learns. `explain` and the filters of captures only read.
#[inline(always)]
pub fn learns() -> bool {
    on!(uses.sources) && !on!(test_run.on) && !on!(flows_read_only)
}

#[inline(always)]
pub fn source_at(packet: &impl Flow, address: Address) -> Source {
    Source::of(&Table, Client::new(address, packet.is(Packet::IPV4)))
}

/// The keys of a packet that arrives: its source, and the service that it is for.
#[inline(always)]
pub fn keys_of(packet: &Packet) -> (Source, Service) {
    (source_at(packet, packet.src), Service::of(&Table, packet.dst, packet.proto, packet.dport))
}

/// Flags for [`note_arrival`].
pub const OLD_FLOW: u64 = 1;
pub const ADMITTED: u64 = 2;

global_fn! {
    /// Notes a packet in its visit.
    pub fn note_arrival as xdpd_note_arrival(source, service, now, flags) {
        if !learns() {
            return 0;
        }
        let keys = (Source(source), Service(service));
        traffic::note_arrival(&Table, keys, now, flags & OLD_FLOW != 0, flags & ADMITTED != 0);
        0
    }
}

global_fn! {
    pub fn prove as xdpd_prove(source, is_by_handshake) {
        if learns() {
            let proof = if is_by_handshake != 0 { Proof::Handshake } else { Proof::Answer };
            traffic::prove(&Table, Source(source), coarse_nanoseconds(), proof);
        }
        0
    }
}
