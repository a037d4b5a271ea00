//! Does to a packet what the eBPF programs would, with the same memory of sources.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};

use bytemuck::Zeroable;
use fastrand::Rng;
use xdpd_abi::context::{Address, Packet};
use xdpd_abi::inspection::State;
use xdpd_abi::outcomes::Outcome;
use xdpd_abi::sampling::Sampled;
use xdpd_abi::sources::challenge::{self, Admission, Attempt};
use xdpd_abi::sources::known::{Known, Proof};
use xdpd_abi::sources::traffic::{self, Progress};
use xdpd_abi::sources::visits::Reply;
use xdpd_abi::sources::{self, Client, Header, LINE_WORDS, LINES, Service, Source, shed};
use xdpd_guard::{Measure, MeasureId, Remedy, Sample};

use crate::{SECOND, THRESHOLD};

/// What the packets of some senders look like.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub sport: Option<u16>,
    pub lengths: (u16, u16),
    pub start: Option<[u8; 4]>,
    pub window: u16,
}

/// A UDP packet or a SYN.
#[derive(Clone, Copy, Debug)]
pub struct Datagram {
    pub client: u32,
    pub is_tcp: bool,
    pub sport: u16,
    pub dport: u16,
    pub length: u16,
    pub start: u64,
    pub window: u16,
    /// Whether a service would answer it.
    pub is_valid: bool,
    /// An ACK in place of a SYN.
    pub is_stray: bool,
}

impl Shape {
    pub fn packet(self, random: &mut Rng, client: u32, is_tcp: bool, dport: u16) -> Datagram {
        let noise = random.u64(..);
        Datagram {
            client,
            is_tcp,
            sport: self.sport.filter(|_| !is_tcp).unwrap_or(random.u16(32_768..)),
            dport,
            length: if is_tcp { 0 } else { random.u16(self.lengths.0..=self.lengths.1) },
            start: self
                .start
                .map_or(noise, |start| noise << 32 | u64::from(u32::from_le_bytes(start))),
            window: self.window,
            is_valid: false,
            is_stray: false,
        }
    }
}

/// The map of sources. It notes which lines were used, so that it can be cleared quickly.
pub struct Memory {
    words: Vec<Cell<u64>>,
    used: RefCell<Vec<u32>>,
}

#[derive(Clone, Copy)]
pub struct Line<'a>(&'a [Cell<u64>; LINE_WORDS]);

impl sources::Line for Line<'_> {
    fn load(self, at: usize) -> u64 {
        self.0[at % LINE_WORDS].get()
    }

    fn store(self, at: usize, value: u64) {
        self.0[at % LINE_WORDS].set(value);
    }

    fn add(self, at: usize, more: u64) {
        self.store(at, self.load(at).wrapping_add(more));
    }

    fn set_bits(self, at: usize, bits: u64) {
        self.store(at, self.load(at) | bits);
    }
}

impl sources::Memory for Memory {
    type Line<'a> = Line<'a>;

    fn line(&self, number: u32) -> Option<Line<'_>> {
        if number != 0 {
            self.used.borrow_mut().push(number);
        }
        self.words.as_chunks().0.get(number as usize).map(Line)
    }
}

impl Memory {
    pub fn new() -> Self {
        Self { words: vec![Cell::new(0); LINES as usize * LINE_WORDS], used: RefCell::default() }
    }

    pub fn reset(&self, seed: u64) {
        for number in self.used.take() {
            self.words[number as usize * LINE_WORDS..][..LINE_WORDS]
                .iter()
                .for_each(|word| word.set(0));
        }
        let mut random = Rng::with_seed(seed);
        Header::Secret.set(self, random.u64(..));
        Header::SecretFactor.set(self, random.u64(..));
        Header::Remember.set(self, 80_000);
        Header::PassCost.set(self, 2 * SECOND / THRESHOLD);
    }
}

pub struct Datapath<'a> {
    pub memory: &'a Memory,
    pub is_ipv6: bool,
    pub rules: Vec<(MeasureId, Measure)>,
    flows: HashSet<(u32, u16, u16)>,
    /// The UDP ports that have answered a request.
    served: HashSet<u16>,
    /// When each plain limit's bucket is full again.
    limits: HashMap<MeasureId, u64>,
    random: Rng,
}

impl<'a> Datapath<'a> {
    pub fn new(memory: &'a Memory, is_ipv6: bool, seed: u64) -> Self {
        memory.reset(seed);
        let (flows, served, limits) = Default::default();
        Self {
            memory,
            is_ipv6,
            rules: Vec::new(),
            flows,
            served,
            limits,
            random: Rng::with_seed(seed),
        }
    }

    fn address(&self, number: u32) -> Address {
        match self.is_ipv6 {
            true => Address { high: 0x2001 << 48 | u64::from(number) << 16, low: 1 },
            false => Address { high: u64::from(number) << 32, low: 0 },
        }
    }

    pub fn own_address(&self) -> Address {
        self.address(0xC612_0001)
    }

    fn keys(&self, packet: &Datagram) -> (Source, Service) {
        let source =
            Source::of(self.memory, Client::new(self.address(packet.client), !self.is_ipv6));
        let proto = if packet.is_tcp { 6 } else { 17 };
        (source, Service::of(self.memory, self.own_address(), proto, packet.dport.into()))
    }

