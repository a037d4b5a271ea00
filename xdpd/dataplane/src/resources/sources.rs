//! The pinned memory of sources, which exists while the guard or a rule needs to know them.

use std::net::IpAddr;
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use nix::time::ClockId;
use xdpd_abi::maps::{FLOWS, SOURCES};
use xdpd_abi::sources::known::{self, Entry, Known, Proof};
use xdpd_abi::sources::{
    Client, Header, LINE_WORDS, Line, Memory, Region, Service, Source, filter, traffic, visits,
};
use xdpd_host::{conntrack, sockets};
use xdpd_lists::{Family, Prefix};
use xdpd_policy::Guard;
use xdpd_policy::error::{Result, error};

use super::flows::address_of;
use super::sources_file::Saved;
use crate::maps::bindings::Bindings;
use crate::maps::pins::PinDir;
use crate::sys::bpf;
use crate::sys::mapped::MappedArray;

pub struct Sources(MappedArray<AtomicU64>);

#[derive(Clone, Copy)]
pub struct MappedLine<'a>(&'a [AtomicU64; LINE_WORDS]);

impl Line for MappedLine<'_> {
    fn load(self, at: usize) -> u64 {
        self.0[at % LINE_WORDS].load(Relaxed)
    }

    fn store(self, at: usize, value: u64) {
        self.0[at % LINE_WORDS].store(value, Relaxed);
    }

    fn add(self, at: usize, more: u64) {
        self.0[at % LINE_WORDS].fetch_add(more, Relaxed);
    }

    fn set_bits(self, at: usize, bits: u64) {
        self.0[at % LINE_WORDS].fetch_or(bits, Relaxed);
    }
}

impl Memory for Sources {
    type Line<'a> = MappedLine<'a>;

    fn line(&self, number: u32) -> Option<MappedLine<'_>> {
        self.0.as_chunks().0.get(number as usize).map(MappedLine)
    }
}

/// How many sources are known.
pub struct Census {
    pub total: u64,
    /// The seen sources of each [`Service`], by its tag.
    pub by_service: Vec<u32>,
}

/// The monotonic clock in nanoseconds, as the programs read it.
pub fn now() -> u64 {
    ClockId::CLOCK_MONOTONIC.now().map(Duration::from).unwrap_or_default().as_nanos() as u64
}

impl Sources {
    /// Opens the pinned map. A new one gets what `file` has kept, and whoever is connected.
    pub(crate) fn open(pins: &PinDir, file: &Path) -> Result<Self> {
        let has_older_flows = pins.path_of(&FLOWS).exists();
        let sources = Self(pins.open_mapped(SOURCES)?);
        if Header::SecretFactor.get(&sources) != 0 {
            return Ok(sources);
        }
        let saved = Saved::read(file).unwrap_or_else(|cause| {
            tracing::warn!("every source starts as a stranger: {cause}");
            None
        });
        let random =
            || getrandom::u64().map_err(|why| error!(Failed, "cannot get random numbers: {why}"));
        let [secret, factor] =
            saved.as_ref().map_or(Ok([random()?, random()?]), |saved| Result::Ok(saved.secret))?;
        for (line, entry) in saved.iter().flat_map(|saved| saved.entries_at(now())) {
            let words = sources.words(Region::KNOWN);
            if let Some(word) = words.get(line as usize) {
                word.store(entry.0, Relaxed);
                filter::add(&sources, entry.source(line / LINE_WORDS as u32));
            }
        }
        // The flows' remote ends cannot be read back, so nobody is a stranger until they are over.
        if has_older_flows {
            for word in sources.words(Region::FILTER) {
                word.fetch_or(filter::COPIES[0], Relaxed);
            }
        }
        sources.configure(&Guard::default());
        Header::Secret.set(&sources, secret);
        Header::SecretFactor.set(&sources, factor | 1);
        sources.learn_connected();
        Ok(sources)
    }

    pub(crate) fn bind(&self, bindings: &mut Bindings) {
        bindings.bind(SOURCES, &self.0);
    }

    /// Binds the map for a program that only reads it, or an empty one if there is none.
    pub(crate) fn bind_for_reading(pins: &PinDir, bindings: &mut Bindings) {
        match bpf::open_pin(&pins.path_of(&SOURCES)) {
            Ok(table) => bindings.bind(SOURCES, table),
            Err(_) => bindings.use_placeholder(SOURCES),
        }
    }

