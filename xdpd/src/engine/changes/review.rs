//! Checks a finished draft against the host, and adds the warnings that the operator should see.

use std::collections::BTreeMap;
use std::fmt::Display;

use itertools::Itertools;
use xdpd_dataplane::Attached;
use xdpd_lists::Prefix;
use xdpd_policy::error::{Result, error};
use xdpd_policy::{Comparison, Cpus, DeviceName, Interface, Layers, Mode, Name, Overlay, Policy};

use super::change::{Change, short_list};
use super::draft::Draft;
use super::lockout;
use super::request::MAX_WARNINGS;

/// Refuses the new parts of the policy that cannot work on this host. An existing part is accepted
/// even if its CPU or device has disappeared, so that it does not block other changes.
pub fn check_against_host(
    draft: &mut Draft<'_>,
    (old, new): (&Policy, &Policy),
    attached: &BTreeMap<DeviceName, Attached>,
) -> Result<()> {
    let host = draft.host;
    for (name, pool) in &new.pools {
        let is_new =
            |cpu: &&u32| old.pools.get(name).is_none_or(|was| !was.listed_cpus().contains(cpu));
        if let Some(cpu) = pool.listed_cpus().difference(&host.online_cpus).find(is_new) {
            let online = Cpus(host.online_cpus.clone());
            let cause =
                error!(Refused, "pool {name}: CPU {cpu} is not online; choose from {online}");
            return Err(cause.at(&["pools", name, "cpus"]));
        }
    }
    for (name, interface) in &new.interfaces {
        let is_generic = attached.get(name).map(|link| link.generic);
        let conflicts = matches!(
            (interface.mode(), is_generic),
            (Mode::Native, Some(true)) | (Mode::Generic, Some(false))
        );
        let was = old.interfaces.get(name);
        if conflicts
            && (was.is_none_or(|was| was.mode != interface.mode) || draft.required.contains(name))
        {
            let cause = error!(
                Refused,
                "switching {name} to {} mode would leave it unfiltered for a moment; \
                 run `xdpctl detach {name}` first",
                interface.mode()
            );
            return Err(cause.at(&["interfaces", name, "mode"]));
        }
        if is_generic == Some(true) && old.check_marks_in_generic_mode(name).is_ok() {
            new.check_marks_in_generic_mode(name)?;
        }
        if was.is_none() && host.device(name).is_some() {
            if let Some(cause) = host.twin(name, new) {
                return Err(error!(Refused, "{cause}").at(&["interfaces", name]));
            }
            draft.required.insert(name.clone());
        }
    }
    let known = old.forward_devices();
    for name in new.forward_devices().into_iter().filter(|name| !known.contains(name)) {
        match host.ethernet(name) {
            Err(cause) if host.device(name).is_some() => return Err(cause),
            Err(_) => draft.warn(format!("there is no device {name} yet to forward to")),
            Ok(_) => {}
        }
    }
    Ok(())
}

/// Refuses a policy that starts to use a set as an allow list before the set's first download.
pub fn check_allow_lists(old: (&Layers, &Policy), new: (&Layers, &Policy)) -> Result<()> {
    let unfetched = new.0.newly_unfetched_allow_lists(new.1, old.0, old.1);
    let Some(name) = unfetched.first() else { return Ok(()) };
    Err(error!(
        Refused,
        "set {name} has not been fetched yet, so those whom it should spare would be dropped; \
         fetch it with `xdpctl reload --set {name}` first"
    ))
}

