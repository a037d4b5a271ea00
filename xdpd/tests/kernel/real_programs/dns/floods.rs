//! Forged queries for random names, which NSD cannot tell from real ones.

use std::time::Duration;

use xdpd_lab::kernel_counter;

use super::messages::query;
use super::servers::{Nsd, Resolver};
use crate::real_programs::harness::flood::{Flood, datagram};
use crate::real_programs::harness::site::{Guard, OFF_THEN_ON, Site};

#[needs(host_tools, idle_cpus)]
#[test]
fn unbound_resolves_while_forged_queries_are_stopped() {
    const NAMES: usize = 100;
    for guard in OFF_THEN_ON {
        let site = Site::start(guard, "");
        let _nsd = Nsd::start(&site);
        let [known, stranger] = [1, 2].map(|number| Resolver::start(&site, number));
        assert_eq!(known.resolve(NAMES, Duration::from_secs(3)), NAMES);
        site.assert_untouched();

        let resolve = |resolver: &Resolver<'_>| {
            let before = kernel_counter("TcpPassiveOpens");
            let resolved = resolver.resolve(NAMES, Duration::from_secs(1));
            (resolved, kernel_counter("TcpPassiveOpens") - before)
        };
        let forged = |source| datagram(source, 53, query());
        let (flood, [known, stranger]) =
            Flood::during(&site, forged, || [&known, &stranger].map(resolve));
        for (who, (resolved, connections)) in [("known", known), ("new", stranger)] {
            println!(
                "{guard:?}: the {who} resolver got {resolved} of {NAMES} names, \
                 and made {connections} TCP connections"
            );
            assert_eq!(resolved, NAMES);
        }
        flood.assert_stopped_only_by(guard);
        assert_eq!(known.1, 0, "the known resolver was challenged");
        if guard == Guard::Enforce {
            site.assert_attack("198.18.0.1", "forged");
        }
    }
}
