//! xdpctl's warnings, and whether the commands that it suggests are safe to run.

use std::process::Command;

use serde_json::{Value, json};
use xdpd_lab::frame::{Packet, SYN, TCP};
use xdpd_lab::{Ran, binary, run};

use crate::support::testbed::Testbed;

const SESSION: &str = "198.18.0.2 50000 198.18.0.1 22";
const SSH_ONLY: &str = "interfaces.eth0.default = 'drop'
    rules = [{ name = 'ssh', proto = 'tcp', dport = 22, action = 'pass' }]";

fn help(command: &str) -> String {
    Ran::of(Command::new(binary("xdpctl")).args(command.split_whitespace()).arg("--help"))
        .ok()
        .stdout
}

#[test]
fn a_rule_that_opens_a_default_deny_host_warns() {
    let bed = Testbed::new(1, SSH_ONLY);
    let limit = "--tcp-flags syn,!ack --limit 200/s --action pass";
    assert_eq!(bed.ctl(&format!("rule add known --dport 22 {limit}")).stderr, "");
    assert_eq!(bed.ctl("rule add stricter --dport 23 --action drop").stderr, "");
    let words = ["rule syn lets traffic past default = \"drop\" on eth0, to every port"];
    bed.ctl(&format!("rule add syn {limit}")).ends(0, &words);
    bed.ctl("attach eth0 --default pass");
    bed.ctl("attach eth0 --default drop").ends(0, &words);

    bed.configure(
        "interfaces.eth0.default = 'drop'
        rules = [{ name = 'syn', tcp_flags = 'syn', limit = { rate = '9/s' }, action = 'pass' }]",
    );
    Ran::of(bed.command().arg("--check")).ends(0, &words);
}

#[test]
fn the_example_of_a_limit_opens_only_the_ports_that_it_names() {
    let (bed, help) = (Testbed::new(1, SSH_ONLY), help("rule add"));
    let example =
        help.rsplit("xdpctl ").next().filter(|command| command.contains("--limit")).unwrap();
    bed.ctl(&example.replace('\'', "")).ends(0, &["past default"]);
    let syn = |dport| Packet { proto: TCP, flags: SYN, dport, ..Packet::default() };
    assert!(bed.passes(&syn(443)) && !bed.passes(&syn(5432)));
}

#[test]
fn an_unban_names_what_still_drops_the_address() {
    let bed = Testbed::new(1, "interfaces.eth0 = {}\nsets.unused.entries = ['192.0.2.7']");
    bed.ctl("set add bad 192.0.2.0/24");
    bed.ctl("rule add listed --src @bad --action drop");
    bed.ctl("rule add literal --src 198.51.100.0/24 --action drop");
    let ran = bed.ctl("unblock 192.0.2.7").ends(0, &["set bad", "192.0.2.0/24", "rule listed"]);
    assert!(!ran.stderr.contains("unused"), "{ran:?}");
    bed.ctl("unblock 198.51.100.1").ends(0, &["rule literal"]);
    assert_eq!(bed.ctl("unblock 203.0.113.1").stderr, "");
}

fn over_ssh(bed: &Testbed, line: &str) -> Ran {
    Ran::of(bed.ctl_command(line).env("SSH_CONNECTION", SESSION)).ok()
}

#[test]
fn a_change_that_cuts_off_the_callers_session_says_so_before_it_is_made() {
    let bed = Testbed::new(2, "interfaces.eth0 = {}\nsets.bad = {}");
    bed.lab.write("list", "198.18.0.0/16\n");
    let segment = Packet { proto: TCP, flags: 0x18, sport: 50_000, ..bed.peers[0].udp(22) };
    for (line, cause) in [
        ("block 198.18.0.2", Some("the ban of 198.18.0.2")),
        ("set load block list", Some("the ban of 198.18.0.0/16")),
        ("set add bad 198.18.0.0/24", Some("rule bad")),
        ("rule add r --proto tcp --dport 1-1023 --action drop", Some("rule r")),
        ("attach eth0 --default drop", Some("default = \"drop\"")),
        ("block 198.18.0.3", None),
        ("attach eth1 --default drop", None),
        ("rule add r --proto udp --action drop", None),
        ("rule add r --dport 22 --vlan 5 --action drop", None),
        ("rule add r --tcp-flags syn,!ack --dport 80 --action drop", None),
    ] {
        bed.ctl("reset");
        bed.ctl("rule add bad --src @bad --action drop");
        let refusals = bed.log().matches("refused").count();
        let ran = over_ssh(&bed, line);
        // The warning is computed from the rules alone, so check it against the real program.
        assert_eq!(bed.passes(&segment), cause.is_none(), "{line}");
        assert_eq!(ran.stderr.contains("SSH"), cause.is_some(), "{line}: {ran:?}");
        if let Some(cause) = cause {
            ran.ends(0, &["your own SSH session from 198.18.0.2", cause, "--confirm"]);
            assert_eq!(bed.log().matches("refused").count(), refusals + 1, "it was not held back");
            assert!(!over_ssh(&bed, "block 198.18.0.0/30").stderr.contains("SSH"));
        }
    }
}

