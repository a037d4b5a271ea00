//! Makes up floods.

use std::ops::Range;

use fastrand::Rng;

use crate::datapath::{Datagram, Shape};
use crate::mix::{Answers, Crowd, Mix, Service, one_of};
use crate::{MILLISECOND, SECOND, THRESHOLD};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Target {
    Service(usize),
    ClosedPorts { is_tcp: bool },
    StraySegments,
    Reflection,
}

#[derive(Clone, Debug)]
pub struct Flood {
    pub target: Target,
    pub time: Range<u64>,
    pub per_second: u64,
    /// How many addresses it uses. `None` if each packet has a new one.
    pub addresses: Option<u32>,
    /// Whether its packets are requests that the service answers.
    pub is_valid: bool,
    pub sends_twice: bool,
    pub shape: Shape,
    /// Whether it takes a new length four times a second.
    pub changes: bool,
    /// For how long it sends in each second.
    pub duty: u64,
}

impl Flood {
    pub fn generate(random: &mut Rng, services: &[Service], crowds: &[Crowd]) -> Self {
        let number = random.usize(..services.len());
        let elsewhere = [
            Target::ClosedPorts { is_tcp: false },
            Target::ClosedPorts { is_tcp: true },
            Target::StraySegments,
            Target::Reflection,
        ];
        let target =
            if random.u8(..3) == 0 { one_of(random, &elsewhere) } else { Target::Service(number) };
        let is_at_udp = target == Target::Service(number) && !services[number].is_tcp;
        let is_valid = is_at_udp && random.u8(..3) == 0;
        let real =
            crowds.iter().find(|crowd| crowd.service == number).map(|crowd| crowd.shape).unwrap();
        let shortest = one_of(random, &[8, 60, 512, 600]);
        let own = Shape {
            sport: if target == Target::Reflection {
                Some(one_of(random, &[53, 123, 1900]))
            } else {
                one_of(random, &[None, None, Some(80)])
            },
            lengths: if target == Target::Reflection {
                (300, 1200)
            } else {
                (shortest, shortest + one_of(random, &[0, 0, 800]))
            },
            start: one_of(random, &[None, Some([0xFF; 4])]),
            window: one_of(random, &[512, 64_240]),
        };
        let shape = match random.u8(..3) {
            _ if is_valid => real,
            0 if target != Target::Reflection => Shape { start: None, ..real },
            _ => own,
        };
        let start = random.u64(3 * SECOND..5 * SECOND);
        Self {
            target,
            time: start..9 * SECOND,
            per_second: random.u64(THRESHOLD * 3 / 2..3 * THRESHOLD),
            addresses: one_of(random, &[None, None, None, Some(5), Some(150)]),
            is_valid,
            sends_twice: is_at_udp && random.u8(..6) == 0,
            shape,
            changes: !is_valid && target != Target::Reflection && random.u8(..4) == 0,
            duty: one_of(random, &[SECOND, SECOND, SECOND, SECOND / 2]),
        }
    }

    /// Returns the packets, each with its time.
    pub fn packets(&self, random: &mut Rng, services: &[Service]) -> Vec<(u64, Datagram)> {
        let mut all = Vec::new();
        let gap = SECOND / self.per_second * (1 + u64::from(self.sends_twice));
        for at in self.time.clone().step_by(gap as usize).filter(|at| at % SECOND < self.duty) {
            let client = self
                .addresses
                .map_or(random.u32(1 << 24..90 << 24), |count| 95 << 24 | random.u32(..count) << 8);
            let (is_tcp, port) = match self.target {
                Target::Service(number) => (services[number].is_tcp, services[number].port),
                Target::ClosedPorts { is_tcp } => (is_tcp, random.u16(10_000..)),
                Target::StraySegments => (true, services[0].port),
                Target::Reflection => (false, random.u16(10_000..)),
            };
            let length = 100 + (at / (SECOND / 4) * 131 % 1200) as u16;
            let shape = if self.changes {
                Shape { lengths: (length, length), ..self.shape }
            } else {
                self.shape
            };
            let packet = shape.packet(random, client, is_tcp, port);
            let packet = Datagram {
                is_valid: self.is_valid,
                is_stray: self.target == Target::StraySegments,
                ..packet
            };
            all.push((at, packet));
            all.extend(self.sends_twice.then_some((at + 100 * MILLISECOND, packet)));
        }
        all
    }

    /// Junk shows only at a service that is seen to answer others from its own port, soon and all
    /// the time. Few senders may be a tunnel, which gets time for a keepalive.
    pub fn is_stoppable(&self, mix: &Mix) -> bool {
        let is_few = self.addresses == Some(5);
        match self.target {
            Target::Service(number) => {
                let service = &mix.services[number];
                let is_prompt =
                    matches!(service.answers, Answers::After(delay) if delay < 150 * MILLISECOND);
                let is_calm = mix
                    .crowds
                    .iter()
                    .all(|crowd| crowd.service != number || crowd.per_second < THRESHOLD / 2);
                service.restarts_at.is_none()
                    && is_calm
                    && (service.is_tcp || is_prompt && !self.is_valid && !self.sends_twice)
            }
            Target::StraySegments => !(is_few && mix.host.has_nat),
            Target::ClosedPorts { .. } | Target::Reflection => true,
        }
    }
}
