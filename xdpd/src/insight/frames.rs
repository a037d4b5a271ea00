//! Builds a frame for `explain` from a few match fields. No frame is sent, so none has checksums.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use etherparse::{
    EtherType, Ethernet2Header, Icmpv4Header, Icmpv4Type, IpDscp, IpNumber, Ipv4Header,
    Ipv6FragmentHeader, Ipv6Header, SingleVlanHeader, TcpHeader, UdpHeader, VlanId,
};
use xdpd_abi::fields::{Field, Layer};
use xdpd_dataplane::Assumed;
use xdpd_host::Device;
use xdpd_policy::error::{Result, bail, error, quoted};
use xdpd_policy::{FragmentKind, Match, MatchValue, Payload, Proto};
use xdpd_proto::v1::PacketFields;

const MIN_FRAME: usize = 60;
const MAX_PACKET: u32 = 65_000;
const EPHEMERAL_PORT: u16 = 49152;
const SCTP_HEADER: usize = 12;
const FRAGMENT_HEADER: IpNumber = IpNumber::IPV6_FRAGMENTATION_HEADER;
const SYN: u8 = 0x02;
/// The offset of a second fragment on Ethernet, in units of 8 bytes.
const LATER_OFFSET: u16 = 185;

/// Every header that the frame may have, with the given fields written over the defaults.
#[derive(Default)]
struct Headers {
    ethernet: Ethernet2Header,
    vlan: Option<VlanId>,
    ether_type: Option<EtherType>,
    src: Option<IpAddr>,
    dst: Option<IpAddr>,
    proto: Option<Proto>,
    /// An IPv6 header takes its values from here too.
    ip: Ipv4Header,
    length: Option<u32>,
    /// UDP and SCTP take their ports from here too.
    tcp: TcpHeader,
    /// The type's number in ICMP and in ICMPv6.
    icmp_type: Option<[Option<u32>; 2]>,
    icmp_code: u8,
    payload: Vec<u8>,
    assumed: Assumed,
    /// The protocol layers that the given match fields belong to.
    layers: Vec<Layer>,
}

pub struct Frame {
    pub bytes: Vec<u8>,
    pub assumed: Assumed,
}

pub fn build(fields: &PacketFields, device: Option<&Device>) -> Result<Frame> {
    let mut headers = Headers::default();
    headers.ethernet.source = [2, 0, 0, 0, 0, 1];
    headers.ethernet.destination = device.map(|device| device.mac.0).unwrap_or_default();
    headers.ip.time_to_live = 64;
    (headers.tcp.source_port, headers.tcp.destination_port) = (EPHEMERAL_PORT, EPHEMERAL_PORT);
    headers.set_tcp_flags(SYN);
    for field in Field::ALL {
        if let Some(text) = fields.texts(field).pop() {
            let blame = |why| error!(Invalid, "{} {}: {why}", field.key(), quoted(&text));
            headers.set(field, text.trim()).map_err(blame)?;
            headers.layers.push(field.layer());
        }
    }
    Ok(Frame { assumed: headers.assumed, bytes: headers.frame(device)? })
}

impl Headers {
    fn set(&mut self, field: Field, text: &str) -> Result<(), String> {
        let address = || {
            text.parse().map(|ip: IpAddr| Some(ip.to_canonical())).map_err(|why| why.to_string())
        };
        let number = || one_number(field, text);
        let mac = || text.parse::<xdpd_policy::Mac>().map(|mac| mac.0);
        match field {
            Field::RxQueue => {}
            Field::SrcMac => self.ethernet.source = mac()?,
            Field::DstMac => self.ethernet.destination = mac()?,
            Field::Vlan => self.vlan = VlanId::try_new(number()?).ok(),
            Field::EtherType => self.ether_type = Some(EtherType(number()?)),
            Field::Src => self.src = address()?,
            Field::Dst => self.dst = address()?,
            Field::Proto => self.proto = Some(text.parse()?),
            Field::Dscp => self.ip.dscp = IpDscp::try_new(number()? as u8).unwrap_or_default(),
            Field::Length => self.length = Some(number()?.into()),
            Field::HopLimit => self.ip.time_to_live = number()? as u8,
            Field::Fragment => match text.parse()? {
                FragmentKind::None => {}
                FragmentKind::Any | FragmentKind::First => self.ip.more_fragments = true,
                FragmentKind::Later => {
                    self.ip.fragment_offset = LATER_OFFSET.try_into().unwrap_or_default()
                }
            },
            Field::Sport => self.tcp.source_port = number()?,
            Field::Dport => self.tcp.destination_port = number()?,
            Field::TcpFlags => self.set_tcp_flags(number()? as u8),
            Field::TcpWindow => self.tcp.window_size = number()?,
            Field::IcmpType => {
                self.icmp_type = Some(match one_value(field, text)? {
                    MatchValue::IcmpName(name) => [name.in_icmp(), name.in_icmpv6()],
                    _ => [Some(number()?.into()); 2],
                })
            }
            Field::Payload => self.payload = bytes_of(&text.parse()?),
            Field::State => {
                if let MatchValue::State(state) = one_value(field, text)? {
                    self.assumed.state = Some(state);
                }
            }
            Field::Known => self.assumed.is_known = Some(number()? != 0),
            Field::IcmpCode => self.icmp_code = number()? as u8,
        }
        Ok(())
    }

