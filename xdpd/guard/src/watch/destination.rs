//! The attack on an address or a prefix, and the measures that are held for it.

use std::collections::{BTreeMap, BTreeSet};

use xdpd_lists::Prefix;

use super::events::{Event, MeasureId};
use super::history::Step;
use crate::SECOND;
use crate::evidence::{Judged, Vector};
use crate::measures::{Layer, Measure, Remedy, Shedding};
use crate::packets::Volume;

/// The most rules for one destination.
const MAX_MEASURES: usize = 16;
/// A measure that has not been needed for this long may make room for one that is.
const IDLE: u64 = 2 * SECOND;

pub struct Held {
    pub id: MeasureId,
    pub measure: Measure,
    /// The step in which the rule was last written. Its effect shows fully two steps later.
    pub written_in: u64,
    pub needed_at: u64,
    /// The share of what it stops that is the flood, going by what has become of its trickle.
    pub flood_share: f64,
    /// How many trickled packets that share rests on.
    pub verdicts: u32,
    /// What it has stopped in the step that was judged last, per second.
    pub rate: Volume,
    pub shedding: Option<Shedding>,
    /// Whether the service's losses show at its socket, so that its answers need not be counted.
    pub has_socket_lost: bool,
}

impl Held {
    pub fn new(id: MeasureId, measure: Measure, written_in: u64, now: u64) -> Self {
        Self {
            id,
            measure,
            written_in,
            needed_at: now,
            flood_share: 1.0,
            verdicts: 0,
            rate: Volume::default(),
            shedding: None,
            has_socket_lost: false,
        }
    }

    /// Puts a changed form of the measure in its place, if it differs.
    pub fn rewrite(
        &mut self,
        destination: Prefix,
        measure: Measure,
        step: u64,
        events: &mut Vec<Event>,
    ) {
        if measure != self.measure {
            (self.measure, self.written_in) = (measure.clone(), step);
            events.push(Event::MeasureTaken { destination, id: self.id, measure });
        }
    }

    pub fn was_in_force_for(&self, step: &Step) -> bool {
        step.number >= self.written_in + 2
    }

    /// Whether the rule is there to stop this packet. A limit lets such packets through on purpose.
    pub fn is_against(&self, judged: &Judged) -> bool {
        !matches!(self.measure.remedy, Remedy::Shed(_))
            && self.measure.signature.accepts(&judged.sample)
    }

    pub fn note_verdict(&mut self, is_flood: bool) {
        self.verdicts += 1;
        self.flood_share += (f64::from(u8::from(is_flood)) - self.flood_share) / 8.0;
    }

    /// The flood that it stops, per second.
    pub fn flood(&self) -> Volume {
        self.rate * self.flood_share
    }
}

pub struct Destination {
    pub address: Prefix,
    /// When its flood was last seen. `None` while there is no attack, but only a probe.
    pub flooded_at: Option<u64>,
    pub held: Vec<Held>,
}

impl Destination {
    pub fn new(address: Prefix) -> Self {
        Self { address, flooded_at: None, held: Vec::new() }
    }

    pub fn is_attacked(&self) -> bool {
        self.flooded_at.is_some()
    }

    /// The flood that its measures stop, per second.
    pub fn stopped_flood(&self) -> Volume {
        self.held.iter().map(Held::flood).sum()
    }

    pub fn note_flood(&mut self, now: u64, events: &mut Vec<Event>) {
        if self.flooded_at.replace(now).is_none() {
            events.push(Event::AttackStarted { destination: self.address });
        }
    }

    pub fn measures_for(&self, vector: Vector) -> impl Iterator<Item = &Measure> {
        self.held.iter().map(|held| &held.measure).filter(move |measure| measure.vector == vector)
    }

    pub fn find(&mut self, vector: Vector, layer: Layer) -> Option<&mut Held> {
        self.held
            .iter_mut()
            .find(|held| (held.measure.vector, held.measure.layer) == (vector, layer))
    }

