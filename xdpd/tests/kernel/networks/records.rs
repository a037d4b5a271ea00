//! The morning after: who was attacked, and the record of each attack.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::thread::sleep;

use nix::sys::socket::{setsockopt, sockopt};
use nix::sys::time::TimeVal;
use xdpd_lab::attack::{Flood, customer};
use xdpd_lab::run;

use super::{destinations, router};
use crate::guard::life::receive;
use crate::guard::{SECOND, until_stopped};

const GAMES: &str = "networks.games = { prefixes = ['10.1.0.0/24'], threshold = '4000/s' }";

#[needs(host_tools, idle_cpus)]
#[test]
fn the_victim_is_named_everywhere_and_its_report_outlasts_a_restart() {
    let mut victim =
        router(&format!("webhook = 'http://127.0.0.1:8080/secret'\nhold = '3s'\n{GAMES}"));
    let listener = TcpListener::bind("127.0.0.1:8080").unwrap();
    setsockopt(&listener, sockopt::ReceiveTimeout, &TimeVal::new(20, 0)).unwrap();
    victim.daemon.ctl("attach eth0 --capacity 30mbit");
    victim.rate = 10_000;
    let reflection = Flood::aimed(|_| customer(9), Flood::reflection(1900));
    victim.during(&reflection, || {
        until_stopped(&victim, "the reflection");
        let started = receive(&listener, 200);
        assert_eq!(
            [&started["attack"]["destination"], &started["attack"]["network"]],
            ["10.1.0.9", "games"]
        );
        let metrics = victim.daemon.metrics();
        assert_eq!(metrics.sum("guard_victim network=games destination=10.1.0.9"), 1);
        assert!(metrics.sum("guard_packets_per_second interface=eth0 network=games") > 5000);
        let top = victim.daemon.ctl("top --count 1").stdout;
        assert!(top.contains("victim=10.1.0.9 network=games"), "{top}");
        let [inside, outside] = ["10.1.0.0/24", "10.1.1.0/24"]
            .map(|dst| victim.daemon.json(&format!("traffic --seconds 1 --dst {dst}")));
        assert!(inside["samples"].as_u64() > Some(100) && outside["samples"] == 0);
    });
    victim.during(&Flood::aimed(|_| customer(9), Flood::syns(80..81)), || {
        let mut events = std::iter::repeat_with(|| receive(&listener, 200)).take(2);
        let changed =
            events.find(|event| event["text"].as_str().unwrap().contains("SYNs at closed ports"));
        assert_eq!(changed.unwrap()["event"], "attack_changed");
        sleep(SECOND / 2);
    });
    assert!(victim.daemon.log().contains("at 10.1.0.9 in network games"));

    victim.daemon.stop();
    victim.daemon.resume();
    let file = victim.lab.dir().join("attack.pcapng");
    let report = victim.daemon.ctl(&format!("guard show 1 --pcap {}", file.display())).stdout;
    println!("{report}");
    for part in [
        "Aimed at 10.1.0.9 in network games",
        "the link is full",
        "|####",
        "reflected UDP",
        "forged at random",
        "1900 (",
        "refused: nothing here wants",
        "guard-2",
    ] {
        assert!(report.contains(part), "{part}");
    }
    let packets = run(&format!(
        "tshark -nr {} -T fields -e ip.dst -e frame.len -e udp.srcport",
        file.display()
    ));
    assert_eq!(packets.matches("10.1.0.9\t").count(), 128);
    assert!(packets.contains("10.1.0.9\t482\t1900"), "{packets}");
    let modes = ["state/attacks", "state/attacks/1"]
        .map(|name| victim.daemon.path(name))
        .into_iter()
        .chain([file]);
    assert_eq!(
        modes
            .map(|path| fs::metadata(path).unwrap().permissions().mode() & 0o777)
            .collect::<Vec<_>>(),
        [0o700, 0o600, 0o600]
    );
    let logged = |flags: &str| {
        victim.daemon.json(&format!("guard log {flags}"))["attacks"].as_array().unwrap().clone()
    };
    assert_eq!(destinations(&logged("--dst 10.1.0.0/16 --since 1h")), ["10.1.0.9"]);
    assert!(logged("--dst 10.1.0.10").is_empty());
    assert!(victim.daemon.try_ctl("guard show 2").stderr.contains("the log has no attack 2"));
    xdpd_lab::eventually("the attack is over", || victim.daemon.metrics().sum("guard_victim") == 0);
    assert!(logged("--since 1s").is_empty());
}
