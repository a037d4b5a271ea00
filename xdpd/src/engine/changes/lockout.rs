//! Finds who would be locked out by a change, and who is still dropped after an unban.

use itertools::Itertools;
use xdpd_abi::fields::Field;
use xdpd_host::Host;
use xdpd_lists::Prefix;
use xdpd_policy::{AddressMatch, DeviceName, MatchValue, Policy, Rule, Segment, Session, Sets};

/// Limits both the prefixes that are checked and the warnings that are returned.
const MAX_PREFIXES: usize = 64;

/// Returns why `new` would block the SSH session or the next login, if `old` lets that through.
pub fn cuts_off(
    session: Session,
    (old, old_sets): (&Policy, &Sets),
    (new, new_sets): (&Policy, &Sets),
    host: &Host,
) -> Option<String> {
    let is_on_its_way = |name: &&DeviceName| {
        session.is_remote()
            && host.device(name).is_some_and(|device| host.may_receive(device, session.server.ip()))
    };
    let interfaces = new.interfaces.keys().filter(is_on_its_way).collect_vec();
    let client = session.client.ip();
    Segment::BOTH.into_iter().find_map(|segment| {
        let was_open = |name| session.obstacles(segment, old, old_sets, &[name]).is_empty();
        let obstacles = session.obstacles(segment, new, new_sets, &interfaces);
        let (name, obstacle) = obstacles.iter().find(|(name, _)| was_open(*name))?;
        let harm = match segment {
            Segment::Data => "cuts off your own SSH session",
            Segment::NewSyn => "keeps out your next SSH login",
        };
        Some(format!("this {harm} from {client}, by {obstacle} on {name}"))
    })
}

/// Describes the sets and rules that still drop a source after it was unbanned.
pub fn still_dropped(prefixes: &[Prefix], policy: &Policy, sets: &Sets) -> Vec<String> {
    let by_source = policy.rules.iter().filter(|rule| rule.action.drops() && rule.has(Field::Src));
    let warning = |prefix: Prefix, rule: &Rule| {
        let name = &rule.name;
        rule.criterion(Field::Src).may_hold(prefix, sets).then_some(())?;
        rule.values(Field::Src).iter().find_map(|source| match source {
            MatchValue::Address(AddressMatch::Set(set)) => {
                let entry = sets.get(set)?.overlap(prefix, sets)?;
                Some(format!(
                    "{prefix} is still in set {set}, by the {} entry {}, and rule {name} drops that set",
                    entry.layer, entry.prefix
                ))
            }
            MatchValue::Address(AddressMatch::Block(block)) => {
                let is_named = block.prefixes().any(|named| named.overlaps(prefix) && named.length() > 0);
                is_named.then(|| format!("{prefix} is still dropped by rule {name}, as part of {block}"))
            }
            _ => None,
        })
    };
    let prefixes = &prefixes[..prefixes.len().min(MAX_PREFIXES)];
    let pairs = by_source.cartesian_product(prefixes);
    pairs.filter_map(|(rule, &prefix)| warning(prefix, rule)).take(MAX_PREFIXES).collect()
}
