//! The action `challenge`, and the two kinds of limit that treat clients differently.

use xdpd_abi::context::{Context, Packet};
use xdpd_abi::inspection::{Checks, State};
use xdpd_abi::ledger::TICKS_PER_NANOSECOND;
use xdpd_abi::outcomes::Outcome;
use xdpd_abi::sources::challenge::{self, Admission, Kind};
use xdpd_abi::sources::{Client, Service, Source, services, shed, traffic};
use xdpd_abi::tables::{Action, Extras, Limit, Selector};

use crate::parse::fields::{Flow, tcp};
use crate::parse::headers::{flag, proto};
use crate::reply::{self, Cookie};
use crate::sources::arriving::{attempt_of, count_pass, is_stranger, known, set_truncated};
use crate::sources::table::{ADMITTED, OLD_FLOW, Table, keys_of, learns, note_arrival, source_at};
use crate::state::sockets::{self, LISTENING, Seek};
use crate::state::{self, return_path};
use crate::sys::barriers::reload;
use crate::sys::frame::Frame;
use crate::sys::kernel::{coarse_nanoseconds, monotonic_nanoseconds};
use crate::sys::maps::{CHALLENGES, Values};
use crate::sys::programs::global_fn;
use crate::sys::settings::on;
use crate::sys::slot::member;
use crate::sys::tables::{Bank, interface};

/// The value of [`known`] for a source that is not known.
const STRANGER: u32 = 1;
/// Results of `judge`, besides one for each [`Kind`] of challenge that has just been passed.
const REFUSED: u32 = Kind::ALL.len() as u32;
const PASSED_BEFORE: u32 = REFUSED + 1;

/// Returns zero if the packet goes on to the later rules, and otherwise its [`Outcome`].
#[inline(always)]
pub fn run(frame: &Frame, context: &mut Context) -> u32 {
    if context.trace.has_passed != 0 || !has_to_prove_itself(frame, context) {
        return 0;
    }
    ask(frame, context)
}

global_fn! {
    /// What `syncookies` does for a server that has no socket here. Once too many of its handshakes
    /// are unfinished, a stranger's SYN gets a challenge. Returns the same as [`run`].
    pub fn in_place_of_cookie as xdpd_in_place_of_cookie(frame: &Frame, context: &mut Context) {
        if !on!(uses.challenges) || !learns() || context.trace.has_passed != 0 || !is_syn(&context.packet) {
            return 0;
        }
        let (service, now) = (keys_of(&context.packet).1, coarse_nanoseconds());
        let is_foreign = services::has_foreign_listener(&Table, service, now) || sockets::is_for_another_host(frame, context);
        let asks_everybody = reload(&context.inspection.syncookies) & u32::from(Checks::NO_REPEATS) != 0;
        let is_asked = is_foreign
            && !services::join_backlog(&Table, service, now)
            && (asks_everybody || known(frame, context) == STRANGER);
        if is_asked { ask(frame, context) } else { 0 }
    }
}

/// Lets a packet go on if it is the answer to a challenge, and otherwise makes one.
#[inline(always)]
fn ask(frame: &Frame, context: &mut Context) -> u32 {
    if is_refused(frame, context) == 0 {
        context.trace.has_passed = 1;
        return 0;
    }
    if is_syn(&context.packet) {
        answer_syn(frame, context)
    } else {
        answer_query(frame, context, 1)
    }
}

#[inline(always)]
fn is_syn(packet: &Packet) -> bool {
    packet.is(Packet::TCP) && tcp(packet).flags & flag::CONTROL == flag::SYN
}

/// Nothing is asked of a known source, of an exchange that is open, or of the ACK with a cookie.
#[inline(always)]
fn has_to_prove_itself(frame: &Frame, context: &mut Context) -> bool {
    if known(frame, context) != STRANGER || context.packet.is(Packet::NEIGHBOR) {
        return false;
    }
    if is_syn(&context.packet) || is_stranger(frame, context) != 0 {
        return true;
    }
    let state = state::of(frame, context);
    state == State::Unknown as u32
        || state == State::Listening as u32 && !context.packet.is(Packet::TCP)
}

global_fn! {
    /// Judges a stranger's packet by its earlier ones, and notes it for its later ones.
    fn is_refused as xdpd_is_refused(_frame: &Frame, context: &mut Context) {
        if !on!(uses.challenges) {
            return 0;
        }
        let (packet, now) = (&context.packet, coarse_nanoseconds());
        let (mut source, mut service) = keys_of(packet);
        let is_syn = is_syn(packet);
        if is_syn {
            let attempt = attempt_of(packet, service);
            let proof = attempt.proof(u32::from_be(packet.transport_header[1]));
            (context.inspection.cookie, (source, service)) = (proof, attempt.keys(proof));
        }
        let verdict = judge(source.0, service.0, now, is_syn.into());
        // UDP that goes on is noted later, if the policy admits it.
        if verdict == REFUSED || reload(&context.packet.proto) != proto::UDP.into() {
            note_arrival(source.0, service.0, now, if verdict == REFUSED { 0 } else { ADMITTED });
        }
        if let Some(&kind) = Kind::ALL.iter().find(|&&kind| kind as u32 == verdict) {
            count_pass(context, kind);
        }
        (verdict == REFUSED).into()
    }
}

