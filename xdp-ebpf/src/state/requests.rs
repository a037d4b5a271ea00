//! Records admitted UDP: as a request in the flow table, and as a visit in the memory of sources.

use xdpd_abi::context::{Context, Packet};
use xdpd_abi::flows::{Kind, Phase, ticks};
use xdpd_abi::sources::filter;
use xdpd_abi::sources::traffic::{self, Progress};

use super::arriving::{add_request, flow_key};
use super::sockets::{self, Seek};
use super::table::{self, find};
use crate::parse::fields::Flow;
use crate::sources::table::{Table, keys_of, learns, prove, source_at};
use crate::sys::frame::Frame;
use crate::sys::kernel::coarse_nanoseconds;
use crate::sys::programs::global_fn;
use crate::sys::tables::hide_from_verifier;

global_fn! {
    /// Notes an admitted UDP packet, of which the context needs only the flow.
    pub fn note_udp as xdpd_note_udp(frame: &Frame, context: &mut Context) {
        let packet = &context.packet;
        if !learns() || packet.is(Packet::LATER_FRAGMENT | Packet::MALFORMED) {
            return 0;
        }
        let (Some(key), now) = (flow_key(packet), coarse_nanoseconds()) else { return 0 };
        if let Some(flow) = find(key, ticks(now)) {
            // This host began the exchange, so the packet is an answer. That renews its proof as
            // often as the flow's own time.
            let source = source_at(packet, packet.src);
            filter::add(&Table, source);
            if flow.update(flow.status.with_phase(Phase::Answered), ticks(now)) {
                prove(source.0, 0);
            }
            return 0;
        }
        let (is_old_flow, keys) = (add_request(packet, key, ticks(now)), keys_of(packet));
        if let Some(visit) = traffic::note_arrival(&Table, keys, now, is_old_flow, true) {
            let progress = Progress(hide_from_verifier(Progress::of(visit, now).0));
            let has_socket = || sockets::state_of(frame, context, Seek::Receiver) != 0;
            traffic::learn(&Table, keys, now, progress, has_socket);
        }
        0
    }
}

global_fn! {
    /// Whether an earlier packet with the same addresses and ports was admitted.
    pub fn is_old_request as xdpd_is_old_request(_frame: &Frame, context: &mut Context) {
        let key = learns().then(|| flow_key(&context.packet)).flatten();
        key.and_then(|key| find(key.as_kind(Kind::Request), table::now())).is_some().into()
    }
}