    fn set_tcp_flags(&mut self, bits: u8) {
        let TcpHeader { fin, syn, rst, psh, ack, urg, ece, cwr, .. } = &mut self.tcp;
        for (bit, flag) in [fin, syn, rst, psh, ack, urg, ece, cwr].into_iter().enumerate() {
            *flag = bits >> bit & 1 != 0;
        }
    }

    fn frame(mut self, device: Option<&Device>) -> Result<Vec<u8>> {
        let is_v6 = self.src.or(self.dst).map_or(
            self.ether_type == Some(EtherType::IPV6)
                || self.proto == Some(Proto::ICMPV6)
                || matches!(self.icmp_type, Some([None, _])),
            |address| address.is_ipv6(),
        );
        let own_type = if is_v6 { EtherType::IPV6 } else { EtherType::IPV4 };
        let ether_type = self.ether_type.unwrap_or(own_type);
        if self.dst.is_some_and(|dst| dst.is_ipv6() != is_v6)
            || self.src.or(self.dst).is_some() && ether_type != own_type
        {
            bail!(Invalid, "src, dst and ether_type have to be of one family");
        }
        let tag =
            self.vlan.map(|vlan_id| SingleVlanHeader { vlan_id, ether_type, ..Default::default() });
        self.ethernet.ether_type =
            if tag.is_some() { EtherType::VLAN_TAGGED_FRAME } else { ether_type };
        let mut frame = self.ethernet.to_bytes().to_vec();
        frame.extend(tag.into_iter().flat_map(|tag| tag.to_bytes()));
        if ether_type != own_type {
            frame.resize(MIN_FRAME, 0);
            return Ok(frame);
        }
        let own = device.into_iter().flat_map(|device| &device.addresses);
        let mut own = own.map(|(host, _)| host.address());
        self.dst = self.dst.or_else(|| own.find(|address| address.is_ipv6() == is_v6));
        self.packet(is_v6).map(|packet| [frame, packet].concat())
    }

    fn packet(mut self, is_v6: bool) -> Result<Vec<u8>> {
        let (proto, mut transport) = self.transport(is_v6)?;
        transport.extend(&self.payload);
        let Ipv4Header { fragment_offset, more_fragments, .. } = self.ip;
        let fragment =
            Ipv6FragmentHeader::new(proto, fragment_offset, more_fragments, 1).to_bytes();
        let fragment = if is_v6 && self.ip.is_fragmenting_payload() { &fragment[..] } else { &[] };
        let ip_length = if is_v6 { Ipv6Header::LEN } else { Ipv4Header::MIN_LEN };
        let min = ip_length + fragment.len() + transport.len();
        let length = self.length.unwrap_or(min as u32);
        if !(min as u32..=MAX_PACKET).contains(&length) {
            bail!(
                Invalid,
                "length: this packet takes at least {min} bytes, and the most is {MAX_PACKET}"
            );
        }
        let ip = if is_v6 {
            let address = |given, host| match given {
                Some(IpAddr::V6(address)) => address.octets(),
                _ => Ipv6Addr::new(0x2001, 0xDB8, 0, 0, 0, 0, 0, host).octets(),
            };
            let mut ip = Ipv6Header {
                payload_length: (length as usize - Ipv6Header::LEN) as u16,
                next_header: if fragment.is_empty() { proto } else { FRAGMENT_HEADER },
                hop_limit: self.ip.time_to_live,
                source: address(self.src, 1),
                destination: address(self.dst, 2),
                ..Ipv6Header::default()
            };
            ip.set_dscp(self.ip.dscp);
            ip.to_bytes().to_vec()
        } else {
            let address = |given, host| match given {
                Some(IpAddr::V4(address)) => address.octets(),
                _ => Ipv4Addr::new(198, 19, 255, host).octets(),
            };
            (self.ip.source, self.ip.destination) = (address(self.src, 1), address(self.dst, 2));
            (self.ip.protocol, self.ip.total_len, self.ip.dont_fragment) =
                (proto, length as u16, false);
            self.ip.to_bytes().to_vec()
        };
        let mut packet = [&ip, fragment, &transport].concat();
        packet.resize(length as usize, 0);
        Ok(packet)
    }

