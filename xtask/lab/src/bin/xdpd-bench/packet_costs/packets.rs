//! Measures a packet's cost under common policies, against a peer that does the same work.

use aya::maps::MapInfo;
use xdpd_lab::Program;

use crate::harness::driver::costs;
use crate::harness::subject::{Host, Subject, set_policy};
use crate::harness::usage::MIB;
use crate::inputs::policies::{DROP_UDP9, TO_CPUS, TO_DEVICES};
use crate::inputs::prefixes::List;
use crate::inputs::rules;
use crate::inputs::workload::{Flow, Workload};
use crate::results::figure::Figure;
use crate::results::report::{Goal, Report};

pub fn udp9_flood() -> Workload {
    Workload::flows(Program::DROP, |flow| Flow { dport: 9, ..flow })
}

pub fn udp9(report: &mut Report) {
    let (flood, port) = (udp9_flood(), "port 9 --proto udp");
    let [ours, default, lean] = costs([
        (&Subject::xdpd(DROP_UDP9), &flood),
        (&Subject::xdp_filter("", port), &flood),
        (&Subject::xdp_filter("--features udp", port), &flood),
    ]);
    let work = "Drop UDP port 9";
    report.compare(work, "ns", &ours, ("xdp-filter", &default), Goal::AtMost(0.15));
    report.compare(work, "ns", &ours, ("`xdp-filter -f udp`", &lean), Goal::None);
}

pub fn sources(report: &mut Report) {
    let list = List::hosts(10_000);
    let frames = Workload::half_listed(&list);
    let [ours, peer] = costs([
        (&Subject::xdpd_with_sets(&list, 1), &frames),
        (&Subject::xdp_filter_with_hosts(&list), &frames),
    ]);
    report.compare(
        "10,000 sources",
        "ns",
        &ours,
        ("`xdp-filter -f ipv4`", &peer),
        Goal::Below(1.0),
    );
}

pub fn ipv4(report: &mut Report) {
    let (work, list) = ("1,000,000 IPv4 prefixes", List::ipv4(1_000_000));
    against_lpm(report, work, &list, 0.08);
    let (config, files) = set_policy(&list, 1);
    let host = Host::start(1, &format!("[interfaces.eth0]\n{config}"), &files);
    let is_table =
        |id| MapInfo::from_id(id).is_ok_and(|map| map.name_as_str() == Some("xdpd_sets"));
    let tables = host.daemon.open_maps().into_iter().filter(|&(id, _)| is_table(id));
    let [size, limit] =
        [tables.map(|(_, bytes)| bytes / MIB).sum(), 12.0].map(|mib| Figure(vec![mib]));
    assert!(size.median() > 0.0, "the daemon has no table of sets");
    report.compare(work, "MiB", &size, ("the limit", &limit), Goal::AtMost(1.0));
}

pub fn ipv6(report: &mut Report) {
    against_lpm(report, "200,000 IPv6 prefixes", &List::ipv6(200_000), 0.25);
}

fn against_lpm(report: &mut Report, work: &str, list: &List, limit: f64) {
    let frames = Workload::half_listed(list);
    let [ours, lpm] =
        costs([(&Subject::xdpd_with_sets(list, 1), &frames), (&Subject::lpm(list), &frames)]);
    report.compare(work, "ns", &ours, ("kernel LPM", &lpm), Goal::AtMost(limit));
}

pub fn sets(report: &mut Report) {
    let list = List::ipv4(1_000_000);
    let frames = Workload::half_listed(&list);
    let [eight, one] = [8, 1].map(|sets| Subject::xdpd_with_sets(&list, sets));
    let [eight, one] = costs([(&eight, &frames), (&one, &frames)]);
    let work = "1,000,000 prefixes in 8 sets";
    report.compare(work, "ns", &eight, ("xdpd, 1 set", &one), Goal::AtMost(1.5));
}

pub fn cpu(report: &mut Report) {
    against_minimal(report, "`cpu:` by flow", TO_CPUS, &Subject::minimal_cpu());
}

pub fn forward(report: &mut Report) {
    against_minimal(report, "`forward:` by flow", TO_DEVICES, &Subject::minimal_forward());
}

fn against_minimal(report: &mut Report, work: &str, config: &str, minimal: &Subject) {
    let frames = Workload::flows(Program::REDIRECT, |flow| flow);
    let [ours, minimal] = costs([(&Subject::xdpd(config), &frames), (minimal, &frames)]);
    report.compare(work, "ns", &ours, ("a minimal program", &minimal), Goal::AtMost(1.3));
}

pub fn classbench(report: &mut Report) {
    let (list, families) = (List::ipv4(10_000), rules::families());
    let [acl, firewall, short] = families
        .each_ref()
        .map(|(_, all)| (Subject::xdpd(&rules::policy(all)), rules::workload(all)));
    let [lpm, ours @ ..] = costs([
        (&Subject::lpm(&list), &Workload::half_listed(&list)),
        (&acl.0, &acl.1),
        (&firewall.0, &firewall.1),
        (&short.0, &short.1),
    ]);
    for ((name, _), ours) in families.iter().zip(ours) {
        let peer = ("kernel LPM, 10,000 prefixes", &lpm);
        report.compare(&format!("ClassBench {name}"), "ns", &ours, peer, Goal::AtMost(1.0));
    }
}
