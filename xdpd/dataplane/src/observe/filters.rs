//! Loads `xdpd_observe`, which copies packets. Each capture's filter is compiled as one rule.

use std::sync::Arc;

use xdpd_abi::observe::TAPS;
use xdpd_abi::settings::Settings;
use xdpd_compile::Placement;
use xdpd_policy::error::Result;
use xdpd_policy::{Action, DeviceName, Interface, Match, Name, Policy, Rule, Sets};

use crate::load::kernel::Kernel;
use crate::load::loader::{Program, load_xdp};
use crate::load::tables::Tables;
use crate::maps::bindings::Bindings;
use crate::resources::banks::RuleMap;
use crate::resources::flows::Flows;
use crate::resources::sets::{SetsHandle, build_sets};
use crate::resources::sources::Sources;

#[derive(Clone)]
pub struct Filter {
    pub matches: Vec<Match>,
    /// The sets that the matches refer to.
    pub sets: Sets,
}

/// `filters` has one item for each tap. `bind_captures` adds the maps that the captures share.
pub fn load_observer(
    kernel: &Kernel,
    filters: [Option<Filter>; TAPS],
    bind_captures: impl FnOnce(&mut Bindings),
) -> Result<Program> {
    let load = |settings: Settings, mut maps: Bindings| {
        let contexts = kernel.dispatch.settings().contexts;
        let settings = Settings { contexts, flows_read_only: 1, ..settings };
        bind_captures(&mut maps);
        kernel.dispatch.bind(&mut maps);
        load_xdp(&mut kernel.loader.object(&settings, &maps)?, "xdpd_observe")
    };
    if filters.iter().all(Option::is_none) {
        let constants = RuleMap::without_rules(kernel.secret)?;
        let tables = constants.settings(Default::default());
        return load(Settings { tables, ..Settings::default() }, Bindings::default());
    }
    let sets =
        build_sets(&filters.iter().flatten().flat_map(|filter| filter.sets.clone()).collect())?;
    let name = DeviceName::any();
    let rule = |filter: Option<Filter>| {
        let matches = filter.map_or(Vec::new(), |filter| filter.matches);
        Arc::new(Rule::new(Name::block(), matches, Action::Pass))
    };
    let interface = Interface { block: Some(false), ..Interface::default() };
    let policy = Policy {
        interfaces: [(name.clone(), interface)].into(),
        rules: filters.map(rule).into(),
        ..Policy::default()
    };
    let (device_slots, rule_slots) = ([(name.clone(), 0)].into(), vec![0; TAPS]);
    let placement = Placement { device_slots, rule_slots, ..Placement::default() };
    let rules = xdpd_compile::CompiledRules::of(&policy, &placement, &sets.classes)?;
    let (tables, bank) = Tables::filled(kernel, &rules, SetsHandle::of(&sets), &[])?;
    let (offset, uses) = rules.interfaces[&name];
    let mut maps = tables.bindings();
    Flows::bind_for_reading(&kernel.pins, &mut maps);
    Sources::bind_for_reading(&kernel.pins, &mut maps);
    let filters = tables.rules.selector(&bank, offset).0;
    load(Settings { filters, ..tables.settings(kernel, uses) }, maps)
}
