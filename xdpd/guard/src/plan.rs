//! Chooses the least harmful measure that stops each attack vector of a flood.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashSet;
use itertools::Itertools;
use xdpd_abi::context::Packet;
use xdpd_abi::fields::Field;
use xdpd_abi::inspection::State;
use xdpd_lists::Prefix;

use crate::calm::Calm;
use crate::class::{Class, Kind};
use crate::marks::{self, MIN_CALM, Mark, have_many_senders};
use crate::measure::{Measure, Remedy};
use crate::sample::{Sample, Threshold, heavy_hitters, packets, share};
use crate::signature::Signature;
use crate::volume::Volume;

/// No decision rests on fewer samples than this.
pub(crate) const MIN_SAMPLES: usize = 20;
/// The most vectors that are sought in one class.
const MAX_VECTORS: usize = 4;
/// The match fields for rules that no real packet can match. More fields would be easier to evade.
const HEADER_FIELDS: &[Field] =
    &[Field::Proto, Field::Sport, Field::Dport, Field::TcpFlags, Field::IcmpType];
pub(crate) const ALL_FIELDS: &[Field] = {
    use Field::*;
    &[Dst, Length, HopLimit, Fragment, Sport, Dport, TcpFlags, TcpWindow, IcmpType, Payload]
};

/// A short window of one interface's traffic, and what is known about the interface.
pub struct Scene<'a> {
    /// The samples that passed, in any state, except those that the measures in force would stop.
    pub passed: &'a [&'a Sample],
    pub seconds: f64,
    pub threshold: Threshold,
    /// A vector with a smaller load per second is not worth a rule.
    pub floor: f64,
    pub calm: &'a Calm,
    /// Whether packets for an address can only be meant for this host's own sockets.
    pub ends_here: &'a dyn Fn(Prefix) -> bool,
    /// Without flow tracking, replies to the host's unconnected sockets look like a reflection.
    pub tracks_flows: bool,
    pub in_force: &'a [&'a Measure],
}

#[derive(Default)]
pub struct Plan<'a> {
    /// Each replaces the measure in force that has the same `core`, if there is one.
    pub measures: Vec<Measure>,
    /// The load per second of the SYNs whose handshakes complete.
    pub real: f64,
    /// The traffic that cannot be told apart from real traffic, the largest first.
    pub(crate) undecided: Vec<(Class, Vec<&'a Sample>)>,
}

impl Plan<'_> {
    pub fn undecided(&self) -> Option<Signature> {
        self.undecided.first().map(|(class, _)| class.signature())
    }

    fn unmatched<'a>(&self, mut samples: Vec<&'a Sample>) -> Vec<&'a Sample> {
        samples.retain(|sample| {
            !self.measures.iter().any(|measure| measure.signature.accepts(sample))
        });
        samples
    }
}

impl<'a> Scene<'a> {
    /// Sums the traffic that the threshold applies to. Later fragments count if most first
    /// fragments are unsolicited.
    pub fn unsolicited(passed: &[&Sample]) -> Volume {
        let firsts =
            passed.iter().copied().filter(|sample| sample.is_first_fragment()).collect_vec();
        let are_suspect = share(&firsts, Sample::is_unsolicited) > 0.5;
        let counts = |sample: &&Sample| {
            sample.is_unsolicited() || are_suspect && sample.is(Packet::LATER_FRAGMENT)
        };
        Volume::of(&passed.iter().copied().filter(counts).collect_vec())
    }

