//! Compiles a policy into the contents of one bank.

use std::collections::BTreeMap;
use std::iter::repeat;
use std::sync::LazyLock;

use itertools::Itertools;
use xdpd_abi::fields::Field;
use xdpd_abi::settings::Uses;
use xdpd_abi::tables::{
    self as abi, ACTIONS, CHUNK_RULES, Constants, Directory, MAX_BYTES, bit_slot,
};
use xdpd_policy::criteria::Criterion;
use xdpd_policy::error::{Result, error};
use xdpd_policy::{DeviceName, Policy, Rule};

use crate::actions::{Actions, checks};
use crate::block::Block;
use crate::matching::class_rows::ClassRows;
use crate::matching::rows::{RowWriter, RuleBits};
use crate::matching::{fields, order};
use crate::memory::NoRoom;
use crate::placement::{Placement, Router};
use crate::sets::classes::Classes;
use crate::uses;

pub fn constants(secret: [u64; 3]) -> Constants {
    let mut constants = Constants { zero: 0, secret, bit_positions: [0; 64] };
    for position in 0..64 {
        constants.bit_positions[bit_slot(1 << position)] = position;
    }
    constants
}

/// The offset of each interface's record, and the features that its programs need.
pub type Interfaces = BTreeMap<DeviceName, (u32, Uses)>;

pub struct CompiledRules {
    pub words: Vec<u32>,
    pub interfaces: Interfaces,
    /// What `interfaces` will be once the guard adds a rule. `None` unless it is waiting to do so.
    pub under_attack: Option<Interfaces>,
    pub class_rows: ClassRows,
}

impl CompiledRules {
    pub fn of(policy: &Policy, placement: &Placement, classes: &Classes) -> Result<Self> {
        lay_out(policy, placement, classes).map_err(|NoRoom| {
            let limit = MAX_BYTES >> 20;
            error!(Exhausted, "the rules need over {limit} MiB; move long address lists into sets")
        })
    }
}

fn lay_out(
    policy: &Policy,
    placement: &Placement,
    classes: &Classes,
) -> Result<CompiledRules, NoRoom> {
    let priorities = order::positions(&policy.rules);
    let rules = priorities.iter().map(|&priority| &*policy.rules[priority]).collect_vec();
    let places = rules.len().max(1).next_multiple_of(CHUNK_RULES);
    let block = Block::new(ACTIONS + places * size_of::<abi::Action>());
    let mut writer = RowWriter::new(block, rules.len());

    let actions = Actions::new(&mut writer.block, policy, placement)?;
    let (mut records, continuing) = (Vec::new(), policy.continue_rules());
    for (rule, &priority) in rules.iter().zip(&priorities) {
        let continued = continuing.binary_search(&priority).map_or(0, |number| 1 << number);
        let checks =
            rule.is_inspected().then(|| checks::write(&mut writer.block, rule, classes, continued));
        records.push(actions.of_rule(&mut writer.block, rule, priority, checks.transpose()?)?);
    }
    writer.block.write(ACTIONS, &in_lookup_order(records));
    let is_under_attack = policy.guard_rules() != 0;
    let (mut of_rules, idle_fields) = write_fields(&mut writer, &rules, is_under_attack)?;
    let class_rows = ClassRows::write(&mut writer, classes, &rules)?;
    of_rules.sets = class_rows.first_rows().map(|offset| (offset != 0).into());
    let first_priority =
        |chunk| priorities.get(chunk * CHUNK_RULES).map_or(0, |&priority| priority as u16);
    let directory = Directory {
        set_rows: class_rows.first_rows(),
        class_sets: class_rows.masks.unwrap_or(0).into(),
        idle_fields,
        chunk_priorities: std::array::from_fn(first_priority),
    };
    writer.block.write(0, &[directory]);

    writer.start(RuleBits::of(rules.iter().positions(|rule| rule.interfaces.is_empty())));
    let names_at = |position: usize| policy.interfaces_of(rules[position]).zip(repeat(position));
    let named = (0..rules.len()).flat_map(names_at).unique().into_group_map();
    let excludes_sets = policy.guard.sources("!").is_some_and(|src| src.criterion().goes_by_sets());
    let (mut interfaces, mut under_attack) = (BTreeMap::new(), BTreeMap::new());
    for ((name, interface), usage) in policy.interfaces.iter().zip(policy.usage().values()) {
        let own = || named.get(name).into_iter().flatten();
        own().for_each(|&position| writer.toggle(position));
        let row = writer.entry()?;
        own().for_each(|&position| writer.toggle(position));
        let [default, malformed, neighbors] =
            interface.actions().map(|(_, action)| actions.plain(action));
        let neighbors = writer.block.push(&[neighbors])?.into();
        let Router { index, mac, routing } =
            placement.routers.get(name).copied().unwrap_or_default();
        let (slot, mac) = (placement.device_slots[name], bytemuck::cast(mac.0));
        let record =
            abi::Interface { row, slot, index, mac, routing, default, malformed, neighbors };
        let offset = writer.block.push(&[record])?;
        let with_rules = uses::of(interface, usage, &actions, of_rules);
        let mut with_guard = uses::with_guard_features(with_rules);
        with_guard.sets[0] |= u32::from(excludes_sets && !is_under_attack);
        let uses = match (is_under_attack, usage.has_rules) {
            (true, _) => with_guard,
            (false, true) => with_rules,
            (false, false) => uses::of(interface, usage, &actions, Uses::default()),
        };
        interfaces.insert(name.clone(), (offset, uses));
        under_attack.insert(name.clone(), (offset, with_guard));
    }
    let is_waiting = policy.guard.enforces() && !is_under_attack;
    let under_attack = is_waiting.then_some(under_attack);
    Ok(CompiledRules { words: writer.block.words, interfaces, under_attack, class_rows })
}

