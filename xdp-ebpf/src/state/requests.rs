//! Records admitted UDP: as a request in the flow table, and as a visit in the memory of sources.

use xdpd_abi::context::{Context, Packet};
use xdpd_abi::flows::{Kind, Phase, ticks};
use xdpd_abi::sources::filter;
use xdpd_abi::sources::traffic::{self, Progress};
use xdpd_abi::sources::visits::Reply;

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
    /// Notes an admitted UDP packet, of which the context needs only the flow. The numbers are
    /// not zero if it has only got here by passing a challenge, or in a trickle.
    pub fn note_udp as xdpd_note_udp(frame: &Frame, context: &mut Context, has_passed, is_trickled) {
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
        let Some((visit, is_due)) = traffic::note_arrival(&Table, keys, now, is_old_flow, true) else {
            return 0;
        };
        // A one-way stream, such as RTP, passes a challenge again and again from the same port.
        // Most of its packets may be refused, so each one that gets here has to count.
        let has_passed = hide_from_verifier(has_passed) != 0;
        let is_stream = has_passed && is_old_flow && visit.admitted() >= 3;
        if is_due || is_stream {
            let progress = Progress(hide_from_verifier(Progress::of(visit, now).0));
            let is_doubtful = has_passed && !is_stream || visit.has(Reply::Refusal);
            let is_doubtful = hide_from_verifier(is_trickled | u64::from(is_doubtful));
            traffic::learn(&Table, keys, now, progress, || is_open(frame, context, is_doubtful));
        }
        0
    }
}

/// Whether something takes the packets at a port that answers nobody. A port on another host counts
/// as open, unless it has refused the client or a rule suspects the packet.
///
/// It has a stack frame of its own, since its caller is near the limit.
#[inline(never)]
fn is_open(frame: &Frame, context: &mut Context, is_doubtful: u64) -> bool {
    match sockets::is_for_another_mac(frame, context) || sockets::has_route(frame, &context.packet)
    {
        true => is_doubtful == 0,
        false => sockets::state_of(frame, context, Seek::Receiver) != 0,
    }
}

global_fn! {
    /// Whether an earlier packet with the same addresses and ports was admitted.
    pub fn is_old_request as xdpd_is_old_request(_frame: &Frame, context: &mut Context) {
        let key = learns().then(|| flow_key(&context.packet)).flatten();
        key.and_then(|key| find(key.as_kind(Kind::Request), table::now())).is_some().into()
    }
}
