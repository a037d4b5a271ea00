//! Measures the loading of large lists, backups, and what the idle daemon uses.

use std::time::{Duration, Instant};

use xdpd_lab::frame::Packet;
use xdpd_lab::{Lab, Program, Ran, binary, classbench};

use crate::harness::subject::{Host, set_policy};
use crate::harness::sys;
use crate::harness::usage::{MIB, memory, seconds};
use crate::inputs::prefixes::{List, lines};
use crate::inputs::rules;
use crate::results::figure::Figure;
use crate::results::report::{Goal, Report, isolated, row};

/// Runs a program, and gives its seconds and its peak memory in MiB.
fn timed(program: &str, arguments: &[&str]) -> [f64; 2] {
    let mut command = std::process::Command::new("time");
    let start = Instant::now();
    let ran = Ran::of(command.args(["--format=%M", program]).args(arguments)).ok();
    let peak: f64 = ran.stderr.lines().last().unwrap().parse().unwrap();
    [start.elapsed().as_secs_f64(), peak / 1024.0]
}

/// Returns the seconds until the list is stored and in force, and the peak memory in MiB of the
/// daemon plus the client.
fn load_into_xdpd(list: &List, rounds: usize) -> [Figure; 2] {
    let files = [("list.txt".to_owned(), lines(&list.prefixes))];
    let round = || {
        let host = Host::start(1, "[interfaces.eth0]", &files);
        let [socket, file] = ["xdpd.sock", "list.txt"].map(|name| host.daemon.path(name));
        let arguments =
            ["--socket", socket.to_str().unwrap(), "set", "load", "block", file.to_str().unwrap()];
        let [seconds, client] = timed(binary("xdpctl").to_str().unwrap(), &arguments);
        let peak = client + memory(host.daemon.pid(), "VmHWM:");
        let program = host.daemon.program("eth0");
        assert_eq!(program.verdict(&Packet::default().bytes()), Program::PASS);
        for prefix in list.prefixes.iter().rev().step_by(list.prefixes.len() / 1000) {
            let src = std::net::Ipv4Addr::from(prefix.last() as u32).into();
            assert_eq!(
                program.verdict(&Packet { src, ..Packet::default() }.bytes()),
                Program::DROP
            );
        }
        [seconds, peak]
    };
    let rounds: Vec<_> = (0..rounds).map(|_| isolated(round)).collect();
    [0, 1].map(|which| rounds.iter().map(|round| round[which]).collect())
}

fn load_into_nftables(list: &List) -> [Figure; 2] {
    let (lab, elements) = (Lab::enter(), lines(&list.prefixes).replace('\n', ",\n"));
    let set = format!("type ipv4_addr\nflags interval\nauto-merge\nelements = {{\n{elements}}}");
    let file = lab.write("list.nft", format!("table ip bench {{\nset block {{\n{set}\n}}\n}}\n"));
    timed("nft", &["-f", file.to_str().unwrap()]).map(|value| Figure(vec![value]))
}

pub fn load(report: &mut Report) {
    let list = List::ipv4(1_000_000);
    let ([time, peak], nft) = (load_into_xdpd(&list, 3), isolated(|| load_into_nftables(&list)));
    let work = "Loading 1,000,000 prefixes";
    report.compare(work, "s", &time, ("`nft -f`", &nft[0]), Goal::AtMost(0.1));
    report.compare(work, "MiB", &peak, ("`nft -f`", &nft[1]), Goal::AtMost(0.25));

    let large = load_into_xdpd(&List::ipv4(10_000_000), 1);
    let (work, peer) = ("Loading 10,000,000 prefixes", "xdpd, 1,000,000");
    report.compare(work, "s", &large[0], (peer, &time), Goal::AtMost(12.0));
    report.compare(work, "MiB", &large[1], (peer, &peak), Goal::AtMost(12.0));
}

pub fn backup(report: &mut Report) {
    let files = [("list.txt".to_owned(), lines(&List::ipv4(1_000_000).prefixes))];
    let mut host = Host::start(1, "[interfaces.eth0]", &files);
    let (daemon, mut times) = (&mut host.daemon, [(); 3].map(|()| Figure::default()));
    for _ in 0..3 {
        daemon.ctl("reset");
        times[0].0.push(seconds(|| drop(daemon.ctl("set load block list.txt"))));
        times[1].0.push(seconds(|| drop(daemon.ctl("backup backup.db"))));
        daemon.stop();
        let mut restore = daemon.command();
        restore.arg("--restore").arg(daemon.path("backup.db"));
        times[2].0.push(seconds(|| drop(Ran::of(&mut restore).ok())));
        daemon.resume();
        assert_eq!(daemon.metrics().sum("set_entries set=block"), 1_000_000);
    }
    let [load, backup, restore] = &times;
    for (work, time) in [("A backup of 1,000,000 prefixes", backup), ("Restoring it", restore)] {
        report.compare(work, "s", time, ("xdpd, loading them", load), Goal::None);
    }
}

pub fn idle(report: &mut Report) {
    let hosts = [
        ("No rules", Default::default()),
        ("acl1_10k", (rules::policy(&classbench::load("acl1_10k")), Vec::new())),
        ("1,000,000 prefixes", set_policy(&List::ipv4(1_000_000), 1)),
    ]
    .map(|(name, (config, files))| {
        (name, Host::start(1, &format!("[interfaces.eth0]\n{config}"), &files))
    });
    let used = || hosts.each_ref().map(|(_, host)| sys::cpu_time(host.daemon.pid()));
    let pause = Duration::from_secs(1);
    std::thread::sleep(pause);
    let before = used();
    std::thread::sleep(5 * pause);
    for (((name, host), before), after) in hosts.iter().zip(before).zip(used()) {
        let (pid, share) = (host.daemon.pid(), (after - before).div_duration_f64(5 * pause));
        let maps = host.daemon.open_maps().values().sum::<f64>() / MIB;
        let [resident, heap, maps, cpu] =
            [memory(pid, "VmRSS:"), memory(pid, "RssAnon:"), maps, share * 100.0]
                .map(|value| Figure(vec![value]));
        report.add(
            "idle",
            &["Policy", "Resident, MiB", "Of which heap, MiB", "BPF maps, MiB", "CPU, %"],
            row![*name, resident, heap, maps, cpu],
        );
    }
}
