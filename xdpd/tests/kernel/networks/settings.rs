//! `[guard.networks]`, and the settings of an interface.

use std::thread::sleep;

use xdpd_lab::attack::{Flood, Forwarding, UDP_PORT, Victim, customer};
use xdpd_lab::eventually;

use super::destinations;
use crate::guard::checks::measures;
use crate::guard::{SECOND, stops};
use crate::support::testbed::Testbed;

#[test]
fn networks_come_from_the_file_and_the_api_and_survive_export_and_restart() {
    let mut bed = Testbed::new(1, "interfaces.eth0.capacity = '10gbit'\nsets.vip.entries = ['192.0.2.9']
        [guard.networks.games]\nprefixes = ['203.0.113.0/25', '2001:db8:c::/48']\nthreshold = ['5000/s', '50mbit']");
    bed.ctl("guard network set games --mode report");
    bed.ctl("guard network set vip --prefixes @vip --capacity 500mbit");
    for (line, cause) in [
        ("set new --mode off", "it has no prefixes"),
        ("set new --prefixes 203.0.113.0/25", "network games has 203.0.113.0/25 too"),
        ("set new --prefixes @nothing", "there is no set nothing"),
        ("set vip --threshold fast", "threshold"),
    ] {
        let refusal = bed.try_ctl(&format!("guard network {line}")).stderr;
        assert!(refusal.contains(cause), "{line}: {refusal}");
    }
    assert!(bed.try_ctl("attach eth0 --capacity 100/s").stderr.contains("not a rate in bits"));
    let before = bed.json("guard status");
    assert_eq!(before["networks"]["games"]["threshold"], "5000/s,50mbit");
    assert_eq!(
        [&before["networks"]["games"]["mode"], &before["networks"]["vip"]["mode"]],
        ["report", "off"]
    );
    assert_eq!(before["interfaces"][0]["capacity_bits_per_second"], 10_000_000_000_u64);

    bed.daemon.stop();
    bed.daemon.resume();
    let exported = bed.ctl("export").stdout;
    bed.ctl("reset");
    assert!(bed.try_ctl("guard network del games").stderr.contains("remove it there"));
    bed.reload(exported.split_once("version = 1").unwrap().1);
    assert_eq!(bed.json("guard status")["networks"], before["networks"]);
}

#[needs(host_tools, idle_cpus)]
#[test]
fn each_network_has_its_own_mode_and_capacity() {
    let mut victim = Victim::behind(
        Forwarding::Kernel,
        "threshold = '4000/s'
        networks.paying = { prefixes = '10.1.0.0/24', mode = 'enforce' }
        networks.opted-out = { prefixes = ['10.1.0.64/26'], mode = 'off' }
        networks.trial = { prefixes = ['10.1.1.0/24'], mode = 'report' }
        networks.tiny = { prefixes = ['10.1.2.0/24'], mode = 'enforce', capacity = '1000/s' }",
    );
    victim.rate = 10_000;
    sleep(SECOND);
    let syns = |numbers: std::ops::Range<u16>| {
        Flood::aimed(|random| customer(random.u16(numbers.clone())), Flood::syns(80..81))
    };
    let passing =
        |flood: &Flood| victim.during(flood, || (sleep(SECOND), victim.residue(SECOND / 2)).1);
    let (whole, opted_out) = (passing(&syns(0..256)), passing(&syns(64..128)));
    assert!((0.2..0.3).contains(&whole) && opted_out > 0.95, "{whole} {opted_out}");
    assert!(passing(&syns(300..301)) > 0.95 && passing(&syns(900..901)) > 0.95);
    let at_capacity = passing(&Flood::aimed(|_| customer(600), Flood::requests(UDP_PORT)));
    assert!((0.08..0.13).contains(&at_capacity), "{at_capacity}");
    let attacks = victim.attacks();
    assert_eq!(destinations(&attacks), ["10.1.0.0/24", "10.1.1.44", "10.1.2.88"]);
    assert_eq!([0, 1].map(|number| attacks[number]["enforced"] == true), [true, false]);
    assert_eq!(measures(&attacks[2..]), ["shed"]);

    victim.daemon.ctl("guard network set trial --mode enforce");
    stops(&victim, "the flood that was only reported", &syns(300..301));
    victim.daemon.ctl("attach eth0 --guard false");
    eventually("its attacks are over", || {
        victim.attacks().iter().all(|attack| attack["ended_at"].is_string())
    });
    assert!(passing(&syns(0..64)) > 0.95);
}
