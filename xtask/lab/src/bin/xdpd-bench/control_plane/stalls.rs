//! Measures the slowest ban while the daemon is busy with something else.

use std::fs::File;
use std::net::Ipv4Addr;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::thread::{self, sleep};
use std::time::{Duration, Instant, SystemTime};

use xdpd_lab::{Daemon, Program, Web, eventually};
use xdpd_proto::v1::{AddEntriesRequest, Entry, LoadSetRequest};

use super::bans::{ban_of, runtime, verdict};
use super::rule_changes::{FIRST_RULE, MANY};
use crate::harness::subject::Host;
use crate::harness::usage::{memory, seconds};
use crate::inputs::prefixes::{List, lines};
use crate::results::figure::Figure;
use crate::results::report::{Goal, Report, isolated, row};

const ROUNDS: u32 = 3;
/// Bans go on for this long after the work, so that they also overlap the daemon's clean-up.
const TAIL_TIME: Duration = Duration::from_millis(1500);
const MAX_WORK: Duration = Duration::from_secs(300);
const MAX_BANS: u32 = 1 << 20;

/// Bans one address after another, over one connection.
struct BanClient<'a> {
    daemon: &'a Daemon,
    count: u32,
}

impl BanClient<'_> {
    /// Bans until `is_done` accepts the number of bans so far. Returns each ban's milliseconds.
    fn ban_until(&mut self, mut is_done: impl FnMut(usize) -> bool) -> Figure {
        let (runtime, mut times) = (runtime(), Figure::default());
        let mut client = runtime.block_on(self.daemon.client());
        // The addresses are scattered over 240.0.0.0/4, which no list here covers.
        let source =
            |count: u32| Ipv4Addr::from(0xF000_0000 | count.wrapping_mul(0x9E37_79B1) >> 4);
        while !is_done(times.0.len()) && self.count < MAX_BANS {
            self.count += 1;
            let ban = client.add_entries(ban_of(source(self.count)));
            times.0.push(1e3 * seconds(|| drop(runtime.block_on(ban).unwrap())));
        }
        assert_eq!(verdict(&self.daemon.program("many0"), source(self.count)), Program::DROP);
        times
    }

    fn idle(&mut self) -> f64 {
        self.ban_until(|count| count == 200).median()
    }

    fn slowest_during(&mut self, work: impl FnOnce() + Send) -> Slowest {
        let (probe, is_over) = (self.daemon.path("probe"), AtomicBool::new(false));
        thread::scope(|scope| {
            let worker = scope.spawn(|| (work(), sleep(TAIL_TIME)));
            let prober = scope.spawn(|| slowest_sync(&probe, &is_over));
            let ban = self.ban_until(|_| worker.is_finished()).quantile(1.0);
            is_over.store(true, Ordering::Relaxed);
            Slowest { ban, sync: prober.join().unwrap() }
        })
    }
}

/// The slowest ban and the slowest bare fsync during some work, in milliseconds.
#[derive(Clone, Copy)]
struct Slowest {
    ban: f64,
    sync: f64,
}

/// Returns the slowest fsync of a scratch file. A ban waits for the disk, so this shows how much of
/// a stall the disk alone causes.
fn slowest_sync(path: &Path, is_over: &AtomicBool) -> f64 {
    let (file, start, mut slowest) = (File::create(path).unwrap(), Instant::now(), 0f64);
    while !is_over.load(Ordering::Relaxed) && start.elapsed() < MAX_WORK {
        let sync = || file.write_all_at(&[0; 4096], 0).and_then(|()| file.sync_all()).unwrap();
        slowest = slowest.max(1e3 * seconds(sync));
        sleep(Duration::from_millis(5));
    }
    slowest
}

fn compare(report: &mut Report, what: &str, bans: &Figure, idle: &Figure) {
    let work = format!("Slowest ban: {what}");
    report.compare(&work, "ms", bans, ("an idle ban", idle), Goal::AtMost(50.0));
}

