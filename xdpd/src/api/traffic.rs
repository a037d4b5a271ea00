//! Says what live traffic or a capture file consists of, and which rules would stop what stands out.

use std::collections::{HashMap, HashSet};

use itertools::Itertools;
use xdpd_abi::context::{Context, Packet};
use xdpd_abi::inspection::State;
use xdpd_abi::outcomes::Verdict;
use xdpd_abi::sampling::{SAMPLED_BYTES, Sampled};
use xdpd_guard::{Calm, Sample, Scene, Signature, Suggestion, Threshold, Volume, breakdowns};
use xdpd_policy::error::{Result, bail, shell_word};
use xdpd_policy::{DeviceName, Interface, Policy, Sets};
use xdpd_proto::MAX_FILE_SAMPLES;
use xdpd_proto::v1::{self, DroppedSource, FileSample, TrafficReport};

use crate::engine::{Handle, Snapshot};
use crate::insight::records::station;
use crate::report::volume;
use crate::services::guard::{Guard, Surroundings};
use xdpd_dataplane::{Subject, TestRun};

const TOP_SOURCES: usize = 20;
const ETHERNET_HEADER: usize = 14;
/// What has less of the passing traffic does not stand out.
const MIN_SHARE: f64 = 0.03;
/// Shares of the guard's threshold: below the first nothing is suggested, below the second nothing
/// that may be real traffic, and from the third on what is sure is called a flood.
const MIN_SUGGESTED: f64 = 0.0025;
const MIN_GUESSED: f64 = 0.05;
const MIN_FLOOD: f64 = 0.1;

/// The worst first.
pub fn dropped_sources(samples: &[Sample]) -> Vec<DroppedSource> {
    let mut counts = HashMap::<_, f64>::new();
    let is_dropped =
        |it: &&Sample| it.outcome.verdict() == Verdict::Drop && it.outcome.is_stopped();
    for sample in samples.iter().filter(is_dropped) {
        let source = sample.src().map_or_else(|| station(sample.packet.src), |it| it.to_string());
        *counts.entry(source).or_default() += sample.weight;
    }
    let worst = counts.into_iter().sorted_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0)));
    let source = |(address, packets): (_, f64)| DroppedSource { address, packets: packets as u64 };
    worst.take(TOP_SOURCES).map(source).collect()
}

pub fn of_live(samples: &[Sample], seconds: f64, now: &Snapshot, guard: &Guard) -> TrafficReport {
    let (around, mut suggestions) = (Surroundings::of(now), Vec::new());
    let (threshold, sets) = (around.threshold(), &now.state.layers.sets);
    let passed = samples.iter().filter(|it| !it.outcome.is_stopped() && !around.excludes(it, sets));
    let passed = passed.into_group_map_by(|it| it.interface);
    for (name, passed) in
        around.interfaces().filter_map(|(name, slot)| Some((name, passed.get(&slot)?)))
    {
        let (calm, ends_here) = (&*guard.calm(name), &around.ends_here(name));
        let floor = MIN_SHARE * threshold.load(passed.iter().copied()) / seconds;
        let floor = floor.max(MIN_SUGGESTED * threshold.per_second());
        let tracks_flows = around.tracks_flows(name);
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
        for it in scene.suggestions() {
            let size = threshold.load_of(it.packets, it.bytes) / seconds / threshold.per_second();
            if it.is_safe || size >= MIN_GUESSED {
                let is_flood = size >= if it.is_safe { MIN_FLOOD } else { 1.0 };
                suggestions.push((Some(name), is_flood, it));
            }
        }
    }
    TrafficReport { seconds, ..report(samples, suggestions, now) }
}

/// A file does not tell which sockets there were, or what was calm.
pub fn of_file(samples: &[Sample], now: &Snapshot) -> TrafficReport {
    let passed = &samples.iter().filter(|it| !it.outcome.is_stopped()).collect_vec();
    let threshold = Threshold(xdpd_policy::Guard::default().threshold());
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
    let suggestions = scene.suggestions().into_iter().map(|it| (None, false, it));
    let mut report = report(samples, suggestions.collect(), now);
    report.breakdowns.retain(|it| it.field != "state");
    report
}

