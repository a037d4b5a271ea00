//! The alerts and the dashboard, with Debian's Prometheus and a live daemon.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::process::Command;

use serde_json::Value;
use xdpd_lab::{Ran, binary, eventually, run};

use crate::support::testbed::Testbed;
use xdpd_lab::Background;

const DEPLOY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy");
const POLICY: &str = "
    rules = [
        { name = 'steer', dport = 1, action = 'cpu:workers' },
        { name = 'onward', dport = 2, action = 'forward:out' },
    ]
    interfaces = { eth0.default = 'drop', eth2.mode = 'generic' }
    pools.workers = { cpus = '0-1', balance = 'adaptive', overflow = 'spill' }
    forwards.out.devices = ['eth1']
    guard.networks.web = { prefixes = ['192.0.2.0/24'], mode = 'report', capacity = '10/s' }
    sets.listed.urls = ['http://127.0.0.1:1/absent.txt']
    fleet.endpoints = ['http://127.0.0.1:2379']";

fn promtool(line: &str) -> Command {
    let mut command = Command::new(binary("debian/prometheus/usr/bin/promtool"));
    command.args(line.split_whitespace()).current_dir(format!("{DEPLOY}/prometheus"));
    command
}

/// Returns the series for a PromQL query, or none while Prometheus is starting.
fn query(expression: &str) -> Vec<Value> {
    let ran = Ran::of(promtool("query instant -o json http://127.0.0.1:9090").arg(expression));
    serde_json::from_str(&ran.stdout).unwrap_or_default()
}

fn send(bed: &Testbed) {
    (1..=3).for_each(|port| bed.send(&bed.peers[0].udp(port).to("192.0.2.1", port), 100));
}

/// Starts Prometheus with the shipped config, but with intervals of one second.
fn start_prometheus(bed: &Testbed) -> Background {
    let read = |name| fs::read_to_string(format!("{DEPLOY}/prometheus/{name}")).unwrap();
    bed.lab.write("alerts.yml", read("alerts.yml"));
    let faster = read("prometheus.yml").replace("15s", "1s\n  evaluation_interval: 1s");
    bed.lab.write("prometheus.yml", faster);
    let mut server = Command::new(binary("debian/prometheus/usr/bin/prometheus"));
    server.args(["--config.file=prometheus.yml", "--storage.tsdb.path=series"]);
    Background::start(server.arg("--web.listen-address=127.0.0.1:9090").current_dir(bed.lab.dir()))
}

#[needs(host_tools)]
#[test]
fn the_alerts_pass_their_unit_tests() {
    Ran::of(&mut promtool("check config prometheus.yml")).ok();
    Ran::of(&mut promtool("test rules alerts.test.yml")).ok();
}

#[needs(host_tools)]
#[test]
fn a_live_scrape_passes_the_linter() {
    let bed = Testbed::new(3, POLICY);
    // The guard's series appear with its first step, and a victim's only during an attack.
    let mut page = String::new();
    eventually("the guard has found a victim", || {
        send(&bed);
        page = bed.scrape();
        page.contains("xdpd_guard_victim{")
    });
    let page = File::open(bed.lab.write("page", page)).unwrap();
    // Attacks and links are measured in bits, as the thresholds in the config are.
    assert_eq!(
        Ran::of(promtool("check metrics").stdin(page)).stderr,
        "xdpd_guard_bits_per_second use base unit \"bytes\" instead of \"bits\"\n"
    );
}

#[needs(host_tools, little_cpu)]
#[test]
fn every_dashboard_query_is_answered_and_real_trouble_raises_alerts() {
    let bed = Testbed::new(3, POLICY);
    let _prometheus = start_prometheus(&bed);
    eventually("Prometheus has seen traffic", || {
        send(&bed);
        !query("rate(xdpd_devmap_bulks_total[1m]) > 0").is_empty()
            && !query("xdpd_guard_victim").is_empty()
    });
    let dashboard = File::open(format!("{DEPLOY}/grafana/xdpd.json")).unwrap();
    let dashboard: Value = serde_json::from_reader(dashboard).unwrap();
    let panels = dashboard["panels"].as_array().unwrap();
    let page = bed.scrape();
    for target in panels.iter().flat_map(|panel| panel["targets"].as_array().unwrap()) {
        let expression = target["expr"].as_str().unwrap();
        let expression = expression.replace("$instance", ".*").replace("$__rate_interval", "5m");
        let series = query(&expression);
        assert!(
            series.iter().any(|sample| sample["value"][1] != "NaN"),
            "{expression}: {series:?}"
        );
        // Check names and labels too: `or vector(0)` hides a wrong metric name, and a wrong label
        // only leaves the legend blank.
        let words = expression.split(|c: char| !c.is_alphanumeric() && c != '_');
        for name in words.filter(|word| word.starts_with("xdpd_")) {
            assert!(page.contains(&format!("# TYPE {name} ")), "there is no {name}");
        }
        for part in target["legendFormat"].as_str().unwrap().split("{{").skip(1) {
            let label = part.split_once("}}").unwrap().0;
            assert!(series[0]["metric"][label].is_string(), "{expression} has no {label}");
        }
    }

    let alerts = || -> BTreeSet<String> {
        let alerts = query("ALERTS");
        alerts.iter().map(|alert| alert["metric"]["alertname"].as_str().unwrap().into()).collect()
    };
    (0..59).for_each(|number| _ = bed.ctl(&format!("set add s{number} 192.0.2.1")));
    run("ip link set eth1 down");
    bed.configure("nonsense");
    bed.try_ctl("reload").ends(1, &[]);
    eventually("each trouble raises its alert", || {
        send(&bed);
        let raised = [
            "Degraded",
            "FeedFailing",
            "FleetDisconnected",
            "GenericMode",
            "LossAfterRedirect",
            "NearLimit",
            "ReloadFailed",
            "UnderAttack",
        ];
        alerts() == raised.map(|name| format!("Xdpd{name}")).into()
    });
    run("ip link del eth2");
    eventually("the lost interface is noticed", || alerts().contains("XdpdInterfaceDetached"));
}
