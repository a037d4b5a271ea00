//! Breaks down live traffic or a capture file, and suggests rules against what stands out.

use std::collections::{HashMap, HashSet};

use itertools::Itertools;
use xdpd_abi::context::{Context, Packet};
use xdpd_abi::inspection::State;
use xdpd_abi::outcomes::Verdict;
use xdpd_abi::sampling::{SAMPLED_BYTES, Sampled};
use xdpd_dataplane::{Assumed, CompiledInterface, TestRun};
use xdpd_guard::{Calm, Sample, Scene, Signature, Suggestion, Threshold, Volume, breakdowns};
use xdpd_policy::error::{Result, bail, shell_word};
use xdpd_policy::{DeviceName, Interface, Policy, Sets};
use xdpd_proto::MAX_FILE_SAMPLES;
use xdpd_proto::v1::{self, DroppedSource, FileSample, TrafficReport};

use crate::engine::{Handle, Snapshot};
use crate::insight::records::mac_address;
use crate::report::volume;
use crate::services::guard::{Guard, HostFacts};

const TOP_SOURCES: usize = 20;
const ETHERNET_HEADER: usize = 14;
/// Traffic with a smaller share of all that passes gets no suggestion.
const MIN_SHARE: f64 = 0.03;
/// Minimum rates, as fractions of the guard's threshold: for any suggestion, for a suggestion that
/// may hit real traffic, and for calling traffic that is safe to drop a flood.
const MIN_SUGGESTED: f64 = 0.0025;
const MIN_GUESSED: f64 = 0.05;
const MIN_FLOOD: f64 = 0.1;

/// Returns the sources with the most dropped packets, in descending order.
pub fn dropped_sources(samples: &[Sample]) -> Vec<DroppedSource> {
    let mut counts = HashMap::<_, f64>::new();
    let is_dropped =
        |sample: &&Sample| sample.outcome.verdict() == Verdict::Drop && sample.outcome.is_stopped();
    for sample in samples.iter().filter(is_dropped) {
        let source =
            sample.src().map_or_else(|| mac_address(sample.packet.src), |ip| ip.to_string());
        *counts.entry(source).or_default() += sample.weight;
    }
    let worst = counts.into_iter().sorted_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0)));
    let source = |(address, packets): (_, f64)| DroppedSource { address, packets: packets as u64 };
    worst.take(TOP_SOURCES).map(source).collect()
}

pub fn of_live(
    samples: &[Sample],
    seconds: f64,
    snapshot: &Snapshot,
    guard: &Guard,
) -> TrafficReport {
    let (facts, mut suggestions) = (HostFacts::of(snapshot), Vec::new());
    let (threshold, sets) = (facts.threshold(), &snapshot.state.layers.sets);
    let passed = samples.iter().filter(|sample| !sample.outcome.is_stopped());
    let passed = passed.filter(|sample| !facts.excludes(sample, sets));
    let passed = passed.into_group_map_by(|sample| sample.interface);
    for (name, slot) in facts.interfaces() {
        let Some(passed) = passed.get(&slot) else { continue };
        let (calm, ends_here) = (&*guard.calm(name), &facts.ends_here(name));
        let floor = MIN_SHARE * threshold.load(passed.iter().copied()) / seconds;
        let floor = floor.max(MIN_SUGGESTED * threshold.per_second());
        let tracks_flows = facts.tracks_flows(name);
        let scene = Scene {
            passed,
            seconds,
            threshold,
            floor,
            calm,
            ends_here,
            tracks_flows,
            in_force: &[],
        };
        for found in scene.suggestions() {
            let size =
                threshold.load_of(found.packets, found.bytes) / seconds / threshold.per_second();
            if found.is_safe || size >= MIN_GUESSED {
                let is_flood = size >= if found.is_safe { MIN_FLOOD } else { 1.0 };
                suggestions.push((Some(name), is_flood, found));
            }
        }
    }
    TrafficReport { seconds, ..report(samples, suggestions, snapshot) }
}

/// Reports on a capture file, which tells nothing of listening sockets or of normal traffic.
pub fn of_file(samples: &[Sample], snapshot: &Snapshot) -> TrafficReport {
    let passed = &samples.iter().filter(|sample| !sample.outcome.is_stopped()).collect_vec();
    let threshold = Threshold(xdpd_policy::Guard::default().threshold().rates()[0]);
    let (floor, calm) = (MIN_SHARE * threshold.load(passed.iter().copied()), &Calm::default());
    let scene = Scene {
        passed,
        seconds: 1.0,
        threshold,
        floor,
        calm,
        ends_here: &|_| false,
        tracks_flows: false,
        in_force: &[],
    };
    let suggestions = scene.suggestions().into_iter().map(|found| (None, false, found));
    let mut report = report(samples, suggestions.collect(), snapshot);
    report.breakdowns.retain(|breakdown| breakdown.field != "state");
    report
}