/// Writes a table for each match field that some rule uses, and returns the feature flags for them
/// and a bit for each field that none uses.
fn write_fields(
    writer: &mut RowWriter,
    by_position: &[&Rule],
    is_under_attack: bool,
) -> Result<(Uses, u64), NoRoom> {
    let mut uses = Uses { rules: 1, many_rules: writer.shape.is_wide().into(), ..Uses::default() };
    for matcher in by_position.iter().flat_map(|rule| &rule.matches) {
        uses.fields[matcher.field() as usize] = (!matcher.field().is_deferred()).into();
        uses.fields[Field::Proto as usize] |= u32::from(matcher.criterion().goes_by_sets());
    }
    let unused = Field::ALL.into_iter().filter(|&field| uses.fields[field as usize] == 0);
    let idle_fields = unused.map(|field| 1 << field as u32).sum();
    if is_under_attack {
        uses = uses::with_guard_tables(uses);
    }
    for field in Field::ALL {
        if uses.fields[field as usize] != 0 {
            let criteria =
                by_position.iter().map(|rule| table_criterion(rule, field)).collect_vec();
            let tries = &mut uses.tries[field as usize];
            *tries = fields::compile(writer, field, &criteria, *tries != [0; 2])?.map(u32::from);
            uses.rare_fields |= u32::from(field.is_rare());
        }
    }
    Ok((uses, idle_fields))
}

/// Returns what a match field's table tests for a rule. A frame that is not IP is in no set, so it
/// would match `!@set`. Such a rule therefore also requires the frame to have some IP protocol.
fn table_criterion(rule: &Rule, field: Field) -> &Criterion {
    static ANY_PROTOCOL: LazyLock<Criterion> = LazyLock::new(|| Criterion::numbers([(0, 255)]));
    let goes_by_sets = || rule.matches.iter().any(|matcher| matcher.criterion().goes_by_sets());
    match rule.criterion(field) {
        Criterion::Anything if field == Field::Proto && goes_by_sets() => &ANY_PROTOCOL,
        given => given,
    }
}

/// Orders the actions as the program indexes them: by [`bit_slot`] for up to 64 rules, and
/// otherwise by position, with the last chunk padded so that it stays sorted by priority.
fn in_lookup_order(mut by_position: Vec<abi::Action>) -> Vec<abi::Action> {
    if by_position.len() > 64 {
        let filler = abi::Action { priority: u16::MAX, ..Default::default() };
        by_position.resize(by_position.len().next_multiple_of(CHUNK_RULES), filler);
        return by_position;
    }
    let mut by_slot = vec![abi::Action::default(); 64];
    for (position, action) in by_position.into_iter().enumerate() {
        by_slot[bit_slot(1 << position)] = action;
    }
    by_slot
}
