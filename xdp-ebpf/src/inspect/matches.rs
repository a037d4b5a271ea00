//! The matches that have no lookup table, and are tested one rule at a time, the cheapest first.

use xdpd_abi::context::{Context, Packet};
use xdpd_abi::fields::Field;
use xdpd_abi::inspection::{Checks, Exceptions};
use xdpd_abi::tables::{Action, Directory, Extras, Selector};
use xdpd_abi::trie;

use super::payload;
use crate::block::membership;
use crate::parse::fields::Flow;
use crate::sources::arriving::{self, is_stranger};
use crate::state;
use crate::sys::frame::Frame;
use crate::sys::programs::global_fn;
use crate::sys::settings::on;
use crate::sys::tables::{Bank, hide_from_verifier};

#[inline(always)]
pub fn checks_of(bank: Bank, action: &Action) -> Option<&'static Checks> {
    (action.is_inspected != 0)
        .then(|| bank.at(bank.at::<Extras>(action.extras.into()).checks.into()))
}

/// Returns zero if one of the rule's checks fails. `rule` is the offset of its action.
#[inline(always)]
pub fn passes_checks(frame: &Frame, context: &mut Context, rule: u64) -> u32 {
    let bank = Bank::of(Selector(context.selector));
    let Some(checks) = checks_of(bank, bank.at(rule)) else { return 1 };
    let mut is_excepted = |side: usize| {
        let offset = checks.exceptions[side].into();
        offset != 0 && in_exceptions(frame, context, offset, side as u64) != 0
    };
    if on!(uses.exceptions) && (is_excepted(0) || is_excepted(1)) {
        return 0;
    }
    if on!(uses.fields[Field::Payload as usize])
        && checks.payload != 0
        && payload::matches(frame, context, checks.payload.into()) == 0
    {
        return 0;
    }
    if on!(uses.sources)
        && checks.known != 0
        && u32::from(checks.known).wrapping_shr(arriving::known(frame, context)) & 1 == 0
    {
        return 0;
    }
    if on!(uses.sources) && checks.state_fits_strangers != 0 && is_stranger(frame, context) != 0 {
        return 1;
    }
    if on!(uses.fields[Field::State as usize]) && checks.states != 0 {
        return u32::from(checks.states).wrapping_shr(state::of(frame, context)) & 1;
    }
    1
}

global_fn! {
    /// Whether the source (`side` 0) or the destination (1) is in the [`Exceptions`] at `offset`.
    fn in_exceptions as xdpd_exceptions(_frame: &Frame, context: &mut Context, offset, side) {
        if !on!(uses.exceptions) {
            return 0;
        }
        let (bank, packet) = (Bank::of(Selector(context.selector)), &context.packet);
        let exceptions: &Exceptions = bank.at(offset);
        let address = || if hide_from_verifier(side) == 0 { packet.src } else { packet.dst };
        let class = u64::from(membership(packet, address()).class());
        if bank.at::<u64>(bank.fixed::<Directory, 0>().class_sets + class * 8) & exceptions.sets != 0 {
            return 1;
        }
        let (address, [v4, v6]) = (address(), &exceptions.roots);
        match packet.is(Packet::IPV4) {
            true => trie::lookup::<32>(&bank, *v4, address.high, 0),
            false => trie::lookup::<128>(&bank, *v6, address.high, address.low),
        }
    }
}
