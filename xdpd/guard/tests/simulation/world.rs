//! Plays a mix: clients send and try again, services answer, and the guard takes a step every 100 ms.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashSet};
use std::time::Duration;

use fastrand::Rng;
use xdpd_abi::context::Packet;
use xdpd_abi::sources::visits::Reply;
use xdpd_guard::{Event, Measure, MeasureId, Observations, Sample, Server, StackCounts, Watch};
use xdpd_lists::Prefix;
use xdpd_policy::{Guard, GuardMode, Networks, Proto, Sets, Threshold};

use crate::datapath::{Datagram, Datapath, Memory};
use crate::mix::{Answers, Mix};
use crate::{HOLD, MILLISECOND, SECOND, THRESHOLD};

/// The monotonic clock at the start of a mix.
const BOOT: u64 = 5000 * SECOND;
const STEP: u64 = 100 * MILLISECOND;
/// How long a service's queue is, in time.
const QUEUE: u64 = 60 * MILLISECOND;

#[derive(Clone, Copy, Debug, Default)]
pub struct Fate {
    /// Counted from zero.
    pub served_at_try: Option<u8>,
    pub was_known: bool,
}

#[derive(Default)]
pub struct Run {
    /// By request.
    pub fates: Vec<Fate>,
    /// By service: the packets that it had no capacity for.
    pub lost: Vec<u64>,
    /// When a service last lost one.
    pub lost_at: Option<u64>,
    pub attacks: u32,
    pub measures_left: usize,
    /// The floods' packets once the guard has had its time, and those of them that passed.
    pub flooded: u64,
    pub leaked: u64,
    pub diary: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Happening {
    Step,
    /// The rules of the latest step come into force.
    Enforce,
    Request {
        number: usize,
        attempt: u8,
    },
    Flood(usize),
    Answer(usize),
    Handshake(usize),
}

struct Facts {
    address: Option<Prefix>,
    has_nat: bool,
    servers: Vec<Server>,
}

impl xdpd_guard::Host for Facts {
    fn is_own(&self, address: Prefix) -> bool {
        Some(address) == self.address
    }

    fn may_redirect(&self) -> bool {
        self.has_nat
    }

    fn has_ipvs(&self) -> bool {
        false
    }

    fn sees_answers(&self, _: &Sample) -> bool {
        true
    }

    fn servers(&self) -> Option<&[Server]> {
        Some(&self.servers)
    }
}

struct World<'a> {
    mix: &'a Mix,
    /// `None` for the run without the guard.
    datapath: Option<Datapath<'a>>,
    agenda: BinaryHeap<Reverse<(u64, Happening)>>,
    floods: Vec<Datagram>,
    /// The packets that are waiting for their answer, each with its kind of answer.
    waiting: Vec<(Datagram, Reply)>,
    /// By service: when it will have emptied its queue, and its drops in this step.
    busy_until: Vec<u64>,
    drops: Vec<u64>,
    /// By request: how many of its tries have passed.
    deliveries: Vec<u64>,
    greeted: HashSet<(u32, u16)>,
    /// When the kernel may send its next ICMP error.
    icmp_at: u64,
    watch: Watch,
    samples: Vec<(Sample, Option<MeasureId>)>,
    counts: StackCounts,
    next_rules: Vec<(MeasureId, Measure)>,
    run: Run,
}

impl Run {
    pub fn of(mix: &Mix, memory: Option<&Memory>) -> Self {
        let random = &mut Rng::with_seed(mix.seed);
        let (times, floods): (Vec<_>, Vec<_>) =
            mix.floods.iter().flat_map(|flood| flood.packets(random, &mix.services)).unzip();
        let requests = mix
            .requests
            .iter()
            .enumerate()
            .map(|(number, request)| (request.at, Happening::Request { number, attempt: 0 }));
        let steps = (mix.host.guarded_from + STEP..mix.length)
            .step_by(STEP as usize)
            .map(|at| (at, Happening::Step));
        let all = requests.chain(times.into_iter().zip((0..).map(Happening::Flood))).chain(steps);
        let per_service = vec![0; mix.services.len()];
        let mut world = World {
            mix,
            datapath: memory.map(|memory| Datapath::new(memory, mix.host.is_ipv6, mix.seed)),
            agenda: all.map(Reverse).collect(),
            floods,
            waiting: Vec::new(),
            busy_until: per_service.clone(),
            drops: per_service.clone(),
            deliveries: vec![0; mix.requests.len()],
            greeted: HashSet::new(),
            icmp_at: 0,
            watch: Watch::default(),
            samples: Vec::new(),
            counts: StackCounts::default(),
            next_rules: Vec::new(),
            run: Run {
                fates: vec![Fate::default(); mix.requests.len()],
                lost: per_service,
                ..Run::default()
            },
        };
        while let Some(Reverse((now, happening))) = world.agenda.pop() {
            world.happen(happening, now);
        }
        world.run.measures_left = world.watch.measures().count();
        world.run
    }
}

