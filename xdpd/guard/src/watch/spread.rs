//! Finds floods that are spread over a prefix, and tells them from floods at single addresses.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use xdpd_lists::Prefix;
use xdpd_policy::Networks;

use super::destination::Destinations;
use crate::SECOND;
use crate::evidence::{Evidence, Finding, Host, MIN_SAMPLES, Vector, Window, subnet_and_block};
use crate::packets::sample::{has_destinations, packets};
use crate::packets::{Sample, Volume};

/// A flood at fewer addresses than this is not spread.
const MIN_ADDRESSES: usize = 5;
/// It takes this many samples to tell how far a flood reaches.
const MIN_SPREAD_SAMPLES: usize = 24;
/// The attacked prefix holds at least this share of the flood. The rest may be scans.
const BULK: f64 = 0.96;
/// A flood in no more subnets than this is an attack on each, unless they are neighbours.
const FEW_SUBNETS: usize = 8;
/// When a flood begins, its first samples understate each address's rate. So it has to look spread
/// for this long.
const SETTLING_TIME: u64 = SECOND * 18 / 100;
/// The same if there are too few samples to tell whether each address is over its threshold.
const DOUBTFUL_TIME: u64 = 2 * SECOND;

/// What was found in one window.
#[derive(Default)]
pub struct Spread<'a> {
    /// For the prefixes that are attacked, or are about to be.
    pub findings: Vec<Finding<'a>>,
    /// The addresses whose flood is part of a spread one, and so is no attack by itself.
    pub addresses: BTreeSet<Prefix>,
    /// The regions that look flooded, but not for long enough yet.
    pub suspects: BTreeSet<Prefix>,
}

pub struct Search<'s, 'a, H> {
    pub window: &'s Window<'a, H>,
    pub networks: &'s Networks,
    pub destinations: &'s Destinations,
    /// Since when each region has looked flooded.
    pub suspected_since: &'s BTreeMap<Prefix, u64>,
}

/// A region's flood, without the addresses that stand out from it.
struct Flood<'a> {
    /// Each sample, with the position of its finding.
    samples: Vec<(&'a Sample, usize)>,
    findings: Vec<Finding<'a>>,
}

impl<'a> Flood<'a> {
    fn inside(&self, prefix: Prefix) -> impl Iterator<Item = (&'a Sample, &Finding<'a>)> {
        let inside = self
            .samples
            .iter()
            .filter(move |(sample, _)| sample.dst().is_some_and(|dst| prefix.contains(dst)));
        inside.map(|&(sample, finding)| (sample, &self.findings[finding]))
    }

    /// Each sample stands for an equal part of its finding's packets.
    fn rate<'f>(
        samples: impl Iterator<Item = (&'f Sample, &'f Finding<'f>)>,
        totals: &BTreeMap<Vector, f64>,
    ) -> Volume {
        samples
            .map(|(sample, finding)| {
                Volume::of(&[sample]) * (finding.rate.packets() / totals[&finding.vector])
            })
            .sum()
    }
}

