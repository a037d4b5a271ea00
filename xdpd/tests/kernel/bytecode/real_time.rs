//! xdpd refuses to attach on PREEMPT_RT kernels where BPF programs can preempt each other. The test
//! fakes such a kernel's version and config files.

use std::fs;
use std::io::Write;
use std::path::Path;

use flate2::Compression;
use flate2::write::GzEncoder;
use nix::mount::{MsFlags, mount};
use xdpd_lab::frame::Packet;

use crate::diagnostics::doctor::assert_finding;
use crate::support::probe::program_id;
use crate::support::testbed::Testbed;

const RELEASE: &str = "6.18.5-rt-amd64";

/// Fakes the kernel config, in /proc/config.gz if that exists and otherwise in /boot.
fn show_config(bed: &Testbed, config: &str) {
    if Path::new("/proc/config.gz").exists() {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
        encoder.write_all(config.as_bytes()).unwrap();
        bed.override_file("/proc/config.gz", encoder.finish().unwrap());
    } else {
        fs::create_dir_all("/boot").unwrap();
        mount(Some("tmpfs"), "/boot", Some("tmpfs"), MsFlags::empty(), None::<&str>).unwrap();
        fs::write(format!("/boot/config-{RELEASE}"), config).unwrap();
    }
}

#[test]
fn attaching_is_refused_unless_the_kernel_has_the_lock() {
    let bed = Testbed::confined(1, "");
    assert_finding(&bed, "preemption", "ok");
    bed.override_file("/proc/sys/kernel/version", "#1 SMP PREEMPT_RT Debian 6.18.5-1\n");
    bed.override_file("/proc/sys/kernel/osrelease", format!("{RELEASE}\n"));
    show_config(&bed, "CONFIG_PREEMPT_RT=y\n# CONFIG_PREEMPT_RT_NEEDS_BH_LOCK is not set\n");
    let cause = ["eth0", "interrupt each other", "CONFIG_PREEMPT_RT_NEEDS_BH_LOCK=y"];
    for mode in ["auto", "generic"] {
        bed.try_ctl(&format!("attach eth0 --default drop --mode {mode}")).ends(1, &cause);
    }
    assert_eq!(program_id("eth0"), None);
    assert_finding(&bed, "preemption", "problem");

    show_config(&bed, "CONFIG_PREEMPT_RT=y\nCONFIG_PREEMPT_RT_NEEDS_BH_LOCK=y\n");
    bed.ctl("attach eth0 --default drop");
    assert!(!bed.passes(&Packet::default()));
    assert_finding(&bed, "preemption", "ok");
}
