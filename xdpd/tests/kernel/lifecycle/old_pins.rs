//! XDP links that an older version, or an interrupted daemon, has left pinned.

use std::fs;
use std::path::Path;

use aya::programs::links::FdLink;
use aya::programs::{Xdp, XdpMode};
use xdpd_lab::Ran;
use xdpd_lab::frame::Packet;

use crate::actions::programs::baselines;
use crate::lifecycle::no_gap::resources::{PINS, files_in};
use crate::support::probe::{problems, program_id};
use crate::support::testbed::Testbed;

const DROP_ALL: &str = "interfaces.eth0.default = 'drop'";

#[test]
fn links_without_entry_programs_are_refused_with_the_way_out() {
    let mut bed = Testbed::stopped(1, DROP_ALL);
    // Versions without entry programs attached the policy's program directly to the link.
    let mut object = baselines();
    let program: &mut Xdp = object.program_mut("tx_frags").unwrap().try_into().unwrap();
    program.load().unwrap();
    let link = program.attach("eth0", XdpMode::Driver).unwrap();
    fs::create_dir_all(format!("{PINS}/links")).unwrap();
    fs::create_dir_all(format!("{PINS}/ledger-1")).unwrap();
    let link = FdLink::try_from(program.take_link(link).unwrap()).unwrap();
    link.pin(format!("{PINS}/links/eth0")).unwrap();
    object.map("CPUS").unwrap().pin(format!("{PINS}/ledger-1/events")).unwrap();

    let before = (program_id("eth0"), files_in(Path::new(PINS)));
    Ran::of(&mut bed.command()).ends(1, &["eth0", "entry-1", "Stop the service", "xdpd --cleanup"]);
    assert!(before.0.is_some());
    assert_eq!((program_id("eth0"), files_in(Path::new(PINS))), before);

    Ran::of(bed.command().arg("--cleanup")).ok();
    assert!(program_id("eth0").is_none() && !Path::new(PINS).exists());
    bed.daemon.resume();
    assert!(!bed.passes(&Packet::default()));
}

/// To restore a program that a driver has lost, the daemon replaces it with a copy. This recreates
/// the pins of a daemon that was killed halfway through.
#[test]
fn a_link_is_adopted_in_the_middle_of_a_replacement() {
    let mut bed = Testbed::new(1, DROP_ALL);
    let attached = program_id("eth0");
    bed.daemon.kill();
    let pin = format!("{PINS}/entry-1/link-0");
    fs::rename(&pin, format!("{pin}-previous")).unwrap();
    let mut object = baselines();
    let copy: &mut Xdp = object.program_mut("tx_frags").unwrap().try_into().unwrap();
    copy.load().unwrap();
    copy.pin(&pin).unwrap();

    bed.daemon.resume();
    assert_eq!((program_id("eth0"), problems(&bed)), (attached, String::new()));
    assert!(!bed.passes(&Packet::default()));
}
