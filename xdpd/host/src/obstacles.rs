//! Sets a device against what its driver needs for native mode.

use std::{fmt, io};

use itertools::Itertools;
use nix::errno::Errno;
use xdpd_policy::error::shell_word;

use super::devices::{Device, Host};
use super::drivers::Need;
use super::features::Feature;

/// What is in the way, and the command that removes it, if there is one.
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
    /// All that can be seen to keep a device from native mode, in the order in which to cure it.
    pub fn obstacles(&self, device: &Device) -> Vec<Obstacle> {
        let of_port = |port| {
            let unmet = Device::needs(port).iter().filter_map(move |&need| self.unmet(port, need));
            // A bond sets the MTU of its members.
            unmet.chain(mtu_obstacle(port, device)).chain(stacked_obstacle(port))
        };
        self.with_members(device)
            .flat_map(of_port)
            .unique_by(|it| it.cure.clone().ok_or(it.cause.clone()))
            .collect()
    }

    /// For a refusal of native mode that no obstacle explains. The kernel gives only a number.
    pub fn hidden_cause(&self, device: &Device, refusal: &io::Error) -> String {
        let drivers = self.with_members(device).filter_map(Device::known_driver);
        let hints = drivers.filter(|it| !it.hidden_needs.is_empty()).unique_by(|it| it.name);
        let hints = hints.map(|it| format!("{} needs {}", it.name, it.hidden_needs)).join("; ");
        let (driver, word) = (&device.driver, shell_word(&device.name));
        match Errno::from_raw(refusal.raw_os_error().unwrap_or(0)) {
            _ if !hints.is_empty() => format!("the driver refused ({refusal}); {hints}"),
            Errno::EOPNOTSUPP if device.known_driver().is_none() && device.mtu <= 1500 => {
                format!("its driver, {driver}, has no XDP as it is set up")
            }
            _ => format!(
                "its driver, {driver}, refused ({refusal}); the usual causes are no XDP at all, its \
                 MTU of {}, LRO, or no spare queues (see `ethtool -l {word}` and `dmesg`)",
                device.mtu
            ),
        }
    }

    fn unmet(&self, port: &Device, need: Need) -> Option<Obstacle> {
        let Device { name, driver, setup, .. } = port;
        let (word, now, most) = (shell_word(name), setup.channels, setup.most_channels);
        let (cause, cure) = match need {
            Need::Linux(version) if port.has(Feature::Basic) != Some(true) => {
                let cause =
                    format!("{driver} offers no XDP here, and has none before Linux {version}");
                (cause, None)
            }
            Need::NoLro if setup.has_lro => {
                (format!("{name} has LRO on"), Some(format!("ethtool -K {word} lro off")))
            }
            Need::NoHardwareGro if setup.has_hardware_gro => {
                (format!("{name} has HW-GRO on"), Some(format!("ethtool -K {word} rx-gro-hw off")))
            }
            // The kernels that accept this are the ones that report features.
            Need::NoStridingRq(_) if port.xdp_features.is_none() => {
                return striding_obstacle(port, "does not allow XDP");
            }
            Need::HalfTheChannels if 2 * now.combined > most.combined => (
                format!(
                    "{name} uses {} of {} channels, and XDP needs half",
                    now.combined, most.combined
                ),
                (most.combined > 1)
                    .then(|| format!("ethtool -L {word} combined {}", most.combined / 2)),
            ),
            Need::HalfTheChannels if 2 * now.tx > most.tx || now.rx != now.tx => (
                format!(
                    "{name} uses {} RX and {} of {} TX queues, and XDP needs equal numbers with half spare",
                    now.rx, now.tx, most.tx
                ),
                (most.tx > 1).then(|| format!("ethtool -L {word} rx {0} tx {0}", most.tx / 2)),
            ),
            Need::CombinedChannels if now.combined == 0 && now.rx > 0 => (
                format!("{name} has separate RX and TX channels"),
                Some(format!("ethtool -L {word} rx 0 tx 0 combined {}", now.rx.min(now.tx))),
            ),
            Need::PeersQueues => {
                let peer = self.by_index(port.peer?)?;
                let sends = Some(peer.setup.channels.tx).filter(|&sends| sends > now.rx)?;
                let cure = match sends <= most.rx {
                    true => format!("ethtool -L {word} rx {sends}"),
                    false => format!("ethtool -L {} tx {}", shell_word(&peer.name), now.rx),
                };
                (
                    format!(
                        "{name} has fewer RX queues than the {sends} that {} sends on",
                        peer.name
                    ),
                    Some(cure),
                )
            }
            Need::NoVirtualFunctions if setup.virtual_functions > 0 => (
                format!("{name} has SR-IOV on"),
                Some(format!("echo 0 > /sys/class/net/{word}/device/sriov_numvfs")),
            ),
            Need::AtMostCpus(cpus) if self.possible_cpus > cpus => {
                let possible = self.possible_cpus;
                (
                    format!(
                        "{driver} has no XDP with {possible} possible CPUs; boot with nr_cpus={cpus}"
                    ),
                    None,
                )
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

/// `top` is the device whose MTU has to change.
pub fn mtu_obstacle(port: &Device, top: &Device) -> Option<Obstacle> {
    let ceiling = port.known_driver()?.mtu_ceiling.filter(|&ceiling| port.mtu > ceiling)?;
    let cause = format!(
        "the MTU of {} is {}, and {} does XDP up to {ceiling}",
        port.name, port.mtu, port.driver
    );
    let cure = format!("ip link set {} mtu {ceiling}", shell_word(&top.name));
    (port.has(Feature::MultiBuffer) != Some(true)).then(|| Obstacle::new(cause, cure))
}

/// `harm` goes on from "striding RQ, which at that MTU".
pub fn striding_obstacle(port: &Device, harm: &str) -> Option<Obstacle> {
    let is_over = |need: &Need| matches!(need, Need::NoStridingRq(mtu) if port.mtu > *mtu);
    (port.setup.has_striding_rq && port.needs().iter().any(is_over)).then(|| {
        Obstacle::new(
            format!("{} has MTU {} and striding RQ, which at that MTU {harm}", port.name, port.mtu),
            format!("ethtool --set-priv-flags {} rx_striding_rq off", shell_word(&port.name)),
        )
    })
}
