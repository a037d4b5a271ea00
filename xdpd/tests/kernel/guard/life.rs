//! The life cycle of an attack and of its rules, and how they are logged and sent to the webhook.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::thread::sleep;

use nix::sched::{CloneFlags, unshare};
use nix::sys::socket::{setsockopt, sockopt};
use nix::sys::time::TimeVal;
use nix::unistd::sethostname;
use serde_json::Value;
use xdpd_lab::attack::{Flood, Victim};
use xdpd_lab::{Program, eventually};

use super::{REFLECTION, SEARCH_TIME, attacks, stops, until_stopped, victim};
use crate::lifecycle::startup::{NEEDED, with_only};

fn rules(victim: &Victim) -> Vec<String> {
    let listing = victim.daemon.json("rule list");
    let text = |entry: &Value| {
        format!("{} {}", entry["rule"]["name"].as_str().unwrap(), entry["layer"].as_str().unwrap())
    };
    listing["rules"].as_array().unwrap().iter().map(text).collect()
}

#[needs(host_tools)]
#[test]
fn rules_hold_without_flapping_outlast_the_daemon_and_then_expire() {
    let (mut victim, flood) = (victim("mode = 'enforce'\nhold = '2s'"), Flood::named(REFLECTION));
    victim.during(&flood, || {
        until_stopped(&victim, REFLECTION);
        let revision = victim.daemon.json("status")["revision"].clone();
        assert!(victim.residue(4 * SEARCH_TIME) < 0.01);
        assert_eq!(victim.daemon.json("status")["revision"], revision);
    });
    let (program, metrics) = (victim.daemon.program("eth0"), victim.daemon.metrics());
    assert_eq!(
        ["guard_attacks_total", "guard_attack_active", "guard_rules"].map(|name| metrics.sum(name)),
        [1; 3]
    );
    assert!(metrics.sum("rule_packets_total rule=guard-1") > 10_000);

    victim.daemon.kill();
    assert!(victim.during(&flood, || victim.residue(4 * SEARCH_TIME)) < 0.01);
    victim.daemon.launcher = with_only(NEEDED);
    victim.daemon.resume();
    assert!(victim.during(&flood, || victim.residue(4 * SEARCH_TIME)) < 0.01);
    assert_eq!(rules(&victim), ["guard-1 guard"]);

    eventually("the attack has ended", || {
        attacks(&victim)[0]["ended_at"].is_string() && rules(&victim).is_empty()
    });
    assert_eq!(program.verdict(&flood.0[0]), Program::PASS);
    let log = attacks(&victim);
    assert!(log.len() == 1 && log[0]["peak_packets_per_second"].as_u64() > Some(4000));
    assert!(log[0]["rules"][0]["packets"].as_u64() > Some(10_000), "{log:?}");
    for line in
        ["attack 1 on eth0 has started", "guard-1 on eth0 will drop", "attack 1 on eth0 has ended"]
    {
        assert_eq!(victim.daemon.log().matches(line).count(), 1, "{line}");
    }
    victim.daemon.stop();
    victim.daemon.reboot();
    assert_eq!(attacks(&victim), log);
}

/// The ids of the programs that the daemon holds.
fn programs(victim: &Victim) -> BTreeSet<String> {
    let files = std::fs::read_dir(format!("/proc/{}/fdinfo", victim.daemon.pid())).unwrap();
    let texts = files.filter_map(|file| std::fs::read_to_string(file.ok()?.path()).ok());
    let id = |text: String| Some(text.lines().find(|line| line.starts_with("prog_id"))?.to_owned());
    texts.filter_map(id).collect()
}

#[needs(host_tools)]
#[test]
fn attacks_begin_and_end_without_waiting_for_a_program_to_load() {
    let victim = victim("mode = 'enforce'\nhold = '1s'");
    victim.daemon.ctl("rule add own --src 2001:db8:7::/48 --hop-limit 1 --action drop");
    sleep(SEARCH_TIME);
    let before = programs(&victim);
    assert!(!before.is_empty());
    for flood in ["Five of these at once", "IPv6: pings"] {
        stops(&victim, flood, &Flood::named(flood));
        eventually("the attack has ended", || rules(&victim) == ["own runtime"]);
        assert!(programs(&victim).is_subset(&before), "{flood}");
    }
}

