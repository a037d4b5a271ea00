//! Says what would happen to a frame, and why, by running it through the real program.

use std::collections::HashMap;

use itertools::Itertools;
use xdpd_abi::ledger::Outcome;
use xdpd_abi::observe::Record;
use xdpd_proto::v1::{Explanation, Fate};

use super::{address, rule_positions};
use crate::config::Config;
use crate::dataplane::{Rehearsal, Scene, Trial};
use crate::engine::{Handle, Snapshot};
use crate::error::{Result, bail};
use crate::host::Host;
use crate::policy::{Action, DeviceName, ForwardBalance, Name, PoolBalance, Rule, Time};
use crate::report::outcomes::{self, Detail};

const ETHERNET_HEADER: usize = 14;
const MOST_FRAME_BYTES: usize = 65_535;

pub struct Explainer {
    /// Absent where the interface is not in the policy.
    running: Option<Judge>,
    /// Present if a config is being tried.
    tried: Option<Option<Judge>>,
    frames: u64,
}

impl Explainer {
    /// Blocks.
    pub fn new(
        engine: &Handle,
        interface: &DeviceName,
        rx_queue: u16,
        config: Option<&Config>,
    ) -> Result<Self> {
        let now = engine.snapshot();
        let judge = |trial: Option<Trial>| {
            let policy = trial.as_ref().map_or(&now.policy, Trial::policy);
            let interface = &now.host.name_among(interface, policy.interfaces.keys());
            // Two policies are compared as if every limit had room.
            let scene = Scene {
                interface: interface.clone(),
                rx_queue,
                trial,
                with_limits: config.is_none(),
            };
            let rehearsal = engine.call_blocking(move |engine| engine.rehearse(&scene))?;
            Result::Ok(rehearsal.map(|rehearsal| Judge::new(rehearsal, interface, &now.host)))
        };
        let tried = config.map(|config| judge(Some(trial(config, &now)?))).transpose()?;
        let running = judge(None)?;
        if running.is_none() && tried.as_ref().is_none_or(Option::is_none) {
            bail!(
                NotFound,
                "{interface} is not in the policy; attach it, or name it in the config to try"
            );
        }
        Ok(Self { running, tried, frames: 0 })
    }

    pub fn explain(&mut self, frame: &[u8]) -> Result<Explanation> {
        self.frames += 1;
        if frame.len() > MOST_FRAME_BYTES {
            bail!(
                Invalid,
                "frame {} has over {MOST_FRAME_BYTES} bytes, which no NIC delivers",
                self.frames
            );
        }
        let detached =
            || Ok(Fate { action: "pass".into(), reason: "detached".into(), ..Fate::default() });
        let fate =
            |judge: &mut Option<Judge>| judge.as_mut().map_or_else(detached, |it| it.fate(frame));
        let (running, tried) =
            (fate(&mut self.running)?, self.tried.as_mut().map(fate).transpose()?);
        let outcome = |fate: &Fate| (fate.action.clone(), fate.cpu, fate.device.clone(), fate.mark);
        let differs = tried.as_ref().is_some_and(|tried| outcome(tried) != outcome(&running));
        let (fate, running) = (tried.or(Some(running.clone())), differs.then_some(running));
        Ok(Explanation { frame: self.frames, fate, running })
    }
}

fn trial(config: &Config, now: &Snapshot) -> Result<Trial> {
    let mut layers = now.state.layers.clone();
    layers.replace_file(&config.layers);
    now.host.use_names_of_file(&mut layers);
    layers.expire(Time::now());
    Trial::build(layers.resolve()?, &layers.sets, &now.host, &now.view)
}

/// One policy's view of an interface.
pub struct Judge {
    rehearsal: Rehearsal,
    interface: DeviceName,
    rules: HashMap<u32, usize>,
    /// The interfaces that a route may lead to, by index.
    routes: HashMap<u32, DeviceName>,
}

