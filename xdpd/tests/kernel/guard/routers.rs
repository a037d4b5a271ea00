//! Real TCP transfers through the host to a server behind it, which the guard must not touch.

use std::io::{self, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use xdpd_lab::run;

use super::checks::{assert_at_least, assert_no_attack};
use super::{ENFORCE, SECOND};
use crate::connections::network::sysctl;
use crate::support::testbed::{TIMEOUT, Testbed};

/// The default of `guard.threshold`, in Mbit/s.
const THRESHOLD: f64 = 100.0;

/// Connects from the first peer to the second. Returns the client's and the server's socket.
fn connect(bed: &Testbed, server: Ipv4Addr) -> [TcpStream; 2] {
    let listener = bed.peers[1].namespace.inside(|| TcpListener::bind((server, 0))).unwrap();
    let address = listener.local_addr().unwrap();
    let client = bed.peers[0].namespace.inside(|| TcpStream::connect_timeout(&address, TIMEOUT));
    [client.unwrap(), listener.accept().unwrap().0]
}

/// Sends as fast as it can for `time`, and returns the Mbit/s that arrived.
fn throughput([mut sender, mut receiver]: [TcpStream; 2], time: Duration) -> f64 {
    sender.set_write_timeout(Some(SECOND)).unwrap();
    receiver.set_read_timeout(Some(SECOND)).unwrap();
    let start = Instant::now();
    let bytes = thread::scope(|scope| {
        scope.spawn(move || while start.elapsed() < time && sender.write(&[7; 1 << 16]).is_ok() {});
        // A transfer that stalls has no throughput.
        io::copy(&mut receiver, &mut io::sink()).unwrap_or(0)
    });
    bytes as f64 * 8e-6 / start.elapsed().as_secs_f64()
}

/// Checks that a transfer above the threshold is no attack, and prints its speed beside that with
/// the guard off.
#[track_caller]
fn assert_transfer_passes(bed: &Testbed, connect: impl Fn() -> [TcpStream; 2]) {
    let guarded = throughput(connect(), 2 * SECOND);
    println!("{guarded:.0} Mbit/s with the guard");
    assert_no_attack(bed);
    bed.ctl("guard set --mode off");
    println!("{:.0} Mbit/s without it", throughput(connect(), SECOND / 2));
    assert_at_least("Mbit/s", guarded, THRESHOLD);
}

/// A router between two peers, with the daemon not started yet.
fn router(interfaces: &str) -> Testbed {
    let bed = Testbed::stopped(2, &format!("{interfaces}\n[guard]\n{ENFORCE}"));
    sysctl("ipv4/ip_forward", "1");
    for peer in &bed.peers {
        peer.namespace.run(&format!("ip route add default via {}", peer.address(1)));
    }
    bed
}

#[needs(host_tools, idle_cpus)]
#[test]
fn an_upload_passes_a_router_that_routes_both_ways_in_xdp() {
    let mut bed = router("interfaces.eth0.default = 'route'\ninterfaces.eth1.default = 'route'");
    bed.daemon.resume();
    assert_transfer_passes(&bed, || connect(&bed, bed.peers[1].address(2)));
}

#[needs(host_tools, idle_cpus)]
#[test]
fn an_upload_passes_a_router_whose_answers_leave_by_an_unwatched_interface() {
    let mut bed = router("[interfaces.eth0]");
    let client = &bed.peers[0];
    run(&format!("ip link add back up type veth peer name back netns {}", client.namespace.path()));
    client.namespace.run("ip link set back up");
    run(&format!("ip route add {} dev back", client.address(2)));
    bed.daemon.resume();
    assert_transfer_passes(&bed, || connect(&bed, bed.peers[1].address(2)));
}

#[needs(host_tools, idle_cpus)]
#[test]
fn a_download_through_a_bump_in_the_wire_is_no_attack_and_is_offered_no_rule() {
    let config = format!(
        "interfaces.eth0 = {{ default = 'forward:right', promiscuous = true }}
        interfaces.eth1 = {{ default = 'forward:left', promiscuous = true }}
        forwards = {{ left.devices = ['eth0'], right.devices = ['eth1'] }}
        [guard]\n{ENFORCE}"
    );
    let bed = Testbed::new(2, &config);
    bed.peers[1].namespace.run("ip address add 198.18.0.3/24 dev wire");
    let download = || {
        let [client, server] = connect(&bed, bed.peers[0].address(3));
        [server, client]
    };
    let sockets = download();
    let report = thread::scope(|scope| {
        scope.spawn(|| throughput(sockets, 3 * SECOND / 2));
        bed.json("traffic --seconds 1")
    });
    assert_transfer_passes(&bed, download);
    assert_eq!(report["suggestions"].as_array().map(Vec::len), Some(0), "{report:#}");
}
