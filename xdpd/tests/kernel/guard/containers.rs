//! A host that forwards and has a NAT table, as with Docker. A port without a socket may be in use.

use std::net::UdpSocket;
use std::thread::sleep;
use std::time::{Duration, Instant};

use xdpd_lab::attack::{
    Behavior, CrowdPlan, Errand, Family, Flood, REACTION, TCP_PORT, TcpService, UDP_PORT,
    UdpService, Victim, real_addresses,
};
use xdpd_lab::frame::Packet;
use xdpd_lab::{Lab, Peer, within};

use super::checks::{
    assert_at_least, assert_no_attack, assert_rush_passes, assert_stopped, assert_undisturbed,
};
use super::{
    CLOSED_PORTS, ENFORCE, RATE, SECOND, at_closed_ports, known_crowd, real_requests,
    stay_on_one_cpu,
};
use crate::connections::network::sysctl;

/// Leads to the container's port 80, in TCP and UDP.
const PUBLISHED_PORT: u16 = 8080;
/// Leads to the host's own TCP service.
const REDIRECTED_PORT: u16 = 2222;
/// The first leads to the second.
const SYSLOG_PORTS: [u16; 2] = [514, 1514];

/// Returns a victim with default settings, and its container.
pub fn docker_host() -> (Victim, Peer) {
    let lab = Lab::enter();
    sysctl("ipv4/ip_forward", "1");
    sysctl("ipv6/conf/all/forwarding", "1");
    let container = lab.peer(1);
    container.enable_ipv6();
    container.namespace.run(&format!("ip route add default via {}", container.address(1)));
    container.namespace.run(&format!("ip route add default via {}", container.address6(1)));
    let (address, address6) = (container.address(2), container.address6(2));
    let published = format!("iifname eth0 meta l4proto {{ tcp, udp }} th dport {PUBLISHED_PORT}");
    let [syslog, syslog_target] = SYSLOG_PORTS;
    lab.load_nftables(&format!(
        "table inet nat {{
            chain in {{
                type nat hook prerouting priority dstnat
                {published} dnat ip to {address}:80
                {published} dnat ip6 to [{address6}]:80
                tcp dport {REDIRECTED_PORT} redirect to :{TCP_PORT}
                udp dport {syslog} redirect to :{syslog_target}
            }}
            chain out {{
                type nat hook postrouting priority srcnat
                ip saddr {address} oifname eth0 masquerade
            }}
        }}"
    ));
    (Victim::start_in(lab, ENFORCE), container)
}

#[needs(host_tools, idle_cpus)]
#[test]
fn udp_at_closed_ports_is_stopped_and_the_services_lose_nothing() {
    let ((mut victim, container), flood) = (docker_host(), at_closed_ports());
    let _service = container.namespace.inside(|| UdpService::start(80, Behavior::Answers));
    let [published, own] = [PUBLISHED_PORT, UDP_PORT]
        .map(|port| CrowdPlan::udp(port).only_newcomers(600).start(&victim.peer));
    sleep(SECOND);
    let start = Instant::now();
    let comparison = victim.compare(&published, &[flood.at(RATE)], REACTION);
    let at_host = own.turnout(start..Instant::now());
    println!("At the host's own service:\n{at_host}");
    assert_stopped(&comparison, &["refused"]);
    [comparison.onset, comparison.guarded.turnout, at_host].iter().for_each(assert_undisturbed);
    victim.clients.stop();
    assert_eq!(victim.clients.tally(start).failed, []);
}

#[needs(host_tools, idle_cpus)]
#[test]
fn forged_syns_at_a_published_port_are_stopped() {
    stay_on_one_cpu();
    let (victim, container) = docker_host();
    let _service = container.namespace.inside(|| TcpService::start(80));
    let crowd = known_crowd(&victim, CrowdPlan::tcp(PUBLISHED_PORT));
    let flood = Flood::generated(Flood::syns(PUBLISHED_PORT..PUBLISHED_PORT + 1));
    assert_stopped(&victim.compare(&crowd, &[flood.at(RATE)], REACTION), &["forged"]);
}