/// Adds rounds to the report. Each round is paired with the time of a ban on the idle daemon.
fn note(report: &mut Report, what: &str, rounds: &[(Slowest, f64)]) {
    let bans: Figure = rounds.iter().map(|round| round.0.ban).collect();
    let syncs: Figure = rounds.iter().map(|round| round.0.sync).collect();
    compare(report, what, &bans, &rounds.iter().map(|round| round.1).collect());
    let columns = ["During", "Slowest ban, ms", "Slowest bare sync, ms"];
    report.add("slowest-sync", &columns, row![what, bans, syncs]);
}

fn measure(report: &mut Report, what: &str, ban_client: &mut BanClient, work: impl Fn() + Sync) {
    let round = |_| {
        let idle = ban_client.idle();
        (ban_client.slowest_during(&work), idle)
    };
    note(report, what, &(0..ROUNDS).map(round).collect::<Vec<_>>());
}

pub fn slowest_ban(report: &mut Report) {
    for part in [with_many_interfaces, from_empty, beside_ten_million, feed, mass_expiry] {
        isolated(|| part(report));
    }
}

fn with_many_interfaces(report: &mut Report) {
    let host = Host::with_interfaces(MANY, FIRST_RULE);
    let (daemon, ban_client) = (&host.daemon, &mut BanClient { daemon: &host.daemon, count: 0 });
    measure(report, "rule edits, 200 interfaces", ban_client, || {
        // The second rule needs a new feature, so adding it loads programs.
        for rule in ["a --dport 1 --action tx", "b --hop-limit 1 --action drop"] {
            daemon.ctl(&format!("rule add {rule}"));
        }
        ["a", "b"].iter().for_each(|name| drop(daemon.ctl(&format!("rule del {name}"))));
    });
    measure(report, "`top` and `capture` start", ban_client, || {
        daemon.ctl("top --count 2 --interval 200ms");
        let mut capture = daemon.ctl_command("capture --interface many0 -w packets");
        let mut capture = capture.stderr(Stdio::null()).spawn().unwrap();
        sleep(Duration::from_millis(500));
        capture.kill().and_then(|()| capture.wait()).unwrap();
    });
}

fn from_empty(report: &mut Report) {
    let rounds = [(); ROUNDS as usize].map(|()| {
        isolated(|| {
            let host = Host::with_interfaces(1, "");
            let mut ban_client = BanClient { daemon: &host.daemon, count: 0 };
            let (first, idle) =
                (ban_client.ban_until(|count| count == 1).median(), ban_client.idle());
            let list = List::ipv4(100_000);
            let grow = || {
                host.daemon.call(async |mut client| {
                    for batch in list.prefixes.chunks(100) {
                        let entries = lines(batch).lines().map(String::from).collect();
                        let request = AddEntriesRequest {
                            set: "block".into(),
                            entries,
                            ..Default::default()
                        };
                        client.add_entries(request).await.unwrap();
                    }
                })
            };
            (first, ban_client.slowest_during(grow), idle)
        })
    });
    let (first, idle) = (rounds.map(|round| round.0), rounds.map(|round| round.2));
    compare(report, "the first", &Figure(first.into()), &Figure(idle.into()));
    note(report, "a table grows to 100,000", &rounds.map(|round| (round.1, round.2)));
}

fn beside_ten_million(report: &mut Report) {
    let host = Host::with_interfaces(1, "");
    let (daemon, ban_client) = (&host.daemon, &mut BanClient { daemon: &host.daemon, count: 0 });
    host.lab.write("list.txt", lines(&List::ipv4(10_000_000).prefixes));
    daemon.ctl("set load big list.txt");
    daemon.ctl("rule add big --src @big --action drop");
    let wide = std::sync::Mutex::new(Figure::default());
    measure(report, "a /1 beside 10,000,000", ban_client, || {
        wide.lock().unwrap().0.push(seconds(|| drop(daemon.ctl("block --force 0.0.0.0/1"))));
        daemon.ctl("unblock 0.0.0.0/1");
    });
    measure(report, "a rollback beside 10,000,000", ban_client, || {
        daemon.ctl("set add big 192.0.2.0/25 --confirm 1h");
        daemon.ctl("rollback");
    });
    let wide = wide.into_inner().unwrap();
    report.add(
        "heavy-changes",
        &["Work", "Figure"],
        row!["The ban of a /1 beside 10,000,000 entries, s", wide],
    );
}

