//! Filters networks by country and ASN, and tracks which countries and ASNs matched nothing.

use crate::{Asn, Country, Options};

pub(crate) struct Selection<'a> {
    pub countries: &'a [Country],
    pub asns: &'a [Asn],
    /// One flag for each country and then each ASN: whether any of its networks was kept.
    is_seen: Vec<bool>,
    pub saw_network: bool,
}

impl<'a> Selection<'a> {
    pub(crate) fn new(Options { countries, asns, .. }: &'a Options) -> Self {
        let is_seen = vec![false; countries.len() + asns.len()];
        Self { countries, asns, is_seen, saw_network: false }
    }

    /// Whether to keep a network. If countries and ASNs are both given, it must match one of each.
    pub(crate) fn keeps(&mut self, country: Option<Country>, asn: Option<Asn>) -> bool {
        self.saw_network = true;
        let by_country = self.countries.iter().position(|wanted| Some(*wanted) == country);
        let by_asn = self.asns.iter().position(|wanted| Some(*wanted) == asn);
        let is_kept = (by_country.is_some() || self.countries.is_empty())
            && (by_asn.is_some() || self.asns.is_empty());
        if is_kept {
            let positions =
                by_country.into_iter().chain(by_asn.map(|index| self.countries.len() + index));
            positions.for_each(|position| self.is_seen[position] = true);
        }
        is_kept
    }

    /// Returns a message naming the countries and ASNs that matched nothing, to reveal typos.
    pub(crate) fn missing(&self) -> Option<String> {
        let names = self.countries.iter().map(ToString::to_string);
        let names = names.chain(self.asns.iter().map(ToString::to_string));
        let missing = names.zip(&self.is_seen).filter(|(_, is_seen)| !**is_seen);
        let missing: Vec<_> = missing.map(|(name, _)| name).take(20).collect();
        (!missing.is_empty()).then(|| format!("the list has no network of {}", missing.join(", ")))
    }
}
