//! Copies of live packets, for a capture.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use itertools::Itertools;
use nix::time::ClockId;
use xdpd_abi::observe::{MAX_SNAP_LENGTH, Tap};
use xdpd_abi::outcomes::Outcome;
use xdpd_compile::Placement;
use xdpd_dataplane::{Filter, OpenTap};
use xdpd_policy::error::{Result, bail, quoted};
use xdpd_policy::{DeviceName, Match, Policy, check_known};
use xdpd_proto::v1::{CaptureRequest, CaptureResponse, CapturedPacket};

use super::records::{outcomes_of, rule_positions};
use crate::engine::{Engine, Handle, Snapshot};

const HEARTBEAT: Duration = Duration::from_millis(500);
const MESSAGE_BYTES: usize = 256 << 10;

/// Makes the engine stop copying packets once no tap is open.
struct RefreshOnDrop(Handle);

impl Drop for RefreshOnDrop {
    fn drop(&mut self) {
        self.0.post(Engine::follow_readers);
    }
}

/// Returns a `continue` rule's bit in a trace, or zero for any other rule.
fn continued_bit(policy: &Policy, rule: &str) -> u64 {
    let is_named = |&position: &usize| *policy.rules[position].name == *rule;
    policy.continue_rules().iter().position(is_named).map_or(0, |number| 1 << number)
}

fn filter(snapshot: &Snapshot, matches: Vec<Match>) -> Result<Option<Filter>> {
    let all = &snapshot.state.layers.sets;
    let named = matches.iter().flat_map(|matched| matched.criterion().sets());
    let sets =
        named.map(|name| check_known("set", name, all).map(|()| (name.clone(), all[name].clone())));
    let sets = sets.try_collect()?;
    Ok((!matches.is_empty()).then_some(Filter { matches, sets }))
}

pub struct Capture {
    pub interface: DeviceName,
    // Fields drop in this order, and the tap must close before the engine checks for readers.
    tap: OpenTap,
    engine: RefreshOnDrop,
    request: CaptureRequest,
    rules: (Arc<Placement>, HashMap<u32, usize>),
}

impl Capture {
    /// Blocks until the packets are being copied.
    pub fn start(engine: &Handle, request: CaptureRequest, matches: Vec<Match>) -> Result<Self> {
        let snapshot = engine.snapshot();
        let placement = snapshot.view.placement.clone();
        let interface = match &*request.interface {
            "" => Some(snapshot.policy.only_interface()?.clone()),
            given => given.parse().ok().map(|name| snapshot.interface_name(&name)),
        };
        let Some(interface) = interface.filter(|name| snapshot.view.attached.contains_key(name))
        else {
            let given = Some(&request.interface).filter(|name| !name.is_empty());
            let name = given.map_or("the interface".into(), |name| quoted(name));
            bail!(NotFound, "{name} is not attached; see `xdpctl status`");
        };
        let rule = match snapshot.policy.rule_position(&request.rule) {
            Some(position) => placement.rule_slots[position] + 1,
            None if request.rule.is_empty() => 0,
            None => {
                let name = quoted(&request.rule);
                bail!(NotFound, "there is no rule {name}; see `xdpctl rule list`")
            }
        };
        let max = MAX_SNAP_LENGTH as u32;
        let tap = Tap {
            outcomes: outcomes_of(&request.actions)?,
            interface: placement.device_slots[&interface],
            rule,
            continued: continued_bit(&snapshot.policy, &request.rule),
            sample: request.sample.max(1),
            snap_length: if request.snap_length == 0 { max } else { request.snap_length.min(max) },
            ..Tap::default()
        };
        let tap = snapshot.view.observer.open(tap, filter(&snapshot, matches)?)?;
        let rules = (placement.clone(), rule_positions(&placement));
        let capture =
            Self { interface, tap, engine: RefreshOnDrop(engine.clone()), request, rules };
        engine.call_blocking(|engine| {
            engine.follow_readers();
            Ok(())
        })?;
        Ok(capture)
    }

    /// Returns the next packets, or none after waiting for `HEARTBEAT`.
    pub fn next(&mut self) -> Result<CaptureResponse> {
        let tap = &self.tap;
        let first = tap.packets.recv_timeout(HEARTBEAT).ok();
        let (snapshot, request) = (self.engine.0.snapshot(), &self.request);
        if !Arc::ptr_eq(&self.rules.0, &snapshot.view.placement) {
            // Stop if the rule is gone, because another rule may get its slot.
            if !request.rule.is_empty() && snapshot.policy.rule_position(&request.rule).is_none() {
                bail!(NotFound, "rule {} is gone", request.rule);
            }
            tap.set_continued(continued_bit(&snapshot.policy, &request.rule));
            self.rules =
                (snapshot.view.placement.clone(), rule_positions(&snapshot.view.placement));
        }
        let uptime = ClockId::CLOCK_MONOTONIC.now().map(Duration::from).unwrap_or_default();
        let boot =
            SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().saturating_sub(uptime);
        let (mut packets, mut bytes) = (Vec::new(), 0);
        for (record, frame) in first.into_iter().chain(tap.packets.try_iter()) {
            let outcome = Outcome::from_value(record.trace.outcome);
            let position = self.rules.1.get(&record.trace.rule);
            let rule = position.map(|&position| snapshot.policy.rules[position].name.to_string());
            bytes += frame.len() + 100;
            packets.push(CapturedPacket {
                time_ns: boot.as_nanos() as u64 + record.time,
                frame,
                length: record.length as u32,
                action: outcome.verdict().word().into(),
                detail: outcome.detail().word().into(),
                rule: rule.unwrap_or_default(),
                cpu: record.cpu,
            });
            if bytes > MESSAGE_BYTES {
                break;
            }
        }
        Ok(CaptureResponse { packets, skipped: tap.skipped(), interface: String::new() })
    }
}
