//! Turns a DNS query into a truncated answer, which tells a resolver to ask again over TCP.
//!
//! The answer has the query's header and question and nothing else, so it is never the larger one.

use xdpd_abi::context::{Context, Packet};
use xdpd_abi::inspection::DNS_BYTES;

use crate::parse::fields::Flow;
use crate::parse::headers::{DNS_PORT, SHORT_HEADER, proto};
use crate::sys::barriers::{hide_from_compiler, not_unrolled};
use crate::sys::frame::Frame;
use crate::sys::programs::global_fn;
use crate::sys::settings::on;
use crate::sys::tables::hide_from_verifier;

const HEADER: u64 = 12;
/// Enough for the reverse name of an IPv6 address, which has 34.
const MAX_LABELS: u64 = 40;
const MAX_LABEL: u8 = 63;
/// The type and the class that follow the name.
const QUESTION_END: u64 = 4;
/// In the first byte of flags: a response, the opcode, and "truncated". A plain query has none.
const RESPONSE: u8 = 0x80;
const OPCODE: u8 = 0x78;
const TRUNCATED: u8 = 0x02;
const RECURSION_DESIRED: u8 = 0x01;
/// How EDNS's record begins: an empty name, and the type OPT.
const EDNS: [u8; 3] = [0, 0, 41];

#[inline(always)]
pub fn may_be_query(packet: &Packet) -> bool {
    packet.dport == DNS_PORT && packet.proto == proto::UDP.into() && !packet.is(Packet::FRAGMENT)
}

global_fn! {
    /// Puts the length of the header and the question into `inspection.cookie`. Returns zero for
    /// anything but a plain query: a response, an update, a signed query or a broken one.
    pub fn measure_query as xdpd_measure_query(frame: &Frame, context: &mut Context) {
        if !on!(uses.challenges) {
            return 0;
        }
        context.inspection.cookie = question_end(frame, &context.packet).unwrap_or(0) as u32;
        context.inspection.cookie
    }
}

#[inline(always)]
fn question_end(frame: &Frame, query: &Packet) -> Option<u64> {
    let start = u64::from(query.transport_offset) + SHORT_HEADER;
    let [_, _, flags, _, 0, 1, 0, 0, 0, 0, 0, extras @ ..=1]: [u8; 12] = frame.get_at(start)?
    else {
        return None;
    };
    (flags & (RESPONSE | OPCODE | TRUNCATED) == 0).then_some(())?;
    let mut at = HEADER;
    for _ in not_unrolled(MAX_LABELS) {
        let label: u8 = frame.get_at(start + at)?;
        at = hide_from_verifier(at + 1 + u64::from(label));
        if label == 0 {
            let end = at + QUESTION_END;
            let fits =
                end <= DNS_BYTES as u64 && SHORT_HEADER + end <= query.transport_length.into();
            return (fits && (extras == 0 || frame.get_at(start + end) == Some(EDNS)))
                .then_some(end);
        }
        (label <= MAX_LABEL).then_some(())?;
    }
    None
}

global_fn! {
    /// Writes the UDP header and the answer to `inspection.reply`. Returns their length, or zero.
    pub fn write as xdpd_truncated(frame: &Frame, context: &mut Context) {
        if !on!(uses.challenges) {
            return 0;
        }
        let Context { packet, inspection, .. } = context;
        let length = hide_from_compiler(inspection.cookie.into());
        inspection.reply = [0; _];
        let [ports, udp_length, message @ ..] = &mut inspection.reply;
        if !frame.copy_into(u64::from(packet.transport_offset) + SHORT_HEADER, message, length) {
            return 0;
        }
        let [high, low, flags, _] = message[0].to_ne_bytes();
        let flags = flags & RECURSION_DESIRED | RESPONSE | TRUNCATED;
        (message[0], message[2]) = (u32::from_ne_bytes([high, low, flags, 0]), 0);
        let total = (SHORT_HEADER + length) as u32;
        (*ports, *udp_length) = ((packet.dport << 16 | packet.sport).to_be(), (total << 16).to_be());
        total
    }
}
