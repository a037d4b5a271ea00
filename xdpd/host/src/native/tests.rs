//! Checks the decisions about native mode against the sample devices in `recorded`.

use std::io;

use super::last_run::{Fallback, LastRuns};
use super::obstacles::Obstacle;
use crate::devices::recorded::*;
use crate::devices::{Device, Host};

fn fixes(device: Device) -> Vec<String> {
    let obstacles = host([device.clone()]).obstacles(&device);
    obstacles.into_iter().map(|obstacle| obstacle.cure.unwrap_or(obstacle.cause)).collect()
}

fn jumbo(device: &mut Device) {
    device.mtu = 9000;
}

fn jumbo_on_6_1(device: &mut Device) {
    (device.mtu, device.xdp_features) = (9000, None);
}

#[test]
fn a_jumbo_mtu_is_an_obstacle_just_where_the_driver_refuses_it() {
    let lowered = |mtu: u32| vec![format!("ip link set eth0 mtu {mtu}")];
    let striding = vec!["ethtool --set-priv-flags eth0 rx_striding_rq off".to_owned()];
    for (driver, on_6_1, on_6_12) in [
        ("bnxt_en", vec![], vec![]),
        ("hv_netvsc", lowered(3506), lowered(3506)),
        ("i40e", lowered(3046), vec![]),
        ("ice", lowered(3046), vec![]),
        ("igb", lowered(3046), lowered(3046)),
        ("igc", lowered(1500), lowered(1500)),
        ("ixgbe", lowered(3046), lowered(3046)),
        ("ixgbevf", lowered(3050), lowered(3050)),
        ("mlx4_en", lowered(3498), lowered(3498)),
        ("mlx5_core", striding, vec![]),
        ("virtio_net", lowered(4064), vec![]),
    ] {
        assert_eq!(fixes(device(driver, |_| {})), [""; 0], "{driver}");
        assert_eq!(fixes(device(driver, jumbo_on_6_1)), on_6_1, "{driver}");
        assert_eq!(fixes(device(driver, jumbo)), on_6_12, "{driver}");
    }
}

#[test]
fn every_cause_that_applies_is_listed_with_its_cure() {
    let offloading =
        |nic: &mut Device| (nic.setup.has_lro, nic.setup.has_hardware_gro) = (true, true);
    let cases: [(Device, &[&str]); 7] = [
        (device("ena", |nic| nic.mtu = 9001), &["-L eth0 combined 4", "eth0 mtu 3498"]),
        (device("gve", offloading), &["-K eth0 lro off", "-L eth0 rx 8 tx 8"]),
        (device("mlx5_core", offloading), &["lro off", "rx-gro-hw off"]),
        (
            device("ixgbe", |nic| nic.setup.virtual_functions = 4),
            &["echo 0 > /sys/class/net/eth0/"],
        ),
        (device("bnxt_en", |nic| nic.setup.channels = separate(8)), &["rx 0 tx 0 combined 8"]),
        (device("vmxnet3", jumbo_on_6_1), &["before Linux 6.6", "mtu 3494"]),
        (device("igc", |nic| (nic.name, nic.mtu) = ("a;b".into(), 1501)), &["set 'a;b' mtu 1500"]),
    ];
    for (device, expected) in cases {
        let found = fixes(device);
        assert_eq!(found.len(), expected.len(), "{found:?}");
        assert!(found.iter().zip(expected).all(|(cure, part)| cure.contains(part)), "{found:?}");
    }
    assert_eq!(fixes(device("ena", |nic| nic.setup.channels = combined(4))), [""; 0]);

    let ixgbe = device("ixgbe", |_| {});
    let large = Host { possible_cpus: 192, ..host([ixgbe.clone()]) };
    assert!(Obstacle::list(&large.obstacles(&ixgbe)).contains("nr_cpus=128"));
}

