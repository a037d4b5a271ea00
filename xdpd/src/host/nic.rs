//! The NIC settings that a policy needs, and how to read and change them.

use std::collections::BTreeMap;

use super::{Device, Host, Netlink};
use crate::error::{Context, Result};
use crate::policy::Policy;
use crate::policy::text::keywords;
use crate::sys::ethtool;

keywords! {
    /// The offloads go by their kernel names. These are stored, so they never change.
    Setting, "a NIC setting":
    Promiscuous = "promiscuous",
    StripVlan = "rx-vlan-hw-parse",
    StripServiceVlan = "rx-vlan-stag-hw-parse",
}

/// Values by device index and setting.
pub type Values = BTreeMap<(u32, Setting), u64>;

pub fn wanted(policy: &Policy, host: &Host) -> Values {
    let mut values = Values::new();
    for (name, interface) in &policy.interfaces {
        let Ok(device) = host.ethernet(name) else { continue };
        if interface.is_promiscuous() {
            values.insert((device.index, Setting::Promiscuous), 1);
        }
        // A tag that the NIC strips is hidden from the rules, and lost in a redirect.
        let needs_tags = policy.actions_on(name).iter().any(|action| action.diverts())
            || policy.rules_on(name).any(|rule| !rule.vlan.is_empty());
        for port in host.with_members(device).filter(|_| needs_tags) {
            values.insert((port.index, Setting::StripVlan), 0);
            values.insert((port.index, Setting::StripServiceVlan), 0);
        }
    }
    values
}

impl Setting {
    pub fn read(self, device: &Device) -> Result<u64> {
        match self {
            Self::Promiscuous => Ok(device.is_promiscuous.into()),
            Self::StripVlan | Self::StripServiceVlan => {
                let is_on = ethtool::feature(&device.name, &self.to_string());
                is_on.map(u64::from).context(format_args!("cannot read {self} of {}", device.name))
            }
        }
    }

    /// False if the driver does not allow it.
    pub fn write(self, netlink: &Netlink, device: &Device, value: u64) -> Result<bool> {
        match self {
            Self::Promiscuous => netlink.set_promiscuous(device, value != 0).map(|()| true),
            Self::StripVlan | Self::StripServiceVlan => {
                ethtool::set_feature(&device.name, &self.to_string(), value != 0)
                    .context(format_args!("cannot switch {self} on {}", device.name))?;
                Ok(self.read(device)? == value)
            }
        }
    }
}
