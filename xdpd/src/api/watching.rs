//! The calls that read the sampler.

use std::time::Duration;

use xdpd_guard::Sample;
use xdpd_lists::Block;
use xdpd_policy::DeviceName;
use xdpd_policy::error::{Result, bail};
use xdpd_proto::v1::{FileSample, Stats, TrafficReport, TrafficRequest, WatchStatsRequest};

use super::requests::{given, parse};
use super::streams::Sink;
use super::traffic;
use crate::daemon::Daemon;
use crate::engine::Snapshot;
use crate::insight::records::outcomes_of;
use crate::report;
use crate::services::sampling::Reader;

pub fn read_stats(snapshot: &Snapshot, rules: bool) -> Result<Stats> {
    report::stats(snapshot, 0..if rules { snapshot.policy.rules.len() } else { 0 })
}

/// Streams the counters until the client goes away or `is_allowed` returns false. Blocks.
pub fn watch_stats(
    daemon: &Daemon,
    request: WatchStatsRequest,
    is_allowed: impl Fn() -> bool,
    sink: &mut Sink<Stats>,
) -> Result<()> {
    let WatchStatsRequest { rules, interval_ms, dropped_sources, traffic } = request;
    let interval = if interval_ms == 0 { 1000 } else { interval_ms.max(50) };
    let reader = (dropped_sources || traffic).then(|| daemon.services.sampling.reader());
    while is_allowed() {
        let snapshot = daemon.engine.snapshot();
        let mut stats = read_stats(&snapshot, rules)?;
        if let Some(batch) = reader.as_ref().map(Reader::take) {
            let samples = batch.samples();
            if dropped_sources {
                stats.dropped_sources = traffic::dropped_sources(&samples);
            }
            if traffic {
                stats.traffic = Some(traffic::of_live(&samples, &batch, &snapshot));
                stats.attacks = daemon.services.guard.attacks();
            }
        }
        drop(snapshot);
        if !(sink.send(stats) && sink.pause(Duration::from_millis(interval.into()))) {
            break;
        }
    }
    Ok(())
}

/// A validated [`TrafficRequest`].
pub struct TrafficQuery {
    interface: Option<DeviceName>,
    outcomes: u64,
    dst: Option<Block>,
    pub time: Duration,
}

impl TrafficQuery {
    pub fn of(request: &TrafficRequest, snapshot: &Snapshot) -> Result<Self> {
        let interface = match &*request.interface {
            "" if request.file.is_none() || snapshot.policy.interfaces.is_empty() => None,
            "" => Some(snapshot.policy.only_interface()?.clone()),
            given => Some(snapshot.interface_name(&parse("interface", given)?)),
        };
        match &interface {
            Some(name) if !snapshot.policy.interfaces.contains_key(name) => {
                bail!(NotFound, "{name} is not attached; run `xdpctl attach` for it first")
            }
            None if request.file.is_none() && snapshot.view.attached.is_empty() => {
                bail!(NotFound, "no interface is attached; run `xdpctl attach IFACE` first")
            }
            _ => {}
        }
        let seconds = match request.seconds {
            0 => 3,
            seconds @ ..=300 => seconds,
            _ => bail!(Invalid, "traffic is sampled for at most 300 seconds"),
        };
        let outcomes = outcomes_of(&request.actions)?;
        let dst = given("dst", &request.dst)?;
        Ok(Self { interface, outcomes, dst, time: Duration::from_secs(seconds.into()) })
    }

    fn is_wanted(&self, sample: &Sample) -> bool {
        let is_for = |dst: Block| {
            sample
                .dst()
                .is_some_and(|address| dst.prefixes().any(|prefix| prefix.contains(address)))
        };
        self.outcomes >> sample.outcome.counter() & 1 != 0 && self.dst.is_none_or(is_for)
    }

    /// Reports on the samples that `reader` has gathered. Blocks.
    pub fn answer_live(&self, daemon: &Daemon, reader: &Reader) -> TrafficReport {
        let (batch, snapshot) = (reader.take(), daemon.engine.snapshot());
        let slot =
            self.interface.as_ref().map(|name| snapshot.view.placement.device_slots.get(name));
        let mut samples = batch.samples();
        samples.retain(|sample| {
            self.is_wanted(sample) && slot.is_none_or(|slot| slot == Some(&sample.interface.into()))
        });
        traffic::of_live(&samples, &batch, &snapshot)
    }

    /// Reports on the frames of a capture file. Blocks.
    pub fn answer_from_file(&self, daemon: &Daemon, file: FileSample) -> Result<TrafficReport> {
        let mut samples = traffic::sample_file(file, self.interface.clone(), &daemon.engine)?;
        samples.retain(|sample| self.is_wanted(sample));
        Ok(traffic::of_file(&samples, &daemon.engine.snapshot()))
    }
}
