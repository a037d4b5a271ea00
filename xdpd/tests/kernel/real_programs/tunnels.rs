//! Uploads through wireguard-go and the kernel's VXLAN. A tunnel that gets busy is no attack.

use std::io::{self, Write};
use std::net::{IpAddr, Shutdown, TcpListener};
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use nix::mount::{MsFlags, mount};
use xdpd_lab::{Background, Ran, eventually, kernel_counter, run, scaled};

use super::harness::clients::{connect_from, mbit_per_second, three_tries};
use super::harness::debian;
use super::harness::site::{LOW_THRESHOLD, OFF_THEN_ON, Site, THRESHOLD_MBIT};

/// The two ends of a connection inside a tunnel: the client's address, and the host's.
type Pair = [[u8; 4]; 2];

const FIRST_PAIR: Pair = [[192, 168, 1, 2], [192, 168, 1, 1]];
const SECOND_PAIR: Pair = [[192, 168, 2, 2], [192, 168, 2, 1]];

/// Sends blocks to the host for `duration`, with a pause after each. Checks that all of them
/// arrive, and returns the rate in Mbit/s.
fn send_blocks(site: &Site, pair: Pair, size: usize, pause: Duration, duration: Duration) -> f64 {
    let [client, host] = pair.map(IpAddr::from);
    let listener = TcpListener::bind((host, 0)).unwrap();
    let server = listener.local_addr().unwrap();
    let mut sender = site.internet().inside(|| connect_from(client, server)).unwrap();
    let mut receiver = listener.accept().unwrap().0;
    receiver.set_read_timeout(Some(three_tries())).unwrap();
    let (block, start, mut sent) = (vec![7; size], Instant::now(), 0);
    let received = thread::scope(|scope| {
        let received = scope.spawn(|| io::copy(&mut receiver, &mut io::sink()));
        while start.elapsed() < duration {
            sender.write_all(&block).expect("the upload stalled");
            sent += size as u64;
            thread::sleep(pause);
        }
        sender.shutdown(Shutdown::Write).unwrap();
        received.join().unwrap().expect("the upload stalled")
    });
    assert_eq!(received, sent);
    mbit_per_second(received, start.elapsed())
}

/// A second of small packets, like typing in a remote shell.
fn chat(site: &Site, pair: Pair) {
    send_blocks(site, pair, 40, Duration::from_millis(5), Duration::from_secs(1));
}

/// Uploads as fast as possible, and checks that the guard lets it be.
fn assert_upload_is_untouched(site: &Site, pair: Pair) {
    let rate = send_blocks(site, pair, 1 << 16, Duration::ZERO, Duration::from_millis(2500));
    println!("{:?}: the upload ran at {rate:.0} Mbit/s", site.guard);
    site.assert_untouched();
    // A guest's threshold is 200 packets a second, which is 2.4 Mbit/s in full packets.
    assert!(rate > scaled(THRESHOLD_MBIT, 2.4), "the upload stayed below the guard's threshold");
}

fn add_address(device: &str, address: [u8; 4]) {
    run(&format!("ip address add {}/24 dev {device}", IpAddr::from(address)));
}

#[needs(idle_cpus)]
#[test]
fn vxlan_carries_a_transfer_between_a_new_pair_of_hosts() {
    let create = |end: usize, remote: &str| {
        run(&format!("ip link add vx up type vxlan id 1 dstport 4789 remote {remote}"));
        add_address("vx", FIRST_PAIR[end]);
        add_address("vx", SECOND_PAIR[end]);
    };
    for guard in OFF_THEN_ON {
        // An emulated CPU may not reach the default threshold.
        let site = Site::start(guard, scaled("", LOW_THRESHOLD));
        site.internet().inside(|| create(0, "198.18.0.1"));
        create(1, "198.18.0.2");
        chat(&site, FIRST_PAIR);
        assert_upload_is_untouched(&site, SECOND_PAIR);
    }
}

fn wg(arguments: &str) -> String {
    let mut wg = debian::program("wireguard-tools", "usr/bin/wg");
    Ran::of(wg.args(arguments.split_whitespace())).ok().stdout.trim().to_owned()
}

/// One end of a WireGuard tunnel.
struct WireGuard {
    device: &'static str,
    public_key: String,
    _process: Background,
}

impl WireGuard {
    fn start(site: &Site, device: &'static str, address: [u8; 4]) -> Self {
        let mut command = debian::program("wireguard-go", "usr/bin/wireguard-go");
        let _process = Background::start(command.args(["--foreground", device]));
        let socket = format!("/run/wireguard/{device}.sock");
        eventually("wireguard-go listens", || Path::new(&socket).exists());
        let key = site.lab.write(device, wg("genkey"));
        wg(&format!("set {device} listen-port 51820 private-key {}", key.display()));
        add_address(device, address);
        run(&format!("ip link set {device} up"));
        Self { device, public_key: wg(&format!("show {device} public-key")), _process }
    }

    /// Starts the client's end and the host's, and makes them peers.
    fn connect(site: &Site) -> [Self; 2] {
        // wireguard-go always puts its control socket in /run, so the lab needs a /run of its own.
        mount(Some("tmpfs"), "/run", Some("tmpfs"), MsFlags::empty(), None::<&str>).unwrap();
        let client = site.internet().inside(|| Self::start(site, "client", FIRST_PAIR[0]));
        let host = Self::start(site, "host", FIRST_PAIR[1]);
        host.set_peer(&client, "allowed-ips 192.168.1.2/32");
        client.set_peer(&host, HOST_AS_PEER);
        [client, host]
    }

    fn set_peer(&self, peer: &Self, settings: &str) {
        wg(&format!("set {} peer {} {settings}", self.device, peer.public_key));
    }
}

const HOST_AS_PEER: &str = "allowed-ips 192.168.1.1/32 endpoint 198.18.0.1:51820";

#[needs(host_tools, idle_cpus)]
#[test]
fn wireguard_carries_an_upload_after_a_new_handshake() {
    for guard in OFF_THEN_ON {
        let site = Site::start(guard, "");
        let [client, host] = WireGuard::connect(&site);
        chat(&site, FIRST_PAIR);
        let first_handshake = wg("show host latest-handshakes");
        // The client forgets its session, so its next packets carry a new session number.
        client.set_peer(&host, "remove");
        client.set_peer(&host, HOST_AS_PEER);
        assert_upload_is_untouched(&site, FIRST_PAIR);
        assert_ne!(wg("show host latest-handshakes"), first_handshake);
    }
}

#[needs(host_tools, idle_cpus)]
#[test]
fn wireguard_carries_an_upload_over_a_path_that_fragments() {
    for guard in OFF_THEN_ON {
        let site = Site::start(guard, "");
        site.internet().run("ip route add 198.18.0.1 dev wire mtu lock 1280");
        let _tunnel = WireGuard::connect(&site);
        chat(&site, FIRST_PAIR);
        assert_upload_is_untouched(&site, FIRST_PAIR);
        assert!(kernel_counter("IpReasmOKs") > 10_000, "the upload was not fragmented");
    }
}
