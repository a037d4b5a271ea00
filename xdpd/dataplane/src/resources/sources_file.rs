//! The file in which known sources outlast a reboot.
//!
//! After a line of text with the format's version come little-endian numbers: the two words of the
//! hash key, the Unix time and the monotonic clock when it was saved, and the count of entries.
//! Each entry is then its position in the table, in 4 bytes, and its word.

use std::io::{ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::{fs, io};

use xdpd_abi::sources::LAYOUT;
use xdpd_abi::sources::known::{self, Entry, MAX_REMEMBER_SECONDS};
use xdpd_policy::Time;
use xdpd_policy::error::{Context, Result, error};

const HEADER_WORDS: usize = 5;
const ENTRY_BYTES: usize = 12;

pub struct Saved {
    pub secret: [u64; 2],
    unix_millis: u64,
    /// The monotonic clock in nanoseconds, which the entries' times go by.
    clock: u64,
    entries: Vec<u8>,
}

fn first_line() -> String {
    format!("xdpd known sources {LAYOUT}\n")
}

impl Saved {
    pub fn new(secret: [u64; 2], clock: u64, all: impl Iterator<Item = (u32, Entry)>) -> Self {
        let mut entries = Vec::new();
        for (position, entry) in all {
            entries.extend(position.to_le_bytes());
            entries.extend(entry.0.to_le_bytes());
        }
        Self { secret, unix_millis: Time::now().millis() as u64, clock, entries }
    }

    /// Returns `None` if there is no such file.
    pub fn read(file: &Path) -> Result<Option<Self>> {
        let bytes = match fs::read(file) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(None),
            read => read.context(format_args!("cannot read {}", file.display()))?,
        };
        let damaged = || error!(Failed, "{} is damaged, or from a later release", file.display());
        Self::parse(&bytes).map(Some).ok_or_else(damaged)
    }

    fn parse(bytes: &[u8]) -> Option<Self> {
        let rest = bytes.strip_prefix(first_line().as_bytes())?;
        let (header, entries) = rest.split_at_checked(8 * HEADER_WORDS)?;
        let words: &[[u8; 8]; HEADER_WORDS] = header.as_chunks().0.first_chunk()?;
        let [secret, factor, unix_millis, clock, count] = words.map(u64::from_le_bytes);
        (count.checked_mul(ENTRY_BYTES as u64) == Some(entries.len() as u64)).then(|| Self {
            secret: [secret, factor],
            unix_millis,
            clock,
            entries: entries.into(),
        })
    }

    /// Replaces the file in one step. It tells who has visited, so only its owner may read it.
    pub fn write(&self, file: &Path) -> Result<()> {
        let count = (self.entries.len() / ENTRY_BYTES) as u64;
        let header = [self.secret[0], self.secret[1], self.unix_millis, self.clock, count];
        let draft = file.with_extension("new");
        let write = || -> io::Result<()> {
            let mut out = fs::File::options()
                .write(true)
                .create(true)
                .truncate(true)
                .mode(0o600)
                .open(&draft)?;
            out.write_all(first_line().as_bytes())?;
            out.write_all(header.map(u64::to_le_bytes).as_flattened())?;
            out.write_all(&self.entries)?;
            out.sync_all()?;
            fs::rename(&draft, file)
        };
        let written = write().inspect_err(|_| drop(fs::remove_file(&draft)));
        written.context(format_args!("cannot save the known sources in {}", file.display()))
    }

    /// Returns the entries for a monotonic clock that now shows `clock`. The time for which the
    /// host was off counts towards their age.
    pub fn entries_at(&self, clock: u64) -> impl Iterator<Item = (u32, Entry)> {
        let off = (Time::now().millis() as u64).saturating_sub(self.unix_millis);
        let off = known::seconds(off.saturating_mul(1_000_000));
        let shift =
            known::seconds(clock).wrapping_sub(known::seconds(self.clock)).wrapping_sub(off);
        let max_age = known::seconds(u64::from(MAX_REMEMBER_SECONDS) * 1_000_000_000);
        self.entries.as_chunks::<ENTRY_BYTES>().0.iter().filter_map(move |bytes| {
            let position = u32::from_le_bytes(*bytes.first_chunk()?);
            let entry = Entry(u64::from_le_bytes(*bytes.last_chunk()?));
            (entry.age(self.clock) + off <= max_age).then(|| (position, entry.moved_by(shift)))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: u64 = 3600 * 1_000_000_000;

    #[test]
    fn an_entry_is_as_old_after_a_reboot_as_the_wall_clock_says() {
        let entry = Entry(7 << 50).moved_by(known::seconds(40 * HOUR));
        let mut saved = Saved::new([1, 2], 41 * HOUR, [(9, entry)].into_iter());
        saved.unix_millis -= 2 * HOUR / 1_000_000;
        let restored: Vec<_> = saved.entries_at(HOUR / 60).collect();
        assert_eq!((restored[0].0, restored[0].1.0 >> 50), (9, 7));
        assert!(restored[0].1.age(HOUR / 60).abs_diff(known::seconds(3 * HOUR)) <= 3);
        saved.unix_millis -= 400 * 24 * HOUR / 1_000_000;
        assert_eq!(saved.entries_at(HOUR).count(), 0);
    }

    #[test]
    fn a_file_that_is_cut_short_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("known-sources");
        assert!(Saved::read(&file).unwrap().is_none());
        Saved::new([1, 2], HOUR, [(9, Entry(5))].into_iter()).write(&file).unwrap();
        assert_eq!(Saved::read(&file).unwrap().unwrap().secret, [1, 2]);
        let bytes = fs::read(&file).unwrap();
        assert!((0..bytes.len()).all(|length| Saved::parse(&bytes[..length]).is_none()));
    }
}
