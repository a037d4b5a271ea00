//! What the API says about the guard: its status, its services, and what it knows of one source.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use itertools::Itertools;
use xdpd_abi::fields::Field;
use xdpd_abi::sources::known::Entry;
use xdpd_dataplane::monotonic_nanoseconds;
use xdpd_guard::{DestinationStatus, ServiceKey, Volume};
use xdpd_lists::{Block, Family, Prefix};
use xdpd_policy::error::{Result, error};
use xdpd_policy::{DeviceName, Name, Network, Overlay, Proto, Rule, Time};
use xdpd_proto::v1::{
    self, GuardStatus, GuardedDestination, GuardedInterface, GuardedService, ListServicesResponse,
    NetworkTraffic,
};

use super::Guard;
use super::attack::Attack;
use super::host_facts::capacity_of;
use super::interfaces::Interfaces;
use crate::engine::Snapshot;
use crate::report::policy::ToApi;

/// `why` lists at most this many of the operator's rules, and as many of the guard's.
const MAX_NAMED_RULES: usize = 100;
/// The status names at most this many rules that the policy has no room for.
const MAX_LEFT_OUT: usize = 16;
const MAX_LISTED_SERVICES: usize = 10_000;

impl Guard {
    /// Returns the logged attacks that `since` and `dst` select, oldest first.
    pub fn log(&self, since: Option<Time>, dst: Option<Block>) -> Vec<v1::Attack> {
        let is_wanted = |attack: &&Attack| {
            since.is_none_or(|since| !attack.is_over || attack.last_seen_at >= since)
                && dst.is_none_or(|dst| {
                    attack
                        .address()
                        .is_some_and(|victim| dst.prefixes().any(|prefix| prefix.overlaps(victim)))
                })
        };
        self.interfaces.lock().logged().into_values().filter(is_wanted).map(Into::into).collect()
    }

