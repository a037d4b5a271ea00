//! The memory of known sources, as an operator meets it.

use std::io::Write;
use std::net::{TcpListener, TcpStream};

use xdpd_lab::attack::{CrowdPlan, Flood, UDP_PORT};
use xdpd_lab::{Daemon, Lab, Peer, Program, eventually};

use super::{ENFORCE, SECOND, known_crowd, victim};

const ONLY_KNOWN: &str = "
    [interfaces.eth0]
    [[rules]]
    name = 'strangers'
    dport = 9
    known = false
    action = 'drop'";

/// Connects from the peer, and returns both ends.
fn connect(peer: &Peer) -> (TcpStream, TcpStream) {
    let listener = TcpListener::bind((peer.address(1), 0)).unwrap();
    let address = listener.local_addr().unwrap();
    (peer.namespace.inside(|| TcpStream::connect(address)).unwrap(), listener.accept().unwrap().0)
}

/// Whether the peer is known, once `why` and the attached program agree on that.
#[track_caller]
fn is_known(daemon: &Daemon, peer: &Peer) -> bool {
    let passes = daemon.program("eth0").verdict(&peer.udp(9).bytes()) == Program::PASS;
    assert_eq!(daemon.json(&format!("why {}", peer.address(2)))["known"], passes);
    passes
}

#[test]
fn a_proved_source_outlasts_a_crash_and_a_reboot_until_it_is_forgotten() {
    let lab = Lab::enter();
    let (peer, mut daemon) = (lab.peer(0), Daemon::start(&lab, ONLY_KNOWN));
    assert!(!is_known(&daemon, &peer));
    drop(connect(&peer));
    assert!(is_known(&daemon, &peer));
    daemon.kill();
    daemon.resume();
    assert!(is_known(&daemon, &peer));
    daemon.stop();
    daemon.reboot();
    assert!(is_known(&daemon, &peer));

    let explain =
        |flag| daemon.ctl(&format!("explain --src 198.18.0.2 --proto udp --dport 9 {flag}"));
    assert!(!explain("").stdout.contains("strangers"));
    assert!(explain("--known false").stdout.contains("strangers"));
    daemon.try_ctl("guard forget 198.18.0.0/24").ends(1, &["more than one address"]);
    assert_eq!(daemon.json("guard forget 198.18.0.2")["forgotten"], 1);
    assert!(!is_known(&daemon, &peer));
    daemon.stop();
    daemon.reboot();
    assert!(!is_known(&daemon, &peer));
}

#[test]
fn whoever_is_connected_when_the_memory_starts_is_known_at_once() {
    let lab = Lab::enter();
    let (peer, daemon) = (lab.peer(0), Daemon::start(&lab, "[interfaces.eth0]"));
    let (mut client, _server) = connect(&peer);
    client.write_all(b"idle from now on").unwrap();
    daemon.reload(ONLY_KNOWN);
    assert!(is_known(&daemon, &peer));
    assert_eq!(daemon.json("guard forget --all")["forgotten"], 1);
}

#[needs(host_tools)]
#[test]
fn a_service_is_listed_with_its_clients_and_without_the_flood_as_usual() {
    let victim = victim(ENFORCE);
    let _crowd = known_crowd(&victim, CrowdPlan::udp(UDP_PORT));
    let service = || {
        let listing = victim.daemon.json("guard services");
        let mut all = listing["services"].as_array().unwrap().iter();
        all.find(|service| service["port"] == UDP_PORT && service["address"] == "198.18.0.1")
            .cloned()
    };
    let figure = |key: &str| service().unwrap()[key].as_f64().unwrap();
    let usual = figure("usual_packets_per_second");
    assert!(service().unwrap()["answers"] == true && figure("known_clients") >= 100.0);

    let junk = Flood::named("Random payloads of one length");
    victim.during(&junk, || {
        eventually("the peak shows", || figure("peak_packets_per_second") > 15_000.0);
        victim.daemon.ctl("guard set --mode report");
        let traffic = victim.daemon.json("traffic");
        assert_eq!(traffic["suggestions"][0]["flood"], true, "{traffic}");
    });
    assert!(figure("usual_packets_per_second") < 2.0 * usual);
}

#[needs(host_tools)]
#[test]
fn an_address_gets_no_more_than_its_capacity() {
    let victim = victim("mode = 'enforce'\ncapacity = '5000/s'");
    let residue = victim.during(&Flood::generated(Flood::requests(UDP_PORT)), || {
        eventually("it sheds", || victim.daemon.ctl("guard log").stdout.contains("shed above"));
        std::thread::sleep(SECOND / 2);
        victim.residue(SECOND)
    });
    assert!((0.15..0.3).contains(&residue), "{residue}");
}
