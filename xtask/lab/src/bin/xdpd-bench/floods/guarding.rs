//! Measures what the guard does to floods and to real clients, and what its sampling costs.

use std::thread::sleep;
use std::time::{Duration, Instant};

use xdpd_lab::attack::{Aim, CAPTURES, Clients, Errand, Flood, GENERATED, Outcome, Victim};

use crate::harness::sys::cpu_time;
use crate::results::figure::Figure;
use crate::results::report::{Report, isolated, row};

const ENFORCE: &str = "mode = 'enforce'";
const TIMEOUT: Duration = Duration::from_secs(6);
const TIME: Duration = Duration::from_secs(2);

fn add(report: &mut Report, name: &str, flood: &Flood) {
    let Outcome { delay, stopped, errands, rules } = isolated(|| {
        let victim = Victim::start(ENFORCE);
        victim.learn();
        victim.attack(flood, TIMEOUT, TIME)
    });
    let delay = delay.map_or("never".into(), |delay| format!("{:.1}", delay.as_secs_f64()));
    let columns = ["Flood", "Stopped after, s", "% stopped", "% of requests failed", "Rules"];
    let figures = row![
        name,
        delay,
        format!("{stopped:.1}"),
        format!("{:.2}", errands.harm()),
        rules.to_string()
    ];
    report.add("guard", &columns, figures);
}

pub fn floods(report: &mut Report) {
    for name in CAPTURES {
        for (aim, place) in [(Aim::ClosedPorts, "closed ports"), (Aim::Services, "the services")] {
            let Some(flood) = Flood::captured(name, aim) else { continue };
            add(report, &format!("`{name}.pcap` at {place}"), &flood);
        }
    }
    GENERATED.iter().for_each(|&(name, shape)| add(report, name, &Flood::generated(shape)));
}

pub fn rushes(report: &mut Report) {
    for (name, errand) in [
        ("A rush of TCP clients", Errand::TcpRequest),
        ("A rush of UDP clients", Errand::UdpRequest),
        ("Downloads", Errand::Download),
        ("Lookups", Errand::Lookup),
    ] {
        let (tally, guard) = isolated(|| {
            let victim = Victim::start("mode = 'enforce'\nthreshold = '1000/s'");
            victim.learn();
            let (start, mut rush) =
                (Instant::now(), Clients::start(&victim.peer, &[errand; 4], Duration::ZERO));
            sleep(TIME);
            let guard = victim.guard();
            rush.stop();
            (rush.tally(start), guard)
        });
        let rate = format!("{:.0}", tally.done as f64 / TIME.as_secs_f64());
        let columns =
            ["No flood, and a threshold of 1000/s", "Requests a second", "Failed", "Rules"];
        report.add(
            "rushes",
            &columns,
            row![name, rate, tally.failed.len().to_string(), guard["rules"].to_string()],
        );
    }
}

pub fn sampling(report: &mut Report) {
    let columns = ["Sampling", "Figure", "Target"];
    let like_requests = |packet: xdpd_lab::frame::Packet, random: &mut fastrand::Rng| {
        packet.with(|packet| packet.payload = Errand::request(random.u64(..1000)).into())
    };
    for (name, flood) in [
        ("a flood that it stops", Flood::named("Five of these at once")),
        ("one that it keeps searching", Flood::generated(like_requests)),
    ] {
        let share = isolated(|| daemon_share(&flood));
        report.add(
            "sampling",
            &columns,
            row![format!("% of a core for the daemon, under {name}"), share, "≤ 5"],
        );
    }
}

/// Returns the percentage of a core that the daemon uses under a flood at full speed, while the
/// guard, sFlow and `top` all read samples.
fn daemon_share(flood: &Flood) -> Figure {
    let mut victim = Victim::start(&format!("{ENFORCE}\n[sflow]\ncollector = '127.0.0.1'"));
    let _collector = std::net::UdpSocket::bind("127.0.0.1:6343").unwrap();
    victim.learn();
    victim.rate = 10_000_000;
    let mut top = victim
        .daemon
        .ctl_command("top --count 60")
        .stdout(std::process::Stdio::null())
        .spawn()
        .unwrap();
    let share = |_| {
        let (before, ()) = (cpu_time(victim.daemon.pid()), sleep(Duration::from_secs(1)));
        100.0 * cpu_time(victim.daemon.pid()).saturating_sub(before).as_secs_f64()
    };
    let shares = victim.during(flood, || (0..7).map(share).collect());
    top.kill().and_then(|()| top.wait()).unwrap();
    shares
}
