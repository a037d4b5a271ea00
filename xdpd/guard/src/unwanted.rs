//! Signatures for the packets that no socket or service here can be waiting for.

use std::collections::BTreeSet;

use itertools::Itertools;
use xdpd_abi::fields::Field;
use xdpd_abi::inspection::State;
use xdpd_policy::Proto;

use crate::class::{Class, Kind};
use crate::marks::have_many_senders;
use crate::plan::Scene;
use crate::sample::{Sample, heavy_hitters};
use crate::signature::Signature;

/// IGMP, OSPF, PIM and VRRP. They are unsolicited and rare, but the network breaks without them.
const CONTROL_PROTOCOLS: [u32; 4] = [2, 89, 103, 112];

impl Scene<'_> {
    pub(crate) fn unwanted(&self, suspects: &[&Sample]) -> Vec<Signature> {
        let mut cores = vec![Signature::orphans()];
        let unknown = suspects.iter().copied().filter(|sample| sample.state == State::Unknown);
        let local = unknown.filter(|sample| self.is_local(sample));
        for proto in [Proto::TCP, Proto::UDP, Proto::ICMP, Proto::ICMPV6] {
            let own = local.clone().filter(|sample| sample.proto() == proto).collect_vec();
            let addresses: BTreeSet<_> = own.iter().filter_map(|sample| sample.dst()).collect();
            if addresses.is_empty() {
                continue;
            }
            let core = Signature::default().with(Field::Dst, addresses).with(Field::Proto, [proto]);
            let closed = self.served_ports(proto, &own).into_iter().map(|port| format!("!{port}"));
            cores.push(match proto {
                Proto::ICMP | Proto::ICMPV6 => core.without_link_messages(proto.0),
                _ => core.with(Field::Dport, closed).unlistened(),
            });
        }
        cores.extend(self.unused_protocols(suspects));
        cores
    }

    /// Returns the ports that serve clients without a socket here, such as those behind NAT.
    fn served_ports(&self, proto: Proto, unknown: &[&Sample]) -> BTreeSet<u32> {
        let port_if = |holds: bool, sample: &Sample| sample.value(Field::Dport).filter(|_| holds);
        let is_open =
            |sample: &Sample| sample.state == State::Established && sample.proto() == proto;
        let open: BTreeSet<_> =
            self.passed.iter().filter_map(|sample| port_if(is_open(sample), sample)).collect();
        let asked = heavy_hitters(unknown, 0.01, |sample| {
            port_if(Class::of(sample).kind == Kind::Syn, sample)
        });
        let connected = asked.into_iter().map(|hitter| hitter.0).filter(|port| open.contains(port));
        let answered = unknown.iter().filter_map(|sample| port_if(sample.is_served, sample));
        self.calm.served_ports(proto).into_iter().chain(connected).chain(answered).collect()
    }

    /// Matches protocols that calm traffic lacks. Returns `None` for what may be a one-way tunnel,
    /// which has one protocol and few senders.
    fn unused_protocols(&self, suspects: &[&Sample]) -> Option<Signature> {
        let mut used = self.calm.protocols();
        let usual = [Proto::ICMP, Proto::TCP, Proto::UDP, Proto::ICMPV6, Proto::SCTP];
        used.extend(usual.map(|proto| proto.0).into_iter().chain(CONTROL_PROTOCOLS));
        let others = used.into_iter().map(|number| format!("!{}", Proto(number)));
        let core = Signature::default().with(Field::Proto, others).unlistened();
        let flood = core.select(suspects);
        let is_random = flood.iter().map(|sample| sample.packet.proto).unique().count() > 8;
        let is_foreign = have_many_senders(&flood)
            && (self.calm.sees_connections() || flood.iter().all(|sample| self.is_local(sample)));
        (is_random || is_foreign).then_some(core)
    }
}
