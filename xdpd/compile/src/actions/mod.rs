//! Writes what happens after a match: actions, their targets, limits and further checks.

pub mod admission;
pub mod buckets;
pub mod checks;
pub mod limits;

use bytemuck::Zeroable;
use foldhash::HashMap;
use itertools::Itertools;
use xdpd_abi::fields::Field;
use xdpd_abi::tables::{self as abi, Extras, GENEVE_PORT, GTP_U_PORT, Target};
use xdpd_policy::{
    Action, Forward, ForwardBalance, Over, Policy, PoolBalance, Rule, RuleOptions, Tunnels,
};

use crate::block::Block;
use crate::memory::NoRoom;
use crate::placement::Placement;
use buckets::key_of;
use limits::limit_record;

pub struct Actions<'a> {
    placement: &'a Placement,
    /// The target record of each pool and `forward:` target, and the record's offset.
    pub targets: HashMap<Action, (Target, u32)>,
    /// The offset of each pool's second target, for priority rules, which may use the reserve.
    with_priority: HashMap<Action, u32>,
}

impl<'a> Actions<'a> {
    pub fn new(
        block: &mut Block,
        policy: &Policy,
        placement: &'a Placement,
    ) -> Result<Self, NoRoom> {
        let (mut targets, mut with_priority) = (HashMap::default(), HashMap::default());
        let queues = admission::queues(policy, &placement.pools);
        for (position, (name, pool)) in (0..).zip(&policy.pools) {
            let cpus = placement.pools.get(name).map_or(&[][..], Vec::as_slice);
            let slot = placement.steering_slots.get(name).map_or(0, |&slot| slot as u16);
            let (balance, state, buckets) = match (pool.balance(), cpus.len()) {
                (_, 0) | (PoolBalance::Flow | PoolBalance::Source, 1) => {
                    (Target::SINGLE, 0, cpus.to_vec())
                }
                (PoolBalance::Flow, _) => (Target::FLOW, 0, buckets::assign_cpus(cpus)),
                (PoolBalance::Source, _) => (Target::SOURCE, 0, buckets::assign_cpus(cpus)),
                (PoolBalance::RoundRobin, _) => (Target::ROUND_ROBIN, position, cpus.to_vec()),
                (PoolBalance::Adaptive, _) => (Target::ADAPTIVE, slot, Vec::new()),
            };
            let mut target = target(block, balance, state, &buckets, &pool.tunnels())?;
            target.admission = admission::write(block, &queues, placement, name, true)?;
            with_priority.insert(Action::Cpu(name.clone()), block.push(&[target])?);
            target.admission = admission::write(block, &queues, placement, name, false)?;
            targets.insert(Action::Cpu(name.clone()), (target, block.push(&[target])?));
        }
        let mut broadcasts = 0;
        for (name, forward) in &policy.forwards {
            let devices = placement.forwards.get(name).map_or(&[][..], Vec::as_slice);
            let slots: Vec<u32> =
                devices.iter().map(|device| placement.device_slots[device]).collect();
            let is_broadcast = forward.balance() == ForwardBalance::Broadcast;
            broadcasts += u16::from(is_broadcast);
            let (balance, state, buckets) = match slots.len() {
                1.. if is_broadcast => (Target::BROADCAST, broadcasts - 1, slots),
                0 | 1 => (Target::SINGLE, 0, slots),
                _ => {
                    let keys: Vec<u64> = devices.iter().map(|device| key_of(device)).collect();
                    (Target::FLOW, 0, buckets::assign(&keys).map(|index| slots[index]).collect())
                }
            };
            let mut target = target(block, balance, state, &buckets, &forward.tunnels())?;
            if forward.rewrites() {
                target.rewrite = block.push(&[rewrite(forward)])?;
            }
            targets.insert(Action::Forward(name.clone()), (target, block.push(&[target])?));
        }
        Ok(Self { placement, targets, with_priority })
    }

