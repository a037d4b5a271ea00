//! Gathers the entries of a `LoadSet` as its messages arrive.

use std::sync::Arc;

use xdpd_lists::{Block, MAX_ENTRIES, Prefix};
use xdpd_policy::error::{Result, bail, error};
use xdpd_policy::{Entries, List, Oversight, Time, Widths};
use xdpd_proto::v1::LoadSetRequest;

use super::requests::{optional, parse};

/// Limited because each expiring entry is a database row, and bans wait while rows are written.
const MAX_EXPIRING: usize = 1 << 21;

#[derive(Default)]
pub struct ListUpload {
    prefixes: Vec<Prefix>,
    expiring: Vec<(Prefix, Time)>,
    skip_invalid: bool,
    received: u64,
    skipped: usize,
    cleared: usize,
    expired: usize,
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
            match parse::<Block>(&key, text).and_then(|block| Ok((block, optional(&key, expiry)?)))
            {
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
            Some(time) if time <= Time::now() => self.expired += 1,
            Some(_) if self.expiring.len() == MAX_EXPIRING => {
                bail!(
                    Exhausted,
                    "the list has more than {MAX_EXPIRING} entries that expire, which is the limit"
                )
            }
            Some(time) => self.expiring.push((prefix, time)),
            None => self.prefixes.push(prefix),
        }
        Ok(())
    }

    /// Refuses a list that has too wide an entry. With `skip_invalid`, drops such entries instead.
    pub fn enforce_width(&mut self, widths: Widths, oversight: Oversight) -> Result<()> {
        let check = |prefix: Prefix| widths.check_request(prefix, oversight);
        if !self.skip_invalid {
            let expiring = self.expiring.iter().map(|&(prefix, _)| prefix);
            return self.prefixes.iter().copied().chain(expiring).try_for_each(check);
        }
        let before = self.len();
        self.prefixes.retain(|&prefix| check(prefix).is_ok());
        self.expiring.retain(|&(prefix, _)| check(prefix).is_ok());
        self.skipped += before - self.len();
        Ok(())
    }

    pub fn finish(self, options: &LoadSetRequest, warnings: &mut Vec<String>) -> Result<Entries> {
        let Self { received, skipped, cleared, expired, .. } = self;
        if let Some(expected) = options.expected_entries.filter(|&count| count != received) {
            bail!(Invalid, "{received} of {expected} entries arrived, so the set stays as it was");
        }
        if self.len() == 0 && !options.allow_empty {
            let cause = match skipped + expired {
                0 => "the list has no entries; use --allow-empty (allow_empty) to empty the set",
                _ => "every entry is invalid, too wide or expired, so the set stays as it was",
            };
            bail!(Invalid, "{cause}");
        }
        if skipped > 0 {
            warnings.push(format!("skipped {skipped} entries that are invalid or too wide"));
        }
        if cleared > 0 {
            warnings.push(format!("host bits were cleared in {cleared} entries"));
        }
        if expired > 0 {
            warnings.push(format!("left out {expired} entries that have expired"));
        }
        let mut entries = Entries::from(Arc::new(List::new(self.prefixes)));
        for (prefix, time) in self.expiring {
            entries.add(prefix, Some(time));
        }
        Ok(entries)
    }
}
