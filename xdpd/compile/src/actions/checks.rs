//! Writes the parts of a rule that the inspection stage tests, such as its state and payload.

use xdpd_abi::fields::{FIRST_FRAGMENT, Field};
use xdpd_abi::inspection::{Checks, Exceptions, MAX_PAYLOAD_BYTES, PayloadTest, StartTest, State};
use xdpd_policy::criteria::{Criterion, Group};
use xdpd_policy::{Action, Holder, Limit, Over, Pattern, Payload, Proto, Rule};

use crate::block::Block;
use crate::memory::NoRoom;
use crate::sets::classes::Classes;
use crate::trie::{self, Item};

/// Writes a rule's [`Checks`] and returns the offset. `continued` is a `continue` rule's bit, or 0.
pub fn write(
    block: &mut Block,
    rule: &Rule,
    classes: &Classes,
    continued: u64,
) -> Result<u32, NoRoom> {
    let limit_bits = |has: fn(&Limit) -> bool| {
        rule.limits.iter().enumerate().map(|(index, limit)| u8::from(has(limit)) << index).sum()
    };
    let mut checks = Checks {
        continued,
        logs: rule.log.into(),
        syncookies: match rule.syncookies {
            true if rule.holder == *Holder::guard() => Checks::COOKIES | Checks::NO_REPEATS,
            true => Checks::COOKIES,
            false => 0,
        },
        bans: limit_bits(|limit| limit.ban.is_some()),
        truncates: limit_bits(|limit| limit.over() == Over::Challenge),
        sheds: rule.has_limit(Over::Shed).into(),
        state_fits_strangers: state_fits_strangers(rule).into(),
        start: start_test(rule).unwrap_or_default(),
        ..Checks::default()
    };
    if let Some(states) = rule.on(Field::State) {
        let accepted =
            State::ALL.into_iter().filter(|&state| states.criterion().accepts(state as u32));
        checks.states = accepted.map(|state| 1 << state as u8).sum();
    }
    if let Some(known) = rule.on(Field::Known) {
        checks.known = if known.criterion().accepts(1) { 1 << 2 } else { 1 << 1 };
    }
    if let Criterion::Payloads(any, except) = rule.criterion(Field::Payload) {
        checks.payload = block.push(&payload_tests(any, except))?;
    }
    for (offset, field) in checks.exceptions.iter_mut().zip([Field::Src, Field::Dst]) {
        if let Some(group) = rule.criterion(field).exceptions() {
            *offset = exceptions(block, group, classes)?;
        }
    }
    block.push(&[checks])
}

/// Whether the rule's `state` is sure to hold for a source that has no exchange with this host.
/// Such a packet is `none` or `listening`, and of TCP only a SYN can be the latter.
///
/// This is for the guard's rules only. The filter of sources misses a forwarded connection that is
/// idle, has no conntrack entry and whose source was forgotten, and a rule of theirs ends by itself.
fn state_fits_strangers(rule: &Rule) -> bool {
    const SYN: u32 = 0x02;
    const ACK: u32 = 0x10;
    let accepts = |state: State| rule.criterion(Field::State).accepts(state as u32);
    let is_syn = |flags: &u32| flags & (SYN | ACK) == SYN;
    let may_be_listening = rule.may_have_ports()
        && (rule.criterion(Field::Fragment).accepts(0)
            || rule.criterion(Field::Fragment).accepts(FIRST_FRAGMENT))
        && (0..=0xFF).filter(is_syn).any(|flags| rule.criterion(Field::TcpFlags).accepts(flags));
    rule.holder == *Holder::guard()
        && rule.has(Field::State)
        && accepts(State::Unknown)
        && (accepts(State::Listening) || !may_be_listening)
}

/// Whether the rule does nothing but drop, and needs no inspection for a stranger.
pub fn drops_strangers(rule: &Rule) -> bool {
    rule.action == Action::Drop
        && rule.limits.is_empty()
        && !rule.log
        && (!rule.has(Field::Payload) || start_test(rule).is_some())
        && !rule.has_exceptions()
        && rule.criterion(Field::Known).accepts(0)
        && (!rule.has(Field::State) || state_fits_strangers(rule))
}

/// Returns the rule's `payload` as one test of UDP's first 8 bytes, if it is that simple.
fn start_test(rule: &Rule) -> Option<StartTest> {
    let Criterion::Payloads(any, except) = rule.criterion(Field::Payload) else { return None };
    let ([Payload(patterns)], []) =
        (if any.is_empty() { (&except[..], &any[..]) } else { (&any[..], &except[..]) })
    else {
        return None;
    };
    let [Pattern { offset, bytes, mask }] = &patterns[..] else { return None };
    let word = |part: &[u8]| {
        let mut word = [0; 8];
        word.get_mut(usize::from(*offset)..)?.get_mut(..part.len())?.copy_from_slice(part);
        Some(u64::from_ne_bytes(word))
    };
    let is_udp = (0..=0xFF)
        .all(|proto| rule.criterion(Field::Proto).accepts(proto) == (proto == Proto::UDP.0));
    is_udp.then_some(StartTest {
        bytes: word(bytes)?,
        mask: word(mask)?,
        matches_if_equal: except.is_empty().into(),
    })
}

fn exceptions(block: &mut Block, group: &Group, classes: &Classes) -> Result<u32, NoRoom> {
    let items: Vec<_> = group.prefixes.iter().map(|&prefix| Item { prefix, value: 1 }).collect();
    let mut record = Exceptions { sets: classes.mask_of(&group.sets), ..Exceptions::default() };
    for (root, items) in record.roots.iter_mut().zip(trie::by_family(&items)) {
        *root = trie::build(&mut block.words, items)?;
    }
    block.push(&[record])
}

/// Chains the payload tests. The `!` values come first, since the rule fails if one matches.
fn payload_tests(any: &[Payload], except: &[Payload]) -> Vec<PayloadTest> {
    let values = except.iter().map(|payload| (payload, PayloadTest::NO_MATCH));
    let mut values =
        values.chain(any.iter().map(|payload| (payload, PayloadTest::MATCH))).peekable();
    let at_the_end = if any.is_empty() { PayloadTest::MATCH } else { PayloadTest::NO_MATCH };
    let mut tests = Vec::new();
    while let Some((Payload(patterns), if_all_hold)) = values.next() {
        let end = (tests.len() + patterns.len()) as u8;
        let on_failure = if values.peek().is_some() { end } else { at_the_end };
        for pattern in patterns {
            let following = tests.len() as u8 + 1;
            let on_success = if following < end { following } else { if_all_hold };
            tests.push(payload_test(pattern, [on_failure, on_success]));
        }
    }
    tests
}

fn payload_test(Pattern { offset, bytes, mask }: &Pattern, next: [u8; 2]) -> PayloadTest {
    let padded = |given: &[u8]| {
        let all: [u8; MAX_PAYLOAD_BYTES] =
            std::array::from_fn(|index| *given.get(index).unwrap_or(&0));
        bytemuck::cast(all)
    };
    let (offset, length) = ((*offset).into(), bytes.len() as u16);
    PayloadTest { bytes: padded(bytes), mask: padded(mask), offset, length, next }
}