    /// Blocks.
    pub fn report(&self, id: u64, with_packets: bool) -> Result<v1::AttackReport> {
        let attack = self.interfaces.lock().logged().get(&id).map(|&attack| attack.clone());
        let attack = attack.ok_or_else(|| {
            error!(NotFound, "the log has no attack {id}; `xdpctl guard log` lists them")
        })?;
        Ok(self.records.report(&attack, with_packets))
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
        let in_force: HashSet<_> =
            policy.rules[..policy.guard_rules()].iter().map(|rule| &rule.name).collect();
        // Another rule may have taken its name. That search is slow, so it comes last.
        let is_left_out = |rule: &&Arc<Rule>| {
            policy.guard.enforces()
                && !in_force.contains(&rule.name)
                && rule.interfaces.iter().all(|name| policy.is_guarded(name))
                && policy.rule_position(&rule.name).is_none()
        };
        let left_out = state.layers.guard.iter().filter(is_left_out).take(MAX_LEFT_OUT);
        let left_out = left_out.map(|rule| {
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
        let interface = |name| interface_status(&interfaces, name, snapshot);
        let network = |(name, network): (&Name, &Network)| {
            let defaults = Network {
                prefixes: None,
                mode: Some(policy.guard.mode()),
                threshold: Some(policy.guard.threshold()),
                capacity: policy.guard.capacity.clone(),
            };
            (name.to_string(), network.over(&defaults).to_api())
        };
        GuardStatus {
            settings: Some(policy.guard.to_api()),
            interfaces: policy.interfaces.keys().map(interface).collect(),
            networks: policy.guard.networks().iter().map(network).collect(),
            problems,
            known_sources,
        }
    }

    /// Lists the services at the addresses in `dst`, the busiest first. Blocks.
    pub fn services(&self, dst: Option<Block>) -> ListServicesResponse {
        let (census, sources) =
            (self.known_sources.census(), self.engine.snapshot().view.sources.clone());
        let known_clients = |key: &ServiceKey| {
            let tag = key.in_memory(&**sources.as_ref()?).tag();
            census.as_ref()?.by_service.get(tag as usize).copied()
        };
        let regions = dst
            .map_or(Family::ALL.map(Prefix::everything).into(), |dst| dst.prefixes().collect_vec());
        let (interfaces, now) = (self.interfaces.lock(), monotonic_nanoseconds());
        let all = interfaces.by_name.iter().cartesian_product(&regions).flat_map(
            |((name, own), &region)| {
                let services = own.watch.services();
                services.inside(region).map(move |(key, record)| (name, services, key, record))
            },
        );
        let all = all.collect_vec();
        let left_out = all.len().saturating_sub(MAX_LISTED_SERVICES) as u64;
        let busiest = all.into_iter().k_smallest_relaxed_by(MAX_LISTED_SERVICES, |a, b| {
            b.3.usual_rate().total_cmp(&a.3.usual_rate()).then(a.2.cmp(b.2))
        });
        let services = busiest.map(|(name, services, key, record)| GuardedService {
            interface: name.to_string(),
            address: key.address.to_string(),
            proto: Proto(key.proto).to_string(),
            port: key.port,
            usual_packets_per_second: record.usual_rate(),
            peak_packets_per_second: record.peak_rate,
            answers: record.answers(now),
            answers_unseen: services.are_answers_unseen(*key, now),
            known_clients: known_clients(key).unwrap_or(0).into(),
        });
        ListServicesResponse { services: services.collect(), left_out }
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
        let keys = || {
            let all = interfaces.by_name.values().flat_map(|own| own.watch.services().iter());
            all.map(|(key, _)| key)
        };
        let describe = |entry: &Entry| {
            let grade = entry.service_tag().map_or("proved".into(), |tag| {
                // Among many services, several have the same tag.
                let key = keys()
                    .filter(|key| key.in_memory(&**sources).tag() == tag)
                    .unique()
                    .exactly_one();
                key.map_or("seen at one service".into(), |key| {
                    format!("seen at {} {} port {}", key.address, Proto(key.proto), key.port)
                })
            });
            let age = Duration::from_nanos(entry.age(now).saturating_sub(1) << 30);
            format!("{grade}, last {} s ago", age.as_secs())
        };
        answer.known_as = entries
            .iter()
            .sorted_by_key(|entry| entry.service_tag().is_some())
            .map(describe)
            .collect();
        answer.known = Some(!entries.is_empty());
        let is_proved = entries.iter().any(|entry| entry.service_tag().is_none());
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
        answer.guard_rules =
            guard_rules.iter().filter(applies).take(MAX_NAMED_RULES).map(listing).collect();
    }
}

fn interface_status(
    all: &Interfaces,
    name: &DeviceName,
    Snapshot { policy, host, .. }: &Snapshot,
) -> GuardedInterface {
    let (own, networks, settings) =
        (all.by_name.get(name), &all.networks, &policy.interfaces[name]);
    let network_of = |address| networks.protection(address).network.as_deref().unwrap_or_default();
    let rates = own.into_iter().flat_map(|own| own.watch.rates());
    let by_network =
        rates.map(|(address, rate)| (network_of(address), rate)).into_grouping_map().sum();
    let network = |name: &str| {
        let rate = by_network.get(name).copied().unwrap_or_default();
        NetworkTraffic {
            name: name.into(),
            packets_per_second: rate.packets() as u64,
            bits_per_second: 8 * rate.bytes() as u64,
        }
    };
    let rate: Volume = by_network.values().copied().sum();
    let attacks = own.map_or(&[][..], |own| &own.attacks);
    let by_victim: HashMap<_, _> =
        attacks.iter().map(|attack| (attack.address(), attack)).collect();
    let destination = |status: DestinationStatus| GuardedDestination {
        address: status.address.to_string(),
        network: network_of(status.address).into(),
        state: if status.is_attacked { "attack" } else { "busy" }.into(),
        packets_per_second: status.rate.packets() as u64,
        bits_per_second: 8 * status.rate.bytes() as u64,
        attack: by_victim.get(&Some(status.address)).map(|&attack| attack.into()),
    };
    let guard_rules = policy.rules[..policy.guard_rules()].iter();
    let names = [""].into_iter().chain(policy.guard.networks().keys().map(|name| &**name));
    GuardedInterface {
        name: name.to_string(),
        guarded: settings.is_guarded(),
        packets_per_second: rate.passed_packets as u64,
        bits_per_second: 8 * rate.passed_bytes as u64,
        link_bits_per_second: own.map_or(0, |own| own.link_bits as u64),
        capacity_bits_per_second: capacity_of(name, settings, host).unwrap_or(0),
        calm_samples: own.map_or(0, |own| own.watch.services().examples() as u32),
        attacks: all.journal.counts.get(name).copied().unwrap_or(0),
        rules: guard_rules.filter(|rule| rule.interfaces.contains(name)).count() as u32,
        attack: attacks.first().map(Into::into),
        destinations: own
            .into_iter()
            .flat_map(|own| own.watch.destinations(networks))
            .map(destination)
            .collect(),
        networks: names.filter(|_| own.is_some()).map(network).collect(),
    }
}
