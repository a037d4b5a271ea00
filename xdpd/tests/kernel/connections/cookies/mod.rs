//! SYN cookies from XDP, with real clients and listeners.

mod return_paths;

use std::io::{Read, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;

use nix::sys::socket::{setsockopt, sockopt};
use xdpd_lab::frame::{Packet, SYN, TCP};
use xdpd_lab::{Namespace, Peer, Program, eventually, kernel_counter, pin_to_cpu, run, scaled};

use crate::connections::network::{DENY, assert_delivers, sysctl};
use crate::support::testbed::{MODES, TIMEOUT, Testbed, transfer};

pub const WEB: &str =
    "[[rules]]\nname = 'web'\nproto = 'tcp'\ndport = 80\nsyncookies = true\naction = 'pass'\n";

fn syn(peer: &Peer) -> Packet {
    Packet { proto: TCP, flags: SYN, payload: Vec::new(), ..peer.udp(80) }
}

/// Connects until XDP, not the kernel, sends the SYN-ACK. Returns the client's and the server's
/// socket. XDP sends cookies only after the kernel has sent one, so this needs `tcp_syncookies = 2`
/// and a few tries.
pub fn connect_by_cookie(
    client: &Namespace,
    listener: &TcpListener,
    address: IpAddr,
) -> [TcpStream; 2] {
    let (server, mut ends) =
        (SocketAddr::new(address, listener.local_addr().unwrap().port()), None);
    eventually("XDP answers a client", || {
        let kernels_own = kernel_counter("TcpExtSyncookiesSent");
        let near = client.inside(|| TcpStream::connect_timeout(&server, TIMEOUT)).unwrap();
        let far = listener.accept().unwrap().0;
        ends = (kernel_counter("TcpExtSyncookiesSent") == kernels_own).then_some([near, far]);
        ends.is_some()
    });
    ends.unwrap()
}

/// Sends spoofed SYNs at least until `work` returns. Returns how many were sent.
fn under_a_flood(bed: &Testbed, work: impl FnOnce()) -> u64 {
    let (peer, is_done) = (&bed.peers[0], &AtomicBool::new(false));
    run(&format!("ip route add 100.0.0.0/8 via {}", peer.address(2)));
    let from = |number: u32| {
        Packet { src: Ipv4Addr::from(100 << 24 | number).into(), ..syn(peer) }.bytes()
    };
    let frames: Vec<_> = (0..scaled(200_000, 5000)).map(from).collect();
    let (wire, mut sent) = (bed.wire(), 0);
    thread::scope(|scope| {
        let more = frames.iter().cycle().take(200_000_000).take_while(|_| !is_done.load(SeqCst));
        let flood = frames.iter().chain(more);
        scope.spawn(|| wire.send(flood.inspect(|_| sent += 1)));
        eventually("cookies are sent", || bed.metrics().sum("syncookies_sent_total") > 0);
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        is_done.store(true, SeqCst);
        outcome.unwrap();
    });
    sent
}

#[needs(idle_cpus)]
#[test]
fn real_clients_connect_at_their_first_syn_under_a_flood() {
    let steered = format!("[pools.far]\ncpus = '0'\n{DENY}{}", WEB.replace("'pass'", "'cpu:far'"));
    for config in [format!("{DENY}{WEB}"), steered] {
        let bed = Testbed::confined(1, &config);
        if config.contains("cpu:far") {
            // Otherwise SYNs pile up in the pool's queue before the listener's queue has filled.
            bed.daemon.prioritize_pool_thread(0);
        }
        let (peer, listener) = (&bed.peers[0], TcpListener::bind("0.0.0.0:80").unwrap());
        let (address, clients) = (IpAddr::from(peer.address(1)), scaled(500, 20));
        transfer(&peer.namespace, &listener, address, 10_000);
        bed.expect("syncookies_sent_total", 0);

        // From another CPU, the flood would overrun the veth's one ring, as it would a full link.
        pin_to_cpu(0);
        let mut repeated = 0;
        let sent = under_a_flood(&bed, || {
            repeated = peer.namespace.inside(|| {
                for _ in 0..clients {
                    let mut near =
                        TcpStream::connect_timeout(&SocketAddr::new(address, 80), TIMEOUT).unwrap();
                    // A first request of several segments.
                    near.write_all(&[5; 6000]).unwrap();
                    let (mut far, mut request) = (listener.accept().unwrap().0, [0; 6000]);
                    far.set_read_timeout(Some(TIMEOUT)).unwrap();
                    far.read_exact(&mut request).unwrap();
                    assert_eq!(request, [5; 6000]);
                    assert_delivers(&far, &near);
                }
                kernel_counter("TcpExtTCPSynRetrans")
            });
            transfer(&peer.namespace, &listener, address, scaled(100_000_000, 300_000));
        });
        let metrics = bed.metrics();
        // Each real client also got a cookie, so subtract those.
        let stopped = metrics.sum("syncookies_sent_total") + metrics.sum("dropped_packets_total");
        let reached = sent.saturating_sub(stopped - clients - 1);
        println!(
            "{repeated} of {clients} clients repeated their SYN; {reached} of {sent} SYNs reached the stack"
        );
        assert!(kernel_counter("TcpExtSyncookiesRecv") >= clients * 9 / 10);
        assert!(repeated * 100 <= clients && reached * scaled(100, 5) <= sent);
    }
}

/// The TCP options of the only established connection, as `ss` reports them.
fn options() -> String {
    run("ss -Htino state established")
        .split_whitespace()
        .filter(|word| word.starts_with("wscale:") || ["ts", "sack"].contains(word))
        .collect::<Vec<_>>()
        .join(" ")
}

#[test]
fn options_are_offered_only_where_they_will_be_right() {
    let bed = Testbed::confined(1, &format!("{DENY}{WEB}"));
    let (peer, listener) = (&bed.peers[0], TcpListener::bind("[::]:80").unwrap());
    peer.enable_ipv6();
    sysctl("ipv4/tcp_syncookies", "2");
    peer.namespace.inside(|| sysctl("ipv4/tcp_rmem", "4096 65536 300000"));
    let agreed = |address: IpAddr| {
        let [near, far] = connect_by_cookie(&peer.namespace, &listener, address);
        assert_delivers(&near, &far);
        assert_delivers(&far, &near);
        let (of_client, of_server) = (peer.namespace.inside(options), options());
        // `ss` lists the remote window scale first, so swap the client's two values to compare
        // them.
        let mirrored = of_client.split_once("wscale:").map(|(start, scales)| {
            let (theirs, own) = scales.split_once(',').unwrap();
            format!("{start}wscale:{own},{theirs}")
        });
        (mirrored.unwrap_or(of_client) == of_server).then_some(of_server)
    };
    let advice = || {
        let findings =
            serde_json::from_str::<serde_json::Value>(&bed.try_ctl("-o json doctor").stdout)
                .unwrap()["findings"]
                .clone();
        findings
            .as_array()
            .unwrap()
            .iter()
            .find(|finding| finding["check"] == "syncookie-options")
            .unwrap()["fix"]
            .to_string()
    };
    let addresses = [peer.address(1).into(), peer.address6(1).into()];
    assert_eq!(addresses.map(agreed), [Some(String::new()), Some(String::new())]);
    bed.expect("syncookies_sent_total", 2);
    assert!(advice().contains("sysctl net.ipv4.tcp_timestamps=2"));

    let until = |wanted: fn(&str) -> bool| {
        eventually("the options are as they should be", || {
            agreed(addresses[0]).is_some_and(|options| wanted(&options))
        })
    };
    sysctl("ipv4/tcp_timestamps", "2");
    until(|options| options.starts_with("ts sack wscale:"));
    assert_eq!(advice(), "\"\"");
    for address in addresses.repeat(5) {
        assert!(agreed(address).unwrap().starts_with("ts sack wscale:"));
    }
    transfer(&peer.namespace, &listener, addresses[1], scaled(100_000_000, 300_000));
    sysctl("ipv4/tcp_rmem", "4096 131072 1000000000");
    until(|options| options.ends_with(",14"));
    setsockopt(&listener, sockopt::RcvBuf, &100_000).unwrap();
    assert_eq!(agreed(addresses[0]).unwrap(), "ts sack");
    bed.expect("dropped_packets_total", 0);
}

#[test]
fn a_cookie_needs_a_listener_that_the_kernel_has_answered_for_on_that_vlan() {
    for mode in MODES {
        let bed = Testbed::confined(1, &format!("[interfaces.eth0]\nmode = '{mode}'\n{WEB}"));
        let peer = &bed.peers[0];
        sysctl("ipv4/tcp_syncookies", "2");
        let listener = TcpListener::bind("[::]:80").unwrap();
        assert!(bed.passes(&syn(peer)));
        let [near, far] = connect_by_cookie(&peer.namespace, &listener, peer.address(1).into());
        assert_delivers(&near, &far);
        assert!(bed.passes(&Packet { tags: vec![(0x8100, 7)], ..syn(peer) }));
        drop(listener);
        assert!(bed.passes(&syn(peer)));
        bed.expect("syncookies_sent_total interface=eth0", 1);
    }
}

#[test]
fn with_continue_only_what_the_later_rules_admit_gets_a_cookie() {
    let others = "[[rules]]\nname = 'closed'\nsport = 999\naction = 'drop'\n";
    let config = format!("[interfaces.eth0]\n{}{others}", WEB.replace("'pass'", "'continue'"));
    let bed = Testbed::new(1, &config);
    let (peer, listener) = (&bed.peers[0], TcpListener::bind("[::]:80").unwrap());
    let program = bed.program("eth0");
    sysctl("ipv4/tcp_syncookies", "2");
    connect_by_cookie(&peer.namespace, &listener, peer.address(1).into());
    assert_eq!(program.verdict(&Packet { sport: 999, ..syn(peer) }.bytes()), Program::DROP);
    bed.expect("syncookies_sent_total", 1);
}
