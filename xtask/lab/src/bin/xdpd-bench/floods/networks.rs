//! Measures the guard for servers behind a router or a bridge.

use std::fs;
use std::thread::sleep;
use std::time::{Duration, Instant};

use fastrand::Rng;
use xdpd_lab::attack::{Flood, Forwarding, GENERATED, TCP_PORT, Victim, customer, customer6};
use xdpd_lab::eventually;

use super::guarding::{ENFORCE, add_to, with_cpu_share};
use crate::results::figure::Figure;
use crate::results::report::{Report, isolated, row};

const SECOND: Duration = Duration::from_secs(1);

/// Sends each flood through one way of forwarding, in turn. Every other server drops in silence.
pub fn floods(report: &mut Report) {
    let in_24 = |random: &mut Rng| customer(random.u16(..256));
    let spread = [
        ("Random UDP across a /24", Flood::aimed(in_24, Flood::closed_ports)),
        ("SYNs across a /24", Flood::aimed(in_24, Flood::syns(TCP_PORT..TCP_PORT + 1))),
        (
            "NTP reflection across a /16",
            Flood::aimed(|random| customer(random.u16(..)), Flood::reflection(123)),
        ),
        (
            "Random UDP across a /48",
            Flood::aimed(|random| customer6(random.u16(..)), Flood::closed_ports),
        ),
    ];
    let floods =
        GENERATED.iter().map(|&(name, shape)| (name, Flood::generated(shape))).chain(spread);
    for (number, ((name, flood), forwarding)) in
        floods.zip(Forwarding::ALL.into_iter().cycle()).enumerate()
    {
        let is_silent = number % 2 == 0;
        let name =
            format!("{name} ({}{})", forwarding.word(), if is_silent { ", silent" } else { "" });
        add_to(report, "behind", &name, &flood, || {
            let victim = Victim::behind(forwarding, ENFORCE);
            if is_silent {
                victim.drop_in_silence();
            }
            victim
        });
    }
}

pub fn victims(report: &mut Report) {
    let mut add = |name: &str, figure: Figure, target: &str| {
        report.add("victims", &["Many customers", "Figure", "Target"], row![name, figure, target])
    };
    add(
        "Seconds to stop 5,000 packets a second, beside 100,000 for others",
        (0..3).map(|_| isolated(small_customer)).collect(),
        "≤ 1",
    );
    let many = [(); 3].map(|()| isolated(many_victims));
    add(
        "256 victims: seconds until all their 512 vectors have rules",
        many.iter().map(|run| run[0]).collect(),
        "",
    );
    add("256 victims: % stopped then", many.iter().map(|run| run[1]).collect(), "≥ 99");
    add("256 victims: % of a core for the daemon", many.iter().map(|run| run[2]).collect(), "≤ 10");
    let (share, megabytes) = isolated(busy_addresses);
    add("65,536 busy addresses: % of a core for the daemon", share, "≤ 10");
    add("65,536 busy addresses: the daemon's heap, MB", [megabytes].into_iter().collect(), "");
}

fn small_customer() -> f64 {
    let network = "networks.small = { prefixes = ['10.1.0.8/29'], threshold = '4000/s' }";
    let victim = Victim::behind(Forwarding::Forward, &format!("{ENFORCE}\n{network}"));
    let (others, flood) =
        (Flood::busy_customers(4096), Flood::aimed(|_| customer(9), Flood::closed_ports));
    victim.beside(others.at(100_000), || {
        sleep(2 * SECOND);
        let (start, stopped_at) = (
            Instant::now(),
            victim.during_waves(&[flood.at(5000)], || victim.until_stopped(6 * SECOND)),
        );
        stopped_at.map_or(f64::INFINITY, |time| (time - start).as_secs_f64())
    })
}

/// Returns the seconds, the percentage that was stopped, and the daemon's share of a core.
fn many_victims() -> [f64; 3] {
    let victim = Victim::behind(Forwarding::Forward, &format!("{ENFORCE}\nthreshold = '200/s'"));
    victim.refuse_without_limit();
    let flood = Flood::at_many(256);
    sleep(2 * SECOND);
    let start = Instant::now();
    victim.during(&flood, || {
        eventually("every vector has its rule", || victim.guard()["rules"].as_u64() >= Some(512));
        let seconds = start.elapsed().as_secs_f64();
        let (residue, share) = with_cpu_share(victim.daemon.pid(), || victim.residue(3 * SECOND));
        [seconds, 100.0 * (1.0 - residue), share]
    })
}

/// The guard sees 5,000 requests a second, so it takes a minute to meet nearly every address.
fn busy_addresses() -> (Figure, f64) {
    let victim = Victim::behind(Forwarding::Forward, ENFORCE);
    let (traffic, pid) = (Flood::busy_customers(1 << 16), victim.daemon.pid());
    let shares = victim.beside(traffic.at(100_000), || {
        sleep(60 * SECOND);
        (0..7).map(|_| with_cpu_share(pid, || sleep(SECOND)).1).collect()
    });
    assert_eq!(victim.attacks(), [] as [serde_json::Value; 0]);
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let kilobytes = status
        .split_once("RssAnon:")
        .and_then(|(_, rest)| rest.split_whitespace().next()?.parse::<f64>().ok());
    (shares, kilobytes.unwrap() / 1000.0)
}
