//! Compiles the rules, and works out which parts of the program each interface needs.

use std::collections::BTreeMap;

use itertools::Itertools;
use xdpd_abi::settings::{InterfaceSettings, RuleSettings, Settings, Uses};
use xdpd_abi::tables::{
    self as abi, CHUNKS, Field, MAX_BYTES, TAIL_BYTES, Target, WideRow, bit_slot,
};

use super::actions::Actions;
use super::block::Block;
use super::rows::{RowWriter, RuleBits, Shape};
use super::sets::Classes;
use super::{NoRoom, Words, copy_in, fields, order};
use crate::error::{Result, error};
use crate::policy::criteria::{Criteria, criteria};
use crate::policy::{Action, DeviceName, Name, Policy};

/// Combinations of sets that edits may bring about before the rules have to be compiled again.
const SPARE_CLASSES: usize = 128;

/// Where the policy's names are on this host.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Placement {
    /// The CPUs and devices that can take packets now.
    pub pools: BTreeMap<Name, Vec<u32>>,
    pub forwards: BTreeMap<Name, Vec<DeviceName>>,
    pub device_slots: BTreeMap<DeviceName, u32>,
    pub steering_slots: BTreeMap<Name, u32>,
    /// In policy order.
    pub rule_slots: Vec<u32>,
}

pub struct Inputs<'a> {
    pub policy: &'a Policy,
    pub placement: &'a Placement,
    pub classes: &'a Classes,
    pub secret: [u64; 3],
    /// Whether the set `block` is to be looked at.
    pub blocks: bool,
}

pub struct RuleTables<W> {
    pub words: W,
    /// Complete but for what depends on the device, and the roots of the sets.
    pub settings: BTreeMap<DeviceName, Settings>,
    class_rows: ClassRows,
}

impl<W: Words> RuleTables<W> {
    /// `allocate` provides so many bytes.
    pub fn compile(inputs: &Inputs<'_>, allocate: impl FnOnce(usize) -> Result<W>) -> Result<Self> {
        let (block, mut settings, class_rows) = lay_out(inputs).map_err(|NoRoom| {
            let limit = MAX_BYTES >> 20;
            error!(Exhausted, "the rules need over {limit} MiB; move long address lists into sets")
        })?;
        let size = (block.words.len() * 4).next_power_of_two();
        settings.values_mut().for_each(|settings| settings.rules.offset_mask = size as u32 - 1);
        let words = allocate(size + TAIL_BYTES)?;
        copy_in(&words, &block.words);
        Ok(Self { words, settings, class_rows })
    }

    /// Writes the rows of the classes that have appeared since, in the room kept for them.
    pub fn cover(&mut self, classes: &Classes) -> Result<(), NoRoom> {
        let ClassRows { sides, shape, covered, capacity, next_chunk } = &mut self.class_rows;
        if !sides.is_empty() && classes.masks.len() > *capacity {
            return Err(NoRoom);
        }
        for (class, &mask) in classes.masks.iter().enumerate().skip(*covered) {
            for side in sides.iter() {
                let mut row = WideRow::default();
                shape.update(&mut row, &side.bits(mask), [true; CHUNKS], |chunk| {
                    copy_in(&self.words[*next_chunk / 4..], bytemuck::cast_slice(chunk));
                    *next_chunk += size_of_val(chunk);
                    Ok((*next_chunk - size_of_val(chunk)) as u32)
                })?;
                let offset = side.first_row as usize + class * shape.row_bytes();
                copy_in(&self.words[offset / 4..], shape.words_of(&row));
            }
        }
        *covered = classes.masks.len();
        Ok(())
    }
}

/// The rows that say which rules a combination of sets satisfies.
struct ClassRows {
    sides: Vec<Side>,
    shape: Shape,
    covered: usize,
    capacity: usize,
    next_chunk: usize,
}

/// The source or the destination.
struct Side {
    first_row: u32,
    /// The rules that name each set, by its bit.
    naming: BTreeMap<u32, RuleBits>,
}

impl Side {
    fn bits(&self, mask: u64) -> RuleBits {
        let mut bits = RuleBits::of([]);
        self.naming.iter().filter(|(bit, _)| mask >> **bit & 1 != 0).for_each(|it| bits.add(it.1));
        bits
    }
}

type Layout = (Block, BTreeMap<DeviceName, Settings>, ClassRows);