fn bond(members: &str, mtu: u32) -> Host {
    let member = |index| {
        device(members, |nic| {
            (nic.name, nic.index, nic.mtu, nic.controller) =
                (format!("eth{index}"), index, mtu, Some(9))
        })
    };
    let bond = device("bridge", |bond| {
        (bond.name, bond.driver, bond.index, bond.mtu, bond.is_bond) =
            ("bond0".into(), "bonding".into(), 9, mtu, true)
    });
    host([member(2), member(3), bond])
}

#[test]
fn a_bond_has_the_obstacles_of_its_members() {
    let host = bond("ixgbe", 9000);
    let listed = Obstacle::list(&host.obstacles(&host.devices[&9]));
    assert!(
        listed.ends_with("ixgbe does XDP up to 3046 (run `ip link set bond0 mtu 3046`)"),
        "{listed}"
    );
    assert_eq!(listed.matches("run").count(), 1);
}

#[test]
fn a_refusal_without_an_obstacle_names_what_cannot_be_seen() {
    for (driver, errno, words) in [
        ("ice", libc::ENOMEM, "a spare transmit queue"),
        ("ixgbe", libc::EINVAL, "DCB off"),
        ("e1000e", libc::EOPNOTSUPP, "e1000e, has no XDP"),
        ("igc", libc::EINVAL, "`dmesg`"),
    ] {
        let device = device(driver, |_| {});
        let cause =
            host([device.clone()]).hidden_cause(&device, &io::Error::from_raw_os_error(errno));
        assert!(cause.contains(words), "{cause}");
    }
}

#[test]
fn a_pass_through_goes_to_the_drivers_that_need_one() {
    let needs_one = |device: Device| host([device.clone()]).needs_program_to_transmit(&device);
    for driver in
        ["bnxt_en", "ena", "gve", "i40e", "ice", "igb", "igc", "ixgbe", "virtio_net", "vmxnet3"]
    {
        assert!(needs_one(device(driver, |_| {})), "{driver}");
    }
    for driver in ["mlx5_core", "hv_netvsc", "mlx4_en", "bridge"] {
        assert!(!needs_one(device(driver, |_| {})), "{driver}");
    }
    // mlx5 from Linux 6.19 on: before its pass-through program is attached, and after.
    assert!(needs_one(device("mlx5_core", |nic| nic.xdp_features = Some(0x2B))));
    assert!(needs_one(device("mlx5_core", |nic| nic.program = Some(7))));
    assert!(!needs_one(device("mlx5_core", |nic| nic.xdp_features = None)));
}

#[test]
fn the_table_tells_who_transmits_where_the_kernel_does_not() {
    for (driver, program, generic, transmits) in [
        ("mlx5_core", None, false, Some(true)),
        ("ixgbe", Some(7), false, Some(true)),
        ("ixgbe", Some(7), true, Some(false)),
        ("mlx4_en", Some(7), false, Some(false)),
        ("bridge", Some(7), true, None),
    ] {
        let device = device(driver, |nic| {
            (nic.xdp_features, nic.program, nic.program_is_generic) = (None, program, generic)
        });
        assert_eq!(host([device.clone()]).transmits(&device), transmits, "{driver}");
    }
}

/// Records the device as it is in `host`, and returns the records as the next boot sees them.
fn after_a_reboot(host: &Host, index: u32) -> LastRuns {
    let mut runs = LastRuns { epoch: "first".into(), ..LastRuns::default() };
    runs.note(&"eth0".parse().unwrap(), host, &host.devices[&index], None);
    LastRuns { epoch: "second".into(), ..runs }
}

fn awaited(runs: &LastRuns, device: &Device) -> Option<Fallback> {
    runs.awaited(&"eth0".parse().unwrap(), &host([device.clone()]), device)
}

