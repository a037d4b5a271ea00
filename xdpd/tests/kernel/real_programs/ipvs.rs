//! IPVS with direct routing. The director passes each packet to the server unchanged, and the
//! server answers through the router. So the director sees no answers, and the server gets its
//! requests from a MAC address that cannot take answers.
//!
//! These tests lower the threshold, since an emulated CPU cannot reach the default.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddrV4, TcpListener};
use std::ops::Range;
use std::thread;
use std::time::{Duration, Instant};

use xdpd_lab::{Namespace, Wire, kernel_counter, run};

use super::harness::clients::{client_address, connect_from, crowd, three_tries};
use super::harness::flood::{Flood, linux_syn};
use super::harness::site::{Guard, LOW_THRESHOLD, OFF_THEN_ON, Site};

const SERVICE: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(198, 18, 9, 1), 80);
const HOST: &str = "198.18.0.1";
const NEIGHBOR: &str = "198.18.0.3";
const NEIGHBOR_MAC: [u8; 6] = [2, 0, 0, 0, 0, 3];

/// Turns the router's link into a switch called `lan`, and adds a second machine to it.
fn add_neighbor(site: &Site) -> Namespace {
    let neighbor = Namespace::create();
    site.internet().inside(|| {
        run("ip link add lan address 02:00:00:00:00:02 up type bridge");
        run(&format!(
            "ip link add port up master lan type veth \
             peer name eth0 address 02:00:00:00:00:03 netns {}",
            neighbor.path()
        ));
        run("ip address flush dev wire");
        run("ip link set wire master lan");
        run("ip address add 198.18.0.2/24 dev lan");
    });
    neighbor.inside(|| {
        run(&format!("ip address add {NEIGHBOR}/24 dev eth0"));
        run("ip link set eth0 up");
        run("ip route add default via 198.18.0.2");
    });
    neighbor
}

/// Sets up the service. Each machine comes with its address. Returns the server's listener.
fn balance(site: &Site, director: (&Namespace, &str), server: (&Namespace, &str)) -> TcpListener {
    for machine in [director.0, server.0] {
        machine.run(&format!("ip address add {}/32 dev lo", SERVICE.ip()));
    }
    director.0.run(&format!("ipvsadm --add-service --tcp-service {SERVICE} --scheduler rr"));
    director.0.run(&format!(
        "ipvsadm --add-server --tcp-service {SERVICE} --real-server {} --gatewaying",
        server.1
    ));
    site.internet().run(&format!("ip route add {} via {}", SERVICE.ip(), director.1));
    server.0.inside(|| TcpListener::bind(SERVICE)).unwrap()
}

/// Reads `size` bytes from each of `count` clients, and confirms them with one byte.
fn serve(listener: TcpListener, count: usize, size: usize) {
    thread::spawn(move || {
        for mut stream in listener.incoming().take(count).flatten() {
            thread::spawn(move || {
                stream.set_read_timeout(Some(three_tries()))?;
                stream.read_exact(&mut vec![0; size])?;
                stream.write_all(b"!")
            });
        }
    });
}

/// Has each client upload `size` bytes, and checks that the server confirms them.
fn assert_served(site: &Site, clients: Range<usize>, size: usize) {
    let upload = |number| -> io::Result<()> {
        let mut stream = connect_from(client_address(number), SERVICE.into())?;
        stream.write_all(&vec![7; size])?;
        stream.read_exact(&mut [0])
    };
    let uploads = site.internet().inside(|| crowd(clients, Duration::from_secs(4), upload));
    let failures: Vec<_> = uploads.iter().filter_map(|upload| upload.as_ref().err()).collect();
    println!("{:?}: {} of {} clients failed", site.guard, failures.len(), uploads.len());
    assert!(failures.is_empty(), "{failures:?}");
}

#[needs(guest)]
#[test]
fn a_busy_director_loses_nothing() {
    const CLIENTS: usize = 300;
    const SIZE: usize = 20_000;
    for guard in OFF_THEN_ON {
        let site = Site::start(guard, LOW_THRESHOLD);
        let server = add_neighbor(&site);
        serve(balance(&site, (&Namespace::current(), HOST), (&server, NEIGHBOR)), CLIENTS, SIZE);
        let (start, before) = (Instant::now(), site.metrics().sum("packets_total"));
        assert_served(&site, 0..CLIENTS, SIZE);
        let packets = site.metrics().sum("packets_total") - before;
        let rate = packets as f64 / start.elapsed().as_secs_f64();
        println!("{guard:?}: the director got {rate:.0} packets a second");
        site.assert_untouched();
        assert!(rate > 200.0, "the clients stayed below the guard's threshold");
    }
}

#[needs(guest)]
#[test]
fn a_server_behind_a_director_serves_new_clients_in_a_syn_flood() {
    const CLIENTS: usize = 10;
    const SIZE: usize = 2000;
    let syn_to_director = |source| [&NEIGHBOR_MAC, &linux_syn(source, SERVICE)[6..]].concat();
    for guard in OFF_THEN_ON {
        let site = Site::start(guard, LOW_THRESHOLD);
        let director = add_neighbor(&site);
        let listener = balance(&site, (&director, NEIGHBOR), (&Namespace::current(), HOST));
        serve(listener, 2 * CLIENTS, SIZE);
        assert_served(&site, 0..CLIENTS, SIZE);

        let lan = site.internet().inside(|| Wire::open("lan"));
        let new_clients = || assert_served(&site, CLIENTS..2 * CLIENTS, SIZE);
        Flood::on_wire(&site, &lan, syn_to_director, new_clients);
        match guard {
            Guard::Off => assert!(kernel_counter("TcpExtSyncookiesSent") > 0, "no flood arrived"),
            Guard::Enforce => site.assert_attack("198.18.9.1", "forged"),
        }
    }
}

#[needs(guest)]
#[test]
fn a_director_stops_a_syn_flood_though_it_sees_no_answers() {
    const CLIENTS: usize = 10;
    const SIZE: usize = 20_000;
    let site = Site::start(Guard::Enforce, LOW_THRESHOLD);
    let server = add_neighbor(&site);
    serve(balance(&site, (&Namespace::current(), HOST), (&server, NEIGHBOR)), 2 * CLIENTS, SIZE);
    assert_served(&site, 0..CLIENTS, SIZE);
    let services = site.ctl("guard services").stdout;
    assert!(services.contains("unseen"), "{services}");

    let lan = site.internet().inside(|| Wire::open("lan"));
    let new_clients = || assert_served(&site, CLIENTS..2 * CLIENTS, SIZE);
    let (flood, ()) = Flood::on_wire(&site, &lan, |source| linux_syn(source, SERVICE), new_clients);
    flood.assert_stopped_only_by(Guard::Enforce);
    site.assert_attack("198.18.9.1", "forged");
}
