//! Which entries and rules the fleet shares, and which stay local to a host.

use std::fs::File;
use std::net::Ipv4Addr;

use xdpd_lab::fleet::{self, Cluster, Host};
use xdpd_lab::{Lab, Ran, eventually};

use super::{all_drop_only, all_report};
use crate::api::access::certificates;
use crate::sets::holders::holdings;
use crate::support::probe::problems;
use crate::support::testbed::Testbed;

#[needs(host_tools)]
#[test]
fn entries_are_shared_under_their_holders_and_local_exclude_wins() {
    let lab = Lab::enter();
    let (cluster, hosts) = fleet::start(&lab, ["", "", "[sets.block]\nexclude = ['203.0.113.2']"]);
    hosts[1].ctl("rule add pending --dport 1 --action drop --confirm 1h");
    hosts[0].ctl(
        "block 203.0.113.1 203.0.113.2 2001:db8::/32 --fleet --by sshd --ttl 1w --reason guessing",
    );
    assert!(hosts[0].drops("203.0.113.1"));
    all_drop_only(&hosts[..2], &["203.0.113.1", "203.0.113.2", "2001:db8::1"], &[]);
    all_drop_only(&hosts[2..], &["203.0.113.1"], &["203.0.113.2"]);
    for undoing in ["rollback", "reset"] {
        hosts[1].ctl(undoing);
    }
    hosts[1].try_ctl("unblock 203.0.113.1").ends(1, &["--fleet"]);
    let why = holdings(&hosts[1].json("why 203.0.113.1")["holdings"]);
    assert_eq!(why, ["block 203.0.113.1 fleet by sshd on edge-0: guessing"]);

    assert_eq!(hosts[1].ctl("block 203.0.113.1 --fleet --by sshd --ttl 1s").stdout, "unchanged\n");
    hosts[1].ctl("block 203.0.113.1 203.0.113.3 --fleet --by web --ttl 2s");
    hosts[2].ctl("unblock 203.0.113.1 --fleet --by web").ends(0, &["still in set block"]);
    all_drop_only(&hosts, &["203.0.113.1"], &["203.0.113.3"]);
    hosts[2].ctl("unblock 203.0.113.1 2001:db8::/32 --fleet");
    all_drop_only(&hosts, &[], &["203.0.113.1", "2001:db8::1"]);
    let record = cluster.ctl("get /xdpd/policy/entries/block/203.0.113.2@sshd -w fields");
    assert!(record.contains(r#"{\"version\":1,"#) && !record.contains("\"Lease\" : 0"), "{record}");

    eventually("all enforce the latest revision", || {
        let status = hosts[0].json("fleet status");
        let is_current = |report: &&serde_json::Value| {
            report["online"] == true && report["revision"] == status["revision"]
        };
        status["hosts"].as_array().unwrap().iter().filter(is_current).count() == 3
            && hosts[2].metrics().sum("fleet_revision") == status["revision"]
    });
    hosts[0].try_ctl("block 203.0.113.9 --fleet --confirm 1m").ends(1, &["--ttl"]);
    hosts[0].reload("[interfaces.wire]");
    assert_eq!(hosts.each_ref().map(|host| host.entries("block")), [0, 1, 1]);
}

#[needs(host_tools)]
#[test]
fn rules_keep_their_place_and_a_record_that_does_not_fit_stops_nothing_else() {
    let lab = Lab::enter();
    let own = "[pools.fast]\ncpus = '0'\n[[rules]]\nname = 'own'\ndport = 7\naction = 'drop'";
    let (cluster, hosts) = fleet::start(&lab, [own, "[sets.block]\nmin_prefix4 = 16", ""]);
    let rules = |host: &Host| {
        let listing = host.json("rule list");
        let name = |entry: &serde_json::Value| {
            format!(
                "{} {}",
                entry["layer"].as_str().unwrap(),
                entry["rule"]["name"].as_str().unwrap()
            )
        };
        listing["rules"].as_array().unwrap().iter().map(name).collect::<Vec<_>>()
    };
    hosts[0].ctl("rule add steer --dport 8 --action cpu:fast --fleet");
    hosts[0].ctl("rule add foes --src @foes --action drop --fleet").ends(0, &["no set foes"]);
    hosts[0].ctl("rule add local --dport 6 --action tx");
    hosts[1]
        .try_ctl("rule add foes --src @others --action drop --fleet")
        .ends(1, &["another rule named"]);
    cluster.ctl(r#"put /xdpd/policy/entries/block/192.0.2.1@next {"version":2}"#);
    cluster.ctl("put /xdpd/policy/rules/broken \u{1b}[2J");
    hosts[0].ctl("block 11.0.0.0/8 203.0.113.1 --fleet");
    all_drop_only(&hosts, &["203.0.113.1"], &[]);
    cluster.ctl(r#"put /xdpd/policy/entries/block/203.0.113.1@operator {"version":2}"#);
    hosts[2].ctl("set add foes 198.51.100.1 --fleet");
    all_drop_only(&hosts, &["203.0.113.1", "198.51.100.1"], &["192.0.2.1"]);
    assert_eq!(hosts.each_ref().map(|host| host.drops("11.0.0.1")), [true, false, true]);
    assert_eq!(rules(&hosts[0]), ["runtime local", "fleet steer", "fleet foes", "file own"]);
    assert_eq!(rules(&hosts[1]), ["fleet foes"]);
    all_report(&hosts, "it has version 2");
    all_report(&hosts, "rules/broken");
    all_report(&hosts[1..2], "11.0.0.0/8 is wider");
    let told = "edge-2: fleet: not in force here: rule steer: there is no pool fast";
    eventually("the others hear of it", || hosts[0].ctl("fleet status").stdout.contains(told));
    assert!(!hosts[0].ctl("export").stdout.contains("foes\""));

    hosts[2].try_ctl("rule del foes").ends(1, &["--fleet"]);
    hosts[2].ctl("pool set fast --cpus 0");
    assert_eq!(rules(&hosts[2]), ["fleet steer", "fleet foes"]);
    hosts[1].reload(&hosts[1].fleet);
    hosts[2].ctl("rule del foes --fleet");
    all_drop_only(&hosts, &["11.0.0.1", "203.0.113.1"], &["198.51.100.1"]);
}

#[needs(host_tools)]
#[test]
fn a_hundred_thousand_bans_arrive_whole() {
    let lab = Lab::enter();
    let (_cluster, mut hosts) = fleet::start(&lab, [""; 3]);
    hosts[2].daemon.stop();
    let list = (0..100_000).map(|number| format!("{}\n", Ipv4Addr::from((11 << 24) + number * 7)));
    let list = File::open(lab.write("list", list.collect::<String>())).unwrap();
    Ran::of(hosts[0].ctl_command("block - --fleet --ttl 1h").stdin(list)).ok();
    hosts[2].daemon.resume();
    eventually("all have all", || hosts.iter().all(|host| host.entries("block") == 100_000));
    all_drop_only(&hosts, &["11.0.0.0", "11.10.174.89"], &["11.0.0.1"]);
}

#[needs(host_tools)]
#[test]
fn only_an_admin_writes_and_etcd_may_ask_for_a_password() {
    let mut bed = Testbed::stopped(1, "");
    let cluster = Cluster::start(&bed.lab);
    std::fs::copy(bed.path("ca.pem"), bed.path("etcd-ca.pem")).unwrap();
    for line in [
        "user add root:x",
        "user grant-role root root",
        "user add xdpd:hunter2",
        "role add fleet",
        "role grant-permission fleet --prefix readwrite /ours/",
        "user grant-role xdpd fleet",
        "auth enable",
    ] {
        cluster.ctl(line);
    }
    let fleet = "[fleet]\nendpoints = 'https://127.0.0.1:2379'\nprefix = '/ours/'\nca = 'etcd-ca.pem'\n\
                 cert = 'edge.pem'\nkey = 'edge.key'\nuser = 'xdpd'\npassword_file = 'password'\n\
                 [sets.fed]\nurls = ['http://127.0.0.1/list?code=abc']";
    bed.configure(&format!("{}\n{fleet}", certificates::set_up(&bed.lab)));
    bed.lab.write("password", "wrong\n");
    bed.daemon.resume();
    eventually("the refusal shows", || problems(&bed).contains("fleet: not connected"));
    bed.lab.write("password", "hunter2\n");
    eventually("it connects", || !problems(&bed).contains("fleet"));

    let as_client = |name: &str, line: &str| {
        let tls = format!(
            "--server {} --ca ca.pem --cert {name}.pem --key {name}.key",
            certificates::SERVER
        );
        bed.try_ctl(&format!("{tls} {line}"))
    };
    for line in ["block 203.0.113.1 --fleet", "unblock 203.0.113.1 --fleet", "fleet forget"] {
        as_client("banner", line).ends(1, &["role admin"]);
    }
    as_client("reader", "fleet status").ok();
    assert!(as_client("reader", "export").ok().stdout.contains("http://127.0.0.1/REDACTED"));
    assert_eq!(bed.entries("block"), 0);
    as_client("admin", "block 203.0.113.1 --fleet --ttl 1h").ok();
    assert_eq!(bed.entries("block"), 1);
    assert!(!(bed.log() + &bed.ctl("export").stdout).contains("hunter2"));
}
