//! Compares xdpd with DPDK's classifier and routing table, which show the best that user space can
//! do. DPDK is timed by its own test programs.

use std::path::Path;
use std::process::Command;

use xdpd_lab::classbench::{self, Rule};
use xdpd_lab::frame::Packet;
use xdpd_lab::{Lab, Ran, binary};

use crate::harness::driver::costs;
use crate::harness::subject::Subject;
use crate::inputs::prefixes::List;
use crate::inputs::rules;
use crate::inputs::workload::{FEW, MANY, Workload};
use crate::results::figure::Figure;
use crate::results::report::{Goal, Report};

const ROUNDS: usize = 3;
/// Runs DPDK on CPU 0, with no huge pages, devices, shared files or sockets.
const EAL_OPTIONS: &str = "--no-huge -m 2048 --no-pci --no-shconf --no-telemetry -l 0";
/// DPDK is only unpacked, not installed, so it does not find its mempool driver by itself.
const MEMPOOL_DRIVER: &str = "-d librte_mempool_ring.so";

/// Runs a DPDK test program in the folder that holds its input, and returns its output.
fn run(program: &str, folder: &Path, options: &str) -> String {
    let path = binary(&format!("debian/dpdk-dev/usr/bin/{program}"));
    let libraries = format!("../lib/{}-linux-gnu", std::env::consts::ARCH);
    let mut command = Command::new(&path);
    command.env("LD_LIBRARY_PATH", path.parent().unwrap().join(libraries));
    command
        .args([EAL_OPTIONS, MEMPOOL_DRIVER, "--", options].join(" ").split(' '))
        .current_dir(folder);
    Ran::of(&mut command).ok().stdout
}

/// Returns the number that comes before `unit` in the output.
fn figure(output: &str, unit: &str) -> f64 {
    let before = output.split_once(unit).and_then(|(text, _)| text.split_whitespace().last());
    before.and_then(|word| word.parse().ok()).unwrap_or_else(|| panic!("no {unit} in {output}"))
}

/// Formats a rule for `dpdk-test-acl`. That has no field for TCP flags, so it does a little less
/// work.
fn rule_line(rule: &Rule) -> String {
    let Rule { src: (src, src_length), dst: (dst, dst_length), sport, dport, .. } = rule;
    let ports =
        [sport, dport].map(|range| format!("{} : {}", range.start(), range.end())).join("\t");
    let proto = rule.proto.map_or("0x00/0x00".into(), |proto| format!("{proto:#04x}/0xFF"));
    format!("@{src}/{src_length}\t{dst}/{dst_length}\t{ports}\t{proto}\n")
}

fn trace_line(packet: &Packet) -> String {
    let flow = rules::flow_of(packet);
    format!("{} {} {} {} {}\n", flow.src, flow.dst, flow.sport, flow.dport, flow.proto)
}

/// Compares the classifiers. Returns DPDK's clock cycles per nanosecond, which [`routing_table`]
/// needs because `dpdk-test-fib` reports only cycles.
fn classifier(report: &mut Report, name: &str) -> f64 {
    let (all, lab) = (classbench::load(name), Lab::enter());
    lab.write("rules", all.iter().map(rule_line).collect::<String>());
    lab.write("trace", rules::packets(&all).iter().map(trace_line).collect::<String>());
    let [ours] = costs([(&Subject::xdpd(&rules::policy(&all)), &rules::workload(&all))]);
    let mut cycles = 0.0;
    for (peer, burst, goal) in [
        ("`dpdk-test-acl`, singly", 1, Goal::Below(1.0)),
        ("`dpdk-test-acl`, 64 at once", 64, Goal::None),
    ] {
        let options = format!(
            "--rulesf=rules --tracef=trace --tracenum={FEW} --tracestep={burst} --iter=8 --verbose=0"
        );
        let round = |_| {
            let output = run("dpdk-test-acl", lab.dir(), &options);
            let nanoseconds = 1e9 / figure(&output, "pkt/sec");
            cycles = figure(&output, "cycles/pkt") / nanoseconds;
            nanoseconds
        };
        let theirs: Figure = (0..ROUNDS).map(round).collect();
        report.compare(&format!("ClassBench {name}"), "ns", &ours, (peer, &theirs), goal);
    }
    cycles
}

/// Compares prefix lookups. `dpdk-test-fib` looks addresses up only in bursts of 64.
fn routing_table(report: &mut Report, cycles_per_nanosecond: f64) {
    let (list, lab) = (List::ipv4(1_000_000), Lab::enter());
    lab.write(
        "routes",
        list.prefixes.iter().map(|prefix| format!("{prefix} 1\n")).collect::<String>(),
    );
    lab.write(
        "sources",
        list.sources(MANY).iter().map(|source| format!("{}\n", source.0)).collect::<String>(),
    );
    let [ours] = costs([(&Subject::xdpd_with_sets(&list, 1), &Workload::half_listed(&list))]);
    let round = |_| {
        let output = run("dpdk-test-fib", lab.dir(), "-f routes -t sources -b dir -g 700000");
        let cycles = output.lines().find_map(|line| line.strip_prefix("AVG FIB lookup "));
        cycles.expect(&output).parse::<f64>().unwrap() / cycles_per_nanosecond
    };
    let peer = ("`dpdk-test-fib`, 64 at once", &(0..ROUNDS).map(round).collect());
    report.compare("1,000,000 IPv4 prefixes", "ns", &ours, peer, Goal::None);
}

pub fn dpdk(report: &mut Report) {
    let [cycles, _] = rules::SETS.map(|name| classifier(report, name));
    routing_table(report, cycles);
}
