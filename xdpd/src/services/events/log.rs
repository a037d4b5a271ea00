//! Logs the packets that match a rule with `log`.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use itertools::Itertools;
use tracing::info;
use xdpd_abi::context::Packet;
use xdpd_abi::fields::NO_SHORT;
use xdpd_abi::inspection::Event;
use xdpd_dataplane::Reports;
use xdpd_guard::address;
use xdpd_policy::{Name, Proto, Rule, TcpFlags};

use crate::engine::Snapshot;
use crate::insight::records::mac_address;

const SECOND: Duration = Duration::from_secs(1);
const TCP_FLAGS_BYTE: usize = 13;

/// The rules that have logged recently, by slot, with the time of their last line.
#[derive(Default)]
pub struct Log(BTreeMap<u16, (Name, Instant)>);

impl Log {
    pub fn write(&mut self, snapshot: &Snapshot, rule: &Rule, event: &Event) {
        self.0.insert(event.rule, (rule.name.clone(), Instant::now()));
        let slots = &snapshot.view.placement.device_slots;
        let interface =
            slots.iter().find(|entry| *entry.1 == u32::from(event.interface)).map(|entry| entry.0);
        let action = if event.limit != 0 { "drop".into() } else { rule.action.to_string() };
        let (packet, is_over_limit) = (&event.packet, (event.limit != 0).then_some(true));
        let (is_ip, transport) =
            (packet.traits & Packet::IP != 0, bytemuck::bytes_of(&packet.transport_header));
        let end = |bits| {
            address(packet.traits, bits)
                .map_or_else(|| mac_address(bits), |address| address.to_string())
        };
        let port = |number| Some(number).filter(|_| packet.sport != NO_SHORT);
        let has = |traits| packet.traits & traits != 0;
        let flags = || TcpFlags::names_of(transport[TCP_FLAGS_BYTE]).join(",");
        info!(
            rule = %rule.name,
            interface = interface.map(display),
            %action,
            over_limit = is_over_limit,
            proto = is_ip.then(|| display(Proto(packet.proto))),
            ether_type = (!is_ip).then(|| display(format!("{:#06x}", packet.ether_type))),
            src = %end(packet.src),
            sport = port(packet.sport),
            dst = %end(packet.dst),
            dport = port(packet.dport),
            tcp_flags = has(Packet::TCP).then(flags).map(display),
            icmp_type = has(Packet::ICMP).then_some(transport[0]),
            fragment = has(Packet::FRAGMENT).then_some(true),
            vlan = (packet.vlan != NO_SHORT).then_some(packet.vlan),
            bytes = packet.frame_length,
            left_out = (event.left_out != 0).then_some(event.left_out),
            "packet"
        );
    }

    /// Logs how many packets went unlogged, for each rule that has since gone quiet.
    pub fn sum_up(&mut self, reports: &Reports) {
        let quiet = self.0.extract_if(.., |_, (_, at)| at.elapsed() > SECOND + SECOND / 10);
        for (slot, (rule, _)) in quiet {
            if let left_out @ 1.. = reports.take_left_out(slot) {
                info!(%rule, left_out, "more packets");
            }
        }
    }
}
