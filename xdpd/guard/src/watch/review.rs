//! Tests the measures in force: by what they stop, and by what becomes of what they let through.

use itertools::Itertools;
use xdpd_abi::fields::Field;
use xdpd_abi::sources::Memory;

use super::destination::{Destination, Held};
use super::events::{Event, MeasureId, Observations};
use super::history::Step;
use crate::evidence::{
    AnswerPath, Evidence, Host, Judged, ServiceKey, Services, Vector, look_up_source,
};
use crate::measures::{Layer, Measure, Remedy, open_ports};
use crate::packets::Volume;

/// Updates each measure of a destination from one judged step.
pub fn review<H: Host, M: Memory>(
    destination: &mut Destination,
    step: &Step,
    seen: &Observations<'_, H, M>,
    services: &Services,
    now: u64,
    events: &mut Vec<Event>,
) {
    let (address, passed) = (destination.address, step.passed_at(destination.address));
    let enforces = seen.networks.protection(address).enforces();
    let mut too_harsh = Vec::new();
    for position in 0..destination.held.len() {
        let rate = stopped_by(destination, position, step, enforces) / step.seconds;
        let held = &mut destination.held[position];
        held.rate = rate;
        let Measure { vector, evidence, remedy, .. } = held.measure;
        let is_dns = evidence == Evidence::Forged && !vector.is_syns();
        let are_answers_unseen = || {
            services.paths.of(address) != AnswerPath::Seen
                && (!seen.host.is_own(address) || seen.host.has_ipvs())
        };
        // A DNS server answers forged queries like real ones, and unseen answers tell nothing.
        if is_dns
            || enforces && vector.is_syns() && remedy == Remedy::Challenge && are_answers_unseen()
        {
            count_comebacks(held, passed, step, seen.memory, now);
        } else if held.measure.remedy.trickles() {
            let is_test = |judged: &&Judged| {
                (judged.sample.is_trickled || !enforces) && held.is_against(judged)
            };
            let tests = passed.iter().filter(is_test).collect_vec();
            tests.iter().for_each(|judged| held.note_verdict(is_flood(judged, services)));
            let is_at_service =
                matches!(held.measure.vector, Vector::Service { .. } | Vector::Reflection);
            if held.measure.remedy.drops()
                && is_at_service
                && tests.iter().any(|judged| judged.is_taken())
            {
                too_harsh.push((held.id, held.measure.clone()));
            }
        }
    }
    for (id, measure) in too_harsh {
        soften(destination, id, measure, step.number, now, events);
    }
}

/// Whether what became of a trickled packet says that the flood goes on.
fn is_flood(judged: &Judged, services: &Services) -> bool {
    let record = ServiceKey::of(&judged.sample).and_then(|key| services.get(key));
    let is_just_slow =
        record.is_some_and(|record| record.slow_share() > 0.5 && record.never_share < 0.5);
    !judged.is_taken() && !is_just_slow
}

/// What the measure at `position` has stopped in a step, or in report mode would have.
fn stopped_by(destination: &Destination, position: usize, step: &Step, enforces: bool) -> Volume {
    let held = &destination.held[position];
    if enforces {
        return step.stopped_by.get(&held.id).copied().unwrap_or_default();
    }
    let limit = match held.measure.remedy {
        Remedy::Limit(rate) | Remedy::Shed(rate) => Some(rate),
        _ => None,
    };
    let is_first_match = |judged: &&Judged| {
        destination.held.iter().position(|other| other.measure.signature.accepts(&judged.sample))
            == Some(position)
    };
    let matched = step
        .passed_at(destination.address)
        .iter()
        .filter(is_first_match)
        .filter(|judged| limit.is_some() || !judged.is_taken());
    let volume = matched.fold(Volume::default(), |sum, judged| sum.and(&judged.sample, true));
    let load = limit
        .map(|rate| rate.share(volume.packets() / step.seconds, volume.bytes() / step.seconds));
    volume * load.map_or(1.0, |load| (1.0 - 1.0 / load).max(0.0))
}

