//! Says what would happen to a frame, and why, by running it through the real program.

use std::collections::HashMap;

use itertools::Itertools;
use xdpd_abi::context::{Context, Packet};
use xdpd_abi::fields::Field;
use xdpd_abi::inspection::State;
use xdpd_abi::outcomes::{Detail, Outcome};
use xdpd_dataplane::{Assumed, CompiledInterface, TestRun};
use xdpd_guard::address;
use xdpd_host::Host;
use xdpd_policy::error::{Result, bail};
use xdpd_policy::{Action, DeviceName, ForwardBalance, Mode, Name, PoolBalance, Rule, Time};
use xdpd_proto::v1::{Explanation, Fate};

use super::records::rule_positions;
use crate::config::Config;
use crate::engine::{Handle, Snapshot};

const ETHERNET_HEADER: usize = 14;
const MAX_FRAME_BYTES: usize = 65_535;

pub struct Explainer {
    /// `None` if the interface is not in the running policy.
    running: Option<Evaluator>,
    /// `Some` if there is a trial config, and `Some(None)` if that config lacks the interface.
    tried: Option<Option<Evaluator>>,
    frames: u64,
}

impl Explainer {
    /// Loads test programs for the running policy, and for `config` if given. Blocks.
    pub fn new(
        engine: &Handle,
        interface: &DeviceName,
        rx_queue: u16,
        config: Option<&Config>,
    ) -> Result<Self> {
        let snapshot = engine.snapshot();
        let evaluator = |compiled: Option<CompiledInterface>| {
            // When comparing two policies, ignore the rate limits.
            let run = compiled.map(|compiled| {
                TestRun::load(compiled, &snapshot.view, rx_queue, config.is_none())
            });
            Result::Ok(run.transpose()?.map(|run| Evaluator::new(run, &snapshot.host)))
        };
        let tried =
            config.map(|config| evaluator(trial(config, interface, &snapshot)?)).transpose()?;
        let running = evaluator(engine.compiled_interface(snapshot.interface_name(interface))?)?;
        if running.is_none() && tried.as_ref().is_none_or(Option::is_none) {
            bail!(
                NotFound,
                "{interface} is not in the policy; attach it, or name it in the config to try"
            );
        }
        Ok(Self { running, tried, frames: 0 })
    }

    pub fn explain(&mut self, frame: &[u8], assumed: Assumed) -> Result<Explanation> {
        self.frames += 1;
        if frame.len() > MAX_FRAME_BYTES {
            let number = self.frames;
            bail!(
                Invalid,
                "frame {number} has over {MAX_FRAME_BYTES} bytes, which no NIC delivers"
            );
        }
        let detached =
            || Ok(Fate { action: "pass".into(), reason: "detached".into(), ..Fate::default() });
        let fate = |evaluator: &mut Option<Evaluator>| {
            evaluator.as_mut().map_or_else(detached, |evaluator| evaluator.fate(frame, assumed))
        };
        let running = fate(&mut self.running)?;
        let tried = self.tried.as_mut().map(fate).transpose()?;
        let outcome = |fate: &Fate| (fate.action.clone(), fate.cpu, fate.device.clone(), fate.mark);
        let differs = tried.as_ref().is_some_and(|tried| outcome(tried) != outcome(&running));
        let (fate, running) = (tried.or(Some(running.clone())), differs.then_some(running));
        Ok(Explanation { frame: self.frames, fate, running })
    }
}

fn trial(
    config: &Config,
    interface: &DeviceName,
    snapshot: &Snapshot,
) -> Result<Option<CompiledInterface>> {
    let Snapshot { state, host, view, .. } = snapshot;
    let mut layers = state.layers.clone();
    layers.replace_file(&config.layers);
    host.use_names_of_file(&mut layers);
    layers.expire(Time::now());
    CompiledInterface::from_policy(layers.resolve()?, &layers.sets, interface, host, view)
}

/// Runs frames through one policy as if they had arrived on one interface.
pub struct Evaluator {
    run: TestRun,
    rules: HashMap<u32, usize>,
    continue_rules: Vec<usize>,
    /// The interfaces that the `route` action may send to, by device index.
    routes: HashMap<u32, DeviceName>,
}

impl Evaluator {
    pub fn new(run: TestRun, host: &Host) -> Self {
        let CompiledInterface { policy, interface, .. } = &run.compiled;
        let is_generic = policy.interfaces[interface].mode() == Mode::Generic
            || host.device(interface).is_some_and(|device| device.program_is_generic);
        let indexed = |name: &DeviceName| {
            let egress =
                host.device(name).filter(|device| is_generic || host.is_route_egress(device));
            Some((egress?.index, name.clone()))
        };
        let routes = policy.interfaces.keys().filter_map(indexed).collect();
        let rules = rule_positions(&run.compiled.placement);
        Self { rules, continue_rules: policy.continue_rules(), run, routes }
    }

