//! Notices when a config names a missing interface, or stops filtering one that is attached.

use std::collections::HashMap;
use std::fmt;

use itertools::Itertools;
use xdpd_dataplane::View;
use xdpd_host::Host;
use xdpd_policy::error::{Error, Result, error};
use xdpd_policy::{DeviceName, Layers, Policy};

pub fn check_required(policy: &Policy, host: &Host) -> Result<()> {
    for (name, _) in policy.interfaces.iter().filter(|(_, interface)| interface.is_required()) {
        if let Some(cause) = host.absence(name, policy) {
            let cause = error!(Refused, "interface {name} is required, but {cause}");
            return Err(cause.at(&["interfaces", name, "required"]));
        }
    }
    Ok(())
}

/// Returns the attached interfaces that the new policy does not have under any of their names.
pub fn lost<'a>(
    (old, new): (&'a Policy, &Policy),
    view: &View,
    host: &Host,
) -> Vec<&'a DeviceName> {
    let is_kept =
        |name: &DeviceName| new.interfaces.keys().any(|other| host.is_same_device(other, name));
    let present = old.interfaces.keys().filter(|name| host.device(name).is_some());
    present.filter(|name| view.attached.contains_key(*name) && !is_kept(name)).collect()
}

pub fn loss_warnings(policies: (&Policy, &Policy), view: &View, host: &Host) -> Vec<String> {
    let lost = lost(policies, view, host).into_iter();
    lost.map(|name| format!("{name} is no longer filtered")).collect()
}

/// Refuses a config that replaces an existing device with a missing one, as when `eth0` becomes
/// `eht0`. This checks the list of interfaces, and each rule's list.
pub fn check_for_typos(before: &Layers, new_file: &Policy, host: &Host) -> Result<()> {
    let old_file = &before.file.policy;
    let is_in_force = |name: &&DeviceName| !before.runtime.detached.contains(*name);
    let old_names = old_file.interfaces.keys().filter(is_in_force).collect_vec();
    let new_names = new_file.interfaces.keys().collect_vec();
    let is_known = |name: &DeviceName| old_file.interfaces.contains_key(name);
    if let Some((lost, absent)) = swapped(&old_names, &new_names, is_known, host) {
        let cause = refusal(format_args!("leave {lost} unfiltered"), lost, absent);
        return Err(cause.at(&["interfaces", absent]));
    }
    let old_rules = old_file.rules.iter().filter(|rule| !rule.interfaces.is_empty());
    let old_rules: HashMap<_, _> = old_rules.map(|rule| (&rule.name, rule)).collect();
    for rule in &new_file.rules {
        let Some(old) = old_rules.get(&rule.name) else { continue };
        let [old_names, new_names] = [old, rule].map(|rule| rule.interfaces.iter().collect_vec());
        let is_known =
            |name: &DeviceName| old_names.contains(&name) || new_file.interfaces.contains_key(name);
        if let Some((lost, absent)) = swapped(&old_names, &new_names, is_known, host) {
            let cause = refusal(format_args!("take the rule off {lost}"), lost, absent);
            return Err(rule.blame("interfaces", cause));
        }
    }
    Ok(())
}

/// Returns a device that has left the list, and the unknown new name that most resembles its name.
fn swapped<'a>(
    old: &[&'a DeviceName],
    new: &[&'a DeviceName],
    is_known: impl Fn(&DeviceName) -> bool,
    host: &Host,
) -> Option<(&'a DeviceName, &'a DeviceName)> {
    let is_kept = |name: &DeviceName| new.iter().any(|other| host.is_same_device(other, name));
    let absent = new.iter().filter(|name| host.device(name).is_none() && !is_known(name));
    let lost = old.iter().filter(|name| host.device(name).is_some() && !is_kept(name));
    let pairs = absent.cartesian_product(lost).map(|(absent, lost)| (*lost, *absent));
    pairs.min_by_key(|(lost, absent)| strsim::damerau_levenshtein(lost, absent))
}

fn refusal(harm: fmt::Arguments<'_>, lost: &DeviceName, absent: &DeviceName) -> Error {
    error!(
        Refused,
        "this would {harm}, and there is no interface {absent}, so it looks like a typo; if it is \
         meant, add {absent} in one reload and remove {lost} in the next"
    )
}
