//! Merges the layers into one policy, and checks its references and its size.

use std::collections::BTreeMap;

use foldhash::{HashSet, HashSetExt};
use itertools::Itertools;
use xdpd_abi::ledger::STEERING_SLOTS;
use xdpd_abi::tables::{MAX_CONTINUE_RULES, MAX_POOLS, MAX_RULES, MAX_TESTED_RULES};
use xdpd_lists::{Family, MAX_ENTRIES, Prefix};

use crate::error::{Error, Result, bail, error};
use crate::settings::network::{MAX_NETWORKS, check_networks};
use crate::{
    Action, DeviceName, Entries, Layers, MAX_SETS, Mode, Name, Overlay, Oversight, Policy, Rule,
    Set,
};

const MAX_INTERFACES: usize = 256;
const MAX_FORWARDS: usize = 256;
const MAX_PROGRAMS: usize = 256;
/// The most rules of the guard that one packet can match: those for its address, and for the
/// prefixes around it.
const MAX_GUARD_MATCHES: usize = 64;
/// Single bans may exceed the entry limit by this many, so that huge lists leave room for bans.
const BAN_RESERVE: usize = 1 << 20;

/// A predicate that selects the rules that count against a capacity limit.
type Counts = fn(&Rule) -> bool;

/// A capacity limit, and how much of it is used.
pub struct Capacity {
    pub resource: &'static str,
    pub used: usize,
    pub limit: usize,
}

impl Layers {
    /// Merges the layers, and checks every reference between their parts.
    pub fn resolve(&self) -> Result<Policy> {
        let (file, runtime) = (&self.file.policy, &self.runtime.policy);
        let networks = merged(runtime.guard.networks(), file.guard.networks());
        let mut policy = Policy {
            interfaces: merged(&runtime.interfaces, &file.interfaces),
            pools: merged(&runtime.pools, &file.pools),
            forwards: merged(&runtime.forwards, &file.forwards),
            rules: runtime.rules.iter().chain(&file.rules).cloned().collect(),
            guard: runtime.guard.over(&file.guard).with_networks(networks),
            sflow: file.sflow.clone(),
            ..Policy::default()
        };
        for name in policy.guard.excluded_sets() {
            let blame = |cause: Error| cause.prefixed("guard: exclude").at(&["guard", "exclude"]);
            check_known("set", name, &self.sets).map_err(blame)?;
        }
        for (name, network) in policy.guard.networks() {
            let blame = |cause: Error| {
                cause
                    .prefixed(format_args!("network {name}"))
                    .at(&["guard", "networks", name, "prefixes"])
            };
            network
                .sets()
                .try_for_each(|set| check_known("set", set, &self.sets))
                .map_err(blame)?;
        }
        check_capacity("networks", policy.guard.networks().len(), MAX_NETWORKS)?;
        check_networks(&policy.guard)?;
        self.check_exclusions()?;
        self.check_capacities(&policy)?;
        for (name, pool) in &policy.pools {
            pool.validate().map_err(|cause| cause.within("pool", name))?;
        }
        for (name, forward) in &policy.forwards {
            forward.validate().map_err(|cause| cause.within("forward", name))?;
        }
        // A detached interface is checked too, so that it can always be attached again.
        for (name, interface) in &policy.interfaces {
            for (key, action) in interface.actions() {
                let checked = check_own_action(key, action).and(check_target(&policy, action));
                checked.map_err(|cause| cause.at(&[key]).within("interface", name))?;
            }
        }
        self.check_rules(&policy)?;
        check_capacity("programs", policy.programs().len(), MAX_PROGRAMS)?;
        generic_interfaces(&policy)
            .try_for_each(|name| policy.check_marks_in_generic_mode(name))?;
        self.add_fleet_rules(&mut policy);
        policy.interfaces.retain(|name, _| !self.runtime.detached.contains(name));
        self.add_guard_rules(&mut policy);
        Ok(policy)
    }

