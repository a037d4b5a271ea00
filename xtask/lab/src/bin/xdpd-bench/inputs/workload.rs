//! The frames that a program is timed on, each with the verdict that it must get.

use std::net::{IpAddr, Ipv4Addr};

use fastrand::Rng;
use xdpd_lab::Program;
use xdpd_lab::frame::{ACK, Packet, checksum};

use super::layout::{PATCH_OFFSET, Patch};
use super::prefixes::{List, public_ipv4};

/// Too many frames for a branch predictor to learn, yet their patches fit in a megabyte.
pub const FEW: usize = 1 << 16;
/// Enough frames to reach all over a large table.
pub const MANY: usize = 1 << 20;

pub struct Workload {
    /// The frame that each patch is applied to.
    pub template: Vec<u8>,
    pub patches: Vec<Patch>,
    pub verdicts: Vec<u8>,
}

/// The fields in which IPv4 frames differ.
#[derive(Clone, Copy)]
pub struct Flow {
    pub src: u32,
    pub dst: u32,
    pub proto: u8,
    pub sport: u16,
    pub dport: u16,
    pub flags: u8,
}

impl Flow {
    /// UDP from anywhere to the lab's own address.
    pub fn random(random: &mut Rng) -> Self {
        Self {
            src: public_ipv4(random),
            dst: Ipv4Addr::new(198, 18, 0, 1).to_bits(),
            proto: xdpd_lab::frame::UDP,
            sport: random.u16(1024..),
            dport: random.u16(1024..),
            flags: ACK,
        }
    }
}

fn patch_of(bytes: &[u8]) -> Patch {
    [0, 8].map(|offset| u64::from_ne_bytes(bytes[offset..offset + 8].try_into().unwrap()))
}

pub fn drop_if(listed: bool) -> u32 {
    if listed { Program::DROP } else { Program::PASS }
}

impl Workload {
    /// Makes frames of 60 bytes. What follows the ports is a valid header for both UDP and TCP.
    pub fn ipv4(flows: impl IntoIterator<Item = (Flow, u32)>) -> Self {
        let mut template = Packet::default().bytes();
        template[40..48].copy_from_slice(&[0, 0, 0, 0, 0, 0, 0x50, ACK]);
        let mut frame = template.clone();
        let patch = |(flow, verdict): (Flow, u32)| {
            frame[22..26].copy_from_slice(&[flow.flags, flow.proto, 0, 0]);
            frame[26..30].copy_from_slice(&flow.src.to_be_bytes());
            frame[30..34].copy_from_slice(&flow.dst.to_be_bytes());
            frame[34..36].copy_from_slice(&flow.sport.to_be_bytes());
            frame[36..38].copy_from_slice(&flow.dport.to_be_bytes());
            let sum = checksum(&frame[14..34]);
            frame[24..26].copy_from_slice(&sum);
            (patch_of(&frame[PATCH_OFFSET..]), verdict as u8)
        };
        let (patches, verdicts) = flows.into_iter().map(patch).unzip();
        Self { template, patches, verdicts }
    }

    /// Makes [`FEW`] random flows, applies `change` to each, and expects one verdict for all.
    pub fn flows(verdict: u32, change: impl Fn(Flow) -> Flow) -> Self {
        Self::random_flows(FEW, verdict, change)
    }

    /// Like [`Self::flows`], but from about as many sources as the limiter has buckets.
    pub fn spoofed(verdict: u32, change: impl Fn(Flow) -> Flow) -> Self {
        Self::random_flows(MANY, verdict, change)
    }

    fn random_flows(count: usize, verdict: u32, change: impl Fn(Flow) -> Flow) -> Self {
        let mut random = Rng::with_seed(5);
        Self::ipv4((0..count).map(|_| (change(Flow::random(&mut random)), verdict)))
    }

    pub fn frames(&self) -> impl Iterator<Item = Vec<u8>> {
        self.patches.iter().map(|patch| {
            let mut frame = self.template.clone();
            frame[PATCH_OFFSET..][..16].copy_from_slice(patch.map(u64::to_ne_bytes).as_flattened());
            frame
        })
    }

    /// Turns the frames into fragments at `offset`, in units of 8 bytes, with more to follow. That
    /// spoils the IP checksum, which no program checks.
    pub fn into_fragments(mut self, offset: u16) -> Self {
        self.template[20..22].copy_from_slice(&(1 << 13 | offset).to_be_bytes());
        self
    }

    /// Half the frames come from listed sources, and must be dropped.
    pub fn half_listed(list: &List) -> Self {
        let sources = list.sources(if list.prefixes.len() > 10_000 { MANY } else { FEW });
        let (mut random, mut flows) = (Rng::with_seed(6), Vec::new());
        let template = Packet::default().from("2001:db8::2").bytes();
        let mut ipv6 = Self { template, patches: Vec::new(), verdicts: Vec::new() };
        for (source, listed) in sources {
            match source {
                IpAddr::V4(src) => flows
                    .push((Flow { src: src.into(), ..Flow::random(&mut random) }, drop_if(listed))),
                IpAddr::V6(src) => {
                    ipv6.patches.push(patch_of(&src.octets()));
                    ipv6.verdicts.push(drop_if(listed) as u8);
                }
            }
        }
        if list.is_ipv4() { Self::ipv4(flows) } else { ipv6 }
    }
}
