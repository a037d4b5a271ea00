//! The TC program that delivers marks is replaced by each daemon, and put back when it is lost.

use std::fs;

use aya::programs::loaded_programs;
use xdpd_lab::{eventually, run};

use crate::doctor::finds;
use crate::probe::is_linux_6_1;
use crate::testbed::Testbed;

fn mark_programs() -> Vec<u32> {
    let all = loaded_programs().flatten().filter(|it| it.name_as_str() == Some("xdpd_mark"));
    all.map(|it| it.id()).collect()
}

#[test]
fn it_is_upgraded_and_repaired_and_a_lost_mark_is_counted() {
    let mut bed =
        Testbed::new(1, "[interfaces.eth0]\n[[rules]]\nname = 'm'\naction = 'pass'\nmark = 7");
    let send = |bed: &Testbed| bed.send(&bed.peers[0].udp(9), 5);
    let first = mark_programs().pop().unwrap();
    bed.daemon.kill();
    bed.daemon.resume();
    eventually("the program is replaced", || matches!(mark_programs()[..], [only] if only > first));
    send(&bed);
    bed.expect("marks_delivered_total", 5);
    finds(&bed, "marks", "ok");

    let lose_it = || match is_linux_6_1() {
        true => drop(run("tc qdisc del dev eth0 clsact")),
        false => xdpd_lab::detach_link(
            &fs::read_dir("/sys/fs/bpf/xdpd/marks").unwrap().next().unwrap().unwrap().path(),
        ),
    };
    let second = mark_programs()[0];
    lose_it();
    eventually("it is back", || matches!(mark_programs()[..], [only] if only > second));
    // It is loaded before it is attached, and a change waits for the end of that.
    bed.ctl("block 203.0.113.1");
    send(&bed);
    bed.expect("marks_delivered_total", 10);

    bed.daemon.kill();
    lose_it();
    send(&bed);
    bed.daemon.resume();
    send(&bed);
    bed.expect("marks_set_total", 20);
    bed.expect("marks_delivered_total", 15);
    finds(&bed, "marks", "warning");
}
