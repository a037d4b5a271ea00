//! What is known of each driver, from the source of Linux 6.1 and 6.12. docs/drivers.md shows it.

pub struct Driver {
    /// As `ethtool -i` has it.
    pub name: &'static str,
    /// The largest MTU in native mode with pages of 4 KiB, unless the driver has multi-buffer XDP.
    pub mtu_ceiling: Option<u32>,
    pub needs: &'static [Need],
    /// What else it refuses native mode for, which cannot be seen from outside.
    pub hidden_needs: &'static str,
    /// Whether a native program limits its channels, which then have to be set first.
    pub binds_channels: bool,
    /// The same for its MTU, even below the ceiling.
    pub binds_mtu: bool,
    /// Whether a reset of the NIC takes a native program away, while the kernel still lists it.
    pub forgets_program: bool,
    pub redirects: bool,
    pub transmits: Transmits,
    /// Whether only a CPU whose number is below its count of channels can redirect to it.
    pub transmits_by_channel: bool,
    pub metadata: Metadata,
}

/// A condition for native mode.
#[derive(Clone, Copy, PartialEq)]
pub enum Need {
    /// The version of Linux in which it got XDP.
    Linux(&'static str),
    NoLro,
    NoHardwareGro,
    /// Above this MTU, striding RQ is refused, or leaves the first buffer of each frame empty.
    NoStridingRq(u32),
    HalfTheChannels,
    CombinedChannels,
    /// A receive queue for each transmit queue of its peer.
    PeersQueues,
    NoVirtualFunctions,
    AtMostCpus(u32),
}

/// When it takes frames that were redirected in native mode.
#[derive(Clone, Copy, PartialEq)]
pub enum Transmits {
    Always,
    WithProgram,
    /// Some versions need a program, and those tell by their features.
    SometimesWithProgram,
    /// Its peer needs GRO or a program.
    WithPeer,
    Never,
}

/// Which frames keep their metadata, and so their mark, when they pass.
#[derive(Clone, Copy, PartialEq)]
pub enum Metadata {
    All,
    UpTo(u32),
    None,
}

const PLAIN: Driver = Driver {
    name: "",
    mtu_ceiling: None,
    needs: &[],
    hidden_needs: "",
    binds_channels: false,
    binds_mtu: false,
    forgets_program: false,
    redirects: true,
    transmits: Transmits::WithProgram,
    transmits_by_channel: false,
    metadata: Metadata::All,
};

pub const DRIVERS: &[Driver] = &[
    Driver {
        name: "bnxt_en",
        needs: &[Need::CombinedChannels],
        hidden_needs: "a spare transmit ring for each channel",
        binds_channels: true,
        metadata: Metadata::UpTo(256),
        ..PLAIN
    },
    Driver {
        name: "bonding",
        hidden_needs: "the mode balance-rr, active-backup, balance-xor or 802.3ad, and members with XDP",
        transmits: Transmits::Always,
        ..PLAIN
    },
    Driver {
        name: "ena",
        mtu_ceiling: Some(3498),
        needs: &[Need::HalfTheChannels],
        binds_channels: true,
        metadata: Metadata::None,
        ..PLAIN
    },
    Driver {
        name: "gve",
        mtu_ceiling: Some(2032),
        needs: &[Need::Linux("6.4"), Need::NoLro, Need::HalfTheChannels],
        hidden_needs: "the queue format GQI-QPL, which the hypervisor chooses",
        binds_channels: true,
        metadata: Metadata::None,
        ..PLAIN
    },
    Driver {
        name: "hv_netvsc",
        mtu_ceiling: Some(3506),
        needs: &[Need::NoLro],
        hidden_needs: "all that the driver of its VF needs",
        transmits: Transmits::Always,
        metadata: Metadata::None,
        ..PLAIN
    },
    Driver { name: "i40e", mtu_ceiling: Some(3046), transmits_by_channel: true, ..PLAIN },
    Driver {
        name: "ice",
        mtu_ceiling: Some(3046),
        hidden_needs: "a spare transmit queue for every two CPUs",
        ..PLAIN
    },
    Driver { name: "igb", mtu_ceiling: Some(3046), binds_mtu: true, ..PLAIN },
    Driver { name: "igc", mtu_ceiling: Some(1500), ..PLAIN },
    Driver {
        name: "ixgbe",
        mtu_ceiling: Some(3046),
        needs: &[Need::NoLro, Need::NoVirtualFunctions, Need::AtMostCpus(128)],
        hidden_needs: "DCB off",
        ..PLAIN
    },
    Driver {
        name: "ixgbevf",
        mtu_ceiling: Some(3050),
        binds_mtu: true,
        redirects: false,
        transmits: Transmits::Never,
        ..PLAIN
    },
    Driver {
        name: "mlx4_en",
        mtu_ceiling: Some(3498),
        transmits: Transmits::Never,
        metadata: Metadata::None,
        ..PLAIN
    },
    Driver {
        name: "mlx5_core",
        needs: &[Need::NoLro, Need::NoHardwareGro, Need::NoStridingRq(3498)],
        transmits: Transmits::SometimesWithProgram,
        transmits_by_channel: true,
        ..PLAIN
    },
    Driver { name: "tun", transmits: Transmits::Always, ..PLAIN },
    Driver {
        name: "veth",
        needs: &[Need::PeersQueues],
        hidden_needs: "an RX queue for each TX queue of a peer in another namespace, set with `ethtool -L`",
        binds_channels: true,
        transmits: Transmits::WithPeer,
        ..PLAIN
    },
    Driver {
        name: "virtio_net",
        mtu_ceiling: Some(4064),
        hidden_needs: "a hypervisor that lets the guest switch its offloads off",
        binds_channels: true,
        ..PLAIN
    },
    Driver {
        name: "vmxnet3",
        mtu_ceiling: Some(3494),
        needs: &[Need::Linux("6.6")],
        forgets_program: true,
        metadata: Metadata::None,
        ..PLAIN
    },
];

/// Of these, only their need for a program to transmit is known.
pub const UNREAD: [&str; 4] = ["atlantic", "idpf", "mana", "qede"];

impl Driver {
    pub fn named(name: &str) -> Option<&'static Self> {
        DRIVERS.iter().find(|driver| driver.name == name)
    }
}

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
            Need::PeersQueues => "as many RX queues as its peer has TX queues".into(),
            Need::NoVirtualFunctions => "no SR-IOV".into(),
            Need::AtMostCpus(cpus) => format!("at most {cpus} possible CPUs"),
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
        let page = include_str!("../../../docs/drivers.md");
        assert!(page.contains(&format!("|---|\n{table}\n")), "the rows should be:\n{table}");
    }
}
