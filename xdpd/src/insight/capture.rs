//! Copies of live packets: whole for a capture, or a sample of the sources that are dropped.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use itertools::Itertools;
use nix::time::ClockId;
use xdpd_abi::observe::{MAX_SNAP_LENGTH, Tap};
use xdpd_abi::outcomes::{Outcome, Verdict};
use xdpd_proto::v1::{CaptureRequest, CaptureResponse, CapturedPacket, DroppedSource};

use super::records::{address, rule_positions, station};
use crate::dataplane::{Filter, OpenTap};
use crate::engine::{Engine, Handle, Snapshot};
use xdpd_compile::Placement;
use xdpd_policy::error::{Result, bail, quoted};
use xdpd_policy::{DeviceName, Match, Policy, check_known};

const HEARTBEAT: Duration = Duration::from_millis(500);
const MESSAGE_BYTES: usize = 256 << 10;
/// So many dropped packets are sampled between two readings, however many there are.
const SAMPLES: u64 = 1000;
const TOP_SOURCES: usize = 20;

/// An open tap. When it ends, packets no longer go to the observer for it.
struct Session {
    // Fields drop in this order: the tap must be closed before the engine looks.
    tap: OpenTap,
    engine: Reminder,
}

struct Reminder(Handle);

impl Drop for Reminder {
    fn drop(&mut self) {
        self.0.post(Engine::follow_taps);
    }
}

impl Session {
    fn open(engine: &Handle, tap: Tap, filter: Option<Filter>) -> Result<Self> {
        let tap = engine.snapshot().view.observer.open(tap, filter)?;
        let session = Self { tap, engine: Reminder(engine.clone()) };
        engine.call_blocking(|engine| {
            engine.follow_taps();
            Ok(())
        })?;
        Ok(session)
    }
}

fn outcome_bits(is_wanted: impl Fn(&str) -> bool) -> u32 {
    let wanted = Outcome::ALL.into_iter().filter(|outcome| is_wanted(outcome.verdict().word()));
    wanted.map(|outcome| 1 << outcome.counter()).sum()
}

/// The bit of a rule with `continue`, or zero.
fn continued_bit(policy: &Policy, rule: &str) -> u64 {
    let is_named = |&position: &usize| *policy.rules[position].name == *rule;
    policy.continue_rules().iter().position(is_named).map_or(0, |number| 1 << number)
}

fn filter(now: &Snapshot, matches: Vec<Match>) -> Result<Option<Filter>> {
    let all = &now.state.layers.sets;
    let named = matches.iter().flat_map(|it| it.criterion().sets());
    let sets =
        named.map(|name| check_known("set", name, all).map(|()| (name.clone(), all[name].clone())));
    let sets = sets.try_collect()?;
    Ok((!matches.is_empty()).then_some(Filter { matches, sets }))
}

pub struct Capture {
    pub interface: DeviceName,
    session: Session,
    request: CaptureRequest,
    rules: (Arc<Placement>, HashMap<u32, usize>),
}

impl Capture {
    /// Blocks until the packets are being copied.
    pub fn start(engine: &Handle, request: CaptureRequest, matches: Vec<Match>) -> Result<Self> {
        let now = engine.snapshot();
        let placement = now.view.placement.clone();
        let interface = match &*request.interface {
            "" => Some(now.policy.only_interface()?.clone()),
            given => given.parse().ok().map(|name| now.interface_name(&name)),
        };
        let Some(interface) = interface.filter(|name| now.view.attached.contains_key(name)) else {
            let name = if request.interface.is_empty() {
                "the interface".into()
            } else {
                quoted(&request.interface)
            };
            bail!(NotFound, "{name} is not attached; see `xdpctl status`");
        };
        if let Some(unknown) =
            request.actions.iter().find(|action| !Verdict::WORDS.contains(&action.as_str()))
        {
            bail!(
                Invalid,
                "{} is not an action to capture; use {}",
                quoted(unknown),
                Verdict::WORDS.join(", ")
            );
        }
        let rule = match now.policy.rule_position(&request.rule) {
            Some(position) => placement.rule_slots[position] + 1,
            None if request.rule.is_empty() => 0,
            None => bail!(
                NotFound,
                "there is no rule {}; see `xdpctl rule list`",
                quoted(&request.rule)
            ),
        };
        let most = MAX_SNAP_LENGTH as u32;
        let tap = Tap {
            outcomes: outcome_bits(|it| {
                request.actions.is_empty() || request.actions.iter().any(|wanted| wanted == it)
            }),
            interface: placement.device_slots[&interface],
            rule,
            continued: continued_bit(&now.policy, &request.rule),
            sample: request.sample.max(1),
            snap_length: if request.snap_length == 0 {
                most
            } else {
                request.snap_length.min(most)
            },
            ..Tap::default()
        };
        Ok(Self {
            session: Session::open(engine, tap, filter(&now, matches)?)?,
            interface,
            request,
            rules: (placement.clone(), rule_positions(&placement)),
        })
    }

