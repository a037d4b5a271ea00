//! Answers one finding with measures. A flood that gets past them is answered with wider ones.

use std::collections::BTreeSet;

use itertools::Itertools;
use xdpd_abi::fields::Field;
use xdpd_lists::{Family, Prefix};
use xdpd_policy::{Proto, Rate};

use super::measure::{Layer, Measure, Remedy};
use super::separate;
use crate::evidence::{Evidence, Finding, Host, ServiceKey, Services, Vector};
use crate::packets::sample::{has_senders, heavy_hitters, share};
use crate::packets::{Sample, Signature};

/// The most signatures that one service has a drop for.
const MAX_SIGNATURES: u8 = 3;
/// Before the first drop, the real requests of this many clients have to be known. A health check
/// says little about what other clients will send.
const MIN_CLIENTS: usize = 8;
/// With more open ports than this, a rule asks the kernel for a socket instead of listing them.
const MAX_LISTED_PORTS: usize = 256;
/// The most ports that a rule spares where there are no sockets to ask for.
const MAX_PORTS_ELSEWHERE: usize = 1024;
/// The most real requests that a flood at one port of many addresses is compared with.
const MAX_EXAMPLES: usize = 1024;
/// What passes a challenge gets a drop once it is this share of the threshold.
const MIN_PASSING: f64 = 0.1;
/// A port or protocol that may be in use is spared while its flood is under this share of the threshold.
const MAX_SPARED: f64 = 0.05;
/// Many DHCP clients read their replies from a packet socket, so this port only looks closed.
const DHCP_CLIENT_PORT: u32 = 68;
/// Strangers' pings are limited to this share of the threshold.
const PING_SHARE: f64 = 0.005;

/// What is known when a finding is answered.
pub struct Situation<'a, H> {
    pub host: &'a H,
    pub services: &'a Services,
    /// The measures that are in force for the finding's destination and vector.
    pub in_force: Vec<&'a Measure>,
    /// The threshold in packets a second, or its equivalent for a threshold in bits.
    pub threshold_packets: f64,
    /// Whether the finding alone is large enough to keep an attack alive.
    pub is_large: bool,
    pub now: u64,
}

fn for_strangers(signature: Signature) -> Signature {
    signature.with(Field::Known, [false])
}

/// Narrows a signature to the ports at which nothing is known to take packets.
pub fn open_ports(
    signature: Signature,
    (address, proto): (Prefix, u32),
    host: &impl Host,
    services: &Services,
    now: u64,
) -> Signature {
    let mut open: BTreeSet<u32> = services.open_ports(address, proto, now).collect();
    // A port stays spared once it was, so that short-lived sockets do not keep changing the rule.
    open.extend(signature.negated_numbers(Field::Dport));
    if !host.is_own(address) {
        // A port beyond these only costs its strangers their first try.
        let listed = open.into_iter().take(MAX_PORTS_ELSEWHERE);
        return signature.with(Field::Dport, listed.map(|port| format!("!{port}")));
    }
    let servers =
        host.servers().map(|all| all.iter().filter(|server| server.serves(address, Proto(proto))));
    let sockets: Option<BTreeSet<u32>> = servers.map(|own| own.map(|server| server.port).collect());
    let signature = match sockets.filter(|sockets| sockets.union(&open).count() <= MAX_LISTED_PORTS)
    {
        Some(sockets) if !signature.is_only(Field::State, "none") => {
            open.extend(sockets);
            signature
        }
        _ => signature.with(Field::State, ["none"]),
    };
    signature.with(Field::Dport, open.into_iter().map(|port| format!("!{port}")))
}

