//! Turns requests into checked changes, and receipts into replies.

use std::str::FromStr;
use std::sync::Arc;

use itertools::Itertools;
use xdpd_abi::fields::Field;
use xdpd_lists::{Block, Prefix};
use xdpd_proto::MAX_BATCH;
use xdpd_proto::v1::{self, change::Change as Step};

use super::caller::Caller;
use crate::engine::{Change, Receipt, Request};
use xdpd_policy::error::{Result, bail, error, quoted};
use xdpd_policy::text::{AnyOf, Value};
use xdpd_policy::{
    Action, Forward, Guard, Hold, Holder, HolderFilter, Interface, Limit, Match, Oversight, Pool,
    Reason, Rule, Time, Widths,
};

pub fn parse<T: FromStr<Err = String>>(key: &str, text: &str) -> Result<T> {
    text.trim().parse().map_err(|cause| error!(Invalid, "{key}: {cause}"))
}

pub fn optional<T: FromStr<Err = String>>(key: &str, text: &Option<String>) -> Result<Option<T>> {
    text.as_deref().map(|text| parse(key, text)).transpose()
}

fn any_of<T: Value>(key: &str, texts: &[String]) -> Result<AnyOf<T>> {
    AnyOf::parse(texts).map_err(|cause| error!(Invalid, "{key}: {cause}"))
}

fn any_given<T: Value>(key: &str, texts: &[String]) -> Result<Option<AnyOf<T>>> {
    (!texts.is_empty()).then(|| any_of(key, texts)).transpose()
}

fn each<T: FromStr<Err = String>>(key: &str, texts: &[String]) -> Result<Vec<T>> {
    if texts.is_empty() {
        bail!(Invalid, "{key}: give at least one");
    }
    texts.iter().map(|text| parse(key, text)).collect()
}

fn expiry(ttl_seconds: i64) -> Result<Option<Time>> {
    match ttl_seconds {
        -1 | 0 => Ok(None),
        1.. => Ok(Some(Time::now().after_seconds(ttl_seconds))),
        _ => bail!(Invalid, "a TTL of {ttl_seconds} is in the past; use -1 for ever"),
    }
}

pub fn address(text: &str) -> Result<Prefix> {
    let prefix = parse::<Block>("address", text)?.prefixes().exactly_one().ok();
    prefix.filter(|it| it.length() == it.family().width()).ok_or_else(|| {
        error!(Invalid, "{} is more than one address; test a single one", quoted(text))
    })
}

fn prefixes(blocks: &[Block], warnings: &mut Vec<String>) -> Result<Vec<Prefix>> {
    let cleared = blocks.iter().filter(|block| block.cleared_host_bits());
    warnings.extend(cleared.map(|block| format!("host bits were cleared, which gives {block}")));
    let mapped = blocks.iter().filter(|block| block.is_mapped_network());
    warnings.extend(mapped.map(|it| format!("{it} stays IPv6, and so matches no IPv4 packet")));
    let prefixes: Vec<_> = blocks.iter().flat_map(|it| it.prefixes()).take(MAX_BATCH + 1).collect();
    if prefixes.len() > MAX_BATCH {
        bail!(Exhausted, "one request takes at most {MAX_BATCH} prefixes; stream or load the rest");
    }
    Ok(prefixes)
}

/// Whether it is both very wide and written with host bits, like `192.0.2.7/2`.
fn looks_cut_off(block: &Block) -> bool {
    let is_too_wide = |prefix| Widths::default().check(prefix, Oversight::SingleEntry).is_err();
    block.cleared_host_bits() && block.prefixes().any(is_too_wide)
}

/// `None` if it is left out.
fn given<T: FromStr<Err = String>>(key: &str, text: &str) -> Result<Option<T>> {
    (!text.trim().is_empty()).then(|| parse(key, text)).transpose()
}

/// Of entries that are being added.
pub fn holder(text: &str) -> Result<Holder> {
    match given::<Holder>("holder", text)? {
        Some(it) if it.is_reserved() => {
            bail!(Invalid, "the holder {it} is xdpd's own; choose another name")
        }
        holder => Ok(holder.unwrap_or_else(|| Holder::operator().clone())),
    }
}

pub fn reason(text: &str) -> Result<Option<Reason>> {
    given("reason", text)
}