    pub fn plan(&self) -> Plan<'a> {
        let mut plan = Plan::default();
        let suspects =
            self.passed.iter().copied().filter(|sample| sample.is_unsolicited()).collect_vec();
        for core in self.unwanted(&suspects) {
            let flood = plan.unmatched(core.select(&suspects));
            if self.is_vector(&flood) {
                plan.measures.push(self.measure(Remedy::Unwanted, core, &flood, HEADER_FIELDS));
            }
        }
        let familiar = self.calm.senders();
        for (class, flood) in classes(plan.unmatched(suspects.clone())) {
            self.plan_for(class, plan.unmatched(flood), &familiar, &mut plan);
        }
        // A datagram is useless without its first fragment, so drop the later fragments too.
        let firsts = suspects.into_iter().filter(|sample| sample.is_first_fragment()).collect_vec();
        let (orphans, spared) = (Signature::orphans(), plan.unmatched(firsts.clone()));
        let mut measures = plan.measures.iter().chain(self.in_force.iter().copied());
        let has_rule = measures.any(|measure| measure.core == orphans);
        if !has_rule && self.load(&firsts) - self.load(&spared) >= self.floor {
            plan.measures.push(self.measure(Remedy::Unwanted, orphans, &firsts, &[Field::Proto]));
        }
        plan.undecided.sort_by(|a, b| self.load(&b.1).total_cmp(&self.load(&a.1)));
        plan
    }

    pub(crate) fn load(&self, samples: &[&Sample]) -> f64 {
        self.threshold.load(samples.iter().copied()) / self.seconds
    }

    pub(crate) fn is_vector(&self, samples: &[&Sample]) -> bool {
        samples.len() >= MIN_SAMPLES && self.load(samples) >= self.floor
    }

    pub(crate) fn is_local(&self, sample: &Sample) -> bool {
        sample.dst().is_some_and(self.ends_here)
    }

    fn plan_for(
        &self,
        class: Class,
        mut flood: Vec<&'a Sample>,
        familiar: &HashSet<u64>,
        plan: &mut Plan<'a>,
    ) {
        if class.kind == Kind::Syn && self.complete_handshakes(&flood) {
            plan.real += self.load(&flood);
            return;
        }
        for _ in 0..MAX_VECTORS {
            if !self.is_vector(&flood) {
                return;
            }
            let measure = (self.cookies(class, &flood))
                .or_else(|| self.by_marks(class, &flood, familiar))
                .or_else(|| self.by_class(class, &flood));
            let Some(measure) = measure else { return plan.undecided.push((class, flood)) };
            plan.measures.push(measure);
            flood = plan.unmatched(flood);
        }
    }

    /// Whether at least half of the SYNs complete their handshake, which forged ones cannot.
    fn complete_handshakes(&self, syns: &[&Sample]) -> bool {
        let ports: BTreeSet<_> = syns.iter().map(|syn| syn.packet.dport).collect();
        let is_at_port = |sample: &Sample| ports.contains(&sample.packet.dport);
        let tcp = self.passed.iter().filter(|sample| sample.is(Packet::TCP) && is_at_port(sample));
        let completed = if share(syns, |syn| syn.state == State::Listening) > 0.5 {
            // During a download few handshake ACKs are sampled, so add two standard errors.
            let established =
                self.passed.iter().filter(|sample| sample.state == State::Established);
            let coarsest = established.map(|sample| sample.weight).fold(0.0, f64::max);
            let ends = packets(&tcp.copied().filter(|sample| sample.ends_handshake).collect_vec());
            ends + 2.0 * (coarsest * (ends + coarsest)).sqrt()
        } else {
            // Without a local listener, handshakes show only as more connections than usual.
            let open = tcp.filter(|sample| sample.state == State::Established);
            let connections = open.unique_by(|sample| (sample.src(), sample.packet.sport));
            let open: f64 = connections.map(|sample| sample.weight).sum();
            open - 1.5 * self.seconds * self.calm.established_at(&ports)
        };
        2.0 * completed >= packets(syns)
    }

    /// Proposes SYN cookies. SYNs that pass despite cookies are left to the harsher measures.
    fn cookies(&self, class: Class, flood: &[&Sample]) -> Option<Measure> {
        let core = class.signature().with(Field::State, ["listening"]);
        let is_tried = |sample: &&Sample| {
            self.in_force.iter().any(|measure| {
                measure.remedy == Remedy::Cookies && measure.signature.accepts(sample)
            })
        };
        let untried = core.select(flood).into_iter().filter(|syn| !is_tried(syn)).collect_vec();
        (class.kind == Kind::Syn && self.is_vector(&untried))
            .then(|| self.measure(Remedy::Cookies, core, &untried, &[]))
    }

    fn by_marks(
        &self,
        class: Class,
        flood: &[&Sample],
        familiar: &HashSet<u64>,
    ) -> Option<Measure> {
        let calm = self.calm.like(class);
        let is_own = |sample: &&Sample| sample.state == State::Listening || self.is_local(sample);
        let sees_answers = (self.tracks_flows || class.service.is_some())
            && (self.calm.sees_connections() || flood.iter().all(is_own));
        let marks = marks::find(class, flood, &calm, sees_answers);
        let marked = share(flood, |sample| marks.iter().any(|mark| mark.signature.accepts(sample)));
        let candidate = |first: &Mark| {
            let selected = first.signature.select(flood);
            let goes_along =
                |mark: &&Mark| share(&selected, |sample| mark.signature.accepts(sample)) > 0.9;
            let all = marks.iter().filter(goes_along).collect_vec();
            let core = all.iter().fold(class.signature(), |core, mark| core.and(&mark.signature));
            let vector = core.select(flood);
            // A few senders may be a transfer, and known clients may just be doing something new.
            let is_from_strangers = have_many_senders(&vector)
                && share(&vector, |sample| familiar.contains(&sample.sender())) < 0.5;
            let is_marked = is_from_strangers || all.len() > 1 && class.kind != Kind::Segment;
            // Up to about this share of a surge of real clients may show a mark by chance.
            let by_chance = (4 * core.select(&calm).len() + 6) as f64 / calm.len() as f64;
            let is_flood =
                all.iter().any(|mark| mark.is_conclusive) || is_marked && marked >= by_chance;
            (is_flood && self.is_vector(&vector)).then_some((core, vector))
        };
        let (core, vector) = marks
            .iter()
            .filter_map(candidate)
            .max_by(|a, b| self.load(&a.1).total_cmp(&self.load(&b.1)))?;
        self.drop_or_limit(
            self.measure(Remedy::Signature, core, &vector, ALL_FIELDS),
            &vector,
            false,
        )
    }

    /// Proposes a measure against a whole class, if real traffic of that class never surges.
    fn by_class(&self, class: Class, flood: &[&Sample]) -> Option<Measure> {
        let any = class.signature().unlistened();
        let core = match class.kind {
            Kind::Icmp => any,
            _ if !self.calm.sees_connections() || !have_many_senders(flood) => return None,
            Kind::Segment => any,
            // Some port may lead to a quiet container, so the rule must match on more fields.
            Kind::Datagram if class.service.is_none() && self.calm.like(class).len() < MIN_CALM => {
                let marks = [Field::Sport, Field::Length, Field::Payload];
                Some(any.clone().narrowed(flood, &marks)).filter(|narrowed| *narrowed != any)?
            }
            _ => return None,
        };
        let vector = core.select(flood);
        let measure = self.measure(Remedy::Signature, core, &vector, ALL_FIELDS);
        self.is_vector(&vector)
            .then(|| self.drop_or_limit(measure, &vector, class.kind == Kind::Icmp))?
    }

    fn measure(
        &self,
        remedy: Remedy,
        core: Signature,
        flood: &[&Sample],
        fields: &[Field],
    ) -> Measure {
        let mut signature = core.clone().narrowed(flood, fields);
        if let Some(earlier) = self.in_force.iter().find(|known| known.core == core) {
            signature = core.and(&signature.common(&earlier.signature));
        }
        Measure { remedy, signature, core }
    }

    /// Turns the drop into a limit if it may hit real traffic. Returns `None` if a limit that
    /// leaves room for the calm traffic would stop too little.
    fn drop_or_limit(
        &self,
        measure: Measure,
        flood: &[&Sample],
        may_be_real: bool,
    ) -> Option<Measure> {
        let (total, busiest_source) = match self.calm.caught_by(&measure.signature) {
            Some(caught) => (caught.total, caught.busiest_source),
            None if may_be_real => (0.0, 0.0),
            None => return Some(measure),
        };
        let rate = packets(flood) / self.seconds;
        let min_total = rate * self.threshold.per_second() / self.load(flood) / 100.0;
        let [total, per_source] = [(4.0 * total).max(min_total), 4.0 * busiest_source]
            .map(|limit| limit.max(10.0) as u64);
        let remedy = Remedy::Limit { total, per_source };
        (2.0 * total as f64 <= rate).then_some(Measure { remedy, ..measure })
    }
}

/// Groups samples by class. A port or ICMP type with a tenth of its kind's packets gets its own
/// class, which comes before the kind's catch-all class.
fn classes(samples: Vec<&Sample>) -> Vec<(Class, Vec<&Sample>)> {
    let mut classes = BTreeMap::<_, Vec<_>>::new();
    for (kind, samples) in
        samples.into_iter().into_group_map_by(|sample| Class::of(sample).of_any_service())
    {
        let heavy = heavy_hitters(&samples, 0.1, |sample| Class::of(sample).service);
        for sample in samples {
            let service =
                Class::of(sample).service.filter(|own| heavy.iter().any(|hitter| hitter.0 == *own));
            classes.entry(Class { service, ..kind }).or_default().push(sample);
        }
    }
    classes.into_iter().rev().collect()
}
