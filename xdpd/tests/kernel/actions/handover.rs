//! Handing packets to other software: frames to an AF_XDP socket, and marks to netfilter.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use xdpd_lab::{Daemon, Ran, Wire, binary, eventually, run, scaled};

use crate::support::testbed::{MODES, Testbed};

struct Consumer(Child);

impl Drop for Consumer {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Starts the example AF_XDP consumer. Also returns its output, which has one line per frame.
fn consume() -> (Consumer, impl Iterator<Item = String>) {
    let mut command = Command::new(binary("xsk-consumer"));
    let mut consumer = Consumer(command.arg("eth0").stdout(Stdio::piped()).spawn().unwrap());
    let mut lines = BufReader::new(consumer.0.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert_eq!(lines.next().unwrap(), "listening on eth0, queue 0");
    (consumer, lines)
}

#[also_on(arm64)]
#[test]
fn a_consumer_gets_the_matched_frames_for_as_long_as_it_lives() {
    for mode in MODES {
        let config = format!(
            "interfaces.eth0.mode = '{mode}'\nrules = [{{ name = 'ids', dport = 7, action = 'xsk' }}]"
        );
        let mut bed = Testbed::new(1, &config);
        let [matched, other] = [7, 8].map(|port| bed.peers[0].udp(port).to("192.0.2.1", port));
        let stack = Wire::open("eth0").listening();
        let (consumer, mut lines) = consume();

        bed.ctl("rule add later --dport 1 --action drop");
        bed.daemon.kill();
        bed.daemon.resume();
        bed.send(&matched, 10);
        bed.send(&other, 4);
        bed.expect("xsk_packets_total", 10);
        let hex: String = matched.bytes().iter().map(|byte| format!("{byte:02x}")).collect();
        assert_eq!(
            lines.by_ref().take(10).collect::<Vec<_>>(),
            vec![format!("60 bytes: {hex}"); 10]
        );
        assert_eq!(stack.drain(), vec![other.bytes(); 4]);

        // A consumer that has stopped reading runs out of buffers, and the ledger shows it.
        kill(Pid::from_raw(consumer.0.id() as i32), Signal::SIGSTOP).unwrap();
        bed.send(&matched, 2500);
        bed.expect("packets_total action=redirect", 2510);
        bed.expect_balance();
        assert!(bed.metrics().sum("redirect_errors_total target=xsk") >= 2500 - 2048 - 64);

        drop(consumer);
        bed.send(&matched, 3);
        bed.expect("redirect_fallbacks_total target=xsk", 3);
        assert_eq!(stack.drain().len(), 3);
        bed.ctl("detach eth0");
        assert!(!Path::new("/sys/fs/bpf/xdpd/xsk/eth0").exists());

        bed.ctl("attach eth0");
        let (_consumer, mut lines) = consume();
        let before = bed.metrics().sum("xsk_packets_total");
        bed.send(&matched, 1);
        bed.expect("xsk_packets_total", before + 1);
        assert_eq!(lines.next().unwrap(), format!("60 bytes: {hex}"));
    }
}

/// Called from `guest`, since the guests' kernels cover both ways of attaching to TC: clsact and
/// TCX.
pub fn nftables_sees_the_mark() {
    for (mode, action) in [("native", "pass"), ("native", "cpu:one"), ("generic", "pass")] {
        let mut bed =
            Testbed::new(1, &format!("interfaces.eth0.mode = '{mode}'\npools.one.cpus = 1"));
        let rules = "table ip t { chain c { type filter hook prerouting priority 0; \
                     iif lo accept; meta mark 0xfeed0001 counter drop; \
                     meta mark 0 counter drop; }; }";
        bed.lab.load_nftables(rules);
        let counts = || {
            let listing = run("nft list table ip t");
            listing
                .split("packets ")
                .skip(1)
                .map(|rest| rest.split(' ').next().unwrap().to_owned())
                .collect::<Vec<_>>()
        };
        bed.ctl(&format!("rule add marked --dport 7 --action {action} --mark 0xfeed0001"));
        bed.daemon.kill();
        bed.send(&bed.peers[0].udp(7), 5);
        bed.send(&bed.peers[0].udp(8), 3);
        eventually("the marks arrive", || counts() == ["5", "3"]);

        bed.daemon.resume();
        bed.expect("mark_failures_total", 0);
        bed.expect("marks_set_total", 5);
        bed.expect("marks_delivered_total", 5);
        bed.ctl("rule del marked");
        assert_eq!(std::fs::read_dir("/sys/fs/bpf/xdpd/marks").unwrap().count(), 0);
        bed.ctl("rule add marked --action pass --mark 1");
        bed.daemon.kill();
        Ran::of(bed.command().arg("--cleanup")).ok();
        assert!(!Path::new("/sys/fs/bpf/xdpd").exists());
    }
}

#[test]
fn a_mark_that_cannot_work_is_refused() {
    let bed = Testbed::new(2, "interfaces.eth0.mode = 'generic'\npools.one.cpus = 1");
    for action in ["drop", "tx", "route", "xsk", "program:other"] {
        bed.try_ctl(&format!("rule add m --action {action} --mark 1"))
            .ends(1, &["mark", "use pass"]);
    }
    bed.try_ctl("rule add m --action cpu:one --mark 1").ends(1, &["generic mode", "eth0"]);
    bed.ctl("rule add m --action cpu:one --mark 1 --interfaces eth1");
    bed.try_ctl("attach eth1 --mode generic").ends(1, &["generic mode", "eth1"]);
}

/// Whether rules can set marks here. Marks need XDP metadata, which some hardened kernels forbid.
/// The guests' kernels allow it.
pub fn allows_marks(daemon: &Daemon) -> bool {
    daemon.ctl("attach eth0");
    let tried = daemon.try_ctl("rule add probe --action pass --mark 1");
    daemon.ctl("reset");
    if tried.status != 0 && scaled(true, false) {
        println!("This kernel refuses marks; the guests test them.");
        tried.ends(1, &["does not allow XDP metadata"]);
        return false;
    }
    tried.ok();
    true
}
