//! The layers of the file, the fleet, the runtime and the guard, and the one policy that they make together.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use foldhash::{HashSet, HashSetExt};
use itertools::Itertools;
use xdpd_abi::ledger::STEERING_SLOTS;
use xdpd_abi::tables::{MAX_CONTINUE_RULES, MAX_POOLS, MAX_RULES, MAX_TESTED_RULES};
use xdpd_lists::{Family, MAX_ENTRIES, Prefix};

use crate::access::ApiConfig;
use crate::action::Action;
use crate::entries::Entries;
use crate::error::{Result, bail, error, one_line};
use crate::fleet::Fleet;
use crate::guard::GuardMode;
use crate::name::{DeviceName, Name};
use crate::policy::Policy;
use crate::rule::Rule;
use crate::set::{MAX_SETS, Set, Sets};
use crate::targets::{Mode, Overlay};
use crate::time::Time;
use crate::widths::Oversight;

const MAX_INTERFACES: usize = 256;
const MAX_FORWARDS: usize = 256;
pub(crate) const MAX_PROGRAMS: usize = 256;
/// Single bans may go this far beyond the limit on entries, so that no list can keep them out.
const BAN_RESERVE: usize = 1 << 20;

#[derive(Clone, Debug, Default)]
pub struct FileLayer {
    pub path: PathBuf,
    /// Where its relative paths start.
    pub base_dir: PathBuf,
    pub text: Arc<str>,
    /// The files that it includes, with their texts.
    pub drop_ins: Vec<(PathBuf, Arc<str>)>,
    /// Patterns of `include` whose folder was not there.
    pub missing: Vec<PathBuf>,
    pub policy: Policy,
    pub api: Option<ApiConfig>,
    pub fleet: Option<Fleet>,
}

impl FileLayer {
    /// The config file comes first.
    pub fn parts(&self) -> impl DoubleEndedIterator<Item = (&Path, &str)> {
        let drop_ins = self.drop_ins.iter().map(|(path, text)| (&**path, &**text));
        [(&*self.path, &*self.text)].into_iter().chain(drop_ins)
    }

