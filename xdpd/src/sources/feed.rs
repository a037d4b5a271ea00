//! Fetches one URL's list, and puts it in force if it can be trusted.

use std::sync::Arc;

use sha2::{Digest as _, Sha256};
use ureq::http::HeaderMap;
use xdpd_lists::Options;
use xdpd_policy::{Digest, Entries, Holder, List, Name, Reason, SetConfig, Share, Url};

use super::progress::{Copy, Failure};
use super::{download, edits, secrets};
use crate::config::read_list;
use crate::engine::{Change, Handle, Receipt, Request};

pub struct Feed<'a> {
    pub set: &'a Name,
    pub config: &'a SetConfig,
    pub url: &'a Url,
}

pub fn digest(settings: &impl serde::Serialize) -> Digest {
    Sha256::digest(serde_json::to_vec(settings).unwrap_or_default()).into()
}

impl Feed<'_> {
    /// Blocks. `copy` describes the list that is in force, before and after.
    pub fn fetch(
        &self,
        engine: &Handle,
        copy: &mut Option<Copy>,
        dry_run: bool,
    ) -> Result<Receipt, Failure> {
        let headers = self.config.feeds.headers_file.as_deref().map(secrets::headers);
        let headers = headers.transpose().map_err(Failure::outage)?.unwrap_or_default();
        let values = || headers.values().filter_map(|value| value.to_str().ok());
        let scrub = |text: &str| secrets::scrub(text, values().chain(self.url.secrets()));
        match self.fetch_with(&headers, engine, copy, dry_run) {
            Ok(receipt) => {
                let warnings = receipt.warnings.iter().map(|it| scrub(it)).collect();
                Ok(Receipt { warnings, ..receipt })
            }
            Err(failure) => Err(Failure { cause: scrub(&failure.cause), ..failure }),
        }
    }

    fn fetch_with(
        &self,
        headers: &HeaderMap,
        engine: &Handle,
        copy: &mut Option<Copy>,
        dry_run: bool,
    ) -> Result<Receipt, Failure> {
        let (SetConfig { options, widths, max_shrink, .. }, holder) =
            (self.config, Holder::of_feed(self.url));
        let held = engine.snapshot().state.layers.sets.get(self.set).and_then(|set| {
            set.runtime.get(&holder).map(|entries| (entries.list().digest(), entries.len()))
        });
        let read_with = digest(&(options, widths));
        let Options { format, column, json_field, countries, asns, .. } = options;
        let chosen_with = digest(&(format, column, json_field, countries, asns));
        let current = copy.as_ref().filter(|it| {
            it.read_with == read_with && held.is_some_and(|(list, _)| list == it.list)
        });
        let Some(mut download) = download::get(self.url, headers, current)? else {
            return Ok(Receipt::default());
        };
        let mut prefixes = Vec::new();
        let read = read_list(&mut download, options, widths.for_strangers(), &mut prefixes);
        if let Some(breach) = download.breach {
            return Err(Failure::outage(breach));
        }
        let (warnings, mut entries) = (read?, Entries::from(Arc::new(List::new(prefixes))));
        // Even `allow_empty` lets no error page through.
        if let Some(doubt) = warnings.first().filter(|_| entries.is_empty()) {
            return Err(Failure::refusal(format!("the list would be empty: {doubt}")));
        }
        entries.list_reason = Some(Reason::of_list(&self.url.shown()));
        // Other options, such as fewer countries, are meant to give another list.
        if let Some((_, before)) =
            held.filter(|_| copy.as_ref().is_none_or(|it| it.chosen_with == chosen_with))
        {
            max_shrink.unwrap_or(Share::HALF).check_shrink(before, entries.len())?;
        }
        let list = entries.list().digest();
        let change = Change::Feed { set: self.set.clone(), holder, entries };
        let request = Request { warnings, dry_run, ..edits::automatic(change) };
        let receipt = engine.transact_in_bulk(request, |_, _| Ok(()))?;
        let (etag, last_modified) = (download.etag, download.last_modified);
        *copy = Some(Copy { etag, last_modified, list, read_with, chosen_with });
        Ok(receipt)
    }
}
