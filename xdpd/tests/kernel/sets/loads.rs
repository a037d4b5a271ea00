//! `set load` never drops a ban silently, and addresses and TTLs are read as the operator meant
//! them.

use std::fs::File;
use std::io::Write;
use std::process::Stdio;

use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use xdpd_lab::frame::Packet;
use xdpd_lab::{Ran, eventually};
use xdpd_proto::v1::{GetStatusRequest, LoadSetRequest};

use crate::support::testbed::Testbed;
use xdpd_lab::Background;

fn testbed() -> Testbed {
    Testbed::new(1, "interfaces.eth0 = {}")
}

/// While a load of 10.0.1.1 and 10.0.1.2 is in progress, runs a second load and edits of every
/// kind. Then calls `finish` to complete the first load, and checks that the edits survived.
fn overlap(bed: &Testbed, finish: impl FnOnce()) {
    bed.lab.write("first", "10.0.0.1\n10.0.0.2\n10.0.1.2\n");
    bed.ctl("set load block first");
    bed.ctl("block 10.0.2.1");
    bed.ctl("unblock 10.0.2.1");
    bed.ctl("block 10.0.2.1 --ttl 1h");
    bed.ctl("block 10.0.0.2");
    bed.ctl("unblock 10.0.1.2");
    bed.ctl("block 10.0.2.2 --confirm 1h");
    bed.ctl("rollback");
    finish();
    bed.drops_only(&["10.0.1.1", "10.0.2.1", "10.0.0.2"], &["10.0.0.1", "10.0.1.2", "10.0.2.2"]);
    assert!(bed.ctl("set test block 10.0.2.1").stdout.contains("until"));
}

#[test]
fn a_ban_between_two_overlapping_loads_stays() {
    let (bed, runtime) = (testbed(), tokio::runtime::Runtime::new().unwrap());
    let (messages, stream) = mpsc::channel(1);
    let mut client = runtime.block_on(bed.client());
    let mut loader = client.clone();
    let load = runtime.spawn(async move { loader.load_set(ReceiverStream::new(stream)).await });
    for entry in ["10.0.1.1", "10.0.1.2"] {
        let message = LoadSetRequest {
            set: "block".into(),
            entries: vec![entry.into()],
            ..Default::default()
        };
        messages.blocking_send(message).unwrap();
    }
    runtime.block_on(client.get_status(GetStatusRequest {})).unwrap();
    overlap(&bed, || {
        drop(messages);
        runtime.block_on(load).unwrap().unwrap();
    });
}

#[test]
fn a_load_has_begun_while_its_list_is_still_arriving() {
    let bed = testbed();
    let mut load = Background::start(bed.ctl_command("set load block -").stdin(Stdio::piped()));
    let mut pipe = load.child.stdin.take().unwrap();
    // More than a pipe holds, so this returns only once xdpctl is reading.
    pipe.write_all("10.0.1.1\n".repeat(20_000).as_bytes()).unwrap();
    overlap(&bed, || {
        pipe.write_all(b"10.0.1.2\n").unwrap();
        drop(pipe);
        load.finish().ok();
    });
}

#[test]
fn a_load_replaces_the_earlier_load_and_keeps_single_bans() {
    let mut bed = testbed();
    bed.ctl("block 10.0.0.1 10.0.0.2");
    bed.ctl("block 10.0.0.3 --ttl 1h");
    bed.lab.write("list", "10.0.0.1\n10.0.0.3\n10.0.0.4\n10.0.0.9\n");
    assert_eq!(bed.ctl("set load block list").stderr, "");
    bed.ctl("block 10.0.0.4 --ttl 2h");
    bed.daemon.reboot();

    // Single bans survive even if the earlier list had them too, and each keeps its own expiry.
    bed.lab.write("list", "10.0.0.8\n");
    assert_eq!(bed.ctl("set load block list --max-shrink 0.8").stderr, "");
    bed.drops_only(&["10.0.0.1", "10.0.0.2", "10.0.0.3", "10.0.0.4", "10.0.0.8"], &["10.0.0.9"]);
    let expires = bed.expiries("block").into_iter().map(|[_, expiry]| expiry.is_string());
    assert_eq!(expires.collect::<Vec<_>>(), [false, false, true, true, false]);

    bed.ctl("block 10.0.0.8");
    bed.ctl("unblock 10.0.0.8 --by operator");
    bed.drops_only(&[], &["10.0.0.8"]);
}

