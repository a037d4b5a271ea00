//! The guests that run the kernel tests, and how they differ.

use clap::ValueEnum;

use crate::arch::Arch;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Guest {
    /// The oldest kernel that xdpd supports
    #[value(name = "6.1")]
    Oldest,
    /// The next long-term kernel
    #[value(name = "6.12")]
    Newer,
    /// Linux 6.12 with vmxnet3 NICs, for the driver tests
    Vmxnet3,
    /// Linux 6.1 on arm64, with the programs from the arm64 package
    Arm64,
    /// Linux 6.12 with 192 possible CPUs, for the memory of the maps
    ManyCpus,
}

impl Guest {
    pub fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
    }

    pub fn series(self) -> &'static str {
        match self {
            Self::Oldest | Self::Arm64 => "6.1",
            // vmxnet3 supports XDP only since Linux 6.6.
            Self::Newer | Self::Vmxnet3 | Self::ManyCpus => "6.12",
        }
    }

    pub fn arch(self) -> Arch {
        if self == Self::Arm64 { Arch::Arm64 } else { Arch::HOST }
    }

    /// The driver of its two NICs.
    pub fn driver(self) -> &'static str {
        if self == Self::Vmxnet3 { "vmxnet3" } else { "virtio_net" }
    }

    /// QEMU's arguments for the guest's CPUs, and for two NICs that are connected only to each
    /// other.
    pub fn hardware(self) -> String {
        let model = if self == Self::Vmxnet3 { "vmxnet3" } else { "virtio-net-pci" };
        let nic =
            |id| format!("-netdev hubport,id={id},hubid=0 -device {model},netdev={id},romfile=");
        let cpus = if self == Self::ManyCpus { " -smp 192" } else { "" };
        format!("{} {}{cpus}", nic("near"), nic("far"))
    }
}