fn lay_out(inputs: &Inputs<'_>) -> Result<Layout, NoRoom> {
    let Inputs { policy, placement, classes, .. } = *inputs;
    let by_priority = policy.rules.iter().map(|rule| criteria(rule)).collect_vec();
    let priorities = order::positions(&by_priority);
    let by_position = priorities.iter().map(|&priority| &by_priority[priority]).collect_vec();

    let mut writer = RowWriter::new(Block::new(inputs.secret), priorities.len());
    let actions = Actions::new(&mut writer.block, policy, placement)?;
    let records: Vec<_> = (priorities.iter())
        .map(|&priority| actions.of_rule(&mut writer.block, &policy.rules[priority], priority))
        .try_collect()?;
    let firsts = records.iter().step_by(64).map(|action| action.priority).collect_vec();
    let mut rules = RuleSettings {
        words: writer.shape.words as u32,
        actions: writer.block.push(&as_looked_up(records))?,
        word_priorities: writer.block.push(&firsts)?,
        ..RuleSettings::default()
    };
    for field in Field::ALL {
        let criteria = by_position.iter().map(|rule| &rule[field as usize]).collect_vec();
        rules.fields[field as usize] = fields::compile(&mut writer, field, &criteria)?;
    }

    let mut sides = Vec::new();
    for (field, first_row) in
        [(Field::Src, &mut rules.source_set_rows), (Field::Dst, &mut rules.destination_set_rows)]
    {
        if let Some(side) = class_side(&mut writer, classes, field, &by_position)? {
            *first_row = side.first_row;
            sides.push(side);
        }
    }
    let spare_words = if writer.shape.chunks() > 0 { writer.shape.words } else { 0 };
    let class_rows = ClassRows {
        next_chunk: writer.block.reserve(sides.len() * SPARE_CLASSES * spare_words * 8)? as usize,
        sides,
        shape: writer.shape,
        covered: classes.masks.len(),
        capacity: classes.masks.len() + SPARE_CLASSES,
    };

    let mut settings = BTreeMap::new();
    for (name, interface) in &policy.interfaces {
        let applies = |&priority: &usize| policy.applies(&policy.rules[priority], name);
        writer.start(RuleBits::of(priorities.iter().positions(applies)));
        let row = writer.offset()?;
        let [default, malformed, neighbors] = interface.actions().map(|(_, action)| action);
        let mut record = |action| writer.block.push(&[actions.plain(action)]);
        let own = InterfaceSettings {
            slot: placement.device_slots[name],
            counters: placement.device_slots[name],
            default: record(default)?,
            malformed: record(malformed)?,
            neighbors: if *neighbors == Action::Drop { 0 } else { record(neighbors)? },
            row,
            ..InterfaceSettings::default()
        };
        let has_rules = policy.rules_on(name).next().is_some();
        let rules = if has_rules { rules } else { RuleSettings::default() };
        let blocks = inputs.blocks && interface.blocks();
        let uses = uses(policy, name, &actions, &rules, blocks);
        settings
            .insert(name.clone(), Settings { interface: own, uses, rules, ..Default::default() });
    }
    Ok((writer.block, settings, class_rows))
}

/// With one word of rules, the lowest bit of the match leads straight to its action.
fn as_looked_up(by_position: Vec<abi::Action>) -> Vec<abi::Action> {
    if by_position.len() > 64 {
        return by_position;
    }
    let mut by_slot = vec![abi::Action::default(); 64];
    for (position, action) in by_position.into_iter().enumerate() {
        by_slot[bit_slot(1 << position)] = action;
    }
    by_slot
}

fn class_side(
    writer: &mut RowWriter,
    classes: &Classes,
    field: Field,
    by_position: &[&Criteria],
) -> Result<Option<Side>, NoRoom> {
    let uses = by_position.iter().enumerate().flat_map(|(position, rule)| {
        rule[field as usize].sets().iter().map(move |name| (classes.bits[name], position))
    });
    let naming = uses.into_group_map().into_iter().map(|(bit, rules)| (bit, RuleBits::of(rules)));
    let mut side = Side { first_row: 0, naming: naming.collect() };
    if side.naming.is_empty() {
        return Ok(None);
    }
    let mut rows = Vec::new();
    for &mask in &classes.masks {
        writer.start(side.bits(mask));
        rows.push(writer.row()?);
    }
    side.first_row = writer.push_rows(&rows, SPARE_CLASSES)?;
    Ok(Some(side))
}

fn uses(
    policy: &Policy,
    interface: &DeviceName,
    actions: &Actions<'_>,
    rules: &RuleSettings,
    blocks: bool,
) -> Uses {
    let reachable = policy.actions_on(interface);
    let any = |wanted: &dyn Fn(&Action) -> bool| u32::from(reachable.iter().any(|it| wanted(it)));
    let any_target = |wanted: &dyn Fn(&Target) -> bool| {
        any(&|action| actions.targets.get(action).is_some_and(|(target, _)| wanted(target)))
    };
    let marks = u32::from(policy.rules_on(interface).any(|rule| rule.mark.is_some()));
    let limits = || policy.rules_on(interface).map(|rule| &rule.limits);
    let rare = &rules.fields[Field::FIRST_RARE as usize..];
    Uses {
        block: blocks.into(),
        source_sets: (blocks || rules.source_set_rows != 0).into(),
        rare_fields: rare.iter().any(|field| field.table != 0).into(),
        redirects: any(&Action::diverts) | marks,
        tx: any(&|action| *action == Action::Tx),
        cpu: any(&|action| matches!(action, Action::Cpu(_))),
        forward: any(&|action| matches!(action, Action::Forward(_))),
        broadcast: any_target(&|target| target.balance == Target::BROADCAST),
        rewrites: any_target(&|target| target.rewrite != 0),
        route: any(&|action| *action == Action::Route),
        xsk: any(&|action| *action == Action::Xsk),
        marks,
        hashing: any_target(&Target::is_hashed),
        tunnels: any_target(&|target| target.tunnel_ports != 0),
        adaptive: any_target(&|target| target.balance == Target::ADAPTIVE),
        round_robin: any_target(&|target| target.balance == Target::ROUND_ROBIN),
        limits: limits().map(Vec::len).max().unwrap_or(0) as u32,
        source_limits: limits().flatten().any(|limit| limit.source_prefixes().is_some()).into(),
    }
}
