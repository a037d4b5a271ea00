//! Measures what the guard does to floods and to real clients, and what its sampling costs.

use std::thread::sleep;
use std::time::{Duration, Instant};

use xdpd_lab::attack::{
    Aim, Behavior, CAPTURES, Clients, CrowdPlan, Errand, Family, Flood, GAME_PORT, GENERATED,
    OVERLOAD_REACTION, Outcome, TCP_PORT, UDP_PORT, UdpService, Victim, real_addresses,
};

use crate::harness::sys::cpu_time;
use crate::results::figure::Figure;
use crate::results::report::{Report, isolated, row};

pub const ENFORCE: &str = "mode = 'enforce'";
const TIMEOUT: Duration = Duration::from_secs(6);
const TIME: Duration = Duration::from_secs(2);
/// The slow service's answers a second, and the rate of the floods that overload it.
const CAPACITY: u32 = 5000;
const OVERLOAD_RATE: u64 = 25_000;

/// Runs `work`, and also returns the percentage of a core that the daemon used meanwhile.
pub fn with_cpu_share<T>(pid: u32, work: impl FnOnce() -> T) -> (T, f64) {
    let (before, start, result) = (cpu_time(pid), Instant::now(), work());
    (result, 100.0 * cpu_time(pid).saturating_sub(before).div_duration_f64(start.elapsed()))
}

fn add(report: &mut Report, name: &str, flood: &Flood) {
    add_to(report, "guard", name, flood, || Victim::start(ENFORCE));
}

/// Adds a row to `table`, for a flood at the victim that `start` returns.
pub fn add_to(
    report: &mut Report,
    table: &'static str,
    name: &str,
    flood: &Flood,
    start: impl FnOnce() -> Victim + Send,
) {
    let (Outcome { delay, stopped, errands, rules, .. }, turnouts, cpu) = isolated(|| {
        let mut victim = start();
        let plans = [CrowdPlan::udp(UDP_PORT), CrowdPlan::tcp(TCP_PORT)];
        let crowds = plans.map(|plan| plan.start(&victim.peer));
        crowds.iter().for_each(|crowd| crowd.wait_until_known());
        let (outcome, cpu) =
            with_cpu_share(victim.daemon.pid(), || victim.attack(flood, TIMEOUT, TIME));
        let turnouts = crowds.map(|crowd| crowd.turnout(outcome.period.clone()));
        (outcome, turnouts, cpu)
    });
    let delay = delay.map_or("never".into(), |delay| format!("{:.1}", delay.as_secs_f64()));
    let columns = [
        "Flood",
        "Stopped after, s",
        "% stopped",
        "Known clients, % at the first try",
        "New clients, % within three",
        "% of other requests failed",
        "Rules",
        "Daemon, % of a core",
    ];
    // Each column shows the worse of the UDP and the TCP crowd.
    let [udp, tcp] = turnouts;
    let figures = row![
        name,
        delay,
        format!("{stopped:.1}"),
        format!("{:.2}", udp.regulars.first_try().min(tcp.regulars.first_try())),
        format!("{:.2}", udp.newcomers.three_tries().min(tcp.newcomers.three_tries())),
        format!("{:.2}", errands.harm()),
        rules.to_string(),
        format!("{cpu:.1}")
    ];
    report.add(table, &columns, figures);
}

/// Adds two rows for a flood that overloads a slow service: with the guard, and without.
fn add_overload(report: &mut Report, name: &str, flood: &Flood) {
    let (comparison, cpu) = isolated(|| {
        let victim = Victim::start(ENFORCE);
        let _service = UdpService::start(GAME_PORT, Behavior::AnswersAtMost(CAPACITY));
        let crowd = CrowdPlan::udp(GAME_PORT).start(&victim.peer);
        crowd.wait_until_known();
        victim.during_waves(&[flood.at(OVERLOAD_RATE)], || {
            let ((), cpu) = with_cpu_share(victim.daemon.pid(), || sleep(OVERLOAD_REACTION));
            (victim.compare_from_now(&crowd, Duration::ZERO), cpu)
        })
    });
    let columns = [
        "Five times what the service can answer",
        "Guard",
        "% stopped",
        "Known clients, % at the first try",
        "New clients, % within three",
        "Daemon, % of a core",
    ];
    for (mode, phase, cpu) in [
        ("on", comparison.guarded, format!("{cpu:.1}")),
        ("off", comparison.unguarded, String::new()),
    ] {
        let figures = row![
            name,
            mode,
            format!("{:.1}", phase.stopped),
            format!("{:.2}", phase.turnout.regulars.first_try()),
            format!("{:.2}", phase.turnout.newcomers.three_tries()),
            cpu
        ];
        report.add("overload", &columns, figures);
    }
}

pub fn floods(report: &mut Report) {
    for name in CAPTURES {
        for (aim, place) in [(Aim::ClosedPorts, "closed ports"), (Aim::Services, "the services")] {
            let Some(flood) = Flood::captured(name, aim) else { continue };
            add(report, &format!("`{name}.pcap` at {place}"), &flood);
        }
    }
    GENERATED.iter().for_each(|&(name, shape)| add(report, name, &Flood::generated(shape)));
    add_overload(
        report,
        "Forged copies of requests",
        &Flood::generated(Flood::requests(GAME_PORT)),
    );
    let botnet = Flood::from_sources(&real_addresses(Family::V4, 500), Flood::requests(GAME_PORT));
    add_overload(report, "Requests from 500 real addresses", &botnet);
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
    for (name, flood) in [
        ("a flood that it stops", Flood::named("Five of these at once")),
        ("one that it keeps searching", Flood::generated(Flood::requests(UDP_PORT))),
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
    victim.rate = 10_000_000;
    let mut top = victim
        .daemon
        .ctl_command("top --count 60")
        .stdout(std::process::Stdio::null())
        .spawn()
        .unwrap();
    let share = |_| with_cpu_share(victim.daemon.pid(), || sleep(Duration::from_secs(1))).1;
    let shares = victim.during(flood, || (0..7).map(share).collect());
    top.kill().and_then(|()| top.wait()).unwrap();
    shares
}