    /// Inserts the fleet's rules between the runtime rules and the file's. A rule that is invalid
    /// or has no room on this host is left out, so that it blocks no other rule or local change.
    fn add_fleet_rules(&self, policy: &mut Policy) {
        if self.fleet.is_empty() {
            return;
        }
        let kinds: [(Counts, usize); 3] = [
            (|_| true, MAX_RULES),
            (|rule| rule.action.continues(), MAX_CONTINUE_RULES),
            (Rule::is_tested, MAX_TESTED_RULES),
        ];
        let mut counts = kinds.map(|(is, _)| policy.rules.iter().filter(|rule| is(rule)).count());
        let taken: HashSet<&Name> = policy.rules.iter().map(|rule| &rule.name).collect();
        let (mut programs, mut fitting, mut left_out) = (policy.programs(), Vec::new(), Vec::new());
        let mut admit = |rule| {
            let rule: &Rule = rule;
            if taken.contains(&rule.name) {
                bail!(Exists, "rule {}: this host has a rule of that name", rule.name);
            }
            self.check_rule(policy, rule)?;
            for name in generic_interfaces(policy).filter(|name| policy.applies(rule, name)) {
                rule.check_mark_in_generic_mode(name)?;
            }
            let program = if let Action::Program(name) = &rule.action { Some(name) } else { None };
            if kinds.iter().zip(counts).any(|(&(is, max), count)| is(rule) && count >= max)
                || program
                    .is_some_and(|name| programs.len() >= MAX_PROGRAMS && !programs.contains(name))
            {
                bail!(Exhausted, "rule {}: this host has no room for it; remove some", rule.name);
            }
            programs.extend(program);
            kinds.iter().zip(&mut counts).for_each(|((is, _), count)| *count += is(rule) as usize);
            Ok(())
        };
        for rule in self.fleet.iter() {
            match admit(rule) {
                Ok(()) => fitting.push(rule.clone()),
                Err(cause) => left_out.push(cause.message),
            }
        }
        let position = self.runtime.policy.rules.len();
        policy.rules.splice(position..position, fitting);
        policy.left_out = left_out;
    }

    /// Puts the guard's rules first. A rule is left out if its name is taken or the policy is full,
    /// so that the guard never blocks a change.
    fn add_guard_rules(&self, policy: &mut Policy) {
        if !policy.guard.enforces() || self.guard.is_empty() {
            return;
        }
        // The inspection stage tries a bounded number of rules. Each of the guard's is for one
        // destination, so only a few of them can match a packet, however many there are.
        let count = |counts: Counts| policy.rules.iter().filter(|rule| counts(rule)).count();
        let tries_left = MAX_TESTED_RULES + MAX_CONTINUE_RULES
            - count(|rule| rule.is_tested() || rule.action.continues());
        let room = MAX_RULES - policy.rules.len();
        let room = if tries_left >= MAX_GUARD_MATCHES { room } else { room.min(tries_left) };
        let taken: HashSet<&Name> = policy.rules.iter().map(|rule| &rule.name).collect();
        let fitting = self.guard.iter().filter(|rule| {
            !taken.contains(&rule.name)
                && rule.interfaces.iter().all(|name| policy.is_guarded(name))
        });
        let rules = policy.guard.with_exclusions(fitting.take(room)).collect_vec();
        policy.rules.splice(..0, rules);
    }

    fn check_rules(&self, policy: &Policy) -> Result<()> {
        let mut seen = HashSet::with_capacity(policy.rules.len());
        let mut names = policy.rules.iter().map(|rule| &rule.name);
        if let Some(name) = names.find(|name| !seen.insert(*name)) {
            let advice = match self.runtime.policy.rule_position(name) {
                Some(_) => format!("rename the file's, or run `xdpctl rule del {name}`"),
                None => "rename one".to_owned(),
            };
            let cause = error!(Exists, "two rules are named {name}; {advice}");
            return Err(cause.at(&["rules", name, "name"]));
        }
        policy.rules.iter().try_for_each(|rule| self.check_rule(policy, rule))?;
        let continues = |rule: &Rule| rule.action.continues();
        check_count(policy, "with continue or challenge", continues, MAX_CONTINUE_RULES)?;
        let tested =
            "with state, known, payload or trickle, or with ! among both prefixes and sets";
        check_count(policy, tested, Rule::is_tested, MAX_TESTED_RULES)
    }

    fn check_rule(&self, policy: &Policy, rule: &Rule) -> Result<()> {
        check_target(policy, &rule.action).map_err(|cause| rule.blame("action", cause))?;
        for (field, name) in rule.sets() {
            check_known("set", name, &self.sets).map_err(|why| rule.blame(field.key(), why))?;
        }
        self.check_bans(rule).map_err(|cause| rule.blame("limit", cause))
    }

    fn check_exclusions(&self) -> Result<()> {
        let check = |other: &Name| {
            check_known("set", other, &self.sets)?;
            if !self.sets[other].exclude_sets().is_empty() {
                bail!(Invalid, "set {other} excludes a set itself; name one that does not");
            }
            Ok(())
        };
        self.sets.iter().try_for_each(|(name, set)| {
            let checked = set.exclude_sets().iter().try_for_each(check);
            checked.map_err(|cause| cause.prefixed("exclude").at(&["exclude"]).within("set", name))
        })
    }