    /// Holds a measure, in place of the one in its layer. `new` has an unused id. Returns `None`
    /// if there is no room.
    pub fn hold(
        &mut self,
        new: Held,
        has_room: bool,
        events: &mut Vec<Event>,
    ) -> Option<&mut Held> {
        let (vector, layer, destination) = (new.measure.vector, new.measure.layer, self.address);
        if self.find(vector, layer).is_none() && (!has_room || self.held.len() >= MAX_MEASURES) {
            let idle = self.held.iter().filter(|held| new.needed_at - held.needed_at > IDLE);
            let idlest = idle.min_by_key(|held| held.needed_at)?.id;
            self.lift(|held| held.id == idlest, events);
        }
        let taken = |held: &Held| Event::MeasureTaken {
            destination,
            id: held.id,
            measure: held.measure.clone(),
        };
        match self.find(vector, layer) {
            Some(old) if old.measure == new.measure => old.needed_at = new.needed_at,
            Some(old) => {
                *old = Held { id: old.id, shedding: old.shedding.take(), rate: old.rate, ..new };
                events.push(taken(old));
            }
            None => {
                events.push(taken(&new));
                self.held.push(new);
                self.held.sort_by_key(|held| held.measure.layer);
            }
        }
        self.find(vector, layer)
    }

    /// Keeps a vector's challenge for now. A drop on top of it may leave it nothing to stop, but it
    /// has to be there when the flood changes.
    pub fn keep(&mut self, vector: Vector, now: u64) {
        let base =
            self.find(vector, Layer::Base).filter(|base| base.measure.remedy != Remedy::Probe);
        base.into_iter().for_each(|base| base.needed_at = now);
    }

    pub fn lift(&mut self, is_due: impl Fn(&Held) -> bool, events: &mut Vec<Event>) {
        let lifted = self.held.extract_if(.., |held| is_due(held));
        events.extend(
            lifted.map(|held| Event::MeasureLifted { destination: self.address, id: held.id }),
        );
    }

    pub fn end(&mut self, events: &mut Vec<Event>) {
        self.lift(|_| true, events);
        events.extend(
            self.flooded_at.take().map(|_| Event::AttackEnded { destination: self.address }),
        );
    }
}

/// The destinations that are attacked or probed. One may lie inside another.
#[derive(Default)]
pub struct Destinations {
    all: BTreeMap<Prefix, Destination>,
    /// The lengths of their prefixes.
    lengths: BTreeSet<u8>,
}

impl Destinations {
    pub fn get(&self, destination: Prefix) -> Option<&Destination> {
        self.all.get(&destination)
    }

    pub fn get_mut(&mut self, destination: Prefix) -> Option<&mut Destination> {
        self.all.get_mut(&destination)
    }

    pub fn get_or_add(&mut self, destination: Prefix) -> &mut Destination {
        self.lengths.insert(destination.length());
        self.all.entry(destination).or_insert_with(|| Destination::new(destination))
    }

    /// A prefix comes before the destinations inside it.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &Destination> + ExactSizeIterator {
        self.all.values()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Destination> {
        self.all.values_mut()
    }

    /// Those that contain an address, the narrowest first.
    pub fn around(&self, address: Prefix) -> impl Iterator<Item = &Destination> {
        let lengths = self.lengths.range(..=address.length()).rev();
        lengths.filter_map(move |&length| self.all.get(&address.widened(length)))
    }

    pub fn is_attacked(&self, destination: Prefix) -> bool {
        self.get(destination).is_some_and(Destination::is_attacked)
    }

    /// Whether neither the address nor a prefix around it is attacked.
    pub fn is_calm(&self, address: Prefix) -> bool {
        !self.around(address).any(Destination::is_attacked)
    }

    pub fn remove_idle(&mut self) {
        self.all.retain(|_, own| own.is_attacked() || !own.held.is_empty());
        self.lengths = self.all.keys().map(|prefix| prefix.length()).collect();
    }
}
