//! Measures what each step of the packet path costs, on one CPU and on two at once.

use std::net::IpAddr;

use xdpd_lab::frame::{TCP, UDP};
use xdpd_lab::{Program, classbench};

use super::limits;
use super::limits::{PER_SOURCE, USED_UP, use_up};
use super::packets::udp9_flood;
use crate::harness::driver::{Case, costs_on, hardware_events};
use crate::harness::subject::{Host, Subject};
use crate::inputs::policies::{DROP_UDP9, TO_CPUS, TO_DEVICES};
use crate::inputs::prefixes::{List, lines};
use crate::inputs::rules;
use crate::inputs::workload::{Flow, MANY, Workload};
use crate::results::figure::Figure;
use crate::results::report::{Goal, Report, row};

struct Step {
    name: &'static str,
    /// The earlier step that this one builds on.
    base: Option<&'static str>,
    subject: Subject,
    frames: Workload,
}

const COUNT: &str = "Count: one per-CPU counter, without xdpd";
const PARSE: &str = "Parse: no rules, `default = \"drop\"`";
const CLASSIFY: &str = "Classify: one rule, with its counter";
const FIFTY_RULES: &str = "Classify: 50 rules of acl1";
const LARGE_SET: &str = "Set lookup: 1,000,000 IPv4 prefixes";
const SPOOFED: &str = "Limit: per source, spoofed";
const SAMPLING: &str = "The guard's sampling";
const REDIRECT: &str = "Redirect: a pool of one CPU";
const HASH: &str = "Hash: `cpu:` by flow";
/// The steps that each packet of [`whole_policy`] takes.
const WHOLE: [&str; 8] = [COUNT, PARSE, FIFTY_RULES, LARGE_SET, SPOOFED, SAMPLING, REDIRECT, HASH];
const GUARD: &str = "[guard]\nmode = 'report'\n";

fn all_steps() -> Vec<Step> {
    let all = |verdict| Workload::flows(verdict, |flow| flow);
    let limited = |limit| Subject::xdpd(&limits::policy(&[limit]));
    let (few, many) = (List::ipv4(10_000), List::ipv4(1_000_000));
    let (six, acl) = (List::ipv6(200_000), classbench::load("acl1_10k"));
    let set = |list| (Subject::xdpd_with_sets(list, 1), Workload::half_listed(list));
    let classified = |all: &[_]| (Subject::xdpd(&rules::policy(all)), rules::workload(all));
    let redirect = |config: &str| (Subject::xdpd(config), all(Program::REDIRECT));
    let admit = |limit| (limited(limit), all(Program::PASS));
    let tested = |test: &str, proto| {
        let subject = Subject::xdpd(&format!("[[rules]]\nname = 'test'\n{test}\naction = 'drop'"));
        (subject, Workload::flows(Program::DROP, |flow| Flow { proto, ..flow }))
    };
    let step = |name, base, (subject, frames)| Step { name, base, subject, frames };
    vec![
        step(COUNT, None, (Subject::minimal("count_and_drop"), all(Program::DROP))),
        step(PARSE, Some(COUNT), (Subject::xdpd("default = 'drop'"), all(Program::DROP))),
        step(CLASSIFY, Some(PARSE), (Subject::xdpd(DROP_UDP9), udp9_flood())),
        step(FIFTY_RULES, Some(PARSE), classified(&rules::sample(&acl, 50))),
        step("Classify: acl1_10k", Some(PARSE), classified(&acl)),
        step("Set lookup: 10,000 IPv4 prefixes", Some(CLASSIFY), set(&few)),
        step(LARGE_SET, Some(CLASSIFY), set(&many)),
        step("Set lookup: 200,000 IPv6 prefixes", Some(CLASSIFY), set(&six)),
        step("Limit: per rule, within it", Some(CLASSIFY), admit("{ rate = '200000000/s' }")),
        step(
            "Limit: per rule, over it",
            Some(CLASSIFY),
            (use_up(limited(USED_UP)), all(Program::DROP)),
        ),
        step("Limit: per source, 65,536 within it", Some(CLASSIFY), admit(PER_SOURCE)),
        step(
            SPOOFED,
            Some(CLASSIFY),
            (limited(PER_SOURCE), Workload::spoofed(Program::PASS, |flow| flow)),
        ),
        step(
            SAMPLING,
            Some(CLASSIFY),
            (Subject::xdpd(&format!("{DROP_UDP9}{GUARD}")), udp9_flood()),
        ),
        step("`payload`: four bytes", Some(CLASSIFY), tested("payload = '8:00000000'", UDP)),
        step(
            "`state`: UDP that nobody asked for",
            Some(CLASSIFY),
            tested("state = '!established'", UDP),
        ),
        step(
            "`state`: a TCP ACK without a socket",
            Some(CLASSIFY),
            tested("state = '!established'", TCP),
        ),
        step("`tx`", Some(PARSE), (Subject::xdpd("default = 'tx'"), all(Program::TX))),
        step(REDIRECT, Some(PARSE), redirect(&TO_CPUS.replace("0-1", "1"))),
        step(HASH, Some(REDIRECT), redirect(TO_CPUS)),
        step("Hash: `forward:` by flow", Some(REDIRECT), redirect(TO_DEVICES)),
    ]
}

