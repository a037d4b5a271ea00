//! The names of interfaces: odd ones, altnames, and typos.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::process::Command;

use xdpd_lab::frame::Packet;
use xdpd_lab::{Daemon, Ran, eventually, run};

use crate::support::probe::{drops, problems, program_id};
use crate::support::testbed::Testbed;

const BAN: &str = "sets.block.entries = ['192.0.2.1']";
const LONG: &str = "enp175s0f1np1-towards-the-core";

#[test]
fn text_that_is_not_utf8_hides_no_device() {
    let mut bed = Testbed::new(2, &format!("interfaces.eth0 = {{}}\n{BAN}"));
    for line in [
        &b"link set dev eth0 alias caf\xe9"[..],
        b"link set dev eth1 alias caf\xe9",
        b"link property add dev eth0 altname th\xe9",
        b"link add caf\xe9 type veth peer name caf\xe8",
        b"address add 198.18.9.1/24 dev eth0 label eth0:\xe9",
    ] {
        let words = line.split(|&byte| byte == b' ').map(OsStr::from_bytes);
        Ran::of(Command::new("ip").args(words)).ok();
    }
    bed.ctl("attach eth1");
    bed.ctl("block 198.18.9.0/24").ends(0, &["own 198.18.9.0/24 of eth0"]);
    bed.daemon.kill();
    bed.daemon.resume();
    assert!(drops("eth0", "192.0.2.1") && drops("eth1", "192.0.2.1"));
    assert_eq!(problems(&bed), "");
}

#[test]
fn an_altname_serves_wherever_a_name_does() {
    let mut bed = Testbed::stopped(2, "");
    run(&format!("ip link property add dev eth0 altname {LONG} altname wan"));
    run("ip link property add dev eth1 altname lan");
    bed.configure(&format!(
        "interfaces.{LONG}.required = true
        forwards.out.devices = ['lan']
        rules = [
            {{ name = 'a', interfaces = 'eth0', dport = 1, action = 'drop' }},
            {{ name = 'b', interfaces = 'wan', dport = 2, action = 'forward:out' }},
            {{ name = 'c', interfaces = 'later', dport = 3, action = 'drop' }},
        ]"
    ));
    bed.daemon.resume();
    let send = |bed: &Testbed, port| bed.send(&Packet::default().to("192.0.2.1", port), 1);
    (1..=3).for_each(|port| send(&bed, port));
    bed.daemon.kill();
    bed.daemon.resume();
    for action in ["drop", "redirect", "pass"] {
        bed.expect(&format!("packets_total interface={LONG} action={action}"), 1);
    }
    bed.expect("devmap_sent_packets_total egress=lan", 1);
    assert!(bed.ctl("explain --interface eth0 --dport 1").stdout.contains("drop"));
    assert_eq!(problems(&bed), "");

    run("ip link property add dev eth0 altname later");
    bed.ctl("reload");
    send(&bed, 3);
    bed.expect("rule_packets_total rule=c", 1);
    bed.ctl("attach wan --default drop");
    assert_eq!(bed.interface(LONG)["settings"]["default"], "drop");
    bed.ctl("detach eth0");
    assert_eq!(program_id("eth0"), None);
}

#[test]
fn changing_to_another_name_of_the_device_keeps_its_link() {
    let bed = Testbed::new(1, &format!("interfaces.eth0 = {{}}\n{BAN}"));
    run("ip link property add dev eth0 altname wan");
    let link = |name: &str| {
        let pin = std::fs::metadata(format!("/sys/fs/bpf/xdpd/links/{name}"));
        std::os::unix::fs::MetadataExt::ino(&pin.unwrap())
    };
    let before = link("eth0");
    assert_eq!(bed.reload(&format!("interfaces.wan = {{}}\n{BAN}")).stderr, "");
    assert!(link("wan") == before && drops("eth0", "192.0.2.1"));
    bed.configure("interfaces = { wan = {}, eth0 = {} }");
    bed.try_ctl("reload").ends(1, &["eth0 and wan are names of one interface"]);
    Ran::of(bed.command().arg("--check")).ends(0, &["names of one interface"]);
}

#[test]
fn runtime_overrides_follow_an_interface_to_its_other_name() {
    let mut bed = Testbed::new(1, "interfaces.eth0.default = 'drop'");
    run("ip link property add dev eth0 altname wan");
    bed.ctl("attach eth0 --malformed pass");
    bed.configure("interfaces.wan.default = 'drop'");
    bed.daemon.stop();
    bed.daemon.resume();
    assert!(drops("eth0", "192.0.2.1") && problems(&bed).is_empty());
    assert_eq!(bed.interface("wan")["settings"]["malformed"], "pass");

    bed.ctl("detach wan");
    bed.reload("interfaces.eth0.default = 'drop'").ends(0, &["eth0 stays detached"]);
    assert_eq!(program_id("eth0"), None);
}

