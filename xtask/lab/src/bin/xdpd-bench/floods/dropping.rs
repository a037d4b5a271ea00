//! Measures how fast a flood on veth is dropped, and how well a service runs meanwhile.

use std::net::UdpSocket;
use std::thread;

use aya::maps::PerCpuArray;
use xdpd_lab::frame::Packet;
use xdpd_lab::{Daemon, Lab, Peer, Program, classbench, run};

use crate::harness::flood::{Flood, ROUND, ROUNDS, Service, settled};
use crate::harness::nft;
use crate::harness::subject::{attach_baseline, tally};
use crate::inputs::policies;
use crate::inputs::prefixes::{List, lines};
use crate::inputs::rules;
use crate::results::figure::Figure;
use crate::results::report::{Cell, Goal, Report, isolated, row};

pub const SENDER_BOUND: &str = "sender-bound";

/// What stands between the flood and the stack.
#[derive(Clone, Copy)]
enum Filter<'a> {
    /// The flood fills a socket that nobody reads.
    Nothing,
    /// A program that only counts and drops, to show the cost of the sender and of veth.
    Floor,
    Xdpd {
        mode: &'a str,
        rules: &'a str,
    },
    Nftables(&'a str),
    /// The prefixes of a `hash:net` set, which a rule in iptables' raw table drops.
    Ipset(&'a List),
}

const NATIVE: Filter = Filter::Xdpd { mode: "native", rules: policies::DROP_UDP9 };
const GENERIC: Filter = Filter::Xdpd { mode: "generic", rules: policies::DROP_UDP9 };
const STATEFUL: Filter = Filter::Xdpd { mode: "native", rules: policies::ADMIT_ESTABLISHED };
const NFTABLES: Filter = Filter::Nftables(nft::DROP_UDP9);

/// Returns the drop count of the namespace's only UDP socket.
fn socket_drops() -> u64 {
    let sockets = std::fs::read_to_string("/proc/thread-self/net/udp").unwrap();
    sockets.split_whitespace().last().unwrap().parse().unwrap()
}

/// Sets up the filter, runs `measure`, and checks that every packet of the flood was dropped.
fn behind<T: Send>(
    filter: Filter,
    packets: Option<&[Packet]>,
    measure: impl FnOnce(&mut Flood, &Peer) -> T + Send,
) -> T {
    isolated(|| {
        let lab = Lab::enter();
        let peer = lab.peer(0);
        let socket = UdpSocket::bind((peer.address(1), 9)).unwrap();
        socket.set_nonblocking(true).unwrap();
        let dropped: Box<dyn Fn() -> u64> = match filter {
            Filter::Nothing => {
                let queued = std::cell::Cell::new(0);
                Box::new(move || {
                    while socket.recv(&mut [0]).is_ok() {
                        queued.set(queued.get() + 1);
                    }
                    queued.get() + socket_drops()
                })
            }
            Filter::Floor => {
                let object = attach_baseline("count_and_drop", "eth0");
                Box::new(move || {
                    let map = PerCpuArray::<_, [u64; 2]>::try_from(object.map("COUNTED").unwrap());
                    map.unwrap().get(&0, 0).unwrap().iter().map(|cpu| cpu[0]).sum()
                })
            }
            Filter::Xdpd { mode, rules } => {
                let config = format!("[interfaces.eth0]\nmode = '{mode}'\n{rules}");
                let daemon = Daemon::start(&lab, &config);
                Box::new(move || tally(&daemon)[Program::DROP as usize])
            }
            Filter::Nftables(rules) => {
                nft::ingress("eth0", rules);
                Box::new(nft::dropped)
            }
            Filter::Ipset(list) => {
                let additions = list.prefixes.iter().map(|prefix| format!("add block {prefix}\n"));
                let file = lab.write("ipset", additions.collect::<String>());
                run(&format!("ipset create block hash:net maxelem {}", list.prefixes.len()));
                run(&format!("ipset restore -file {}", file.display()));
                run("iptables -t raw -A PREROUTING -m set --match-set block src -j DROP");
                Box::new(|| {
                    let rule = run("iptables -t raw -L PREROUTING 1 -nvx");
                    rule.split_whitespace().next().unwrap().parse().unwrap()
                })
            }
        };
        let mut flood = match packets {
            Some(packets) => Flood::of(&peer, packets),
            None => Flood::spoofed(&peer, &peer.udp(9)),
        };
        let result = measure(&mut flood, &peer);
        assert_eq!(settled(dropped), flood.sent, "packets dropped, and sent");
        result
    })
}

/// Labels a rate as sender-bound if the sender and veth take more than half of each packet's time.
fn bound(rate: &Figure, floor: &Figure) -> &'static str {
    if rate.median() > floor.median() / 2.0 { SENDER_BOUND } else { "" }
}

fn on_veth(work: &str, rate: &Figure, floor: &Figure) -> String {
    match bound(rate, floor) {
        "" => format!("{work} on veth"),
        bound => format!("{work} on veth ({bound})"),
    }
}

