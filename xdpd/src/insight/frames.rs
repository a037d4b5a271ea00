//! Builds a frame from a few fields, to be explained. It is never sent, so it has no checksums.

use std::net::IpAddr;
use std::str::FromStr;

use xdpd_proto::v1::PacketFields;

use crate::error::{Result, bail, error, quoted};
use crate::host::Device;
use crate::policy::{EtherType, Mac, Proto, Span, TcpFlags};

const IPV4: u32 = 0x0800;
const IPV6: u32 = 0x86DD;
const SYN: u8 = 0x02;

fn field<T: FromStr<Err: std::fmt::Display>>(
    key: &str,
    text: &Option<String>,
) -> Result<Option<T>> {
    let parse = |text: &String| {
        text.trim().parse().map_err(|why| error!(Invalid, "{key} {}: {why}", quoted(text)))
    };
    text.as_ref().map(parse).transpose()
}

fn number<const MAX: u32>(key: &str, text: &Option<String>) -> Result<Option<u16>> {
    match field::<Span<MAX>>(key, text)?.map(|span| span.range().into_inner()) {
        Some((first, last)) if first != last => {
            bail!(Invalid, "{key}: one packet has one value, not a range")
        }
        range => Ok(range.map(|(first, _)| first as u16)),
    }
}

pub fn build(fields: &PacketFields, device: Option<&Device>) -> Result<Vec<u8>> {
    let address = |key, text| Result::Ok(field::<IpAddr>(key, text)?.map(|it| it.to_canonical()));
    let (src, dst) = (address("src", &fields.src)?, address("dst", &fields.dst)?);
    let (proto, ether_type) =
        (field("proto", &fields.proto)?, field::<EtherType>("ether_type", &fields.ether_type)?);
    let is_v6 = src
        .or(dst)
        .map_or(ether_type == Some(EtherType(IPV6)) || proto == Some(Proto::ICMPV6), |it| {
            it.is_ipv6()
        });
    let own_type = if is_v6 { IPV6 } else { IPV4 };
    let ether_type = ether_type.map_or(own_type, |it| it.0);
    if dst.is_some_and(|dst| dst.is_ipv6() != is_v6)
        || src.or(dst).is_some() && ether_type != own_type
    {
        bail!(Invalid, "src, dst and ether_type have to be of one family");
    }

    let mut frame = Vec::new();
    frame.extend(
        field("dst_mac", &fields.dst_mac)?.or(device.map(|it| it.mac)).unwrap_or_default().0,
    );
    frame.extend(field("src_mac", &fields.src_mac)?.unwrap_or(Mac([2, 0, 0, 0, 0, 1])).0);
    let tag = number::<4095>("vlan", &fields.vlan)?.into_iter().flat_map(|id| [0x8100, id]);
    frame.extend(tag.chain([ether_type as u16]).flat_map(u16::to_be_bytes));
    if ether_type != own_type {
        frame.resize(60, 0);
        return Ok(frame);
    }

    let octets = |address: Option<IpAddr>, last: u8| match address {
        Some(IpAddr::V4(address)) => address.octets().to_vec(),
        Some(IpAddr::V6(address)) => address.octets().to_vec(),
        None if is_v6 => (0x2001_0DB8 << 96 | u128::from(last)).to_be_bytes().to_vec(),
        None => vec![198, 19, 255, last],
    };
    let mut own = device.into_iter().flat_map(|device| &device.addresses).map(|it| it.0.address());
    let addresses =
        [octets(src, 1), octets(dst.or_else(|| own.find(|it| it.is_ipv6() == is_v6)), 2)].concat();
    let (proto, transport) = transport(fields, proto, is_v6)?;
    let (proto, hop_limit) =
        (proto.0 as u8, number::<255>("hop_limit", &fields.hop_limit)?.unwrap_or(64) as u8);
    let least =
        transport.len() as u16 + if is_v6 { 40 + 8 * u16::from(fields.fragment) } else { 20 };
    let length = number::<65_000>("length", &fields.length)?.unwrap_or(least);
    if length < least {
        bail!(Invalid, "length: this packet's headers take {least} bytes");
    }
    let start = frame.len();
    if is_v6 {
        let (next, [high, low]) =
            (if fields.fragment { 44 } else { proto }, (length - 40).to_be_bytes());
        frame.extend([0x60, 0, 0, 0, high, low, next, hop_limit].into_iter().chain(addresses));
        frame.extend([proto, 0, 0, 1, 0, 0, 0, 1].into_iter().filter(|_| fields.fragment));
    } else {
        let (more, [high, low]) = (u8::from(fields.fragment) << 5, length.to_be_bytes());
        frame.extend(
            [0x45, 0, high, low, 0, 1, more, 0, hop_limit, proto, 0, 0]
                .into_iter()
                .chain(addresses),
        );
    }
    frame.extend(transport);
    frame.resize(start + usize::from(length), 0);
    Ok(frame)
}

fn transport(fields: &PacketFields, proto: Option<Proto>, is_v6: bool) -> Result<(Proto, Vec<u8>)> {
    let flags = field::<TcpFlags>("tcp_flags", &fields.tcp_flags)?.map(TcpFlags::least);
    let icmp_type = number::<255>("icmp_type", &fields.icmp_type)?;
    let icmp = if is_v6 { Proto::ICMPV6 } else { Proto::ICMP };
    let proto =
        proto.or(flags.map(|_| Proto::TCP)).or(icmp_type.map(|_| icmp)).unwrap_or(Proto::UDP);
    let ports =
        [number::<65535>("sport", &fields.sport)?, number::<65535>("dport", &fields.dport)?];
    let is_icmp = matches!(proto, Proto::ICMP | Proto::ICMPV6);
    let has_ports = matches!(proto, Proto::TCP | Proto::UDP | Proto::SCTP);
    if flags.is_some() && proto != Proto::TCP
        || icmp_type.is_some() && !is_icmp
        || ports != [None; 2] && !has_ports
    {
        bail!(Invalid, "proto {proto} does not have all of the ports, flags and type given");
    }
    let mut header: Vec<u8> =
        ports.into_iter().flat_map(|port| port.unwrap_or(49152).to_be_bytes()).collect();
    match proto {
        Proto::TCP => {
            header.extend([0, 0, 0, 0, 0, 0, 0, 0, 0x50, flags.unwrap_or(SYN), 0, 0, 0, 0, 0, 0])
        }
        Proto::UDP => header.extend([0, 8, 0, 0]),
        Proto::SCTP => header.resize(12, 0),
        _ if is_icmp => {
            header =
                vec![icmp_type.unwrap_or(if is_v6 { 128 } else { 8 }) as u8, 0, 0, 0, 0, 0, 0, 0]
        }
        _ => header.clear(),
    }
    Ok((proto, header))
}