    pub fn has_same_text(&self, other: &Self) -> bool {
        (&self.text, &self.drop_ins) == (&other.text, &other.drop_ins)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct RuntimeLayer {
    pub policy: Policy,
    /// Interfaces of the file that stay off until they are attached again.
    pub detached: BTreeSet<DeviceName>,
}

/// Cheap to clone.
#[derive(Clone, Debug)]
pub struct Layers {
    pub file: Arc<FileLayer>,
    pub runtime: Arc<RuntimeLayer>,
    /// The guard's rules, which come before all others while it enforces.
    pub guard: Arc<[Arc<Rule>]>,
    /// The fleet's rules, whether or not they fit this host.
    pub fleet: Arc<[Arc<Rule>]>,
    pub sets: Sets,
}

impl Default for Layers {
    fn default() -> Self {
        let sets = [(Name::block(), Set::default())].into();
        let (file, runtime, guard, fleet) = Default::default();
        Self { file, runtime, guard, fleet, sets }
    }
}

/// One of the limits, and how much of it is used.
pub struct Capacity {
    pub resource: &'static str,
    pub used: usize,
    pub limit: usize,
}

impl Layers {
    /// Takes the file's share of `other`, and keeps the runtime share.
    pub fn replace_file(&mut self, other: &Self) {
        self.file = other.file.clone();
        for name in other.sets.keys() {
            self.sets.entry(name.clone()).or_default();
        }
        for (name, set) in &mut self.sets {
            let new = other.sets.get(name).cloned().unwrap_or_default();
            set.drop_feeds_left_out_of(&new);
            (set.config, set.file) = (new.config, new.file);
        }
        self.drop_stale_sources();
    }

    /// Refuses a config that has lost a folder of drop-ins, or more of a list than `max_shrink`.
    pub fn check_losses(&self, before: &Self) -> Result<()> {
        for pattern in &self.file.missing {
            let folder = pattern.ancestors().find(|it| !xdpd_lists::is_glob(it)).unwrap_or(pattern);
            if before.file.drop_ins.iter().any(|(path, _)| path.starts_with(folder)) {
                let folder = one_line(&folder.display().to_string());
                bail!(
                    Refused,
                    "{folder} is gone, with its drop-ins; put it back, or take it out of include"
                );
            }
        }
        self.sets.iter().try_for_each(|(name, set)| {
            let old =
                before.sets.get(name).and_then(|it| Some((it.config.as_ref()?, it.file.len())));
            let Some((new, (old, count))) = set.config.as_ref().zip(old) else { return Ok(()) };
            let is_read_alike = (&new.files, &new.options) == (&old.files, &old.options);
            let most = new.max_shrink.filter(|_| is_read_alike && !new.files.is_empty());
            let checked = most.map_or(Ok(()), |it| it.check_shrink(count, set.file.len()));
            checked.map_err(|it| it.prefixed(format!("set {name}")))
        })
    }

    pub fn drop_unowned_sets(&mut self) {
        self.sets.retain(|name, set| name.is_block() || set.config.is_some() || set.in_runtime());
    }

    /// Whether [`Layers::resolve`] would give the same for both, going by identity alone.
    pub fn resolves_like(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.file, &other.file)
            && Arc::ptr_eq(&self.runtime, &other.runtime)
            && Arc::ptr_eq(&self.guard, &other.guard)
            && Arc::ptr_eq(&self.fleet, &other.fleet)
            && other.sets.keys().all(|name| self.sets.contains_key(name))
            // A rule of the fleet may have been waiting for a new set.
            && (self.fleet.is_empty() || self.sets.len() == other.sets.len())
    }

    /// Whether one table of sets would serve both.
    pub fn has_same_entries(&self, other: &Self) -> bool {
        let empty = Set::default();
        self.sets.keys().chain(other.sets.keys()).all(|name| {
            self.sets.get(name).unwrap_or(&empty).is_same(other.sets.get(name).unwrap_or(&empty))
        })
    }

    pub fn is_same(&self, other: &Self) -> bool {
        let has_same_holders = |(name, set): (&Name, &Set)| {
            other.sets.get(name).is_some_and(|it| it.runtime.keys().eq(set.runtime.keys()))
        };
        let same_file = |this: &FileLayer, other: &FileLayer| {
            this.has_same_text(other) && (&this.path, &this.policy) == (&other.path, &other.policy)
        };
        (Arc::ptr_eq(&self.file, &other.file) || same_file(&self.file, &other.file))
            && (Arc::ptr_eq(&self.runtime, &other.runtime) || self.runtime == other.runtime)
            && self.guard == other.guard
            && (Arc::ptr_eq(&self.fleet, &other.fleet) || self.fleet == other.fleet)
            && self.sets.len() == other.sets.len()
            && self.sets.iter().all(has_same_holders)
            && self.has_same_entries(other)
    }

    /// Merges the layers, and checks every reference between their parts.
    pub fn resolve(&self) -> Result<Policy> {
        let (file, runtime) = (&self.file.policy, &self.runtime.policy);
        let mut policy = Policy {
            interfaces: merged(&runtime.interfaces, &file.interfaces),
            pools: merged(&runtime.pools, &file.pools),
            forwards: merged(&runtime.forwards, &file.forwards),
            rules: runtime.rules.iter().chain(&file.rules).cloned().collect(),
            guard: runtime.guard.over(&file.guard),
            sflow: file.sflow.clone(),
            ..Policy::default()
        };
        for name in policy.guard.sets() {
            let blame = |cause: crate::error::Error| cause.prefixed("guard: exclude");
            check_known("set", name, &self.sets)
                .map_err(|it| blame(it).at(&["guard", "exclude"]))?;
        }
        self.check_exclusions()?;
        self.check_capacities(&policy)?;
        for (name, pool) in &policy.pools {
            let blame = |cause: crate::error::Error| cause.prefixed(format!("pool {name}"));
            pool.validate().map_err(|cause| blame(cause).at(&["pools", name]))?;
        }
        for (name, forward) in &policy.forwards {
            let blame = |cause: crate::error::Error| cause.prefixed(format!("forward {name}"));
            forward.validate().map_err(|cause| blame(cause).at(&["forwards", name]))?;
        }
        // A detached interface is checked too, so that it can always be attached again.
        for (name, interface) in &policy.interfaces {
            for (key, action) in interface.actions() {
                check_own_action(key, action).and(check_target(&policy, action)).map_err(
                    |cause| {
                        cause.prefixed(format!("interface {name}")).at(&["interfaces", name, key])
                    },
                )?;
            }
        }
        self.check_rules(&policy)?;
        check_capacity("programs", policy.programs().len(), MAX_PROGRAMS)?;
        for (name, _) in policy.interfaces.iter().filter(|(_, it)| it.mode() == Mode::Generic) {
            policy.check_marks_in_generic_mode(name)?;
        }
        self.add_fleet_rules(&mut policy);
        policy.interfaces.retain(|name, _| !self.runtime.detached.contains(name));
        self.add_guard_rules(&mut policy);
        Ok(policy)
    }

    /// They give way where a name is taken or there is no room, so that they never hold up a change.
    fn add_guard_rules(&self, policy: &mut Policy) {
        if policy.guard.mode() != GuardMode::Enforce || self.guard.is_empty() {
            return;
        }
        let count = |counts: fn(&Rule) -> bool| policy.rules.iter().filter(|it| counts(it)).count();
        let room = (MAX_RULES - policy.rules.len()).min(MAX_TESTED_RULES - count(Rule::is_tested));
        let mut continuing = count(|rule| rule.action == Action::Continue);
        let fitting = self.guard.iter().filter(|rule| {
            continuing += usize::from(rule.action == Action::Continue);
            (rule.action != Action::Continue || continuing <= MAX_CONTINUE_RULES)
                && policy.rule_position(&rule.name).is_none()
                && rule.interfaces.iter().all(|name| policy.interfaces.contains_key(name))
        });
        let rules = policy.guard.with_exclusions(fitting.take(room)).collect_vec();
        policy.rules.splice(..0, rules);
    }

    fn check_rules(&self, policy: &Policy) -> Result<()> {
        let mut seen = HashSet::with_capacity(policy.rules.len());
        if let Some(name) = policy.rules.iter().map(|rule| &rule.name).find(|it| !seen.insert(*it))
        {
            let advice = match self.runtime.policy.rule_position(name) {
                Some(_) => format!("rename the file's, or run `xdpctl rule del {name}`"),
                None => "rename one".to_owned(),
            };
            let cause = error!(Exists, "two rules are named {name}; {advice}");
            return Err(cause.at(&["rules", name, "name"]));
        }
        policy.rules.iter().try_for_each(|rule| self.check_rule(policy, rule))?;
        let continues = |rule: &Rule| rule.action == Action::Continue;
        check_count(policy, "with continue", continues, MAX_CONTINUE_RULES)?;
        let tested = "with state, with payload, or with ! among both prefixes and sets";
        check_count(policy, tested, Rule::is_tested, MAX_TESTED_RULES)
    }

    pub(crate) fn check_rule(&self, policy: &Policy, rule: &Rule) -> Result<()> {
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
            checked.map_err(|it| {
                it.prefixed(format!("set {name}: exclude")).at(&["sets", name, "exclude"])
            })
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
        let all = self.capacities(policy);
        all.iter().try_for_each(|it| check_capacity(it.resource, it.used, it.limit))
    }

    pub fn next_entry_deadline(&self) -> Option<Time> {
        self.sets.values().flat_map(Set::holders).filter_map(|(_, it)| it.next_deadline()).min()
    }

    pub fn next_rule_deadline(&self) -> Option<Time> {
        let local = [&self.file.policy, &self.runtime.policy].map(Policy::next_deadline);
        local.into_iter().chain(self.fleet.iter().map(|rule| rule.expires_at)).flatten().min()
    }

    pub fn expire(&mut self, now: Time) {
        self.expire_entries(now, usize::MAX);
        self.expire_rules(now);
    }

    /// Ends at most so many of those that are due, and returns how many.
    pub fn expire_entries(&mut self, now: Time, most: usize) -> usize {
        let all =
            self.sets.values_mut().flat_map(|set| set.runtime.values_mut().chain([&mut set.file]));
        all.fold(0, |ended, entries| ended + entries.expire(now, most - ended))
    }

    pub fn expire_rules(&mut self, now: Time) {
        let is_due = |policy: &Policy| policy.next_deadline().is_some_and(|time| time <= now);
        if is_due(&self.file.policy) {
            Arc::make_mut(&mut self.file).policy.expire(now);
        }
        if is_due(&self.runtime.policy) {
            Arc::make_mut(&mut self.runtime).policy.expire(now);
        }
        let lasts = |rule: &&Arc<Rule>| rule.expires_at.is_none_or(|time| time > now);
        if !self.fleet.iter().all(|rule| lasts(&rule)) {
            self.fleet = self.fleet.iter().filter(lasts).cloned().collect();
        }
    }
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

fn check_count(
    policy: &Policy,
    kind: &str,
    counts: impl Fn(&Rule) -> bool,
    most: usize,
) -> Result<()> {
    let Some(rule) = policy.rules.iter().filter(|rule| counts(rule)).nth(most) else {
        return Ok(());
    };
    Err(rule.blame("name", error!(Exhausted, "a policy may have {most} rules {kind}; remove some")))
}

fn check_own_action(key: &str, action: &Action) -> Result<()> {
    match action {
        Action::Continue => bail!(Invalid, "{key} cannot be continue, since no rule follows it"),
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
