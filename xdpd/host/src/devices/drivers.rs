//! What each driver needs for XDP, from the source of Linux 6.1 and 6.12. See docs/drivers.md.

pub struct Driver {
    /// The name that `ethtool -i` shows.
    pub name: &'static str,
    /// The largest MTU in native mode with pages of 4 KiB, unless the driver has multi-buffer XDP.
    pub(crate) mtu_ceiling: Option<u32>,
    pub(crate) needs: &'static [Need],
    /// Further conditions for native mode that xdpd cannot check, as text for an error message.
    pub(crate) hidden_needs: &'static str,
    /// Whether a native program restricts changes to the channel counts, so they must be set first.
    pub(crate) restricts_channels: bool,
    /// Whether a native program restricts changes of the MTU, even below `mtu_ceiling`.
    pub(crate) restricts_mtu: bool,
    /// Whether the driver loses its native program in a NIC reset, while the kernel still lists it.
    pub(crate) forgets_program: bool,
    pub redirects: bool,
    pub(crate) transmits: Transmits,
    /// Whether only CPUs numbered below the device's channel count can redirect to the device.
    pub(crate) transmits_by_channel: bool,
    pub metadata: Metadata,
}

/// A condition for native mode.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Need {
    /// The version of Linux in which the driver gained XDP.
    Linux(&'static str),
    NoLro,
    NoHardwareGro,
    /// Above this MTU the driver refuses striding RQ, or leaves each frame's first buffer empty.
    NoStridingRq(u32),
    HalfTheChannels,
    CombinedChannels,
    /// A veth needs a receive queue for each transmit queue of its peer.
    PeerQueues,
    NoVirtualFunctions,
    MaxCpus(u32),
}

/// When a device can send frames that were redirected to it in native mode.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Transmits {
    Always,
    WithProgram,
    /// Some versions of the driver need a program, as their XDP feature bits show.
    SometimesWithProgram,
    /// Only if the veth's peer has GRO or a program.
    WithPeer,
    Never,
}

/// Which frames keep their XDP metadata, and so their mark, when they are passed to the kernel.
#[derive(Clone, Copy, PartialEq)]
pub enum Metadata {
    All,
    UpTo(u32),
    None,
}

const DEFAULTS: Driver = Driver {
    name: "",
    mtu_ceiling: None,
    needs: &[],
    hidden_needs: "",
    restricts_channels: false,
    restricts_mtu: false,
    forgets_program: false,
    redirects: true,
    transmits: Transmits::WithProgram,
    transmits_by_channel: false,
    metadata: Metadata::All,
};

