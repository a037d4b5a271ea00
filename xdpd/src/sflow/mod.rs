//! Sends samples to an sFlow collector.

mod datagram;

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, ToSocketAddrs, UdpSocket};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use tracing::warn;
use xdpd_abi::outcomes::Outcome;
use xdpd_policy::Collector;
use xdpd_policy::error::Result;

use crate::engine::{Handle, Snapshot};
use crate::sampling::{Batch, Sampling, TICK};
use datagram::{FlowSample, HEADER_BYTES, MOST_SAMPLES, datagram};

/// How often the collector's name and the way to it are looked up anew, and after a failure.
const RECONNECT: Duration = Duration::from_secs(60);
const RETRY: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Sflow {
    problem: Mutex<Option<String>>,
}

/// The numbers that a collector follows, to see what it has missed.
#[derive(Default)]
struct Counts {
    datagrams: u32,
    /// By the interface's index: its samples, and the packets that they were taken from.
    sources: HashMap<u32, (u32, u32)>,
}

impl Sflow {
    pub fn problem(&self) -> Option<String> {
        self.problem.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    fn set_problem(&self, new: Option<String>) {
        let mut problem = self.problem.lock().unwrap_or_else(PoisonError::into_inner);
        new.iter().filter(|_| new != *problem).for_each(|it| warn!("{it}"));
        *problem = new;
    }

    /// Blocks until the policy has no collector.
    pub fn run(&self, engine: &Handle, sampling: &Arc<Sampling>) -> Result<()> {
        let settings = || engine.snapshot().policy.sflow.clone();
        let (started, mut counts) = (Instant::now(), Counts::default());
        let mut reader = None;
        while let Some(in_use) = settings() {
            let reader = match &reader {
                Some(reader) => reader,
                None => reader.insert(sampling.reader()?),
            };
            let sent = connect(&in_use.collector).and_then(|socket| {
                let (connected, mut sendings) = (Instant::now(), 0);
                while connected.elapsed() < RECONNECT && settings().as_ref() == Some(&in_use) {
                    thread::sleep(TICK);
                    let samples =
                        counts.encode(&reader.take(), &engine.snapshot(), in_use.sample());
                    for samples in samples.chunks(MOST_SAMPLES) {
                        counts.datagrams = counts.datagrams.wrapping_add(1);
                        let (agent, uptime) =
                            (socket.local_addr()?.ip(), started.elapsed().as_millis());
                        socket.send(&datagram(agent, counts.datagrams, uptime as u32, samples))?;
                    }
                    // A refusal shows only at a later sending.
                    sendings += usize::from(!samples.is_empty());
                    if sendings > 1 {
                        self.set_problem(None);
                    }
                }
                Ok(())
            });
            if let Err(cause) = sent {
                self.set_problem(Some(format!(
                    "cannot send sFlow to {}: {cause}",
                    in_use.collector
                )));
                thread::sleep(RETRY);
                drop(reader.take());
            }
        }
        self.set_problem(None);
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
    /// Thins the samples to one packet in `rate`. One that stands for more says so itself.
    fn encode(&mut self, batch: &Batch, now: &Snapshot, rate: u32) -> Vec<Vec<u8>> {
        let slots = now.view.placement.device_slots.iter();
        let indexes: HashMap<_, _> =
            slots.filter_map(|(name, &slot)| Some((slot, now.host.device(name)?.index))).collect();
        let encode = |(record, weight): (&xdpd_abi::sampling::Sampled, u32)| {
            let index = *indexes.get(&record.trace.interface.into())?;
            let (sequence, pool) = self.sources.entry(index).or_default();
            *pool = pool.wrapping_add(weight);
            (fastrand::u32(..rate) < weight).then_some(())?;
            *sequence = sequence.wrapping_add(1);
            let frame_length = record.packet.frame_length;
            let sample = FlowSample {
                sequence: *sequence,
                index,
                rate: rate.max(weight),
                pool: *pool,
                is_dropped: Outcome::stops(record.trace.outcome),
                frame_length,
                header: &record.frame[..HEADER_BYTES.min(frame_length as usize)],
            };
            Some(sample.encode())
        };
        batch.records().filter_map(encode).collect()
    }
}
