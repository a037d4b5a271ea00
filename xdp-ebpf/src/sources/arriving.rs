//! What the stages ask about an arriving packet's source, and the segments that prove a source.

use core::mem::offset_of;

use xdpd_abi::context::{Context, Packet};
use xdpd_abi::inspection::Checks;
use xdpd_abi::sources::challenge::{self, Attempt, Kind, TRICKLE_BITS};
use xdpd_abi::sources::known::Known;
use xdpd_abi::sources::{Service, Source, filter, traffic, visits};
use xdpd_abi::tables::{Action, Extras, Selector};

use super::table::{Table, keys_of, learns, prove, source_at};
use crate::parse::fields::{Fields, Flow};
use crate::parse::headers::{DNS_PORT, Tcp, flag, proto};
use crate::sys::barriers::reload;
use crate::sys::frame::Frame;
use crate::sys::kernel::coarse_nanoseconds;
use crate::sys::maps::{CHALLENGES, Values};
use crate::sys::programs::global_fn;
use crate::sys::settings::on;
use crate::sys::slot::member;
use crate::sys::tables::interface;

/// Whether the source is neither known nor in any exchange with this host. An ICMP error never
/// counts, since it may be about an exchange with someone else.
#[inline(always)]
fn is_from_stranger(packet: &impl Flow) -> bool {
    !on!(test_run.on)
        && packet.is(Packet::IP)
        && !packet.is(Packet::ICMP)
        && filter::is_stranger(&Table, source_at(packet, packet.src()))
}

/// Whether a rule that would need the inspection stage is sure to drop this packet.
#[inline(always)]
pub fn is_dropped_at_once<'f>(packet: &mut impl Fields<'f>, action: &Action) -> bool {
    let dice = &mut packet.context().1.dice;
    // The dice start at zero. Adding one would make each CPU's first packet a lucky one.
    *dice = dice.wrapping_mul(0x5851_F42D_4C95_7F2D).wrapping_sub(1);
    let may_trickle = is_lucky(*dice) && action.is_inspected & Action::TRICKLES != 0;
    action.is_inspected & Action::DROPS_STRANGERS != 0
        && !may_trickle
        && (action.is_inspected & Action::TESTS_START == 0 || has_start(packet, action))
        && is_from_stranger(packet)
}

#[inline(always)]
fn has_start<'f>(packet: &impl Fields<'f>, action: &Action) -> bool {
    let bank = packet.bank();
    let test = &bank.at::<Checks>(bank.at::<Extras>(action.extras.into()).checks.into()).start;
    packet.udp_start().is_some_and(|start| {
        ((start ^ test.bytes) & test.mask == 0) == (test.matches_if_equal != 0)
    })
}

global_fn! {
    /// [`is_from_stranger`], for the inspection stage.
    pub fn is_stranger as xdpd_is_stranger(_frame: &Frame, context: &mut Context) {
        (on!(uses.sources) && is_from_stranger(&context.packet)).into()
    }
}

#[inline(always)]
fn is_lucky(dice: u64) -> bool {
    dice >> (64 - TRICKLE_BITS) == 0
}

/// Whether the packet skips a rule that has `trickle`. If it skips one, it skips them all.
#[inline(always)]
pub fn trickles(context: &mut Context, action: &Action) -> bool {
    if is_lucky(context.dice)
        && context.trace.is_trickled == 0
        && learns()
        && challenge::may_trickle(&Table, action.slot.into(), coarse_nanoseconds())
    {
        context.trace.is_trickled = 1;
    }
    reload(&context.trace.is_trickled) != 0
}

global_fn! {
    /// Returns the match field `known` plus one, cached in the trace. Zero if the frame is not IP.
    pub fn known as xdpd_known(_frame: &Frame, context: &mut Context) {
        if on!(uses.sources) && context.trace.known == 0 && context.packet.is(Packet::IP) {
            context.trace.known = match context.inspection.assumed_known {
                assumed if on!(test_run.on) && assumed != 0 => assumed as u8,
                _ => 1 + u8::from(is_known(&context.packet)),
            };
        }
        reload(&context.trace.known).into()
    }
}

#[inline(always)]
fn is_known(packet: &Packet) -> bool {
    let (source, service) = keys_of(packet);
    !filter::is_stranger(&Table, source)
        && Known::of(&Table, source, coarse_nanoseconds())
            .is_some_and(|known| known.is_known(service))
}

/// Looks for the two segments that prove something: a reset that answers a SYN proof, and the
/// segment that completes a handshake. This runs before the rules, which may drop either.
#[inline(always)]
pub fn note_segment<'f>(packet: &mut impl Fields<'f>) {
    let is_reset = packet.transport_byte(offset_of!(Tcp, flags)) as u8 & flag::RST != 0;
    let [sequence, acknowledgment] = packet.tcp_numbers();
    if is_reset || traffic::may_end_handshake(&Table, acknowledgment) {
        core::hint::cold_path();
        let numbers = u64::from(sequence) << 32 | u64::from(acknowledgment);
        let (frame, context) = packet.context_with_flow();
        check_proof(frame, context, numbers, is_reset.into());
    }
}

#[inline(always)]
pub fn attempt_of(segment: &Packet, service: Service) -> Attempt {
    let port = u64::from(segment.sport);
    Attempt::new(&Table, segment.src.high ^ segment.src.low.rotate_left(16) ^ port, service)
}

global_fn! {
    fn check_proof as xdpd_check_proof(_frame: &Frame, context: &mut Context, numbers, is_reset) {
        if !learns() {
            return 0;
        }
        let (segment, now) = (&context.packet, coarse_nanoseconds());
        let (source, service) = keys_of(segment);
        if is_reset != 0 {
            attempt_of(segment, service).note_reset(&Table, (numbers >> 32) as u32, now);
            return 0;
        }
        let Some(was_cookie) = traffic::end_handshake(&Table, source, numbers as u32) else {
            return 0;
        };
        prove(source.0, 1);
        traffic::note_connection(&Table, (source, service), now);
        if was_cookie {
            count_pass(context, Kind::Cookie);
        }
        let segment = &context.packet;
        if reload(&segment.dport) == DNS_PORT {
            let over_udp = Service::of(&Table, segment.dst, proto::UDP.into(), DNS_PORT);
            if set_truncated((source, over_udp), now, false) {
                count_pass(context, Kind::Truncated);
            }
        }
        0
    }
}

/// Notes whether a client still has to come back after a truncated answer. Returns what was noted
/// before.
#[inline(always)]
pub fn set_truncated((source, service): (Source, Service), now: u64, is_truncated: bool) -> bool {
    let place = visits::locate(&Table, source, service, now).filter(|place| place.exists);
    place
        .inspect(|place| place.store_truncated(is_truncated))
        .is_some_and(|place| place.visit.was_truncated())
}

#[inline(always)]
pub fn count_pass(context: &Context, kind: Kind) {
    if let Some(counts) = CHALLENGES.slot(interface(Selector(context.selector)).slot) {
        member!(counts, passed).wrapping(kind as usize).fetch_add(1);
    }
}
