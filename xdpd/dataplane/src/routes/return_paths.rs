//! The maps through which SYN cookies learn how the kernel's own SYN-ACKs leave, and the thread that
//! keeps their trie of routes up to date. See [`xdpd_abi::return_paths`].

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::thread;
use std::time::{Duration, Instant};

use aya::maps::lpm_trie::{Key, LpmTrie};
use aya::maps::{IterableMap, MapData};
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

/// How soon the thread notices that it is no longer needed, and tries again after a failure.
const ROUND: Duration = Duration::from_secs(1);

type KeyData = [u8; ROUTE_KEY_BYTES];

/// None of it is pinned. After a restart, the kernel's next SYN-ACK shows each path again.
pub struct ReturnPaths {
    paths: OwnedFd,
    /// Another descriptor of the trie, so that loading a program does not wait for the thread.
    trie_fd: OwnedFd,
    trie: Arc<Mutex<RouteTrie>>,
    follower: Mutex<Weak<RouteFollower>>,
}

/// The routes are followed for as long as anyone holds this.
pub struct RouteFollower;

impl ReturnPaths {
    pub fn create() -> Result<Self> {
        let doing = "cannot create the maps for SYN cookies";
        let map = LpmTrie::create(ROUTE_CLASSES.entries, ROUTE_CLASSES.flags).context(doing)?;
        Ok(Self {
            paths: create::unpinned(RETURN_PATHS).context(doing)?,
            trie_fd: map.map().fd().as_fd().try_clone_to_owned().context(doing)?,
            trie: Arc::new(Mutex::new(RouteTrie { map, contents: BTreeMap::new() })),
            follower: Mutex::default(),
        })
    }

    pub fn bind(&self, bindings: &mut Bindings) {
        bindings.bind(RETURN_PATHS, &self.paths);
        bindings.bind(ROUTE_CLASSES, &self.trie_fd);
    }

    /// Starts the thread, unless it is running. The kernel gets every SYN until it has read the routes.
    pub fn follow_routes(&self) -> Result<Arc<RouteFollower>> {
        let mut current = self.follower.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(follower) = current.upgrade() {
            return Ok(follower);
        }
        let follower = Arc::new(RouteFollower);
        let (trie, holders) = (self.trie.clone(), Arc::downgrade(&follower));
        let run = move || follow(&trie, || holders.strong_count() > 0);
        let started = thread::Builder::new().name("cookie-routes".into()).spawn(run);
        started.context("cannot start a thread")?;
        *current = Arc::downgrade(&follower);
        Ok(follower)
    }
}

fn follow(trie: &Mutex<RouteTrie>, is_needed: impl Fn() -> bool) {
    let lock = || trie.lock().unwrap_or_else(PoisonError::into_inner);
    let follow_until_failure = || {
        let (news, mut is_stale) = (RouteNews::subscribe_with_rules()?, true);
        while is_needed() {
            if is_stale {
                let start = Instant::now();
                lock().read_routes()?;
                // However the routes churn, reading them takes a tenth of the time at most.
                thread::sleep(9 * start.elapsed());
            }
            is_stale = news.has_any(ROUND);
        }
        io::Result::Ok(())
    };
    let mut last_failure = None;
    while is_needed()
        && let Err(cause) = follow_until_failure().map_err(|cause| cause.to_string())
    {
        // With an empty trie no cookie can take a wrong path. The next round tries this again.
        let _ = lock().replace(BTreeMap::new());
        if last_failure.as_ref() != Some(&cause) {
            tracing::warn!("cannot follow the routes, so the kernel answers every SYN: {cause}");
        }
        last_failure = Some(cause);
        thread::sleep(ROUND);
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
        // In reverse order a prefix comes before those that cover it, so that no client is taken to
        // have a shorter prefix's route in between.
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
