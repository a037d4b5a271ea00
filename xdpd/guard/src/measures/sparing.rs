//! Takes the addresses out of a measure that it could harm, or that it is not meant for.

use itertools::Itertools;
use xdpd_abi::fields::Field;
use xdpd_lists::Prefix;
use xdpd_policy::Networks;

use super::measure::{Measure, Remedy};
use crate::evidence::{ServiceKey, Services};

/// The most addresses and prefixes that one rule leaves out.
const MAX_SPARED: usize = 1024;

/// Returns the measure for those of a destination's addresses that it suits. `None` if that is none
/// of them, or too many would have to be left out.
pub fn for_suitable_addresses(
    measure: &Measure,
    destination: Prefix,
    networks: &Networks,
    services: &Services,
    now: u64,
) -> Option<Measure> {
    let protection = networks.protection(destination);
    let others = networks.inside(destination).filter(|(_, inner)| !inner.is_covered_by(protection));
    let mut spared = others.map(|(prefix, _)| prefix).take(MAX_SPARED + 1).collect_vec();
    // A SYN proof and a limit work without the server's answers. The other measures rely on them.
    let is_limit = matches!(measure.remedy, Remedy::Limit(_) | Remedy::Shed(_));
    if !is_limit && !measure.vector.is_syns() {
        spared.extend(services.paths.unseen_in(destination));
        // The senders of a service that answers nobody do not try again.
        let key =
            ServiceKey::at(destination, measure.vector).filter(|_| !destination.is_one_address());
        let silent = key
            .into_iter()
            .flat_map(|key| services.like(key))
            .filter(|(_, record)| !record.answers(now));
        spared.extend(silent.map(|(key, _)| key.address));
    }
    if spared.contains(&destination) || spared.len() > MAX_SPARED {
        return None;
    }
    let whole = measure.signature.clone().with(Field::Dst, [destination]);
    let signature = whole.without_values(Field::Dst, spared.into_iter().sorted().dedup());
    Some(Measure { signature, ..measure.clone() })
}
