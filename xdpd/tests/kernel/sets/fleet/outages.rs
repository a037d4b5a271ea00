//! Outages of a host, of one etcd member, and of the whole cluster.

use nix::sys::signal::Signal;
use xdpd_lab::{Lab, eventually, fleet, run};

use super::{all_drop_only, all_report};

#[needs(host_tools, little_cpu)]
#[test]
fn a_host_that_was_down_or_cut_off_catches_up_after_a_compaction() {
    let lab = Lab::enter();
    let (cluster, mut hosts) = fleet::start(&lab, [""; 3]);
    hosts[0].ctl("block 203.0.113.1 203.0.113.2 --fleet");
    all_drop_only(&hosts, &["203.0.113.1", "203.0.113.2"], &[]);
    hosts[1].daemon.kill();
    run("ip link set eth2 down");
    all_report(&hosts[2..], "fleet: not connected");
    hosts[0].ctl("unblock 203.0.113.1 --fleet");
    hosts[0].ctl("block 203.0.113.3 --fleet");
    hosts[0].ctl("rule add foe --src 203.0.113.4 --action drop --fleet");
    cluster.ctl(&format!("compact {} --physical", hosts[0].json("fleet status")["revision"]));
    let offline = || hosts[0].ctl("fleet status").stdout.matches("offline").count();
    eventually("both show as offline", || offline() == 2);

    hosts[1].daemon.resume();
    run("ip link set eth2 up");
    all_drop_only(&hosts, &["203.0.113.2", "203.0.113.3", "203.0.113.4"], &["203.0.113.1"]);
    all_report(&hosts, "");
}

#[needs(host_tools, little_cpu)]
#[test]
fn losing_any_one_member_changes_nothing() {
    let lab = Lab::enter();
    let (mut cluster, hosts) = fleet::start(&lab, [""; 3]);
    // The first three rounds kill each member in turn, so one of them hits the leader. The last
    // round suspends a member instead.
    for (round, member) in [0, 1, 2, 0].into_iter().enumerate() {
        match round {
            3 => cluster.members[member].as_ref().unwrap().signal(Signal::SIGSTOP),
            _ => cluster.members[member] = None,
        }
        for host in &hosts {
            let address = format!("203.0.{round}.{}", host.peer.number);
            host.ctl(&format!("block {address} --fleet"));
            all_drop_only(&hosts, &[&address], &[]);
        }
        if round < 3 {
            cluster.resume();
        }
    }
    all_report(&hosts, "");
}

#[needs(host_tools, little_cpu)]
#[test]
fn hosts_outlast_their_cluster_and_one_that_comes_back_empty_lifts_nothing() {
    let lab = Lab::enter();
    let (mut cluster, mut hosts) = fleet::start(&lab, [""; 3]);
    let shared = ["203.0.113.1", "203.0.113.2"];
    hosts[0].ctl("block 203.0.113.1 --fleet --ttl 1h --reason scan");
    hosts[0].ctl("rule add foe --src 203.0.113.2 --action drop --fleet");
    all_drop_only(&hosts, &shared, &[]);
    hosts[0].try_ctl("fleet restore").ends(1, &["nothing that its cluster lacks"]);
    cluster.wipe();
    hosts[1].daemon.reboot();
    assert!(shared.iter().all(|source| hosts[1].drops(source)));
    all_report(&hosts, "fleet: not connected");
    assert_eq!(hosts[1].metrics().0["xdpd_fleet_connected"], 0);
    hosts[1].try_ctl("block 198.51.100.1 --fleet").ends(1, &["cannot be reached"]);
    hosts[1].ctl("block 198.51.100.1");
    assert!(hosts[1].drops("198.51.100.1"));

    cluster.resume();
    all_report(&hosts, "the cluster has lost records");
    hosts[2].ctl("block 203.0.113.3 --fleet");
    hosts[0].ctl("block 203.0.113.1 --fleet --by jail --ttl 1m");
    hosts[0].ctl("unblock 203.0.113.1 --fleet --by jail");
    hosts[0].ctl("block 203.0.113.1 --fleet --by jail --ttl 1m");
    hosts[2].daemon.reboot();
    all_report(&hosts, "the cluster has lost records");
    all_drop_only(&hosts, &[shared[0], shared[1], "203.0.113.3"], &[]);
    hosts[2].ctl("fleet restore");
    hosts[0].ctl("unblock 203.0.113.1 --fleet --by jail");
    all_report(&hosts, "");
    let kept = &hosts[0].json("why 203.0.113.1")["holdings"][0];
    assert!(
        kept["reason"] == "by operator on edge-0: scan" && kept["expires_at"].is_string(),
        "{kept}"
    );
    hosts[0].ctl("unblock 203.0.113.1 --fleet");
    all_drop_only(&hosts, &["203.0.113.2", "203.0.113.3"], &["203.0.113.1"]);

    // The same goes for records that are deleted while the hosts are watching.
    cluster.ctl("del --prefix /xdpd");
    all_report(&hosts, "the cluster has lost records");
    all_drop_only(&hosts, &["203.0.113.2", "203.0.113.3"], &[]);
    hosts[1].ctl("fleet forget");
    all_drop_only(&hosts, &[], &["203.0.113.2", "203.0.113.3"]);
    all_report(&hosts, "");
    let current = || hosts[0].ctl("fleet status").stdout.matches("current").count();
    eventually("all show as online again", || current() == 3);
}

#[needs(host_tools, little_cpu)]
#[test]
fn a_cluster_from_an_old_backup_lifts_nothing_either() {
    let lab = Lab::enter();
    let (mut cluster, hosts) = fleet::start(&lab, [""; 3]);
    let copy = |from: &str, to: &str| {
        (0..3).for_each(|member| {
            drop(run(&format!(
                "cp -a {0}/m{member}.{from} {0}/m{member}.{to}",
                lab.dir().display()
            )))
        })
    };
    cluster.stop();
    copy("etcd", "backup");
    cluster.resume();
    all_report(&hosts, "");
    hosts[0].ctl("block 203.0.113.1 --fleet");
    all_drop_only(&hosts, &["203.0.113.1"], &[]);
    cluster.wipe();
    copy("backup", "etcd");
    cluster.resume();
    all_report(&hosts, "the cluster has lost records");
    all_drop_only(&hosts, &["203.0.113.1"], &[]);
}
