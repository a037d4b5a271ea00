//! Measures how soon a new rule is in force, and how soon a new interface is filtered.

use std::path::Path;
use std::time::Duration;

use xdpd_lab::frame::Packet;
use xdpd_lab::{Daemon, Program, classbench, eventually, run};

use crate::harness::nft;
use crate::harness::subject::Host;
use crate::harness::usage::seconds;
use crate::inputs::rules;
use crate::results::figure::{Figure, grouped};
use crate::results::report::{Goal, Report, isolated, row};

const ROUNDS: u16 = 15;
pub const MANY: usize = 200;
/// A rule like those that the experiments add, so that adding them loads no program.
pub const FIRST_RULE: &str =
    "[[rules]]\nname = 'first'\nproto = 'udp'\ndport = 999\naction = 'tx'\n";

/// Returns the milliseconds that `rule add` takes, and checks that the rule is then in force.
fn add_rule(daemon: &Daemon, interface: &str, port: u16) -> f64 {
    let add = format!("rule add new{port} --proto udp --dport {port} --action tx");
    let time = 1e3 * seconds(|| drop(daemon.ctl(&add)));
    let frame = Packet { dport: port, ..Packet::default() }.bytes();
    assert_eq!(daemon.program(interface).verdict(&frame), Program::TX);
    time
}

pub fn rule_change(report: &mut Report) {
    let all = classbench::load("acl1_10k");
    for count in [10, 1000, 10_000] {
        let rules = &all[..count.min(all.len())];
        let policy = rules::policy(rules);
        let host = Host::start(2, &format!("[interfaces.eth0]\ndefault = 'drop'\n{policy}"), &[]);
        nft::ingress("eth1", &nft::classbench(rules));
        let with_new_feature = Figure(vec![add_rule(&host.daemon, "eth0", 999)]);
        let (mut ours, mut theirs) = (Figure::default(), Figure::default());
        for port in 1..=ROUNDS {
            ours.0.push(add_rule(&host.daemon, "eth0", port));
            let insert = format!("nft insert rule netdev bench filter udp dport {port} drop");
            theirs.0.push(1e3 * seconds(|| drop(run(&insert))));
        }
        let (count, goal) =
            (grouped(rules.len()), if count <= 1000 { Goal::AtMost(3.0) } else { Goal::None });
        report.compare(
            &format!("Add a rule to {count}"),
            "ms",
            &ours,
            ("`nft insert rule`", &theirs),
            goal,
        );
        report.add(
            "new-feature",
            &["Rules", "Add a rule with a new feature, ms"],
            row![count, with_new_feature],
        );
    }
}

/// Deletes a veth and makes it again. Returns the milliseconds from the start of `ip link add`
/// until xdpd has pinned its XDP link.
fn remake_veth(daemon: &Daemon) -> f64 {
    let pin = Path::new("/sys/fs/bpf/xdpd/links/many0");
    run("ip link del many0");
    eventually("the link is gone", || !pin.exists());
    std::thread::sleep(Duration::from_millis(200));
    let time = seconds(|| {
        run("ip link add many0 up type veth peer name far0");
        let pause = |_: &u32| std::thread::sleep(Duration::from_micros(100));
        assert!((0..300_000).inspect(pause).any(|_| pin.exists()), "it was not attached");
    });
    eventually("the status has it", || daemon.interface("many0")["attached"] == true);
    let frame = Packet { dport: 999, ..Packet::default() }.bytes();
    assert_eq!(daemon.program("many0").verdict(&frame), Program::TX);
    1e3 * time
}

pub fn interfaces(report: &mut Report) {
    let [one, many] = [1, MANY].map(|count| {
        isolated(|| {
            let host = Host::with_interfaces(count, FIRST_RULE);
            let rules: Figure =
                (1..=ROUNDS).map(|port| add_rule(&host.daemon, "many0", port)).collect();
            (rules, (0..7).map(|_| remake_veth(&host.daemon)).collect::<Figure>())
        })
    });
    let (peer, goal) = ("xdpd, 1 interface", Goal::AtMost(3.0));
    report.compare("Add a rule, with 200 interfaces", "ms", &many.0, (peer, &one.0), goal);
    report.compare("Filter a remade veth, among 200", "ms", &many.1, (peer, &one.1), goal);
}
