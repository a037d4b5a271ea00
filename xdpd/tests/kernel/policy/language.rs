//! Rule features that the reference comparison does not cover: logs, limits with `continue`, and
//! the commands that edit, capture and explain.

use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

use xdpd_lab::frame::{ICMP, Packet, SYN, TCP};
use xdpd_lab::{Ran, eventually};

use crate::support::testbed::Testbed;

#[test]
fn continue_counts_limits_and_goes_on() {
    let bed = Testbed::new(1, "[interfaces.eth0]");
    bed.ctl("rule add all --action continue");
    bed.ctl("rule add each --proto udp --limit 3/10min --per dst --action continue");
    bed.ctl("rule add nine --dport 9 --action drop");
    for (dst, dport) in
        [("192.0.2.1", 9), ("192.0.2.2", 10), ("2001:db8::1", 10), ("2001:db8::2", 10)]
    {
        let src = if dst.contains(':') { "2001:db8::9" } else { "192.0.2.9" };
        bed.send(&Packet::default().from(src).to(dst, dport), 5);
    }
    bed.expect("rule_packets_total rule=all", 20);
    bed.expect("rule_limited_packets_total rule=each", 8);
    bed.expect("dropped_packets_total reason=limit", 8);
    bed.expect("rule_packets_total rule=nine", 3);
    bed.expect("packets_total action=pass", 9);
    let fate = bed.json("explain --dport 9");
    assert_eq!((&fate["rule"], &fate["continued"]), (&"nine".into(), &["all", "each"].into()));
    (2..64).for_each(|number| drop(bed.ctl(&format!("rule add c{number} --action continue"))));
    bed.try_ctl("rule add more --action continue").ends(1, &["64 rules with continue"]);
}

#[test]
fn a_log_has_ten_lines_a_second_and_counts_the_rest() {
    let bed = Testbed::new(
        1,
        "[interfaces.eth0]\n[[rules]]\nname = 'seen'\nproto = 'tcp'\nlog = true\naction = 'drop'",
    );
    let start = std::time::Instant::now();
    bed.send(&Packet { proto: TCP, flags: SYN, ..Packet::default() }, 1000);
    let most = 10 * (start.elapsed().as_secs() as usize + 1);
    let lines = || {
        bed.log()
            .lines()
            .filter(|line| line.contains(" packet rule=seen"))
            .map(String::from)
            .collect::<Vec<_>>()
    };
    let left_out = || -> usize {
        bed.log()
            .split("left_out=")
            .skip(1)
            .map(|rest| rest.lines().next().unwrap().parse::<usize>().unwrap())
            .sum()
    };
    eventually("every packet is in the log", || lines().len() + left_out() == 1000);
    assert!((10..=most).contains(&lines().len()));
    let words = "interface=eth0 action=drop proto=tcp src=198.18.0.2 sport=40000 dst=198.18.0.1 dport=9 tcp_flags=syn bytes=";
    assert!(lines()[0].contains(words), "{}", lines()[0]);
}

#[test]
fn a_replaced_rule_keeps_its_place_its_counts_and_its_expiry() {
    let mut bed =
        Testbed::new(1, "[interfaces.eth0]\n[[rules]]\nname = 'fixed'\ndport = 1\naction = 'drop'");
    bed.ctl("rule add first --dport 9 --action pass --ttl 1h");
    bed.ctl("rule add second --dport 9 --action drop");
    assert!(bed.passes(&Packet::default()));
    let before = bed.json("rule list")["rules"][0].clone();
    let line = "rule replace first --dport !9 --fragment false,first --payload 0:ff,2:0a/0f --state !related \
        --limit 6/10min,per=src,ban=90m --log --syncookies --action pass --comment";
    Ran::of(bed.ctl_command(line).arg("a \"note\"\x1b[2J")).ok();
    assert!(!bed.passes(&Packet::default()));
    let after = bed.json("rule list")["rules"][0].clone();
    assert_eq!([&after["packets"], &after["expires_at"]], [&1.into(), &before["expires_at"]]);
    let listing = bed.ctl("rule list").stdout;
    let words = "fragment false,first dport !9 payload 0:ff,2:0a/0f state !related \
        limit 6/10min burst 6 per src /32 /64 ban 90min syncookies log # a \"note\"";
    assert!(listing.contains(words) && !listing.contains('\x1b'), "{listing}");
    bed.try_ctl("rule replace fixed --action pass").ends(1, &["xdpd.toml", "reload"]);
    bed.try_ctl("rule replace absent --action pass").ends(1, &["no rule absent"]);
    bed.ctl("rule replace first --action pass --confirm 60s");
    assert!(bed.passes(&Packet::default()));
    bed.ctl("rollback");
    assert!(!bed.passes(&Packet::default()));

    bed.daemon.reboot();
    assert_eq!(bed.json("rule list")["rules"][0]["rule"], after["rule"]);
    bed.lab.write("xdpd.toml", bed.ctl("export").stdout);
    bed.ctl("reset");
    bed.ctl("reload");
    assert_eq!(bed.json("rule list")["rules"][0]["rule"], after["rule"]);
}

