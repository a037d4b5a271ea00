//! The documented size limits: a policy at a limit works, and one over it is refused without using
//! much memory.

use std::fs::File;
use std::process::Command;

use xdpd_lab::frame::Packet;
use xdpd_lab::{Daemon, Lab, Ran, binary};

use crate::lifecycle::state::disk::hosts;
use crate::support::testbed::Testbed;

fn lines(count: usize, line: impl Fn(usize) -> String) -> String {
    (0..count).map(|number| line(number) + "\n").collect()
}

/// Generates rules that each match a different port, and one of the first 63 sets.
fn rules(count: usize) -> String {
    lines(count, |n| {
        format!("[[rules]]\nname = 'r{n}'\nsrc = '@s{}'\ndport = {n}\naction = 'drop'", n % 63)
    })
}

/// Generates `count` sets. The built-in set `block` counts towards the limit too.
fn sets(count: usize) -> String {
    lines(count, |n| format!("sets.s{n}.entries = ['10.{n}.0.0/16', '2001:db8:{n}::/48']"))
}

#[test]
fn the_last_rule_of_a_maximal_policy_matches() {
    let bed = Testbed::new(1, &format!("interfaces.eth0 = {{}}\n{}{}", sets(63), rules(16_384)));
    let last = |source| Packet { dport: 16_383, ..Packet::default() }.from(source);
    assert!(!bed.passes(&last("10.3.0.1")) && !bed.passes(&last("2001:db8:3::1")));
    assert!(bed.passes(&last("10.4.0.1")));
    let matched: Vec<_> = bed.stats().rules.into_iter().filter(|rule| rule.packets > 0).collect();
    assert_eq!((matched.len(), &*matched[0].name, matched[0].packets), (1, "r16383", 2));
    assert_eq!(bed.scrape().matches("\nxdpd_rule_packets_total{").count(), 1000);

    bed.try_ctl("rule add more --action drop").ends(1, &["16385 rules", "16384"]);
    bed.try_ctl("set add more 192.0.2.1").ends(1, &["65 sets", "64"]);
}

mod host {
    use super::*;

    fn check_capped(daemon: &Daemon, mebibytes: u64, config: &str) -> Ran {
        daemon.configure(config);
        let mut command = Command::new("prlimit");
        command.arg(format!("--data={}", mebibytes << 20)).arg(binary("xdpd"));
        Ran::of(command.args(["--check", "--config"]).arg(daemon.path("xdpd.toml")))
    }

    #[test]
    fn a_ban_has_room_when_another_set_has_every_entry() {
        let mut bed = Testbed::new(1, "interfaces.eth0 = {}");
        bed.call(async |mut client| client.load_set(hosts("big", 1 << 24)).await.unwrap());
        bed.try_ctl("set add other 192.0.2.1").ends(1, &["16777217 entries"]);
        bed.lab.write("list", "192.0.2.1\n");
        bed.try_ctl("set load block list").ends(1, &["16777217 entries"]);
        bed.ctl("block 192.0.2.7 2001:db8::7");
        bed.expect("capacity_used resource=ban_reserve", 2);
        bed.daemon.reboot();
        bed.drops_only(&["192.0.2.7", "2001:db8::7"], &["192.0.2.1"]);
    }

    #[test]
    fn each_limit_is_refused_under_a_memory_cap() {
        let lab = Lab::enter();
        let daemon = Daemon::new(&lab, "");
        File::create(lab.dir().join("huge")).unwrap().set_len((1 << 30) + 1).unwrap();
        // Each range expands to 126 prefixes.
        let range = |n| format!("2001:db8:{:x}:{:x}::", n >> 16, n & 0xFFFF);
        lab.write(
            "many",
            lines(134_000, |n| {
                format!("{0}1-{0}ffff:ffff:ffff:fffe", range(n)).replace("::f", ":f")
            }),
        );
        for (mebibytes, config, words) in [
            (256, sets(63) + &rules(16_385), &["rules", "16384"][..]),
            (256, sets(64), &["sets", "64"]),
            (256, lines(257, |n| format!("[interfaces.eth{n}]")), &["interfaces", "256"]),
            (256, "#".repeat(16 << 20), &["16 MiB"]),
            (256, "sets.a.files = ['huge']".into(), &["1 GiB"]),
            (1024, "sets.a.files = ['many']".into(), &["entries", "16777216"]),
            // As many rules as a config has room for.
            (512, sets(63) + &rules(230_000), &["rules", "16384"]),
        ] {
            check_capped(&daemon, mebibytes, &config).ends(1, words);
        }
    }
}
