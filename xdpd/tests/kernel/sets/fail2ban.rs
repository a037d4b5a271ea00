//! The fail2ban action, with Debian's fail2ban.

use std::fs;
use std::process::Command;

use xdpd_lab::fleet::Cluster;
use xdpd_lab::{Ran, binary, eventually};

use crate::support::testbed::Testbed;
use xdpd_lab::Background;

const ACTION: &str = include_str!("../../../../deploy/fail2ban/xdpd.conf");

fn fail2ban(bed: &Testbed, program: &str, line: &str) -> Command {
    let program = binary(&format!("debian/fail2ban/usr/bin/fail2ban-{program}"));
    let mut command = Command::new("/usr/bin/python3");
    command.env("PYTHONPATH", program.parent().unwrap().join("../lib/python3/dist-packages"));
    // Without `-B`, Python would leave root-owned bytecode files in the build folder.
    command.arg("-B").arg(program).arg("-c").arg(bed.lab.dir()).args(line.split_whitespace());
    command
}

#[needs(host_tools, little_cpu)]
#[test]
fn failures_in_a_log_become_bans_that_each_jail_holds_and_lifts_by_itself() {
    let fleet =
        "endpoints = 'https://127.0.0.1:2379'\nca = 'ca.pem'\ncert = 'edge.pem'\nkey = 'edge.key'";
    let mut bed = Testbed::stopped(1, &format!("interfaces.eth0 = {{}}\n[fleet]\n{fleet}"));
    let _cluster = Cluster::start(&bed.lab);
    bed.daemon.resume();
    let (dir, xdpctl) = (bed.lab.dir().display(), binary("xdpctl").display().to_string());
    fs::create_dir(bed.path("action.d")).unwrap();
    bed.lab.write("action.d/xdpd.conf", ACTION);
    let server = format!(
        "[Definition]\nsocket = {dir}/f2b.sock\npidfile = {dir}/f2b.pid\ndbfile = None\n\
         logtarget = STDERR\nloglevel = INFO\nsyslogsocket = auto\nallowipv6 = yes\n"
    );
    bed.lab.write("fail2ban.conf", server);
    let jail = format!(
        "[DEFAULT]\nenabled = true\nbackend = polling\nlogpath = {dir}/auth.log\nusedns = no\n\
         ignoreself = false\nfilter =\nfailregex = refused <ADDR>$\ndatepattern = {{NONE}}\n\
         maxretry = 1\naction = xdpd[xdpctl={xdpctl}, socket={dir}/xdpd.sock]\n\
         [hour]\nbantime = 1h\n[lasting]\nbantime = -1\nfailregex = expelled <ADDR>$\n\
         [brief]\nbantime = 4\nfailregex = probed <ADDR>$\n\
         [week]\nbantime = 1w\nfailregex = probed <ADDR>$\n\
         action = xdpd[xdpctl={xdpctl}, socket={dir}/xdpd.sock, fleet=yes]\n"
    );
    bed.lab.write("jail.conf", jail);
    let log = bed.lab.write("auth.log", "");
    let server = Background::start(&mut fail2ban(&bed, "server", "-f start"));
    server.says("Server ready");

    let lines =
        "refused 203.0.113.9\nrefused 2001:db8::9\nexpelled 203.0.113.7\nprobed 203.0.113.6\n";
    fs::write(log, lines).unwrap();
    let ban = |address| bed.try_ctl(&format!("set test block {address}"));
    let banned = ["203.0.113.9", "2001:db8::9", "203.0.113.7"];
    eventually("all are banned", || banned.iter().all(|address| ban(address).status == 0));
    bed.drops_only(&banned, &["203.0.113.8"]);
    assert_eq!(
        banned.each_ref().map(|address| ban(address).stdout.contains("until")),
        [true, true, false]
    );

    Ran::of(&mut fail2ban(&bed, "client", "unban 203.0.113.9")).ok();
    bed.drops_only(&banned[1..], &banned[..1]);

    eventually("the brief jail has unbanned", || {
        bed.log().contains("by \"fail2ban:brief\" caller")
    });
    bed.drops_only(&["203.0.113.6"], &[]);
    let why = bed.json("why 203.0.113.6");
    let holders = ["holdings", "earlier"].map(|when| &why[when][0]["holder"]);
    assert_eq!(holders, ["fail2ban:week", "fail2ban:brief"]);
    assert_eq!(why["holdings"][0]["reason"], "failures: 1");
    assert!(why["holdings"][1]["reason"].as_str().unwrap().starts_with("by fail2ban:week@"));
    Ran::of(&mut fail2ban(&bed, "client", "stop")).ok();
    assert_eq!(bed.entries("block"), 0);
    assert!(!server.finish().stderr.contains("ERROR"));
}