pub(crate) const DRIVERS: &[Driver] = &[
    Driver {
        name: "bnxt_en",
        needs: &[Need::CombinedChannels],
        hidden_needs: "a spare transmit ring for each channel",
        restricts_channels: true,
        metadata: Metadata::UpTo(256),
        ..DEFAULTS
    },
    Driver {
        name: "bonding",
        hidden_needs: "the mode balance-rr, active-backup, balance-xor or 802.3ad, and members with XDP",
        transmits: Transmits::Always,
        ..DEFAULTS
    },
    Driver {
        name: "ena",
        mtu_ceiling: Some(3498),
        needs: &[Need::HalfTheChannels],
        restricts_channels: true,
        metadata: Metadata::None,
        ..DEFAULTS
    },
    Driver {
        name: "gve",
        mtu_ceiling: Some(2032),
        needs: &[Need::Linux("6.4"), Need::NoLro, Need::HalfTheChannels],
        hidden_needs: "the queue format GQI-QPL, which the hypervisor chooses",
        restricts_channels: true,
        metadata: Metadata::None,
        ..DEFAULTS
    },
    Driver {
        name: "hv_netvsc",
        mtu_ceiling: Some(3506),
        needs: &[Need::NoLro],
        hidden_needs: "all that the driver of its VF needs",
        transmits: Transmits::Always,
        metadata: Metadata::None,
        ..DEFAULTS
    },
    Driver { name: "i40e", mtu_ceiling: Some(3046), transmits_by_channel: true, ..DEFAULTS },
    Driver {
        name: "ice",
        mtu_ceiling: Some(3046),
        hidden_needs: "a spare transmit queue for every two CPUs",
        ..DEFAULTS
    },
    Driver { name: "igb", mtu_ceiling: Some(3046), restricts_mtu: true, ..DEFAULTS },
    Driver { name: "igc", mtu_ceiling: Some(1500), ..DEFAULTS },
    Driver {
        name: "ixgbe",
        mtu_ceiling: Some(3046),
        needs: &[Need::NoLro, Need::NoVirtualFunctions, Need::MaxCpus(128)],
        hidden_needs: "DCB off",
        ..DEFAULTS
    },
    Driver {
        name: "ixgbevf",
        mtu_ceiling: Some(3050),
        restricts_mtu: true,
        redirects: false,
        transmits: Transmits::Never,
        ..DEFAULTS
    },
    Driver {
        name: "mlx4_en",
        mtu_ceiling: Some(3498),
        transmits: Transmits::Never,
        metadata: Metadata::None,
        ..DEFAULTS
    },
    Driver {
        name: "mlx5_core",
        needs: &[Need::NoLro, Need::NoHardwareGro, Need::NoStridingRq(3498)],
        transmits: Transmits::SometimesWithProgram,
        transmits_by_channel: true,
        ..DEFAULTS
    },
    Driver { name: "tun", transmits: Transmits::Always, ..DEFAULTS },
    Driver {
        name: "veth",
        needs: &[Need::PeerQueues],
        hidden_needs: "an RX queue for each TX queue of a peer in another namespace, set with `ethtool -L`",
        restricts_channels: true,
        transmits: Transmits::WithPeer,
        ..DEFAULTS
    },
    Driver {
        name: "virtio_net",
        mtu_ceiling: Some(4064),
        hidden_needs: "a hypervisor that lets the guest switch its offloads off",
        restricts_channels: true,
        ..DEFAULTS
    },
    Driver {
        name: "vmxnet3",
        mtu_ceiling: Some(3494),
        needs: &[Need::Linux("6.6")],
        forgets_program: true,
        metadata: Metadata::None,
        ..DEFAULTS
    },
];

/// Drivers missing from `DRIVERS`, of which xdpd knows only that they need a program to transmit.
pub(crate) const NEED_PROGRAM_TO_TRANSMIT: [&str; 4] = ["atlantic", "idpf", "mana", "qede"];

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;

    fn row(driver: &Driver) -> String {
        let needs = driver.needs.iter().map(|need| match need {
            Need::Linux(version) => format!("Linux {version}"),
            Need::NoLro => "LRO off".into(),
            Need::NoHardwareGro => "HW-GRO off".into(),
            Need::NoStridingRq(mtu) => format!("striding RQ off above MTU {mtu}"),
            Need::HalfTheChannels => "at most half its channels".into(),
            Need::CombinedChannels => "combined channels".into(),
            Need::PeerQueues => "as many RX queues as its peer has TX queues".into(),
            Need::NoVirtualFunctions => "no SR-IOV".into(),
            Need::MaxCpus(cpus) => format!("at most {cpus} possible CPUs"),
        });
        let hidden =
            (!driver.hidden_needs.is_empty()).then(|| format!("*{}*", driver.hidden_needs));
        let transmits = match driver.transmits {
            Transmits::Always => "yes",
            Transmits::WithProgram => "with a pass-through",
            Transmits::SometimesWithProgram => "with a pass-through, if it asks for one",
            Transmits::WithPeer => "if its peer has GRO or a program",
            Transmits::Never if driver.redirects => "no",
            Transmits::Never => "no, and redirects none",
        };
        let by_cpu =
            if driver.transmits_by_channel { "; from CPUs below its channel count" } else { "" };
        let marks = match driver.metadata {
            Metadata::All => "yes".into(),
            Metadata::UpTo(bytes) => format!("up to {bytes} bytes"),
            Metadata::None => "no".to_owned(),
        };
        let mtu = driver.mtu_ceiling.map(|mtu| mtu.to_string()).unwrap_or_default();
        let again = driver.forgets_program.then(|| "its program again after each reset".into());
        let (name, needs) = (driver.name, needs.chain(again).chain(hidden).join("; "));
        format!("| `{name}` | {needs} | {mtu} | {transmits}{by_cpu} | {marks} |\n")
            .replace("  ", " ")
    }

    #[test]
    fn the_docs_show_the_table() {
        let table: String = DRIVERS.iter().map(row).collect();
        let page = include_str!("../../../../docs/drivers.md");
        assert!(page.contains(&format!("|---|\n{table}\n")), "the rows should be:\n{table}");
    }
}