fn feed(report: &mut Report) {
    let host = Host::with_interfaces(1, "");
    let (daemon, ban_client) = (&host.daemon, &mut BanClient { daemon: &host.daemon, count: 0 });
    let (web, list) = (Web::start(&host.lab, ""), List::ipv4(1_100_000).prefixes);
    // Each refresh replaces a tenth of the list. All versions are written first, so that the disk
    // is idle during the measurement.
    (0..=ROUNDS).for_each(|version| {
        web.publish(
            &version.to_string(),
            lines(&list[version as usize % 2 * 100_000..][..1_000_000]),
        )
    });
    let (www, round) = (host.lab.dir().join("www"), AtomicU32::new(0));
    let advance = || {
        let next = round.fetch_add(1, Ordering::Relaxed).to_string();
        std::fs::rename(www.join(next), www.join("list")).unwrap();
    };
    advance();
    daemon.reload("[interfaces.many0]\n[sets.block]\nurls = ['http://127.0.0.1/list']");
    eventually("the feed is there", || daemon.entries("block") == 1_000_000);
    xdpd_lab::run("sync");
    measure(report, "a feed of 1,000,000 is refreshed", ban_client, || {
        advance();
        assert!(
            daemon.ctl("reload --set block").stdout.starts_with("100000 added, 100000 removed")
        );
    });
}

fn mass_expiry(report: &mut Report) {
    const LIFETIME: Duration = Duration::from_secs(20);
    const SETTLING: Duration = Duration::from_secs(4);
    let host = Host::with_interfaces(1, "");
    let (daemon, mut ban_client) = (&host.daemon, BanClient { daemon: &host.daemon, count: 0 });
    sleep(SETTLING);
    let (idle, heap) = (ban_client.idle(), || Figure(vec![memory(daemon.pid(), "RssAnon:")]));
    let (at_rest, due, deadline) =
        (heap(), Instant::now() + LIFETIME, SystemTime::now() + LIFETIME);
    // The entries expire within one second, in an order unrelated to their addresses.
    let entry = |(number, prefix): (u64, &str)| {
        let time = deadline + Duration::from_millis(number.wrapping_mul(7919) % 1000);
        let expires_at = Some(humantime::format_rfc3339_millis(time).to_string());
        Entry { prefix: prefix.into(), expires_at, ..Entry::default() }
    };
    let entries: Vec<_> =
        (0..).zip(lines(&List::ipv4(1_000_000).prefixes).lines()).map(entry).collect();
    let message = |part: &[Entry]| LoadSetRequest {
        set: "timed".into(),
        expiring: part.into(),
        ..Default::default()
    };
    let messages = tokio_stream::iter(entries.chunks(10_000).map(message).collect::<Vec<_>>());
    let loaded =
        daemon.call(async |mut client| client.load_set(messages).await.unwrap().into_inner());
    assert!(loaded.entries == 1_000_000 && Instant::now() < due, "the load took too long");
    let full = heap();
    sleep(due.saturating_duration_since(Instant::now() + Duration::from_millis(200)));
    let mut took = 0.0;
    let slowest = ban_client.slowest_during(|| {
        eventually("all have expired", || daemon.json("set list")["sets"][1]["entries"] == 0);
        took = due.elapsed().as_secs_f64();
        sleep(Duration::from_secs(3));
    });
    note(report, "1,000,000 entries expire", &[(slowest, idle)]);
    let work = "Until 1,000,000 entries have expired, s";
    report.add("heavy-changes", &["Work", "Figure"], row![work, Figure(vec![took])]);
    // Remove the measurement's own bans, which would otherwise count as heap that was not freed.
    daemon.ctl("set destroy block");
    sleep(SETTLING);
    for (when, heap) in [("before", at_rest), ("with", full), ("after", heap())] {
        let work = format!("Heap {when} 1,000,000 entries that expire, MiB");
        report.add("heavy-changes", &["Work", "Figure"], row![work, heap]);
    }
}
