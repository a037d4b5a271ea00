//! A policy change rebuilds only what it affects, and never replaces the program on an XDP link.

use std::collections::BTreeSet;
use std::thread;

use xdpd_lab::frame::Packet;
use xdpd_lab::{Program, eventually, run, scaled};
use xdpd_proto::v1::AddEntriesRequest;

use crate::support::probe::{drops, program_id};
use crate::support::testbed::Testbed;

fn policy_programs(bed: &Testbed) -> BTreeSet<u32> {
    let plain = bed
        .loaded_programs()
        .into_iter()
        .filter(|program| program.name_as_str() == Some("xdpd_plain"));
    plain.map(|program| program.id()).collect()
}

fn to_port(dport: u16) -> Packet {
    Packet { dport, ..Packet::default() }
}

#[test]
fn no_change_replaces_the_program_on_a_link() {
    let mut bed = Testbed::new(2, "[interfaces.eth0]");
    let program = program_id("eth0");
    bed.lab.write("list", "10.0.0.0/8\n");
    for line in [
        "rule add a --dport 1 --action drop",
        "block 192.0.2.1",
        "set load big list",
        "pool set both --cpus 0-1",
        "rule add b --src @big --limit 5/s --action cpu:both",
        "rule add c --dport 2 --action xsk",
        "attach eth1",
        "attach eth0 --default drop --confirm 1h",
        "rollback",
        "top --count 1 --interval 50ms",
        "reload",
    ] {
        bed.ctl(line);
        assert_eq!(program_id("eth0"), program, "{line}");
    }
    run("ip link property add dev eth0 altname uplink");
    bed.reload("[interfaces.uplink]");
    bed.daemon.kill();
    bed.daemon.resume();
    assert_eq!(program_id("eth0"), program);
    assert!(drops("eth0", "192.0.2.1") && !drops("eth0", "192.0.2.2"));
    bed.send(&to_port(1), 3);
    bed.expect("dropped_packets_total interface=uplink reason=rule", 3);
}

#[test]
fn a_change_that_needs_no_new_feature_loads_nothing() {
    let bed = Testbed::new(1, "[interfaces.eth0]");
    bed.ctl("rule add first --dport 1 --action drop");
    let program = bed.policy_program().id();
    // Make more changes than the rule map has banks, so that banks are reused.
    for port in 2..40 {
        bed.ctl(&format!("rule add r{port} --dport {port} --action drop"));
        assert!(!bed.passes(&to_port(port)) && bed.passes(&to_port(port + 1)));
    }
    for line in ["rule del r2", "block 192.0.2.1", "attach eth0 --malformed pass", "top --count 1"]
    {
        bed.ctl(line);
    }
    assert!(bed.passes(&to_port(2)) && drops("eth0", "192.0.2.1"));
    assert_eq!(bed.policy_program().id(), program);
}

#[test]
fn interfaces_with_the_same_features_share_their_programs() {
    let (mut bed, count) = (Testbed::stopped(0, ""), scaled(40, 4));
    bed.configure(&bed.lab.many_veths(count));
    bed.daemon.resume();
    bed.ctl("rule add all --dport 1 --action drop");
    bed.ctl("rule add own --interfaces many1 --dport 2 --action drop");
    eventually("one program is left", || policy_programs(&bed).len() == 1);
    let verdicts =
        |port| ["many0", "many1"].map(|device| bed.program(device).verdict(&to_port(port).bytes()));
    assert_eq!([1, 2].map(verdicts), [[Program::DROP; 2], [Program::PASS, Program::DROP]]);

    let programs = policy_programs(&bed);
    run("ip link del many1");
    run("ip link add many1 up type veth peer name far1");
    eventually("it is filtered again", || {
        program_id("many1").is_some_and(|id| bed.interface("many1")["program_id"] == id)
    });
    assert_eq!((verdicts(2), policy_programs(&bed)), ([Program::PASS, Program::DROP], programs));
    bed.ctl("rule add bounce --interfaces many0 --dport 3 --action tx");
    eventually("two programs are left", || policy_programs(&bed).len() == 2);
    assert_eq!(verdicts(3), [Program::TX, Program::PASS]);
}

/// A bank holds one version of the compiled rules. Both policies drop the packet, but with their
/// rules in opposite order, so a packet that saw parts of both would pass.
#[test]
fn a_packet_sees_one_bank_whole() {
    let rule = |name, sport, dport| {
        format!("{{ name = '{name}', sport = {sport}, dport = {dport}, action = 'drop' }}")
    };
    let [hit, miss] = [rule("hit", 40000, 9), rule("miss", 1, 1)];
    let policies = [[&hit, &miss], [&miss, &hit]]
        .map(|[a, b]| format!("rules = [{a}, {b}]\n[interfaces.eth0]"));
    let bed = Testbed::new(1, &policies[0]);
    let (program, frame, loaded) =
        (bed.program("eth0"), to_port(9).bytes(), bed.policy_program().id());
    thread::scope(|scope| {
        let reloads = scope.spawn(|| {
            (1..scaled(200, 12)).for_each(|round| drop(bed.reload(&policies[round % 2])))
        });
        for _ in (0..100_000).take_while(|_| !reloads.is_finished()) {
            program.run(&frame, 20_000);
        }
    });
    bed.expect("packets_total action=pass", 0);
    assert!(bed.metrics().sum("packets_total action=drop") > 0);
    assert_eq!(bed.policy_program().id(), loaded);
}

/// Revision numbers show the order without a clock: a ban that is sent after the slow change gets a
/// lower revision.
#[test]
fn bans_go_ahead_of_a_change_that_is_being_built_and_none_is_lost() {
    let bed = Testbed::new(1, "[interfaces.eth0]");
    let hosts = (0..scaled(1_000_000u32, 60_000))
        .map(|n| format!("{}\n", std::net::Ipv4Addr::from(n * 997)));
    bed.lab.write("list", hosts.collect::<String>());
    bed.ctl("set load big list");
    let source = |number: u32| std::net::Ipv4Addr::from(0xF000_0000 + number * 257).to_string();
    let (bans, overtook) = bed.call(async |mut client| {
        let ban = |entry| AddEntriesRequest {
            set: "block".into(),
            entries: vec![entry],
            ..Default::default()
        };
        let mut other = client.clone();
        let half = AddEntriesRequest { force: true, ..ban("0.0.0.0/1".into()) };
        let wide = tokio::spawn(async move { other.add_entries(half).await });
        let mut revisions = Vec::new();
        while !wide.is_finished() && revisions.len() < 100_000 {
            revisions.push(
                client
                    .add_entries(ban(source(revisions.len() as u32)))
                    .await
                    .unwrap()
                    .into_inner()
                    .revision,
            );
        }
        let wide = wide.await.unwrap().unwrap().into_inner().revision;
        (revisions.len() as u32, revisions.iter().filter(|&&revision| revision < wide).count())
    });
    assert!(overtook >= 5, "only {overtook} bans went ahead");
    let sources: Vec<_> = (0..bans).map(source).chain(["1.2.3.4".into()]).collect();
    bed.drops_only(
        &sources.iter().map(String::as_str).collect::<Vec<_>>(),
        &["198.51.100.1", &source(bans)],
    );
}
