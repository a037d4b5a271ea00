//! Sets: their entries, their edits under traffic, and the loading of lists.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Write;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::thread;
use std::time::{Duration, Instant};

use aya::maps::MapInfo;
use flate2::write::GzEncoder;
use xdpd_lab::frame::Packet;
use xdpd_lab::{Program, Ran, eventually, scaled};
use xdpd_proto::v1::{AddEntriesRequest, RemoveEntriesRequest};

use crate::support::testbed::Testbed;

/// A testbed that drops the members of the set `bad`. `section` is the body of `[sets.bad]`.
fn testbed(section: &str) -> Testbed {
    let rules = "rules = [{ name = 'bad', src = '@bad', action = 'drop' }]";
    Testbed::new(1, &format!("{rules}\n[interfaces.eth0]\n[sets.bad]\n{section}"))
}

fn add(bed: &Testbed, entries: &[String]) {
    let request =
        AddEntriesRequest { set: "bad".into(), entries: entries.into(), ..Default::default() };
    bed.call(async |mut client| client.add_entries(request).await.unwrap());
}

fn remove(bed: &Testbed, entries: &[String]) {
    let request =
        RemoveEntriesRequest { set: "bad".into(), entries: entries.into(), ..Default::default() };
    bed.call(async |mut client| client.remove_entries(request).await.unwrap());
}

/// Random IPv4 and IPv6 addresses outside 10.0.0.0/8 and 2001:db8::/32. The last byte is `batch`,
/// so that no two batches share an address.
fn hosts(batch: u8, count: usize) -> Vec<String> {
    let mut random = fastrand::Rng::with_seed(batch.into());
    let host = |number| match number % 2 {
        0 => Ipv4Addr::from(random.u32(11 << 24..127 << 24) & !0xFF | u32::from(batch)).to_string(),
        _ => Ipv6Addr::from(random.u128(0x24 << 120..0x25 << 120) & !0xFF | u128::from(batch))
            .to_string(),
    };
    (0..count).map(host).collect()
}

#[test]
fn nested_entries_are_independent() {
    let bed = testbed("");
    for (wide, narrow, other) in [
        ("192.0.2.0/24", "192.0.2.7", "192.0.2.8"),
        ("2001:db8::/48", "2001:db8::7", "2001:db8::8"),
    ] {
        bed.ctl(&format!("block {wide} {narrow} {narrow}"));
        bed.ctl(&format!("unblock {wide}"));
        bed.drops_only(&[narrow], &[other]);
        bed.ctl(&format!("block {wide}"));
        bed.try_ctl(&format!("unblock {narrow}")).ends(1, &[wide]);
        bed.drops_only(&[narrow, other], &[]);
        bed.ctl(&format!("unblock {wide}"));
        bed.drops_only(&[], &[narrow, other]);
    }
}

#[test]
fn exclusions_and_widths() {
    let bed = testbed(
        "entries = ['172.16.0.1']\nexclude = ['10.1.0.0/16']\nmin_prefix4 = 8\nmin_prefix6 = 32",
    );
    bed.ctl("set add bad 10.0.0.0/8 2001:db8::/32").ends(0, &["10.1.0.0/16"]);
    bed.try_ctl("set add bad 10.1.2.3").ends(1, &["exclude"]);
    bed.try_ctl("set add bad 192.0.2.1 12.0.0.0/7").ends(1, &["12.0.0.0/7", "min_prefix4"]);
    bed.try_ctl("set add bad 2400::/31").ends(1, &["min_prefix6"]);
    bed.try_ctl("set del bad 172.16.0.1").ends(1, &["xdpd.toml"]);
    bed.lab.write("wide", "192.0.2.1\n0.0.0.0/0\n");
    bed.try_ctl("set load bad wide").ends(1, &["min_prefix4"]);
    bed.drops_only(
        &["10.0.255.255", "10.2.0.0", "172.16.0.1", "2001:db8::1"],
        &["10.1.0.0", "10.1.255.255", "12.0.0.1", "192.0.2.1"],
    );
}

#[test]
fn entries_expire_and_are_only_ever_extended() {
    let bed = testbed("");
    let expiry =
        || bed.json("set test bad 192.0.2.1")["entry"]["expires_at"].as_str().map(String::from);
    bed.ctl("set add bad 192.0.2.1 --ttl 10m");
    let first = expiry();
    bed.ctl("set add bad 192.0.2.1 --ttl 1h");
    let extended = expiry();
    assert!(first.is_some() && extended > first);
    bed.ctl("set add bad 192.0.2.2");
    assert_eq!(bed.json("set add bad 192.0.2.1 192.0.2.2 --ttl 1s")["changed"], false);
    assert_eq!(expiry(), extended);

    let start = Instant::now();
    bed.ctl("set add bad 192.0.2.0/24 --ttl 1");
    eventually("the entry is gone", || bed.try_ctl("set test bad 192.0.2.3").status == 4);
    println!("gone after {:?}", start.elapsed());
    assert!(start.elapsed() > Duration::from_millis(990));
    bed.drops_only(&["192.0.2.1", "192.0.2.2"], &["192.0.2.3"]);
}

