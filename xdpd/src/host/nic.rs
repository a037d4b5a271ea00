//! The NIC settings that a policy needs, and how to read and change them.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use super::devices::{Device, Host};
use super::prober::Prober;
use super::rtnetlink;
use crate::sys::ethtool;
use xdpd_policy::Policy;
use xdpd_policy::error::{Context, Result, error};
use xdpd_policy::text::keywords;

keywords! {
    /// All but the first go by their kernel names. These are stored, so they never change.
    Setting, "a NIC setting":
    Promiscuous = "promiscuous",
    StripVlan = "rx-vlan-hw-parse",
    StripServiceVlan = "rx-vlan-stag-hw-parse",
    FlushTimeout = "gro_flush_timeout",
    DeferInterrupts = "napi_defer_hard_irqs",
}

/// With `batching`, so many polls may come up empty before the NIC goes back to interrupts.
const EMPTY_POLLS: u64 = 100;

/// Values by device index and setting.
pub type Values = BTreeMap<(u32, Setting), u64>;

pub fn wanted(policy: &Policy, host: &Host) -> Values {
    let mut values = Values::new();
    for ((name, interface), usage) in policy.interfaces.iter().zip(policy.usage().values()) {
        let Ok(device) = host.ethernet(name) else { continue };
        if interface.is_promiscuous() {
            values.insert((device.index, Setting::Promiscuous), 1);
        }
        let delay = interface.batching().0;
        for port in host.with_members(device).filter(|_| !delay.is_zero()) {
            values.insert((port.index, Setting::FlushTimeout), delay.as_nanos() as u64);
            values.insert((port.index, Setting::DeferInterrupts), EMPTY_POLLS);
        }
        // A tag that the NIC strips is hidden from the rules, and lost in a redirect.
        let needs_tags = usage.matches_vlan || usage.actions.iter().any(|action| action.diverts());
        for port in host.with_members(device).filter(|_| needs_tags) {
            values.insert((port.index, Setting::StripVlan), 0);
            values.insert((port.index, Setting::StripServiceVlan), 0);
        }
    }
    values
}

impl Setting {
    pub fn read(self, prober: &mut Prober, device: &Device) -> Result<u64> {
        let device = device.clone();
        prober.ask(move || self.get(&device))
    }

    /// False if the driver does not allow it.
    pub fn write(self, prober: &mut Prober, device: &Device, value: u64) -> Result<bool> {
        let device = device.clone();
        prober.ask(move || self.set(&device, value))
    }

    fn get(self, device: &Device) -> Result<u64> {
        match self {
            Self::Promiscuous => Ok(device.is_promiscuous.into()),
            Self::FlushTimeout | Self::DeferInterrupts => {
                let (file, doing) =
                    (self.file(device)?, format!("cannot read {self} of {}", device.name));
                fs::read_to_string(file).context(&doing)?.trim().parse().context(&doing)
            }
            Self::StripVlan | Self::StripServiceVlan => {
                let is_on = ethtool::feature(&device.name, &self.to_string());
                is_on.map(u64::from).context(format_args!("cannot read {self} of {}", device.name))
            }
        }
    }

    fn file(self, device: &Device) -> Result<PathBuf> {
        device.sysfs_dir().map(|dir| dir.join(self.to_string())).ok_or_else(|| {
            error!(
                Refused,
                "/sys does not show this namespace's {}, which batching needs; mount sysfs again",
                device.name
            )
        })
    }

    fn set(self, device: &Device, value: u64) -> Result<bool> {
        match self {
            Self::Promiscuous => rtnetlink::set_promiscuous(device.index, value != 0)
                .map(|()| true)
                .context(format_args!("cannot switch promiscuous mode on {}", device.name)),
            Self::FlushTimeout | Self::DeferInterrupts => {
                let file = self.file(device)?;
                fs::write(&file, value.to_string()).map(|()| true).map_err(|cause| {
                    let advice =
                        "under systemd, batching needs /usr/share/xdpd/drop-ins/batching.conf";
                    error!(Refused, "cannot write {}: {cause}; {advice}", file.display())
                })
            }
            Self::StripVlan | Self::StripServiceVlan => {
                ethtool::set_feature(&device.name, &self.to_string(), value != 0)
                    .context(format_args!("cannot switch {self} on {}", device.name))?;
                Ok(self.get(device)? == value)
            }
        }
    }
}