#[needs(host_tools)]
#[test]
fn it_works_beside_the_operator() {
    let victim = victim("mode = 'enforce'");
    let (daemon, flood) = (&victim.daemon, Flood::named(REFLECTION));
    daemon.ctl("rule add trial --dport 1 --action drop --confirm 10m");
    stops(&victim, REFLECTION, &flood);
    daemon.ctl("rollback");
    assert_eq!(rules(&victim), ["guard-1 guard"]);
    daemon.ctl("reload");
    daemon.try_ctl("rule del guard-1").ends(1, &["guard set"]);
    assert_eq!(daemon.program("eth0").verdict(&flood.0[0]), Program::DROP);

    let export = daemon.ctl("export").stdout;
    assert!(
        export.contains("[guard]") && export.contains("4000/s") && !export.contains("guard-1"),
        "{export}"
    );
    daemon.ctl("rule add guard-1 --dport 1 --action drop");
    eventually("the guard's rule has another name", || {
        rules(&victim) == ["guard-2 guard", "guard-1 runtime"]
    });
    daemon.ctl("guard set --mode off");
    assert_eq!(rules(&victim), ["guard-1 runtime"]);
    eventually("the attack has ended", || attacks(&victim)[0]["ended_at"].is_string());
}

pub fn receive(listener: &TcpListener, status: u16) -> Value {
    serde_json::from_str(&receive_text(listener, status, "")).unwrap()
}

fn receive_text(listener: &TcpListener, status: u16, answer: &str) -> String {
    let mut stream = BufReader::new(listener.accept().unwrap().0);
    let head: Vec<_> =
        stream.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    assert_eq!(head[0], "POST /secret HTTP/1.1");
    let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")).unwrap();
    let body = std::io::read_to_string(stream.by_ref().take(length.parse().unwrap())).unwrap();
    let head =
        format!("HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: {}", answer.len());
    write!(stream.get_mut(), "{head}\r\n\r\n{answer}").unwrap();
    body
}

#[needs(host_tools)]
#[test]
fn each_format_names_the_host_and_a_refusal_is_shown_without_the_token() {
    unshare(CloneFlags::CLONE_NEWUTS).unwrap();
    sethostname("<web_1>").unwrap();
    let victim = victim("mode = 'enforce'\nhold = '1s'\nwebhook = 'http://127.0.0.1:8080/secret'");
    let listener = TcpListener::bind("127.0.0.1:8080").unwrap();
    setsockopt(&listener, sockopt::ReceiveTimeout, &TimeVal::new(60, 0)).unwrap();
    for (format, start) in [
        ("slack", r#"{"text":"&lt;web_1&gt;: attack 1 on eth0 has "#),
        ("discord", r#"{"allowed_mentions":{"parse":[]},"content":"\\<web\\_1\\>: attack 2 on"#),
        ("text", "<web_1>: attack 3 on eth0 has "),
    ] {
        victim.daemon.ctl(&format!("guard set --webhook-format {format}"));
        assert!(victim.daemon.ctl("export").stdout.contains(&format!("format = \"{format}\"")));
        stops(&victim, REFLECTION, &Flood::named(REFLECTION));
        let started = receive_text(&listener, 204, "");
        assert!(started.starts_with(start) && !started.contains("\"event\""), "{started}");
        let tries = if format == "text" { &[400; 3][..] } else { &[204] };
        for &status in tries {
            let answer = if status == 400 { "Unknown name at /secret\x1b[2J" } else { "" };
            assert!(receive_text(&listener, status, answer).contains("has ended"));
        }
    }
    let status = || victim.daemon.ctl("guard status").stdout;
    eventually("the answer is shown", || {
        status().contains("400 Bad Request: Unknown name at /***")
    });
    assert!(!(status() + &victim.daemon.log()).contains('\x1b'));
}

#[needs(host_tools)]
#[test]
fn a_webhook_hears_of_both_ends_and_one_that_hangs_delays_nothing() {
    let victim = victim("mode = 'enforce'\nhold = '1s'\nwebhook = 'http://127.0.0.1:8080/secret'");
    let listener = TcpListener::bind("127.0.0.1:8080").unwrap();
    setsockopt(&listener, sockopt::ReceiveTimeout, &TimeVal::new(60, 0)).unwrap();
    // Leave the first webhook request unanswered until the flood is stopped.
    stops(&victim, REFLECTION, &Flood::named(REFLECTION));
    let started = receive(&listener, 500);
    assert_eq!(receive(&listener, 200), started);
    assert_eq!((&started["version"], &started["event"]), (&1.into(), &"attack_started".into()));
    let ended = receive(&listener, 503);
    assert_eq!((&ended["event"], &ended["attack"]), (&"attack_ended".into(), &attacks(&victim)[0]));

    drop(listener);
    let status = || victim.daemon.ctl("guard status").stdout;
    eventually("the failure is reported", || {
        status().contains("the webhook at 127.0.0.1 missed an event")
    });
    assert!(
        !(status() + &victim.daemon.log() + &victim.daemon.ctl("status").stdout).contains("secret")
    );
}
