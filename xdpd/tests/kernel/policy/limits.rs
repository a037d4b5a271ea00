//! Rate limits. Most rates are so slow that only the burst counts, which makes the counts exact.

use std::net::Ipv4Addr;
use std::thread;
use std::time::Instant;

use xdpd_lab::frame::{Packet, SYN, TCP};
use xdpd_lab::{Program, eventually, pin_to_cpu, scaled};

use crate::support::testbed::Testbed;

fn config(limit: &str) -> String {
    format!(
        "interfaces.eth0 = {{}}
        [[rules]]\nname = 'limited'\ndport = 9\nlimit = {limit}\naction = 'pass'"
    )
}

fn admitted(program: &Program, source: &str, count: usize) -> usize {
    let frame = Packet::default().from(source).bytes();
    (0..count).filter(|_| program.verdict(&frame) == Program::PASS).count()
}

/// One packet from each of many sources in 64.0.0.0/8.
fn spoofed(count: u32) -> impl Iterator<Item = Vec<u8>> {
    let mut frame = Packet::default().bytes();
    (0..count).map(move |number| {
        frame[26..30].copy_from_slice(&(64 << 24 | number).to_be_bytes());
        frame.clone()
    })
}

#[test]
fn syns_from_two_cpus_share_one_burst() {
    for per in ["rule", "src"] {
        let bed = Testbed::new(2, "interfaces = { eth0 = {}, eth1 = {} }");
        bed.ctl(&format!(
            "rule add syn --tcp-flags syn,!ack --limit 1/h --burst 10 --per {per} --action pass"
        ));
        let syn =
            Packet { proto: TCP, flags: SYN, ..Packet::default() }.to("192.0.2.1", 80).bytes();
        thread::scope(|scope| {
            for (cpu, peer) in bed.peers.iter().enumerate() {
                let (wire, syn) = (peer.wire(), &syn);
                scope.spawn(move || (pin_to_cpu(cpu), wire.repeat(syn, 50)));
            }
        });
        bed.expect("dropped_packets_total reason=limit", 90);
        bed.expect("packets_total action=pass", 10);
        bed.expect("cpu_packets_total cpu=1", 50);
        bed.expect("rule_packets_total rule=syn", 100);
    }
}

#[also_on(arm64)]
#[test]
fn racing_cpus_admit_exactly_the_burst() {
    let burst = scaled(100_000, 2000);
    let bed =
        Testbed::new(1, &config(&format!("{{ rate = '20/h', burst = {burst}, per = 'src' }}")));
    let program = &bed.program("eth0");
    let start = Instant::now();
    let total: usize = thread::scope(|scope| {
        let race =
            |cpu| scope.spawn(move || (pin_to_cpu(cpu), admitted(program, "10.0.0.1", burst)).1);
        [0, 1].map(race).map(|racer| racer.join().unwrap()).iter().sum()
    });
    let earned = (start.elapsed().as_secs() + 90) as usize / 180;
    assert!((burst..=burst + earned).contains(&total), "{total}");
}

#[test]
fn many_sources_get_the_rules_rate() {
    let bed = Testbed::new(1, &config("{ rate = '1000/s', burst = 100 }"));
    let (program, start) = (bed.program("eth0"), Instant::now());
    let frames = spoofed(scaled(100_000, 10_000));
    let passed = frames.filter(|frame| program.verdict(frame) == Program::PASS).count();
    let allowed = 1000.0 * start.elapsed().as_secs_f64() + 100.0;
    println!("{passed} passed of {allowed:.0} allowed");
    assert!(passed >= 100 && passed as f64 <= allowed * 1.05);
    eventually("the bucket refills", || admitted(&program, "10.0.0.1", 50) == 50);
}

#[also_on(arm64)]
#[test]
fn a_spoofed_flood_neither_frees_the_heavy_nor_starves_the_quiet() {
    let bed = Testbed::new(1, &config("{ rate = '1/h', burst = 3, per = 'src' }"));
    let program = bed.program("eth0");
    let group =
        |network: u32| (0..250).map(move |host| Ipv4Addr::from(network << 24 | host).to_string());
    group(10).for_each(|heavy| assert_eq!(admitted(&program, &heavy, 5), 3));
    // Twice as many sources as there are token buckets.
    for frame in spoofed(scaled(2 << 20, 20_000)) {
        program.verdict(&frame);
    }
    group(10).for_each(|heavy| assert_eq!(admitted(&program, &heavy, 5), 0, "{heavy}"));
    group(11).for_each(|quiet| assert_eq!(admitted(&program, &quiet, 5), 3, "{quiet}"));
}

