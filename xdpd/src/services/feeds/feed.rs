//! Fetches one URL's list, and puts it in force if it can be trusted.

use std::sync::Arc;

use ureq::http::HeaderMap;
use xdpd_lists::Options;
use xdpd_policy::{Digest, Entries, List, Oversight, Reason, SetConfig, Share};

use super::download;
use super::progress::{CachedList, Failure};
use super::source::{Source, digest};
use crate::config::read_list;
use crate::engine::{Change, Handle, Receipt, Request};
use crate::transport::secrets;

/// A list that has passed every check, and is not in force yet.
pub struct Fetched {
    pub change: Change,
    pub warnings: Vec<String>,
    pub copy: CachedList,
}

/// These methods are only for `Kind::Feed`.
impl Source {
    /// Fetches the list, puts it in force, and updates `copy` to describe it. Blocks.
    pub fn refresh(
        &self,
        engine: &Handle,
        copy: &mut Option<CachedList>,
        dry_run: bool,
    ) -> Result<Receipt, Failure> {
        let held = engine.snapshot().state.layers.sets.get(&self.set).and_then(|set| {
            let entries = set.runtime.get(&self.holder)?;
            Some((entries.list().digest(), entries.len()))
        });
        let Some(Fetched { change, warnings, copy: new_copy }) = self.fetch(held, copy)? else {
            return Ok(Receipt::default());
        };
        let request = Request { warnings, dry_run, ..Request::automatic(change) };
        let receipt = engine.transact_in_bulk(request, |_, _| Ok(()))?;
        *copy = Some(new_copy);
        Ok(receipt)
    }

    /// Returns `None` if the list in force is up to date. `held` is its hash and length. Blocks.
    pub fn fetch(
        &self,
        held: Option<(Digest, usize)>,
        copy: &Option<CachedList>,
    ) -> Result<Option<Fetched>, Failure> {
        let headers = self.config.feeds.headers_file.as_deref().map(secrets::headers);
        let headers = headers.transpose().map_err(Failure::outage)?.unwrap_or_default();
        let values = || headers.values().filter_map(|value| value.to_str().ok());
        let scrub = |text: &str| secrets::scrub(text, values().chain(self.url().secrets()));
        match self.fetch_with(&headers, held, copy) {
            Ok(fetched) => Ok(fetched.map(|fetched| {
                let warnings = fetched.warnings.iter().map(|warning| scrub(warning)).collect();
                Fetched { warnings, ..fetched }
            })),
            Err(failure) => Err(Failure { cause: scrub(&failure.cause), ..failure }),
        }
    }

    fn fetch_with(
        &self,
        headers: &HeaderMap,
        held: Option<(Digest, usize)>,
        copy: &Option<CachedList>,
    ) -> Result<Option<Fetched>, Failure> {
        let SetConfig { options, widths, max_shrink, .. } = &*self.config;
        let read_with = digest(&(options, widths));
        let Options { format, column, json_field, countries, asns, .. } = options;
        let chosen_with = digest(&(format, column, json_field, countries, asns));
        let current = copy.as_ref().filter(|copy| {
            copy.read_with == read_with && held.is_some_and(|(list, _)| list == copy.list)
        });
        let Some(mut download) = download::get(self.url(), headers, current)? else {
            return Ok(None);
        };
        let mut prefixes = Vec::new();
        let read = read_list(&mut download, options, (*widths, Oversight::List), &mut prefixes);
        if let Some(interruption) = download.interruption {
            return Err(Failure::outage(interruption));
        }
        let (warnings, mut entries) = (read?, Entries::from(Arc::new(List::new(prefixes))));
        // An empty list with warnings is likely an error page, so refuse it despite `allow_empty`.
        if let Some(doubt) = warnings.first().filter(|_| entries.is_empty()) {
            return Err(Failure::refusal(format!("the list would be empty: {doubt}")));
        }
        entries.list_reason = Some(Reason::of_list(&self.url().shown()));
        // A list may shrink freely if its options have changed, for example to fewer countries.
        let has_same_choice = copy.as_ref().is_none_or(|copy| copy.chosen_with == chosen_with);
        if let Some((_, before)) = held.filter(|_| has_same_choice) {
            max_shrink.unwrap_or(Share::HALF).check_shrink(before, entries.len())?;
        }
        let list = entries.list().digest();
        let (set, holder) = (self.set.clone(), self.holder.clone());
        let (etag, last_modified) = (download.etag, download.last_modified);
        let copy = CachedList { etag, last_modified, list, read_with, chosen_with };
        Ok(Some(Fetched { change: Change::Feed { set, holder, entries }, warnings, copy }))
    }
}
