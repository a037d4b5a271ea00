//! Compares bytes that follow the transport header.

use xdpd_abi::context::{Context, Packet};
use xdpd_abi::fields::{Field, Layer};
use xdpd_abi::inspection::{MAX_PAYLOAD_BYTES, MAX_PAYLOAD_TESTS, PayloadTest};
use xdpd_abi::tables::Selector;

use crate::parse::fields::{Flow, has, tcp};
use crate::parse::headers::SHORT_HEADER;
use crate::sys::barriers::not_unrolled;
use crate::sys::frame::Frame;
use crate::sys::programs::global_fn;
use crate::sys::settings::on;
use crate::sys::tables::{Bank, hide_from_verifier};

global_fn! {
    /// Runs the [`PayloadTest`]s at the offset `tests`. Returns zero unless they end in a match.
    pub fn matches as xdpd_payload(frame: &Frame, context: &mut Context, tests) {
        if !on!(uses.fields[Field::Payload as usize]) || !has(Layer::Data, &context.packet) {
            return 0;
        }
        let (bank, mut number) = (Bank::of(Selector(context.selector)), 0);
        for _ in not_unrolled(MAX_PAYLOAD_TESTS as u64) {
            let test: &PayloadTest = bank.at(tests + number * size_of::<PayloadTest>() as u64);
            let next = if passes(frame, context, test) { test.next[1] } else { test.next[0] };
            if next >= PayloadTest::NO_MATCH {
                return (next == PayloadTest::MATCH).into();
            }
            number = hide_from_verifier(next.into());
        }
        0
    }
}

#[inline(always)]
fn passes(frame: &Frame, context: &mut Context, test: &PayloadTest) -> bool {
    let Context { packet, inspection, .. } = context;
    let header = if packet.is(Packet::TCP) { tcp(packet).length() } else { SHORT_HEADER };
    let (start, length) = (hide_from_verifier(header + u64::from(test.offset)), test.length.into());
    let Some(buffer) = inspection.header.first_chunk_mut::<{ MAX_PAYLOAD_BYTES / 4 }>() else {
        return false;
    };
    if start + length > packet.transport_length.into()
        || !frame.copy_into(u64::from(packet.transport_offset) + start, buffer, length)
    {
        return false;
    }
    let found: [u64; MAX_PAYLOAD_BYTES / 8] = bytemuck::cast(*buffer);
    (0..found.len()).fold(0, |bits, at| bits | (found[at] ^ test.bytes[at]) & test.mask[at]) == 0
}
