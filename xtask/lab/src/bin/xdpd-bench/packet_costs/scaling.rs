//! Measures how a packet's cost grows with the policy.

use xdpd_lab::classbench;

use crate::harness::driver::costs;
use crate::harness::subject::Subject;
use crate::inputs::prefixes::List;
use crate::inputs::rules;
use crate::inputs::workload::Workload;
use crate::results::plot::Plot;
use crate::results::report::Report;

/// Plots cost against prefixes. A hash map cannot hold prefixes, so it gets as many single
/// addresses.
pub fn prefixes(report: &mut Report) {
    let point = |count| {
        let (list, hosts) = (List::ipv4(count), List::hosts(count));
        let frames = Workload::half_listed(&list);
        let costs = costs([
            (&Subject::xdpd_with_sets(&list, 1), &frames),
            (&Subject::lpm(&list), &frames),
            (&Subject::hash(&hosts), &Workload::half_listed(&hosts)),
            (&Subject::flat(&list), &frames),
        ]);
        (count, costs.to_vec())
    };
    report.plot(Plot {
        name: "prefixes",
        title: "Cost of a packet against IPv4 prefixes",
        x_label: "Prefixes",
        series: vec!["xdpd", "LPM trie", "Hash map (hosts only)", "24-8 array"],
        points: [100, 1000, 10_000, 100_000, 1_000_000].map(point).into(),
    });
}

/// Plots cost against rules. The smaller policies are evenly spaced samples of the large ones.
pub fn rules(report: &mut Report) {
    let (sets, list) = (rules::SETS.map(classbench::load), List::ipv4(10_000));
    let (lpm, sources) = (Subject::lpm(&list), Workload::half_listed(&list));
    let point = |count: usize| {
        let [acl, firewall] = sets.each_ref().map(|all| {
            let sample = rules::sample(all, count);
            (Subject::xdpd(&rules::policy(&sample)), rules::workload(&sample))
        });
        (count, costs([(&acl.0, &acl.1), (&firewall.0, &firewall.1), (&lpm, &sources)]).to_vec())
    };
    report.plot(Plot {
        name: "rules",
        title: "Cost of a packet against ClassBench rules",
        x_label: "Rules",
        series: vec!["xdpd, acl1", "xdpd, fw1", "One LPM lookup in 10,000"],
        points: [1, 10, 100, 1000, 10_000].map(point).into(),
    });
}