#[test]
fn a_mass_expiry_keeps_the_edits_that_come_meanwhile() {
    let mut bed = testbed("");
    let (brief, lasting) = (hosts(1, 30_000), hosts(2, 30_000));
    add(&bed, &lasting[..3000]);
    let (set, entries) = ("bad".into(), brief.clone());
    let request = AddEntriesRequest { set, entries, ttl_seconds: 2, ..Default::default() };
    bed.call(async |mut client| client.add_entries(request).await.unwrap());

    let mut expected: BTreeSet<_> = lasting[..3000].iter().cloned().collect();
    let (mut round, last) = (0, Packet::default().from(&brief[brief.len() - 2]));
    while !bed.passes(&last) {
        assert!(round < 3000, "they never expired");
        let added = [brief[round].clone(), lasting[3000 + round].clone()];
        add(&bed, &added);
        remove(&bed, &lasting[round..=round]);
        expected.extend(added);
        expected.remove(&lasting[round]);
        round += 1;
        thread::sleep(Duration::from_millis(scaled(3, 30)));
    }
    for _before_and_after_a_reboot in 0..2 {
        let listed = bed.ctl("set list bad").stdout;
        let listed = listed.lines().skip(1).map(|line| line.split_whitespace().next().unwrap());
        assert_eq!(listed.map(String::from).collect::<BTreeSet<_>>(), expected);
        let program = bed.program("eth0");
        for host in brief[..round + 10].iter().chain(&lasting[..3010 + round]) {
            let verdict = program.verdict(&Packet::default().from(host).bytes());
            assert_eq!(verdict == Program::DROP, expected.contains(host), "{host}");
        }
        bed.daemon.reboot();
    }
}

#[test]
fn edits_in_place_disturb_no_other_address() {
    let bed = testbed("entries = ['10.0.0.0', '10.0.1.0/24', '2001:db8::', '2001:db8:0:1::/64']");
    add(&bed, &hosts(1, 4000));
    let (id, program) = (bed.policy_program().id(), bed.program("eth0"));
    let watched = [
        (Program::DROP, ["10.0.0.0", "10.0.1.9", "2001:db8::", "2001:db8:0:1::9"]),
        (Program::PASS, ["10.0.0.1", "10.0.2.0", "2001:db8::1", "2001:db8:0:2::"]),
    ];
    let watched = watched
        .map(|(verdict, all)| (verdict, all.map(|source| Packet::default().from(source).bytes())));
    let edit = || {
        for number in 2..scaled(60, 8) {
            let near = [
                format!("10.0.0.{number}"),
                format!("2001:db8::{number}"),
                format!("10.0.1.{number}"),
            ];
            add(&bed, &near);
            if number % 3 != 0 {
                remove(&bed, &near);
            }
        }
    };
    thread::scope(|scope| {
        let editor = scope.spawn(edit);
        for (verdict, frames) in
            watched.iter().cycle().take(20_000_000).take_while(|_| !editor.is_finished())
        {
            frames.iter().for_each(|frame| assert_eq!(program.verdict(frame), *verdict));
        }
    });
    assert_eq!(bed.policy_program().id(), id);
    bed.drops_only(&["10.0.0.3", "2001:db8::3"], &["10.0.0.4", "2001:db8::4"]);
}

/// The total size of the maps that the policy's program uses.
fn map_bytes(bed: &Testbed) -> u64 {
    let maps = bed.policy_program().map_ids().unwrap().unwrap();
    let maps = maps.into_iter().map(|id| MapInfo::from_id(id).unwrap());
    maps.map(|map| u64::from(map.max_entries()) * u64::from(map.value_size())).sum()
}