fn capture(bed: &Testbed, flags: &str) -> Child {
    let mut command = bed.ctl_command(&format!("capture {flags}"));
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut line = String::new();
    BufReader::new(child.stderr.as_mut().unwrap()).read_line(&mut line).unwrap();
    assert!(line.contains("capturing on eth0"), "{line}");
    child
}

#[test]
fn each_capture_gets_what_its_matches_choose() {
    let bed = Testbed::new(1, "[interfaces.eth0]\n[sets.near]\nentries = ['198.18.0.0/24']");
    bed.ctl("rule add pings --icmp-type echo-request --action continue");
    bed.ctl("rule add closed --dport 7 --action reject");
    let udp = bed.peers[0].udp(9);
    let wanted = [
        (
            "--src !@near",
            udp.clone().from("2001:db8::2"),
            "pass      -          -               udp [2001:db8::2]:40000",
        ),
        (
            "--dport 9 --payload 1:0708",
            Packet { payload: vec![6, 7, 8], ..udp.clone() },
            ", 45 bytes",
        ),
        (
            "--rule pings",
            Packet { proto: ICMP, flags: 8, ..udp.clone() },
            "icmp 198.18.0.2 > 198.18.0.1",
        ),
        (
            "--action drop",
            Packet { dport: 7, ..udp.clone() },
            "drop      reject     closed          udp 198.18.0.2:40000 > 198.18.0.1:7",
        ),
    ];
    let captures =
        wanted.each_ref().map(|(flags, ..)| capture(&bed, &format!("--count 1 {flags}")));
    let wire = bed.wire().listening();
    wire.send(
        [&udp].into_iter().chain(wanted.iter().map(|(_, packet, _)| packet)).map(Packet::bytes),
    );
    for (capture, (_, _, words)) in captures.into_iter().zip(wanted) {
        let text = Ran::from(capture.wait_with_output().unwrap()).ok().stdout;
        assert!(text.contains(words) && text.lines().count() == 1, "{text}");
    }
    // The ICMP error for a rejected packet quotes its ports (40000 and 7), even during a capture.
    assert!(wire.drain().iter().any(|frame| frame.get(62..66) == Some(&[0x9C, 0x40, 0, 7])));
    bed.try_ctl("capture --src @absent").ends(1, &["no set absent"]);
    bed.try_ctl("capture --proto icmp --dport 1").ends(1, &["have ports"]);
}

#[test]
fn explain_builds_the_new_fields_and_needs_an_interface_only_among_several() {
    let bed = Testbed::new(2, "[interfaces.eth0]");
    let questions = [
        ("--fragment later", "--fragment later --src 2001:db8::2"),
        ("--fragment first", "--fragment"),
        ("--icmp-type packet-too-big", "--icmp-type packet-too-big"),
        ("--icmp-type echo-reply", "--icmp-type echo-reply --src 2001:db8::2"),
        ("--ether-type llc", "--ether-type llc"),
        ("--payload 0:ffffffff,6:54", "--proto tcp --payload 6:54,0:ffffffff"),
    ];
    for (number, (matches, packet)) in questions.into_iter().enumerate() {
        assert_eq!(bed.json(&format!("explain {packet}"))["reason"], "default", "{packet}");
        bed.ctl(&format!("rule add r{number} {matches} --action drop"));
        assert_eq!(bed.json(&format!("explain {packet}"))["rule"], format!("r{number}"));
    }
    bed.try_ctl("explain --dport !9").ends(1, &["one value"]);
    bed.ctl("attach eth1");
    bed.try_ctl("explain --dport 9").ends(1, &["--interface", "eth0, eth1"]);
}
