//! The cost of a packet, against the release with the same policy.

use xdpd_lab::{Program, classbench};

use crate::driver::costs;
use crate::packets::{DROP_UDP9, TO_CPUS, udp9_flood};
use crate::prefixes::List;
use crate::report::{Goal, Report, isolated};
use crate::rules;
use crate::subject::{Host, Subject, set_policy};
use crate::workload::Workload;

const RELEASE: &str = "2a5d141";

fn compare(
    report: &mut Report,
    work: &str,
    config: &str,
    files: &[(String, String)],
    frames: &Workload,
) {
    let config = format!("[interfaces.eth0]\n{config}");
    let [ours, release] = isolated(|| {
        let [ours, release] = ["xdpd", &format!("releases/{RELEASE}/xdpd")]
            .map(|build| Subject::of_host(Host::of_build(build, 1, &config, files)));
        costs([(&ours, frames), (&release, frames)])
    });
    // 3 ns or 10% more, whichever is greater.
    let most = ((100.0 + 300.0 / release.median()).floor() / 100.0).max(1.1);
    report.compare(work, "ns", &ours, (&format!("xdpd {RELEASE}"), &release), Goal::AtMost(most));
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
    for name in rules::SETS {
        let all = classbench::load(name);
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