#[test]
fn a_typo_in_an_interfaces_name_never_takes_the_filter_off() {
    let mut bed = Testbed::new(1, &format!("interfaces.eth0.required = true\n{BAN}"));
    assert_eq!(bed.interface("eth0")["settings"]["required"], true);
    assert!(bed.ctl("export").stdout.contains("required = true"));
    bed.configure(&format!("{BAN}\n[interfaces.eht0]\nrequired = true"));
    for line in ["reload --dry-run", "reload"] {
        bed.try_ctl(line).ends(1, &["line 4", "eht0 is required", "typo for eth0"]);
    }
    assert!(drops("eth0", "192.0.2.1"));

    bed.configure(&format!("{BAN}\n[interfaces.eht0]"));
    bed.try_ctl("reload")
        .ends(1, &["line 3", "leave eth0 unfiltered", "eht0", "looks like a typo"]);
    for restart in [|daemon: &mut Daemon| (daemon.kill(), daemon.resume()).1, Daemon::reboot] {
        restart(&mut bed.daemon);
        assert!(drops("eth0", "192.0.2.1") && problems(&bed).contains("looks like a typo"));
    }

    let rule = |name: &str| {
        format!(
            "interfaces.eth0 = {{}}\nrules = [{{ name = 'r', interfaces = '{name}', action = 'drop' }}]"
        )
    };
    bed.reload(&rule("eth0"));
    bed.configure(&rule("eht0"));
    bed.try_ctl("reload").ends(1, &["rule r", "take the rule off eth0", "eht0"]);

    // The refusal advises this: first list both names, and then remove the old one.
    bed.reload("interfaces = { eth0 = {}, eht0 = {} }");
    bed.reload("[interfaces.eht0]").ends(0, &["eth0 is no longer filtered"]);
    assert_eq!(program_id("eth0"), None);

    bed.ctl("attach eth0 --required");
    run("ip link delete eth0");
    bed.try_ctl("reload").ends(1, &["eth0 is required"]);
    bed.ctl("detach eth0");
    bed.ctl("reload");
}

#[test]
fn a_start_waits_for_a_required_interface_and_keeps_the_others_filtered() {
    let mut bed = Testbed::new(1, &format!("interfaces.eth0.required = true\n{BAN}"));
    bed.configure(&format!("interfaces.eth1.required = true\n{BAN}"));
    bed.daemon.stop();
    bed.daemon.resume();
    assert!(drops("eth0", "192.0.2.1"));
    assert!(problems(&bed).contains("would leave eth0 unfiltered"), "{}", problems(&bed));
    let _second = bed.lab.peer(1);
    eventually("the config is applied", || problems(&bed).is_empty());
    assert!(drops("eth1", "192.0.2.1") && program_id("eth0").is_none());

    // The same goes for a reboot, when nothing is attached yet.
    bed.configure(&format!("interfaces.eth2.required = true\n{BAN}"));
    bed.daemon.reboot();
    assert!(drops("eth1", "192.0.2.1") && problems(&bed).contains("leave eth1 unfiltered"));
    let _third = bed.lab.peer(2);
    eventually("eth2 is attached", || problems(&bed).is_empty());
    assert!(drops("eth2", "192.0.2.1"));
}

#[test]
fn checking_warns_of_names_that_cannot_or_do_not_exist() {
    let bed = Testbed::stopped(1, "");
    for (name, cause) in [
        ("eht0", "typo for eth0"),
        ("eth*", "no patterns"),
        ("eth0@if5", "leave out the @"),
        ("lo", "not an Ethernet interface"),
        (LONG, "only an altname"),
    ] {
        for (config, subject) in [
            (format!("[interfaces.'{name}']"), "interface "),
            (
                format!("rules = [{{ name = 'r', interfaces = '{name}', action = 'drop' }}]"),
                "rule r",
            ),
            (format!("forwards.out.devices = '{name}'"), "forward out"),
        ] {
            bed.configure(&config);
            Ran::of(bed.command().arg("--check")).ends(0, &[subject, name, cause]);
        }
    }
    bed.configure("interfaces.eth0.required = true");
    assert_eq!(Ran::of(bed.command().arg("--check")).ok().stderr, "");
}
