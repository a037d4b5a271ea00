//! Reads what the guard needs to know about the host: its addresses, sockets, NAT and routes.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::time::{Duration, Instant};

use xdpd_guard::{Sample, Server};
use xdpd_host::{Device, Host, nat, routes, sockets};
use xdpd_lists::Prefix;
use xdpd_policy::{DeviceName, Interface, Match, Proto, Sets, Usage};

use crate::engine::Snapshot;
use crate::logging::note_problem;

/// How often the sockets and NAT are looked at while nothing is going on.
const CALM_PAUSE: Duration = Duration::from_secs(2);
/// The pause after listing the sockets, as a multiple of the time it took. That caps it at 2% of a core.
const REST: u32 = 50;
/// Conntrack can be empty for a while on a host that has NAT, so a sign of NAT counts for this long.
const NAT_MEMORY: Duration = Duration::from_secs(600);

/// What follows from a snapshot.
pub struct Setup {
    /// The ledger slot of each interface that the guard may watch.
    pub slots: BTreeMap<DeviceName, u16>,
    /// Each link's rate in bits a second, where that is known.
    pub capacities: BTreeMap<DeviceName, u64>,
    /// The slots of the interfaces whose packets for other hosts go by the kernel's routes.
    routed: BTreeSet<u16>,
    addresses: HashSet<Prefix>,
    forwards: bool,
    /// The indexes of the devices whose packets all pass an egress program on their way out.
    watched: BTreeSet<u32>,
    excluded: Option<Match>,
}

impl Setup {
    pub fn of(Snapshot { policy, host, view, .. }: &Snapshot) -> Self {
        let devices = || host.devices.values();
        let slot = |name: &DeviceName| {
            Some((name.clone(), *view.placement.device_slots.get(name)? as u16))
        };
        let interfaces = || policy.interfaces.keys().filter_map(|name| host.device(name));
        let mut watched: BTreeSet<_> = interfaces().map(|device| device.index).collect();
        // A bridge counts if all of its ports do, and a VLAN if the device below it does.
        let is_watched = |device: &Device, watched: &BTreeSet<u32>| {
            let mut ports =
                devices().filter(|port| port.controller == Some(device.index)).peekable();
            ports.peek().is_some() && ports.all(|port| watched.contains(&port.index))
                || device.driver != "veth"
                    && device.peer.is_some_and(|below| watched.contains(&below))
        };
        for _ in 0..3 {
            let above: Vec<_> = devices().filter(|device| is_watched(device, &watched)).collect();
            watched.extend(above.iter().map(|device| device.index));
        }
        let is_routed = |(name, usage): &(&DeviceName, Usage<'_>)| {
            host.routes() && !host.is_bridged(name) && !usage.has_forward()
        };
        let routed =
            policy.usage().into_iter().filter(is_routed).filter_map(|(name, _)| slot(name));
        let capacity = |(name, interface): (&DeviceName, _)| {
            Some((name.clone(), capacity_of(name, interface, host)?))
        };
        let guarded = policy.interfaces.iter().filter(|(_, interface)| interface.is_guarded());
        Self {
            slots: guarded.filter_map(|(name, _)| slot(name)).collect(),
            capacities: policy.interfaces.iter().filter_map(capacity).collect(),
            routed: routed.map(|(_, slot)| slot).collect(),
            addresses: devices()
                .flat_map(|device| &device.addresses)
                .map(|address| address.0)
                .collect(),
            forwards: host.routes(),
            watched,
            excluded: policy.guard.sources(""),
        }
    }

    pub fn is_own(&self, address: Prefix) -> bool {
        self.addresses.contains(&address)
    }

    pub fn excludes(&self, sample: &Sample, sets: &Sets) -> bool {
        let excluded = self.excluded.as_ref().map(Match::criterion);
        excluded.zip(sample.src()).is_some_and(|(excluded, source)| excluded.may_hold(source, sets))
    }
}

/// The setup, and the facts that change without any event.
pub struct HostFacts {
    pub setup: Setup,
    servers: Option<Vec<Server>>,
    /// Each socket's count of drops, by inode.
    drops: HashMap<u32, u32>,
    /// When the sockets were last listed, and how long that took.
    listed: Option<(Instant, Duration)>,
    nat_checked_at: Option<Instant>,
    nat_seen_at: Option<Instant>,
    has_ipvs: bool,
    /// Why the sockets cannot be listed.
    pub problem: Option<String>,
}