pub fn add_warnings(draft: &mut Draft<'_>, changes: &[Change], (old, new): (&Policy, &Policy)) {
    let mut warnings = Vec::new();
    let added = changes.iter().filter_map(|change| match change {
        Change::AddRule { rule, .. } | Change::ReplaceRule { rule, .. } => {
            new.rule_position(&rule.name)
        }
        _ => None,
    });
    let added = added.collect_vec();
    let first_of_file = new.first_of_file();
    // A rule with a rate limit looks like a restriction, but lets traffic past a default of `drop`.
    // So warn when the default becomes `drop`, as well as when such a rule is added.
    let is_newly_closed = |(name, interface): (_, &Interface)| {
        interface.drops_by_default()
            && !old.interfaces.get(name).is_some_and(Interface::drops_by_default)
    };
    let closes = new.interfaces.iter().any(is_newly_closed);
    let limiting = (new.guard_rules()..first_of_file)
        .filter(|&index| closes && !new.rules[index].limits.is_empty());
    let to_check = added.iter().copied().chain(limiting).collect_vec();
    if !to_check.is_empty() {
        let rules = Comparison::of(new);
        let opening = to_check.iter().filter_map(|&position| rules.past_default(position));
        warnings.extend(opening.take(MAX_WARNINGS + 1));
        warnings.extend(added.iter().filter_map(|&position| rules.stranded_cookies(position)));
        let about = added.iter().flat_map(|&position| rules.about_new(position, first_of_file));
        warnings.extend(about.unique().take(MAX_WARNINGS + 1));
        for rule in added.iter().map(|&position| &new.rules[position]) {
            let is_known =
                |name: &str| new.interfaces.contains_key(name) || new.aliases.contains_key(name);
            for (_, name) in new.names_in(rule).filter(|named| !is_known(named.1)) {
                let cause = draft.host.absence(name, new).map(|cause| format!(": {cause}"));
                let cause = cause.unwrap_or_default();
                warnings.push(format!("rule {}: {name} is not attached{cause}", rule.name));
            }
        }
    }

    let attaches = new.interfaces.keys().any(|name| !old.interfaces.contains_key(name));
    for change in changes {
        match change {
            Change::AddEntries { set, prefixes, .. } => {
                let is_new = |subnet: Prefix| prefixes.iter().any(|prefix| prefix.contains(subnet));
                warnings.extend(own_subnets(draft, new, set, is_new));
            }
            Change::LoadSet { set, .. }
            | Change::Feed { set, .. }
            | Change::ReloadSet { set, .. } => {
                warnings.extend(own_subnets(draft, new, set, |_| true));
            }
            Change::RemoveEntries { set, prefixes, .. } if set.is_block() => {
                warnings.extend(lockout::still_dropped(prefixes, new, &draft.layers.sets));
            }
            Change::Reload(_) => {
                warnings.extend(overrides(&draft.layers));
                warnings.extend(draft.host.absences_in_rules(new));
            }
            _ => {}
        }
    }
    if attaches || changes.iter().any(Change::is_reload) {
        warnings.extend(all_own_subnets(draft, new));
    }
    draft.receipt.warnings.extend(warnings);
}

pub fn all_own_subnets(draft: &Draft<'_>, policy: &Policy) -> Vec<String> {
    draft.layers.sets.keys().flat_map(|set| own_subnets(draft, policy, set, |_| true)).collect()
}

/// Warns if a set covers the host's own subnets. Popular blocklists include private and link-local
/// ranges, so loading one can lock the operator out.
fn own_subnets(
    draft: &Draft<'_>,
    policy: &Policy,
    name: &Name,
    is_relevant: impl Fn(Prefix) -> bool,
) -> Option<String> {
    let set = draft.layers.sets.get(name)?;
    let devices = policy.interfaces.keys().filter_map(|name| draft.host.device(name));
    let subnets =
        devices.flat_map(|device| device.addresses.iter().map(move |address| (device, address.1)));
    let covered = subnets.filter_map(|(device, subnet)| {
        let counts = is_relevant(subnet) && set.exclusion(subnet, &draft.layers.sets).is_none();
        let entry = counts.then(|| set.container(subnet))??;
        Some(format!("{subnet} of {} (by {})", device.name, entry.prefix))
    });
    let covered = covered.collect_vec();
    (!covered.is_empty()).then(|| {
        let covered = short_list(&covered);
        format!(
            "set {name} covers this host's own {covered}; list that in exclude under [sets.{name}]"
        )
    })
}

