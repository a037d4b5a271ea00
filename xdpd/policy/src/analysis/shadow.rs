//! Finds rules that can never match, and rules that let traffic past a drop.

use std::sync::{Arc, LazyLock};

use itertools::Itertools;
use xdpd_abi::fields::{FIELDS, Field, Layer};
use xdpd_abi::inspection::State;

use crate::rule::criteria::{Criterion, Group};
use crate::{Interface, Policy, Proto, Rule, outlasts};

const ACK: u32 = 0x10;

/// A rule's criteria, indexed by field.
type Criteria<'a> = [&'a Criterion; FIELDS];

/// A rule's lowest and highest `src`, `dst`, `sport` and `dport`, which usually tell rules apart.
/// Checking these first keeps it quick to compare every pair of 16,384 rules.
#[derive(Clone, Copy)]
struct Bounds {
    min: [u32; 4],
    max: [u32; 4],
}

pub struct Comparison<'a> {
    policy: &'a Policy,
    criteria: Vec<Criteria<'a>>,
    bounds: Vec<Bounds>,
}

impl<'a> Comparison<'a> {
    pub fn of(policy: &'a Policy) -> Self {
        let criteria: Vec<_> = policy.rules.iter().map(|rule| with_implied(rule)).collect();
        Self { policy, bounds: criteria.iter().map(Bounds::of).collect(), criteria }
    }

    /// A warning for each rule that an earlier one hides.
    pub fn all_hidden(&self) -> impl Iterator<Item = String> {
        (0..self.policy.rules.len()).filter_map(|later| self.hidden(later))
    }

    /// Returns warnings if the rule just added at `new` is hidden, hides a later rule, or lets
    /// traffic past a drop or limit in the config file, whose rules start at `first_of_file`.
    pub fn about_new(&self, new: usize, first_of_file: usize) -> Vec<String> {
        if let Some(warning) = self.hidden(new) {
            return vec![warning];
        }
        let rule = &self.policy.rules[new];
        let about = |later: usize| {
            let other = &self.policy.rules[later];
            let bypasses = later >= first_of_file
                && rule.action.admits()
                && other.restricts()
                && self.overlap(new, later);
            if bypasses {
                let what = if other.limits.is_empty() { "drop" } else { "limit" };
                let past = format!("the file's {what} rule {}", other.name);
                return Some(format!("rule {} lets traffic past {past}", rule.name));
            }
            self.hides(new, later).then(|| self.warning(new, later))
        };
        (new + 1..self.policy.rules.len()).filter_map(about).collect()
    }

    /// Warns if a rule of the policy lets through what an interface's default would have dropped.
    pub fn past_default(&self, position: usize) -> Option<String> {
        let (policy, rule) = (self.policy, &self.policy.rules[position]);
        let closed = policy.interfaces.iter().filter(|(_, interface)| interface.drops_by_default());
        let names = closed.map(|(name, _)| name);
        let opened = names.filter(|name| policy.applies(rule, name)).take(8).join(", ");
        let opens = rule.action.admits()
            && !only_for_replies(rule)
            && !opened.is_empty()
            && self.hidden(position).is_none()
            && !(position + 1..self.policy.rules.len()).any(|later| self.hides(later, position));
        let ports =
            if !rule.has(Field::Dport) && rule.may_have_ports() { ", to every port" } else { "" };
        opens.then(|| {
            format!("rule {} lets traffic past default = \"drop\" on {opened}{ports}", rule.name)
        })
    }

    /// Applies [`Self::past_default`] to each rate-limiting rule that names no source and no port.
    /// Such a rule looks like a mere limit, yet opens every port to every source.
    pub fn all_open_limits(&self) -> impl Iterator<Item = String> {
        let is_open_limit = |rule: &Arc<Rule>| {
            !rule.limits.is_empty()
                && rule.may_have_ports()
                && rule.criterion(Field::Fragment).accepts(0)
                && [Field::Src, Field::Sport, Field::Dport].iter().all(|&field| !rule.has(field))
        };
        let positions = self.policy.rules.iter().positions(is_open_limit);
        positions.filter_map(|position| self.past_default(position))
    }

    pub fn all_stranded_cookies(&self) -> impl Iterator<Item = String> {
        (0..self.policy.rules.len()).filter_map(|position| self.stranded_cookies(position)).take(8)
    }

    /// Warns if a rule sends SYN cookies, but no rule admits the ACK that brings a cookie back.
    /// That ACK has no socket yet, so it is not `established`. The mistake shows only during a
    /// flood.
    pub fn stranded_cookies(&self, position: usize) -> Option<String> {
        let (policy, rule) = (self.policy, &self.policy.rules[position]);
        let takes_acks = |other: &Arc<Rule>| {
            other.action.admits()
                && other.criterion(Field::TcpFlags).accepts(ACK)
                && other.criterion(Field::State).accepts(State::Listening as u32)
                && other.field_in(Layer::Icmp).is_none()
                && [Field::Proto, Field::Dport]
                    .iter()
                    .all(|&field| other.criterion(field).overlaps(rule.criterion(field)))
        };
        let is_closed = |(name, interface): (_, &Interface)| {
            interface.drops_by_default() && policy.applies(rule, name)
        };
        let is_stranded = rule.syncookies
            && !takes_acks(rule)
            && policy.interfaces.iter().any(is_closed)
            && !policy.rules.iter().any(takes_acks);
        is_stranded.then(|| {
            let name = &rule.name;
            let fix = if rule.action.admits() {
                "take tcp_flags out of it"
            } else {
                "pass its port with a rule that has no tcp_flags"
            };
            format!(
                "rule {name} sends cookies, but no rule admits the ACK that brings one back; {fix}"
            )
        })
    }