#[test]
fn a_very_wide_entry_needs_force_wherever_it_would_drop() {
    let bed = Testbed::new(
        1,
        "interfaces.eth0 = {}\nsets = { bad = {}, narrow.min_prefix4 = 16 }
        rules = [{ name = 'bad', src = '@bad', action = 'drop' }]",
    );
    bed.lab.write("cut-off", "203.0.113.0/24\n192.0.1.0/2\n");
    for line in [
        "block 192.0.2.7/2",
        "block 10.0.0.1 0.0.0.0/0",
        "block 0.0.0.0-255.255.255.255",
        "block 2000::/15",
        "set add block 16.0.0.0/7",
        "set add bad 16.0.0.0/7",
        "set add unused 192.0.2.7/2",
        "set load block cut-off",
    ] {
        bed.try_ctl(line).ends(1, &["wider than /", "--force"]);
        assert_eq!(["block", "bad", "unused"].map(|set| bed.entries(set)), [0; 3], "{line}");
        bed.ctl(&format!("{line} --force"));
        bed.ctl("reset");
    }
    bed.try_ctl("set add narrow 10.0.0.0/8 --force").ends(1, &["min_prefix4 = 16"]);
    bed.lab.write("bogons", "224.0.0.0/3\n214.0.0.0/7\nfc00::/7\n");
    for line in ["block 10.0.0.0/8 2001::/16", "set add private fc00::/7", "set load block bogons"]
    {
        bed.ctl(line);
    }
}

#[test]
fn a_listing_loads_back_with_its_expiries() {
    let mut bed = testbed();
    bed.ctl("block 10.0.0.1 2001:db8::/32");
    bed.ctl("block 10.0.0.2 2001:db8::2 --ttl 1h");
    let before = bed.expiries("block");
    for listing in ["-o json set list block", "set list block"] {
        let list = bed.lab.write("list", bed.ctl(listing).stdout);
        bed.ctl("set destroy block");
        let mut load = bed.ctl_command("set load block -");
        assert_eq!(Ran::of(load.stdin(File::open(list).unwrap())).ok().stderr, "");
        assert_eq!(bed.expiries("block"), before);
    }
    bed.daemon.reboot();
    assert_eq!(bed.expiries("block"), before);

    bed.ctl("set add brief 10.0.0.3 --ttl 3");
    bed.lab.write("list", bed.ctl("-o json set list brief").stdout);
    bed.ctl("set load block list");
    eventually("the ban ends", || bed.passes(&Packet::default().from("10.0.0.3")));
    let ran = bed.try_ctl("set load brief list").ends(1, &["expired, so the set stays"]);
    assert!(!ran.stderr.contains("allow"), "{ran:?}");
    bed.ctl("set load brief list --allow-empty").ends(0, &["left out 1 entries that have expired"]);
    bed.reload("sets.filed.files = ['list']").ends(0, &["ignored the expiry of 1 entries"]);
}

#[test]
fn a_single_mapped_address_is_ipv4_wherever_it_is_given() {
    let bed = testbed();
    bed.lab.write("list", "::ffff:10.0.0.1\n::ffff:0:0/96\n");
    bed.ctl("set load block list");
    bed.ctl("block ::ffff:10.0.0.2 ::ffff:10.0.0.3");
    bed.ctl("unblock ::ffff:10.0.0.3");
    bed.ctl("rule add one --src ::ffff:10.0.0.4 --action drop");
    bed.ctl("block ::ffff:10.1.0.0/112").ends(0, &["stays IPv6"]);
    bed.reload(
        "interfaces.eth0 = {}
        sets.block = { entries = ['::ffff:10.0.0.5', '10.2.0.0/16'], exclude = ['::ffff:10.2.0.6'] }",
    );
    bed.drops_only(
        &["10.0.0.1", "10.0.0.2", "10.0.0.4", "10.0.0.5", "10.2.0.5"],
        &["10.0.0.3", "10.1.0.1", "10.2.0.6", "192.0.2.1"],
    );
    assert_eq!(bed.json("set test block ::ffff:10.0.0.2")["entry"]["prefix"], "10.0.0.2");
    let fate = bed.ctl("explain --interface eth0 --src ::ffff:10.0.0.4").stdout;
    assert!(fate.contains("drop") && fate.contains("one"), "{fate}");
}

#[test]
fn a_huge_ttl_is_for_ever() {
    let bed = testbed();
    bed.ctl("block 10.0.0.1 --ttl 9999999999");
    assert!(bed.json("set test block 10.0.0.1")["entry"]["expires_at"].is_null());
}