fn holder_to_lift(text: &str) -> Result<Option<Holder>> {
    match given::<Holder>("holder", text)? {
        Some(it) if it.is_reserved() && !it.is_a_limit() => bail!(
            Refused,
            "the entries of {it} change only at their source; for the fleet's use --fleet, and to \
             spare an address here, list it in the set's exclude"
        ),
        holder => Ok(holder),
    }
}

pub fn is_for_fleet(step: &Step) -> bool {
    match step {
        Step::AddEntries(it) => it.fleet,
        Step::RemoveEntries(it) => it.fleet,
        Step::AddRule(it) => it.fleet,
        Step::DeleteRule(it) => it.fleet,
        _ => false,
    }
}

/// Adds a step's change to a request, and returns the step's own `confirm_seconds`.
pub fn add_step(request: &mut Request, caller: &Caller, step: Step) -> Result<u32> {
    let warnings = &mut request.warnings;
    let (confirm_seconds, change) = match step {
        Step::Attach(it) => {
            let settings = interface(&it.settings.unwrap_or_default())?;
            (it.confirm_seconds, Change::Attach(each("interfaces", &it.interfaces)?, settings))
        }
        Step::Detach(it) if !it.all => {
            (it.confirm_seconds, Change::Detach(each("interfaces", &it.interfaces)?))
        }
        Step::Detach(it) if it.interfaces.is_empty() => (it.confirm_seconds, Change::DetachAll),
        Step::Detach(_) => bail!(Invalid, "give either interfaces or all"),
        Step::AddRule(it) => {
            let rule = Arc::new(rule(&it.rule.unwrap_or_default(), expiry(it.ttl_seconds)?)?);
            let before = given("before", &it.before)?;
            (it.confirm_seconds, Change::AddRule { rule, before })
        }
        Step::ReplaceRule(it) => {
            let rule = Arc::new(rule(&it.rule.unwrap_or_default(), expiry(it.ttl_seconds)?)?);
            (it.confirm_seconds, Change::ReplaceRule { rule, keeps_expiry: it.ttl_seconds == 0 })
        }
        Step::DeleteRule(it) => (it.confirm_seconds, Change::DeleteRule(parse("name", &it.name)?)),
        Step::AddEntries(it) => {
            let (set, blocks) = (parse("set", &it.set)?, each::<Block>("entries", &it.entries)?);
            let is_checked = caller.is_width_checked(&set, it.force)?
                || !it.force && blocks.iter().any(looks_cut_off);
            let oversight = if is_checked { Oversight::SingleEntry } else { Oversight::Trusted };
            let (holder, prefixes) =
                (caller.own(holder(&it.holder)?), prefixes(&blocks, warnings)?);
            let hold = Hold::new(expiry(it.ttl_seconds)?, Time::now(), reason(&it.reason)?);
            (it.confirm_seconds, Change::AddEntries { set, holder, prefixes, hold, oversight })
        }
        Step::RemoveEntries(it) => {
            let set = parse("set", &it.set)?;
            let prefixes = prefixes(&each("entries", &it.entries)?, warnings)?;
            let holders = HolderFilter { name: holder_to_lift(&it.holder)?, client: caller.tag() };
            (it.confirm_seconds, Change::RemoveEntries { set, holders, prefixes })
        }
        Step::DestroySet(it) => (it.confirm_seconds, Change::DestroySet(parse("set", &it.set)?)),
        Step::SetPool(it) => {
            let settings = pool(&it.settings.unwrap_or_default())?;
            (it.confirm_seconds, Change::SetPool(parse("name", &it.name)?, settings))
        }
        Step::DeletePool(it) => (it.confirm_seconds, Change::DeletePool(parse("name", &it.name)?)),
        Step::SetForward(it) => {
            let settings = forward(&it.settings.unwrap_or_default())?;
            (it.confirm_seconds, Change::SetForward(parse("name", &it.name)?, settings))
        }
        Step::DeleteForward(it) => {
            (it.confirm_seconds, Change::DeleteForward(parse("name", &it.name)?))
        }
        Step::SetGuard(it) => {
            (it.confirm_seconds, Change::SetGuard(guard(&it.settings.unwrap_or_default())?))
        }
        Step::Reset(it) => (it.confirm_seconds, Change::Reset { all: it.all }),
    };
    request.changes.push(change);
    Ok(confirm_seconds)
}

