//! Makes up a host, its services and their real clients.

use std::ops::Range;

use fastrand::Rng;

use crate::datapath::{Datagram, Shape};
use crate::floods::{Flood, Target};
use crate::{HOLD, MILLISECOND, SECOND, THRESHOLD};

/// How a service answers a valid request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Answers {
    After(u64),
    /// Like VXLAN or TFTP.
    FromAnotherPort,
    /// Like a receiver of uploads, which acknowledges a client's first packet and then few.
    Seldom,
    /// Like syslog.
    Never,
}

#[derive(Clone, Debug)]
pub struct Service {
    pub is_tcp: bool,
    pub port: u16,
    /// Without a socket, it is behind NAT.
    pub has_socket: bool,
    pub answers: Answers,
    /// What valid requests start with. An encrypted protocol has nothing of the kind.
    pub magic: Option<[u8; 4]>,
    /// In packets a second.
    pub capacity: Option<u64>,
    /// The share of packets that its socket drops at any rate.
    pub usual_loss: f64,
    /// How much later it answers during a rush.
    pub delay_in_rush: u64,
    /// When it goes down for half a second.
    pub restarts_at: Option<u64>,
}

#[derive(Clone, Copy, Debug)]
pub struct Host {
    pub is_ipv6: bool,
    pub has_nat: bool,
    /// Whether a firewall drops what is for closed ports in silence.
    pub has_firewall: bool,
    /// When the guard is turned on.
    pub guarded_from: u64,
}

/// Clients that behave alike.
#[derive(Clone, Debug)]
pub struct Crowd {
    pub service: usize,
    /// How many addresses share the requests. `None` if each request comes from a new one.
    pub addresses: Option<u32>,
    pub per_second: u64,
    pub time: Range<u64>,
    /// For how long it sends in each second.
    pub duty: u64,
    pub shape: Shape,
    pub tries: u8,
    pub retry_gap: u64,
    /// The time that a SYN-ACK and its ACK take.
    pub round_trip: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct Request {
    pub at: u64,
    pub service: usize,
    /// The number of its crowd.
    pub kind: u8,
    pub tries: u8,
    pub packet: Datagram,
}

pub struct Mix {
    pub seed: u64,
    pub length: u64,
    pub host: Host,
    pub services: Vec<Service>,
    pub crowds: Vec<Crowd>,
    pub kinds: u8,
    pub floods: Vec<Flood>,
    /// In the order of time.
    pub requests: Vec<Request>,
}

pub fn one_of<T: Clone>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())].clone()
}

impl Service {
    fn generate(random: &mut Rng, number: u16, host: Host) -> Self {
        let (is_tcp, is_dns) = (random.u8(..4) == 0, number == 0 && random.u8(..8) == 0);
        let has_socket = !host.has_nat || random.bool();
        let delay = one_of(random, &[0, 0, 0, 20, 120, 400, 900]) * MILLISECOND;
        let others = [Answers::FromAnotherPort, Answers::Seldom, Answers::Never];
        let answers = if is_tcp || is_dns || random.u8(..5) < 3 {
            Answers::After(delay)
        } else {
            one_of(random, &others)
        };
        Self {
            is_tcp: is_tcp && !is_dns,
            port: if is_dns { 53 } else { 1000 + 1111 * number },
            has_socket,
            answers,
            magic: random.bool().then(|| [random.u8(1..), random.u8(1..), random.u8(1..), 7]),
            capacity: (!is_tcp && random.u8(..5) == 0).then(|| random.u64(300..900)),
            usual_loss: if is_tcp || !has_socket {
                0.0
            } else {
                one_of(random, &[0.0, 0.0, 0.0, 0.01, 0.04])
            },
            delay_in_rush: one_of(random, &[0, 0, 250, 400]) * MILLISECOND * u64::from(delay == 0),
            restarts_at: (random.u8(..8) == 0).then(|| random.u64(4 * SECOND..8 * SECOND)),
        }
    }
}

