//! Checks a rule by itself. A rule that could never match or never work is refused.

use xdpd_abi::fields::{FIRST_FRAGMENT, Field, Layer};
use xdpd_abi::inspection::MAX_PAYLOAD_TESTS;
use xdpd_abi::tables::MAX_LIMITS;
use xdpd_lists::Family;

use super::criteria::Criterion;
use crate::error::Result;
use crate::{Action, EtherType, Limit, Match, MatchValue, Over, Proto, Rule};

impl Rule {
    pub fn validate(&self) -> Result<()> {
        self.check_values()?;
        self.check_ip_versions()?;
        self.check_icmp()?;
        self.check_headers()?;
        self.check_options()?;
        self.check_limits()
    }

    fn check_values(&self) -> Result<()> {
        for condition in &self.matches {
            let key = condition.field().key();
            let cause = format_args!("the ! values of {key} leave nothing to match; remove one");
            self.refuse_if(condition.criterion().is_empty(), key, cause)?;
        }
        let is_plain = matches!(self.values(Field::Known), [] | [MatchValue::Boolean(_)]);
        self.refuse_if(!is_plain, "known", "known is either true or false")?;
        let is_tag = |value: &MatchValue| {
            matches!(value.plain(), MatchValue::EtherType(EtherType(0x8100 | 0x88A8)))
        };
        let cause = "ether_type is the type after the tags; match vlan instead";
        self.refuse_if(self.values(Field::EtherType).iter().any(is_tag), "ether_type", cause)?;
        let Criterion::Payloads(any, except) = self.criterion(Field::Payload) else {
            return Ok(());
        };
        let tests: usize = any.iter().chain(except).map(|payload| payload.0.len()).sum();
        let cause = format_args!("payload takes at most {MAX_PAYLOAD_TESTS} tests; use two rules");
        self.refuse_if(tests > MAX_PAYLOAD_TESTS, "payload", cause)
    }

    /// Refuses a rule that tests IP or a higher layer, but can match neither IPv4 nor IPv6.
    fn check_ip_versions(&self) -> Result<()> {
        let mut fields = self.matches.iter().map(Match::field);
        let Some(field) = fields.find(|field| field.layer() != Layer::Link) else { return Ok(()) };
        let mut versions = vec![(Family::V4, 0x0800), (Family::V6, 0x86DD)];
        versions.retain(|&(_, ether_type)| self.criterion(Field::EtherType).accepts(ether_type));
        let cause = format_args!(
            "only IPv4 and IPv6 packets have {0}, and ether_type matches neither; leave out {0}, \
             or match the sender with src_mac",
            field.key()
        );
        self.refuse_if(versions.is_empty(), "ether_type", cause)?;
        for field in [Field::Src, Field::Dst] {
            let Criterion::Addresses(among, _) = self.criterion(field) else { continue };
            versions.retain(|&(family, _)| {
                !among.sets.is_empty()
                    || among.prefixes.iter().any(|prefix| prefix.family() == family)
            });
            let cause = "src, dst and ether_type have no IP version in common, so no packet would \
                         match; use IPv4 in all of them, or IPv6";
            self.refuse_if(versions.is_empty(), field.key(), cause)?;
        }
        Ok(())
    }

    fn check_headers(&self) -> Result<()> {
        let cause = "only tcp, udp and sctp have ports; change proto, or drop them";
        let has_ports = self.field_in(Layer::Ports).is_some();
        self.refuse_if(has_ports && !self.may_have_ports(), "proto", cause)?;
        if let Some(key) = self.field_in(Layer::Tcp).map(Field::key) {
            let cause = format_args!("{key} needs proto tcp");
            self.refuse_if(!self.allows(&[Proto::TCP]), key, cause)?;
        }
        let has_data = self.allows(&[Proto::TCP, Proto::UDP, Proto::ICMP, Proto::ICMPV6]);
        let cause = "payload needs proto tcp, udp, icmp or icmpv6";
        self.refuse_if(self.has(Field::Payload) && !has_data, "payload", cause)?;
        let is_transport = |field: &Field| !matches!(field.layer(), Layer::Link | Layer::Ip);
        let Some(field) = self.matches.iter().map(Match::field).find(is_transport) else {
            return Ok(());
        };
        let may_have_header =
            [0, FIRST_FRAGMENT].iter().any(|&kind| self.criterion(Field::Fragment).accepts(kind));
        let cause = format_args!("a later fragment has no {}; use two rules", field.key());
        self.refuse_if(!may_have_header, "fragment", cause)
    }

    fn check_icmp(&self) -> Result<()> {
        let Some(field) = self.field_in(Layer::Icmp) else { return Ok(()) };
        let [v4, v6] = [Proto::ICMP, Proto::ICMPV6].map(|proto| self.allows(&[proto]));
        // A number needs `proto`, since it differs between ICMP and ICMPv6. A name fits both.
        let is_number = |value: &MatchValue| matches!(value.plain(), MatchValue::Number(_));
        let numbered = [Field::IcmpType, Field::IcmpCode];
        let numbered =
            numbered.into_iter().find(|&numeric| self.values(numeric).iter().any(is_number));
        let key = numbered.unwrap_or(field).key();
        let is_unclear = numbered.is_some() && !self.has(Field::Proto);
        let cause = format_args!("{key} needs proto icmp or icmpv6");
        self.refuse_if(is_unclear || !(v4 || v6), key, cause)?;
        let has_more = self.field_in(Layer::Ports).or(self.field_in(Layer::Tcp)).is_some();
        self.refuse_if(has_more, key, "ICMP has no ports or TCP header; use two rules")?;
        for value in self.values(Field::IcmpType) {
            let MatchValue::IcmpName(name) = value else { continue };
            let exists = v4 && name.in_icmp().is_some() || v6 && name.in_icmpv6().is_some();
            let other = if v4 { "icmpv6" } else { "icmp" };
            let cause = format_args!("only {other} has {name}; change proto, or leave it out");
            self.refuse_if(!exists, "icmp_type", cause)?;
        }
        Ok(())
    }

    fn check_limits(&self) -> Result<()> {
        let cause = format_args!("a rule takes at most {MAX_LIMITS} limits");
        self.refuse_if(self.limits.len() > MAX_LIMITS, "limit", cause)?;
        let cause = "packets within a limit take the action and the rest are dropped, \
                     so this drops them all; use the action pass";
        let is_in_vain = self.action == Action::Drop
            && !self.limits.is_empty()
            && !self.bans()
            && !self.has_limit(Over::Challenge);
        self.refuse_if(is_in_vain, "limit", cause)?;
        let cause = "a limit with over = \"shed\" has to be its rule's only one; use two rules";
        self.refuse_if(self.has_limit(Over::Shed) && self.limits.len() > 1, "limit", cause)?;
        self.limits.iter().try_for_each(Limit::validate).map_err(|cause| self.blame("limit", cause))
    }
}
