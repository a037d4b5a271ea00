//! Measures a packet's cost, against an earlier release with the same policy.

use xdpd_lab::Program;
use xdpd_lab::frame::ICMP;

use super::limits;
use super::limits::{PER_SOURCE, USED_UP, use_up};
use super::near_misses;
use super::packets::udp9_flood;
use crate::harness::driver::costs;
use crate::harness::subject::{Host, Subject, set_policy};
use crate::inputs::policies::{DROP_UDP9, TO_CPUS};
use crate::inputs::prefixes::List;
use crate::inputs::rules;
use crate::inputs::workload::{Flow, Workload};
use crate::results::figure::Figure;
use crate::results::report::{Goal, Report, isolated};

/// A release's commit, and the path of its daemon as `cargo xtask bench` has built it.
#[derive(Clone, Copy)]
pub struct Release(pub &'static str, pub &'static str);

/// The targets for floods are fractions of this release's cost.
const FIRST: Release = Release("2a5d141", "first-release/xdpd");
pub const LAST: Release = Release("c71dbc1", "last-release/xdpd");

/// Times this build and a release on the same frames. The figures are in that order.
fn both_costs(
    release: Release,
    config: &str,
    files: &[(String, String)],
    prepare: fn(Subject) -> Subject,
    frames: &Workload,
) -> (Release, [Figure; 2]) {
    let config = format!("[interfaces.eth0]\n{config}");
    let figures = isolated(|| {
        let [ours, release] = ["xdpd", release.1]
            .map(|build| prepare(Subject::of_host(Host::of_build(build, 1, &config, files))));
        costs([(&ours, frames), (&release, frames)])
    });
    (release, figures)
}

fn add(report: &mut Report, work: &str, costs: &(Release, [Figure; 2]), goal: Goal) {
    let (Release(commit, _), [ours, release]) = costs;
    report.compare(work, "ns", ours, (&format!("xdpd {commit}"), release), goal);
}

/// Compares with the last release, for work that must not become slower.
fn compare(
    report: &mut Report,
    work: &str,
    config: &str,
    files: &[(String, String)],
    frames: &Workload,
) {
    let costs = both_costs(LAST, config, files, |subject| subject, frames);
    // Allow 3 ns or 10% more, whichever is greater.
    let max_ratio = ((100.0 + 300.0 / costs.1[1].median()).floor() / 100.0).max(1.1);
    add(report, work, &costs, Goal::AtMost(max_ratio));
}

pub fn limited(report: &mut Report) {
    let all = |verdict| Workload::spoofed(verdict, |flow| flow);
    let costs = both_costs(FIRST, &limits::policy(&[USED_UP]), &[], use_up, &all(Program::DROP));
    add(report, "Over a limit per rule", &costs, Goal::AtMost(0.35));
    let costs = both_costs(
        FIRST,
        &limits::policy(&[PER_SOURCE]),
        &[],
        |subject| subject,
        &all(Program::PASS),
    );
    add(report, "Spoofed sources, a limit per source", &costs, Goal::AtMost(0.6));
    let costs = both_costs(
        FIRST,
        &limits::policy(&[PER_SOURCE, USED_UP]),
        &[],
        use_up,
        &all(Program::DROP),
    );
    add(report, "The same, and a total that is used up", &costs, Goal::AtMost(0.2));
}

pub fn portless(report: &mut Report) {
    let udp = || Workload::flows(Program::DROP, |flow| flow);
    for (work, keys, frames) in [
        (
            "Drop ICMP",
            "proto = 'icmp'",
            Workload::flows(Program::DROP, |flow| Flow { proto: ICMP, ..flow }),
        ),
        ("Drop later fragments", "fragment = true", udp().into_fragments(185)),
        ("Drop first fragments", "fragment = true", udp().into_fragments(0)),
    ] {
        let config = format!("[[rules]]\nname = 'flood'\n{keys}\naction = 'drop'");
        add(
            report,
            work,
            &both_costs(FIRST, &config, &[], |subject| subject, &frames),
            Goal::AtMost(0.5),
        );
    }
}

pub fn near_misses(report: &mut Report) {
    for (fields, (config, frames), goal) in [
        ("one of six wide fields", near_misses::in_wide_fields(), Goal::AtMost(0.2)),
        ("scattered values", near_misses::in_scattered_values(), Goal::None),
    ] {
        let work = format!("16,384 rules that miss on {fields}");
        add(report, &work, &both_costs(FIRST, &config, &[], |subject| subject, &frames), goal);
    }
}

pub fn datapath(report: &mut Report) {
    compare(report, "Drop UDP port 9", DROP_UDP9, &[], &udp9_flood());
    compare(
        report,
        "`cpu:` by flow",
        TO_CPUS,
        &[],
        &Workload::flows(Program::REDIRECT, |flow| flow),
    );
    for (name, all) in rules::families() {
        compare(
            report,
            &format!("ClassBench {name}"),
            &rules::policy(&all),
            &[],
            &rules::workload(&all),
        );
    }
    let list = List::ipv4(1_000_000);
    let (config, files) = set_policy(&list, 1);
    compare(report, "1,000,000 IPv4 prefixes", &config, &files, &Workload::half_listed(&list));
}
