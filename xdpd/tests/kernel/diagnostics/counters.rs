//! The counter maps grow with the policy, and lose no count while they do.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Instant;

use aya::maps::MapInfo;
use xdpd_lab::frame::Packet;
use xdpd_lab::{Program, Wire, run};

use crate::lifecycle::no_gap::resources::{PINS, files_in};
use crate::support::testbed::{TIMEOUT, Testbed};

/// The per-CPU size of the pinned counter arrays.
pub fn kibibytes_per_cpu() -> u32 {
    let is_counters = |name: &str| {
        ["outcomes", "rule_traffic", "events", "marks"]
            .iter()
            .any(|prefix| name.starts_with(prefix))
    };
    let pins = files_in(&Path::new(PINS).join("ledger-1")).into_iter();
    let maps = pins.filter(|pin| is_counters(pin.file_name().unwrap().to_str().unwrap()));
    let maps = maps.map(|pin| MapInfo::from_pin(pin).unwrap());
    maps.map(|map| map.value_size() * map.max_entries()).sum::<u32>() / 1024
}

#[test]
fn they_grow_with_the_policy_and_keep_every_count() {
    let first = "interfaces.eth0 = {}\n[[rules]]\nname = 'first'\ndport = 9\naction = 'drop'\n";
    let mut bed = Testbed::new(1, first);
    assert_eq!(kibibytes_per_cpu(), 103);
    let rules = (0..2100)
        .map(|n| format!("[[rules]]\nname = 'r{n}'\ndport = {}\naction = 'drop'\n", 100 + n));
    let many = format!("{first}{}", rules.collect::<String>());
    let large = format!(
        "{}{}",
        bed.lab.many_veths(70).replace("]", "]\ndefault = 'tx'"),
        many.replace("interfaces.eth0 = {}", "[interfaces.eth0]")
    );

    let (program, frame) = (bed.program("eth0"), Packet::default().bytes());
    let (is_done, start) = (AtomicBool::new(false), Instant::now());
    let sent = thread::scope(|scope| {
        let sender = scope.spawn(|| {
            let rounds = (0..100_000)
                .take_while(|_| !is_done.load(SeqCst) && start.elapsed() < 10 * TIMEOUT);
            rounds.inspect(|_| assert_eq!(program.run(&frame, 1000).0, Program::DROP)).count()
                as u64
                * 1000
        });
        bed.reload(&large);
        is_done.store(true, SeqCst);
        sender.join().unwrap()
    });
    assert_eq!(kibibytes_per_cpu(), 103 + 48 + 192 + 128);

    // `many9` sorts last by name, so its counters are in the added maps. Its transmit failures are
    // counted in the map that all interfaces share.
    run("ethtool -K far9 gro off");
    Wire::open("far9").repeat(&Packet { dport: 1, ..Packet::default() }.bytes(), 7);
    bed.send(&Packet { dport: 2199, ..Packet::default() }, 3);
    for _ in 0..2 {
        bed.expect("packets_total interface=eth0 action=drop", sent + 3);
        bed.expect("packets_total interface=many9 action=tx", 7);
        bed.expect("tx_dropped_packets_total interface=many9", 7);
        let rules = bed.stats().rules;
        assert_eq!([rules[0].packets, rules[2100].packets], [sent, 3]);
        bed.daemon.kill();
        bed.daemon.resume();
    }
}
