//! Chooses for each vector of a flood the least harmful measure that stops it.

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

/// Fewer samples show nothing for certain.
pub(crate) const MIN_SAMPLES: usize = 20;
/// Of the vectors that one class may hold.
const MAX_VECTORS: usize = 4;
/// Where no real packet can match, more fields would only make a rule easier to dodge.
const HEADER_FIELDS: &[Field] =
    &[Field::Proto, Field::Sport, Field::Dport, Field::TcpFlags, Field::IcmpType];
pub(crate) const ALL_FIELDS: &[Field] = {
    use Field::*;
    &[Dst, Length, HopLimit, Fragment, Sport, Dport, TcpFlags, TcpWindow, IcmpType, Payload]
};

/// A moment of one interface's traffic.
pub struct Scene<'a> {
    /// What has passed, established or not, less what the measures in force would have stopped.
    pub passed: &'a [&'a Sample],
    pub seconds: f64,
    pub threshold: Threshold,
    /// A vector with a smaller load per second is not worth a rule.
    pub floor: f64,
    pub calm: &'a Calm,
    /// Whether only this host's sockets can want a packet for an address.
    pub ends_here: &'a dyn Fn(Prefix) -> bool,
    /// If not, the answers to the host's unconnected sockets look like a reflection at many ports.
    pub tracks_flows: bool,
    pub in_force: &'a [&'a Measure],
}

#[derive(Default)]
pub struct Plan<'a> {
    /// One with the core of a measure in force takes that one's place.
    pub measures: Vec<Measure>,
    /// The load per second of the SYNs whose handshakes complete.
    pub real: f64,
    /// What cannot be told from real traffic, the largest first.
    pub(crate) undecided: Vec<(Class, Vec<&'a Sample>)>,
}

impl Plan<'_> {
    pub fn undecided(&self) -> Option<Signature> {
        self.undecided.first().map(|(class, _)| class.signature())
    }

    fn leaves<'a>(&self, mut samples: Vec<&'a Sample>) -> Vec<&'a Sample> {
        samples.retain(|it| !self.measures.iter().any(|measure| measure.signature.accepts(it)));
        samples
    }
}

impl<'a> Scene<'a> {
    /// The traffic that the threshold is about. A later fragment counts as the first ones do.
    pub fn unsolicited(passed: &[&Sample]) -> Volume {
        let firsts = passed.iter().copied().filter(|it| it.is_first_fragment()).collect_vec();
        let are_suspect = share(&firsts, Sample::is_unsolicited) > 0.5;
        let counts =
            |it: &&Sample| it.is_unsolicited() || are_suspect && it.is(Packet::LATER_FRAGMENT);
        Volume::of(&passed.iter().copied().filter(counts).collect_vec())
    }

