//! Puts the victim on another host, behind the one that runs xdpd.
//!
//! The server takes over the lab's own addresses, so the same floods and clients reach it. It also
//! answers for the whole of [`CUSTOMERS`].

use std::fs;

use crate::network::{Lab, Namespace, Peer, mac_text};
use crate::os::shell::run;

pub const CUSTOMERS: [&str; 2] = ["10.1.0.0/16", "2001:db8:c::/48"];
/// The lab's own MAC address while the server has the usual one.
const SPARE_MAC: &str = "02:00:00:00:00:fe";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Forwarding {
    Kernel,
    Bridge,
    Route,
    Forward,
    /// `forward:` pushes a VLAN tag, and a second one pops it.
    Tagged,
}

impl Forwarding {
    pub const ALL: [Self; 5] =
        [Self::Kernel, Self::Bridge, Self::Route, Self::Forward, Self::Tagged];

    pub fn word(self) -> &'static str {
        match self {
            Self::Kernel => "kernel",
            Self::Bridge => "bridge",
            Self::Route => "`route`",
            Self::Forward => "`forward:`",
            Self::Tagged => "`push_vlan`",
        }
    }

    /// Connects a server to `eth1`. Returns it, and the config for the lab's interfaces.
    pub(super) fn connect(self, lab: &Lab, peer: &Peer) -> (Namespace, String) {
        let server = lab.peer(1);
        server.enable_ipv6();
        run("tc qdisc add dev eth1 root pfifo limit 10000");
        server.namespace.inside(|| {
            run("tc qdisc add dev wire root pfifo limit 10000");
            CUSTOMERS
                .iter()
                .for_each(|prefix| drop(run(&format!("ip route add local {prefix} dev lo"))));
            fs::write("/proc/sys/net/ipv6/ip_nonlocal_bind", "1").unwrap();
        });
        match self {
            Self::Kernel | Self::Route => route(peer, &server),
            Self::Bridge | Self::Forward | Self::Tagged => step_aside(peer, &server),
        }
        for (prefix, gateway) in
            CUSTOMERS.iter().zip([peer.address(1).to_string(), peer.address6(1).to_string()])
        {
            peer.namespace.run(&format!("ip route add {prefix} via {gateway}"));
        }
        let interface = |name: &str, action: &str| {
            let neighbors = if action.starts_with("forward") { action } else { "pass" };
            format!(
                "[interfaces.{name}]\ndefault = '{action}'\nneighbors = '{neighbors}'\nguard = {}\n",
                name == "eth0"
            )
        };
        let forward = |from: &str, to: &str, rewrite: &str| {
            interface(from, &format!("forward:{to}"))
                + &format!("[forwards.{to}]\ndevices = '{to}'\n{rewrite}\n")
        };
        let config = match self {
            Self::Kernel => interface("eth0", "pass") + &interface("eth1", "pass"),
            Self::Route => interface("eth0", "route") + &interface("eth1", "route"),
            Self::Bridge => {
                run("ip link add br0 up type bridge mcast_snooping 0");
                run("ip link set eth0 master br0");
                run("ip link set eth1 master br0");
                interface("eth0", "pass") + &interface("eth1", "pass")
            }
            Self::Forward => forward("eth0", "eth1", "") + &forward("eth1", "eth0", ""),
            Self::Tagged => {
                run("ip link add near up type veth peer name far");
                run("ip link set far up");
                let (push, pop) = ("push_vlan = 5", "pop_vlan = true");
                [
                    forward("eth0", "near", push),
                    forward("far", "eth1", pop),
                    forward("eth1", "far", push),
                    forward("near", "eth0", pop),
                ]
                .concat()
            }
        };
        (server.namespace, config)
    }
}

/// Makes the lab a router. It keeps its MAC address, so frames for the server still come to it.
fn route(peer: &Peer, server: &Peer) {
    run("ip address flush dev eth0 scope global");
    run(&format!(
        "ip neigh replace {} lladdr {} dev eth0 nud permanent",
        peer.address(2),
        mac_text(peer.mac(2))
    ));
    peer.namespace.run(&format!(
        "ip neigh replace {} lladdr {} dev wire nud permanent",
        peer.address6(1),
        mac_text(peer.mac(1))
    ));
    let address = |of: &Peer, host| [of.address(host).to_string(), of.address6(host).to_string()];
    for (family, length) in [24, 64].into_iter().enumerate() {
        let [own, gateway, victim] = [254, 2, 1].map(|host| address(peer, host)[family].clone());
        let [router, next_hop] = [1, 2].map(|host| address(server, host)[family].clone());
        run(&format!("ip address add {own}/{length} dev eth0"));
        run(&format!("ip route replace default via {gateway}"));
        run(&format!("ip route add {victim} via {next_hop}"));
        run(&format!("ip route add {} via {next_hop}", CUSTOMERS[family]));
        server.namespace.run(&format!("ip address add {victim} dev wire"));
        server.namespace.run(&format!("ip route add default via {router} src {victim}"));
    }
    fs::write("/proc/sys/net/ipv4/ip_forward", "1").unwrap();
    fs::write("/proc/sys/net/ipv6/conf/all/forwarding", "1").unwrap();
}

/// Gives the server the lab's place on the link.
fn step_aside(peer: &Peer, server: &Peer) {
    run(&format!("ip link set eth0 address {SPARE_MAC}"));
    for device in ["eth0", "eth1"] {
        run(&format!("ip address flush dev {device}"));
    }
    server.namespace.inside(|| {
        run(&format!("ip link set wire address {}", mac_text(peer.mac(1))));
        run("ip address flush dev wire scope global");
        run(&format!("ip address add {}/24 dev wire", peer.address(1)));
        run(&format!("ip address add {}/64 dev wire", peer.address6(1)));
        run(&format!("ip route add default via {}", peer.address(2)));
        run(&format!("ip route add default via {}", peer.address6(2)));
    });
}