/// Builds the report. Each suggestion comes with its interface and whether it targets a flood.
fn report(
    samples: &[Sample],
    suggestions: Vec<(Option<&DeviceName>, bool, Suggestion)>,
    snapshot: &Snapshot,
) -> TrafficReport {
    let samples = samples.iter().collect_vec();
    let row = |value, counts| v1::BreakdownRow { value, volume: Some(volume(counts)) };
    let breakdown = |xdpd_guard::Breakdown { field, rows }| v1::Breakdown {
        field: field.key().into(),
        rows: rows.into_iter().map(|counted| row(counted.value, counted.volume)).collect(),
    };
    let names = (1..).map(|number| format!("flood-{number}"));
    let names = names.filter(|name| snapshot.policy.rule_position(name).is_none());
    // Without `--before`, an earlier runtime rule might pass the flood first.
    let first = snapshot.state.layers.runtime.policy.rules.iter().find(|rule| rule.action.admits());
    let before = first.map(|rule| format!(" --before {}", rule.name)).unwrap_or_default();
    let spared = snapshot.policy.guard.sources("!");
    let spared = spared.map(|sources| Signature::from_iter([sources]).flags() + " ");
    let spared = spared.unwrap_or_default();
    let suggestion =
        |((interface, flood, found), name): ((Option<&DeviceName>, _, Suggestion), _)| {
            let place = interface.map(|name| format!(" --interface={}", shell_word(name)));
            let place = place.unwrap_or_default();
            let flags = found.measure.flags();
            let doubt = "it stands out, but may be real traffic";
            v1::Suggestion {
                interface: interface.map(ToString::to_string).unwrap_or_default(),
                rule: found.measure.to_string(),
                command: format!("xdpctl rule add {name}{before}{place} {spared}{flags} --ttl 1h"),
                reason: if found.is_safe { found.measure.remedy.reason() } else { doubt }.into(),
                safe: found.is_safe,
                packets: found.packets as u64,
                bytes: found.bytes as u64,
                flood,
 real_packets: 0,
            }
        };
    TrafficReport {
        seconds: 0.0,
 notes: vec![],
        samples: samples.len() as u64,
        total: Some(volume(Volume::of(&samples))),
        breakdowns: breakdowns(&samples).into_iter().map(breakdown).collect(),
        suggestions: suggestions.into_iter().zip(names).map(suggestion).collect(),
    }
}

/// Runs a capture file through the real program. Without `interface`, every frame passes. Blocks.
pub fn sample_file(
    file: FileSample,
    interface: Option<DeviceName>,
    engine: &Handle,
) -> Result<Vec<Sample>> {
    if file.frames.len() > MAX_FILE_SAMPLES {
        bail!(
            Exhausted,
            "one request takes at most {MAX_FILE_SAMPLES} frames; send a sample of them"
        );
    }
    let Snapshot { host, view, .. } = &*engine.snapshot();
    let compiled = match interface {
        Some(name) => engine.compiled_interface(name)?,
        None => {
            let name = DeviceName::any();
            let interfaces = [(name.clone(), Interface::default())].into();
            let policy = Policy { interfaces, ..Policy::default() };
            CompiledInterface::from_policy(policy, &Sets::new(), &name, host, view)?
        }
    };
    let Some(compiled) = compiled else { bail!(NotFound, "the interface has left the policy") };
    let mut run = TestRun::load(compiled, view, 0, false)?;
    let weight = (file.total_frames as f64 / file.frames.len() as f64).max(1.0);
    let sample = |v1::FrameStart { mut bytes, length }| {
        let captured = bytes.len();
        bytes.resize((length as usize).clamp(ETHERNET_HEADER, u16::MAX.into()), 0);
        let Context { packet, trace, .. } = run.run(&bytes, Assumed::default())?;
        bytes.resize(SAMPLED_BYTES, 0);
        let frame = std::array::from_fn(|index| bytes[index]);
        let record = Sampled { packet, trace, weight: 1, is_served: 0, ends_handshake: 0, frame };
        Ok(Sample::of_frame_start(&record, captured, weight))
    };
    let mut samples = file.frames.into_iter().map(sample).collect::<Result<Vec<_>>>()?;
    // Overwrite the connection state: this host's sockets and flows say nothing about the file.
    let firsts = samples.iter().filter(|sample| sample.is_first_fragment());
    let senders: HashSet<_> = firsts.map(Sample::src).collect();
    for sample in &mut samples {
        let is_related = sample.is(Packet::LATER_FRAGMENT) && senders.contains(&sample.src());
        sample.state = if is_related { State::Related } else { State::Unknown };
    }
    Ok(samples)
}