    fn transport(&self, is_v6: bool) -> Result<(IpNumber, Vec<u8>)> {
        let has = |layer| self.layers.contains(&layer);
        let (icmp, echo_request) = if is_v6 { (Proto::ICMPV6, 128) } else { (Proto::ICMP, 8) };
        let implied = has(Layer::Tcp).then_some(Proto::TCP).or(has(Layer::Icmp).then_some(icmp));
        let proto = self.proto.or(implied).unwrap_or(Proto::UDP);
        let TcpHeader { source_port, destination_port, .. } = self.tcp;
        let udp =
            UdpHeader { source_port, destination_port, length: UdpHeader::LEN_U16, checksum: 0 }
                .to_bytes();
        let (header, layers): (_, &[Layer]) = match proto {
            Proto::TCP => (self.tcp.to_bytes().to_vec(), &[Layer::Ports, Layer::Tcp, Layer::Data]),
            Proto::UDP => (udp.to_vec(), &[Layer::Ports, Layer::Data]),
            // SCTP starts with its ports as UDP does, and nothing reads the rest of its header.
            Proto::SCTP => {
                ([&udp[..], &[0; SCTP_HEADER - UdpHeader::LEN]].concat(), &[Layer::Ports])
            }
            // ICMP and ICMPv6 have the same header layout.
            Proto::ICMP | Proto::ICMPV6 => {
                let given =
                    self.icmp_type.map(|numbers| numbers[usize::from(proto == Proto::ICMPV6)]);
                let Some(number) = given.unwrap_or(Some(echo_request)) else {
                    bail!(Invalid, "proto {proto} has no such icmp_type");
                };
                let (type_u8, code_u8) = (number as u8, self.icmp_code);
                let message = Icmpv4Type::Unknown { type_u8, code_u8, bytes5to8: [0; 4] };
                (Icmpv4Header::new(message).to_bytes().to_vec(), &[Layer::Icmp, Layer::Data])
            }
            _ => (Vec::new(), &[]),
        };
        let optional = [Layer::Ports, Layer::Tcp, Layer::Icmp, Layer::Data];
        if optional.iter().any(|layer| has(*layer) && !layers.contains(layer)) {
            bail!(
                Invalid,
                "proto {proto} does not have all of the ports, flags, type and payload given"
            );
        }
        Ok((IpNumber(proto.0 as u8), header))
    }
}

const ONE_VALUE: &str = "one packet has one value, not a range, a list or one with !";

/// Parses a value as a rule would, but refuses a range, a list or a negation.
fn one_value(field: Field, text: &str) -> Result<MatchValue, String> {
    match Match::parse(field, &[text])?.as_ref().map(Match::values) {
        Some([value]) if value == value.plain() => Ok(value.clone()),
        _ => Err(ONE_VALUE.into()),
    }
}

fn one_number(field: Field, text: &str) -> Result<u16, String> {
    Ok(match one_value(field, text)? {
        MatchValue::Number(span) if span.first == span.last => span.first as u16,
        MatchValue::EtherType(ether_type) => ether_type.0 as u16,
        MatchValue::Boolean(is_true) => is_true.into(),
        MatchValue::Llc => (MIN_FRAME - Ethernet2Header::LEN) as u16,
        MatchValue::TcpFlags(flags) => flags.least().into(),
        _ => return Err(ONE_VALUE.into()),
    })
}

/// Returns a payload that matches the patterns, with zeros between them.
fn bytes_of(Payload(patterns): &Payload) -> Vec<u8> {
    let mut all = Vec::new();
    for pattern in patterns {
        let place = usize::from(pattern.offset)..usize::from(pattern.offset) + pattern.bytes.len();
        all.resize(all.len().max(place.end), 0);
        all[place].copy_from_slice(&pattern.bytes);
    }
    all
}
