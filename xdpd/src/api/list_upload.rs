//! Gathers the entries of a `LoadSet` as its messages arrive.

use std::sync::Arc;

use xdpd_lists::{Block, MAX_ENTRIES, Prefix};
use xdpd_proto::v1::LoadSetRequest;

use super::requests::{optional, parse};
use crate::error::{Result, bail, error};
use crate::policy::{Entries, List, SetConfig, Time};

#[derive(Default)]
pub struct ListUpload {
    prefixes: Vec<Prefix>,
    expiring: Vec<(Prefix, Time)>,
    skip_invalid: bool,
    received: u64,
    skipped: usize,
    cleared: usize,
}

impl ListUpload {
    pub fn new(skip_invalid: bool) -> Self {
        Self { skip_invalid, ..Self::default() }
    }

    pub fn add(&mut self, message: &LoadSetRequest) -> Result<()> {
        let lasting = message.entries.iter().map(|text| (text, &None));
        let expiring = message.expiring.iter().map(|entry| (&entry.prefix, &entry.expires_at));
        for (text, expiry) in lasting.chain(expiring) {
            self.received += 1;
            let key = format!("entry {}", self.received);
            match parse::<Block>(&key, text).and_then(|it| Ok((it, optional(&key, expiry)?))) {
                Ok((block, expiry)) => {
                    self.cleared += usize::from(block.cleared_host_bits());
                    block.prefixes().try_for_each(|prefix| self.push(prefix, expiry))?;
                }
                Err(_) if self.skip_invalid => self.skipped += 1,
                Err(cause) => return Err(cause),
            }
        }
        let mut packed = &message.packed[..];
        while !packed.is_empty() {
            self.received += 1;
            let prefix = Prefix::unpack(&mut packed)
                .ok_or_else(|| error!(Invalid, "packed entry {} is not one", self.received))?;
            self.push(prefix.unmapped(), None)?;
        }
        Ok(())
    }

    fn len(&self) -> usize {
        self.prefixes.len() + self.expiring.len()
    }

    fn push(&mut self, prefix: Prefix, expiry: Option<Time>) -> Result<()> {
        if self.len() == MAX_ENTRIES {
            bail!(Exhausted, "the list has more than {MAX_ENTRIES} entries, which is the limit");
        }
        match expiry {
            Some(time) => self.expiring.push((prefix, time)),
            None => self.prefixes.push(prefix),
        }
        Ok(())
    }

    pub fn enforce_width(&mut self, config: &SetConfig) -> Result<()> {
        self.skipped += config.enforce_width(&mut self.prefixes, |it| *it, self.skip_invalid)?;
        self.skipped += config.enforce_width(&mut self.expiring, |it| it.0, self.skip_invalid)?;
        Ok(())
    }

    pub fn finish(self, options: &LoadSetRequest, warnings: &mut Vec<String>) -> Result<Entries> {
        let Self { received, skipped, cleared, .. } = self;
        if let Some(expected) = options.expected_entries.filter(|&it| it != received) {
            bail!(Invalid, "{received} of {expected} entries arrived, so the set stays as it was");
        }
        if self.len() == 0 && !options.allow_empty {
            if skipped > 0 {
                bail!(Invalid, "every entry is invalid or too wide, so the set stays as it was");
            }
            bail!(
                Invalid,
                "the list has no entries; use --allow-empty (allow_empty) to empty the set"
            );
        }
        if skipped > 0 {
            warnings.push(format!("skipped {skipped} entries that are invalid or too wide"));
        }
        if cleared > 0 {
            warnings.push(format!("host bits were cleared in {cleared} entries"));
        }
        let (mut entries, now) = (Entries::from(Arc::new(List::new(self.prefixes))), Time::now());
        let (running, expired): (Vec<_>, Vec<_>) = self.expiring.iter().partition(|it| it.1 > now);
        for (prefix, time) in running {
            entries.add(prefix, Some(time));
        }
        if !expired.is_empty() {
            warnings.push(format!("left out {} entries that have expired", expired.len()));
        }
        Ok(entries)
    }
}
