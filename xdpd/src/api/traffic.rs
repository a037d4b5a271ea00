//! Breaks down live traffic or a capture file, and suggests rules against what stands out.

use std::collections::{HashMap, HashSet};

use itertools::Itertools;
use xdpd_abi::context::{Context, Packet};
use xdpd_abi::inspection::State;
use xdpd_abi::outcomes::Verdict;
use xdpd_abi::sampling::{SAMPLED_BYTES, Sampled};
use xdpd_dataplane::{Assumed, CompiledInterface, Sources, TestRun, monotonic_nanoseconds};
use xdpd_guard::{Sample, Server, Signature, StackCounts, Suggestion, Volume, advise, breakdowns};
use xdpd_lists::Prefix;
use xdpd_policy::error::{Result, bail, shell_word};
use xdpd_policy::{DeviceName, Interface, Policy, Sets};
use xdpd_proto::MAX_FILE_SAMPLES;
use xdpd_proto::v1::{self, DroppedSource, FileSample, TrafficReport};

use crate::engine::{Handle, Snapshot};
use crate::insight::records::mac_address;
use crate::report::volume;
use crate::services::guard::HostFacts;
use crate::services::sampling::Batch;

const TOP_SOURCES: usize = 20;
const ROWS_PER_FIELD: usize = 5;
const ETHERNET_HEADER: usize = 14;
/// Traffic with evidence against it is called a flood from this share of the threshold on.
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

/// Blocks.
pub fn of_live(samples: &[Sample], batch: &Batch, snapshot: &Snapshot) -> TrafficReport {
    let (mut facts, seconds) = (HostFacts::new(snapshot), batch.seconds);
    facts.refresh(true);
    let (threshold, sets) = (snapshot.policy.guard.threshold(), &snapshot.state.layers.sets);
    let passed = samples.iter().filter(|sample| !sample.outcome.is_stopped());
    let passed = passed.filter(|sample| !facts.setup.excludes(sample, sets));
    let passed = passed.into_group_map_by(|sample| sample.interface);
    let memory = snapshot.view.sources.as_deref().map(|sources| (sources, monotonic_nanoseconds()));
    let (mut suggestions, mut notes) = (Vec::new(), Vec::new());
    let rate = |volume: Volume| {
        format!(
            "{:.0} packets and {:.1} Mbit a second",
            volume.packets() / seconds,
            volume.bytes() * 8e-6 / seconds
        )
    };
    for name in snapshot.policy.interfaces.keys() {
        let slot = snapshot.view.placement.device_slots.get(name);
        let Some(passed) = slot.and_then(|&slot| passed.get(&(slot as u16))) else { continue };
        let advice = advise(passed, seconds, Some(&threshold), (&facts, batch.counts), memory);
        let is_silent = advice.suggestions.is_empty() && advice.busy.is_empty();
        for found in advice.suggestions {
            let load = (found.volume / seconds).load(&threshold);
            suggestions.push((
                Some(name),
                load >= if found.has_evidence { MIN_FLOOD } else { 1.0 },
                found,
            ));
        }
        notes.extend(advice.busy.iter().map(|(signature, volume)| {
            format!("On {name}, {} match {signature}. Nothing shows that they are unwanted, so a rule against them may cut real traffic", rate(*volume))
        }));
        let unsolicited = Volume::of(
            &passed.iter().copied().filter(|sample| sample.is_unsolicited()).collect_vec(),
        );
        if is_silent && (unsolicited / seconds).load(&threshold) >= 1.0 {
            notes.push(format!(
                "On {name}, {} pass outside established exchanges, spread too widely for one rule",
                rate(unsolicited)
            ));
        }
    }
    let stopped =
        Volume::of(&samples.iter().filter(|sample| sample.outcome.is_stopped()).collect_vec());
    if (stopped / seconds).load(&threshold) >= MIN_FLOOD {
        notes.push(format!("The rules in force already stop {}", rate(stopped)));
    }
    TrafficReport { seconds, notes, ..report(samples, suggestions, snapshot) }
}

/// The host on which a capture file was made, of which nothing is known.
struct OtherHost;

impl xdpd_guard::Host for OtherHost {
    fn is_own(&self, _: Prefix) -> bool {
        false
    }

    fn may_redirect(&self) -> bool {
        true
    }

    fn has_ipvs(&self) -> bool {
        false
    }

    fn sees_answers(&self, _: &Sample) -> bool {
        false
    }

    fn servers(&self) -> Option<&[Server]> {
        None
    }
}

/// Reports on a capture file, which tells nothing of sockets or of answers.
pub fn of_file(samples: &[Sample], snapshot: &Snapshot) -> TrafficReport {
    let passed = &samples.iter().filter(|sample| !sample.outcome.is_stopped()).collect_vec();
    let advice =
        advise::<_, Sources>(passed, 1.0, None, (&OtherHost, StackCounts::default()), None);
    let suggestions = advice.suggestions.into_iter().map(|found| (None, false, found));
    let mut report = report(samples, suggestions.collect(), snapshot);
    report.breakdowns.retain(|breakdown| breakdown.field != "state");
    report
}

/// Says why a rule is suggested, and how much real traffic it would cut.
fn reason(found: &Suggestion) -> String {
    let real_share = 100.0 * found.real_packets / found.volume.packets();
    let drops = found.measure.remedy.drops();
    match found.has_evidence {
        true if found.real_packets == 0.0 || !drops => found.measure.reason().into(),
        true => format!("{}, but {real_share:.1}% of what it drops gets answers", found.measure.reason()),
        false if found.real_packets == 0.0 => "it stands out, but nothing shows that it is unwanted: up to 100% of it may be real traffic".into(),
        false => format!("it stands out, but at least {real_share:.1}% of it is real traffic, and all of it may be"),
    }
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
        rows: rows
            .into_iter()
            .take(ROWS_PER_FIELD)
            .map(|counted| row(counted.value, counted.volume))
            .collect(),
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
            v1::Suggestion {
                interface: interface.map(ToString::to_string).unwrap_or_default(),
                rule: found.measure.to_string(),
                command: format!("xdpctl rule add {name}{before}{place} {spared}{flags} --ttl 1h"),
                reason: reason(&found),
                safe: found.has_evidence,
                packets: found.volume.packets() as u64,
                bytes: found.volume.bytes() as u64,
                flood,
                real_packets: found.real_packets as u64,
            }
        };
    TrafficReport {
        seconds: 0.0,
        notes: Vec::new(),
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
