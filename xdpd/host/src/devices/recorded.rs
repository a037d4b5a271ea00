//! Sample devices for the tests of this crate and others. Each has the values that its driver
//! reports according to the source of Linux 6.12, and a typical number of channels.

use super::device::{Device, Host, Setup};
use crate::sys::ethtool::Channels;

/// Each row has a driver, its XDP features without a program, its channels and their maximum.
const DEVICES: [(&str, u64, Channels, Channels); 16] = [
    ("bnxt_en", 0x23, combined(8), combined(37)),
    ("e1000e", 0, combined(0), combined(0)),
    ("ena", 0, combined(8), combined(8)),
    ("gve", 0x0F, separate(16), separate(16)),
    ("hv_netvsc", 0x07, combined(8), combined(16)),
    ("i40e", 0x2B, combined(16), combined(64)),
    ("ice", 0x2B, combined(16), combined(64)),
    ("igb", 0x03, combined(4), combined(8)),
    ("igc", 0x0B, combined(4), combined(4)),
    ("ixgbe", 0x0B, combined(16), combined(63)),
    ("ixgbevf", 0x01, combined(2), combined(2)),
    ("mlx4_en", 0x03, separate(8), separate(32)),
    ("mlx5_core", 0x6F, combined(8), combined(63)),
    ("virtio_net", 0x23, combined(4), combined(4)),
    ("vmxnet3", 0x07, combined(4), combined(8)),
    ("bridge", 0, combined(0), combined(0)),
];

pub const fn combined(count: u32) -> Channels {
    Channels { rx: 0, tx: 0, other: 0, combined: count }
}

pub(crate) const fn separate(count: u32) -> Channels {
    Channels { rx: count, tx: count, other: 0, combined: 0 }
}

/// Returns an `eth0` with this driver's defaults, after applying `change` to it.
pub fn device(driver: &str, change: impl FnOnce(&mut Device)) -> Device {
    let &(_, features, channels, max_channels) =
        DEVICES.iter().find(|row| row.0 == driver).unwrap();
    let has_striding_rq = driver == "mlx5_core";
    let mut device = Device {
        name: "eth0".into(),
        index: 2,
        is_ethernet: true,
        is_running: true,
        mtu: 1500,
        driver: driver.into(),
        xdp_features: Some(features),
        setup: Setup { channels, max_channels, has_striding_rq, ..Setup::default() },
        ..Device::default()
    };
    change(&mut device);
    device
}

pub fn host<const N: usize>(devices: [Device; N]) -> Host {
    let devices = devices.into_iter().map(|device| (device.index, device));
    Host { possible_cpus: 64, ..Host::new(devices.collect(), (0..64).collect()) }
}