impl<'a, H: Host> Search<'_, 'a, H> {
    /// Looks in the prefixes that are attacked already, then in each network, and then in each block.
    pub fn run(&self) -> Spread<'a> {
        let attacked = |address| {
            let mut around = self.destinations.around(address).filter(|own| own.is_attacked());
            around.next().map(|own| own.address)
        };
        let block = |address| subnet_and_block(address)[1];
        let network = |address| Some(self.networks.prefix_around(address)?.max(block(address)));
        let regions: [&dyn Fn(Prefix) -> Option<Prefix>; 3] =
            [&attacked, &network, &|address| Some(block(address))];
        let mut spread = Spread::default();
        for region_of in regions {
            let covers = |region: Prefix, address| {
                !region.is_one_address()
                    && self
                        .networks
                        .protection(address)
                        .is_covered_by(self.networks.protection(region))
            };
            let is_free = |address| {
                !self.destinations.is_attacked(address) && !spread.addresses.contains(&address)
            };
            let findings = self.window.findings_by_region(|address| {
                region_of(address).filter(|&region| is_free(address) && covers(region, address))
            });
            let widespread = findings
                .into_iter()
                .filter(|finding| has_destinations(&finding.flood, MIN_ADDRESSES));
            for (region, findings) in &widespread.chunk_by(|finding| finding.destination) {
                self.weigh_region(region, findings.collect(), &mut spread);
            }
        }
        spread
    }

    fn weigh_region(&self, region: Prefix, findings: Vec<Finding<'a>>, spread: &mut Spread<'a>) {
        let totals: BTreeMap<_, _> =
            findings.iter().map(|finding| (finding.vector, packets(&finding.flood))).collect();
        let numbered = findings.iter().enumerate().flat_map(|(number, finding)| {
            finding.flood.iter().map(move |&sample| (sample, number))
        });
        let mut by_address =
            numbered.filter_map(|entry| Some((entry.0.dst()?, entry))).into_group_map();
        let load_at = |address: Prefix, own: &[(&Sample, usize)]| {
            let rate = Flood::rate(
                own.iter().map(|&(sample, number)| (sample, &findings[number])),
                &totals,
            );
            rate.load(&self.networks.protection(address).threshold)
        };
        let mean = |all: f64| all / by_address.len() as f64;
        let mean_samples = mean(by_address.values().map(Vec::len).sum::<usize>() as f64);
        let mean_load = mean(by_address.iter().map(|(&address, own)| load_at(address, own)).sum());
        // One sample alone can put an address over a low threshold, which then says nothing.
        let patience = match (mean_load >= 0.9, mean_samples) {
            (true, 2.5..) => return,
            (true, 1.3..) => DOUBTFUL_TIME,
            _ => SETTLING_TIME,
        };
        let beyond_chance = mean_samples + 6.0 * mean_samples.sqrt() + 3.0;
        by_address.retain(|&address, own| {
            (own.len() as f64) < beyond_chance || load_at(address, own) < 1.0
        });
        let samples = by_address
            .into_iter()
            .sorted_by_key(|entry| entry.0)
            .flat_map(|entry| entry.1)
            .collect();
        let flood = Flood { samples, findings };
        let load = |prefix| {
            Flood::rate(flood.inside(prefix), &totals)
                .load(&self.networks.protection(prefix).threshold)
        };
        let is_attacked = self.destinations.is_attacked(region);
        let victims = match is_attacked {
            true => vec![region],
            false => {
                let addresses =
                    flood.samples.iter().filter_map(|(sample, _)| sample.dst()).collect_vec();
                let is_flooded = addresses.len() >= MIN_SPREAD_SAMPLES
                    && load(narrowest_around(&addresses, region)) >= 1.0;
                let parts = if is_flooded { flooded_parts(&addresses, region) } else { Vec::new() };
                parts.into_iter().filter(|part| !part.is_one_address()).collect()
            }
        };
        for victim in victims {
            if patience == SETTLING_TIME {
                spread
                    .addresses
                    .extend(flood.inside(victim).filter_map(|(sample, _)| sample.dst()));
            }
            spread.suspects.insert(region);
            let since = self.suspected_since.get(&region);
            if is_attacked && patience == SETTLING_TIME
                || since.is_some_and(|since| self.window.now - since >= patience)
            {
                spread.findings.extend(self.findings_at(victim, &flood, &totals));
            }
        }
    }

    /// A rule for a prefix's closed ports spares each port that is open at any of its addresses. So
    /// the flood at such a port is a vector of its own, even where the port is closed.
    fn findings_at(
        &self,
        victim: Prefix,
        flood: &Flood<'a>,
        totals: &BTreeMap<Vector, f64>,
    ) -> Vec<Finding<'a>> {
        let mut open = BTreeMap::<u32, BTreeSet<u32>>::new();
        let mut vector_of = |sample: &Sample, vector| {
            let Vector::ClosedPorts { proto } = vector else { return vector };
            let open = open.entry(proto).or_insert_with(|| {
                self.window.services.open_ports(victim, proto, self.window.now).collect()
            });
            let port = sample.packet.dport;
            if open.contains(&port) { Vector::Service { proto, port } } else { vector }
        };
        let keyed = flood
            .inside(victim)
            .map(|(sample, finding)| (vector_of(sample, finding.vector), (sample, finding)));
        let groups =
            keyed.into_group_map().into_iter().filter(|(_, group)| group.len() >= MIN_SAMPLES);
        let finding = |(vector, group): (Vector, Vec<(&'a Sample, &Finding<'a>)>)| {
            let counts = group.iter().counts_by(|(_, finding)| finding.evidence as u8);
            let commonest = group
                .iter()
                .map(|(_, finding)| finding.evidence)
                .max_by_key(|&evidence| counts[&(evidence as u8)]);
            Finding {
                destination: victim,
                vector,
                evidence: commonest.unwrap_or(Evidence::Refused),
                rate: Flood::rate(group.iter().copied(), totals),
                flood: group.iter().map(|&(sample, _)| sample).collect(),
                was_refused_aloud: false,
            }
        };
        groups.sorted_by_key(|group| group.0).map(finding).collect()
    }
}