impl Judge {
    pub fn new(rehearsal: Rehearsal, interface: &DeviceName, host: &Host) -> Self {
        let indexed = |name: &DeviceName| Some((host.device(name)?.index, name.clone()));
        let routes = rehearsal.policy.interfaces.keys().filter_map(indexed).collect();
        Self {
            rules: rule_positions(&rehearsal.placement),
            rehearsal,
            interface: interface.clone(),
            routes,
        }
    }

    pub fn fate(&mut self, frame: &[u8]) -> Result<Fate> {
        let policy = self.rehearsal.policy.clone();
        let [default, malformed, neighbors] =
            policy.interfaces[&self.interface].actions().map(|it| it.1);
        if frame.len() < ETHERNET_HEADER {
            return Ok(Fate {
                action: malformed.to_string(),
                reason: "malformed".into(),
                ..Fate::default()
            });
        }
        let record = self.rehearsal.run(frame)?;
        let rule = self.rules.get(&record.rule).map(|&position| &*policy.rules[position]);
        let (action, reason) = match rule {
            _ if record.notes & Record::SPARED != 0 => (neighbors, "neighbors"),
            _ if record.notes & Record::MALFORMED != 0 => (malformed, "malformed"),
            Some(rule) => (&rule.action, "rule"),
            None => (default, "default"),
        };
        let mut fate = Fate { rule: rule.map(|rule| rule.name.to_string()), ..Fate::default() };
        let (outcome, _, detail) = outcomes::by_number(record.outcome);
        let leads_nowhere = *action == Action::Route && !self.routes.contains_key(&record.member);
        (fate.action, fate.reason) = match detail {
            Detail::Reason(_) | Detail::NoTarget(_) => ("drop".into(), detail.word().into()),
            Detail::Fallback(_) => ("pass".into(), detail.word().into()),
            _ if leads_nowhere => ("pass".into(), "fallback".into()),
            _ if *outcome == Outcome::Aborted => ("aborted".into(), reason.into()),
            _ => {
                self.name_target(&mut fate, action, record.member);
                (action.to_string(), reason.into())
            }
        };
        fate.mark =
            rule.and_then(|rule| rule.mark).filter(|_| reason == "rule" && fate.action != "drop");
        self.name_entry(&mut fate, &record, rule, *outcome == Outcome::DropBlock);
        Ok(fate)
    }

    fn name_target(&self, fate: &mut Fate, action: &Action, member: u32) {
        let Rehearsal { policy, placement, .. } = &self.rehearsal;
        match action {
            Action::Cpu(pool) if policy.pools[pool].balance() != PoolBalance::RoundRobin => {
                fate.cpu = Some(member)
            }
            Action::Forward(name) => {
                let is_broadcast = policy.forwards[name].balance() == ForwardBalance::Broadcast;
                let is_chosen = |device: &&DeviceName| {
                    if is_broadcast {
                        **device != self.interface
                    } else {
                        placement.device_slots[*device] == member
                    }
                };
                fate.device = Some(placement.forwards[name].iter().filter(is_chosen).join(","));
            }
            Action::Route => fate.device = self.routes.get(&member).map(ToString::to_string),
            _ => {}
        }
    }

    fn name_entry(&self, fate: &mut Fate, record: &Record, rule: Option<&Rule>, is_blocked: bool) {
        let block = Name::block();
        let sides =
            rule.into_iter().flat_map(|rule| [(&rule.src, record.src), (&rule.dst, record.dst)]);
        let named = sides.flat_map(|(matches, bits)| {
            matches.iter().filter_map(move |it| Some((it.set()?, bits)))
        });
        let found = is_blocked.then_some((&block, record.src)).into_iter().chain(named).find_map(
            |(name, bits)| {
                let (set, address) = (self.rehearsal.sets.get(name)?, address(record, bits)?);
                let entry = set.container(address).filter(|_| set.exclusion(address).is_none())?;
                Some((name.to_string(), entry.prefix.to_string()))
            },
        );
        (fate.set, fate.entry) = found.unzip();
    }
}