#[needs(host_tools, idle_cpus)]
#[test]
fn a_rush_at_a_published_port_passes() {
    let ((victim, container), rush) = (docker_host(), real_requests(PUBLISHED_PORT));
    let service = container.namespace.inside(|| UdpService::start(80, Behavior::Answers));
    assert_rush_passes(&victim, rush.at(RATE));
    assert_eq!(service.take_counts().len(), 4000);
}

#[needs(host_tools, idle_cpus)]
#[test]
fn clients_of_another_system_reach_a_published_port_with_or_without_a_flood_elsewhere() {
    let ((victim, container), flood) = (docker_host(), at_closed_ports());
    let _service = container.namespace.inside(|| TcpService::start(80));
    let crowd = CrowdPlan::tcp(PUBLISHED_PORT).only_newcomers(1000).start(&victim.peer);
    sleep(SECOND);
    // From now on, the clients' SYNs look like those of Windows.
    victim.peer.namespace.inside(|| {
        sysctl("ipv4/tcp_timestamps", "0");
        sysctl("ipv4/ip_default_ttl", "128");
        sysctl("ipv6/conf/wire/hop_limit", "128");
    });
    let calm = crowd.turnout(Instant::now()..Instant::now() + SECOND);
    println!("Without a flood:\n{calm}");
    assert_undisturbed(&calm);
    assert_no_attack(&victim.daemon);

    let comparison = victim.compare(&crowd, &[flood.at(RATE)], REACTION);
    assert_stopped(&comparison, &["refused"]);
    assert_undisturbed(&comparison.onset);
    assert_undisturbed(&comparison.guarded.turnout);
}

#[needs(host_tools, idle_cpus)]
#[test]
fn redirected_syslog_loses_nothing_in_a_burst_or_in_a_flood_at_other_ports() {
    const CALM_LINES: u64 = 400;
    let ((victim, _container), flood) = (docker_host(), at_closed_ports());
    let service = UdpService::start(SYSLOG_PORTS[1], Behavior::Silent);
    let assert_logged = |lines: u64| {
        let mut logged = 0;
        within(SECOND, || {
            logged += service.take_counts().values().sum::<u64>();
            logged >= lines
        });
        println!("{logged} of {lines} lines were logged");
        assert_eq!(logged, lines);
    };
    let burst = Flood::from_sources(&real_addresses(Family::V4, 20), |packet, random| {
        let payload = format!("LAB1 <14>app: request {} failed", random.u32(..)).into();
        Packet { dport: SYSLOG_PORTS[0], payload, ..packet }
    });
    assert_logged(assert_rush_passes(&victim, burst.at(RATE)));

    // These senders are new to the service, and never send a line again.
    let bind = |address| UdpSocket::bind((address, 0)).unwrap();
    let senders: Vec<_> = victim
        .peer
        .namespace
        .inside(|| real_addresses(Family::V4, 100).into_iter().map(bind).collect());
    let residue = victim.during_waves(&[flood.at(RATE)], || {
        for (number, sender) in (0..CALM_LINES).zip(senders.iter().cycle()) {
            let server = (victim.peer.address(1), SYSLOG_PORTS[0]);
            sender.send_to(&Errand::request(number), server).unwrap();
            sleep(Duration::from_millis(5));
        }
        victim.residue(SECOND / 2)
    });
    assert_logged(CALM_LINES);
    assert_at_least("% of the flood stopped", 100.0 * (1.0 - residue), 99.0);
}

#[needs(host_tools, idle_cpus)]
#[test]
fn a_quiet_redirected_port_is_reachable_during_a_syn_flood_at_random_ports() {
    stay_on_one_cpu();
    let ((victim, _container), flood) =
        (docker_host(), Flood::generated(Flood::syns(CLOSED_PORTS)));
    let comparison = victim.during_waves(&[flood.at(RATE)], || {
        sleep(REACTION);
        let crowd = CrowdPlan::tcp(REDIRECTED_PORT).only_newcomers(200).start(&victim.peer);
        victim.compare_from_now(&crowd, SECOND / 2)
    });
    assert_stopped(&comparison, &["refused"]);
}
