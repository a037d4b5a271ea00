//! Bonds and VLAN devices.

use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use nix::sys::socket::{setsockopt, sockopt};
use xdpd_lab::frame::Packet;
use xdpd_lab::{Daemon, Lab, Peer, eventually, run};

use crate::connections::cookies::{WEB, connect_by_cookie};
use crate::connections::network::{DENY, assert_delivers, sysctl};
use crate::support::probe::{arrives, problems, program_id};
use crate::support::testbed::TIMEOUT;

const BANNED: &str = "192.0.2.1";
const BOND_MAC: [u8; 6] = [2, 0, 0, 0, 9, 1];

fn enslave(peer: &Peer) {
    run(&format!("ip link set {} down", peer.device));
    run(&format!("ip link set {} master bond0", peer.device));
    peer.wait_until_up();
}

fn to_bond(peer: &Peer, port: u16) -> Packet {
    peer.udp(port).to("198.18.9.1", port).with(|packet| packet.dst_mac = BOND_MAC)
}

fn policy_holds_on_every_member(mode: &str, mtu: u32) {
    let lab = Lab::enter();
    let (members, sink) = ([lab.peer(1), lab.peer(2), lab.peer(3)], lab.peer(4));
    for member in &members {
        member.namespace.run(&format!("ip link set wire mtu {mtu}"));
    }
    run(&format!(
        "ip link add bond0 address 02:00:00:00:09:01 mtu {mtu} type bond mode balance-xor"
    ));
    run("ip address add 198.18.9.1/24 dev bond0");
    run("ip link set bond0 up");
    members[..2].iter().for_each(enslave);
    let config = format!(
        r#"interfaces.bond0.mode = "{mode}"
        forwards.out.devices = ["eth4"]
        rules = [{{ name = "relay", proto = "udp", dport = 10, action = "forward:out" }}]"#
    );
    let mut daemon = Daemon::start(&lab, &config);
    assert_eq!(problems(&daemon), "");
    assert_eq!(daemon.interface("bond0")["mode"], mode);
    // This replaces the program, which has to reach the members too.
    daemon.ctl(&format!("block {BANNED}"));
    let filters = |member: &Peer| {
        let packet = to_bond(member, 9).with(|packet| packet.payload = vec![7; mtu as usize - 28]);
        assert!(arrives(&member.wire(), &packet), "{}", member.device);
        assert!(!arrives(&member.wire(), &packet.from(BANNED)), "{}", member.device);
    };
    members[..2].iter().for_each(filters);

    // A member that joins later is filtered even while the daemon is down.
    daemon.kill();
    enslave(&members[2]);
    filters(&members[2]);
    daemon.resume();
    let far = sink.wire().listening();
    for member in &members {
        filters(member);
        let frame = to_bond(member, 10).bytes();
        member.wire().send([&frame]);
        assert_eq!(far.receive(Duration::from_secs(30)), Some(frame));
    }
    daemon.expect("dropped_packets_total interface=bond0", 6);
    let fate = if mode == "native" { "devmap_sent" } else { "unconfirmed" };
    daemon.expect(&format!("{fate}_packets_total interface=bond0"), 3);
    assert_eq!(daemon.metrics().ledger_difference(), 0);

    run("ip link set eth1 nomaster");
    run("ip link set eth1 up");
    members[0].wait_until_up();
    assert!(arrives(&members[0].wire(), &members[0].udp(9).from(BANNED)));
    daemon.ctl("detach bond0");
    assert!(arrives(&members[1].wire(), &to_bond(&members[1], 9).from(BANNED)));
}

#[needs(guest)]
#[also_on(linux_6_1)]
#[test]
fn a_native_policy_holds_on_every_member() {
    policy_holds_on_every_member("native", 1500);
}

#[needs(guest)]
#[also_on(linux_6_1)]
#[test]
fn a_generic_policy_holds_on_every_member_with_jumbo_frames() {
    policy_holds_on_every_member("generic", 9000);
}

