//! The holders of set entries, and their history in `xdpctl why`.

use std::fs::File;

use serde_json::Value;
use xdpd_lab::{Ran, eventually};
use xdpd_policy::Time;

use crate::support::testbed::Testbed;

/// Formats each holding in a JSON list as `SET PREFIX HOLDER REASON`.
pub fn holdings(list: &Value) -> Vec<String> {
    let describe = |holding: &Value| {
        ["set", "prefix", "holder", "reason"]
            .map(|key| holding[key].as_str().unwrap_or("-"))
            .join(" ")
    };
    list.as_array().unwrap().iter().map(describe).collect()
}

#[test]
fn an_entry_stays_while_anyone_holds_it_and_a_load_replaces_only_its_own() {
    let mut bed = Testbed::new(1, "interfaces.eth0 = {}");
    bed.ctl("block 203.0.113.1 --by sshd --ttl 1w --reason guessing");
    bed.ctl("block 203.0.113.1 203.0.113.2");
    bed.lab.write("list", "203.0.113.1\n203.0.113.3\n203.0.113.4\n");
    bed.ctl("set load block list --by cron --reason 192.0.2.9");
    bed.lab.write("list", "203.0.113.1\n203.0.113.5\n");
    bed.try_ctl("set load block list --by cron --max-shrink 0.2").ends(1, &["from 3 to 2"]);
    let loaded = bed.ctl("set load block list --by cron --reason 192.0.2.9").stdout;
    assert!(loaded.starts_with("loaded 2 entries; 1 added, 2 removed; changed"), "{loaded}");

    let before = bed.json("set list block");
    bed.daemon.reboot();
    assert_eq!(bed.json("set list block"), before);
    for form in ["text", "json"] {
        bed.lab.write("listing", bed.ctl(&format!("set list block -o {form}")).stdout);
        bed.ctl("set load copy listing");
        assert_eq!(bed.entries("copy"), 3);
    }
    bed.ctl("unblock 203.0.113.1 --by operator").ends(0, &["still in set block", "holds"]);
    bed.ctl("unblock 203.0.113.1 --by stranger");
    let why = holdings(&bed.json("why 203.0.113.1")["holdings"]);
    assert_eq!(why[..2], ["block 203.0.113.1 cron 192.0.2.9", "block 203.0.113.1 sshd guessing"]);
    bed.drops_only(&["203.0.113.1", "203.0.113.2", "203.0.113.5"], &["203.0.113.3"]);
    bed.ctl("unblock 203.0.113.1");
    bed.drops_only(&[], &["203.0.113.1"]);

    for own in ["file", "feed", "crowdsec", "fleet", "limit:ssh"] {
        bed.try_ctl(&format!("block 203.0.113.1 --by {own}")).ends(1, &["xdpd's own"]);
    }
    bed.try_ctl("block 203.0.113.1 --fleet").ends(1, &["in no fleet"]);
    Ran::of(bed.ctl_command("block 203.0.113.1 --reason").arg("a\x1b[2J\nb")).ok();
    for text in [bed.ctl("why 203.0.113.1").stdout, bed.ctl("set list block").stdout, bed.log()] {
        assert!(text.contains(r"[2J\") && !text.contains('\x1b'), "{text}");
    }
}

#[test]
fn reset_keeps_the_entries_of_other_holders_unless_all_are_meant() {
    let bed = Testbed::new(1, "interfaces.eth0 = {}");
    bed.lab.write("mine", "203.0.113.3\n");
    bed.lab.write("theirs", "203.0.113.4\n");
    for line in [
        "block 203.0.113.1 203.0.113.2",
        "block 203.0.113.2 --by fail2ban:sshd",
        "set load block mine",
        "set load block theirs --by cron",
        "set add own 203.0.113.5",
        "set add shared 203.0.113.6 --by waf",
    ] {
        bed.ctl(line);
    }
    bed.ctl("reset").ends(0, &["fail2ban:sshd", "cron", "--all"]);
    bed.drops_only(&["203.0.113.2", "203.0.113.4"], &["203.0.113.1", "203.0.113.3"]);
    assert_eq!(["own", "shared"].map(|set| bed.entries(set)), [0, 1]);
    assert_eq!(bed.ctl("reset --all").stderr, "");
    assert_eq!(["block", "shared"].map(|set| bed.entries(set)), [0, 0]);
}

#[test]
fn why_knows_the_past_across_a_restart_and_says_where_that_ends() {
    let mut bed = Testbed::stopped(1, "interfaces.eth0 = {}\nsets.geo.files = ['geo.txt']");
    let list = bed.lab.write("geo.txt", "203.0.113.0/24\n");
    bed.daemon.resume();
    let before_the_ban = Time::now();
    bed.ctl("block 203.0.113.9 --ttl 1s --by waf --reason injection");
    bed.ctl("block 203.0.113.8/29");
    let during = Time::now();
    bed.ctl("unblock 203.0.113.8/29").ends(0, &[]);
    bed.daemon.stop();
    bed.lab.write("geo.txt", "198.51.100.0/24\n");
    eventually("the ban is over", || Time::now() > during.after_seconds(1));
    for _ in 0..2 {
        bed.daemon.reboot();
        bed.ctl("why ::1");
    }

    let at = |time: Time| bed.json(&format!("why 203.0.113.9 --at {time}"));
    let listed = format!("geo 203.0.113.0/24 file listed in {}", list.display());
    assert_eq!(holdings(&at(before_the_ban)["holdings"]), [&*listed]);
    let all = ["block 203.0.113.8/29 operator -", "block 203.0.113.9 waf injection", &listed];
    let then = &at(during)["holdings"];
    assert_eq!(holdings(then), all);
    assert_eq!([0, 1, 2].map(|index| &then[index]["ending"]), ["removed", "expired", "removed"]);
    assert_eq!(then[1]["ended_at"], then[1]["expires_at"]);
    let now = bed.json("why 203.0.113.9");
    assert_eq!(["holdings", "earlier"].map(|key| holdings(&now[key]).len()), [0, 3]);
    assert!(bed.ctl("why 203.0.113.9 --at 2h").stdout.starts_with("That is beyond the history"));
    bed.try_ctl("why 203.0.113.9 --at 2999-01-01").ends(1, &["has not come yet"]);
}

#[test]
fn standard_input_goes_in_force_whole_or_not_at_all() {
    let bed = Testbed::new(1, "interfaces.eth0 = {}\nsets.block.min_prefix4 = 8");
    let many: String = (0..70_000u32)
        .map(|number| format!("{}\n", std::net::Ipv4Addr::from(11 << 24 | number)))
        .collect();
    let pipe = |line: &str, input: &str| {
        Ran::of(bed.ctl_command(line).stdin(File::open(bed.lab.write("input", input)).unwrap()))
    };
    pipe("block -", &format!("{many}0.0.0.0/1\n")).ends(1, &["wider than"]);
    pipe("block -", "203.0.113.1\n203.0.113\n").ends(1, &["standard input: line 2"]);
    assert_eq!((&*pipe("block -", "").ok().stdout, bed.entries("block")), ("unchanged\n", 0));
    pipe("block - 203.0.113.1", &many).ok();
    assert_eq!(bed.entries("block"), 70_001);
    pipe("unblock -", &many).ok();
    bed.drops_only(&["203.0.113.1"], &["11.0.0.1"]);
}

#[test]
fn a_set_that_is_excluded_spares_its_members_as_they_come_and_go() {
    let sets = "sets.monitoring = { entries = ['203.0.113.0/28'], exclude = ['203.0.113.2'] }
                sets.block = { entries = ['203.0.113.0/24'], exclude = ['@monitoring'] }";
    let bed = Testbed::new(1, &format!("interfaces.eth0 = {{}}\n{sets}"));
    bed.drops_only(&["203.0.113.2", "203.0.113.99"], &["203.0.113.1"]);
    bed.ctl("set add monitoring 203.0.113.99");
    bed.drops_only(&["203.0.113.98"], &["203.0.113.99"]);
    bed.try_ctl("block 203.0.113.99").ends(1, &["exclude"]);
    assert_eq!(bed.try_ctl("set test block 203.0.113.99").status, 4);
    assert_eq!(bed.json("why 203.0.113.1")["holdings"][0]["excluded_by"], "203.0.113.0/28");
    bed.ctl("set del monitoring 203.0.113.99");
    bed.drops_only(&["203.0.113.99"], &[]);
    assert!(bed.ctl("export").stdout.contains("exclude = [\"@monitoring\"]"));
    for (set, cause) in [("nobody", "there is no set nobody"), ("block", "excludes a set itself")] {
        bed.configure(&format!("sets.block.exclude = ['@{set}']"));
        bed.try_ctl("reload").ends(1, &["line 2", cause]);
    }
}