/// Returns the percentage of a CPU that a flood of `offered` thousand packets a second takes.
fn cpu_use(flood: &mut Flood, offered: f64) -> Cell {
    let rounds = [(); 3].map(|()| flood.send(ROUND, Some(offered)));
    if rounds.iter().map(|round| round.rate).collect::<Figure>().median() < 0.95 * offered {
        return "not reached".into();
    }
    rounds.iter().map(|round| 100.0 * round.busy).collect::<Figure>().into()
}

pub fn drop_rate(report: &mut Report) {
    let measure = |flood: &mut Flood, _: &Peer| {
        let busy = [50.0, 100.0, 200.0].map(|rate| cpu_use(flood, rate));
        (flood.top_rate(), busy)
    };
    let results = [
        ("A program that only counts and drops", Filter::Floor),
        ("nftables, at ingress", NFTABLES),
        ("xdpd, native", NATIVE),
        ("xdpd, generic", GENERIC),
    ]
    .map(|(name, filter)| (name, behind(filter, None, measure)));
    let (floor, nftables) = (&results[0].1.0, &results[1].1.0);
    for (name, (rate, [low, middle, high])) in &results {
        report.add(
            "drop",
            &["Dropped by", "kpps", "÷ nftables", "CPU % at 50 kpps", "at 100", "at 200", ""],
            row![*name, *rate, rate.over(nftables), *low, *middle, *high, bound(rate, floor)],
        );
    }
}

/// Every rule drops here, so that neither side's time goes into the stack.
pub fn many_rules(report: &mut Report) {
    for name in rules::SETS {
        let rules = classbench::load(name);
        let packets = classbench::packets(&rules, 1 << 14, 9);
        let [floor, ours, theirs] = [
            Filter::Floor,
            Filter::Xdpd { mode: "native", rules: &classbench::toml(&rules, |_| "drop") },
            Filter::Nftables(&nft::classbench(&rules)),
        ]
        .map(|filter| behind(filter, Some(&packets), |flood, _| flood.top_rate()));
        let work = on_veth(name, &ours, &floor);
        report.compare(&work, "kpps", &ours, ("nftables", &theirs), Goal::AtLeast(50.0));
    }
}

/// Compares xdpd with ipset on a million prefixes, under a flood from sources all over them.
pub fn blocklist(report: &mut Report) {
    let (list, file) = (List::ipv4(1_000_000), tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&file, lines(&list.prefixes)).unwrap();
    let sets = format!("[sets.block]\nfiles = ['{}']", file.path().display());
    let listed = list.sources(1 << 18).into_iter().filter(|(_, is_listed)| *is_listed);
    let packets: Vec<_> =
        listed.take(1 << 16).map(|(src, _)| Packet { src, ..Packet::default() }).collect();
    let [floor, ours, theirs] =
        [Filter::Floor, Filter::Xdpd { mode: "native", rules: &sets }, Filter::Ipset(&list)]
            .map(|filter| behind(filter, Some(&packets), |flood, _| flood.top_rate()));
    let work = on_veth("1,000,000 prefixes", &ours, &floor);
    report.compare(&work, "kpps", &ours, ("ipset, in iptables' raw table", &theirs), Goal::None);
}

/// Measures a TCP service under a flood. The flood, the client and the server share one CPU, so the
/// time spent on the flood is lost to the service.
pub fn service(report: &mut Report) {
    let mut quiet = None;
    for (name, filter, offered) in [
        ("No flood", Filter::Nothing, None),
        ("No flood, behind xdpd", NATIVE, None),
        ("No flood, behind `state`", STATEFUL, None),
        ("Unprotected", Filter::Nothing, Some(100.0)),
        ("Behind nftables", NFTABLES, Some(100.0)),
        ("Behind xdpd", NATIVE, Some(100.0)),
    ] {
        let rounds: Vec<(Figure, f64)> = behind(filter, None, |flood, peer| {
            let (mut service, time) = (Service::start(peer), 2 * ROUND);
            let round = |_| {
                thread::scope(|scope| {
                    let sender = scope.spawn(|| offered.map(|_| flood.send(time, offered).rate));
                    (service.transact(time), sender.join().unwrap().unwrap_or(0.0))
                })
            };
            (0..ROUNDS).map(round).collect()
        });
        let each = |of: &dyn Fn(&Figure) -> f64| rounds.iter().map(|round| of(&round.0)).collect();
        let rate: Figure = each(&|times| 1e3 * times.0.len() as f64 / times.0.iter().sum::<f64>());
        let [p50, p99, p999] = [0.5, 0.99, 0.999].map(|q| each(&|times| times.quantile(q)));
        let flood: Figure = rounds.iter().map(|round| round.1).collect();
        let share = rate.over(quiet.get_or_insert(rate.clone()));
        let bound = if offered.is_some() { SENDER_BOUND } else { "" };
        report.add(
            "service",
            &[
                "Service",
                "Flood, kpps",
                "1,000 transactions/s",
                "÷ no flood",
                "p50, µs",
                "p99",
                "p99.9",
                "",
            ],
            row![name, flood, rate, share, p50, p99, p999, bound],
        );
    }
}