impl Crowd {
    /// Returns a service's usual clients, and perhaps others that come later and look different.
    fn generate(random: &mut Rng, number: usize, service: &Service, length: u64) -> Vec<Self> {
        let shape = |random: &mut Rng| {
            let shortest = one_of(random, &[20, 32, 48, 90, 300, 1200]);
            Shape {
                // Some clients send from a fixed port, and it may be an amplifier's.
                sport: one_of(
                    random,
                    &[None, None, None, None, Some(service.port), Some(500), Some(27_005)],
                ),
                lengths: (shortest, shortest + one_of(random, &[0, 0, 10, 200])),
                start: service.magic,
                window: one_of(random, &[64_240, 65_535, 8192, 29_200]),
            }
        };
        let base = |random: &mut Rng| Self {
            service: number,
            addresses: None,
            per_second: 1,
            time: 0..length,
            duty: SECOND,
            shape: shape(random),
            tries: if service.answers == Answers::Never {
                1
            } else {
                one_of(random, &[3, 3, 3, 2, 1])
            },
            retry_gap: if service.is_tcp { SECOND } else { random.u64(100..1100) * MILLISECOND },
            round_trip: one_of(random, &[1, 20, 50, 120]) * MILLISECOND,
        };
        let mut crowds = vec![match random.u8(..4) {
            0 => Self { addresses: Some(1), per_second: 2, ..base(random) }, // a health check
            1 => Self {
                addresses: Some(random.u32(1..4)),
                per_second: random.u64(20..300),
                ..base(random)
            }, // peers
            _ => Self {
                addresses: Some(random.u32(20..100)),
                per_second: random.u64(60..200),
                ..base(random)
            },
        }];
        if random.bool() {
            // Visitors, who look like the regulars.
            crowds.push(Self {
                per_second: random.u64(5..60),
                shape: crowds[0].shape,
                ..base(random)
            });
        }
        if random.u8(..5) < 2 {
            let start = random.u64(2 * SECOND..7 * SECOND);
            let (time, per_second) = (
                start..start + random.u64(SECOND..5 * SECOND),
                random.u64(THRESHOLD / 2..2 * THRESHOLD),
            );
            let addresses = one_of(random, &[None, None, Some(1), Some(10), Some(300)]);
            let duty = one_of(random, &[SECOND, SECOND, SECOND / 3]);
            // A rush of logins, an upload, a carrier's NAT, or a burst of log lines.
            crowds.push(Self { addresses, per_second, time, duty, ..base(random) });
        }
        crowds
    }

    fn requests(&self, random: &mut Rng, kind: u8, service: &Service) -> Vec<Request> {
        let times = self.time.clone().step_by((SECOND / self.per_second) as usize);
        let request = |(number, at): (u32, u64)| {
            let address = self.addresses.map_or(number, |count| random.u32(..count));
            let client = (100 + u32::from(kind)) << 24 | address.wrapping_mul(257) & 0xFF_FFFF;
            let mut packet = self.shape.packet(random, client, service.is_tcp, service.port);
            if self.addresses.is_some() && !service.is_tcp && self.shape.sport.is_none() {
                packet.sport = 20_000 + address as u16;
            }
            Request {
                at,
                service: self.service,
                kind,
                tries: self.tries,
                packet: Datagram { is_valid: true, ..packet },
            }
        };
        (0..).zip(times.filter(|at| at % SECOND < self.duty)).map(request).collect()
    }
}

