//! Keeps the networks of some countries or autonomous systems, and knows which of those had none.

use crate::{Asn, Country, Options};

pub(crate) struct Selection<'a> {
    pub countries: &'a [Country],
    pub asns: &'a [Asn],
    /// For each country, and then for each autonomous system.
    is_seen: Vec<bool>,
    /// Whether the list had any network at all.
    pub is_used: bool,
}

impl<'a> Selection<'a> {
    pub(crate) fn new(Options { countries, asns, .. }: &'a Options) -> Self {
        Self { countries, asns, is_used: false, is_seen: vec![false; countries.len() + asns.len()] }
    }

    /// With both kinds, a network has to fit both.
    pub(crate) fn keeps(&mut self, country: Option<Country>, asn: Option<Asn>) -> bool {
        self.is_used = true;
        let by_country = self.countries.iter().position(|it| Some(*it) == country);
        let by_asn = self.asns.iter().position(|it| Some(*it) == asn);
        let is_kept = (by_country.is_some() || self.countries.is_empty())
            && (by_asn.is_some() || self.asns.is_empty());
        if is_kept {
            let positions =
                by_country.into_iter().chain(by_asn.map(|it| self.countries.len() + it));
            positions.for_each(|position| self.is_seen[position] = true);
        }
        is_kept
    }

    /// Names those without a network, which is how a typo shows.
    pub(crate) fn absent(&self) -> Option<String> {
        let names = self.countries.iter().map(ToString::to_string);
        let names = names.chain(self.asns.iter().map(ToString::to_string));
        let absent: Vec<_> = names.zip(&self.is_seen).filter(|it| !it.1).map(|it| it.0).collect();
        (!absent.is_empty()).then(|| {
            format!("the list has no network of {}", absent[..absent.len().min(20)].join(", "))
        })
    }
}
