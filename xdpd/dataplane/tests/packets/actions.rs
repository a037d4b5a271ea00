//! Each action's verdict and counter.

use xdpd_abi::outcomes::Outcome::*;
use xdpd_lab::frame::{ICMP, Packet, RST, SYN, TCP};

use crate::cases::{Entry, arrives};
use crate::rig::Rig;

fn to_port(dport: u16) -> Packet {
    Packet { dport, ..Packet::default() }
}

#[also_on(linux_6_1, arm64)]
#[test]
fn each_action_has_its_outcome() {
    let rig = Rig::new(
        "rules = [
            { name = 'pass', dport = 1, action = 'pass' },
            { name = 'drop', dport = 2, action = 'drop' },
            { name = 'tx', dport = 3, action = 'tx' },
            { name = 'cpu', dport = 4, action = 'cpu:one' },
            { name = 'forward', dport = 5, action = 'forward:out' },
            { name = 'broadcast', dport = 6, action = 'forward:all' },
            { name = 'nowhere', dport = 7, action = 'forward:gone' },
            { name = 'route', dport = 8, action = 'route' },
            { name = 'xsk', dport = 9, action = 'xsk' },
            { name = 'program', dport = 10, action = 'program:absent' },
        ]
        interfaces.eth0.default = 'drop'
        pools.one.cpus = '0'
        forwards.out.devices = 'eth1'
        forwards.all = { devices = ['eth0', 'eth1'], balance = 'broadcast' }
        forwards.gone.devices = 'eth9'
        sets.block.entries = ['203.0.113.9']",
    );
    rig.check([
        arrives("pass", to_port(1).bytes(), Pass).matching("pass"),
        arrives("drop", to_port(2).bytes(), DropRule).matching("drop"),
        arrives("tx", to_port(3).bytes(), Tx).matching("tx"),
        arrives("a pool", to_port(4).bytes(), RedirectCpu).matching("cpu"),
        arrives("a forward", to_port(5).bytes(), RedirectForward).matching("forward"),
        arrives("a broadcast", to_port(6).bytes(), RedirectBroadcast).matching("broadcast"),
        arrives("no device", to_port(7).bytes(), DropNoTarget).matching("nowhere"),
        arrives("no forwarding", to_port(8).bytes(), FallbackRoute).matching("route"),
        arrives("no socket", to_port(9).bytes(), FallbackXsk).matching("xsk"),
        arrives("no program", to_port(10).bytes(), FallbackProgram).matching("program"),
        arrives("no rule", to_port(11).bytes(), DropDefault),
        arrives("a ban comes first", to_port(1).from("203.0.113.9").bytes(), DropBlock),
    ]);
}

#[also_on(linux_6_1)]
#[test]
fn inspected_rules_go_on_log_and_reject() {
    let rig = Rig::new(
        "rules = [
            { name = 'note', dport = '1-2', action = 'continue', log = true },
            { name = 'junk', dport = '2-3', payload = '0:ff', action = 'drop' },
            { name = 'no', src = '192.0.2.0/24', action = 'reject' },
        ]
        interfaces.eth0 = {}",
    );
    let junk = |port| Packet { payload: vec![0xFF], ..to_port(port) }.bytes();
    let unwanted = |proto, flags| Packet { proto, flags, ..to_port(80) }.from("192.0.2.1").bytes();
    rig.check([
        arrives("logged", to_port(1).bytes(), Pass).matching("note").adding(Entry::LogLine),
        arrives("logged, and then dropped", junk(2), DropRule)
            .matching("note")
            .matching("junk")
            .adding(Entry::LogLine),
        arrives("another payload", to_port(3).bytes(), Pass),
        arrives("a SYN", unwanted(TCP, SYN), DropReject).matching("no").answered(),
        arrives("a reset", unwanted(TCP, RST), DropReject).matching("no"),
        arrives("an ICMP error", unwanted(ICMP, 3), DropReject).matching("no"),
    ]);
}
