//! Compares a device's settings with what its driver needs for native mode.

use std::{fmt, io};

use itertools::Itertools;
use nix::errno::Errno;
use xdpd_policy::error::shell_word;

use crate::devices::{Device, Feature, Host, drivers::Need};

/// A problem with a device's settings, and the command that fixes it, if there is one.
#[derive(Clone, Debug, PartialEq)]
pub struct Obstacle {
    pub cause: String,
    pub cure: Option<String>,
}

impl Obstacle {
    pub fn new(cause: String, cure: impl Into<Option<String>>) -> Self {
        Self { cause, cure: cure.into() }
    }

    pub fn list(all: &[Self]) -> String {
        all.iter().join("; ")
    }
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.cause)?;
        self.cure.iter().try_for_each(|cure| write!(f, " (run `{cure}`)"))
    }
}

impl Host {
    /// Lists the visible obstacles to native mode, in the order in which to fix them.
    pub fn obstacles(&self, device: &Device) -> Vec<Obstacle> {
        let of_port = |port| {
            let unmet = Device::needs(port).iter().filter_map(move |&need| self.unmet(port, need));
            // A bond sets the MTU of its members, so the fix must name `device` and not the port.
            unmet.chain(mtu_obstacle(port, device)).chain(stacked_obstacle(port))
        };
        let all = self.with_members(device).flat_map(of_port);
        all.unique_by(|obstacle| obstacle.cure.clone().ok_or(obstacle.cause.clone())).collect()
    }

    /// Guesses from an errno why the driver refused native mode when no obstacle is visible.
    pub fn hidden_cause(&self, device: &Device, refusal: &io::Error) -> String {
        let drivers = self.with_members(device).filter_map(Device::known_driver);
        let drivers = drivers.filter(|driver| !driver.hidden_needs.is_empty());
        let hints = drivers.map(|driver| format!("{} needs {}", driver.name, driver.hidden_needs));
        let hints = hints.unique().join("; ");
        let (driver, quoted) = (&device.driver, shell_word(&device.name));
        match Errno::from_raw(refusal.raw_os_error().unwrap_or(0)) {
            _ if !hints.is_empty() => format!("the driver refused ({refusal}); {hints}"),
            Errno::EOPNOTSUPP if device.known_driver().is_none() && device.mtu <= 1500 => {
                format!("its driver, {driver}, has no XDP as it is set up")
            }
            _ => format!(
                "its driver, {driver}, refused ({refusal}); the usual causes are no XDP at all, its \
                 MTU of {}, LRO, or no spare queues (see `ethtool -l {quoted}` and `dmesg`)",
                device.mtu
            ),
        }
    }

    fn unmet(&self, port: &Device, need: Need) -> Option<Obstacle> {
        let Device { name, driver, setup, .. } = port;
        let (quoted, now, max) = (shell_word(name), setup.channels, setup.max_channels);
        let (cause, cure) = match need {
            Need::Linux(version) if port.has(Feature::Basic) != Some(true) => {
                let cause =
                    format!("{driver} offers no XDP here, and has none before Linux {version}");
                (cause, None)
            }
            Need::NoLro if setup.has_lro => {
                (format!("{name} has LRO on"), Some(format!("ethtool -K {quoted} lro off")))
            }
            Need::NoHardwareGro if setup.has_hardware_gro => (
                format!("{name} has HW-GRO on"),
                Some(format!("ethtool -K {quoted} rx-gro-hw off")),
            ),
            // Kernels that allow striding RQ with XDP are new enough to report XDP features.
            Need::NoStridingRq(_) if port.xdp_features.is_none() => {
                return striding_obstacle(port, "does not allow XDP");
            }
            Need::HalfTheChannels if 2 * now.combined > max.combined => (
                format!(
                    "{name} uses {} of {} channels, and XDP needs half",
                    now.combined, max.combined
                ),
                (max.combined > 1)
                    .then(|| format!("ethtool -L {quoted} combined {}", max.combined / 2)),
            ),
            Need::HalfTheChannels if 2 * now.tx > max.tx || now.rx != now.tx => (
                format!(
                    "{name} uses {} RX and {} of {} TX queues, and XDP needs equal numbers with half spare",
                    now.rx, now.tx, max.tx
                ),
                (max.tx > 1).then(|| format!("ethtool -L {quoted} rx {0} tx {0}", max.tx / 2)),
            ),
            Need::CombinedChannels if now.combined == 0 && now.rx > 0 => (
                format!("{name} has separate RX and TX channels"),
                Some(format!("ethtool -L {quoted} rx 0 tx 0 combined {}", now.rx.min(now.tx))),
            ),
            Need::PeerQueues => {
                let peer = self.by_index(port.peer?)?;
                let peer_tx = Some(peer.setup.channels.tx).filter(|&queues| queues > now.rx)?;
                let cure = match peer_tx <= max.rx {
                    true => format!("ethtool -L {quoted} rx {peer_tx}"),
                    false => format!("ethtool -L {} tx {}", shell_word(&peer.name), now.rx),
                };
                let peer = &peer.name;
                let cause =
                    format!("{name} has fewer RX queues than the {peer_tx} that {peer} sends on");
                (cause, Some(cure))
            }
            Need::NoVirtualFunctions if setup.virtual_functions > 0 => (
                format!("{name} has SR-IOV on"),
                Some(format!("echo 0 > /sys/class/net/{quoted}/device/sriov_numvfs")),
            ),
            Need::MaxCpus(cpus) if self.possible_cpus > cpus => {
                let possible = self.possible_cpus;
                let cause = format!("{driver} has no XDP with {possible} possible CPUs");
                (format!("{cause}; boot with nr_cpus={cpus}"), None)
            }
            _ => return None,
        };
        Some(Obstacle { cause, cure })
    }
}

fn stacked_obstacle(port: &Device) -> Option<Obstacle> {
    let cause = "has no XDP of its own, so for native mode attach the NICs below it instead";
    port.is_stacked().then(|| Obstacle::new(format!("{} {cause}", port.name), None))
}

/// Checks a port's MTU against its driver's limit. `top` is the port's bond, or the port itself.
pub fn mtu_obstacle(port: &Device, top: &Device) -> Option<Obstacle> {
    let ceiling = port.known_driver()?.mtu_ceiling.filter(|&ceiling| port.mtu > ceiling)?;
    let Device { name, mtu, driver, .. } = port;
    let cause = format!("the MTU of {name} is {mtu}, and {driver} does XDP up to {ceiling}");
    let cure = format!("ip link set {} mtu {ceiling}", shell_word(&top.name));
    (port.has(Feature::MultiBuffer) != Some(true)).then(|| Obstacle::new(cause, cure))
}

/// Checks for striding RQ at too large an MTU. `harm` completes "striding RQ, which at that MTU".
pub fn striding_obstacle(port: &Device, harm: &str) -> Option<Obstacle> {
    let is_over = |need: &Need| matches!(need, Need::NoStridingRq(mtu) if port.mtu > *mtu);
    let cause =
        format!("{} has MTU {} and striding RQ, which at that MTU {harm}", port.name, port.mtu);
    let cure = format!("ethtool --set-priv-flags {} rx_striding_rq off", shell_word(&port.name));
    let applies = port.setup.has_striding_rq && port.needs().iter().any(is_over);
    applies.then(|| Obstacle::new(cause, cure))
}
