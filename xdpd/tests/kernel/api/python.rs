//! The documented example, on Python's grpcio and code generated from the .proto files.

use std::fs;
use std::path::Path;
use std::process::Command;

use xdpd_lab::{Daemon, Lab, Ran, binary};

use crate::api::access::certificates::{self, SERVER};
use crate::support::probe::{arrives, drops};

#[needs(host_tools)]
#[test]
fn the_example_works_on_the_socket_and_over_tls() {
    try_the_example_of(&Path::new(env!("CARGO_MANIFEST_DIR")).join(".."));
}

/// With the client and the .proto files of the source tree at `root`.
pub fn try_the_example_of(root: &Path) {
    let lab = Lab::enter();
    let peer = lab.peer(1);
    let daemon = Daemon::start(&lab, &format!("[interfaces.eth1]{}", certificates::set_up(&lab)));
    let python = || {
        let mut python = Command::new(binary("python-env/bin/python"));
        // A proxy from the environment would be asked for the lab's loopback address.
        python.env_clear().env("PYTHONPATH", lab.dir());
        python
    };
    let protos = fs::read_dir(root.join("proto/xdpd/v1")).unwrap();
    let protos = protos.map(|file| Path::new("xdpd/v1").join(file.unwrap().file_name()));
    let outputs =
        ["python", "grpc_python"].map(|kind| format!("--{kind}_out={}", lab.dir().display()));
    let mut protoc = python();
    protoc.args(["-m", "grpc_tools.protoc", "-I."]).args(outputs).args(protos);
    Ran::of(protoc.current_dir(root.join("proto"))).ok();
    let client = |line: &str| {
        let mut client = python();
        client.arg(root.join("deploy/examples/python/client.py")).args(line.split(' '));
        Ran::of(client.current_dir(lab.dir()))
    };
    let local = |line: &str| client(&format!("--socket xdpd.sock {line}"));
    let remote = |line: &str| {
        client(&format!("--server {SERVER} --tls ca.pem banner.pem banner.key {line}"))
    };

    assert!(local("status").ok().stdout.contains("eth1: native"));
    local("ban 10.0.0.1 --ttl 600").ok();
    assert!(daemon.ctl("export").stdout.contains("expires_at"));
    assert!(!arrives(&peer.wire(), &peer.udp(9).from("10.0.0.1")));
    assert!(local("watch --count 2").ok().stdout.matches("eth1: 1 dropped").count() == 2);
    local("ban nonsense").ends(1, &["INVALID_ARGUMENT", "nonsense"]);

    let list = (0..25_000).map(|host| format!("10.1.{}.{}\n", host / 256, host % 256));
    lab.write("list.txt", list.collect::<String>());
    assert!(local("load bad list.txt").ok().stdout.contains("25000 entries"));
    assert!(!drops("eth1", "10.1.97.0"));
    local("replace-rule bad @bad").ok();
    assert!(drops("eth1", "10.1.97.0"));
    local("replace-rule bad 10.2.0.0/16").ok();
    assert!(!drops("eth1", "10.1.97.0") && drops("eth1", "10.2.0.1"));

    remote("ban 2001:db8:bad::/48").ok();
    assert!(drops("eth1", "2001:db8:bad::1"));
    remote("load bad list.txt").ends(1, &["PERMISSION_DENIED"]);
}
