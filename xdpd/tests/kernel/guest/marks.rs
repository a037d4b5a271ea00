//! The TC program that delivers marks is replaced at each start of the daemon, and restored if it
//! is removed.

use aya::programs::{TcAttachType, loaded_programs};
use xdpd_lab::eventually;

use crate::diagnostics::doctor::assert_finding;
use crate::support::testbed::{Testbed, detach_tc_program, has_tc_program};

fn mark_programs() -> Vec<u32> {
    let all =
        loaded_programs().flatten().filter(|program| program.name_as_str() == Some("xdpd_mark"));
    all.map(|program| program.id()).collect()
}

#[needs(guest)]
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
    assert_finding(&bed, "marks", "ok");

    detach_tc_program("marks");
    eventually("it is back", || has_tc_program(TcAttachType::Ingress));
    // The daemon finishes pinning the program before it handles a change, so this waits for the
    // pin.
    bed.ctl("block 203.0.113.1");
    send(&bed);
    bed.expect("marks_delivered_total", 10);

    bed.daemon.kill();
    detach_tc_program("marks");
    send(&bed);
    bed.daemon.resume();
    send(&bed);
    bed.expect("marks_set_total", 20);
    bed.expect("marks_delivered_total", 15);
    assert_finding(&bed, "marks", "warning");
}
