//! What each step of the packet path costs, on one CPU and on two at once.

use xdpd_lab::frame::{Packet, TCP, UDP};
use xdpd_lab::{Program, classbench};

use crate::driver::{Case, costs_on, hardware_events};
use crate::figure::Figure;
use crate::packets::{DROP_UDP9, TO_CPUS, TO_DEVICES, udp9_flood};
use crate::prefixes::List;
use crate::report::{Goal, Report, row};
use crate::rules;
use crate::subject::{Host, Subject};
use crate::workload::{Flow, Workload};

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
const REDIRECT: &str = "Redirect: a pool of one CPU";

fn all_steps() -> Vec<Step> {
    let all = |verdict| Workload::flows(verdict, |flow| flow);
    let limited = |limit: &str| {
        let rule = format!("[[rules]]\nname = 'udp'\nproto = 'udp'\nlimit = {{ {limit} }}\n");
        Subject::xdpd(&(rule + "action = 'pass'"))
    };
    let exhausted = limited("rate = '1/h', burst = 1");
    assert_eq!(exhausted.program.verdict(&Packet::default().bytes()), Program::PASS);
    let (few, many) = (List::ipv4(10_000), List::ipv4(1_000_000));
    let (six, acl) = (List::ipv6(200_000), classbench::load("acl1_10k"));
    let set = |list| (Subject::xdpd_with_sets(list, 1), Workload::half_listed(list));
    let redirect = |config: &str| (Subject::xdpd(config), all(Program::REDIRECT));
    let admit = |limit| (limited(limit), all(Program::PASS));
    let tested = |test: &str, proto| {
        let subject = Subject::xdpd(&format!("[[rules]]\nname = 'test'\n{test}\naction = 'drop'"));
        (subject, Workload::flows(Program::DROP, |flow| Flow { proto, ..flow }))
    };
    let step = |name, base, (subject, frames)| Step { name, base, subject, frames };
    vec![
        step(COUNT, None, (Subject::counter(), all(Program::DROP))),
        step(PARSE, Some(COUNT), (Subject::xdpd("default = 'drop'"), all(Program::DROP))),
        step(CLASSIFY, Some(PARSE), (Subject::xdpd(DROP_UDP9), udp9_flood())),
        step(
            "Classify: acl1_10k",
            Some(PARSE),
            (Subject::xdpd(&rules::policy(&acl)), rules::workload(&acl)),
        ),
        step("Set lookup: 10,000 IPv4 prefixes", Some(CLASSIFY), set(&few)),
        step("Set lookup: 1,000,000 IPv4 prefixes", Some(CLASSIFY), set(&many)),
        step("Set lookup: 200,000 IPv6 prefixes", Some(CLASSIFY), set(&six)),
        step("Limit: per rule, within it", Some(CLASSIFY), admit("rate = '200000000/s'")),
        step("Limit: per rule, over it", Some(CLASSIFY), (exhausted, all(Program::DROP))),
        step(
            "Limit: per source, 65,536 within it",
            Some(CLASSIFY),
            admit("rate = '100000/s', per = 'src'"),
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
        step("Hash: `cpu:` by flow", Some(REDIRECT), redirect(TO_CPUS)),
        step("Hash: `forward:` by flow", Some(REDIRECT), redirect(TO_DEVICES)),
    ]
}

pub fn steps(report: &mut Report) {
    let steps = all_steps();
    let cases: Vec<Case> = steps.iter().map(|step| (&step.subject, &step.frames)).collect();
    let costs = costs_on(&cases, &[&[0], &[0, 1]]);
    for (step, cost) in steps.iter().zip(&costs) {
        let base = steps.iter().position(|other| Some(other.name) == step.base);
        let added = base.map_or(cost[0].clone(), |base| cost[0].minus(&costs[base][0]));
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
    let columns = ["Step", "Cycles per packet", "Cache misses per packet"];
    for (step, case) in steps.iter().zip(cases) {
        let Some([cycles, misses]) = hardware_events(case) else {
            return report.add("cycles", &columns, row!["This machine has no counters.", "", ""]);
        };
        report.add("cycles", &columns, row![step.name, cycles, misses]);
    }
}

/// Counts the instructions that the kernel kept, which is exact.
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
