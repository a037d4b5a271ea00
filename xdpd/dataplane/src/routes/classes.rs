//! Divides client addresses into classes whose members the kernel routes in the same way.
//!
//! The prefixes of all routing tables and rules are merged into one set. Two addresses with the
//! same longest match in that set also have the same longest match in each table.

use std::collections::BTreeMap;

use xdpd_abi::return_paths::route_class;
use xdpd_lists::{Family, Prefix};

use xdpd_host::destinations::Destination;

pub const MAX_PREFIXES: usize = xdpd_abi::return_paths::MAX_ROUTE_PREFIXES as usize;
/// For SYN cookies to learn each class's path, the kernel must answer one SYN a second per class.
/// So above this many, as in a full BGP table, the ordinary routes share one class per family.
const MAX_ORDINARY_PREFIXES: usize = 1024;

#[derive(Default)]
pub struct RouteClasses {
    ordinary: BTreeMap<Prefix, u64>,
    special: BTreeMap<Prefix, u64>,
    /// Whether the route can depend on more than the client's address, such as on a mark.
    is_per_connection: bool,
}

impl RouteClasses {
    /// Stops collecting just past the limit, which bounds memory for any number of routes.
    pub fn add(&mut self, destination: Destination) {
        let Destination { prefix, is_on_link, is_special, is_per_connection, hash } = destination;
        self.is_per_connection |= is_per_connection;
        let (classes, limit) = match is_on_link || is_special {
            true => (&mut self.special, MAX_PREFIXES),
            false => (&mut self.ordinary, MAX_ORDINARY_PREFIXES),
        };
        if classes.len() <= limit {
            let flags = if is_on_link { route_class::ON_LINK } else { 0 };
            merge(classes, prefix, hash & !route_class::FLAGS | flags);
        }
    }

    /// Returns each prefix with its class, or `None` if too many prefixes need their own class.
    pub fn finish(self) -> Option<BTreeMap<Prefix, u64>> {
        let Self { ordinary, special: mut classes, is_per_connection } = self;
        let has_all_routes = ordinary.len() <= MAX_ORDINARY_PREFIXES;
        if has_all_routes {
            ordinary.into_iter().for_each(|(prefix, class)| merge(&mut classes, prefix, class));
        } else {
            for family in Family::ALL {
                let hash = u64::from(family == Family::V6) << 63;
                merge(&mut classes, Prefix::everything(family), hash);
            }
        }
        if !has_all_routes || is_per_connection {
            classes.values_mut().for_each(|class| *class |= route_class::SAME_NEIGHBOR);
        }
        // Until the daemon has read a new route, SYN-ACKs that take it are recorded under the wrong
        // class. So mix a digest of all routes into every class: after any change, the old records
        // are no longer found.
        let digest = classes.values().fold(0, |sum: u64, class| sum.wrapping_add(*class));
        let salt = digest.rotate_left(32) & !route_class::FLAGS;
        classes.values_mut().for_each(|class| *class ^= salt);
        // A prefix inside an on-link subnet counts as on-link too, since SYN-ACKs may not use its
        // routing table. In sorted order, each prefix comes right before those that it covers.
        let mut subnet: Option<Prefix> = None;
        for (&prefix, class) in &mut classes {
            if subnet.is_some_and(|subnet| subnet.contains(prefix)) {
                *class |= route_class::ON_LINK;
            } else if *class & route_class::ON_LINK != 0 {
                subnet = Some(prefix);
            }
        }
        (classes.len() <= MAX_PREFIXES).then_some(classes)
    }
}

/// Mixes a route's hash and flags into its prefix's class, so a changed route changes the class.
fn merge(classes: &mut BTreeMap<Prefix, u64>, prefix: Prefix, class: u64) {
    let known = classes.entry(prefix).or_default();
    let flags = (*known | class) & route_class::FLAGS;
    *known = (*known & !route_class::FLAGS).wrapping_add(class & !route_class::FLAGS) | flags;
}

#[cfg(test)]
mod tests {
    use super::*;

    fn route(address: u32, length: u8, is_on_link: bool) -> Destination {
        let prefix = Prefix::from_bits(Family::V4, u128::from(address) << 96, length);
        let hash = u64::from(address) << 8;
        Destination { prefix, is_on_link, is_special: false, is_per_connection: false, hash }
    }

    fn flags(routes: impl IntoIterator<Item = Destination>) -> Option<Vec<u64>> {
        let mut classes = RouteClasses::default();
        routes.into_iter().for_each(|route| classes.add(route));
        Some(classes.finish()?.into_values().map(|class| class & route_class::FLAGS).collect())
    }

    #[test]
    fn a_prefix_inside_a_subnet_is_on_the_link_too() {
        let routes = [
            route(0, 0, false),
            route(0x0A00_0000, 8, true),
            route(0x0A01_0000, 16, false),
            route(0x0B00_0000, 8, false),
        ];
        assert_eq!(flags(routes), Some(vec![0, route_class::ON_LINK, route_class::ON_LINK, 0]));
    }

    #[test]
    fn a_new_route_changes_the_class_of_the_default_route() {
        let mut classes = [RouteClasses::default(), RouteClasses::default()];
        classes.iter_mut().for_each(|classes| classes.add(route(0, 0, false)));
        classes[1].add(route(0x0B00_0000, 8, false));
        let [before, after] = classes.map(|classes| classes.finish().unwrap().into_values().next());
        assert_ne!(before, after);
    }

    #[test]
    fn too_many_subnets_give_no_classes() {
        let subnets = (0..=MAX_PREFIXES as u32).map(|number| route(number << 8, 24, true));
        assert_eq!(flags(subnets), None);
    }
}