    fn check_bans(&self, rule: &Rule) -> Result<()> {
        let Some(block) = self.sets.get(&Name::block()).and_then(|set| set.config.as_ref()) else {
            return Ok(());
        };
        for limit in rule.limits.iter().filter(|limit| limit.ban.is_some()) {
            for source in Family::ALL.map(|family| Prefix::from_bits(family, 0, family.width())) {
                let banned = block.widths.check(limit.around(source), Oversight::Trusted);
                banned.map_err(|cause| cause.prefixed("set block would refuse its bans"))?;
            }
        }
        Ok(())
    }

    pub fn capacities(&self, policy: &Policy) -> [Capacity; 9] {
        let entries: usize = self.sets.values().map(Set::len).sum();
        let bans =
            self.sets.get(&Name::block()).into_iter().flat_map(|block| block.runtime.values());
        let bans: usize = bans.map(Entries::singles_len).sum();
        let in_reserve = entries.saturating_sub(MAX_ENTRIES).min(bans).min(BAN_RESERVE);
        [
            ("rules", policy.rules.len(), MAX_RULES),
            ("sets", self.sets.len(), MAX_SETS),
            ("entries", entries - in_reserve, MAX_ENTRIES),
            ("ban_reserve", in_reserve, BAN_RESERVE),
            ("interfaces", policy.interfaces.len(), MAX_INTERFACES),
            ("pools", policy.pools.len(), MAX_POOLS),
            ("adaptive_pools", policy.adaptive_pools().count(), STEERING_SLOTS as usize / 2),
            ("forwards", policy.forwards.len(), MAX_FORWARDS),
            ("forward_devices", policy.forward_devices().len(), MAX_INTERFACES),
        ]
        .map(|(resource, used, limit)| Capacity { resource, used, limit })
    }

    pub fn check_capacities(&self, policy: &Policy) -> Result<()> {
        for Capacity { resource, used, limit } in self.capacities(policy) {
            check_capacity(resource, used, limit)?;
        }
        Ok(())
    }
}

fn generic_interfaces(policy: &Policy) -> impl Iterator<Item = &DeviceName> {
    let all = policy.interfaces.iter();
    all.filter(|(_, interface)| interface.mode() == Mode::Generic).map(|(name, _)| name)
}

fn merged<K: Ord + Clone, T: Overlay>(
    top: &BTreeMap<K, T>,
    base: &BTreeMap<K, T>,
) -> BTreeMap<K, T> {
    let mut all = base.clone();
    for (name, overrides) in top {
        let settings = all.entry(name.clone()).or_default();
        *settings = overrides.over(settings);
    }
    all
}

fn check_capacity(resource: &str, used: usize, limit: usize) -> Result<()> {
    if used > limit {
        let resource = resource.replace('_', " ");
        bail!(Exhausted, "that makes {used} {resource}, and the limit is {limit}; remove some");
    }
    Ok(())
}

fn check_count(policy: &Policy, kind: &str, counts: Counts, max: usize) -> Result<()> {
    let mut counted = policy.rules.iter().filter(|rule| counts(rule));
    let Some(rule) = counted.nth(max) else { return Ok(()) };
    Err(rule.blame("name", error!(Exhausted, "a policy may have {max} rules {kind}; remove some")))
}

fn check_own_action(key: &str, action: &Action) -> Result<()> {
    match action {
        Action::Continue | Action::Challenge => {
            bail!(Invalid, "{key} cannot be {action}, since no rule follows it")
        }
        Action::Reject if key != "default" => bail!(Invalid, "{key} cannot be reject; use drop"),
        _ => Ok(()),
    }
}

fn check_target(policy: &Policy, action: &Action) -> Result<()> {
    match action {
        Action::Cpu(name) => check_known("pool", name, &policy.pools),
        Action::Forward(name) => check_known("forward", name, &policy.forwards),
        Action::Pass
        | Action::Drop
        | Action::Reject
        | Action::Continue
        | Action::Challenge
        | Action::Tx
        | Action::Route
        | Action::Xsk
        | Action::Program(_) => Ok(()),
    }
}

pub fn check_known<T>(what: &str, name: &Name, known: &BTreeMap<Name, T>) -> Result<()> {
    if known.contains_key(name) {
        return Ok(());
    }
    let others = match known.len() {
        0 => String::new(),
        _ => format!(", or use one of: {}", known.keys().take(10).join(", ")),
    };
    bail!(NotFound, "there is no {what} {name}; create it{others}")
}
