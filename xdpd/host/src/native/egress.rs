//! Decides whether a device can send the frames that are redirected to it in native mode.

use std::collections::BTreeSet;

use xdpd_policy::Cpus;
use xdpd_policy::error::shell_word;

use super::obstacles::Obstacle;
use crate::devices::drivers::{NEED_PROGRAM_TO_TRANSMIT, Transmits};
use crate::devices::{Device, Feature, Host};

impl Host {
    pub fn needs_program_to_transmit(&self, device: &Device) -> bool {
        let transmits = |port: &Device| port.known_driver().map(|driver| driver.transmits);
        self.with_members(device).any(|port| match transmits(port) {
            Some(Transmits::WithProgram) => true,
            // The bit may be set only because a program is attached, so assume one is needed.
            Some(Transmits::SometimesWithProgram) => {
                port.has(Feature::Transmit).is_some_and(|can| !can || device.program.is_some())
            }
            Some(_) => false,
            None => NEED_PROGRAM_TO_TRANSMIT.contains(&&*port.driver),
        })
    }

    /// Whether the device can send redirected frames. `None` if neither kernel nor `DRIVERS` says.
    pub fn transmits(&self, device: &Device) -> Option<bool> {
        let of_port = |port: &Device| match port.known_driver()?.transmits {
            Transmits::Always | Transmits::SometimesWithProgram => Some(true),
            Transmits::WithProgram => Some(device.is_native()),
            Transmits::WithPeer => None,
            Transmits::Never => Some(false),
        };
        let by_table =
            || self.with_members(device).try_fold(true, |all, port| Some(all & of_port(port)?));
        device.has(Feature::Transmit).or_else(by_table)
    }

    /// Whether the device can send the frames of the `route` action, whichever CPU received them.
    pub fn is_route_egress(&self, device: &Device) -> bool {
        let has_every_cpu =
            |port: &Device| self.online_cpus.last() < Some(&port.setup.channels.combined);
        self.transmits(device) == Some(true)
            && self.narrowest_port(device).is_none_or(has_every_cpu)
    }

    /// Among the ports whose driver has `transmits_by_channel`, finds the one with fewest channels.
    fn narrowest_port<'a>(&'a self, device: &'a Device) -> Option<&'a Device> {
        let is_limited =
            |port: &&Device| port.known_driver().is_some_and(|driver| driver.transmits_by_channel);
        self.with_members(device).filter(is_limited).min_by_key(|port| port.setup.channels.combined)
    }

    /// Returns an obstacle if a CPU that receives on `ingress` has no transmit queue on `egress`.
    pub fn cpus_without_queue(&self, ingress: &Device, egress: &Device) -> Option<Obstacle> {
        let port = self.narrowest_port(egress)?;
        let (channels, quoted) = (port.setup.channels.combined, shell_word(&port.name));
        let mut serving: BTreeSet<&u32> =
            self.with_members(ingress).flat_map(|nic| &nic.setup.interrupt_cpus).collect();
        // A virtual device has no interrupts. It receives on whichever CPU sent the packet.
        if serving.is_empty() {
            serving.extend(&self.online_cpus);
        }
        let beyond = Cpus(serving.into_iter().copied().filter(|&cpu| cpu >= channels).collect());
        let needed = beyond.0.last().filter(|_| channels > 0)? + 1;
        let cause = format!(
            "{} receives on CPU {beyond}, and {} sends redirected frames only from the CPUs below \
             its {channels} channels",
            ingress.name, port.name
        );
        let cure = match needed <= port.setup.max_channels.combined {
            true => format!("ethtool -L {quoted} combined {needed}"),
            false => format!(
                "for irq in $(ls /sys/class/net/{}/device/msi_irqs); do echo 0-{} > /proc/irq/$irq/smp_affinity_list; done",
                shell_word(&ingress.name),
                channels - 1
            ),
        };
        Some(Obstacle::new(cause, cure))
    }
}
