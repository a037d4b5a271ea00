//! A cluster that is full or changes its logins, and a host that changes its name.

use nix::sched::{CloneFlags, unshare};
use nix::unistd::sethostname;
use xdpd_lab::fleet::{Cluster, Host};
use xdpd_lab::{Lab, eventually, run};

use super::{all_drop_only, all_report};

#[needs(host_tools)]
#[test]
fn bans_and_rules_can_be_lifted_while_etcd_is_at_its_quota() {
    let lab = Lab::enter();
    let cluster = Cluster::start_with(&lab, "--quota-backend-bytes 1000000");
    let mut hosts = [0, 1].map(|number| Host::start(&lab, number, ""));
    all_report(&hosts, "");
    hosts[0].ctl("block 203.0.113.1 203.0.113.2 203.0.113.3 --fleet --by jail");
    hosts[0].ctl("rule add foe --src 203.0.113.4 --action drop --fleet");
    let put = format!("put filler {}", "x".repeat(100_000));
    eventually("etcd is full", || cluster.try_ctl(&put).stderr.contains("space exceeded"));
    hosts[1].daemon.reboot();
    all_report(&hosts, "etcdctl alarm disarm");

    hosts[0].try_ctl("block 203.0.113.5 --fleet").ends(1, &["at its quota", "etcdctl defrag"]);
    for (line, address) in [
        ("unblock 203.0.113.1 --fleet", "203.0.113.1"),
        ("unblock 203.0.113.2 --fleet --by jail", "203.0.113.2"),
        ("rule del foe --fleet", "203.0.113.4"),
    ] {
        let ran = hosts[0].ctl(line);
        assert!(
            ran.stdout.starts_with("changed") && !ran.stderr.contains("catching up"),
            "{ran:?}"
        );
        assert!(!hosts[0].drops(address));
        all_drop_only(&hosts, &["203.0.113.3"], &[address]);
    }

    let deleted: serde_json::Value =
        serde_json::from_str(&cluster.ctl("del filler -w json")).unwrap();
    cluster.ctl(&format!("compact {} --physical", deleted["header"]["revision"]));
    ["defrag", "alarm disarm"].iter().for_each(|line| drop(cluster.ctl(line)));
    all_report(&hosts, "");
    hosts[1].ctl("block 203.0.113.5 --fleet");
    all_drop_only(&hosts, &["203.0.113.3", "203.0.113.5"], &[]);
}

#[needs(host_tools)]
#[test]
fn a_user_connects_with_authentication_off_and_outlasts_changes_to_it() {
    let lab = Lab::enter();
    // A JWT contains the revision of etcd's users and roles, so etcd refuses it once they change.
    let key = lab.dir().join("jwt.key");
    run(&format!("openssl genrsa -traditional -out {} 2048", key.display()));
    run(&format!("openssl rsa -in {0} -pubout -out {0}.pub", key.display()));
    let tokens = "--auth-token jwt,priv-key=jwt.key,pub-key=jwt.key.pub,sign-method=RS256";
    let cluster = Cluster::start_with(&lab, tokens);
    lab.write("password", "hunter2");
    let hosts = [Host::start(&lab, 0, "user = 'xdpd'\npassword_file = '../password'")];
    all_report(&hosts, "");
    hosts[0].ctl("block 203.0.113.1 --fleet");

    for user in ["root", "xdpd"] {
        cluster.ctl(&format!("user add {user}:hunter2"));
        cluster.ctl(&format!("user grant-role {user} root"));
    }
    cluster.ctl("auth enable");
    eventually("it has logged in", || hosts[0].try_ctl("block 203.0.113.2 --fleet").status == 0);
    for number in 3..6 {
        cluster.ctl(&format!("role add r{number}"));
        hosts[0].ctl(&format!("block 203.0.113.{number} --fleet"));
    }
    assert_eq!(hosts[0].entries("block"), 5);
}

#[needs(host_tools)]
#[test]
fn a_host_reports_under_the_name_that_it_has_now() {
    let lab = Lab::enter();
    unshare(CloneFlags::CLONE_NEWUTS).unwrap();
    sethostname("localhost").unwrap();
    let (cluster, host) = (Cluster::start(&lab), Host::start(&lab, 0, ""));
    host.reload(&host.fleet.replace("name = 'edge-0'", ""));
    let has_reported = |name: &str| !cluster.ctl(&format!("get /xdpd/hosts/{name}")).is_empty();
    eventually("it has reported", || has_reported("localhost"));
    sethostname("web1").unwrap();
    eventually("it has reported again", || has_reported("web1"));

    // With `ProtectHostname`, the service would never see the new name.
    let unit = include_str!("../../../../../deploy/systemd/xdpd.service");
    assert!(!unit.lines().any(|line| line.starts_with("ProtectHostname=")));
}
