//! Measures how soon a ban is in force.

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use tokio::runtime::{Builder, Runtime};
use xdpd_lab::Program;
use xdpd_lab::frame::Packet;
use xdpd_proto::v1::AddEntriesRequest;

use crate::harness::subject::{Host, Subject, xdp_filter};
use crate::harness::usage::seconds;
use crate::inputs::prefixes::{List, lines};
use crate::results::figure::Figure;
use crate::results::report::{Goal, Report, row};

const ROUNDS: usize = 5;

pub fn runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

pub fn ban_of(host: Ipv4Addr) -> AddEntriesRequest {
    AddEntriesRequest { set: "block".into(), entries: vec![host.to_string()], ..Default::default() }
}

pub fn verdict(program: &Program, source: Ipv4Addr) -> u32 {
    program.verdict(&Packet { src: source.into(), ..Packet::default() }.bytes())
}

/// Returns distinct addresses from all over the address space that the list does not cover.
fn unlisted_addresses(list: &List, count: usize) -> Vec<Ipv4Addr> {
    let mut seen = std::collections::HashSet::new();
    let unlisted = list.sources(3 * count).into_iter().filter_map(|source| match source {
        (std::net::IpAddr::V4(source), false) if seen.insert(source) => Some(source),
        _ => None,
    });
    unlisted.take(count).collect()
}

pub fn ban(report: &mut Report) {
    const BANS: usize = 40;
    let (list, runtime) = (List::ipv4(1_000_000), runtime());
    let hosts = [(); 2].map(|()| Host::start(1, "[interfaces.eth0]", &[]));
    hosts[0].lab.write("list.txt", lines(&list.prefixes));
    hosts[0].daemon.ctl("set load block list.txt");
    let mut clients = hosts.each_ref().map(|host| runtime.block_on(host.daemon.client()));
    let mut figures = [Figure::default(), Figure::default()];
    for sources in unlisted_addresses(&list, ROUNDS * BANS).chunks(BANS) {
        for ((host, client), figure) in hosts.iter().zip(&mut clients).zip(&mut figures) {
            let mut ban = |&source| runtime.block_on(client.add_entries(ban_of(source))).unwrap();
            let each = |source| 1e6 * seconds(|| assert!(ban(source).get_ref().changed));
            figure.0.push(sources.iter().map(each).collect::<Figure>().median());
            let program = host.daemon.program("eth0");
            assert!(sources.iter().all(|&source| verdict(&program, source) == Program::DROP));
        }
    }
    let (work, [full, empty]) = ("One ban into 1,000,000 entries", figures);
    report.compare(work, "µs", &full, ("xdpd, an empty set", &empty), Goal::AtMost(2.0));
}

/// Measures the rate of streamed bans, with one ban in each message.
pub fn stream(report: &mut Report) {
    const STREAMED: usize = 20_000;
    const LOOPED: usize = 40;
    let (sources, runtime) = (unlisted_addresses(&List::hosts(1), ROUNDS * STREAMED), runtime());
    let peer = Subject::xdp_filter("--features ipv4", "ip --mode src 192.0.2.1");
    let looped = |sources: &[Ipv4Addr]| {
        let sources = &sources[..LOOPED];
        let ban = |source| xdp_filter(&format!("ip --mode src {source}"));
        let time = seconds(|| sources.iter().for_each(ban));
        assert!(sources.iter().all(|&source| verdict(&peer.program, source) == Program::DROP));
        LOOPED as f64 / time
    };
    let theirs: Figure = sources.chunks(STREAMED).map(looped).collect();

    let mut host = Host::start(1, "[interfaces.eth0]", &[]);
    let mut client = runtime.block_on(host.daemon.client());
    let streamed = |sources: &[Ipv4Addr]| {
        let bans: Vec<_> = sources.iter().copied().map(ban_of).collect();
        let call = client.stream_entries(tokio_stream::iter(bans));
        sources.len() as f64 / seconds(|| drop(runtime.block_on(call).unwrap()))
    };
    let ours: Figure = sources.chunks(STREAMED).map(streamed).collect();
    // The bans count as durable only if they come back from the store after a reboot.
    host.daemon.reboot();
    let program = host.daemon.program("eth0");
    assert!(sources.iter().all(|&source| verdict(&program, source) == Program::DROP));
    let peer = ("an `xdp-filter ip` loop", &theirs);
    report.compare("Streamed bans, durable", "/s", &ours, peer, Goal::AtLeast(200.0));
}

/// Measures the time from a packet that exceeds a limit until all traffic from its source is
/// dropped.
pub fn limit_ban(report: &mut Report) {
    const RULE: &str = "[[rules]]\nname = 'ssh'\ndport = 22\naction = 'pass'\n\
        limit = { rate = '1/h', per = 'src', ban = '1h' }";
    let host = Host::start(1, &format!("[interfaces.eth0]\n{RULE}"), &[]);
    let program = host.daemon.program("eth0");
    for (name, pause) in [("Now and then", 50), ("One straight after another", 0)] {
        let ban = |number: u8| {
            std::thread::sleep(Duration::from_millis(pause.into()));
            let other = Packet { src: [10, 0, pause, number].into(), ..Packet::default() };
            let (limited, other) = (Packet { dport: 22, ..other.clone() }.bytes(), other.bytes());
            assert_eq!([(); 2].map(|()| program.verdict(&limited)), [Program::PASS, Program::DROP]);
            let start = Instant::now();
            while program.verdict(&other) == Program::PASS {
                assert!(start.elapsed().as_secs() < 10, "no ban came");
                std::thread::sleep(Duration::from_micros(100));
            }
            start.elapsed().as_secs_f64() * 1e3
        };
        let times: Figure = (0..40).map(ban).collect();
        let slowest = Figure(vec![times.quantile(1.0)]);
        report.add(
            "limit-ban",
            &["Bans", "In force after, ms", "Slowest"],
            row![name, times, slowest],
        );
    }
}