#[test]
fn a_device_that_will_get_a_jumbo_mtu_gets_no_native_program_that_would_refuse_it() {
    let unconfigured =
        |driver| device(driver, |nic| (nic.is_running, nic.setup.channels) = (false, combined(2)));
    for (driver, waits) in [
        ("ixgbe", true),
        ("igb", true),
        ("igc", true),
        ("ena", true),
        ("ice", false),
        ("mlx5_core", false),
    ] {
        let last = device(driver, |nic| (nic.mtu, nic.setup.channels) = (9000, combined(2)));
        let runs = after_a_reboot(&host([last]), 2);
        assert_eq!(awaited(&runs, &unconfigured(driver)).is_some(), waits, "{driver}");
    }

    let runs = after_a_reboot(&host([device("igc", jumbo)]), 2);
    let fallback = awaited(&runs, &unconfigured("igc"));
    let why =
        |nic: Device| Obstacle::list(&host([nic.clone()]).why_not_native(&nic, fallback.as_ref()));
    assert!(why(unconfigured("igc")).contains("not configured yet"));
    assert!(why(device("igc", jumbo)).contains("run `ip link set eth0 mtu 1500`"));
    // The jumbo MTU was taken out of the network's configuration.
    assert_eq!(why(device("igc", |_| {})), "");

    let runs = after_a_reboot(&bond("ixgbe", 9000), 9);
    let empty = Device { mtu: 9000, ..bond("ixgbe", 1500).devices[&9].clone() };
    assert!(awaited(&runs, &empty).is_some(), "a bond is made before it has members");
}

#[test]
fn a_device_gets_back_the_fewer_channels_that_its_native_program_needs() {
    let channels = |driver, last: u32, program| {
        let last =
            device(driver, |nic| (nic.setup.channels, nic.program) = (combined(last), program));
        after_a_reboot(&host([last]), 2)
            .presets(&"eth0".parse().unwrap(), &device(driver, |_| {}))
            .0
    };
    assert_eq!(channels("ena", 4, Some(7)), Some(combined(4)));
    assert_eq!(channels("virtio_net", 2, Some(7)), Some(combined(2)));
    assert_eq!(channels("ena", 4, None), None, "it did not run natively");
    assert_eq!(channels("ice", 4, Some(7)), None, "it can change them under a program");
}

#[test]
fn a_resized_machine_keeps_its_channels() {
    let small = device("virtio_net", |nic| {
        (nic.setup.channels, nic.setup.max_channels, nic.program) =
            (combined(2), combined(2), Some(7))
    });
    let presets = after_a_reboot(&host([small]), 2)
        .presets(&"eth0".parse().unwrap(), &device("virtio_net", |_| {}));
    assert_eq!(presets, (None, None));
}

#[test]
fn a_raised_mtu_that_was_native_is_not_locked_out() {
    for (driver, preset) in [("igb", Some(3000)), ("ixgbevf", Some(3000)), ("ixgbe", None)] {
        let runs = after_a_reboot(
            &host([device(driver, |nic| (nic.mtu, nic.program) = (3000, Some(7)))]),
            2,
        );
        assert_eq!(
            runs.presets(&"eth0".parse().unwrap(), &device(driver, |_| {})).1,
            preset,
            "{driver}"
        );
        assert_eq!(awaited(&runs, &device(driver, |_| {})), None);
    }
    // On Linux 6.1, native mode at this MTU needed a private flag, which the reboot has reset.
    let last = device("mlx5_core", |nic| {
        jumbo_on_6_1(nic);
        (nic.setup.has_striding_rq, nic.program) = (false, Some(7));
    });
    assert!(
        awaited(
            &after_a_reboot(&host([last]), 2),
            &device("mlx5_core", |nic| nic.xdp_features = None)
        )
        .is_some()
    );
}

#[test]
fn a_route_leads_only_to_a_device_with_a_queue_for_every_cpu() {
    for (driver, channels, is_egress) in
        [("mlx5_core", 63, false), ("mlx5_core", 64, true), ("vmxnet3", 1, true)]
    {
        let device = device(driver, |nic| nic.setup.channels = combined(channels));
        assert_eq!(host([device.clone()]).is_route_egress(&device), is_egress, "{driver}");
    }
}