    pub fn plan(&self) -> Plan<'a> {
        let mut plan = Plan::default();
        let suspects = self.passed.iter().copied().filter(|it| it.is_unsolicited()).collect_vec();
        for core in self.unwanted(&suspects) {
            let flood = plan.leaves(core.select(&suspects));
            if self.is_vector(&flood) {
                plan.measures.push(self.measure(Remedy::Unwanted, core, &flood, HEADER_FIELDS));
            }
        }
        let familiar = self.calm.senders();
        for (class, flood) in classes(plan.leaves(suspects.clone())) {
            self.plan_for(class, plan.leaves(flood), &familiar, &mut plan);
        }
        // The rest of a datagram is useless once its first fragment is dropped.
        let firsts = suspects.into_iter().filter(|it| it.is_first_fragment()).collect_vec();
        let (orphans, spared) = (Signature::orphans(), plan.leaves(firsts.clone()));
        if self.load(&firsts) - self.load(&spared) >= self.floor
            && !plan
                .measures
                .iter()
                .chain(self.in_force.iter().copied())
                .any(|it| it.core == orphans)
        {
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
            flood = plan.leaves(flood);
        }
    }

    /// Whether at least half of them do, which forged ones cannot.
    fn complete_handshakes(&self, syns: &[&Sample]) -> bool {
        let ports: BTreeSet<_> = syns.iter().map(|it| it.packet.dport).collect();
        let tcp =
            self.passed.iter().filter(|it| it.is(Packet::TCP) && ports.contains(&it.packet.dport));
        let completed = if share(syns, |it| it.state == State::Listening) > 0.5 {
            // Among a download's packets few of these are sampled, so they get two standard errors more.
            let established = self.passed.iter().filter(|it| it.state == State::Established);
            let coarsest = established.map(|it| it.weight).fold(0.0, f64::max);
            let ends = packets(&tcp.copied().filter(|it| it.ends_handshake).collect_vec());
            ends + 2.0 * (coarsest * (ends + coarsest)).sqrt()
        } else {
            // Without the listener, they show only as more connections than are usual.
            let open = tcp.filter(|it| it.state == State::Established);
            let open: f64 =
                open.unique_by(|it| (it.src(), it.packet.sport)).map(|it| it.weight).sum();
            open - 1.5 * self.seconds * self.calm.established_at(&ports)
        };
        2.0 * completed >= packets(syns)
    }

    /// SYNs that pass in spite of such a rule are left to the harsher measures.
    fn cookies(&self, class: Class, flood: &[&Sample]) -> Option<Measure> {
        let core = class.signature().with(Field::State, ["listening"]);
        let is_tried = |sample: &&Sample| {
            self.in_force
                .iter()
                .any(|it| it.remedy == Remedy::Cookies && it.signature.accepts(sample))
        };
        let untried = core.select(flood).into_iter().filter(|it| !is_tried(it)).collect_vec();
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
        let is_own = |it: &&Sample| it.state == State::Listening || self.is_local(it);
        let sees_answers = (self.tracks_flows || class.service.is_some())
            && (self.calm.sees_connections() || flood.iter().all(is_own));
        let marks = marks::find(class, flood, &calm, sees_answers);
        let marked = share(flood, |sample| marks.iter().any(|it| it.signature.accepts(sample)));
        let candidate = |first: &Mark| {
            let with_it = first.signature.select(flood);
            let goes_along =
                |it: &&Mark| share(&with_it, |sample| it.signature.accepts(sample)) > 0.9;
            let all = marks.iter().filter(goes_along).collect_vec();
            let core = all.iter().fold(class.signature(), |core, it| core.and(&it.signature));
            let vector = core.select(flood);
            // A transfer has few senders, and the usual clients may just be doing something new.
            let is_from_strangers = have_many_senders(&vector)
                && share(&vector, |it| familiar.contains(&it.sender())) < 0.5;
            let is_marked = is_from_strangers || all.len() > 1 && class.kind != Kind::Segment;
            // In a rush, what the calm samples happen to lack stays about as rare as it was.
            let by_chance = (4 * core.select(&calm).len() + 6) as f64 / calm.len() as f64;
            let is_flood =
                all.iter().any(|it| it.is_conclusive) || is_marked && marked >= by_chance;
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

    /// For the classes in which real traffic never comes in a rush.
    fn by_class(&self, class: Class, flood: &[&Sample]) -> Option<Measure> {
        let any = class.signature().unlistened();
        let core = match class.kind {
            Kind::Icmp => any,
            _ if !self.calm.sees_connections() || !have_many_senders(flood) => return None,
            Kind::Segment => any,
            // One of these ports may lead to a quiet container, so the rule needs more to go by.
            Kind::Datagram if class.service.is_none() && self.calm.like(class).len() < MIN_CALM => {
                let marks = [Field::Sport, Field::Length, Field::Payload];
                Some(any.clone().narrowed(flood, &marks)).filter(|it| *it != any)?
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
        if let Some(earlier) = self.in_force.iter().find(|it| it.core == core) {
            signature = core.and(&signature.common(&earlier.signature));
        }
        Measure { remedy, signature, core }
    }

    /// `None` if a limit with room for the calm traffic would stop too little.
    fn drop_or_limit(
        &self,
        measure: Measure,
        flood: &[&Sample],
        may_be_real: bool,
    ) -> Option<Measure> {
        let (total, busiest_source) = match self.calm.caught_by(&measure.signature) {
            Some(it) => (it.total, it.busiest_source),
            None if may_be_real => (0.0, 0.0),
            None => return Some(measure),
        };
        let rate = packets(flood) / self.seconds;
        let least = rate * self.threshold.per_second() / self.load(flood) / 100.0;
        let [total, per_source] =
            [(4.0 * total).max(least), 4.0 * busiest_source].map(|it| it.max(10.0) as u64);
        let remedy = Remedy::Limit { total, per_source };
        (2.0 * total as f64 <= rate).then_some(Measure { remedy, ..measure })
    }
}

/// A service gets a class of its own if it has a good share of its kind. Those come first.
fn classes(samples: Vec<&Sample>) -> Vec<(Class, Vec<&Sample>)> {
    let mut classes = BTreeMap::<_, Vec<_>>::new();
    for (kind, samples) in
        samples.into_iter().into_group_map_by(|it| Class::of(it).of_any_service())
    {
        let heavy = heavy_hitters(&samples, 0.1, |it| Class::of(it).service);
        for sample in samples {
            let service =
                Class::of(sample).service.filter(|own| heavy.iter().any(|it| it.0 == *own));
            classes.entry(Class { service, ..kind }).or_default().push(sample);
        }
    }
    classes.into_iter().rev().collect()
}
