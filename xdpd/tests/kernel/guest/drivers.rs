//! Tests on real drivers, with the guest's two NICs, which are connected by a hub.

use std::fs::File;
use std::net::UdpSocket;
use std::time::Duration;

use nix::sched::{CloneFlags, setns};
use xdpd_lab::frame::Packet;
use xdpd_lab::{Daemon, Lab, Namespace, Wire, eventually, run, try_run, within};

use crate::support::probe::arrives;

const BANNED: &str = "192.0.2.1";
const EVERY_ACTION: &str = r#"
    interfaces = { eth0.mode = "native", eth1.default = "forward:nic" }
    pools.workers.cpus = "2-3"
    forwards = { nic.devices = ["eth0"], veth.devices = ["eth1"] }
    rules = [
        { name = "steer", proto = "udp", dport = 10, action = "cpu:workers" },
        { name = "relay", proto = "udp", dport = 11, action = "forward:veth" },
        { name = "echo", proto = "udp", dport = 12, action = "tx" },
    ]"#;

/// Generates a module of tests for each driver. `cargo xtask test` runs each module in the guests
/// that have that NIC.
macro_rules! on_each_driver {
    ($($(#[$mark:meta])* $test:ident),*; vmxnet3: $($own:ident),* $(,)?) => {
        on_each_driver!(virtio_net: $(#[also_on(arm64)] $(#[$mark])* $test)*);
        on_each_driver!(vmxnet3: $($test)* $($own)*);
    };
    ($driver:ident: $($(#[$mark:meta])* $test:ident)*) => {
        mod $driver {
            $(#[needs($driver)]
            $(#[$mark])*
            #[test]
            fn $test() {
                super::$test(stringify!($driver));
            })*
        }
    };
}

on_each_driver!(
    #[also_on(linux_6_1)]
    it_filters_steers_and_forwards_natively,
    a_burst_is_counted_as_it_was_delivered,
    a_ban_outlasts_whatever_resets_the_nic,
    #[also_on(linux_6_1)]
    jumbo_frames_are_filtered_or_the_error_names_the_mtu,
    #[also_on(linux_6_1)]
    a_forward_device_gets_a_program_for_as_long_as_it_needs_one;
    vmxnet3: lro_comes_back_after_generic_mode, an_mtu_beyond_native_mode_leaves_it_filtered,
);

/// Moves `eth0` into the lab's namespace and `eth1` into a remote one, and moves both back on drop.
struct Nics {
    far: Namespace,
}

impl Nics {
    fn borrow(driver: &str, mtu: u32) -> Self {
        let (far, lab) = (Namespace::create(), format!("/proc/{}/ns/net", nix::unistd::gettid()));
        let move_out = || {
            setns(File::open("/proc/1/ns/net").unwrap(), CloneFlags::CLONE_NEWNET).unwrap();
            assert!(run("ethtool -i eth0").starts_with(&format!("driver: {driver}\n")));
            run(&format!("ip link set eth0 netns {lab}"));
            run(&format!("ip link set eth1 netns {}", far.path()));
        };
        std::thread::scope(|scope| scope.spawn(move_out).join().unwrap());
        if driver == "vmxnet3" {
            // QEMU's vmxnet3 ignores a MAC address that the driver sets, so it needs promiscuous
            // mode. It also drops jumbo frames if it starts without LRO, which an earlier test's
            // XDP program has turned off.
            run("ip link set eth0 promisc on");
            // LRO is off but still counts as requested, so `lro on` alone would do nothing.
            run("ethtool -K eth0 lro off");
            run("ethtool -K eth0 lro on");
        }
        run(&format!("ip link set eth0 address 02:00:00:00:00:01 mtu {mtu} up"));
        run("ip address add 198.18.0.1/24 dev eth0");
        // Without promiscuous mode, QEMU drops the forwarded frames, which have another destination
        // MAC.
        far.run(&format!("ip link set eth1 address 02:00:00:00:00:02 mtu {mtu} promisc on up"));
        eventually("both links are up", || {
            let links = [run("ip link show eth0"), far.run("ip link show eth1")];
            links.iter().all(|link| link.contains("state UP"))
        });
        Self { far }
    }

    fn wire(&self) -> Wire {
        self.far.inside(|| Wire::open("eth1"))
    }
}

impl Drop for Nics {
    fn drop(&mut self) {
        // A pinned XDP link would move with the NIC, and block the next test.
        try_run("rm -r /sys/fs/bpf/xdpd");
        eventually("eth0 is free", || !run("ip link show eth0").contains("xdp"));
        run("ip link set eth0 netns 1");
        self.far.run("ip link set eth1 netns 1");
    }
}

fn it_filters_steers_and_forwards_natively(driver: &str) {
    let lab = Lab::enter();
    let (nics, peer) = (Nics::borrow(driver, 1500), lab.peer(1));
    let mut daemon = Daemon::start(&lab, EVERY_ACTION);
    assert_eq!(daemon.interface("eth0")["mode"], "native", "{}", daemon.log());
    daemon.ctl(&format!("block {BANNED}"));
    let (far, near) = (nics.wire().listening(), peer.wire().listening());
    let to_port = |port| Packet::default().to("198.18.0.1", port);
    let next = |wire: &Wire| wire.receive(Duration::from_secs(30)).expect("no frame came");
    let exercise = || {
        assert!(arrives(&far, &to_port(9)) && !arrives(&far, &to_port(9).from(BANNED)));
        let steered = UdpSocket::bind("0.0.0.0:10").unwrap();
        steered.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
        far.send([to_port(10).bytes(), to_port(11).bytes(), to_port(12).bytes()]);
        steered.recv(&mut [0; 64]).unwrap();
        assert_eq!(next(&near), to_port(11).bytes());
        assert_eq!(next(&far)[12..], to_port(12).bytes()[12..]);
        near.send([to_port(13).bytes()]);
        assert_eq!(next(&far), to_port(13).bytes());
    };
    exercise();
    daemon.kill();
    exercise();
    daemon.resume();
    exercise();
    daemon.expect("dropped_packets_total interface=eth0 reason=block", 3);
    daemon.expect("cpumap_processed_packets_total", 3);
    daemon.expect("devmap_sent_packets_total interface=eth0 egress=eth1", 3);
    daemon.expect("devmap_sent_packets_total interface=eth1 egress=eth0", 3);
    assert_eq!(daemon.metrics().ledger_difference(), 0);
}

fn a_burst_is_counted_as_it_was_delivered(driver: &str) {
    let lab = Lab::enter();
    let (nics, peer) = (Nics::borrow(driver, 1500), lab.peer(1));
    let daemon = Daemon::start(&lab, EVERY_ACTION);
    daemon.ctl(&format!("block {BANNED}"));
    let (far, near) = (nics.wire().listening(), peer.wire().listening());
    let sockets = ["0.0.0.0:9", "0.0.0.0:10"].map(|address| UdpSocket::bind(address).unwrap());
    // Use a different count for each verdict, so that a mix-up cannot go unnoticed.
    let (dropped, passed, steered, relayed, echoed) = (11, 13, 17, 19, 23);
    let to_port = |port| Packet::default().to("198.18.0.1", port);
    far.repeat(&to_port(9).from(BANNED).bytes(), dropped);
    for (port, count) in [(9, passed), (10, steered), (11, relayed), (12, echoed)] {
        far.repeat(&to_port(port).bytes(), count);
    }

    let all = dropped + passed + steered + relayed + echoed;
    for (query, count) in [
        ("packets_total interface=eth0", all),
        ("bytes_total interface=eth0", all * to_port(9).bytes().len()),
        ("packets_total interface=eth0 action=drop", dropped),
        ("packets_total interface=eth0 action=pass", passed),
        ("packets_total interface=eth0 action=tx", echoed),
        ("cpumap_processed_packets_total", steered),
        ("devmap_sent_packets_total interface=eth0 egress=eth1", relayed),
    ] {
        daemon.expect(query, count as u64);
    }
    daemon.expect_balance();
    let received = sockets.map(|socket| {
        socket.set_read_timeout(Some(Duration::from_secs(1))).unwrap();
        (0..all).take_while(|_| socket.recv(&mut [0; 64]).is_ok()).count()
    });
    assert_eq!(received, [passed, steered]);
    assert_eq!((near.drain().len(), far.drain().len()), (relayed, echoed));
}

fn jumbo_frames_are_filtered_or_the_error_names_the_mtu(driver: &str) {
    let lab = Lab::enter();
    let nics = Nics::borrow(driver, 9000);
    let daemon = Daemon::start(&lab, "sets.block.entries = ['192.0.2.1']");
    let native = daemon.try_ctl("attach eth0 --mode native");
    if native.status != 0 {
        native.ends(1, &["MTU", "9000"]);
        daemon.ctl("attach eth0").ends(0, &["generic", "MTU"]);
    }
    println!("MTU 9000 works in {} mode", daemon.interface("eth0")["mode"]);
    let jumbo = Packet { payload: vec![7; 9000 - 28], ..Packet::default() };
    assert!(arrives(&nics.wire(), &jumbo));
    assert!(!arrives(&nics.wire(), &jumbo.from(BANNED)));
    daemon.expect("bytes_total action=drop", 9014);
}

/// Both drivers transmit redirected frames only while they have an XDP program.
fn a_forward_device_gets_a_program_for_as_long_as_it_needs_one(driver: &str) {
    let lab = Lab::enter();
    let (nics, peer, daemon) = (Nics::borrow(driver, 1500), lab.peer(5), Daemon::start(&lab, ""));
    let (far, has_program) =
        (nics.wire().listening(), || run("ip link show eth0").contains("prog/xdp"));
    daemon.ctl("forward set out --devices eth0");
    assert!(!has_program());
    daemon.ctl("attach eth5 --default forward:out");
    assert!(has_program() && daemon.interface("eth0").is_null());
    peer.wire().repeat(&peer.udp(9).bytes(), 20);
    daemon.expect("devmap_sent_packets_total egress=eth0", 20);
    assert_eq!(far.drain().len(), 20);

    // eth0 joins the policy and leaves it again, and keeps a program throughout.
    daemon.ctl("attach eth0");
    daemon.ctl("detach eth0");
    assert!(has_program());
    daemon.ctl("attach eth5 --default pass");
    assert!(!has_program());
}

/// vmxnet3 loses its program at an MTU change and at a down and up, although the kernel still lists
/// the program as attached.
fn a_ban_outlasts_whatever_resets_the_nic(driver: &str) {
    let lab = Lab::enter();
    let nics = Nics::borrow(driver, 1500);
    let daemon = Daemon::start(&lab, "interfaces.eth0.mode = 'native'");
    daemon.ctl(&format!("block {BANNED}"));
    let (far, banned) = (nics.wire(), Packet::default().from(BANNED));
    assert!(!arrives(&far, &banned));
    for changes in [&["mtu 1400"][..], &["down", "up"]] {
        changes.iter().for_each(|change| drop(run(&format!("ip link set eth0 {change}"))));
        eventually("eth0 is up", || run("ip link show eth0").contains("state UP"));
        // Attaching the program again resets the NIC once more and loses frames in flight, so keep
        // sending.
        let dropped = || daemon.metrics().sum("dropped_packets_total");
        let before = dropped();
        let is_filtered = within(Duration::from_secs(30), || {
            far.send([banned.bytes()]);
            dropped() > before
        });
        assert!(is_filtered && !arrives(&far, &banned), "the ban is lost after {changes:?}");
    }
}

fn lro_comes_back_after_generic_mode(driver: &str) {
    let lab = Lab::enter();
    let (_nics, daemon) = (Nics::borrow(driver, 1500), Daemon::start(&lab, ""));
    let has_lro = || run("ethtool -k eth0").contains("large-receive-offload: on");
    run("ethtool -K eth0 lro on");
    daemon.ctl("attach eth0 --mode generic");
    assert!(!has_lro());
    daemon.ctl("detach eth0");
    assert!(has_lro());
}

/// The driver loses its program when the MTU grows, and then refuses native mode.
fn an_mtu_beyond_native_mode_leaves_it_filtered(driver: &str) {
    let lab = Lab::enter();
    let nics = Nics::borrow(driver, 1500);
    let daemon =
        Daemon::start(&lab, &format!("[interfaces.eth0]\n[sets.block]\nentries = ['{BANNED}']"));
    assert_eq!(daemon.interface("eth0")["mode"], "native");
    run("ip link set eth0 mtu 9000");
    eventually("it falls back", || daemon.interface("eth0")["mode"] == "generic");
    assert!(
        daemon.interface("eth0")["problem"].to_string().contains("vmxnet3 does XDP up to 3494")
    );
    assert!(!arrives(&nics.wire(), &Packet::default().from(BANNED)));
    run("ip link set eth0 mtu 1500");
    eventually("the status says so", || {
        daemon.interface("eth0")["problem"].to_string().contains("become possible")
    });
}
