//! Suggests rules for an operator to judge, who may know more than the samples show.

use itertools::Itertools;
use xdpd_abi::context::Packet;
use xdpd_abi::fields::Field;

use crate::class::Class;
use crate::measure::{Measure, Remedy};
use crate::plan::{ALL_FIELDS, Scene};
use crate::sample::{Sample, heavy_hitters, packets};
use crate::signature::Signature;

const MAX_SUGGESTIONS: usize = 5;

pub struct Suggestion {
    pub measure: Measure,
    /// False if the traffic merely stands out, and may be real.
    pub is_safe: bool,
    /// The traffic that this suggestion matches and no earlier suggestion does.
    pub packets: f64,
    pub bytes: f64,
}

impl Suggestion {
    fn of(measure: Measure, is_safe: bool, caught: &[&Sample]) -> Self {
        Self {
            measure,
            is_safe,
            packets: packets(caught),
            bytes: caught.iter().map(|sample| sample.bytes()).sum(),
        }
    }
}

impl Scene<'_> {
    /// Returns the suggestions, largest first. A rule that drops orphaned fragments comes last.
    pub fn suggestions(&self) -> Vec<Suggestion> {
        let (plan, orphans) = (self.plan(), Signature::orphans());
        let sure = plan.measures.iter().filter(|measure| measure.core != orphans).cloned();
        let guesses = plan.undecided.iter().filter_map(|(class, flood)| self.guess(*class, flood));
        let all =
            sure.map(|measure| (measure, true)).chain(guesses.map(|measure| (measure, false)));
        let size = |measure: &Measure| self.load(&measure.signature.select(self.passed)) as u64;
        let (mut left, mut suggestions) = (self.passed.to_vec(), Vec::new());
        for (measure, is_safe) in all.sorted_by_cached_key(|pair| u64::MAX - size(&pair.0)) {
            let (caught, rest): (Vec<_>, _) =
                left.iter().partition(|sample| measure.signature.accepts(sample));
            if self.is_vector(&caught) && suggestions.len() < MAX_SUGGESTIONS {
                suggestions.push(Suggestion::of(measure, is_safe, &caught));
                left = rest;
            }
        }
        // If most first fragments get dropped, the later ones stop being `related`, so count them.
        let firsts = |samples: &[&Sample]| {
            samples.iter().filter(|sample| sample.is_first_fragment()).count()
        };
        let follow = 2 * firsts(&left) < firsts(self.passed);
        left.retain(|sample| {
            orphans.accepts(sample) || follow && sample.is(Packet::LATER_FRAGMENT)
        });
        if self.is_vector(&left) {
            let measure =
                Measure { remedy: Remedy::Unwanted, signature: orphans.clone(), core: orphans };
            suggestions.push(Suggestion::of(measure, true, &left));
        }
        suggestions
    }

    /// Proposes a drop on the values that most of a class shares, unless calm traffic would match.
    fn guess(&self, class: Class, flood: &[&Sample]) -> Option<Measure> {
        let core = class.signature();
        let by_value = [Field::Sport, Field::Length].into_iter().find_map(|field| {
            let &(value, _) = heavy_hitters(flood, 0.5, |sample| sample.value(field)).first()?;
            Some(core.clone().with_numbers(field, [value]))
        });
        let signature = by_value.unwrap_or(core.clone());
        let vector = signature.select(flood);
        let signature = signature.narrowed(&vector, ALL_FIELDS);
        (self.is_vector(&vector) && self.calm.caught_by(&signature).is_none()).then_some(Measure {
            remedy: Remedy::Signature,
            signature,
            core,
        })
    }
}