fn interface(given: &v1::InterfaceSettings) -> Result<Interface> {
    Ok(Interface {
        mode: optional("mode", &given.mode)?,
        default: optional("default", &given.default)?,
        malformed: optional("malformed", &given.malformed)?,
        neighbors: optional("neighbors", &given.neighbors)?,
        block: given.block,
        promiscuous: given.promiscuous,
        required: given.required,
        batching: optional("batching", &given.batching)?,
    })
}

fn pool(given: &v1::PoolSettings) -> Result<Pool> {
    Ok(Pool {
        cpus: optional("cpus", &given.cpus)?,
        queue_size: given.queue_size,
        tunnels: given.tunnels,
        vxlan_ports: any_given("vxlan_ports", &given.vxlan_ports)?,
        wake_rate: given.wake_rate,
        overflow: optional("overflow", &given.overflow)?,
        reserve: given.reserve,
        balance: optional("balance", &given.balance)?,
    })
}

fn forward(given: &v1::ForwardSettings) -> Result<Forward> {
    Ok(Forward {
        devices: any_given("devices", &given.devices)?,
        tunnels: given.tunnels,
        vxlan_ports: any_given("vxlan_ports", &given.vxlan_ports)?,
        src_mac: optional("src_mac", &given.src_mac)?,
        dst_mac: optional("dst_mac", &given.dst_mac)?,
        push_vlan: given.push_vlan,
        pop_vlan: given.pop_vlan,
        balance: optional("balance", &given.balance)?,
    })
}

fn guard(given: &v1::GuardSettings) -> Result<Guard> {
    Ok(Guard {
        mode: optional("mode", &given.mode)?,
        threshold: optional("threshold", &given.threshold)?,
        hold: optional("hold", &given.hold)?,
        exclude: any_given("exclude", &given.exclude)?.map(|it| it.to_vec()),
        webhook: None,
        webhook_format: optional("webhook_format", &given.webhook_format)?,
    })
}

fn matches(given: &v1::Rule) -> Result<Vec<Match>> {
    let on = |field: Field| {
        Match::parse(field, &given.texts(field))
            .map_err(|cause| error!(Invalid, "{}: {cause}", field.key()))
    };
    Field::ALL.into_iter().filter_map(|field| on(field).transpose()).collect()
}

/// A capture's, which is checked as a rule's matches are.
pub fn filter(given: Option<&v1::Rule>) -> Result<Vec<Match>> {
    let matches = given.map_or(Ok(Vec::new()), matches)?;
    let rule = Rule::new(parse("name", "filter")?, matches, Action::Pass);
    rule.validate().map(|()| rule.matches)
}

fn rule(given: &v1::Rule, expires_at: Option<Time>) -> Result<Rule> {
    let limit = |given: &v1::Limit| {
        Ok(Limit {
            rate: parse("rate", &given.rate)?,
            burst: given.burst,
            per: optional("per", &given.per)?,
            prefix4: given.prefix4,
            prefix6: given.prefix6,
            ban: optional("ban", &given.ban)?,
        })
    };
    let rule = Rule {
        name: parse("name", &given.name)?,
        action: parse("action", &given.action)?,
        interfaces: any_of("interfaces", &given.interfaces)?,
        holder: Holder::operator().clone(),
        matches: matches(given)?,
        limits: given.limits.iter().map(limit).collect::<Result<_>>()?,
        mark: given.mark,
        syncookies: given.syncookies,
        priority: given.priority,
        log: given.log,
        comment: given.comment.clone(),
        expires_at,
    };
    rule.validate()?;
    Ok(rule)
}

impl From<Receipt> for v1::ChangeResult {
    fn from(receipt: Receipt) -> Self {
        let Receipt {
            changed,
            revision,
            entries,
            warnings,
            differences,
            still_covered,
            confirm_by,
            added,
            removed,
            cuts_off: _,
        } = receipt;
        let confirm_by = confirm_by.map(|time| time.to_string());
        Self {
            changed,
            revision,
            entries,
            warnings,
            differences,
            still_covered,
            confirm_by,
            added,
            removed,
        }
    }
}