impl Mix {
    pub fn generate(seed: u64) -> Self {
        let random = &mut Rng::with_seed(seed);
        // Floods end after nine seconds. At a slow service, that takes three more to show.
        let length = 12 * SECOND + HOLD + 2 * SECOND;
        let host = Host {
            is_ipv6: random.u8(..4) == 0,
            has_nat: random.bool(),
            has_firewall: random.u8(..3) == 0,
            guarded_from: one_of(random, &[0, 0, 0, 0, 5 * SECOND]),
        };
        let services: Vec<_> =
            (0..random.u16(1..4)).map(|number| Service::generate(random, number, host)).collect();
        let all = services.iter().enumerate();
        let crowds: Vec<_> = all
            .flat_map(|(number, service)| Crowd::generate(random, number, service, length))
            .collect();
        let floods = (0..one_of(random, &[0, 1, 1, 2]))
            .map(|_| Flood::generate(random, &services, &crowds))
            .collect();
        let of_crowds = (0..)
            .zip(&crowds)
            .flat_map(|(kind, crowd)| crowd.requests(random, kind, &services[crowd.service]));
        let mut requests: Vec<_> = of_crowds.collect();
        requests.sort_by_key(|request| request.at);
        Self { seed, length, host, services, kinds: crowds.len() as u8, crowds, floods, requests }
    }

    /// Whether the guard may ask a stranger for a second try: at a service that is flooded, or at
    /// a port behind NAT that it may not have seen yet, during a flood at closed ports.
    pub fn may_challenge(&self, request: &Request) -> bool {
        let service = &self.services[request.service];
        let is_probed =
            service.port == 53 && self.crowds.iter().any(|crowd| crowd.per_second > THRESHOLD / 2);
        is_probed
            || self.floods.iter().any(|flood| match flood.target {
                _ if request.at + 2 * SECOND < flood.time.start => false,
                Target::Service(number) => number == request.service,
                Target::ClosedPorts { is_tcp } => is_tcp == service.is_tcp && !service.has_socket,
                Target::StraySegments | Target::Reflection => false,
            })
    }

    /// Whether a later try of the request may come while its service is down.
    pub fn meets_restart(&self, request: &Request) -> bool {
        let last = request.at + 2 * self.crowds[usize::from(request.kind)].retry_gap;
        let restart = self.services[request.service].restarts_at;
        restart.is_some_and(|time| request.at < time + SECOND / 2 && time <= last)
    }

    /// Whether a flood at the service sends each packet twice.
    pub fn has_twins(&self, service: usize) -> bool {
        self.floods
            .iter()
            .any(|flood| flood.target == Target::Service(service) && flood.sends_twice)
    }

    /// Whether such a flood and a rush together need more second tries than the guard allows.
    pub fn is_over_budget(&self, service: usize) -> bool {
        let is_rush = |crowd: &Crowd| crowd.service == service && crowd.per_second >= THRESHOLD / 2;
        self.has_twins(service) && self.crowds.iter().any(is_rush)
    }

    /// Whether real addresses flood the service with requests that it answers.
    pub fn has_botnet(&self, service: usize) -> bool {
        let mut own = self.floods.iter().filter(|flood| flood.target == Target::Service(service));
        own.any(|flood| flood.is_valid && flood.addresses.is_some())
    }

    /// Whether real clients cannot be told from junk at first: the guard is turned on while a
    /// service is over half the threshold, and that service answers late or seldom. Or it is
    /// behind NAT, never answers, and is down at that moment.
    pub fn looks_ignored(&self, number: usize) -> bool {
        let start = self.host.guarded_from;
        let is_early = |time: &Range<u64>| time.start < start + SECOND && time.end > start;
        let crowds = self.crowds.iter().filter(|own| own.service == number && is_early(&own.time));
        let is_busy = crowds.map(|crowd| crowd.per_second).sum::<u64>() >= THRESHOLD / 2
            || self.floods.iter().any(|flood| flood.target == Target::Service(number));
        let is_unforthcoming = match self.services[number].answers {
            Answers::After(delay) => delay > 300 * MILLISECOND && !self.services[number].is_tcp,
            Answers::Seldom => true,
            Answers::Never => {
                let restart = self.services[number].restarts_at;
                !self.services[number].has_socket
                    && restart.is_some_and(|time| time.abs_diff(start) < SECOND)
            }
            Answers::FromAnotherPort => false,
        };
        start > 0 && is_busy && is_unforthcoming
    }

    /// Whether there is evidence against every flood.
    pub fn has_stoppable_floods(&self) -> bool {
        !self.floods.is_empty() && self.floods.iter().all(|flood| flood.is_stoppable(self))
    }
}