/// Each suggestion comes with its interface, and whether it is against a flood.
fn report(
    samples: &[Sample],
    suggestions: Vec<(Option<&DeviceName>, bool, Suggestion)>,
    now: &Snapshot,
) -> TrafficReport {
    let samples = samples.iter().collect_vec();
    let row = |value, counts| v1::BreakdownRow { value, volume: Some(volume(counts)) };
    let breakdown = |xdpd_guard::Breakdown { field, rows }| v1::Breakdown {
        field: field.key().into(),
        rows: rows.into_iter().map(|counted| row(counted.value, counted.volume)).collect(),
    };
    let names = (1..).map(|number| format!("flood-{number}"));
    let names = names.filter(|name| now.policy.rule_position(name).is_none());
    // Or an earlier runtime rule might pass the flood first.
    let first = now.state.layers.runtime.policy.rules.iter().find(|it| it.action.admits());
    let before = first.map(|it| format!(" --before {}", it.name)).unwrap_or_default();
    let spared = now.policy.guard.sources("!").map(|it| Signature::from_iter([it]).flags() + " ");
    let spared = spared.unwrap_or_default();
    let suggestion = |((interface, flood, it), name): ((Option<&DeviceName>, _, Suggestion), _)| {
        let place =
            interface.map(|it| format!(" --interface={}", shell_word(it))).unwrap_or_default();
        let flags = it.measure.flags();
        let doubt = "it stands out, but may be real traffic";
        v1::Suggestion {
            interface: interface.map(ToString::to_string).unwrap_or_default(),
            rule: it.measure.to_string(),
            command: format!("xdpctl rule add {name}{before}{place} {spared}{flags} --ttl 1h"),
            reason: if it.is_safe { it.measure.remedy.reason() } else { doubt }.into(),
            safe: it.is_safe,
            packets: it.packets as u64,
            bytes: it.bytes as u64,
            flood,
        }
    };
    TrafficReport {
        seconds: 0.0,
        samples: samples.len() as u64,
        total: Some(volume(Volume::of(&samples))),
        breakdowns: breakdowns(&samples).into_iter().map(breakdown).collect(),
        suggestions: suggestions.into_iter().zip(names).map(suggestion).collect(),
    }
}

/// Runs a file's frames through the real program. Without an interface, they all pass. Blocks.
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
    let now = engine.snapshot();
    let subject = match interface {
        Some(name) => engine.call_blocking(move |engine| Ok(engine.subject(&name)))?,
        None => {
            let name = DeviceName::any();
            let interfaces = [(name.clone(), Interface::default())].into();
            let policy = Policy { interfaces, ..Policy::default() };
            Subject::of_trial(policy, &Sets::new(), &name, &now.host, &now.view)?
        }
    };
    let Some(subject) = subject else { bail!(NotFound, "the interface has left the policy") };
    let mut run = TestRun::load(subject, &now.view, 0, false)?;
    let weight = (file.total_frames as f64 / file.frames.len() as f64).max(1.0);
    let sample = |v1::FrameStart { mut bytes, length }| {
        let captured = bytes.len();
        bytes.resize((length as usize).clamp(ETHERNET_HEADER, u16::MAX.into()), 0);
        let Context { packet, trace, .. } = run.run(&bytes, None)?;
        bytes.resize(SAMPLED_BYTES, 0);
        let frame = std::array::from_fn(|at| bytes[at]);
        let record = Sampled { packet, trace, weight: 1, is_served: 0, ends_handshake: 0, frame };
        Ok(Sample::of_frame_start(&record, captured, weight))
    };
    let mut samples = file.frames.into_iter().map(sample).collect::<Result<Vec<_>>>()?;
    // This host's sockets and flows say nothing about the file.
    let firsts = samples.iter().filter(|it| it.is_first_fragment());
    let senders: HashSet<_> = firsts.map(Sample::src).collect();
    for it in &mut samples {
        let is_related = it.is(Packet::LATER_FRAGMENT) && senders.contains(&it.src());
        it.state = if is_related { State::Related } else { State::Unknown };
    }
    Ok(samples)
}