    /// Blocks for a moment at most.
    pub fn next(&mut self) -> Result<CaptureResponse> {
        let tap = &self.session.tap;
        let first = tap.packets.recv_timeout(HEARTBEAT).ok();
        let (now, request) = (self.session.engine.0.snapshot(), &self.request);
        if !Arc::ptr_eq(&self.rules.0, &now.view.placement) {
            // Its slot may go to another rule.
            if !request.rule.is_empty() && now.policy.rule_position(&request.rule).is_none() {
                bail!(NotFound, "rule {} is gone", request.rule);
            }
            tap.set_continued(continued_bit(&now.policy, &request.rule));
            self.rules = (now.view.placement.clone(), rule_positions(&now.view.placement));
        }
        let uptime = ClockId::CLOCK_MONOTONIC.now().map(Duration::from).unwrap_or_default();
        let boot =
            SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().saturating_sub(uptime);
        let (mut packets, mut bytes) = (Vec::new(), 0);
        for (record, frame) in first.into_iter().chain(tap.packets.try_iter()) {
            let outcome = Outcome::from_value(record.trace.outcome);
            let rule = self
                .rules
                .1
                .get(&record.trace.rule)
                .map(|&position| now.policy.rules[position].name.to_string());
            bytes += frame.len() + 100;
            packets.push(CapturedPacket {
                time_ns: boot.as_nanos() as u64 + record.time,
                frame,
                length: record.length,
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

pub struct DropSampler {
    session: Session,
    sample: u64,
    skipped: u64,
}

impl DropSampler {
    /// Blocks until drops are being sampled.
    pub fn start(engine: &Handle) -> Result<Self> {
        // It starts sparse, since it may well be starting in a flood.
        let tap = Tap {
            outcomes: outcome_bits(|it| it == "drop"),
            sample: 61,
            snap_length: 1,
            ..Tap::default()
        };
        Ok(Self {
            session: Session::open(engine, tap, None)?,
            sample: tap.sample.into(),
            skipped: 0,
        })
    }

    /// The worst sources since the last call.
    pub fn take(&mut self) -> Vec<DroppedSource> {
        let tap = &self.session.tap;
        let (mut counts, mut samples) = (HashMap::<String, u64>::new(), 0);
        for (record, _) in tap.packets.try_iter().take(8 * SAMPLES as usize) {
            let mac = || station(record.src);
            *counts
                .entry(address(record.traits, record.src).map_or_else(mac, |it| it.to_string()))
                .or_default() += record.sample;
            samples += 1;
        }
        let chosen = samples
            + tap.skipped().saturating_sub(std::mem::replace(&mut self.skipped, tap.skipped()));
        self.sample = (chosen * self.sample / SAMPLES).clamp(self.sample.div_ceil(64), 1 << 30);
        // A prime stride cannot fall into step with sources that take turns.
        let is_prime =
            |number: &u64| (2..=number.isqrt()).all(|divisor| !number.is_multiple_of(divisor));
        self.sample = (self.sample..).find(|it| *it != 2 && is_prime(it)).unwrap_or(1);
        tap.set_sample(self.sample as u32);
        let worst =
            counts.into_iter().sorted_by(|a, b| (b.1, &a.0).cmp(&(a.1, &b.0))).take(TOP_SOURCES);
        worst
            .map(|(address, packets)| DroppedSource {
                address,
                packets: packets * chosen / samples,
            })
            .collect()
    }
}
