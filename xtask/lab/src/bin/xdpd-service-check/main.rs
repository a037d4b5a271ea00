//! Installs, runs, upgrades and removes the package, in the systemd guest of `cargo xtask test
//! --vm`.

mod reboot;
mod service;
mod traffic;

use std::path::Path;
use std::process::Command;
use std::{env, fs, panic, process};

use xdpd_lab::{Background, Namespace, Peer, eventually, run, try_run};

use service::{DROP_INS, assert_healthy, configure, is_replaced_after, number, property};
use traffic::{BANNED, Traffic};

const CAP_DAC_OVERRIDE: u64 = 1 << 1;
const CAP_NET_ADMIN: u64 = 1 << 12;
const CAP_SYS_ADMIN: u64 = 1 << 21;
const CAP_PERFMON: u64 = 1 << 38;
const CAP_BPF: u64 = 1 << 39;
const CAPABILITIES: u64 = CAP_BPF | CAP_NET_ADMIN | CAP_PERFMON;

const PINS: &str = "/sys/fs/bpf/xdpd";
const STATE: &str = "/var/lib/xdpd/state.db";
/// A write to /sys like the one that `batching` makes.
const DEFER_NAPI: &str = "echo 0 > /sys/class/net/eth1/gro_flush_timeout";
/// A policy that steers to other CPUs and changes NIC settings, to show that both work in the
/// service's sandbox.
const POLICY: &str = r#"
interfaces.eth1 = { promiscuous = true }
pools.workers = { cpus = "1-2" }
rules = [{ name = "web", proto = "tcp", dport = 443, action = "cpu:workers" }]
"#;
const API: &str = r#"
[api]
listen = "127.0.0.1:9738"
cert = "server.pem"
key = "server.key"
client_ca = "ca.pem"
clients = [{ subject = "client", role = "read" }]
"#;

macro_rules! steps {
    ($($step:ident($($argument:expr),*);)*) => {$(
        $step($($argument),*);
        println!("systemd::{} ... ok", stringify!($step));
    )*};
}

fn main() {
    if env::var_os("XDPD_EMULATED").is_none() || !Path::new("/packages/first.deb").exists() {
        eprintln!("This installs packages, so it runs only in `cargo xtask test --vm systemd`.");
        process::exit(2);
    }
    panic::set_hook(Box::new(|panic| {
        eprintln!("{panic}\n{}", try_run("journalctl --lines=40 --no-pager --output=cat").stdout);
        process::exit(1);
    }));
    if env::args().nth(1).as_deref() == Some("reboot") {
        return reboot::run_before_or_after();
    }

    let peer = Peer { namespace: Namespace::create(), number: 1, device: "eth1".into() };
    peer.plug_in("");
    let traffic = Traffic::new(&peer);
    steps! {
        is_ready_before_the_network_at_boot();
        purging_leaves_nothing();
        installing_starts_it_and_attaches_nothing();
        runs_confined();
        the_group_is_the_access_control();
        attaches_and_bans(&traffic);
    }
    let sent = traffic.without_a_gap(|| {
        steps! {
            reloads_and_refuses_a_bad_file();
            stops_and_starts();
            comes_back_after_a_kill();
            the_watchdog_replaces_a_stuck_daemon();
            upgrades();
            serves_the_api_over_tcp();
            fetches_a_feed_by_name_over_https();
            drop_ins_grant_what_they_promise();
        }
    });
    assert_eq!(dropped(), u64::from(sent) + 1, "the counters missed packets");
    println!("{sent} banned packets were dropped and counted, and {sent} allowed ones arrived");
    steps! {
        cleanup_ends_a_lockout(&traffic);
        removing_detaches_and_keeps_the_state(&traffic);
        purging_leaves_nothing();
        the_tarball_installs(&traffic);
    }
}

fn exists(path: &str) -> bool {
    Path::new(path).exists()
}

fn is_attached() -> bool {
    run("ip link show eth1").contains("xdp")
}

