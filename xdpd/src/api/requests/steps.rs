//! Turns each step of a request into a change for the engine, and the engine's receipt into a reply.

use std::sync::Arc;

use xdpd_lists::{Block, Prefix};
use xdpd_policy::error::{Result, bail};
use xdpd_policy::{Hold, HolderFilter, Oversight, Time, Widths};
use xdpd_proto::MAX_BATCH;
use xdpd_proto::v1::{self, change::Change as Step};

use super::policy::{FromApi, rule};
use super::values::{each, expiry, given, holder, holder_to_lift, parse};
use crate::api::caller::Caller;
use crate::engine::{Change, Receipt, Request};

fn prefixes(blocks: &[Block], warnings: &mut Vec<String>) -> Result<Vec<Prefix>> {
    let cleared = blocks.iter().filter(|block| block.cleared_host_bits());
    warnings.extend(cleared.map(|block| format!("host bits were cleared, which gives {block}")));
    let mapped = blocks.iter().filter(|block| block.is_mapped_network());
    warnings
        .extend(mapped.map(|block| format!("{block} stays IPv6, and so matches no IPv4 packet")));
    let prefixes: Vec<_> =
        blocks.iter().flat_map(|block| block.prefixes()).take(MAX_BATCH + 1).collect();
    if prefixes.len() > MAX_BATCH {
        bail!(Exhausted, "one request takes at most {MAX_BATCH} prefixes; stream or load the rest");
    }
    Ok(prefixes)
}

/// Whether a block is very wide and also has host bits, like `192.0.2.7/2`.
fn looks_cut_off(block: &Block) -> bool {
    let is_too_wide = |prefix| Widths::default().check(prefix, Oversight::SingleEntry).is_err();
    block.cleared_host_bits() && block.prefixes().any(is_too_wide)
}

pub fn is_for_fleet(step: &Step) -> bool {
    match step {
        Step::AddEntries(asked) => asked.fleet,
        Step::RemoveEntries(asked) => asked.fleet,
        Step::AddRule(asked) => asked.fleet,
        Step::DeleteRule(asked) => asked.fleet,
        _ => false,
    }
}

/// Adds a step's change to a request, and returns the step's own `confirm_seconds`.
pub fn add_step(request: &mut Request, caller: &Caller, step: Step) -> Result<u32> {
    let warnings = &mut request.warnings;
    let (confirm_seconds, change) = match step {
        Step::Attach(asked) => {
            let settings = FromApi::from_api("settings", asked.settings)?;
            let interfaces = each("interfaces", &asked.interfaces)?;
            (asked.confirm_seconds, Change::Attach(interfaces, settings))
        }
        Step::Detach(asked) if !asked.all => {
            (asked.confirm_seconds, Change::Detach(each("interfaces", &asked.interfaces)?))
        }
        Step::Detach(asked) if asked.interfaces.is_empty() => {
            (asked.confirm_seconds, Change::DetachAll)
        }
        Step::Detach(_) => bail!(Invalid, "give either interfaces or all"),
        Step::AddRule(asked) => {
            let rule = Arc::new(rule(asked.rule.unwrap_or_default(), expiry(asked.ttl_seconds)?)?);
            let before = given("before", &asked.before)?;
            (asked.confirm_seconds, Change::AddRule { rule, before })
        }
        Step::ReplaceRule(asked) => {
            let rule = Arc::new(rule(asked.rule.unwrap_or_default(), expiry(asked.ttl_seconds)?)?);
            let keeps_expiry = asked.ttl_seconds == 0;
            (asked.confirm_seconds, Change::ReplaceRule { rule, keeps_expiry })
        }
        Step::DeleteRule(asked) => {
            (asked.confirm_seconds, Change::DeleteRule(parse("name", &asked.name)?))
        }
        Step::AddEntries(asked) => {
            let (set, blocks) =
                (parse("set", &asked.set)?, each::<Block>("entries", &asked.entries)?);
            let is_checked = caller.is_width_checked(&set, asked.force)?
                || !asked.force && blocks.iter().any(looks_cut_off);
            let oversight = if is_checked { Oversight::SingleEntry } else { Oversight::Trusted };
            let (holder, prefixes) =
                (caller.own(holder(&asked.holder)?), prefixes(&blocks, warnings)?);
            let (expiry, reason) = (expiry(asked.ttl_seconds)?, given("reason", &asked.reason)?);
            let hold = Hold::new(expiry, Time::now(), reason);
            (asked.confirm_seconds, Change::AddEntries { set, holder, prefixes, hold, oversight })
        }
        Step::RemoveEntries(asked) => {
            let set = parse("set", &asked.set)?;
            let prefixes = prefixes(&each("entries", &asked.entries)?, warnings)?;
            let holders =
                HolderFilter { name: holder_to_lift(&asked.holder)?, client: caller.tag() };
            (asked.confirm_seconds, Change::RemoveEntries { set, holders, prefixes })
        }
        Step::DestroySet(asked) => {
            (asked.confirm_seconds, Change::DestroySet(parse("set", &asked.set)?))
        }
        Step::SetPool(asked) => {
            let settings = FromApi::from_api("settings", asked.settings)?;
            (asked.confirm_seconds, Change::SetPool(parse("name", &asked.name)?, settings))
        }
        Step::DeletePool(asked) => {
            (asked.confirm_seconds, Change::DeletePool(parse("name", &asked.name)?))
        }
        Step::SetForward(asked) => {
            let settings = FromApi::from_api("settings", asked.settings)?;
            (asked.confirm_seconds, Change::SetForward(parse("name", &asked.name)?, settings))
        }
        Step::DeleteForward(asked) => {
            (asked.confirm_seconds, Change::DeleteForward(parse("name", &asked.name)?))
        }
        Step::SetGuard(asked) => (
            asked.confirm_seconds,
            Change::SetGuard(FromApi::from_api("settings", asked.settings)?),
        ),
        Step::SetNetwork(asked) => {
            let settings = FromApi::from_api("settings", asked.settings)?;
            (asked.confirm_seconds, Change::SetNetwork(parse("name", &asked.name)?, settings))
        }
        Step::DeleteNetwork(asked) => {
            (asked.confirm_seconds, Change::DeleteNetwork(parse("name", &asked.name)?))
        }
        Step::Reset(asked) => (asked.confirm_seconds, Change::Reset { all: asked.all }),
    };
    request.changes.push(change);
    Ok(confirm_seconds)
}

impl From<Receipt> for v1::ChangeResult {
    fn from(receipt: Receipt) -> Self {
        Self {
            changed: receipt.changed,
            revision: receipt.revision,
            entries: receipt.entries,
            warnings: receipt.warnings,
            differences: receipt.differences,
            still_covered: receipt.still_covered,
            confirm_by: receipt.confirm_by.map(|time| time.to_string()),
            added: receipt.added,
            removed: receipt.removed,
        }
    }
}