/// The longest prefix in `region` that holds nearly all of the sorted `addresses`.
fn narrowest_around(addresses: &[Prefix], region: Prefix) -> Prefix {
    let middle = addresses[addresses.len() / 2];
    let holds_bulk = |prefix: &Prefix| {
        addresses.iter().filter(|&&address| prefix.contains(address)).count() as f64
            >= BULK * addresses.len() as f64
    };
    (region.length()..=middle.length())
        .map(|length| middle.widened(length))
        .take_while(holds_bulk)
        .last()
        .unwrap_or(region)
}

/// The prefixes that a flood at the sorted `addresses` is aimed at. A few subnets that are far
/// apart are attacked one by one, so that those in between are not touched.
fn flooded_parts(addresses: &[Prefix], region: Prefix) -> Vec<Prefix> {
    let whole = narrowest_around(addresses, region);
    let subnet_of = |address| subnet_and_block(address)[0];
    let subnets = addresses.chunk_by(|&one, &other| subnet_of(one) == subnet_of(other));
    let largest = subnets
        .filter(|own| own.len() >= MIN_SAMPLES)
        .k_largest_by_key(FEW_SUBNETS, |own| own.len())
        .collect_vec();
    let in_largest: usize = largest.iter().map(|own| own.len()).sum();
    let subnets_in_whole =
        1_usize << subnet_of(addresses[0]).length().saturating_sub(whole.length());
    if (in_largest as f64) < 0.9 * addresses.len() as f64 || subnets_in_whole < 2 * largest.len() {
        return vec![whole];
    }
    let part = |own: &[Prefix]| match own.len() < MIN_SPREAD_SAMPLES && own[0] != own[own.len() - 1]
    {
        true => subnet_of(own[0]).max(region),
        false => narrowest_around(own, subnet_of(own[0]).max(region)),
    };
    largest.into_iter().map(part).collect()
}

#[cfg(test)]
mod tests {
    use std::net::{IpAddr, Ipv4Addr};

    use super::*;

    fn parts(addresses: impl Iterator<Item = u32>) -> Vec<String> {
        let address = |offset| Prefix::from(IpAddr::from(Ipv4Addr::from(0x0A01_0000 + offset)));
        let addresses = addresses.map(address).sorted().collect_vec();
        flooded_parts(&addresses, address(0).widened(16))
            .iter()
            .map(Prefix::to_string)
            .sorted()
            .collect()
    }

    #[test]
    fn the_attacked_prefix_is_as_narrow_as_the_flood() {
        assert_eq!(parts((0x501..0x5FF).chain([7, 0x9000])), ["10.1.5.0/24"]);
        assert_eq!(parts(0x400..0x800), ["10.1.4.0/22"]);
        assert_eq!(parts((0..0x1_0000).step_by(97)), ["10.1.0.0/16"]);
        assert_eq!(parts((0x100..0x200).chain(0x8040..0x8080)), ["10.1.1.0/24", "10.1.128.64/26"]);
    }
}