#[needs(guest)]
#[also_on(linux_6_1)]
#[test]
fn a_vlan_device_with_a_dot_is_pinned_and_adopted() {
    let lab = Lab::enter();
    let peer = lab.peer(1);
    let mut daemon =
        Daemon::start(&lab, "interfaces.'eth1.7' = {}\nsets.block.entries = ['192.0.2.1']");
    run("ip link add link eth1 name eth1.7 up type vlan id 7");
    run("ip address add 198.18.7.1/24 dev eth1.7");
    eventually("eth1.7 is attached", || daemon.interface("eth1.7")["attached"] == true);
    let tagged = peer.udp(9).to("198.18.7.1", 9).with(|packet| packet.tags = vec![(0x8100, 7)]);
    let filters = || {
        assert!(arrives(&peer.wire(), &tagged));
        assert!(!arrives(&peer.wire(), &tagged.clone().from(BANNED)));
        assert!(arrives(&peer.wire(), &peer.udp(9).from(BANNED)));
    };
    daemon.kill();
    filters();
    daemon.resume();
    filters();
    daemon.expect("dropped_packets_total interface=eth1.7", 2);
    daemon.ctl("detach eth1.7");
    assert_eq!(program_id("eth1.7"), None);
}

/// Assigns IPv4 and IPv6 addresses to the lab's device `near` and the peer's device `far`. Returns
/// the lab's addresses.
fn address(peer: &Peer, [near, far]: [&str; 2], subnet: u8) -> [IpAddr; 2] {
    let of_host =
        |host: u8| [format!("198.18.{subnet}.{host}"), format!("2001:db8:{subnet}::{host}")];
    let configure = |device: &str, host: u8| {
        let [ipv4, ipv6] = of_host(host);
        sysctl(&format!("ipv6/conf/{device}/disable_ipv6"), "0");
        run(&format!("ip address add {ipv4}/24 dev {device}"));
        run(&format!("ip address add {ipv6}/64 dev {device} nodad"));
    };
    configure(near, 1);
    peer.namespace.inside(|| configure(far, 2));
    of_host(1).map(|address| address.parse().unwrap())
}

#[needs(guest)]
#[also_on(linux_6_1)]
#[test]
fn listeners_on_and_above_a_bond_give_established_and_get_cookies() {
    let lab = Lab::enter();
    let member = lab.peer(1);
    run("ip link add bond0 address 02:00:00:00:09:01 up type bond mode balance-xor");
    enslave(&member);
    let stack_vlans = |device: &str| {
        run(&format!("ip link add link {device} name outer up type vlan proto 802.1ad id 7"));
        run("ip link add link outer name inner up type vlan id 5");
    };
    stack_vlans("bond0");
    // Otherwise veth passes the outer tag as skb metadata, where XDP cannot see it.
    member.namespace.run("ethtool -K wire tx-vlan-stag-hw-insert off");
    member.namespace.inside(|| stack_vlans("wire"));
    let on_bond = address(&member, ["bond0", "wire"], 9);
    let on_vlan = address(&member, ["inner", "inner"], 8);
    // This rule passes only the SYN to port 22. The rest of the connection must pass as
    // `established`.
    let syns = "[[rules]]\nname = 'ssh'\nproto = 'tcp'\ndport = 22\ntcp_flags = 'syn,!ack'\naction = 'pass'\n";
    let daemon = Daemon::start(&lab, &format!("{}{syns}{WEB}", DENY.replace("eth0", "bond0")));
    assert_eq!(daemon.interface("bond0")["mode"], "native");

    let mut connections = Vec::new();
    let bound = TcpListener::bind("[::]:22").unwrap();
    for (device, addresses) in [("bond0", on_bond), ("inner", on_vlan)] {
        setsockopt(&bound, sockopt::BindToDevice, &device.into()).unwrap();
        for server in addresses.map(|address| SocketAddr::new(address, 22)) {
            let client = member.namespace.inside(|| TcpStream::connect_timeout(&server, TIMEOUT));
            let client = client.unwrap();
            daemon.expect("dropped_packets_total", 0);
            let accepted = bound.accept().unwrap().0;
            assert_delivers(&client, &accepted);
            assert_delivers(&accepted, &client);
            connections.push([client, accepted]);
        }
    }
    daemon.expect("dropped_packets_total", 0);

    sysctl("ipv4/tcp_syncookies", "2");
    let web = TcpListener::bind("[::]:80").unwrap();
    for address in on_bond.into_iter().chain(on_vlan) {
        let [client, accepted] = connect_by_cookie(&member.namespace, &web, address);
        assert_delivers(&client, &accepted);
    }
    daemon.expect("syncookies_sent_total", 4);
}
