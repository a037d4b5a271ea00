//! The guest with 192 possible CPUs.

use std::fs;
use std::os::fd::{AsFd, AsRawFd};

use aya::maps::{MapData, loaded_maps};
use xdpd_lab::{Daemon, Lab, eventually};

const MEBIBYTE: u64 = 1 << 20;

fn field(path: &str, name: &str) -> u64 {
    let text = fs::read_to_string(path).unwrap();
    let value = text.lines().find_map(|line| line.strip_prefix(name)).unwrap();
    value.split_whitespace().next().unwrap().parse().unwrap()
}

/// The kernel's use of the three allocators that maps come from. This also includes programs and
/// the allocators' reserves.
fn kernel_memory() -> u64 {
    ["Percpu:", "VmallocUsed:", "SUnreclaim:"]
        .map(|name| field("/proc/meminfo", name) << 10)
        .iter()
        .sum()
}

#[needs(many_cpus)]
#[test]
fn the_maps_of_an_empty_policy_take_at_most_64_mib() {
    assert_eq!(fs::read_to_string("/sys/devices/system/cpu/possible").unwrap(), "0-191\n");
    let lab = Lab::enter();
    let peer = lab.peer(0);
    let before = kernel_memory();
    let daemon = Daemon::start(&lab, "[interfaces.eth0]");
    peer.wire().repeat(&peer.udp(9).bytes(), 5);
    daemon.expect("packets_total action=pass", 5);

    let size = |map: MapData| {
        field(&format!("/proc/self/fdinfo/{}", map.fd().as_fd().as_raw_fd()), "memlock:")
    };
    // The loader's temporary placeholder maps take a moment to be freed.
    eventually("only the daemon's own maps are left", || {
        loaded_maps().flatten().all(|map| map.name_as_str() != Some("SCRATCH"))
    });
    let maps: u64 =
        loaded_maps().flatten().filter_map(|map| MapData::from_id(map.id()).ok()).map(size).sum();
    let all = kernel_memory().saturating_sub(before);
    println!("the maps report {} KiB, and the kernel has grown by {} KiB", maps >> 10, all >> 10);
    assert!(maps > 192 * u64::from(crate::diagnostics::counters::kibibytes_per_cpu()) * 1024);
    assert!(maps.max(all) <= 64 * MEBIBYTE);
}
