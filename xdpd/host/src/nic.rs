//! The NIC settings that a policy needs, and how to read and change them.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use itertools::Itertools;
use xdpd_policy::Policy;
use xdpd_policy::error::{Context, Result, error};
use xdpd_policy::text::keywords;

use crate::devices::{Device, Host, drivers::Need};
use crate::netlink::links;
use crate::sys::ethtool::{self, Features};

keywords! {
    /// The names are persisted, so they must not change. All but `promiscuous` are the kernel's.
    Setting, "a NIC setting":
    Promiscuous = "promiscuous",
    StripVlan = "rx-vlan-hw-parse",
    StripServiceVlan = "rx-vlan-stag-hw-parse",
    Lro = "rx-lro",
    HardwareGro = "rx-gro-hw",
    FlushTimeout = "gro_flush_timeout",
    DeferInterrupts = "napi_defer_hard_irqs",
}

/// With `batching`, how many polls may find nothing before the NIC goes back to interrupts.
const EMPTY_POLLS: u64 = 100;

/// Values by device index and setting.
pub type Values = BTreeMap<(u32, Setting), u64>;

#[derive(Default)]
pub struct Wanted {
    pub values: Values,
    /// The current values of offloads that attaching in generic mode would switch off permanently.
    pub at_risk: Values,
    /// The same offloads on interfaces in native mode, where the kernel has left them alone.
    pub spared: Vec<(u32, Setting)>,
}

impl Wanted {
    pub fn of(policy: &Policy, host: &Host) -> Self {
        let Self { mut values, mut at_risk, mut spared } = Self::default();
        for ((name, interface), usage) in policy.interfaces.iter().zip(policy.usage().values()) {
            let Ok(device) = host.ethernet(name) else { continue };
            if interface.is_promiscuous() {
                values.insert((device.index, Setting::Promiscuous), 1);
            }
            let delay = interface.batching().0;
            // A VLAN tag that the NIC strips is hidden from rules, and lost in a redirect or reply.
            // Turning stripping off resets some NICs, so do it before the guard needs SYN cookies.
            let needs_tags = usage.matches_vlan
                || policy.guard.enforces() && interface.is_guarded()
                || usage.sends_cookies()
                || usage.actions.iter().any(|action| action.diverts());
            for port in host.with_members(device) {
                if !delay.is_zero() {
                    values.insert((port.index, Setting::FlushTimeout), delay.as_nanos() as u64);
                    values.insert((port.index, Setting::DeferInterrupts), EMPTY_POLLS);
                }
                if needs_tags {
                    values.insert((port.index, Setting::StripVlan), 0);
                    values.insert((port.index, Setting::StripServiceVlan), 0);
                }
                for (setting, need, is_on) in [
                    (Setting::Lro, Need::NoLro, port.setup.has_lro),
                    (Setting::HardwareGro, Need::NoHardwareGro, port.setup.has_hardware_gro),
                ] {
                    if port.needs().contains(&need) {
                        values.insert((port.index, setting), 0);
                    } else if device.is_native() {
                        spared.push((port.index, setting));
                    } else {
                        at_risk.insert((port.index, setting), is_on.into());
                    }
                }
            }
        }
        Self { values, at_risk, spared }
    }

    pub fn concerns(&self, key: &(u32, Setting)) -> bool {
        self.values.contains_key(key) || self.at_risk.contains_key(key)
    }
}

/// Settings of one device that change in one call.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Batch {
    pub device: u32,
    pub values: Vec<(Setting, u64)>,
}

impl Batch {
    /// Groups values into batches. All of a device's offloads share one batch, because bnxt flips
    /// both VLAN stripping flags at every change while the two flags differ.
    pub fn all_of(values: impl IntoIterator<Item = ((u32, Setting), u64)>) -> Vec<Self> {
        let together = |&((device, setting), _): &((u32, Setting), u64)| {
            (device, if setting.is_offload() { Setting::StripVlan } else { setting })
        };
        let groups = values.into_iter().chunk_by(together);
        let batches = groups.into_iter().map(|((device, _), values)| Self {
            device,
            values: values.map(|((_, setting), value)| (setting, value)).collect(),
        });
        batches.collect()
    }

    /// Returns each setting that differs from this batch, with its current value. May block.
    pub fn differences(&self, device: &Device) -> Result<Vec<(Setting, u64)>> {
        let mut differences = Vec::new();
        for &(setting, value) in &self.values {
            let present = setting.get(device)?;
            differences.extend((present != value).then_some((setting, present)));
        }
        Ok(differences)
    }