#[test]
fn an_address_with_a_peer_belongs_to_its_own_interface() {
    for (own, peer) in [("192.0.2.1", "192.0.2.9"), ("2001:db8:7::1", "2001:db8:7::9")] {
        let bed = Testbed::new(2, "");
        bed.peers[1].enable_ipv6();
        run(&format!("ip addr add {own} peer {peer} dev eth1"));
        let warns = |interface: &str| {
            let mut attach = bed.ctl_command(&format!("attach {interface} --default drop"));
            attach.env("SSH_CONNECTION", format!("{peer} 50000 {own} 22"));
            Ran::of(&mut attach).ok().stderr.contains("your own SSH session")
        };
        assert!(!warns("eth0"), "{own}");
        assert!(warns("eth1"), "{own}");
    }
}

#[test]
fn a_change_that_keeps_out_the_next_login_says_so_too() {
    let config = |port: u16| {
        format!(
            "interfaces.eth0.default = 'drop'
            rules = [
                {{ name = 'replies', state = ['established', 'related'], action = 'pass' }},
                {{ name = 'ssh', proto = 'tcp', dport = {port}, action = 'pass' }},
            ]"
        )
    };
    let bed = Testbed::new(1, &config(22));
    let _listener = std::net::TcpListener::bind("0.0.0.0:22").unwrap();
    let login = Packet { proto: TCP, flags: SYN, sport: 50_001, ..bed.peers[0].udp(22) };
    over_ssh(&bed, "rule add r --tcp-flags syn,!ack --action drop").ends(0, &["next SSH login"]);
    assert!(!bed.passes(&login));
    bed.ctl("reset");
    assert!(!over_ssh(&bed, "rule add r --state none --action drop").stderr.contains("SSH"));
    assert!(bed.passes(&login));

    bed.configure(&config(2222));
    over_ssh(&bed, "reload").ends(0, &["next SSH login from 198.18.0.2", "default = \"drop\""]);
    assert!(!bed.passes(&login));
}

#[test]
fn the_session_is_found_behind_sudo_and_a_dry_run_warns() {
    let bed = Testbed::new(1, SSH_ONLY);
    bed.configure("interfaces.eth0.default = 'drop'");
    let script =
        format!("env -u SSH_CONNECTION {} reload --dry-run; exit $?", binary("xdpctl").display());
    let mut shell = Command::new("sh");
    shell.args(["-c", &script]).env("SSH_CONNECTION", SESSION);
    Ran::of(shell.env("XDPD_SOCKET", bed.path("xdpd.sock"))).ends(0, &["your own SSH session"]);
}

#[test]
fn errors_in_json_carry_their_code() {
    let mut bed = Testbed::new(0, "");
    let check = |bed: &Testbed, line: &str, code: &str, status: i32| {
        let ran = bed.try_ctl(&format!("{line} -o json")).ends(status, &[]);
        let error: Value = serde_json::from_str(&ran.stdout).unwrap();
        assert_eq!(
            [&error["code"], &error["exit_status"]],
            [&json!(code), &json!(status)],
            "{line}"
        );
        assert!(ran.stderr.contains(error["error"].as_str().unwrap()), "{ran:?}");
    };
    check(&bed, "attach eth9", "NOT_FOUND", 1);
    check(&bed, "attach lo", "FAILED_PRECONDITION", 1);
    check(&bed, "block nonsense", "INVALID_ARGUMENT", 1);
    check(&bed, "set load bad xdpd.toml", "INVALID_ARGUMENT", 1);
    check(&bed, "block --ttl soon", "INVALID_ARGUMENT", 2);
    check(&bed, "status --confirm 1h", "INVALID_ARGUMENT", 2);
    bed.daemon.stop();
    check(&bed, "status", "UNAVAILABLE", 3);
}

#[test]
fn help_shows_a_flag_just_where_it_is_taken() {
    let bed = Testbed::stopped(0, "");
    for line in [
        "status",
        "confirm",
        "export",
        "top",
        "reset",
        "block ::1",
        "set list",
        "set destroy x",
        "rule list",
        "pool set x",
        "pool list",
    ] {
        for (flag, value) in [("--confirm", "1h"), ("--output", "json")] {
            let is_shown = help(line).contains(&format!("{flag} <"));
            // No daemon runs, so an accepted command line fails to connect (3), and any other is a
            // usage error (2).
            for line in [format!("{line} {flag} {value}"), format!("{flag} {value} {line}")] {
                assert_eq!(bed.try_ctl(&line).status, if is_shown { 3 } else { 2 }, "{line}");
            }
        }
    }
}