impl<'a> World<'a> {
    fn datapath(&mut self, now: u64) -> Option<&mut Datapath<'a>> {
        self.datapath.as_mut().filter(|_| now >= self.mix.host.guarded_from)
    }

    fn happen(&mut self, happening: Happening, now: u64) {
        match happening {
            Happening::Step => self.step(now),
            Happening::Enforce => {
                let rules = self.next_rules.clone();
                self.datapath(now)
                    .into_iter()
                    .for_each(|datapath| datapath.rules.clone_from(&rules));
            }
            Happening::Request { number, attempt } => self.request(number, attempt, now),
            Happening::Flood(number) => {
                let passed = self.arrive(self.floods[number], false, now).0;
                if passed {
                    self.deliver(self.floods[number], number as u64, now);
                }
                let latest_start =
                    self.mix.floods.iter().map(|flood| flood.time.start).max().unwrap_or(0);
                if now > latest_start.max(self.mix.host.guarded_from) + 2 * SECOND {
                    (self.run.flooded, self.run.leaked) =
                        (self.run.flooded + 1, self.run.leaked + u64::from(passed));
                }
            }
            Happening::Answer(number) => {
                let (packet, reply) = self.waiting[number];
                self.reply(packet, reply, now);
            }
            Happening::Handshake(number) => {
                let packet = self.mix.requests[number].packet;
                self.datapath(now)
                    .into_iter()
                    .for_each(|datapath| datapath.complete_handshake(&packet, BOOT + now));
            }
        }
    }

    fn request(&mut self, number: usize, attempt: u8, now: u64) {
        let request = &self.mix.requests[number];
        let (crowd, service) =
            (&self.mix.crowds[usize::from(request.kind)], &self.mix.services[request.service]);
        let (passed, was_known) = self.arrive(request.packet, true, now);
        self.run.fates[number].was_known |= was_known && attempt == 0;
        // A resolver that gets a truncated answer asks over TCP at once.
        let is_over_tcp = !passed
            && service.port == 53
            && self.has_socket(&request.packet, now)
            && !self.is_shedding();
        let luck = (number as u64) << 2 | self.deliveries[number];
        self.deliveries[number] += u64::from(passed);
        if is_over_tcp || passed && self.deliver(request.packet, luck, now) {
            self.run.fates[number].served_at_try = Some(attempt);
            if is_over_tcp || service.is_tcp {
                self.agenda.push(Reverse((now + crowd.round_trip, Happening::Handshake(number))));
            }
        } else if attempt + 1 < request.tries {
            self.agenda.push(Reverse((
                now + crowd.retry_gap,
                Happening::Request { number, attempt: attempt + 1 },
            )));
        }
    }

    fn is_shedding(&self) -> bool {
        self.next_rules.iter().any(|(_, measure)| measure.remedy.word() == "shed")
    }

    /// The service that a packet is for, if it is running.
    fn service_for(&self, packet: &Datagram, now: u64) -> Option<usize> {
        self.mix.services.iter().position(|service| {
            let is_down =
                service.restarts_at.is_some_and(|time| (time..time + SECOND / 2).contains(&now));
            (service.is_tcp, service.port) == (packet.is_tcp, packet.dport)
                && !is_down
                && !packet.is_stray
        })
    }

    fn has_socket(&self, packet: &Datagram, now: u64) -> bool {
        self.service_for(packet, now).is_some_and(|number| self.mix.services[number].has_socket)
    }

    /// Returns whether the packet passes, and whether its source was known.
    fn arrive(&mut self, packet: Datagram, is_real: bool, now: u64) -> (bool, bool) {
        let has_socket = self.has_socket(&packet, now);
        let Some(datapath) = self.datapath(now) else { return (true, false) };
        let (sample, stopped_by) = datapath.arrive(&packet, has_socket, is_real, BOOT + now);
        self.samples.push((sample, stopped_by));
        (stopped_by.is_none(), sample.is_known)
    }

    fn reply(&mut self, packet: Datagram, reply: Reply, now: u64) {
        self.datapath(now)
            .into_iter()
            .for_each(|datapath| datapath.reply(&packet, reply, BOOT + now));
    }

    /// Returns whether the packet was served. `luck` decides an ordinary loss, alike in both runs.
    fn deliver(&mut self, packet: Datagram, luck: u64, now: u64) -> bool {
        let Some(number) = self.service_for(&packet, now) else {
            self.refuse(packet, now);
            return false;
        };
        let service = &self.mix.services[number];
        self.counts.taken += f64::from(u8::from(!packet.is_tcp));
        let is_unlucky = Rng::with_seed(luck).f64() < service.usual_loss;
        let is_full = self.busy_until[number] > now + QUEUE;
        if is_unlucky || is_full {
            self.drops[number] += u64::from(service.has_socket);
            self.run.lost[number] += u64::from(is_full);
            self.run.lost_at = self.run.lost_at.max(is_full.then_some(now));
            return false;
        }
        let done_at = self.busy_until[number].max(now)
            + service.capacity.map_or(0, |capacity| SECOND / capacity);
        self.busy_until[number] = done_at;
        let answer = match service.answers {
            _ if packet.is_tcp => Some((0, Reply::SynAck)),
            _ if !packet.is_valid => None,
            Answers::After(delay) => {
                let mut own = self.mix.crowds.iter().filter(|crowd| crowd.service == number);
                let is_rush = own.any(|crowd| crowd.time.start > 0 && crowd.time.contains(&now));
                Some((delay + u64::from(is_rush) * service.delay_in_rush, Reply::Answer))
            }
            Answers::FromAnotherPort => Some((0, Reply::Other)),
            Answers::Seldom => (self.greeted.insert((packet.client, packet.dport))
                || luck.is_multiple_of(61))
            .then_some((0, Reply::Answer)),
            Answers::Never => None,
        };
        if let Some((delay, reply)) = answer.filter(|_| self.datapath.is_some()) {
            self.agenda.push(Reverse((done_at + delay, Happening::Answer(self.waiting.len()))));
            self.waiting.push((packet, reply));
        }
        true
    }

    fn refuse(&mut self, packet: Datagram, now: u64) {
        if self.mix.host.has_firewall {
            return;
        }
        self.counts.udp_without_socket += f64::from(u8::from(!packet.is_tcp));
        // The kernel limits its ICMP errors to a twentieth of the threshold, but not its resets.
        if packet.is_tcp || now >= self.icmp_at {
            self.icmp_at = if packet.is_tcp { self.icmp_at } else { now + 20 * SECOND / THRESHOLD };
            self.reply(packet, Reply::Refusal, now);
        }
    }

    fn servers(&mut self, now: u64) -> Vec<Server> {
        let mut servers = Vec::new();
        for (service, drops) in self.mix.services.iter().zip(&mut self.drops) {
            let is_down =
                service.restarts_at.is_some_and(|time| (time..time + SECOND / 2).contains(&now));
            let proto = if service.is_tcp { Proto::TCP } else { Proto::UDP };
            let server = Server {
                proto,
                address: None,
                port: service.port.into(),
                drops: std::mem::take(drops),
                is_queue_full: false,
            };
            if service.has_socket && !is_down {
                servers.push(server);
                servers.extend((service.port == 53).then_some(Server {
                    proto: Proto::TCP,
                    drops: 0,
                    ..server
                }));
            }
        }
        servers
    }

    fn step(&mut self, now: u64) {
        let servers = self.servers(now);
        let Some(datapath) = &self.datapath else { return };
        let family = if datapath.is_ipv6 { Packet::IPV6 } else { Packet::IPV4 };
        let host = &Facts {
            address: xdpd_guard::address(family, datapath.own_address()),
            has_nat: self.mix.host.has_nat,
            servers,
        };
        let settings = &Guard {
            mode: Some(GuardMode::Enforce),
            threshold: Some(Threshold::new(THRESHOLD, 100_000_000)),
            ..Guard::default()
        };
        let (samples, mut counts) =
            (std::mem::take(&mut self.samples), std::mem::take(&mut self.counts));
        if now == self.mix.host.guarded_from + STEP && self.mix.host.guarded_from > 0 {
            // The daemon reads the counters from when it starts to watch.
            let share = STEP as f64 / now as f64;
            counts = StackCounts {
                udp_without_socket: counts.udp_without_socket * share,
                taken: samples.len() as f64,
                ..counts
            };
        }
        let seen = Observations {
            samples,
            seconds: STEP as f64 / SECOND as f64,
            counts,
            host,
            memory: datapath.memory,
            networks: &Networks::of(settings, &Sets::new()),
            hold: Duration::from_nanos(HOLD),
        };
        for event in self.watch.step(BOOT + now, seen) {
            self.run.attacks += u32::from(matches!(event, Event::AttackStarted { .. }));
            let what = match event {
                Event::Flooded { .. } => continue,
                Event::MeasureTaken { id, measure, .. } => {
                    format!("{id:?} {:?} {measure}", measure.evidence)
                }
                other => format!("{other:?}"),
            };
            self.run.diary.push(format!("{} ms: {what}", now / MILLISECOND));
        }
        self.next_rules =
            self.watch.measures().map(|(id, _, measure)| (id, measure.clone())).collect();
        self.agenda.push(Reverse((now + STEP / 2, Happening::Enforce)));
    }
}
