//! Reads the output of `ipset save`.

use std::collections::HashMap;

use crate::Block;
use crate::collector::{Collector, Notice};
use crate::error::{BAD_BYTE, Error, NOT_UTF8, Result, quote};
use crate::input::encoding::plain_line;
use crate::input::scanner::Scanner;
use crate::syntax::columns;
use crate::values::address;

/// The kernel's limits for ipsets. They also bound the memory that `netmasks` takes.
const MAX_SETS: usize = 65_535;
const MAX_NAME_BYTES: usize = 31;

#[derive(Default)]
struct Sets {
    /// The N of each set created with `netmask N`. Such a set saves its networks as bare addresses.
    netmasks: HashMap<String, u8>,
    current: Option<String>,
}

pub(crate) fn read(scanner: &mut Scanner, collector: &mut Collector) -> Result {
    let mut scratch = String::new();
    let mut sets = Sets::default();
    while let Some((number, line)) = scanner.next_line()? {
        let line = plain_line(line, &mut scratch);
        if line.is_empty() || columns::is_comment(line) {
            continue;
        }
        if let Some(word) = words(line).find(|word| word.contains(BAD_BYTE)) {
            return Err(Error::at(number, format!("{} {NOT_UTF8}", quote(word))));
        }
        let mut words = words(line.strip_prefix("ipset ").unwrap_or(line));
        match std::array::from_fn::<_, 3, _>(|_| words.next()) {
            [Some("create" | "-N"), Some(name), Some(_)] => sets.create(number, name, words)?,
            [Some("add" | "-A"), Some(name), Some(entry)] => {
                sets.enter(number, name, collector);
                let netmask = sets.netmasks.get(name).copied();
                add(number, entry, netmask, words, collector)?;
            }
            [Some("flush" | "swap" | "destroy" | "COMMIT"), ..] => {}
            _ => collector.reject(number, || {
                format!("{} is not an ipset \"create\" or \"add\" command", quote(line))
            })?,
        }
    }
    Ok(())
}

/// The words outside quoted comments, without the flags that only silence errors.
fn words(line: &str) -> impl Iterator<Item = &str> {
    let unquoted = line.split('"').step_by(2).flat_map(str::split_ascii_whitespace);
    unquoted.take_while(|word| !word.starts_with('#')).filter(|&w| w != "-exist" && w != "-!")
}

impl Sets {
    fn create<'a>(
        &mut self,
        line: u64,
        name: &str,
        options: impl Iterator<Item = &'a str>,
    ) -> Result {
        let mut options = options.skip_while(|word| !word.ends_with("mask"));
        let (Some(option), Some(mask)) = (options.next(), options.next()) else { return Ok(()) };
        if !matches!(option.trim_start_matches('-'), "netmask" | "bitmask") {
            return Ok(());
        }
        let length = mask.parse().ok().or_else(|| address::netmask_length(address::parse(mask)?));
        let Some(length) = length else {
            return Err(Error::at(line, format!("the mask {} is not a prefix", quote(mask))));
        };
        if self.netmasks.len() >= MAX_SETS || name.len() > MAX_NAME_BYTES {
            let limits = format!("{MAX_SETS} sets with names of {MAX_NAME_BYTES} bytes");
            return Err(Error::at(line, format!("the set is past ipset's limit of {limits}")));
        }
        self.netmasks.insert(name.to_owned(), length);
        Ok(())
    }

    fn enter(&mut self, line: u64, name: &str, collector: &mut Collector) {
        if self.current.as_deref() != Some(name) && self.current.replace(name.into()).is_some() {
            collector.note(line, Notice::AnotherSet);
        }
    }
}

fn add<'a>(
    line: u64,
    entry: &str,
    netmask: Option<u8>,
    mut options: impl Iterator<Item = &'a str>,
    collector: &mut Collector,
) -> Result {
    let mut reject = |cause: &str| collector.reject(line, || format!("{} {cause}", quote(entry)));
    if entry.contains(',') {
        return reject("is more than an address: only hash:ip, hash:net and bitmap:ip sets load");
    }
    let mut expires = false;
    while let Some(option) = options.next() {
        match option {
            "nomatch" => return reject("is a nomatch exception: put it in the set's exclude"),
            "timeout" => expires = options.next() != Some("0"),
            _ => {}
        }
    }
    if expires {
        collector.note(line, Notice::Timeout);
    }
    match netmask.and_then(|length| Some(Block::network(address::parse(entry)?, length))) {
        Some(block) => collector.add(line, block),
        None => collector.add_text(line, entry),
    }
}