/// A real client comes back after its challenge. It repeats its SYN or its DNS query, or asks over
/// TCP, which makes it known.
fn count_comebacks(
    held: &mut Held,
    passed: &[Judged],
    step: &Step,
    memory: &impl Memory,
    now: u64,
) {
    // Second tries may come long after the first look at their query, so count them as they pass.
    let is_second_try = |judged: &&Judged| {
        !judged.sample.is_trickled
            && (judged.vector.is_syns() || judged.visit.is_some_and(|visit| visit.retries() == 1))
            && held.is_against(judged)
    };
    let mut second_tries: f64 =
        passed.iter().filter(is_second_try).map(|judged| judged.sample.weight).sum();
    let id = held.id;
    let challenged =
        step.stopped.iter().filter(|(own, _)| *own == id).map(|(_, sample)| sample).collect_vec();
    let (mut all, mut forged) = (0.0, 0.0);
    for sample in &challenged {
        all += sample.weight;
        if !look_up_source(memory, sample, now) && !Judged::of(memory, **sample, now).has_retried()
        {
            let explained = second_tries.min(sample.weight);
            (second_tries, forged) = (second_tries - explained, forged + sample.weight - explained);
        }
    }
    if !challenged.is_empty() {
        let before = f64::from(held.verdicts.min(32));
        held.flood_share = (held.flood_share * before + forged / all * challenged.len() as f64)
            / (before + challenged.len() as f64);
        held.verdicts = held.verdicts.saturating_add(challenged.len() as u32);
    }
}

/// The service has answered a packet that a drop would have stopped. Such strangers get a challenge.
fn soften(
    destination: &mut Destination,
    id: MeasureId,
    measure: Measure,
    step: u64,
    now: u64,
    events: &mut Vec<Event>,
) {
    if measure.layer == Layer::Base && measure.vector == Vector::Reflection {
        let challenge = Measure { remedy: Remedy::Challenge, ..measure };
        destination.hold(Held::new(id, challenge, step + 2, now), true, events);
    } else {
        // A drop at a service lies on top of a challenge, which then takes over.
        destination.lift(|held| held.id == id, events);
    }
}

/// Takes ports that have been opened out of the rules for closed ports.
pub fn spare_open_ports(
    destination: &mut Destination,
    step: u64,
    host: &impl Host,
    services: &Services,
    now: u64,
    events: &mut Vec<Event>,
) {
    for held in &mut destination.held {
        let Vector::ClosedPorts { proto } = held.measure.vector else { continue };
        let (old, place) = (&held.measure.signature, (destination.address, proto));
        let named = old.numbers(Field::Dport);
        let new = if named.is_empty() {
            open_ports(old.clone(), place, host, services, now)
        } else {
            // The rule names a few ports. Its `state` spares one that gets a socket, but not one
            // that NAT begins to lead somewhere.
            let open = services.open_ports(place.0, proto, now).collect_vec();
            let closed = named.into_iter().filter(|port| !open.contains(port)).collect_vec();
            if closed.is_empty() {
                held.needed_at = 0;
            }
            old.clone().with_numbers(Field::Dport, closed)
        };
        held.rewrite(place.0, Measure { signature: new, ..held.measure.clone() }, step, events);
    }
}

/// Describes one step of an attack.
pub fn traffic(destination: &Destination, step: &Step, rate: Volume, enforces: bool) -> Event {
    let stopped = destination.held.iter().enumerate().map(|(position, held)| match enforces {
        true => (held.id, stopped_by(destination, position, step, true)),
        // This step has no verdicts yet, so go by the last one that has.
        false => (held.id, held.rate * step.seconds),
    });
    let stopped = stopped.collect_vec();
    let mut volume = step.traffic.at(destination.address);
    if !enforces {
        let would: Volume = stopped.iter().map(|(_, volume)| *volume).sum();
        volume = Volume {
            passed_packets: (volume.passed_packets - would.dropped_packets).max(0.0),
            passed_bytes: (volume.passed_bytes - would.dropped_bytes).max(0.0),
            ..would + volume
        };
    }
    Event::Flooded { destination: destination.address, volume, rate, stopped }
}