    pub(crate) fn configure(&self, settings: &Guard) {
        let remember = Duration::from_secs(settings.remember().0.0.into());
        Header::Remember.set(self, known::seconds(remember.as_nanos() as u64) + 1);
        Header::PassCost.set(self, 1_000_000_000 / settings.second_tries_per_second());
    }

    fn words(&self, region: Region) -> &[AtomicU64] {
        &self.0[region.first_line as usize * LINE_WORDS..][..region.words() as usize]
    }

    pub fn source_of(&self, address: Prefix) -> Source {
        Source::of(self, Client::new(address_of(address), address.family() == Family::V4))
    }

    /// Makes the remote end of every open connection known, a container's included.
    pub fn learn_connected(&self) {
        let now = now();
        self.each_connected(|source, proof| traffic::prove(self, source, now, proof));
    }

    fn each_connected(&self, mut take: impl FnMut(Source, Proof)) {
        let mut take = |remote: IpAddr, proof| {
            if !remote.is_loopback() {
                let source = self.source_of(remote.into());
                filter::add(self, source);
                take(source, proof);
            }
        };
        let own = sockets::each_connected(|socket| {
            take(socket.remote.ip(), if socket.is_tcp { Proof::Handshake } else { Proof::Answer })
        });
        let forwarded = conntrack::each_forwarded(|way| take(way.from.ip(), Proof::Handshake));
        if let Err(cause) = own.and(forwarded) {
            tracing::warn!(
                "cannot list the open connections, so their clients become known only once they \
                 are sent data: {cause}"
            );
        }
    }

    /// Lists the live entries, each with the number of its word in the table.
    fn live_entries(&self) -> impl Iterator<Item = (u32, Entry)> {
        let (now, remember) = (now(), Header::Remember.get(self));
        let entries = self.words(Region::KNOWN).iter().map(|word| Entry(word.load(Relaxed)));
        (0..).zip(entries).filter(move |(_, entry)| entry.is_live(now, remember))
    }

    /// Erases the sources whose time is up, and rebuilds one copy of the filter. Call this every
    /// [`filter::ROTATION_SECONDS`], with alternating copies.
    pub fn sweep(&self, copy: usize) {
        for word in self.words(Region::FILTER) {
            word.fetch_and(!filter::COPIES[copy % 2], SeqCst);
        }
        let remember = Header::Remember.get(self);
        for (line, words) in (0..).zip(self.words(Region::KNOWN).chunks(LINE_WORDS)) {
            let in_use = words.iter().map(|word| (word, Entry(word.load(Relaxed))));
            for (word, entry) in in_use.filter(|(_, entry)| entry.0 != 0) {
                if entry.is_live(now(), remember) {
                    filter::add(self, entry.source(line));
                } else {
                    let _ = word.compare_exchange(entry.0, 0, Relaxed, Relaxed);
                }
            }
        }
        self.each_connected(|_, _| {});
    }

    pub fn census(&self) -> Census {
        let mut census = Census { total: 0, by_service: vec![0; Service::TAGS] };
        let mut in_line = Vec::new();
        for (word, entry) in self.live_entries() {
            let line = word / LINE_WORDS as u32;
            in_line.retain(|&(earlier, _)| earlier == line);
            if !in_line.contains(&(line, entry.source(line))) {
                census.total += 1;
                in_line.push((line, entry.source(line)));
            }
            if let Some(tag) = entry.service_tag() {
                census.by_service[tag as usize] += 1;
            }
        }
        census
    }

    /// The entries of one address. An IPv6 address stands for its /64.
    pub fn entries_of(&self, address: Prefix) -> Vec<Entry> {
        let known = Known::of(self, self.source_of(address), now());
        known.iter().flat_map(Known::entries).map(|(_, entry)| entry).collect()
    }

    /// Returns whether the address was known.
    pub fn forget(&self, address: Prefix) -> bool {
        let source = self.source_of(address);
        visits::forget(self, source);
        Known::of(self, source, now()).is_some_and(|known| known.forget())
    }

    /// Returns how many sources were known.
    pub fn forget_all(&self) -> u64 {
        let total = self.census().total;
        for region in [Region::VISITS, Region::KNOWN] {
            self.words(region).iter().for_each(|word| word.store(0, Relaxed));
        }
        total
    }

    pub fn save(&self, file: &Path) -> Result<()> {
        let secret = [Header::Secret, Header::SecretFactor].map(|word| word.get(self));
        Saved::new(secret, now(), self.live_entries()).write(file)
    }
}