fn dropped() -> u64 {
    service::metric(r#"xdpd_dropped_packets_total{interface="eth1",reason="block"}"#)
}

fn is_ready_before_the_network_at_boot() {
    assert_healthy();
    let since = |unit| number(unit, "ActiveEnterTimestampMonotonic");
    assert!(since("xdpd") <= since("network-pre.target"));
    assert_eq!(number("xdpd", "NRestarts"), 0);
}

fn purging_leaves_nothing() {
    run("dpkg --purge xdpd");
    let link = "/etc/systemd/system/multi-user.target.wants/xdpd.service";
    for path in [PINS, "/var/lib/xdpd", "/etc/xdpd", "/run/xdpd", link] {
        assert!(fs::symlink_metadata(path).is_err(), "{path} is left");
    }
}

fn installing_starts_it_and_attaches_nothing() {
    run("dpkg --install /packages/first.deb");
    assert_healthy();
    assert_eq!(property("xdpd", "UnitFileState"), "enabled");
    assert!(!is_attached());
    run("xdpd --check");
    for file in [
        "man/man1/xdpd.1.gz",
        "man/man1/xdpctl-block.1.gz",
        "bash-completion/completions/xdpctl",
        "fish/vendor_completions.d/xdpctl.fish",
        "zsh/vendor-completions/_xdpctl",
        "xdpd/proto/xdpd/v1/xdpd.proto",
        "doc/xdpd/docs/operations.md",
    ] {
        assert!(exists(&format!("/usr/share/{file}")), "{file} is missing");
    }

    // The config's commented-out examples must be valid too, up to the one that needs certificates.
    let example = fs::read_to_string("/etc/xdpd/xdpd.toml").unwrap();
    let (_, examples) = example.split_once("version = 1").unwrap();
    configure(&examples.split_once("#[api]").unwrap().0.replace("\n#", "\n"));
    let rules = examples.matches("#[[rules]]").count();
    assert!(run("xdpd --check").contains(&format!("rules {rules},")));
}

fn runs_confined() {
    assert_eq!(service::process("Uid"), run("id -u xdpd").trim());
    assert_ne!(service::process("Uid"), "0");
    assert_eq!(service::capabilities(), CAPABILITIES);
    let reads = "cat /proc/stat /proc/interrupts /proc/irq/0/smp_affinity_list /proc/net/tcp \
                 /proc/2/comm /proc/2/schedstat /proc/sys/kernel/bpf_stats_enabled \
                 /proc/sys/net/core/netdev_budget /sys/class/net/eth1/queues/rx-0/rps_cpus";
    assert!(service::is_allowed(&format!("{reads} > /dev/null")));
    assert!(!service::is_allowed("echo 300 > /proc/sys/net/core/netdev_budget"));
    assert!(!service::is_allowed(DEFER_NAPI));
    let report = run("systemd-analyze security --no-pager --threshold=25 xdpd.service");
    println!("{}", report.lines().last().unwrap());
}

fn the_group_is_the_access_control() {
    let nobody = "setpriv --reuid=nobody --regid=nogroup";
    try_run(&format!("{nobody} --clear-groups xdpctl status")).ends(3, &["group"]);
    run(&format!("{nobody} --groups=xdpd xdpctl status"));
}

fn attaches_and_bans(traffic: &Traffic) {
    assert!(!traffic.is_filtered());
    run("xdpctl attach eth1");
    run(&format!("xdpctl block {BANNED}"));
    assert!(traffic.is_filtered());
}

fn reloads_and_refuses_a_bad_file() {
    let before = service::pid();
    configure("rules = 7");
    assert_ne!(try_run("systemctl reload xdpd").status, 0);
    assert_eq!(service::status()["degraded"], true);
    configure(POLICY);
    run("systemctl reload xdpd");
    assert!(run("xdpctl rule list").contains("web"));
    assert_healthy();
    assert_eq!(service::pid(), before);
}

fn stops_and_starts() {
    run("systemctl stop xdpd");
    assert_eq!(property("xdpd", "Result"), "success");
    assert!(is_attached());
    run("systemctl start xdpd");
    assert_healthy();
}

fn comes_back_after_a_kill() {
    is_replaced_after("systemctl kill --signal=KILL xdpd");
}

fn the_watchdog_replaces_a_stuck_daemon() {
    let fed_at = || number("xdpd", "WatchdogTimestampMonotonic");
    let before = fed_at();
    eventually("the watchdog is fed", || fed_at() > before);
    is_replaced_after("systemctl kill --signal=STOP xdpd");
    assert!(service::journal().contains("Watchdog timeout"));
}

fn upgrades() {
    is_replaced_after("dpkg --install /packages/second.deb");
    assert!(run("dpkg-query --show xdpd").trim().ends_with("-2"));
    assert!(run("xdpctl rule list").contains("web"));
}

fn serves_the_api_over_tcp() {
    let issue = |name: &str, options: &str| {
        run(&format!(
            "openssl req -x509 -newkey ed25519 -nodes -subj /CN={name} \
             -keyout /etc/xdpd/{name}.key -out /etc/xdpd/{name}.pem {options}"
        ))
    };
    let leaf = "-CA /etc/xdpd/ca.pem -CAkey /etc/xdpd/ca.key \
                -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1";
    issue("ca", "");
    issue("server", leaf);
    issue("client", leaf);
    run("chown xdpd /etc/xdpd/server.key");
    configure(&format!("{POLICY}{API}"));
    run("systemctl reload xdpd");
    run("xdpctl --server 127.0.0.1:9738 --ca /etc/xdpd/ca.pem \
         --cert /etc/xdpd/client.pem --key /etc/xdpd/client.key status");
    configure(POLICY);
    run("find /etc/xdpd -type f -not -name xdpd.toml -delete");
}

fn fetches_a_feed_by_name_over_https() {
    run(
        "openssl req -x509 -newkey ed25519 -nodes -subj /CN=web -keyout /tmp/web.key -out /tmp/web.pem \
         -addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:lists.example",
    );
    fs::create_dir_all("/etc/ssl/certs").unwrap();
    fs::copy("/tmp/web.pem", "/etc/ssl/certs/ca-certificates.crt").unwrap();
    fs::write("/etc/hosts", "127.0.0.1 localhost lists.example\n").unwrap();
    fs::write("/etc/xdpd/headers", "X-Token: secret\n").unwrap();
    fs::write("/tmp/drop.txt", "HTTP/1.0 200 OK\r\nContent-Length: 13\r\n\r\n203.0.113.77\n")
        .unwrap();
    let mut server = Command::new("openssl");
    server.args("s_server -accept 127.0.0.1:8443 -cert web.pem -key web.key -HTTP".split(' '));
    let server = Background::start(server.current_dir("/tmp"));
    server.says("ACCEPT");
    let feed =
        "sets.fed = { urls = ['https://lists.example:8443/drop.txt'], headers_file = 'headers' }";
    configure(&format!("{POLICY}{feed}"));
    run("systemctl reload xdpd");
    run("xdpctl reload --set fed");
    assert!(
        run("xdpctl why 203.0.113.77").contains("listed in https://lists.example:8443/drop.txt")
    );
    assert_healthy();
    configure(POLICY);
    run("systemctl reload xdpd");
    fs::remove_file("/etc/xdpd/headers").unwrap();
}

fn drop_ins_grant_what_they_promise() {
    run(&format!("cp --recursive --no-target-directory /usr/share/xdpd/drop-ins {DROP_INS}"));
    run("systemctl daemon-reload");
    is_replaced_after("systemctl restart xdpd");
    assert_eq!(service::capabilities(), CAPABILITIES | CAP_DAC_OVERRIDE | CAP_SYS_ADMIN);
    assert!(service::is_allowed(DEFER_NAPI));

    fs::remove_dir_all(DROP_INS).unwrap();
    run("systemctl daemon-reload");
    is_replaced_after("systemctl restart xdpd");
}

fn cleanup_ends_a_lockout(traffic: &Traffic) {
    run("systemctl stop xdpd");
    assert!(run("xdpd --cleanup").contains("detached eth1"));
    assert!(!traffic.is_filtered());
    run("systemctl start xdpd");
    assert_healthy();
    assert!(traffic.is_filtered());
}

fn removing_detaches_and_keeps_the_state(traffic: &Traffic) {
    run("dpkg --remove xdpd");
    assert!(!is_attached() && !traffic.is_filtered() && !exists(PINS) && exists(STATE));
    assert!(!run("ip link show eth1").contains("PROMISC"));
    run("dpkg --install /packages/second.deb");
    assert!(traffic.is_filtered());
}

/// Installs the tarball by the steps in docs/operations.md.
fn the_tarball_installs(traffic: &Traffic) {
    run("tar -xf /packages/xdpd.tar.gz -C /usr/local --strip-components=1");
    run("systemd-sysusers xdpd.conf");
    run("systemctl daemon-reload");
    run("systemctl enable --now xdpd");
    attaches_and_bans(traffic);
    assert_healthy();
}
