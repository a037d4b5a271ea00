//! What the API says about the guard: its status, its services, and what it knows of one source.

use std::sync::Arc;
use std::time::Duration;

use itertools::Itertools;
use xdpd_abi::fields::Field;
use xdpd_abi::sources::known::Entry;
use xdpd_dataplane::monotonic_nanoseconds;
use xdpd_guard::ServiceKey;
use xdpd_lists::{Block, Prefix};
use xdpd_policy::{DeviceName, GuardMode, Proto, Rule};
use xdpd_proto::v1::{self, GuardStatus, GuardedDestination, GuardedInterface, GuardedService};

use super::Guard;
use crate::engine::Snapshot;
use crate::report::policy::ToApi;

/// `why` lists at most this many of the operator's rules.
const MAX_NAMED_RULES: usize = 100;

impl Guard {
    /// Returns the logged attacks, oldest first.
    pub fn log(&self) -> Vec<v1::Attack> {
        self.interfaces.lock().journal.attacks.iter().map(Into::into).collect()
    }

    pub fn attacks(&self) -> Vec<v1::Attack> {
        self.interfaces
            .lock()
            .by_name
            .values()
            .flat_map(|own| &own.attacks)
            .map(Into::into)
            .collect()
    }

    pub(super) fn problems(&self, Snapshot { state, policy, .. }: &Snapshot) -> Vec<String> {
        let is_left_out = |rule: &&Arc<Rule>| {
            policy.guard.mode() == GuardMode::Enforce
                && policy.rule_position(&rule.name).is_none()
                && rule.interfaces.iter().all(|name| policy.interfaces.contains_key(name))
        };
        let left_out = state.layers.guard.iter().filter(is_left_out).map(|rule| {
            format!("the policy has no room for the guard's rule {}; remove some rules", rule.name)
        });
        left_out.chain(self.interfaces.lock().refusal.clone()).collect()
    }

    /// What the guard works without: the webhook's latest event, or the list of sockets.
    pub(super) fn hindrances(&self, snapshot: &Snapshot) -> Vec<String> {
        let (interfaces, settings) = (self.interfaces.lock(), &snapshot.policy.guard);
        let webhook = interfaces.journal.webhooks.failure().filter(|_| settings.webhook.is_some());
        webhook
            .into_iter()
            .chain(interfaces.host_problem.clone().filter(|_| settings.is_on()))
            .collect()
    }

    pub fn status(&self, snapshot: &Snapshot) -> GuardStatus {
        let problems = [self.problems(snapshot), self.hindrances(snapshot)].concat();
        let known_sources = self.known_sources.census().map_or(0, |census| census.total);
        let (interfaces, policy) = (self.interfaces.lock(), &snapshot.policy);
        let interface = |name: &DeviceName| {
            let own = interfaces.by_name.get(name);
            let rate = own.map(|own| own.watch.rate()).unwrap_or_default();
            let attacks = own.map_or(&[][..], |own| &own.attacks);
            let destinations = own.map(|own| own.watch.destinations(&policy.guard.threshold()));
            let destination = |status: xdpd_guard::DestinationStatus| GuardedDestination {
                address: status.address.to_string(),
                state: if status.is_attacked { "attack" } else { "busy" }.into(),
                packets_per_second: status.rate.packets() as u64,
                bits_per_second: 8 * status.rate.bytes() as u64,
                attack: attacks
                    .iter()
                    .find(|attack| attack.address() == Some(status.address))
                    .map(Into::into),
            };
            let guard_rules = policy.rules[..policy.guard_rules()].iter();
            GuardedInterface {
                name: name.to_string(),
                packets_per_second: rate.passed_packets as u64,
                bits_per_second: 8 * rate.passed_bytes as u64,
                calm_samples: own.map_or(0, |own| own.watch.examples() as u32),
                attacks: interfaces.journal.counts.get(name).copied().unwrap_or(0),
                rules: guard_rules.filter(|rule| rule.interfaces.contains(name)).count() as u32,
                attack: attacks.first().map(Into::into),
                destinations: destinations.into_iter().flatten().map(destination).collect(),
            }
        };
        let interfaces = policy.interfaces.keys().map(interface).collect();
        GuardStatus { settings: Some(policy.guard.to_api()), interfaces, problems, known_sources }
    }