    /// Returns what happens to a frame.
    pub fn fate(&mut self, frame: &[u8], assumed: Assumed) -> Result<Fate> {
        let policy = self.run.compiled.policy.clone();
        let [default, malformed, neighbors] =
            policy.interfaces[&self.run.compiled.interface].actions().map(|named| named.1);
        if frame.len() < ETHERNET_HEADER {
            let action = malformed.to_string();
            return Ok(Fate { action, reason: "malformed".into(), ..Fate::default() });
        }
        let Context { trace, packet, .. } = self.run.run(frame, assumed)?;
        let rule = self.rules.get(&trace.rule).map(|&position| &*policy.rules[position]);
        let (action, reason) = match rule {
            _ if trace.spared != 0 => (neighbors, "neighbors"),
            _ if packet.traits & Packet::MALFORMED != 0 => (malformed, "malformed"),
            Some(rule) => (&rule.action, "rule"),
            None => (default, "default"),
        };
        let passed =
            (0..).zip(&self.continue_rules).filter(|(bit, _)| trace.continued >> bit & 1 != 0);
        let passed = passed.map(|(_, &position)| &policy.rules[position].name);
        let passed = passed.filter(|&name| rule.is_none_or(|rule| rule.name != *name));
        let mut fate = Fate {
            rule: rule.map(|rule| rule.name.to_string()),
            state: State::from_value(trace.state).map(|state| state.word().into()),
            known: (trace.known != 0).then_some(trace.known == 2),
            continued: passed.map(Name::to_string).collect(),
            ..Fate::default()
        };
        let outcome = Outcome::from_value(trace.outcome);
        let detail = outcome.detail();
        let leads_nowhere = *action == Action::Route && !self.routes.contains_key(&trace.member);
        (fate.action, fate.reason) = match detail {
            _ if outcome == Outcome::DropReject => (action.to_string(), reason.into()),
            _ if outcome == Outcome::DropChallenge => ("challenge".into(), "second_try".into()),
            Detail::Reply(kind) => ("challenge".into(), kind.into()),
            Detail::Reason(_) | Detail::NoTarget(_) => ("drop".into(), detail.word().into()),
            Detail::Fallback(_) => ("pass".into(), detail.word().into()),
            _ if leads_nowhere => ("pass".into(), "fallback".into()),
            _ if outcome == Outcome::Aborted => ("aborted".into(), reason.into()),
            _ => {
                self.name_target(&mut fate, action, trace.member);
                (action.to_string(), reason.into())
            }
        };
        fate.mark =
            rule.and_then(|rule| rule.mark).filter(|_| reason == "rule" && fate.action != "drop");
        self.name_entry(&mut fate, &packet, rule, outcome == Outcome::DropBlock);
        Ok(fate)
    }

    fn name_target(&self, fate: &mut Fate, action: &Action, member: u32) {
        let CompiledInterface { policy, placement, interface, .. } = &self.run.compiled;
        match action {
            Action::Cpu(pool) if policy.pools[pool].balance() != PoolBalance::RoundRobin => {
                fate.cpu = Some(member)
            }
            Action::Forward(name) => {
                let is_broadcast = policy.forwards[name].balance() == ForwardBalance::Broadcast;
                let is_chosen = |device: &&DeviceName| match is_broadcast {
                    true => **device != *interface,
                    false => placement.device_slots[*device] == member,
                };
                fate.device = Some(placement.forwards[name].iter().filter(is_chosen).join(","));
            }
            Action::Route => fate.device = self.routes.get(&member).map(ToString::to_string),
            Action::Pass
            | Action::Drop
            | Action::Reject
            | Action::Continue
            | Action::Challenge
            | Action::Tx
            | Action::Cpu(_)
            | Action::Xsk
            | Action::Program(_) => {}
        }
    }

    fn name_entry(&self, fate: &mut Fate, packet: &Packet, rule: Option<&Rule>, is_blocked: bool) {
        let block = Name::block();
        let side = |field| if field == Field::Src { packet.src } else { packet.dst };
        let named = rule.into_iter().flat_map(Rule::sets).map(|(field, set)| (set, side(field)));
        let sets = &self.run.compiled.sets;
        let mut candidates = is_blocked.then_some((&block, packet.src)).into_iter().chain(named);
        let found = candidates.find_map(|(name, bits)| {
            let (set, address) = (sets.get(name)?, address(packet.traits, bits)?);
            let entry =
                set.container(address).filter(|_| set.exclusion(address, sets).is_none())?;
            Some((name.to_string(), entry.prefix.to_string()))
        });
        (fate.set, fate.entry) = found.unzip();
    }
}
