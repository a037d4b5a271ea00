//! Loads the observer with the captures' filters, as one rule for each tap.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use xdpd_abi::observe::TAPS;
use xdpd_abi::settings::Settings;
use xdpd_compile::Placement;
use xdpd_policy::error::Result;
use xdpd_policy::{Action, DeviceName, Interface, Match, Name, Policy, Rule, Sets};

use super::banks::RuleMap;
use super::binding::{Kernel, SetsHandle, Tables, build_sets};
use super::flows::Flows;
use super::loader::{Program, load_xdp};

#[derive(Clone)]
pub struct Filter {
    pub matches: Vec<Match>,
    /// Those that the matches name.
    pub sets: Sets,
}

/// `filters` are by tap, and `maps` those of the captures.
pub fn load_observer(
    kernel: &Kernel,
    filters: [Option<Filter>; TAPS],
    maps: &[(&str, BorrowedFd<'_>)],
) -> Result<Program> {
    let load = |settings: Settings, more: &[_]| {
        let contexts = kernel.dispatch.settings().contexts;
        let settings = Settings { contexts, only_looks: 1, ..settings };
        let maps = [maps, more, &[kernel.dispatch.programs()]].concat();
        load_xdp(&mut kernel.loader.object(&settings, &maps, &[])?, "xdpd_observe")
    };
    if filters.iter().all(Option::is_none) {
        let constants = RuleMap::without_rules(kernel.secret)?;
        let tables = constants.settings(Default::default());
        return load(Settings { tables, ..Settings::default() }, &[]);
    }
    let sets = build_sets(&filters.iter().flatten().flat_map(|it| it.sets.clone()).collect())?;
    let name = DeviceName::any();
    let rule = |filter: Option<Filter>| {
        Arc::new(Rule::new(Name::block(), filter.map_or(Vec::new(), |it| it.matches), Action::Pass))
    };
    let policy = Policy {
        interfaces: [(name.clone(), Interface { block: Some(false), ..Interface::default() })]
            .into(),
        rules: filters.map(rule).into(),
        ..Policy::default()
    };
    let (device_slots, rule_slots) = ([(name.clone(), 0)].into(), vec![0; TAPS]);
    let placement = Placement { device_slots, rule_slots, ..Placement::default() };
    let rules = xdpd_compile::CompiledRules::of(&policy, &placement, &sets.classes)?;
    let (tables, bank) = Tables::filled(kernel, &rules, SetsHandle::of(&sets), &[])?;
    let (offset, uses) = rules.interfaces[&name];
    let (flows, mut more) = (Flows::if_present(&kernel.flows), tables.maps());
    more.extend(flows.iter().map(|map| ("FLOWS", map.as_fd())));
    let filters = tables.rules.selector(&bank, offset).0;
    load(Settings { filters, ..tables.settings(kernel, uses) }, &more)
}