    fn sample(&self, datagram: &Datagram, has_socket: bool) -> Sample {
        let (ip_length, header) =
            (if self.is_ipv6 { 40 } else { 20 }, if datagram.is_tcp { 20 } else { 8 });
        let transport_length = header + datagram.length;
        let (mut ip, mut tcp, mut record) = ([0_u8; 16], [0_u8; 16], Sampled::zeroed());
        let (at, length) =
            if self.is_ipv6 { (4, transport_length) } else { (2, ip_length + transport_length) };
        ip[at..at + 2].copy_from_slice(&length.to_be_bytes());
        (tcp[12], tcp[13]) = (0x50, if datagram.is_stray { 0x10 } else { 0x02 });
        tcp[14..].copy_from_slice(&datagram.window.to_be_bytes());
        record.packet = Packet {
            src: self.address(datagram.client),
            dst: self.own_address(),
            traits: if self.is_ipv6 { Packet::IPV6 } else { Packet::IPV4 }
                | (u32::from(datagram.is_tcp) * Packet::TCP),
            frame_length: (14 + ip_length + transport_length).into(),
            transport_offset: (14 + ip_length).into(),
            network_offset: 14,
            transport_length,
            proto: if datagram.is_tcp { 6 } else { 17 },
            sport: datagram.sport.into(),
            dport: datagram.dport.into(),
            ip_header: bytemuck::cast(ip),
            transport_header: bytemuck::cast(tcp),
            ..Packet::zeroed()
        };
        record.frame[usize::from(14 + ip_length + header)..][..8]
            .copy_from_slice(&datagram.start.to_le_bytes());
        record.trace.outcome = Outcome::Pass as u32;
        record.trace.state =
            if has_socket && !datagram.is_stray { State::Listening } else { State::Unknown } as u8;
        record.is_served = (!datagram.is_tcp && self.served.contains(&datagram.dport)).into();
        Sample::new(&record, 1.0)
    }

    /// Runs the rules. Returns the packet's sample, and the measure that has stopped it.
    ///
    /// `is_real` says whether the sender reacts to a SYN proof, and `speaks_tcp` whether it comes
    /// back over TCP after a truncated answer.
    pub fn arrive(
        &mut self,
        packet: &Datagram,
        has_socket: bool,
        is_real: bool,
        now: u64,
    ) -> (Sample, Option<MeasureId>) {
        let (memory, keys) = (self.memory, self.keys(packet));
        let mut sample = self.sample(packet, has_socket);
        sample.is_known =
            Known::of(memory, keys.0, now).is_some_and(|known| known.is_known(keys.1));
        let flow = (packet.client, packet.sport, packet.dport);
        let (is_old_flow, is_lucky) = (self.flows.contains(&flow), self.random.u8(..) == 0);
        let mut has_passed = false;
        for (id, measure) in self
            .rules
            .iter()
            .filter(|(_, measure)| measure.signature.accepts(&sample))
            .collect::<Vec<_>>()
        {
            let is_stopped = match measure.remedy {
                remedy if remedy.trickles() && is_lucky => {
                    sample.is_trickled = true;
                    false
                }
                Remedy::Unwanted | Remedy::Signature => true,
                Remedy::Challenge | Remedy::Probe if has_passed || sample.is_known => false,
                Remedy::Challenge | Remedy::Probe => {
                    has_passed = true;
                    !self.passes_challenge(packet, keys, is_real, now)
                }
                Remedy::Cookies => !is_real,
                Remedy::Limit(rate) => {
                    let full_at = self.limits.entry(*id).or_default();
                    let is_over = *full_at > now + SECOND;
                    *full_at = now.max(*full_at)
                        + u64::from(!is_over) * SECOND / rate.units_per_seconds().0;
                    is_over
                }
                Remedy::Shed(rate) => {
                    let rank = shed::rank(memory, keys, now, is_old_flow);
                    !shed::admits(
                        memory,
                        id.0 as u32,
                        rank,
                        now,
                        SECOND / rate.units_per_seconds().0,
                    )
                }
            };
            if is_stopped {
                if !measure.remedy.drops() && !packet.is_tcp {
                    traffic::note_arrival(memory, keys, now, is_old_flow, false);
                }
                sample.outcome = Outcome::DropRule;
                return (sample, Some(*id));
            }
        }
        if !packet.is_tcp {
            self.flows.insert(flow);
            if let Some((visit, true)) = traffic::note_arrival(memory, keys, now, is_old_flow, true)
            {
                traffic::learn(memory, keys, now, Progress::of(visit, now), || has_socket);
            }
        }
        (sample, None)
    }

    fn passes_challenge(
        &self,
        packet: &Datagram,
        keys: (Source, Service),
        is_real: bool,
        now: u64,
    ) -> bool {
        let memory = self.memory;
        if !packet.is_tcp {
            return challenge::of_packet(memory, keys, now) != Admission::Refused;
        }
        let attempt =
            Attempt::new(memory, u64::from(packet.client) << 16 | u64::from(packet.sport), keys.1);
        let proof = attempt.proof(packet.start as u32);
        let judge = || {
            let passes = challenge::of_syn(memory, attempt.keys(proof), now) != Admission::Refused;
            traffic::note_arrival(memory, attempt.keys(proof), now, false, passes);
            passes
        };
        judge()
            || is_real && {
                attempt.note_reset(memory, proof, now);
                judge()
            }
    }

    /// Notes what leaves for the sender of `packet`.
    pub fn reply(&mut self, packet: &Datagram, reply: Reply, now: u64) {
        match reply {
            Reply::Other => traffic::note_reply(
                self.memory,
                self.keys(&Datagram { dport: 9, ..*packet }),
                now,
                Reply::Answer,
            ),
            _ => traffic::note_reply(self.memory, self.keys(packet), now, reply),
        }
        if reply == Reply::Answer {
            self.served.insert(packet.dport);
        }
    }

    pub fn complete_handshake(&self, packet: &Datagram, now: u64) {
        let keys = self.keys(packet);
        traffic::prove(self.memory, keys.0, now, Proof::Handshake);
        traffic::note_connection(self.memory, keys, now);
    }
}
