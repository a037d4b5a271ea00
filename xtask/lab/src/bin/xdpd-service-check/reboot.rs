//! Configures a host with ifupdown, and after a reboot checks that it has come back as it was.

use std::fs;
use std::net::UdpSocket;
use std::time::Duration;

use serde_json::{Value, json};
use xdpd_lab::frame::Packet;
use xdpd_lab::{Namespace, Wire, eventually, run};

use crate::service::{assert_healthy, configure, property, status};

const BEFORE: &str = "/var/lib/before-the-reboot.json";
const BANNED: &str = "192.0.2.1";

/// The config for ifupdown. `eth0` is a NIC that has no XDP at this MTU. `narrow` has too few
/// channels for native mode, and with a native program it would refuse to be set to so few. `half`
/// is native with half of its channels. `late` is created only after the boot.
const INTERFACES: &str = "
auto eth0 narrow half
iface eth0 inet static
    address 198.18.0.1/24
    mtu 9000
iface narrow inet static
    address 198.18.1.1/24
    pre-up ethtool -L narrow rx 1
iface half inet static
    address 198.18.2.1/24
    pre-up ethtool -L half rx 2
iface late inet static
    address 198.18.3.1/24
    mtu 9000
    pre-up ethtool -L late rx 1
";
/// Each device, and the device at the far end of its link.
const DEVICES: [(&str, &str); 4] =
    [("eth0", "eth1"), ("narrow", "narrow-far"), ("half", "half-far"), ("late", "late-far")];

/// Runs twice: before the reboot to set up and record the host, and after it to compare.
pub fn run_before_or_after() {
    let has_rebooted = fs::exists(BEFORE).unwrap();
    if !has_rebooted {
        fs::write("/etc/network/interfaces", INTERFACES).unwrap();
        run("systemctl restart networking");
    }
    assert_eq!(property("networking", "ActiveState"), "active", "the network did not come up");
    run(
        "ip link add late numrxqueues 4 numtxqueues 4 type veth peer name late-far numrxqueues 4 numtxqueues 2",
    );
    if has_rebooted {
        // Let xdpd attach to the hot-plugged device before `ifup` configures it.
        eventually("the late device is attached", || run("ip link show late").contains("xdp"));
    }
    run("ifup late");
    let far = Namespace::create();
    for (_, end) in DEVICES {
        run(&format!("ip link set {end} netns {}", far.path()));
        far.run(&format!("ip link set {end} mtu 9000 up"));
    }
    if !has_rebooted {
        configure(&DEVICES.map(|(name, _)| format!("[interfaces.{name}]\n")).concat());
        run("systemctl reload xdpd");
        run(&format!("xdpctl block {BANNED}"));
    }

    let now = json!(DEVICES.map(|(name, _)| describe(name)));
    println!("{now}");
    let modes = now.as_array().unwrap().iter().map(|device| &device["mode"]);
    assert_eq!(modes.collect::<Vec<_>>(), ["generic", "generic", "native", "generic"]);
    (0..).zip(DEVICES).for_each(|(subnet, devices)| assert_filters(subnet, devices, &far));
    assert_healthy();
    if has_rebooted {
        assert_eq!(now, serde_json::from_slice::<Value>(&fs::read(BEFORE).unwrap()).unwrap());
        println!("systemd::comes_back_from_a_reboot_as_it_was ... ok");
    } else {
        fs::write(BEFORE, now.to_string()).unwrap();
    }
}

fn link(name: &str) -> Value {
    serde_json::from_str::<Value>(&run(&format!("ip -json link show {name}"))).unwrap()[0].take()
}

fn describe(name: &str) -> Value {
    eventually("the link is up", || link(name)["operstate"] == "UP");
    let status = status();
    let interface =
        status["interfaces"].as_array().unwrap().iter().find(|entry| entry["name"] == name);
    let channels = run(&format!("ethtool -l {name}"));
    let channels = channels.split_once("Current hardware settings:").unwrap().1;
    let channels = channels.split_whitespace().collect::<Vec<_>>().join(" ");
    json!({ "name": name, "mode": interface.unwrap()["mode"], "mtu": link(name)["mtu"], "channels": channels })
}

/// Checks that a banned source is dropped and another arrives, with the device's largest frames.
fn assert_filters(subnet: u8, (name, end): (&str, &str), far: &Namespace) {
    let (link, socket) = (link(name), UdpSocket::bind("0.0.0.0:7000").unwrap());
    socket.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
    let mac = link["address"]
        .as_str()
        .unwrap()
        .split(':')
        .map(|byte| u8::from_str_radix(byte, 16).unwrap());
    // QEMU's vmxnet3 takes no jumbo frames if it starts without LRO, as it does in generic mode.
    let is_vmxnet3 = run(&format!("ethtool -i {name}")).starts_with("driver: vmxnet3\n");
    let largest = if is_vmxnet3 { 1500 } else { link["mtu"].as_u64().unwrap() as usize };
    let allowed = Packet {
        dst_mac: mac.collect::<Vec<_>>().try_into().unwrap(),
        payload: vec![7; largest - 28],
        ..Packet::default()
            .from(&format!("198.18.{subnet}.2"))
            .to(&format!("198.18.{subnet}.1"), 7000)
    };
    xdpd_lab::pin_to_cpu(0);
    far.inside(|| Wire::open(end)).send([allowed.clone().from(BANNED).bytes(), allowed.bytes()]);
    let (length, source) =
        socket.recv_from(&mut [0; 9000]).unwrap_or_else(|_| panic!("{name} is deaf"));
    assert_eq!((length, source.ip()), (allowed.payload.len(), allowed.src), "{name}");
}
