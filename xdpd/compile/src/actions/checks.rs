//! Writes the parts of a rule that the inspection stage tests, such as its state and payload.

use xdpd_abi::fields::Field;
use xdpd_abi::inspection::{Checks, Exceptions, MAX_PAYLOAD_BYTES, PayloadTest, State};
use xdpd_policy::criteria::{Criterion, Group};
use xdpd_policy::{Holder, Pattern, Payload, Rule};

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
    let limits = rule.limits.iter().enumerate();
    let mut checks = Checks {
        continued,
        logs: rule.log.into(),
        syncookies: match rule.syncookies {
            true if rule.holder == *Holder::guard() => Checks::COOKIES | Checks::NO_REPEATS,
            true => Checks::COOKIES,
            false => 0,
        },
        bans: limits.map(|(index, limit)| u8::from(limit.ban.is_some()) << index).sum(),
        ..Checks::default()
    };
    if let Some(states) = rule.on(Field::State) {
        let accepted =
            State::ALL.into_iter().filter(|&state| states.criterion().accepts(state as u32));
        checks.states = accepted.map(|state| 1 << state as u8).sum();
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