impl<H: Host> Situation<'_, H> {
    fn held(&self, layer: Layer) -> Option<&Measure> {
        self.in_force.iter().copied().find(|measure| measure.layer == layer)
    }

    /// Returns the measures to add. Each replaces the one in its layer.
    pub fn answer(&self, finding: &Finding<'_>) -> Vec<Measure> {
        let Finding { destination, vector, evidence, ref flood, .. } = *finding;
        let measure =
            |layer, remedy, signature| Measure { vector, layer, remedy, evidence, signature };
        let is_from_known = share(flood, |sample| sample.is_known) > 0.5;
        // Real clients send the odd packet that nothing takes, such as a segment that comes late.
        if is_from_known && !self.is_large && separate::few_sources(flood, &[]).is_none() {
            return Vec::new();
        }
        let whole = vector.signature(destination);
        if let Some(key) = ServiceKey::at(destination, vector) {
            let examples = self.services.like(key).flat_map(|(_, record)| &record.examples);
            let real = examples.take(MAX_EXAMPLES).collect_vec();
            let is_slow = self.services.like(key).any(|(_, record)| record.slow_share() > 0.5);
            let layers = match is_from_known {
                true => self.at_service_from_known(finding, whole, &real),
                false => self.at_service(finding, for_strangers(whole), &real, is_slow),
            };
            return layers
                .into_iter()
                .map(|(layer, remedy, signature)| measure(layer, remedy, signature))
                .collect();
        }
        let layer = if is_from_known { Layer::Known } else { Layer::Base };
        let whole = match is_from_known {
            // Spare the other known sources, if the flood has few.
            true => whole.and(&separate::few_sources(flood, &[]).unwrap_or_default()),
            false => for_strangers(whole),
        };
        let earlier = self.held(layer);
        // On another host, known clients may use ports that the guard has not seen open.
        let is_for_all_known = is_from_known && whole == vector.signature(destination);
        if is_for_all_known
            && matches!(vector, Vector::ClosedPorts { .. })
            && !self.host.is_own(destination)
            && !finding.was_refused_aloud
        {
            return Vec::new();
        }
        let (remedy, signature) = match vector {
            Vector::ClosedPorts { proto } => {
                self.at_closed_ports(finding, proto, whole, earlier, is_from_known)
            }
            Vector::Reflection => (
                earlier.map_or(Remedy::Unwanted, |held| held.remedy),
                self.reflected(flood, whole, earlier),
            ),
            Vector::Pings => (
                Remedy::Limit(Rate::per_second(
                    (PING_SHARE * self.threshold_packets).max(10.0) as u64
                )),
                whole,
            ),
            Vector::OtherProtocols => {
                let few = whole.clone().narrowed(flood, &[Field::Proto]);
                let in_use = self.services.protocols_in_use(destination).unique();
                let spared = self.unflooded(finding, Field::Proto, in_use);
                let all = whole.clone().without_values(Field::Proto, spared.map(Proto));
                (Remedy::Unwanted, if earlier.is_some() || few == whole { all } else { few })
            }
            // xdpd may not know an idle connection of another host. Its segment gets through at
            // the second try, and the server's answer then makes it `established`.
            Vector::StraySegments if !self.host.is_own(destination) => match is_from_known {
                true => return Vec::new(),
                false => (Remedy::Challenge, whole),
            },
            _ => (Remedy::Unwanted, whole),
        };
        vec![measure(layer, remedy, signature)]
    }

    /// Those of a field's values that little of the flood has, so that a rule can spare them.
    fn unflooded(
        &self,
        finding: &Finding<'_>,
        field: Field,
        values: impl Iterator<Item = u32>,
    ) -> impl Iterator<Item = u32> {
        values.filter(move |&value| {
            let share = share(&finding.flood, |sample| sample.value(field) == Some(value));
            share * finding.rate.packets() < MAX_SPARED * self.threshold_packets
        })
    }

    /// On another host, or where NAT may lead somewhere, an idle port may be open. Strangers then
    /// get a second try instead of a drop.
    fn at_closed_ports(
        &self,
        finding: &Finding<'_>,
        proto: u32,
        whole: Signature,
        earlier: Option<&Measure>,
        is_from_known: bool,
    ) -> (Remedy, Signature) {
        let few_ports = whole.clone().narrowed(&finding.flood, &[Field::Dport]);
        let is_own = self.host.is_own(finding.destination);
        let is_sure = is_own && !self.host.may_redirect();
        let has_refused = finding.was_refused_aloud && finding.destination.is_one_address();
        if earlier.is_none() && few_ports != whole && has_refused && !is_sure {
            return (Remedy::Unwanted, few_ports.with(Field::State, is_own.then_some("none")));
        }
        let mut spared =
            earlier.map(|held| held.signature.negated_numbers(Field::Dport)).unwrap_or_default();
        if proto == Proto::UDP.0 && finding.destination.family() == Family::V4 {
            spared.retain(|&port| port != DHCP_CLIENT_PORT);
            spared.extend(self.unflooded(finding, Field::Dport, [DHCP_CLIENT_PORT].into_iter()));
        }
        let whole = whole.with(Field::Dport, spared.into_iter().map(|port| format!("!{port}")));
        let signature =
            open_ports(whole, (finding.destination, proto), self.host, self.services, self.now);
        (if is_sure || is_from_known { Remedy::Unwanted } else { Remedy::Challenge }, signature)
    }

    fn reflected(
        &self,
        flood: &[&Sample],
        whole: Signature,
        earlier: Option<&Measure>,
    ) -> Signature {
        let ports = heavy_hitters(flood, 0.0, |sample| sample.value(Field::Sport))
            .into_iter()
            .map(|hitter| hitter.0);
        let earlier = earlier.map(|held| held.signature.numbers(Field::Sport)).unwrap_or_default();
        whole
            .with_numbers(Field::Sport, ports.chain(earlier).unique())
            .with(Field::Length, [Vector::reflected_lengths()])
    }

    fn at_service(
        &self,
        finding: &Finding<'_>,
        whole: Signature,
        real: &[&Sample],
        is_slow: bool,
    ) -> Vec<(Layer, Remedy, Signature)> {
        let flood = &finding.flood;
        let base = self.held(Layer::Base).filter(|base| base.remedy == Remedy::Challenge);
        let is_ignored = finding.evidence == Evidence::Ignored;
        let is_first = self.in_force.iter().all(|held| held.layer > Layer::Known);
        let passes_challenge =
            base.is_some_and(|base| share(flood, |sample| base.signature.accepts(sample)) > 0.5);
        let knows_clients =
            has_senders(real, MIN_CLIENTS) && real.iter().any(|sample| !sample.is_known);
        let mut layers = Vec::new();
        if finding.evidence == Evidence::Refused
            && !self.host.may_redirect()
            && self.host.is_own(finding.destination)
        {
            return vec![(Layer::Base, Remedy::Unwanted, whole.with(Field::State, ["none"]))];
        }

        // A slow service's real requests are unanswered too, and so are a few of any service's.
        let is_little = finding.rate.packets() < MIN_PASSING * self.threshold_packets;
        let drop = if !is_ignored || real.is_empty() || is_slow || passes_challenge && is_little {
            None
        } else if passes_challenge {
            let is_changing = self.held(Layer::Signature(0)).is_some();
            let widest = (is_changing && has_senders(real, MIN_CLIENTS))
                .then(|| separate::widest(flood, real))
                .flatten();
            widest.or_else(|| separate::narrowest(flood, real))
        } else {
            (is_first && knows_clients).then(|| separate::narrowest(flood, real)).flatten()
        };
        if let Some(signature) = drop {
            layers.push((self.free_signature_layer(), Remedy::Signature, whole.and(&signature)));
        }
        if !passes_challenge {
            // At first, strangers who do not resemble the flood are left alone.
            let covers_all =
                |signature: &Signature| share(flood, |sample| signature.accepts(sample)) > 0.95;
            let widest = is_ignored.then(|| separate::widest(flood, real)).flatten();
            let narrow = widest
                .or_else(|| separate::narrowest(flood, real))
                .filter(|narrow| is_first && covers_all(narrow));
            layers.push((Layer::Base, Remedy::Challenge, whole.and(&narrow.unwrap_or_default())));
        }
        layers
    }

    /// No challenge stops a known source, so only a signature or the sources' own addresses can.
    fn at_service_from_known(
        &self,
        finding: &Finding<'_>,
        whole: Signature,
        real: &[&Sample],
    ) -> Vec<(Layer, Remedy, Signature)> {
        if finding.evidence == Evidence::Forged {
            let state = self.host.is_own(finding.destination).then_some("listening");
            return vec![(Layer::Known, Remedy::Cookies, whole.with(Field::State, state))];
        }
        let (sources, marks) = (
            separate::few_sources(&finding.flood, real),
            separate::narrowest(&finding.flood, real),
        );
        let signature = match (sources, marks) {
            (Some(sources), _) => sources,
            (None, Some(marks)) if has_senders(real, MIN_CLIENTS) => marks,
            _ => return Vec::new(),
        };
        vec![(Layer::Known, Remedy::Signature, whole.and(&signature))]
    }

    /// Once all are taken, the last one is reused.
    fn free_signature_layer(&self) -> Layer {
        let mut layers = (0..MAX_SIGNATURES).map(Layer::Signature);
        layers
            .find(|&layer| self.held(layer).is_none())
            .unwrap_or(Layer::Signature(MAX_SIGNATURES - 1))
    }
}
