//! Measures how soon a ban reaches every host of a fleet.

use std::fs::File;
use std::net::Ipv4Addr;
use std::thread::sleep;
use std::time::Duration;

use xdpd_lab::fleet::{self, Host};
use xdpd_lab::{Lab, Program, Ran, eventually};

use super::bans::verdict;
use crate::harness::usage::{memory, seconds};
use crate::inputs::prefixes::{List, lines};
use crate::results::figure::Figure;
use crate::results::report::{Goal, Report, row};

const ROUNDS: u32 = 50;
const MANY: usize = 100_000;

/// Returns the milliseconds from the start of each command until every host drops the source.
fn bans(hosts: &[Host], first: u32, flag: &str) -> Figure {
    let programs: Vec<_> = hosts.iter().map(|host| host.program("wire")).collect();
    let ban = |round: u32| {
        sleep(Duration::from_millis(50));
        let source = Ipv4Addr::from(0xF000_0000 + first + round);
        1e3 * seconds(|| {
            hosts[round as usize % hosts.len()].ctl(&format!("block {source} --ttl 1h {flag}"));
            let has_all =
                || programs.iter().all(|program| verdict(program, source) == Program::DROP);
            assert!((0..10_000).any(|_| has_all()), "the ban did not arrive");
        })
    };
    (0..ROUNDS).map(ban).collect()
}

pub fn fleet(report: &mut Report) {
    let lab = Lab::enter();
    let (_cluster, mut hosts) = fleet::start(&lab, [""; 3]);
    let mut note =
        |work: &str, figure: Figure| report.add("fleet", &["Work", "Figure"], row![work, figure]);
    let one = |figure: f64| Figure(vec![figure]);
    note("A local ban, ms", bans(&hosts[..1], 0, ""));
    hosts[0].ctl("set destroy block");
    let few = bans(&hosts, 100, "--fleet");
    note("A fleet ban on all three hosts, ms", few.clone());

    let (heap, list) = (memory(hosts[1].pid(), "RssAnon:"), lines(&List::ipv4(MANY).prefixes));
    let have_all = |hosts: &[Host]| {
        let count = MANY as u64 + u64::from(ROUNDS);
        eventually("all have all", || hosts.iter().all(|host| host.entries("block") == count));
    };
    let input = File::open(lab.write("list", list)).unwrap();
    let time = seconds(|| {
        Ran::of(hosts[0].ctl_command("block - --fleet --ttl 1h").stdin(input)).ok();
        have_all(&hosts);
    });
    note("100,000 bans, whole on all three, s", one(time));
    sleep(Duration::from_secs(3));
    note("A host's heap for them, MiB", one(memory(hosts[1].pid(), "RssAnon:") - heap));
    let database = lab.dir().join("m0.etcd/member/snap/db").metadata().unwrap().len();
    note("etcd's database, MiB", one(database as f64 / f64::from(1 << 20)));

    hosts[2].daemon.stop();
    Ran::of(hosts[2].command().args(["--cleanup", "--purge"])).ok();
    let time = seconds(|| {
        hosts[2].daemon.resume();
        have_all(&hosts[2..]);
    });
    note("A new host starts and has them all, s", one(time));
    let beside = bans(&hosts, 200, "--fleet");
    note("A fleet ban beside them, ms", beside.clone());
    let slowest = one(few.quantile(1.0).max(beside.quantile(1.0)));
    report.compare(
        "Slowest of 100 fleet bans",
        "ms",
        &slowest,
        ("the limit", &one(200.0)),
        Goal::AtMost(1.0),
    );
}
