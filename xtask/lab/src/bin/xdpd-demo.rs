//! Shows xdpd at work between three namespaces, which end with this program.

use std::net::UdpSocket;
use std::time::Duration;

use xdpd_lab::frame::Packet;
use xdpd_lab::{Daemon, Lab};

const ROUNDS: u16 = 1000;
const BANNED_PER_ROUND: u16 = 150;
const REFLECTED_PER_ROUND: u16 = 50;

fn main() {
    let lab = Lab::enter();
    let (client, backend) = (lab.peer(0), lab.peer(1));
    let daemon = Daemon::start(&lab, "");
    let show = |line: &str| {
        let ran = daemon.ctl(line);
        print!("$ xdpctl {line}\n{}{}", ran.stdout, ran.stderr);
    };
    println!("client --- eth0 [ xdpd ] eth1 --- backend, each in a namespace of its own\n");
    let online = std::fs::read_to_string("/sys/devices/system/cpu/online").unwrap();
    show("attach eth0");
    show("block 203.0.113.0/24 --ttl 1h");
    show("rule add reflected --proto udp --sport 11211 --action drop");
    show(&format!("pool set workers --cpus {}", online.trim()));
    show("rule add service --proto udp --dport 5000 --action cpu:workers");
    show("forward set backend --devices eth1");
    show("rule add onward --proto udp --dport 6000 --action forward:backend");

    let service = UdpSocket::bind("0.0.0.0:5000").unwrap();
    service.set_read_timeout(Some(Duration::from_secs(5))).unwrap();
    let (wire, far_end) = (client.wire(), backend.wire().listening());
    let flood = usize::from(ROUNDS) * usize::from(BANNED_PER_ROUND + REFLECTED_PER_ROUND);
    println!(
        "\nSending {flood} flood packets, among {ROUNDS} for the service and {ROUNDS} for the backend."
    );
    let banned =
        (0..BANNED_PER_ROUND).map(|host| client.udp(5000).from(&format!("203.0.113.{host}")));
    let reflected = (0..REFLECTED_PER_ROUND).map(|_| Packet { sport: 11211, ..client.udp(5000) });
    let bad: Vec<Vec<u8>> = banned.chain(reflected).map(|packet| packet.bytes()).collect();
    let mut served = 0;
    for round in 0..ROUNDS {
        wire.send(&bad);
        wire.send(
            [5000, 6000].map(|port| Packet { sport: 20_000 + round, ..client.udp(port) }.bytes()),
        );
        service.recv(&mut [0; 64]).expect("a good packet was lost");
        served += 1;
    }
    println!("The service got {served}, and the backend {}.\n", far_end.drain().len());

    daemon.expect_balance();
    show("rule list");
    println!();
    show("stats");
}
