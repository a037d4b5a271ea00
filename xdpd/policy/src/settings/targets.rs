//! Interfaces, pools and forwards. Every field is optional, so that one layer can override another.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use xdpd_abi::queues::Room;
use xdpd_abi::tables::{GENEVE_PORT, GTP_U_PORT};

use crate::error::{Result, error, quoted};
use crate::text::{AnyOf, keywords, text_value};
use crate::values::fields::UpTo;
use crate::{Action, Cpus, DeviceName, Mac, PoolCpus};

/// Settings of which one layer gives some fields and another the rest.
pub trait Overlay: Clone + Default + PartialEq {
    /// These fields, and where one is missing, that of `base`.
    fn over(&self, base: &Self) -> Self;
    /// The keys of the fields that are given.
    fn given(&self) -> Vec<&'static str>;
}

macro_rules! settings {
    ($name:ident { $($field:ident: $type:ty),+ $(,)? }) => {
        #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
        #[serde(deny_unknown_fields)]
        pub struct $name {
            $(#[serde(skip_serializing_if = "Option::is_none")] pub $field: Option<$type>),+
        }

        impl Overlay for $name {
            fn over(&self, base: &Self) -> Self {
                Self { $($field: self.$field.as_ref().or(base.$field.as_ref()).cloned()),+ }
            }

            fn given(&self) -> Vec<&'static str> {
                let keys = [$(self.$field.as_ref().map(|_| stringify!($field))),+];
                keys.into_iter().flatten().collect()
            }
        }
    };
}

pub(crate) use settings;

keywords!(Mode, "a mode": Auto = "auto", Native = "native", Generic = "generic");

settings!(Interface {
    mode: Mode,
    default: Action,
    malformed: Action,
    neighbors: Action,
    block: bool,
    promiscuous: bool,
    batching: Batching,
    required: bool,
});

impl Interface {
    pub fn mode(&self) -> Mode {
        self.mode.unwrap_or_default()
    }

    /// The actions `default`, `malformed` and `neighbors`, each with its key.
    pub fn actions(&self) -> [(&'static str, &Action); 3] {
        [
            ("default", self.default.as_ref().unwrap_or(&Action::Pass)),
            ("malformed", self.malformed.as_ref().unwrap_or(&Action::Drop)),
            ("neighbors", self.neighbors.as_ref().unwrap_or(&Action::Pass)),
        ]
    }

    pub fn blocks(&self) -> bool {
        self.block.unwrap_or(true)
    }

    pub fn batching(&self) -> Batching {
        self.batching.unwrap_or_default()
    }

    pub fn is_promiscuous(&self) -> bool {
        self.promiscuous.unwrap_or(false)
    }

    pub fn is_required(&self) -> bool {
        self.required.unwrap_or(false)
    }

    pub fn drops_by_default(&self) -> bool {
        self.default.as_ref().is_some_and(Action::drops)
    }
}

keywords! {
    PoolBalance, "a way to balance a pool":
    Flow = "flow", Source = "src", RoundRobin = "round-robin", Adaptive = "adaptive",
}

keywords!(Overflow, "a way to deal with a full queue": Drop = "drop", Spill = "spill");

settings!(Pool {
    cpus: PoolCpus,
    queue_size: u32,
    balance: PoolBalance,
    tunnels: bool,
    vxlan_ports: Ports,
    wake_rate: u32,
    overflow: Overflow,
    reserve: u32,
});

impl Pool {
    const MAX_QUEUE_SIZE: u32 = 16_384;

    pub fn queue_size(&self) -> u32 {
        self.queue_size.unwrap_or(2048)
    }

    pub fn balance(&self) -> PoolBalance {
        self.balance.unwrap_or_default()
    }

    /// Empty for `auto`.
    pub fn listed_cpus(&self) -> &BTreeSet<u32> {
        static NONE: BTreeSet<u32> = BTreeSet::new();
        match &self.cpus {
            Some(PoolCpus::Listed(Cpus(cpus))) => cpus,
            _ => &NONE,
        }
    }

    pub fn wake_rate(&self) -> u32 {
        self.wake_rate.unwrap_or(1000)
    }

    pub fn overflow(&self) -> Overflow {
        self.overflow.unwrap_or_default()
    }

    pub fn spills(&self) -> bool {
        self.overflow() == Overflow::Spill
    }

    pub fn reserve(&self) -> u32 {
        self.reserve.unwrap_or(0)
    }