/// Lists the settings of the config file that the runtime layer overrides.
fn overrides(layers: &Layers) -> Vec<String> {
    fn of<K: Ord + Display, T: Overlay>(
        what: &str,
        top: &BTreeMap<K, T>,
        file: &BTreeMap<K, T>,
    ) -> Vec<String> {
        let both = top.iter().filter(|(name, _)| file.contains_key(name));
        both.filter_map(|(name, settings)| line(&format!("{what} {name}"), settings)).collect()
    }
    fn line(what: &str, settings: &impl Overlay) -> Option<String> {
        let keys = settings.given().join(", ");
        (!keys.is_empty()).then(|| format!("{what}: the runtime layer overrides {keys}"))
    }
    let (runtime, file) = (&layers.runtime.policy, &layers.file.policy);
    let mut lines = of("interface", &runtime.interfaces, &file.interfaces);
    lines.extend(of("pool", &runtime.pools, &file.pools));
    lines.extend(of("forward", &runtime.forwards, &file.forwards));
    lines.extend(
        line("guard", &runtime.guard.without_networks()).filter(|_| !file.guard.is_unset()),
    );
    lines.extend(of("network", runtime.guard.networks(), file.guard.networks()));
    for name in layers.runtime.detached.iter().filter(|name| file.interfaces.contains_key(*name)) {
        lines.push(format!("interface {name} stays detached until `xdpctl attach {name}`"));
    }
    lines
}

/// Describes what a reload changes, one line per item.
pub fn differences(before: &Layers, after: &Layers) -> Vec<String> {
    fn of<K: Ord + Display, T>(
        what: &str,
        (old, new): (&BTreeMap<K, T>, &BTreeMap<K, T>),
        is_same: impl Fn(&T, &T) -> bool,
    ) -> Vec<String> {
        let names = old.keys().merge(new.keys()).dedup();
        let lines = names.filter_map(|name| match (old.get(name), new.get(name)) {
            (None, _) => Some(format!("{what} {name} is added")),
            (_, None) => Some(format!("{what} {name} is removed")),
            (Some(old), Some(new)) => {
                (!is_same(old, new)).then(|| format!("{what} {name} changes"))
            }
        });
        lines.collect()
    }
    let (old, new) = (&before.file.policy, &after.file.policy);
    let [old_rules, new_rules] = [old, new].map(|policy| {
        policy.rules.iter().map(|rule| (&rule.name, rule)).collect::<BTreeMap<_, _>>()
    });
    let mut lines = [
        of("interface", (&old.interfaces, &new.interfaces), PartialEq::eq),
        of("set", (&before.sets, &after.sets), |old, new| {
            old.is_same(new) && old.has_sources_like(new)
        }),
        of("pool", (&old.pools, &new.pools), PartialEq::eq),
        of("forward", (&old.forwards, &new.forwards), PartialEq::eq),
        of("network", (old.guard.networks(), new.guard.networks()), PartialEq::eq),
        of("rule", (&old_rules, &new_rules), PartialEq::eq),
    ]
    .concat();
    let [old_order, new_order] = [(old, &new_rules), (new, &old_rules)].map(|(policy, other)| {
        let names = policy.rules.iter().map(|rule| &rule.name);
        names.filter(|name| other.contains_key(name)).collect_vec()
    });
    lines.extend((old_order != new_order).then(|| "the order of the rules changes".to_owned()));
    lines.extend(
        (old.guard.without_networks() != new.guard.without_networks())
            .then(|| "[guard] changes".to_owned()),
    );
    lines.extend((old.sflow != new.sflow).then(|| "[sflow] changes".to_owned()));
    lines.extend((before.file.fleet != after.file.fleet).then(|| "[fleet] changes".to_owned()));
    lines.extend((before.file.api != after.file.api).then(|| "[api] changes".to_owned()));
    lines
}
