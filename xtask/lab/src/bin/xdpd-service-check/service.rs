//! Inspects and controls the xdpd service, through systemd and /proc.

use std::fs;
use std::io::{Write, read_to_string};
use std::net::TcpStream;
use std::thread::sleep;
use std::time::Duration;

use serde_json::Value;
use xdpd_lab::{run, try_run, within};

pub const DROP_INS: &str = "/etc/systemd/system/xdpd.service.d";

pub fn property(unit: &str, name: &str) -> String {
    run(&format!("systemctl show {unit} --value --property={name}")).trim().to_owned()
}

pub fn number(unit: &str, name: &str) -> u64 {
    property(unit, name).parse().unwrap()
}

pub fn pid() -> u64 {
    number("xdpd", "MainPID")
}

/// Returns the first value of a field in the daemon's /proc/PID/status.
pub fn process(field: &str) -> String {
    let status = fs::read_to_string(format!("/proc/{}/status", pid())).unwrap();
    let value = status.lines().find_map(|line| line.strip_prefix(&format!("{field}:")));
    value.unwrap().split_whitespace().next().unwrap().to_owned()
}

pub fn capabilities() -> u64 {
    assert_eq!(process("CapEff"), process("CapBnd"));
    u64::from_str_radix(&process("CapEff"), 16).unwrap()
}

pub fn status() -> Value {
    serde_json::from_str(&run("xdpctl -o json status")).unwrap()
}

pub fn metric(series: &str) -> u64 {
    let mut stream = TcpStream::connect("127.0.0.1:9737").unwrap();
    stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
    let page = read_to_string(stream).unwrap();
    page.lines().find_map(|line| line.strip_prefix(series)).unwrap().trim().parse().unwrap()
}

#[track_caller]
pub fn assert_healthy() {
    assert_eq!(property("xdpd", "ActiveState"), "active");
    let status = status();
    assert_eq!(status["degraded"], false, "{status}");
}

/// Runs the command `cause`, and checks that a new, healthy daemon takes the old one's place.
#[track_caller]
pub fn is_replaced_after(cause: &str) {
    let before = pid();
    run(cause);
    let is_replaced = within(Duration::from_secs(240), || {
        sleep(Duration::from_secs(1));
        ![0, before].contains(&pid()) && property("xdpd", "ActiveState") == "active"
    });
    assert!(is_replaced, "no other daemon became ready");
    assert_healthy();
}

/// Whether a shell command succeeds with the daemon's user, capabilities and view of the files.
pub fn is_allowed(command: &str) -> bool {
    let probe = format!("{DROP_INS}/probe.conf");
    fs::create_dir_all(DROP_INS).unwrap();
    fs::write(&probe, format!("[Service]\nExecReload=\nExecReload=sh -c '{command}'\n")).unwrap();
    run("systemctl daemon-reload");
    let outcome = try_run("systemctl reload xdpd");
    fs::remove_file(probe).unwrap();
    run("systemctl daemon-reload");
    outcome.status == 0
}

pub fn configure(config: &str) {
    fs::write("/etc/xdpd/xdpd.toml", format!("version = 1\n{config}")).unwrap();
}

pub fn journal() -> String {
    run("journalctl --unit=xdpd --unit=xdpd-pins --no-pager --output=cat")
}