    /// Applies the batch, and returns the settings that the driver did not change. May block.
    pub fn write(&self, device: &Device) -> Result<Vec<Setting>> {
        let name = &device.name;
        match self.values[..] {
            [(Setting::Promiscuous, value)] => links::set_promiscuous(device.index, value != 0)
                .context(format_args!("cannot switch promiscuous mode on {name}"))?,
            [(setting, value)] if !setting.is_offload() => {
                let file = setting.file(device)?;
                fs::write(&file, value.to_string()).map_err(|cause| {
                    let advice =
                        "under systemd, batching needs /usr/share/xdpd/drop-ins/batching.conf";
                    error!(Refused, "cannot write {}: {cause}; {advice}", file.display())
                })?;
            }
            _ => {
                let names = self.values.iter().map(|(setting, _)| setting.to_string());
                let is_on = self.values.iter().map(|&(_, value)| value != 0);
                let doing = format!("cannot switch {} on {name}", names.clone().join(" and "));
                ethtool::set_features(name, &names.zip(is_on).collect_vec()).context(doing)?;
                return Ok(self.differences(device)?.into_iter().map(|entry| entry.0).collect());
            }
        }
        Ok(Vec::new())
    }
}

impl Setting {
    fn is_offload(self) -> bool {
        match self {
            Self::StripVlan | Self::StripServiceVlan | Self::Lro | Self::HardwareGro => true,
            Self::Promiscuous | Self::FlushTimeout | Self::DeferInterrupts => false,
        }
    }

    /// False for LRO on a router or a bridge port, which would drop the packets that LRO merges.
    pub fn may_be_restored(self, host: &Host, device: &Device) -> bool {
        let bond =
            device.controller.and_then(|index| host.by_index(index)).filter(|upper| upper.is_bond);
        let top = bond.unwrap_or(device);
        self != Self::Lro || !(top.forwards_ipv4 || top.forwards_ipv6 || top.controller.is_some())
    }

    /// Describes the consequence if the driver refuses to switch this setting off.
    pub fn harm(self) -> &'static str {
        match self {
            Self::StripVlan | Self::StripServiceVlan => "it hides or loses VLAN tags",
            _ => "it cannot run in native mode",
        }
    }

    fn get(self, device: &Device) -> Result<u64> {
        let doing = || format!("cannot read {self} of {}", device.name);
        match self {
            Self::Promiscuous => Ok(device.is_promiscuous.into()),
            _ if self.is_offload() => {
                let features = Features::of(&device.name).context(doing())?;
                Ok(features.is_active_or_requested(&self.to_string()).into())
            }
            _ => {
                let text = fs::read_to_string(self.file(device)?).context(doing())?;
                text.trim().parse().context(doing())
            }
        }
    }

    fn file(self, device: &Device) -> Result<PathBuf> {
        let name = &device.name;
        device.sysfs_dir().map(|dir| dir.join(self.to_string())).ok_or_else(|| {
            let cause = format!("/sys does not show this namespace's {name}, which batching needs");
            error!(Refused, "{cause}; mount sysfs again")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::recorded::{device, host};

    fn wanted(driver: &str) -> Wanted {
        let policy = toml::from_str("interfaces.eth0 = { default = 'tx', promiscuous = true }");
        Wanted::of(&policy.unwrap(), &host([device(driver, |nic| nic.setup.has_lro = true)]))
    }

    #[test]
    fn both_vlan_bits_change_in_one_call() {
        let batches = Batch::all_of(wanted("bnxt_en").values).into_iter().map(|batch| batch.values);
        let tags = vec![(Setting::StripVlan, 0), (Setting::StripServiceVlan, 0)];
        assert_eq!(batches.collect_vec(), [vec![(Setting::Promiscuous, 1)], tags]);
    }

    #[test]
    fn lro_is_switched_off_where_it_stops_native_mode_and_else_only_remembered() {
        let lro = |values: &Values| values.get(&(2, Setting::Lro)).copied();
        let [mlx5, bnxt] = ["mlx5_core", "bnxt_en"].map(wanted);
        assert_eq!((lro(&mlx5.values), lro(&mlx5.at_risk)), (Some(0), None));
        assert_eq!((lro(&bnxt.values), lro(&bnxt.at_risk)), (None, Some(1)));
    }

    #[test]
    fn lro_stays_off_on_what_has_become_a_router_or_a_bridge_port() {
        let is_restored = |change: fn(&mut Device)| {
            let device = device("mlx5_core", change);
            Setting::Lro.may_be_restored(&host([device.clone()]), &device)
        };
        assert!(is_restored(|_| {}));
        assert!(
            !is_restored(|nic| nic.forwards_ipv4 = true)
                && !is_restored(|nic| nic.controller = Some(9))
        );
    }
}