impl HostFacts {
    pub fn new(snapshot: &Snapshot) -> Self {
        Self {
            setup: Setup::of(snapshot),
            servers: None,
            drops: HashMap::new(),
            listed: None,
            nat_checked_at: None,
            nat_seen_at: None,
            has_ipvs: false,
            problem: None,
        }
    }

    /// Reads again what is due. Blocks.
    pub fn refresh(&mut self, is_alert: bool) {
        self.servers.iter_mut().flatten().for_each(|server| server.drops = 0);
        let pause = if is_alert { Duration::ZERO } else { CALM_PAUSE };
        if self.listed.is_none_or(|(time, cost)| time.elapsed() >= pause.max(cost * REST)) {
            let start = cpu_time();
            self.list_servers();
            self.listed = Some((Instant::now(), cpu_time().saturating_sub(start)));
        }
        let pause = if is_alert { CALM_PAUSE / 4 } else { CALM_PAUSE };
        if self.nat_checked_at.is_none_or(|time| time.elapsed() >= pause) {
            self.has_ipvs = nat::has_ipvs_services();
            let is_fresh = self.nat_seen_at.is_some_and(|time| time.elapsed() < NAT_MEMORY / 2);
            if !self.setup.forwards && !is_fresh && nat::may_translate() {
                self.nat_seen_at = Some(Instant::now());
            }
            self.nat_checked_at = Some(Instant::now());
        }
    }

    fn list_servers(&mut self) {
        let (listed, before) = (sockets::servers(), std::mem::take(&mut self.drops));
        let problem = listed.as_ref().err().map(|cause| {
            format!("the guard cannot list the sockets, so it does not see their losses: {cause}; run `modprobe -a tcp_diag udp_diag`")
        });
        note_problem(&mut self.problem, problem);
        let server = |socket: sockets::Entry| {
            self.drops.insert(socket.inode, socket.drops);
            Server {
                proto: if socket.is_tcp { Proto::TCP } else { Proto::UDP },
                address: (!socket.local.ip().is_unspecified()).then(|| socket.local.ip().into()),
                port: socket.local.port().into(),
                drops: before
                    .get(&socket.inode)
                    .map_or(0, |&earlier| socket.drops.wrapping_sub(earlier).into()),
                is_queue_full: socket.is_queue_full,
            }
        };
        self.servers = listed.ok().map(|all| all.into_iter().map(server).collect());
    }
}

impl xdpd_guard::Host for HostFacts {
    fn is_own(&self, address: Prefix) -> bool {
        self.setup.is_own(address)
    }

    fn may_redirect(&self) -> bool {
        self.setup.forwards
            || self.has_ipvs
            || self.nat_seen_at.is_some_and(|time| time.elapsed() < NAT_MEMORY)
    }

    fn has_ipvs(&self) -> bool {
        self.has_ipvs
    }

    /// A source that has no route gets no answer by any way. The routes say nothing of a bridge.
    fn sees_answers(&self, sample: &Sample) -> bool {
        let Some((client, own)) = sample.src().zip(sample.dst()) else { return false };
        let own = Some(own).filter(|&address| self.is_own(address));
        if own.is_none() && !self.setup.routed.contains(&sample.interface) {
            return true;
        }
        let device = routes::device_towards(client.address(), own.map(Prefix::address));
        device.is_none_or(|index| self.setup.watched.contains(&index))
    }

    fn servers(&self) -> Option<&[Server]> {
        self.servers.as_deref()
    }
}

/// A link's rate in bits a second: as configured, or else the NIC's speed.
pub fn capacity_of(name: &DeviceName, interface: &Interface, host: &Host) -> Option<u64> {
    interface.capacity.map(|rate| rate.0).or_else(|| host.device(name)?.speed())
}

fn cpu_time() -> Duration {
    nix::time::ClockId::CLOCK_THREAD_CPUTIME_ID.now().map(Duration::from).unwrap_or_default()
}
