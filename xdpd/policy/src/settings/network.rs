//! Finds out which of the guard's networks a destination belongs to.

use std::collections::{BTreeMap, BTreeSet};

use xdpd_lists::{Family, Prefix};

use super::guard::{Guard, GuardMode, Network};
use crate::error::{Result, error};
use crate::values::prefixes::without;
use crate::{Name, Sets, Threshold};

pub const MAX_NETWORKS: usize = 4096;

/// Refuses a network without prefixes, and a prefix that two networks claim.
pub(crate) fn check_networks(guard: &Guard) -> Result<()> {
    let mut owners = BTreeMap::new();
    for (name, network) in guard.networks() {
        let refuse = |cause: String| {
            Err(error!(Invalid, "network {name}: {cause}").at(&["guard", "networks", name]))
        };
        if network.prefixes().is_empty() {
            return refuse("it has no prefixes; give some, like 192.0.2.0/24".into());
        }
        let sets = network.sets().map(|set| format!("@{set}"));
        for claim in network.listed_prefixes().map(|prefix| prefix.to_string()).chain(sets) {
            if let Some(other) = owners.insert(claim.clone(), name).filter(|&other| other != name) {
                return refuse(format!("network {other} has {claim} too; keep it in one of them"));
            }
        }
    }
    Ok(())
}

/// The guard's settings for some destinations, with the defaults filled in.
#[derive(Clone, Debug, PartialEq)]
pub struct Protection {
    /// `None` for the destinations that are in no network.
    pub network: Option<Name>,
    pub mode: GuardMode,
    pub threshold: Threshold,
    pub capacity: Option<Threshold>,
}

impl Protection {
    /// Whether an attack on a prefix with the settings `outer` includes these destinations in it.
    pub fn is_covered_by(&self, outer: &Self) -> bool {
        self.mode == outer.mode && !self.threshold.allows_more_than(&outer.threshold)
    }

    pub fn enforces(&self) -> bool {
        self.mode == GuardMode::Enforce
    }
}

/// Finds a destination's settings by its longest prefix.
#[derive(Debug)]
pub struct Networks {
    /// The first is for the destinations that are in no network.
    protections: Vec<Protection>,
    /// Sorted, each with its position in `protections`.
    prefixes: Vec<(Prefix, u16)>,
    lengths: BTreeSet<(Family, u8)>,
}

impl Networks {
    pub fn of(guard: &Guard, sets: &Sets) -> Self {
        let protection = |name: Option<&Name>, own: &Network| Protection {
            network: name.cloned(),
            mode: own.mode.unwrap_or(guard.mode()),
            threshold: own.threshold.clone().unwrap_or(guard.threshold()),
            capacity: own.capacity.clone().or(guard.capacity.clone()),
        };
        let mut protections = vec![protection(None, &Network::default())];
        let (mut prefixes, mut from_sets) = (Vec::new(), Vec::new());
        for (position, (name, network)) in (1..).zip(guard.networks()) {
            protections.push(protection(Some(name), network));
            prefixes.extend(network.listed_prefixes().map(|prefix| (prefix, position)));
            for set in network.sets().filter_map(|name| sets.get(name)) {
                let members =
                    set.entries().filter(|entry| set.exclusion(entry.prefix, sets).is_none());
                let parts = members.flat_map(|entry| without(&[entry.prefix], set.exclude()));
                from_sets.extend(parts.map(|prefix| (prefix, position)));
            }
        }
        // The sort is stable, so a prefix that is written out wins over the same one in a set.
        prefixes.append(&mut from_sets);
        prefixes.sort_by_key(|&(prefix, _)| prefix);
        prefixes.dedup_by_key(|&mut (prefix, _)| prefix);
        let lengths =
            prefixes.iter().map(|(prefix, _)| (prefix.family(), prefix.length())).collect();
        Self { protections, prefixes, lengths }
    }

    /// The settings of each network, after those for all other destinations.
    pub fn all(&self) -> &[Protection] {
        &self.protections
    }

    /// The settings for the destinations that are in no network.
    pub fn outside(&self) -> &Protection {
        &self.protections[0]
    }

    pub fn protection(&self, destination: Prefix) -> &Protection {
        &self.protections[self.longest(destination).map_or(0, |(_, position)| position.into())]
    }

    /// The longest of the networks' prefixes that contains all of `destination`.
    pub fn prefix_around(&self, destination: Prefix) -> Option<Prefix> {
        self.longest(destination).map(|(prefix, _)| prefix)
    }

    fn longest(&self, destination: Prefix) -> Option<(Prefix, u16)> {
        let family = destination.family();
        let lengths = self.lengths.range((family, 0)..=(family, destination.length()));
        lengths.rev().find_map(|&(_, length)| {
            let found =
                self.prefixes.binary_search_by_key(&destination.widened(length), |entry| entry.0);
            Some(self.prefixes[found.ok()?])
        })
    }

    /// The networks' prefixes that lie inside `region`, and are longer.
    pub fn inside(&self, region: Prefix) -> impl Iterator<Item = (Prefix, &Protection)> {
        let later = &self.prefixes[self.prefixes.partition_point(|entry| entry.0 <= region)..];
        let inside = later.iter().take_while(move |entry| region.contains(entry.0));
        inside.map(|&(prefix, position)| (prefix, &self.protections[usize::from(position)]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn guard(networks: &str) -> Guard {
        toml::from_str(&format!("mode = 'report'\n[networks]\n{networks}")).unwrap()
    }

    #[test]
    fn the_longest_prefix_decides_and_the_guard_gives_the_defaults() {
        let guard = guard(
            "all = { prefixes = ['192.0.2.0/24', '2001:db8::/32'], mode = 'enforce' }
             small = { prefixes = ['192.0.2.8/29'], threshold = '5/s' }",
        );
        let networks = Networks::of(&guard, &Sets::new());
        let found = ["192.0.2.9", "192.0.2.0/28", "2001:db8::1", "192.0.0.0/16"].map(|text| {
            let block: xdpd_lists::Block = text.parse().unwrap();
            let own = networks.protection(block.prefixes().next().unwrap());
            format!("{} {} {}", own.network.as_deref().unwrap_or("-"), own.mode, own.threshold)
        });
        let usual = "20000/s,100mbit";
        let all = format!("all enforce {usual}");
        assert_eq!(found, ["small report 5/s", &all, &all, &format!("- report {usual}")]);
    }

    #[test]
    fn a_prefix_belongs_to_one_network() {
        let twice = guard("a.prefixes = ['192.0.2.0/24']\nb.prefixes = ['192.0.2.7/24']");
        assert!(check_networks(&twice).unwrap_err().message.contains("network a has 192.0.2.0/24"));
        assert!(check_networks(&guard("a = {}")).unwrap_err().message.contains("no prefixes"));
    }
}
