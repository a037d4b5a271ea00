//! Floods at the addresses of [`CUSTOMERS`](super::CUSTOMERS): spread over many, or aimed at each.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use fastrand::Rng;

use super::addresses::{Family, real_addresses};
use super::floods::Flood;
use super::services::{TCP_PORT, UDP_PORT};
use crate::frame::{ACK, Packet, TCP};

/// The customers' IPv4 address with this number.
pub fn customer(number: u16) -> IpAddr {
    Ipv4Addr::from(0x0A01_0000 | u32::from(number)).into()
}

/// The customers' IPv6 address in the /64 with this number.
pub fn customer6(number: u16) -> IpAddr {
    Ipv6Addr::new(0x2001, 0xDB8, 0xC, number, 0, 0, 0, 1).into()
}

/// The victims of [`Flood::at_many`] are 64 addresses apart.
pub fn victim_number(number: u16) -> IpAddr {
    customer(number * 64 + 9)
}

impl Flood {
    /// A flood whose packets each go to the address that `aim` chooses.
    pub fn aimed(
        aim: impl Fn(&mut Rng) -> IpAddr,
        shape: impl Fn(Packet, &mut Rng) -> Packet,
    ) -> Self {
        let family = if aim(&mut Rng::new()).is_ipv4() { Family::V4 } else { Family::V6 };
        Self::forged(family, |packet, random| Packet { dst: aim(random), ..shape(packet, random) })
    }

    /// The shape of UDP at ports on which nothing listens.
    pub fn closed_ports(packet: Packet, random: &mut Rng) -> Packet {
        Packet { dport: random.u16(10_000..30_000), ..packet }
    }

    /// The shape of a reflection off servers at `sport`.
    pub fn reflection(sport: u16) -> impl Fn(Packet, &mut Rng) -> Packet {
        move |packet, random| Packet {
            sport,
            payload: vec![0x17; 440],
            ..Self::closed_ports(packet, random)
        }
    }

    /// An equal flood at each of `count` victims. Each gets two vectors, whose ports are its own.
    pub fn at_many(count: u16) -> Self {
        Self::generated(|packet, random| {
            let number = random.u16(..count);
            let packet = Packet { dst: victim_number(number), ..packet };
            match (number + random.u16(..2)) % 4 {
                0 => Self::reflection([19, 111, 389, 1900, 11211][usize::from(number % 5)])(
                    packet, random,
                ),
                1 => Self::syns(TCP_PORT..TCP_PORT + 1)(packet, random),
                2 => Packet { dport: 20_000 + number, ..packet },
                _ => Packet {
                    proto: TCP,
                    flags: ACK,
                    dport: 1000 + number,
                    sequence: random.u32(..),
                    ..packet
                },
            }
        })
    }

    /// Valid requests from real clients to the first `count` IPv4 addresses, in turn.
    pub fn busy_customers(count: u32) -> Self {
        let (clients, random) = (real_addresses(Family::V4, 16_384), &mut Rng::with_seed(1));
        let request = |number: u32| {
            let (src, dst) =
                (clients[number as usize % clients.len()], customer((number % count) as u16));
            Self::requests(UDP_PORT)(
                Packet { src, dst, sport: 40_000, ..Packet::default() },
                random,
            )
            .bytes()
        };
        Self((0..count.max(16_384)).map(request).collect())
    }
}
