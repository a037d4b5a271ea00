//! The maps through which SYN cookies learn how the kernel's own SYN-ACKs leave. See
//! [`xdpd_abi::return_paths`].

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::thread;
use std::time::{Duration, Instant};

use aya::maps::lpm_trie::{Key, LpmTrie};
use aya::maps::{IterableMap, MapData};
use parking_lot::Mutex;
use xdpd_abi::maps::{RETURN_PATHS, ROUTE_CLASSES};
use xdpd_abi::return_paths::{ROUTE_KEY_BYTES, RouteKey};
use xdpd_lists::{Family, Prefix};
use xdpd_policy::error::{Context, Result};

use super::classes::{MAX_PREFIXES, RouteClasses};
use crate::maps::bindings::Bindings;
use crate::maps::create;
use crate::resources::flows::address_of;
use xdpd_host::destinations;
use xdpd_host::routes::RouteNews;

/// How often [`ReturnPaths::follow_routes`] checks whether it should stop.
const INTERVAL: Duration = Duration::from_secs(1);

type KeyData = [u8; ROUTE_KEY_BYTES];

/// These maps are not pinned. After a restart, each path is relearned from the next SYN-ACK.
pub struct ReturnPaths {
    paths: OwnedFd,
    /// A second descriptor of the trie, so that loading a program need not take the lock on `trie`.
    trie_fd: OwnedFd,
    trie: Mutex<RouteTrie>,
}

impl ReturnPaths {
    pub(crate) fn create() -> Result<Self> {
        let doing = "cannot create the maps for SYN cookies";
        let map = LpmTrie::create(ROUTE_CLASSES.entries, ROUTE_CLASSES.flags).context(doing)?;
        Ok(Self {
            paths: create::unpinned(RETURN_PATHS).context(doing)?,
            trie_fd: map.map().fd().as_fd().try_clone_to_owned().context(doing)?,
            trie: Mutex::new(RouteTrie { map, contents: BTreeMap::new() }),
        })
    }

    pub(crate) fn bind(&self, bindings: &mut Bindings) {
        bindings.bind(RETURN_PATHS, &self.paths);
        bindings.bind(ROUTE_CLASSES, &self.trie_fd);
    }

    /// Keeps the trie of routes up to date until `is_wanted` returns false. Before the routes have
    /// been read, and after an error, every SYN goes to the kernel.
    pub fn follow_routes(&self, is_wanted: impl Fn() -> bool) -> io::Result<()> {
        let mut trie = self.trie.lock();
        let mut follow = || {
            let (news, mut is_stale) = (RouteNews::subscribe_with_rules()?, true);
            while is_wanted() {
                if is_stale {
                    let start = Instant::now();
                    trie.read_routes()?;
                    // Sleep, so that reading the routes takes at most a tenth of the time.
                    thread::sleep(9 * start.elapsed());
                }
                is_stale = news.has_any(INTERVAL);
            }
            Ok(())
        };
        // After an error, empty the trie, so that no cookie is sent along an outdated path.
        follow().inspect_err(|_| drop(trie.replace(BTreeMap::new())))
    }
}

struct RouteTrie {
    map: LpmTrie<MapData, KeyData, u64>,
    contents: BTreeMap<Prefix, u64>,
}

impl RouteTrie {
    fn read_routes(&mut self) -> io::Result<()> {
        let mut classes = RouteClasses::default();
        destinations::read_all(|destination| classes.add(destination))?;
        let too_many = || {
            io::Error::other(format!(
                "more than {MAX_PREFIXES} prefixes are on a link, have route metrics or are in rules"
            ))
        };
        self.replace(classes.finish().ok_or_else(too_many)?)
    }

    fn replace(&mut self, wanted: BTreeMap<Prefix, u64>) -> io::Result<()> {
        // Insert longer prefixes first, so that no client briefly matches a wrong, shorter one.
        for (&prefix, &class) in wanted.iter().rev() {
            if self.contents.get(&prefix) != Some(&class) {
                self.map.insert(&key(prefix), class, 0).map_err(io::Error::other)?;
                self.contents.insert(prefix, class);
            }
        }
        let mut gone: Vec<Prefix> = self.contents.keys().copied().collect();
        gone.retain(|prefix| !wanted.contains_key(prefix));
        for prefix in gone {
            self.map.remove(&key(prefix)).map_err(io::Error::other)?;
            self.contents.remove(&prefix);
        }
        Ok(())
    }
}

fn key(prefix: Prefix) -> Key<KeyData> {
    let (is_ipv6, address) = (prefix.family() == Family::V6, address_of(prefix));
    let key = RouteKey::new(is_ipv6, [address.high, address.low], prefix.length());
    let data = &bytemuck::bytes_of(&key)[size_of_val(&key.length)..];
    Key::new(key.length, bytemuck::pod_read_unaligned(data))
}