global_fn! {
    fn judge as xdpd_judge(source, service, now, is_syn) {
        // `explain` must not use up the budget of second tries, so it shows a first try.
        if !on!(uses.challenges) || !learns() {
            return REFUSED;
        }
        let keys = (Source(source), Service(service));
        let admission = match is_syn {
            0 => challenge::of_packet(&Table, keys, now),
            _ => challenge::of_syn(&Table, keys, now),
        };
        match admission {
            Admission::Refused => REFUSED,
            Admission::Again => PASSED_BEFORE,
            Admission::Passed(kind) => kind as u32,
        }
    }
}

global_fn! {
    fn may_send as xdpd_may_challenge(frame: &Frame, context: &mut Context) {
        let packet = &context.packet;
        if !on!(uses.challenges) || packet.is(Packet::FRAGMENT) || !reply::is_unicast(frame, packet) {
            return 0;
        }
        let client = Client::new(packet.src, packet.is(Packet::IPV4));
        (on!(test_run.on) || challenge::may_send(&Table, client, coarse_nanoseconds())).into()
    }
}

global_fn! {
    /// Whether a TCP server is behind the packet's destination address and port: a listener of this
    /// host, or anything that has lately sent a SYN-ACK from there.
    fn has_tcp_server as xdpd_has_tcp_server(frame: &Frame, context: &mut Context) {
        if !on!(uses.challenges) {
            return 0;
        }
        let packet = &context.packet;
        let service = Service::of(&Table, packet.dst, proto::TCP.into(), packet.dport);
        let now = coarse_nanoseconds();
        let has_answered = !services::is_silent(&Table, service, now) || services::has_foreign_listener(&Table, service, now);
        (has_answered
            || sockets::state_of(frame, context, Seek::Listener) == LISTENING
                && !sockets::is_for_another_host(frame, context))
            .into()
    }
}

/// Chooses between a cookie, a SYN proof and no reply.
#[inline(always)]
fn answer_syn(frame: &Frame, context: &mut Context) -> u32 {
    // Another host's answers may leave by a way that xdpd does not see.
    let may_be_open =
        has_tcp_server(frame, context) != 0 || sockets::is_for_another_host(frame, context);
    if !may_be_open || may_send(frame, context) == 0 {
        return Outcome::DropChallenge as u32;
    }
    if reply::is_cookie_harmless(frame, context) != 0
        && reply::ask_for_cookie(frame, context) == Cookie::Made as u32
    {
        note_cookie(frame, context, 1);
        return Outcome::SynCookie as u32;
    }
    return_path::look_up(frame, context, 1);
    Outcome::SynProof as u32
}

global_fn! {
    /// Notes the cookie that is about to leave, since no egress program will see it.
    pub fn note_cookie as xdpd_note_cookie(_frame: &Frame, context: &mut Context, is_challenge) {
        if !learns() {
            return 0;
        }
        let source = source_at(&context.packet, context.packet.src);
        let acknowledgment = context.inspection.cookie.wrapping_add(1);
        traffic::begin_handshake(&Table, source, acknowledgment, is_challenge != 0);
        if is_challenge != 0
            && let Some(counts) = CHALLENGES.slot(interface(Selector(context.selector)).slot)
        {
            member!(counts, cookies_sent).fetch_add(1);
        }
        0
    }
}

/// Gives a DNS query a truncated answer, if its sender could then come back over TCP. Without
/// `checks_tcp`, the operator has said so.
#[inline(always)]
pub fn answer_query(frame: &Frame, context: &mut Context, checks_tcp: u64) -> u32 {
    if !reply::may_be_query(&context.packet)
        || reply::measure_query(frame, context) == 0
        || checks_tcp != 0 && has_tcp_server(frame, context) == 0
        || may_send(frame, context) == 0
    {
        return Outcome::DropChallenge as u32;
    }
    note_truncated(frame, context);
    return_path::look_up(frame, context, 1);
    Outcome::Truncated as u32
}

global_fn! {
    fn note_truncated as xdpd_note_truncated(_frame: &Frame, context: &mut Context) {
        if on!(uses.challenges) && learns() {
            set_truncated(keys_of(&context.packet), coarse_nanoseconds(), true);
        }
        0
    }
}

global_fn! {
    /// Returns one if the rule's limit, which has `over = "shed"`, refuses the packet.
    pub fn is_shed as xdpd_is_shed(frame: &Frame, context: &mut Context, rule) {
        if !on!(uses.sheds) || !learns() {
            return 0;
        }
        let flow = u64::from(state::is_old_request(frame, context)) * OLD_FLOW;
        let ((source, service), now) = (keys_of(&context.packet), monotonic_nanoseconds());
        let rank = rank(source.0, service.0, now, flow);
        let bank = Bank::of(Selector(context.selector));
        let action: &Action = bank.at(rule);
        let limit: &Limit = bank.at(u64::from(action.extras) + size_of::<Extras>() as u64);
        let cost = limit.cost(context.packet.frame_length.into()) / TICKS_PER_NANOSECOND;
        let is_admitted = shed::admits(&Table, action.slot.into(), rank.into(), now, cost);
        // Admitted UDP is noted later, with all other UDP.
        if !is_admitted || reload(&context.packet.proto) != proto::UDP.into() {
            note_arrival(source.0, service.0, now, flow);
        }
        (!is_admitted).into()
    }
}

global_fn! {
    fn rank as xdpd_rank(source, service, now, flow) {
        if !on!(uses.sheds) {
            return 0;
        }
        shed::rank(&Table, (Source(source), Service(service)), now, flow != 0) as u32
    }
}
