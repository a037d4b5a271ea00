//! Sends samples to an sFlow collector.

mod datagram;

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, ToSocketAddrs, UdpSocket};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use xdpd_abi::outcomes::Outcome;
use xdpd_policy::Collector;
use xdpd_policy::error::Result;
use xdpd_proto::v1::Status;

use crate::engine::{Handle, Snapshot};
use crate::logging::note_problem;
use crate::services::sampling::{Batch, Sampling, TICK};
use crate::services::supervisor::{Service, on_thread};
use datagram::{FlowSample, HEADER_BYTES, MAX_SAMPLES, datagram};

/// How often the collector's address and route are looked up, and the pause after a failure.
const RECONNECT: Duration = Duration::from_secs(60);
const RETRY: Duration = Duration::from_secs(2);

pub struct Sflow {
    engine: Handle,
    sampling: Arc<Sampling>,
    problem: Mutex<Option<String>>,
}

/// The sequence numbers from which a collector tells what it has missed.
#[derive(Default)]
struct Counts {
    datagrams: u32,
    /// By the interface's index.
    sources: HashMap<u32, Source>,
}

/// The number of one interface's samples so far, and of the packets that they represent.
#[derive(Default)]
struct Source {
    sequence: u32,
    pool: u32,
}

impl Source {
    /// Decides whether to export a sample that stands for `weight` packets, so that one packet in
    /// `wanted_rate` is exported. If so, counts the sample and returns the rate to put in it.
    ///
    /// The sample pool grows only by that rate, because pmacct ignores the stated rate and uses the
    /// pool's growth since the previous sample. If skipped packets counted too, a sample would get
    /// the weight of whatever traffic happened to come before it.
    fn export(&mut self, weight: u32, wanted_rate: u32) -> Option<u32> {
        let rate = (fastrand::u32(..wanted_rate) < weight).then_some(wanted_rate.max(weight))?;
        self.sequence = self.sequence.wrapping_add(1);
        self.pool = self.pool.wrapping_add(rate);
        Some(rate)
    }
}

impl Service for Sflow {
    const NAME: &str = "sflow";

    fn is_wanted(&self, snapshot: &Snapshot) -> bool {
        snapshot.policy.sflow.is_some()
    }

    async fn run(self: Arc<Self>) -> Result<()> {
        on_thread(self, Self::export).await
    }

    fn add_to_status(&self, _snapshot: &Snapshot, status: &mut Status) {
        status.problems.extend(self.problem.lock().clone());
    }
}

impl Sflow {
    pub fn new(engine: &Handle, sampling: &Arc<Sampling>) -> Self {
        Self { engine: engine.clone(), sampling: sampling.clone(), problem: Mutex::default() }
    }

    /// Sends samples until the policy has no collector.
    fn export(&self) -> Result<()> {
        let Self { engine, sampling, .. } = self;
        let settings = || engine.snapshot().policy.sflow.clone();
        let (started, mut counts) = (Instant::now(), Counts::default());
        let mut reader = None;
        while let Some(in_use) = settings() {
            let reader = reader.get_or_insert_with(|| sampling.reader());
            let sent = connect(&in_use.collector).and_then(|socket| {
                let (connected, mut sendings) = (Instant::now(), 0);
                while connected.elapsed() < RECONNECT && settings().as_ref() == Some(&in_use) {
                    thread::sleep(TICK);
                    let samples =
                        counts.encode(&reader.take(), &engine.snapshot(), in_use.sample());
                    for samples in samples.chunks(MAX_SAMPLES) {
                        counts.datagrams = counts.datagrams.wrapping_add(1);
                        let (agent, uptime) =
                            (socket.local_addr()?.ip(), started.elapsed().as_millis());
                        socket.send(&datagram(agent, counts.datagrams, uptime as u32, samples))?;
                    }
                    // An ICMP error shows only at the next send, so one success proves nothing.
                    sendings += usize::from(!samples.is_empty());
                    if sendings > 1 {
                        *self.problem.lock() = None;
                    }
                }
                Ok(())
            });
            if let Err(cause) = sent {
                let problem = format!("cannot send sFlow to {}: {cause}", in_use.collector);
                note_problem(&mut self.problem.lock(), Some(problem));
                thread::sleep(RETRY);
                drop(reader.take());
            }
        }
        *self.problem.lock() = None;
        Ok(())
    }
}

fn connect(Collector { host, port }: &Collector) -> io::Result<UdpSocket> {
    let address =
        (host.as_str(), *port).to_socket_addrs()?.next().ok_or(io::ErrorKind::NotFound)?;
    let any: IpAddr =
        if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0))?;
    socket.connect(address).map(|()| socket)
}

impl Counts {
    /// Encodes the samples, thinned to one packet in `rate` unless they are already sparser.
    fn encode(&mut self, batch: &Batch, snapshot: &Snapshot, rate: u32) -> Vec<Vec<u8>> {
        let slots = snapshot.view.placement.device_slots.iter();
        let indexes: HashMap<_, _> = slots
            .filter_map(|(name, &slot)| Some((slot, snapshot.host.device(name)?.index)))
            .collect();
        let encode = |(record, weight): (&xdpd_abi::sampling::Sampled, u32)| {
            let index = *indexes.get(&record.trace.interface.into())?;
            let source = self.sources.entry(index).or_default();
            let rate = source.export(weight, rate)?;
            let frame_length = record.packet.frame_length;
            let sample = FlowSample {
                sequence: source.sequence,
                index,
                rate,
                pool: source.pool,
                is_dropped: Outcome::stops(record.trace.outcome),
                frame_length,
                header: &record.frame[..HEADER_BYTES.min(frame_length as usize)],
            };
            Some(sample.encode())
        };
        batch.records().filter_map(encode).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_collector_that_goes_by_the_pool_counts_a_small_flow_beside_a_flood() {
        fastrand::seed(1);
        let (mut source, mut last_seen) = (Source::default(), Source::default());
        let (mut small_flow, mut flood) = (0, 0);
        for _ in 0..16_000 {
            for (weight, counted) in [(1, &mut small_flow), (600, &mut flood)] {
                let Some(stated_rate) = source.export(weight, 20) else { continue };
                // pmacct's formula.
                let rate = (source.pool - last_seen.pool) / (source.sequence - last_seen.sequence);
                assert_eq!(rate, stated_rate);
                *counted += rate;
                last_seen = Source { ..source };
            }
        }
        assert!((14_000..18_000).contains(&small_flow), "{small_flow}");
        assert_eq!(flood, 16_000 * 600);
    }
}