#[test]
fn tables_grow_and_churn_does_not_leak() {
    let (bed, batch) = (testbed(""), scaled(5000, 500));
    let (empty, lasting) = (map_bytes(&bed), hosts(0, scaled(60_000, 6000)));
    lasting.chunks(batch).for_each(|entries| add(&bed, entries));
    let sizes: Vec<u64> = (1..=30)
        .map(|round| {
            let passing = hosts(round, batch);
            add(&bed, &passing);
            bed.drops_only(&[&passing[0], &passing[1]], &[]);
            remove(&bed, &passing);
            bed.drops_only(&[], &[&passing[0], &passing[1]]);
            map_bytes(&bed) - empty
        })
        .collect();
    println!("the tables grew by {sizes:?}");
    assert!(sizes[29] <= sizes[..10].iter().max().unwrap() * 5 / 4);
    bed.drops_only(&lasting.iter().map(String::as_str).collect::<Vec<_>>(), &["10.0.0.1"]);
    assert_eq!(
        bed.ctl("set list bad").stdout.lines().count(),
        1 + BTreeSet::from_iter(lasting).len()
    );
}

#[test]
fn a_load_replaces_the_earlier_one() {
    let bed = testbed("entries = ['172.16.0.1']");
    bed.lab.write("plain", "# title\n10.0.0.0/24 ; REF1\n2001:DB8::/32,US,,\n10.0.1.1-10.0.1.6");
    let mut packed = GzEncoder::new(File::create(bed.path("packed")).unwrap(), Default::default());
    packed.write_all(b"\xEF\xBB\xBF10.0.2.9/24\r\n").and_then(|()| packed.try_finish()).unwrap();
    bed.ctl("set load bad plain packed").ends(0, &["packed", "host bits"]);
    bed.drops_only(&["10.0.0.9", "2001:db8::9", "10.0.1.6", "10.0.2.0"], &["10.0.1.7"]);

    let piped = File::open(bed.lab.write("piped", "10.0.3.1\n")).unwrap();
    Ran::of(bed.ctl_command("set load bad -").stdin(piped)).ok();
    bed.drops_only(&["10.0.3.1", "172.16.0.1"], &["10.0.0.9", "10.0.2.0"]);
}

#[test]
fn a_refused_list_leaves_the_set_and_an_option_accepts_it() {
    let bed = testbed("");
    for (list, words, option, members) in [
        ("10.0.0.1\n10.0.0.9-10.0.0.2\n", &["line 2", "reversed"][..], "--skip-invalid", 1),
        ("10.0.0.0,10.0.0.2,US\n", &["--format ranges"], "--format ranges", 3),
        (r#"[{"ip":"10.0.0.1","by":"10.0.0.2"}]"#, &["json_field"], "--json-field ip", 1),
        ("", &["--allow-empty"], "--allow-empty", 0),
        ("<!DOCTYPE html>\n<html>502</html>\n", &["HTML"], "--skip-invalid --allow-empty", 0),
    ] {
        bed.lab.write("list", "192.0.2.1\n");
        bed.ctl("set load bad list");
        bed.lab.write("list", list);
        bed.try_ctl("set load bad list").ends(1, words);
        bed.drops_only(&["192.0.2.1"], &[]);
        bed.ctl(&format!("set load bad list {option}"));
        bed.drops_only(&[], &["192.0.2.1"]);
        let is_member = |host: &u8| !bed.passes(&Packet::default().from(&format!("10.0.0.{host}")));
        assert_eq!((0..4).filter(is_member).count(), members, "{list}");
    }
    bed.try_ctl("set load bad absent").ends(1, &["absent"]);
}

#[test]
fn a_list_that_covers_our_own_subnet_warns() {
    let bed = testbed("");
    bed.lab.write("list", "198.18.0.0/15\n");
    bed.ctl("set load block list").ends(0, &["198.18.0.0/24", "eth0", "exclude"]);
    bed.reload("[interfaces.eth0]\n[sets.block]\nexclude = ['198.18.0.0/24']");
    assert_eq!(bed.ctl("set load block list").stderr, "");
    bed.drops_only(&["198.18.1.2"], &["198.18.0.2"]);
}

#[test]
fn one_list_is_reloaded_alone() {
    let bed = testbed("");
    let write = |host: u8| {
        bed.lab.write("a", format!("10.0.1.{host}"));
        bed.lab.write("b", format!("10.0.2.{host}"));
    };
    write(1);
    bed.reload(
        "rules = [{ name = 'bad', src = ['@a', '@b'], action = 'drop' }]
        interfaces.eth0 = {}
        sets = { a.files = ['a'], b.files = ['b'] }",
    );
    write(2);
    bed.configure("half-written");
    bed.ctl("reload --set a");
    bed.drops_only(&["10.0.1.2", "10.0.2.1"], &["10.0.1.1", "10.0.2.2"]);
    bed.lab.write("a", "");
    bed.try_ctl("reload --set a").ends(1, &["allow_empty"]);
    bed.drops_only(&["10.0.1.2"], &[]);
}