    pub fn tunnels(&self) -> Tunnels {
        Tunnels::new(self.tunnels, &self.vxlan_ports)
    }

    pub fn validate(&self) -> Result<()> {
        if self.cpus.is_none() {
            return Err(error!(Invalid, "it has no cpus; give a list like 2-5, or auto"));
        }
        self.tunnels().validate()?;
        if !(1..=Self::MAX_QUEUE_SIZE).contains(&self.queue_size()) {
            let cause = error!(Invalid, "queue_size goes from 1 to {}", Self::MAX_QUEUE_SIZE);
            return Err(cause.at(&["queue_size"]));
        }
        let (reserve, size) = (self.reserve(), self.queue_size());
        let most = Room::capacity(size) - 1;
        if reserve > most {
            let cause = error!(
                Invalid,
                "a reserve of {reserve} leaves no place in a queue of {size}; \
                 lower it to {most} or less, or raise queue_size"
            );
            return Err(cause.at(&["reserve"]));
        }
        Ok(())
    }
}

keywords!(ForwardBalance, "a way to balance a forward": Flow = "flow", Broadcast = "broadcast");

settings!(Forward { devices: AnyOf<DeviceName>, balance: ForwardBalance, tunnels: bool, vxlan_ports: Ports, src_mac: Mac, dst_mac: Mac, push_vlan: u32, pop_vlan: bool });

impl Forward {
    pub fn devices(&self) -> &[DeviceName] {
        self.devices.as_deref().unwrap_or_default()
    }

    pub fn balance(&self) -> ForwardBalance {
        self.balance.unwrap_or_default()
    }

    pub fn tunnels(&self) -> Tunnels {
        Tunnels::new(self.tunnels, &self.vxlan_ports)
    }

    pub fn rewrites(&self) -> bool {
        self.src_mac.or(self.dst_mac).is_some()
            || self.push_vlan.is_some()
            || self.pop_vlan == Some(true)
    }

    pub fn validate(&self) -> Result<()> {
        self.tunnels().validate()?;
        if self.push_vlan.is_some_and(|id| id > 4094) {
            return Err(error!(Invalid, "push_vlan goes from 0 to 4094").at(&["push_vlan"]));
        }
        if self.devices().is_empty() {
            return Err(error!(Invalid, "it has no devices; name at least one"));
        }
        match self.devices().iter().duplicates().next() {
            Some(twice) => Err(error!(Invalid, "it names {twice} twice").at(&["devices"])),
            None => Ok(()),
        }
    }
}

type Ports = AnyOf<UpTo<65535>>;

/// Whether flow hashing looks inside tunnels, and at which UDP ports it expects VXLAN.
pub struct Tunnels {
    pub on: bool,
    pub vxlan_ports: Vec<u32>,
}

impl Tunnels {
    fn new(on: Option<bool>, ports: &Option<Ports>) -> Self {
        let listed =
            |ports: &Ports| ports.iter().flat_map(|span| span.range()).take(1000).collect();
        Self {
            on: on.unwrap_or(true),
            vxlan_ports: ports.as_ref().map_or(vec![4789, 8472], listed),
        }
    }

    fn validate(&self) -> Result<()> {
        let is_taken = |port: &&u32| [GENEVE_PORT, GTP_U_PORT].contains(&(**port as u16));
        let cause = match self.vxlan_ports.iter().find(is_taken) {
            Some(port) => error!(Invalid, "port {port} is taken to be Geneve or GTP-U; remove it"),
            None if self.vxlan_ports.len() > 64 => {
                error!(Invalid, "vxlan_ports takes at most 64 ports")
            }
            None => return Ok(()),
        };
        Err(cause.at(&["vxlan_ports"]))
    }
}

/// How long NAPI is deferred. Zero leaves the NIC alone.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Batching(pub Duration);

impl FromStr for Batching {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let time =
            if text == "off" { Some(Duration::ZERO) } else { humantime::parse_duration(text).ok() };
        time.filter(|time| *time <= Duration::from_millis(10)).map(Self).ok_or_else(|| {
            format!("{} is not a time of up to 10ms, like 50us; or use off", quoted(text))
        })
    }
}

impl fmt::Display for Batching {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_zero() {
            f.write_str("off")
        } else {
            humantime::format_duration(self.0).fmt(f)
        }
    }
}

text_value!(Batching);
