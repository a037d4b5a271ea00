//! The table of maps: loading a program with an unbound map fails, and a new version of a counter
//! map still reports the counts in the old version's pins.

use std::fs;
use std::path::Path;

use aya::maps::{IterableMap, PerCpuArray, PerCpuValues};
use xdpd_abi::ledger::{OUTCOMES, RETIRED_SLOT};
use xdpd_abi::maps;
use xdpd_abi::settings::Settings;
use xdpd_dataplane::for_tests::{Bindings, Loader, RuleMap, load_classifier};
use xdpd_dataplane::{Ledger, PinDir};
use xdpd_lab::Lab;

use crate::rig::PINS;

#[also_on(linux_6_1)]
#[test]
fn a_program_that_can_reach_an_unbound_map_is_refused_with_its_name() {
    let _lab = Lab::enter();
    let pins = PinDir::open(Path::new(PINS)).unwrap();
    let (_ledger, loader) = (Ledger::open(&pins).unwrap(), Loader::new(&pins).unwrap());
    let rules = RuleMap::without_rules([1, 2, 3]).unwrap();
    let settings = Settings { tables: rules.settings(Default::default()), ..Settings::default() };
    let needed = [
        maps::FLOWS.untyped(),
        maps::SEQUENCES.untyped(),
        maps::RETURN_PATHS.untyped(),
        maps::ROUTE_CLASSES.untyped(),
    ];
    let load_without = |name: &str| {
        let mut bindings = Bindings::default();
        for &spec in needed.iter().filter(|spec| spec.name != name) {
            bindings.use_placeholder(spec);
        }
        load_classifier(&mut loader.object(&settings, &bindings).unwrap(), "xdpd_egress")
    };
    load_without("").unwrap();
    for spec in needed {
        let message = load_without(spec.name).unwrap_err().message;
        assert!(
            message.contains(&format!("the map {}, which is not bound", spec.name)),
            "{message}"
        );
    }
}

#[also_on(linux_6_1)]
#[test]
fn outcomes_of_the_first_version_are_added_and_retired_with_their_slot() {
    const SLOT: u32 = 5;
    let _lab = Lab::enter();
    let pins = PinDir::open(Path::new(PINS)).unwrap();
    fs::create_dir_all(pins.ledger()).unwrap();
    let cpus = aya::util::nr_cpus().unwrap();
    // Version 1 had 24 outcomes, each with a packet count and a byte count. `outcomes-256` is the
    // larger map that was added when `outcomes` ran out of slots.
    for (name, slots) in [("outcomes", 64), ("outcomes-256", 256)] {
        let mut old = PerCpuArray::<_, [u64; 48]>::create(slots, 0).unwrap();
        let counts = std::array::from_fn(|position| position as u64 + 1);
        old.set(SLOT, PerCpuValues::try_from(vec![counts; cpus]).unwrap(), 0).unwrap();
        old.map().pin(pins.ledger().join(name)).unwrap();
    }
    let ledger = Ledger::open(&pins).unwrap();
    let packets = |slot| ledger.outcomes.total(slot).unwrap().map(|traffic| traffic.packets);
    let expected: [u64; OUTCOMES] = std::array::from_fn(|counter| match counter {
        0..24 => 2 * cpus as u64 * (2 * counter as u64 + 1),
        _ => 0,
    });
    assert_eq!(packets(SLOT), expected);
    assert_eq!(pins.replaced_maps().unwrap(), [""; 0].map(Path::new));

    ledger.retire_device(SLOT).unwrap();
    assert_eq!([packets(SLOT), packets(RETIRED_SLOT)], [[0; OUTCOMES], expected]);
}
