//! What scripts rely on in xdpctl.

use crate::support::testbed::Testbed;

#[test]
fn exit_statuses() {
    let mut bed = Testbed::new(0, "sets.block.entries = ['192.0.2.0/24']");
    for (line, status) in [
        ("status", 0),
        ("set test block 192.0.2.1", 0),
        ("set test block 192.0.3.1", 4),
        ("set test nobody 192.0.2.1", 1),
        ("block 192.0.2.256", 1),
        ("block", 2),
        ("block 192.0.2.1 --ttl soon", 2),
        ("frobnicate", 2),
    ] {
        assert_eq!(bed.try_ctl(line).status, status, "{line}");
    }
    bed.daemon.stop();
    bed.try_ctl("status").ends(3, &["xdpd.sock"]);
}

#[test]
fn repeating_a_change_changes_nothing() {
    let bed = Testbed::new(2, "");
    bed.lab.write("list", "192.0.2.0/24\n");
    bed.configure("pools.fixed.cpus = '0'");
    for line in [
        "reload",
        "attach eth0 --default drop",
        "block 203.0.113.9",
        "unblock 203.0.113.9",
        "set add some 10.0.0.0/8",
        "set del some 10.0.0.0/8",
        "set load some list",
        "set destroy some",
        "pool set both --cpus 0-1",
        "forward set out --devices eth1",
        "rule add web --dport 80,443 --limit 5/s --action cpu:both",
        "rule del web",
        "pool del both",
        "forward del out",
        "detach eth0",
        "block 203.0.113.8",
        "reset",
    ] {
        let [first, second] = [(); 2].map(|()| bed.json(line));
        assert_eq!([&first["changed"], &second["changed"]], [true, false], "{line}");
        assert_eq!(first["revision"], second["revision"], "{line}");
    }
}

#[test]
fn listings_show_each_item_and_its_layer() {
    let bed = Testbed::new(2, "pools.fixed.cpus = '0'\nsets.some.entries = ['10.0.0.0/8']");
    bed.ctl("attach eth0");
    bed.ctl("forward set out --devices eth1");
    bed.ctl("rule add web --src @some --action forward:out");
    bed.try_ctl("forward del out").ends(1, &["in use", "web"]);
    for (line, key, name, layer) in [
        ("status", "interfaces", "eth0", "runtime"),
        ("pool list", "pools", "fixed", "file"),
        ("forward list", "forwards", "out", "runtime"),
        ("rule list", "rules", "web", "runtime"),
        ("set list some", "entries", "10.0.0.0/8", "file"),
    ] {
        assert_eq!(bed.json(line)[key][0]["layer"], layer, "{line}");
        let text = bed.ctl(line).stdout;
        let column = |word| text.lines().find(|row| row.contains(word)).unwrap().find(word);
        let row = text.lines().find(|row| row.starts_with(name)).unwrap();
        assert_eq!(row.find(layer), column("LAYER"), "{text}");
    }
}
