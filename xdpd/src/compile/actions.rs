//! Writes actions, their targets and their limits.

use foldhash::HashMap;
use xdpd_abi::ledger::TICKS_PER_NANOSECOND;
use xdpd_abi::tables::{self as abi, Target};

use super::NoRoom;
use super::block::Block;
use super::buckets::{self, key_of};
use super::rules::Placement;
use crate::policy::{Action, Limit, Policy, PoolBalance, Rate, Rule};

pub struct Actions<'a> {
    placement: &'a Placement,
    /// The offset of each pool's and forward's target.
    targets: HashMap<Action, u32>,
    /// The way of balancing that each one came to.
    pub balances: HashMap<Action, u16>,
}

impl<'a> Actions<'a> {
    pub fn new(
        block: &mut Block,
        policy: &Policy,
        placement: &'a Placement,
    ) -> Result<Self, NoRoom> {
        let mut actions =
            Self { placement, targets: HashMap::default(), balances: HashMap::default() };
        for (turn, (name, pool)) in (0..).zip(&policy.pools) {
            let cpus = placement.pools.get(name).into_iter().flatten();
            let members = cpus.map(|&cpu| (key_of(&cpu.to_string()), cpu as u16)).collect();
            let balance = match pool.balance() {
                PoolBalance::Flow => Target::FLOW,
                PoolBalance::Source => Target::SOURCE,
                PoolBalance::RoundRobin => Target::ROUND_ROBIN,
            };
            actions.add_target(block, Action::Cpu(name.clone()), balance, turn, members)?;
        }
        for name in policy.forwards.keys() {
            let devices = placement.forwards.get(name).into_iter().flatten();
            let members =
                devices.map(|it| (key_of(it), placement.device_slots[it] as u16)).collect();
            actions.add_target(block, Action::Forward(name.clone()), Target::FLOW, 0, members)?;
        }
        Ok(actions)
    }

    /// Each member comes with the key that places it among the buckets.
    fn add_target(
        &mut self,
        block: &mut Block,
        action: Action,
        balance: u16,
        turn: u16,
        members: Vec<(u64, u16)>,
    ) -> Result<(), NoRoom> {
        let (keys, members): (Vec<u64>, Vec<u16>) = members.into_iter().unzip();
        let (balance, buckets) = match members.len() {
            0 => (Target::SINGLE, vec![Target::NOWHERE]),
            1 => (Target::SINGLE, members),
            _ if balance == Target::ROUND_ROBIN => (balance, members),
            _ => (balance, buckets::assign(&keys).map(|index| members[index]).collect()),
        };
        let target = Target {
            balance,
            turn,
            bucket_count: buckets.len() as u32,
            buckets: block.push(&buckets)?,
        };
        self.targets.insert(action.clone(), block.push(&[target])?);
        self.balances.insert(action, balance);
        Ok(())
    }

    pub fn plain(&self, action: &Action) -> abi::Action {
        let kind = match action {
            Action::Pass => abi::Action::PASS,
            Action::Drop => abi::Action::DROP,
            Action::Tx => abi::Action::TX,
            Action::Cpu(_) => abi::Action::CPU,
            Action::Forward(_) => abi::Action::FORWARD,
        };
        let target = self.targets.get(action).copied().unwrap_or(0);
        abi::Action { kind, target, ..Default::default() }
    }

    pub fn of_rule(
        &self,
        block: &mut Block,
        rule: &Rule,
        priority: usize,
    ) -> Result<abi::Action, NoRoom> {
        let limits: Vec<_> = rule.limits.iter().enumerate().map(|it| limit(rule, it)).collect();
        Ok(abi::Action {
            priority: priority as u16,
            slot: self.placement.rule_slots[priority] as u16,
            limit_count: limits.len() as u16,
            limits: if limits.is_empty() { 0 } else { block.push(&limits)? },
            ..self.plain(&rule.action)
        })
    }
}

fn limit(rule: &Rule, (position, limit): (usize, &Limit)) -> abi::Limit {
    let (units, seconds) = limit.rate.units_per_seconds();
    let ticks = u128::from(seconds * 1_000_000_000 * TICKS_PER_NANOSECOND);
    // Rounding the cost up keeps the rate from ever being exceeded.
    let cost = |shift: u32| (ticks << shift).div_ceil(units.into());
    let burst = u128::from(limit.burst());
    let (packet_cost, byte_cost, burst_cost) = match limit.rate {
        Rate::Packets { .. } => (cost(0), 0, cost(0) * burst),
        Rate::BitsPerSecond(_) => {
            let shift = abi::Limit::BYTE_COST_SHIFT;
            (0, cost(shift), (cost(shift) * burst) >> shift)
        }
    };
    let (prefix4, prefix6) = limit.source_prefixes().unwrap_or_default();
    let mask = |length: u32| !u128::MAX.checked_shr(length).unwrap_or(0);
    let (name, rate) = (&rule.name, limit.rate);
    abi::Limit {
        identity: key_of(&format!("{name} {position} {rate} {burst} {prefix4} {prefix6}")),
        packet_cost: packet_cost as u64,
        byte_cost: byte_cost as u64,
        burst: burst_cost as u64,
        per_source: limit.source_prefixes().is_some().into(),
        mask4: (mask(prefix4) >> 64) as u64,
        mask6: [(mask(prefix6) >> 64) as u64, mask(prefix6) as u64],
    }
}