    fn hidden(&self, later: usize) -> Option<String> {
        let inner = self.bounds[later];
        let mut candidates = self.bounds[..later].iter().enumerate();
        candidates
            .find(|(earlier, outer)| outer.contain(&inner) && self.hides(*earlier, later))
            .map(|(earlier, _)| self.warning(earlier, later))
    }

    fn warning(&self, earlier: usize, later: usize) -> String {
        let (earlier, later) = (&self.policy.rules[earlier], &self.policy.rules[later]);
        let until = match earlier.expires_at {
            Some(time) if outlasts(later.expires_at, Some(time)) => format!(" until {time}"),
            _ => String::new(),
        };
        format!(
            "rule {} is hidden{until}: rule {} comes first and matches all its packets",
            later.name, earlier.name
        )
    }

    fn hides(&self, earlier: usize, later: usize) -> bool {
        let (outer, inner) = (&self.policy.rules[earlier], &self.policy.rules[later]);
        let on_all_its_interfaces = outer.interfaces.is_empty()
            || !inner.interfaces.is_empty()
                && self.policy.interfaces_of(inner).all(|name| self.policy.applies(outer, name));
        !outer.action.continues()
            && on_all_its_interfaces
            && self.pairs(earlier, later).all(|(outer, inner)| outer.covers(inner))
    }

    fn overlap(&self, first: usize, second: usize) -> bool {
        let (one, other) = (&self.policy.rules[first], &self.policy.rules[second]);
        (one.interfaces.is_empty()
            || self.policy.interfaces_of(one).any(|name| self.policy.applies(other, name)))
            && self.pairs(first, second).all(|(one, other)| one.overlaps(other))
    }

    fn pairs(&self, first: usize, second: usize) -> impl Iterator<Item = (&Criterion, &Criterion)> {
        self.criteria[first].iter().copied().zip(self.criteria[second].iter().copied())
    }
}

fn only_for_replies(rule: &Rule) -> bool {
    let state = rule.criterion(Field::State);
    !state.accepts(State::Unknown as u32) && !state.accepts(State::Listening as u32)
}

/// Returns a rule's criteria, plus implied ones: ports imply a protocol, and a protocol implies IP.
fn with_implied(rule: &Rule) -> Criteria<'_> {
    static IMPLIED: LazyLock<[Criterion; 4]> = LazyLock::new(|| {
        let only =
            |protos: &[Proto]| Criterion::numbers(protos.iter().map(|proto| (proto.0, proto.0)));
        [
            only(&[Proto::TCP]),
            only(&[Proto::TCP, Proto::UDP, Proto::SCTP]),
            Criterion::numbers([(0, 255)]),
            Criterion::Addresses(Group::everything(), Group::default()),
        ]
    });
    let [tcp, with_ports, any_proto, any_address] = &*IMPLIED;
    let above_link = [Layer::Ip, Layer::Icmp, Layer::Data].map(|layer| (layer, any_proto));
    let mut implied = [(Layer::Tcp, tcp), (Layer::Ports, with_ports)].into_iter().chain(above_link);
    let mut all = [&Criterion::Anything; FIELDS];
    if let Some((_, proto)) = implied.find(|&(layer, _)| rule.field_in(layer).is_some()) {
        all[Field::Proto as usize] = proto;
        (all[Field::Src as usize], all[Field::Dst as usize]) = (any_address, any_address);
    }
    rule.matches
        .iter()
        .for_each(|condition| all[condition.field() as usize] = condition.criterion());
    all
}

impl Bounds {
    fn of(criteria: &Criteria<'_>) -> Self {
        // The top 32 bits keep addresses in order within a family, which is enough for containment.
        let digest = |bits: u128| (bits >> 96) as u32;
        let ends = [Field::Src, Field::Dst, Field::Sport, Field::Dport].map(|field| {
            let ends = match criteria[field as usize] {
                Criterion::Numbers(ranges) => {
                    ranges.first().zip(ranges.last()).map(|(a, z)| (a.0, z.1))
                }
                Criterion::Addresses(Group { prefixes, sets }, _) if sets.is_empty() => {
                    let min = prefixes.iter().map(|prefix| digest(prefix.bits())).min();
                    min.zip(prefixes.iter().map(|prefix| digest(prefix.last_bits())).max())
                }
                _ => None,
            };
            ends.unwrap_or((0, u32::MAX))
        });
        Self { min: ends.map(|ends| ends.0), max: ends.map(|ends| ends.1) }
    }

    fn contain(&self, inner: &Self) -> bool {
        (0..4).fold(true, |holds, i| {
            holds & (self.min[i] <= inner.min[i]) & (inner.max[i] <= self.max[i])
        })
    }
}