#[test]
fn sources_share_by_prefix() {
    let bed = Testbed::new(1, &config("{ rate = '1/h', burst = 4, per = 'src', prefix4 = 24 }"));
    let program = bed.program("eth0");
    let sources = [
        "10.0.0.1",
        "10.0.0.255",
        "10.0.1.0",
        "2001:db8::1",
        "2001:db8::f:0:0:2",
        "2001:db8:0:1::",
    ];
    assert_eq!(sources.map(|source| admitted(&program, source, 3)), [3, 1, 3, 3, 1, 3]);
}

#[test]
fn a_source_over_its_limit_does_not_use_up_the_total() {
    let limits = "[{ rate = '1/h', burst = 12 }, { rate = '1/h', burst = 5, per = 'src' }]";
    let bed = Testbed::new(1, &config(limits));
    let (program, sources) =
        (bed.program("eth0"), ["10.0.0.1", "10.0.0.2", "10.0.0.3", "10.0.0.4"]);
    assert_eq!(sources.map(|source| admitted(&program, source, 100)), [5, 5, 2, 0]);
}

#[also_on(arm64)]
#[test]
fn bit_rates_count_frame_bytes() {
    let bed = Testbed::new(1, &config("{ rate = '8bit', burst = 10000 }"));
    bed.send(&Packet { payload: vec![0; 958], ..Packet::default() }.to("192.0.2.1", 9), 30);
    bed.expect("dropped_packets_total reason=limit", 20);
    bed.expect("bytes_total action=pass", 10_000);
}

#[test]
fn state_survives_a_reload() {
    for per in ["rule", "src"] {
        let limited = config(&format!("{{ rate = '1/h', burst = 10, per = '{per}' }}"));
        let bed = Testbed::new(1, &limited);
        assert_eq!(admitted(&bed.program("eth0"), "10.0.0.1", 7), 7);
        bed.reload(&limited.replace(
            "[[rules]]",
            "[[rules]]\nname = 'new'\ndport = 1\naction = 'drop'\n[[rules]]",
        ));
        assert_eq!(admitted(&bed.program("eth0"), "10.0.0.1", 7), 3);
        bed.expect("rule_packets_total rule=limited", 14);
    }
}

#[test]
fn a_flood_gets_no_more_than_the_rate_and_no_less() {
    let bed = Testbed::new(1, &config("{ rate = '1000/s', burst = 1000 }"));
    let (program, frame, start) = (bed.program("eth0"), Packet::default().bytes(), Instant::now());
    let mut last_start = start;
    while start.elapsed().as_millis() < 500 {
        last_start = Instant::now();
        program.run(&frame, scaled(100_000, 5000));
    }
    let (least, most) = (last_start - start, start.elapsed());
    let counts = bed.metrics();
    let earned = u128::from(counts.sum("packets_total action=pass")) - 1000;
    assert!((least.as_millis() * 8 / 10..=most.as_millis() + 11).contains(&earned), "{earned}");
    let limited = counts.sum("rule_limited_packets_total");
    assert_eq!(limited, counts.sum("dropped_packets_total reason=limit"));
}

#[test]
fn a_flood_at_one_limit_shuts_no_other() {
    let rules = |burst| {
        let rule = |port| {
            let limit = format!("limit = {{ rate = '1/h', burst = {burst} }}");
            format!("[[rules]]\nname = 'r{port}'\ndport = {port}\n{limit}\naction = 'pass'\n")
        };
        format!("[interfaces.eth0]\n{}", (1..=33).map(rule).collect::<String>())
    };
    let bed = Testbed::new(1, &rules(5));
    // Each CPU caches which limits are refusing packets, and these two rules share a slot in that
    // cache.
    let [first, last] = [1, 33].map(|dport| Packet { dport, ..Packet::default() });
    let program = bed.program("eth0");
    for _ in 0..5 {
        program.run(&first.bytes(), 1000);
        assert_eq!(program.verdict(&last.bytes()), Program::PASS);
    }
    bed.reload(&rules(7));
    bed.program("eth0").run(&first.bytes(), 1000);
    bed.expect("packets_total action=pass", 5 + 5 + 7);
}
