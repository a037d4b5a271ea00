//! Looks up what became of a sampled packet, in its client's visit.

use xdpd_abi::context::Packet;
use xdpd_abi::sources::known::Known;
use xdpd_abi::sources::visits::{self, Reply, Visit};
use xdpd_abi::sources::{Client, Memory, Service, Source, filter, services};

use super::vector::Vector;
use crate::SECOND;
use crate::packets::Sample;

/// A packet is judged 200 to 300 ms after it came, so a visit up to this age began with it.
const FRESH_AGE: u64 = SECOND * 35 / 100;
const ANSWERING_TIME: u64 = 5 * SECOND;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// The client was answered, or has completed its handshake.
    Taken,
    /// The client was sent a reset or an ICMP error.
    Refused,
    /// The client was sent a SYN-ACK, and has not acknowledged it.
    HalfOpen,
    /// Nothing has left for the client.
    Unanswered,
}

#[derive(Clone, Copy, Debug)]
pub struct Judged {
    pub sample: Sample,
    pub vector: Vector,
    pub verdict: Verdict,
    /// `None` if the client has no visit, or if there is no memory of sources.
    pub visit: Option<Visit>,
    /// Whether its service has just been seen to answer some client.
    pub is_service_answering: bool,
    /// Whether this host may have sent its source anything in the last few minutes.
    pub may_have_exchange: bool,
}

fn keys(memory: &impl Memory, sample: &Sample) -> (Source, Service) {
    let Packet { src, dst, proto, dport, .. } = sample.packet;
    let source = Source::of(memory, Client::new(src, sample.is(Packet::IPV4)));
    (source, Service::of(memory, dst, proto, dport))
}

/// Whether the sample's source is known now.
pub fn look_up_source(memory: &impl Memory, sample: &Sample, now: u64) -> bool {
    let (source, service) = keys(memory, sample);
    Known::of(memory, source, now).is_some_and(|known| known.is_known(service))
}

impl Judged {
    /// The vector is left as for a closed port. Only the list of services can tell better.
    pub fn of(memory: &impl Memory, sample: Sample, now: u64) -> Self {
        let (source, service) = keys(memory, &sample);
        let visit = visits::find(memory, source, service, now);
        let has = |reply| visit.is_some_and(|visit| visit.has(reply));
        let is_taken = match sample.is(Packet::TCP) {
            // A segment for a known source may belong to another connection, and a SYN may be forged
            // in its name.
            true => has(Reply::Answer),
            false => visit.is_some_and(Visit::is_answered),
        };
        let vector = Vector::of(&sample, false);
        let verdict = match vector {
            Vector::StraySegments if has(Reply::Refusal) => Verdict::Refused,
            // These have no visit of their own, so an answer would be to some other packet.
            Vector::StraySegments | Vector::OrphanFragments | Vector::UnaskedIcmp => {
                Verdict::Unanswered
            }
            _ if is_taken => Verdict::Taken,
            _ if has(Reply::SynAck) => Verdict::HalfOpen,
            _ if has(Reply::Refusal) => Verdict::Refused,
            _ if visit.is_none()
                && sample.is_known
                && visits::is_crowded_and_answered(memory, source, now) =>
            {
                Verdict::Taken
            }
            _ => Verdict::Unanswered,
        };
        let is_service_answering =
            services::has_answered_since(memory, service, now.saturating_sub(ANSWERING_TIME));
        let may_have_exchange = !filter::is_stranger(memory, source);
        Self { sample, vector, verdict, visit, is_service_answering, may_have_exchange }
    }

    /// For a sample about which nothing can be looked up.
    pub fn unanswered(sample: Sample) -> Self {
        Self {
            sample,
            vector: Vector::of(&sample, false),
            verdict: Verdict::Unanswered,
            visit: None,
            is_service_answering: false,
            may_have_exchange: false,
        }
    }

    pub fn is_taken(&self) -> bool {
        self.verdict == Verdict::Taken
    }

    /// Whether the service itself has answered, and not just something else on the host.
    pub fn is_answered_by_service(&self) -> bool {
        self.is_taken() && self.visit.is_some_and(|visit| visit.has(Reply::Answer))
    }

    /// Whether anything was seen to come back from the address and port that the packet went to.
    pub fn has_reply(&self) -> bool {
        let replies = [Reply::Answer, Reply::SynAck, Reply::Refusal];
        self.visit.is_some_and(|visit| replies.into_iter().any(|reply| visit.has(reply)))
    }

    /// Whether this is among its client's first packets, so that no earlier one can have been answered.
    pub fn is_fresh(&self, now: u64) -> bool {
        self.visit.is_some_and(|visit| visit.age(now) <= FRESH_AGE)
    }

    /// Whether the client has sent more than its first try.
    pub fn has_retried(&self) -> bool {
        self.visit.is_some_and(|visit| visit.retries() > 0)
    }
}