    /// Lists the services at the addresses in `dst`, the busiest first. Blocks.
    pub fn services(&self, dst: Option<Block>) -> Vec<GuardedService> {
        let (census, sources) =
            (self.known_sources.census(), self.engine.snapshot().view.sources.clone());
        let known_clients = |key: &ServiceKey| {
            let service = sources.as_ref()?.service_of(key.address, key.proto, key.port);
            census.as_ref()?.by_service.get(service.0 as usize).copied()
        };
        let is_wanted = |key: &ServiceKey| {
            dst.is_none_or(|dst| dst.prefixes().any(|prefix| prefix.contains(key.address)))
        };
        let (interfaces, now) = (self.interfaces.lock(), monotonic_nanoseconds());
        let all = interfaces.by_name.iter().flat_map(|(name, own)| {
            own.watch.services().filter(|(key, _)| is_wanted(key)).map(move |(key, record)| {
                GuardedService {
                    interface: name.to_string(),
                    address: key.address.to_string(),
                    proto: Proto(key.proto).to_string(),
                    port: key.port,
                    usual_packets_per_second: record.usual_rate(),
                    peak_packets_per_second: record.peak_rate,
                    answers: record.answers(now),
                    known_clients: known_clients(key).unwrap_or(0).into(),
                }
            })
        });
        all.sorted_by(|a, b| b.usual_packets_per_second.total_cmp(&a.usual_packets_per_second))
            .collect()
    }

    /// Adds whether an address is known, and the rules that name it, to the answer of `why`. Blocks.
    pub fn add_to_why(&self, address: Prefix, answer: &mut v1::WhyResponse) {
        let Snapshot { policy, state, view, .. } = &*self.engine.snapshot();
        let (guard_rules, others) = policy.rules.split_at(policy.guard_rules());
        let may_match = |rule: &Rule| {
            rule.on(Field::Src).map(|src| src.criterion().may_hold(address, &state.layers.sets))
        };
        let is_positive =
            |rule: &Rule| rule.values(Field::Src).iter().any(|value| value.plain() == value);
        let named = others.iter().filter(|rule| is_positive(rule) && may_match(rule) == Some(true));
        answer.rules = named.take(MAX_NAMED_RULES).map(|rule| rule.name.to_string()).collect();
        let Some(sources) = &view.sources else { return };
        let (entries, now) = (sources.entries_of(address), monotonic_nanoseconds());
        let interfaces = self.interfaces.lock();
        let keys =
            || interfaces.by_name.values().flat_map(|own| own.watch.services()).map(|(key, _)| key);
        let describe = |entry: &Entry| {
            let grade = entry.service().map_or("proved".into(), |service| {
                let key = keys()
                    .find(|key| sources.service_of(key.address, key.proto, key.port) == service);
                key.map_or("seen at one service".into(), |key| {
                    format!("seen at {} {} port {}", key.address, Proto(key.proto), key.port)
                })
            });
            let age = Duration::from_nanos(entry.age(now).saturating_sub(1) << 30);
            format!("{grade}, last {} s ago", age.as_secs())
        };
        answer.known_as =
            entries.iter().sorted_by_key(|entry| entry.service().is_some()).map(describe).collect();
        answer.known = Some(!entries.is_empty());
        let is_proved = entries.iter().any(|entry| entry.service().is_none());
        let applies = |rule: &&Arc<Rule>| {
            let is_same_family = |value: &xdpd_policy::MatchValue| {
                value.to_string().contains(':') == address.address().is_ipv6()
            };
            may_match(rule) != Some(false)
                && rule.values(Field::Dst).iter().all(is_same_family)
                && !(is_proved && rule.has(Field::Known))
        };
        let listing =
            |rule: &Arc<Rule>| format!("{}: {} {}", rule.name, rule.action, rule.text().listing());
        answer.guard_rules = guard_rules.iter().filter(applies).map(listing).collect();
    }
}