    pub fn plain(&self, action: &Action) -> abi::Action {
        let target = match action {
            Action::Program(name) => {
                self.placement.program_slots.get(name).map_or(Target::NOWHERE.into(), |&slot| slot)
            }
            _ => self.targets.get(action).map_or(0, |&(_, offset)| offset),
        };
        let is_inspected = (*action == Action::Reject).into();
        abi::Action { kind: action.kind() as u8, is_inspected, target, ..Default::default() }
    }

    /// Builds the action of the policy's rule `index`. `checks` is the offset of any `Checks`.
    pub fn of_rule(
        &self,
        block: &mut Block,
        rule: &Rule,
        index: usize,
        checks: Option<u32>,
    ) -> Result<abi::Action, NoRoom> {
        // `checks::write` compiles `syncookies` and `log`.
        let RuleOptions { mark, priority, trickle, syncookies: _, log: _, comment: _ } =
            rule.options();
        let limits = (0..rule.limits.len()).map(|limit| limit_record(rule, limit)).collect_vec();
        let identities = limits.iter().fold(0, |all, limit| all ^ limit.identity);
        let limits_identity =
            if rule.bans() || rule.has_limit(Over::Challenge) { 0 } else { identities };
        let start =
            Extras { mark: mark.unwrap_or(0), checks: checks.unwrap_or(0), limits_identity };
        let extras: Vec<u64> =
            [bytemuck::cast_slice(&[start]), bytemuck::cast_slice(&limits)].concat();
        let has_extras = !limits.is_empty() || mark.is_some() || checks.is_some();
        let plain = self.plain(&rule.action);
        let reserved = priority.then(|| self.with_priority.get(&rule.action)).flatten();
        Ok(abi::Action {
            target: reserved.copied().unwrap_or(plain.target),
            priority: index as u16,
            slot: self.placement.rule_slots[index] as u16,
            is_inspected: u8::from(checks.is_some())
                * (abi::Action::INSPECTED
                    | (u8::from(checks::drops_strangers(rule)) * abi::Action::DROPS_STRANGERS)
                    | (u8::from(rule.has(Field::Payload)) * abi::Action::TESTS_START)
                    | (u8::from(*trickle) * abi::Action::TRICKLES)),
            // The inspection stage applies a limit that sheds.
            limit_count: if rule.has_limit(Over::Shed) { 0 } else { limits.len() as u8 },
            has_mark: mark.is_some().into(),
            extras: if has_extras { block.push(&extras)? } else { 0 },
            ..plain
        })
    }
}

fn target(
    block: &mut Block,
    balance: u16,
    state: u16,
    members: &[u32],
    tunnels: &Tunnels,
) -> Result<Target, NoRoom> {
    let mut buckets: Vec<u16> = members.iter().map(|&member| member as u16).collect();
    if buckets.is_empty() {
        buckets.push(Target::NOWHERE);
    }
    let (bucket_count, buckets) = (buckets.len() as u32, block.push(&buckets)?);
    let mut target = Target { balance, state, bucket_count, buckets, ..Target::zeroed() };
    if tunnels.on && target.is_hashed() {
        let mut bits = [0u8; 65536 / 8];
        for &port in tunnels.vxlan_ports.iter().chain(&[GENEVE_PORT.into(), GTP_U_PORT.into()]) {
            bits[port as usize / 8] |= 1 << (port % 8);
        }
        target.tunnel_ports = block.push(&bits)?;
    }
    Ok(target)
}

fn rewrite(forward: &Forward) -> abi::Rewrite {
    let macs = [forward.dst_mac, forward.src_mac];
    let tag = |id: u32| u32::from_ne_bytes((0x8100 << 16 | id).to_be_bytes());
    abi::Rewrite {
        keep: bytemuck::cast(macs.map(|mac| [if mac.is_some() { 0 } else { 0xFF_u8 }; 6])),
        new: bytemuck::cast(macs.map(|mac| mac.map_or([0; 6], |mac| mac.0))),
        pop_vlan: forward.pops_vlan().into(),
        push_vlan: forward.push_vlan.map_or(0, tag),
    }
}
