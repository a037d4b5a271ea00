//! Rules for a person to judge, who may know what the samples cannot tell.

use itertools::Itertools;
use xdpd_abi::fields::Field;

use crate::class::Class;
use crate::measure::{Measure, Remedy};
use crate::plan::{ALL_FIELDS, Scene};
use crate::sample::{Sample, heavy_hitters};

const MOST_SUGGESTIONS: usize = 5;

pub struct Suggestion {
    pub measure: Measure,
    /// False if it only stands out, and may be real traffic.
    pub is_safe: bool,
    /// What it matches, and no earlier suggestion does.
    pub packets: f64,
    pub bytes: f64,
}

impl Scene<'_> {
    /// The largest first.
    pub fn suggestions(&self) -> Vec<Suggestion> {
        let plan = self.plan();
        let guesses = plan.undecided.iter().filter_map(|(class, flood)| self.guess(*class, flood));
        let all =
            plan.measures.iter().map(|it| (it.clone(), true)).chain(guesses.map(|it| (it, false)));
        let size = |it: &Measure| self.load(&it.signature.select(self.passed)) as u64;
        let largest = all.sorted_by_cached_key(|it| u64::MAX - size(&it.0)).take(MOST_SUGGESTIONS);
        let mut left = self.passed.to_vec();
        let suggest = |(measure, is_safe): (Measure, bool)| {
            let caught = left.extract_if(.., |it| measure.signature.accepts(it));
            let (packets, bytes) =
                caught.fold((0.0, 0.0), |sum, it| (sum.0 + it.weight, sum.1 + it.bytes()));
            Suggestion { measure, is_safe, packets, bytes }
        };
        largest.map(suggest).collect()
    }

    /// What most of a class has in common, unless calm traffic has it too.
    fn guess(&self, class: Class, flood: &[&Sample]) -> Option<Measure> {
        let core = class.signature();
        let by_value = [Field::Sport, Field::Length].into_iter().find_map(|field| {
            let &(value, _) = heavy_hitters(flood, 0.5, |it| it.value(field)).first()?;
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