/// A policy with a million bans, a country, 50 rules, a limit per source, the guard and a pool. The
/// packets come from a million sources that are in neither list, so each takes every step.
fn whole_policy() -> (Subject, Workload) {
    let listed = List::ipv4(1_030_000);
    let (bans, country) = listed.prefixes.split_at(1_000_000);
    let others = rules::sample(&classbench::load("acl1_10k"), 48);
    let config = format!(
        "[interfaces.eth0]\n{TO_CPUS}{GUARD}[sets.block]\nfiles = ['bans']\n\
         [sets.country]\nfiles = ['country']\n\
         [[rules]]\nname = 'country'\nsrc = '@country'\naction = 'drop'\n{}\
         [[rules]]\nname = 'web'\nproto = 'tcp'\ndport = 443\nlimit = {PER_SOURCE}\naction = 'cpu:both'",
        rules::policy(&others)
    );
    let files = [("bans".to_owned(), lines(bans)), ("country".to_owned(), lines(country))];
    let mut random = fastrand::Rng::with_seed(12);
    let flows = listed.sources(3 * MANY).into_iter().filter_map(|source| match source {
        (IpAddr::V4(src), false) => {
            Some(Flow { src: src.into(), proto: TCP, dport: 443, ..Flow::random(&mut random) })
        }
        _ => None,
    });
    let flows = flows.filter(|flow| !others.iter().any(|rule| rules::matches(rule, flow)));
    let frames = Workload::ipv4(flows.take(MANY).map(|flow| (flow, Program::REDIRECT)));
    (Subject::of_host(Host::start(1, &config, &files)), frames)
}

pub fn steps(report: &mut Report) {
    let (steps, whole) = (all_steps(), whole_policy());
    let cases = steps.iter().map(|step| (&step.subject, &step.frames));
    let cases: Vec<Case> = cases.chain([(&whole.0, &whole.1)]).collect();
    let costs = costs_on(&cases, &[&[0], &[0, 1]]);
    let mut budget = Figure(vec![0.0]);
    for (step, cost) in steps.iter().zip(&costs) {
        let base = steps.iter().position(|other| Some(other.name) == step.base);
        let added = base.map_or(cost[0].clone(), |base| cost[0].minus(&costs[base][0]));
        if step.name == SAMPLING {
            report.compare(
                SAMPLING,
                "ns",
                &added,
                ("the limit", &Figure(vec![3.0])),
                Goal::AtMost(1.0),
            );
        }
        if WHOLE.contains(&step.name) {
            budget = budget.plus(&added);
        }
        let base = step.base.and_then(|name| name.split(':').next()).unwrap_or("nothing");
        report.add(
            "steps",
            &[
                "Step",
                "Whole program, ns",
                "Builds on",
                "Adds, ns",
                "Two CPUs at once, ns",
                "Two ÷ one",
            ],
            row![step.name, cost[0], base, added, cost[1], cost[1].over(&cost[0])],
        );
    }
    let (ours, peer) = (&costs[steps.len()][0], ("the sum of its steps", &budget));
    report.compare("A whole policy", "ns", ours, peer, Goal::AtMost(1.0));
    let columns = ["Step", "Cycles per packet", "Cache misses per packet"];
    for (step, case) in steps.iter().zip(cases) {
        let Some([cycles, misses]) = hardware_events(case) else {
            return report.add("cycles", &columns, row!["This machine has no counters.", "", ""]);
        };
        report.add("cycles", &columns, row![step.name, cycles, misses]);
    }
}

/// Counts the instructions left after the verifier has removed unused features. Unlike a timing,
/// that count is exact.
pub fn unused(report: &mut Report) {
    let config = |rest: &str| format!("[interfaces.eth0]\n{DROP_UDP9}{rest}");
    let host = Host::start(2, &config(""), &[]);
    let size = |rest: &str| {
        host.daemon.reload(&config(rest));
        host.daemon.interface("eth0")["instructions"].as_u64().unwrap() as usize
    };
    let plain = size("");
    let targets = "[sets.some]\nentries = ['192.0.2.0/24', '2001:db8::/32']\n\
        [pools.both]\ncpus = '0-1'\n[forwards.out]\ndevices = ['eth1']\n";
    let columns = ["Policy", "Instructions"];
    report.add("instructions", &columns, row!["Drop UDP port 9", plain.to_string()]);
    for (feature, keys) in [
        ("a source prefix", "src = '192.0.2.0/24'\naction = 'drop'"),
        ("a set", "src = '@some'\naction = 'drop'"),
        ("TCP flags", "tcp_flags = 'syn'\naction = 'drop'"),
        ("a limit per source", "limit = { rate = '9/s', per = 'src' }\naction = 'pass'"),
        ("`state`", "state = 'established'\naction = 'pass'"),
        ("`cpu:`", "action = 'cpu:both'"),
        ("`forward:`", "action = 'forward:out'"),
    ] {
        let size = size(&format!("{targets}[[rules]]\nname = 'more'\n{keys}"));
        let policy = format!("and a rule with {feature}");
        report.add("instructions", &columns, row![policy, size.to_string()]);
    }
    let [with, without] = [size(targets), plain].map(|size| Figure(vec![size as f64]));
    let work = "An unused set, pool and forward";
    report.compare(work, "instructions", &with, ("xdpd without", &without), Goal::AtMost(1.0));
}
