//! Reads the devices from rtnetlink, and sets their MTU and promiscuous mode.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use libc::{
    IFA_ADDRESS, IFA_LOCAL, IFLA_ADDRESS, IFLA_ALT_IFNAME, IFLA_CARRIER_CHANGES, IFLA_IFNAME,
    IFLA_INFO_DATA, IFLA_INFO_KIND, IFLA_LINK, IFLA_LINK_NETNSID, IFLA_LINKINFO, IFLA_MASTER,
    IFLA_MTU, IFLA_PROP_LIST, IFLA_XDP, RTM_GETADDR, RTM_GETLINK, RTM_GETNETCONF, RTM_SETLINK,
};
use netlink_packet_core::Emitable;
use netlink_packet_route::address::AddressHeader;
use netlink_packet_route::link::{
    LinkAttribute, LinkExtentMask, LinkFlags, LinkHeader, LinkLayerType, LinkMessage,
};
use netlink_sys::protocols::NETLINK_ROUTE;
use xdpd_lists::Prefix;
use xdpd_policy::Mac;

use super::socket::{Attributes, Socket, encode};
use crate::devices::Device;

const IFLA_XDP_DRV_PROG_ID: u16 = 5;
const IFLA_XDP_SKB_PROG_ID: u16 = 6;
const IFLA_VLAN_ID: u16 = 1;
const IFLA_VLAN_EGRESS_QOS: u16 = 3;
const IFLA_VLAN_PROTOCOL: u16 = 5;
const NETCONFA_IFINDEX: u16 = 1;
const NETCONFA_FORWARDING: u16 = 2;
const NETCONFA_RP_FILTER: u16 = 3;
/// The index that stands for the settings under `conf/all`.
const ALL_DEVICES: i32 = -1;

/// Reads all devices, by index. A dump can skip a device while others are being deleted, and xdpd
/// would then detach from it. So each device in `expected` that the dump lacks is queried alone.
pub fn devices(expected: &BTreeSet<u32>) -> io::Result<BTreeMap<u32, Device>> {
    let socket = Socket::open(NETLINK_ROUTE)?;
    let dump = socket.dump(RTM_GETLINK, &link_request(0))?;
    let listed = dump.iter().map(|reply| device(reply).map(|device| (device.index, device)));
    complete(&socket, listed.collect::<Result<_, _>>()?, expected)
}

/// Like [`devices`], but reads only the `changed` devices, and copies the others from `known`.
pub fn devices_since(
    known: &BTreeMap<u32, Device>,
    changed: &BTreeSet<u32>,
) -> io::Result<BTreeMap<u32, Device>> {
    let mut unchanged = known.clone();
    unchanged.retain(|index, _| !changed.contains(index));
    unchanged.values_mut().for_each(|device| device.addresses.clear());
    complete(&Socket::open(NETLINK_ROUTE)?, unchanged, changed)
}

/// Adds the `wanted` devices that are missing, then fills in all addresses and forwarding settings.
fn complete(
    socket: &Socket,
    mut devices: BTreeMap<u32, Device>,
    wanted: &BTreeSet<u32>,
) -> io::Result<BTreeMap<u32, Device>> {
    for &index in wanted {
        if !devices.contains_key(&index) {
            match socket.request(RTM_GETLINK, &link_request(index)) {
                Err(cause) if cause.raw_os_error() == Some(libc::ENODEV) => {}
                replies => devices.extend([(index, device(&replies?.concat())?)]),
            }
        }
    }
    for reply in socket.dump(RTM_GETADDR, &encode(&AddressHeader::default()))? {
        let header = AddressHeader::parse(&reply).map_err(io::Error::other)?;
        let attributes = Attributes::after_header(header.buffer_len(), &reply)?;
        let address = attributes.address(IFA_ADDRESS);
        if let Some((device, address)) = devices.get_mut(&header.index).zip(address) {
            // On a point-to-point link, `IFA_ADDRESS` is the peer's and `IFA_LOCAL` is the host's.
            let own = attributes.address(IFA_LOCAL).unwrap_or(address);
            device.addresses.push((own.into(), Prefix::from(address).widened(header.prefix_len)));
        }
    }
    let ipv4 = ip_settings(socket, libc::AF_INET)?;
    let forwards_ipv6 =
        ip_settings(socket, libc::AF_INET6)?.get(&ALL_DEVICES).is_some_and(|all| all.forwards);
    for device in devices.values_mut() {
        let [own, all] = [device.index as i32, ALL_DEVICES]
            .map(|index| ipv4.get(&index).copied().unwrap_or_default());
        device.rp_filter = own.rp_filter.max(all.rp_filter);
        (device.forwards_ipv4, device.forwards_ipv6) = (own.forwards, forwards_ipv6);
    }
    Ok(devices)
}

#[derive(Clone, Copy, Default)]
struct IpSettings {
    forwards: bool,
    rp_filter: i32,
}

/// Reads an address family's sysctls, by device index. Empty if the kernel lacks the family.
fn ip_settings(socket: &Socket, family: i32) -> io::Result<BTreeMap<i32, IpSettings>> {
    let (header, mut all) = ([family as u8, 0, 0, 0], BTreeMap::new());
    // If the kernel lacks the family, it answers with all the other families.
    let replies = socket.dump(RTM_GETNETCONF, &header)?;
    for reply in replies.iter().filter(|reply| reply.starts_with(&header[..1])) {
        let reply = Attributes::after_header(header.len(), reply)?;
        let number = |kind| reply.number::<i32>(kind).unwrap_or(0);
        let forwards = number(NETCONFA_FORWARDING) != 0;
        let settings = IpSettings { forwards, rp_filter: number(NETCONFA_RP_FILTER) };
        all.insert(number(NETCONFA_IFINDEX), settings);
    }
    Ok(all)
}

fn link_request(index: u32) -> Vec<u8> {
    let mut message = LinkMessage::default();
    message.header.index = index;
    // Without a mask, the kernel's dump buffer can be too small for a device with many altnames.
    message.attributes.push(LinkAttribute::ExtMask(vec![LinkExtentMask::SkipStats]));
    encode(&message)
}

fn device(reply: &[u8]) -> io::Result<Device> {
    let header = LinkHeader::parse(reply).map_err(io::Error::other)?;
    let link = Attributes::after_header(header.buffer_len(), reply)?;
    let (xdp, info) = (link.nested(IFLA_XDP)?, link.nested(IFLA_LINKINFO)?);
    let generic = xdp.number(IFLA_XDP_SKB_PROG_ID);
    Ok(Device {
        name: text(link.bytes(IFLA_IFNAME).unwrap_or_default()),
        altnames: link.nested(IFLA_PROP_LIST)?.all(IFLA_ALT_IFNAME).map(text).collect(),
        index: header.index,
        is_ethernet: header.link_layer_type == LinkLayerType::Ether,
        is_loopback: header.flags.contains(LinkFlags::Loopback),
        is_bond: info.bytes(IFLA_INFO_KIND) == Some(b"bond\0"),
        is_vrf: info.bytes(IFLA_INFO_KIND) == Some(b"vrf\0"),
        is_bridge: info.bytes(IFLA_INFO_KIND) == Some(b"bridge\0"),
        vlan_tag: vlan_tag(&info),
        is_running: header.flags.contains(LinkFlags::Up | LinkFlags::LowerUp),
        carrier_changes: link.number(IFLA_CARRIER_CHANGES).unwrap_or_default(),
        is_promiscuous: header.flags.contains(LinkFlags::Promisc),
        mtu: link.number(IFLA_MTU).unwrap_or_default(),
        controller: link.number(IFLA_MASTER),
        program: xdp.number(IFLA_XDP_DRV_PROG_ID).or(generic),
        program_is_generic: generic.is_some(),
        mac: Mac(link.number(IFLA_ADDRESS).unwrap_or_default()),
        peer: link.number(IFLA_LINK).filter(|_| link.bytes(IFLA_LINK_NETNSID).is_none()),
        ..Device::default()
    })
}

fn vlan_tag(info: &Attributes<'_>) -> Option<[u16; 2]> {
    (info.bytes(IFLA_INFO_KIND)? == b"vlan\0").then_some(())?;
    let vlan = info.nested(IFLA_INFO_DATA).ok()?;
    let tag = [u16::from_be(vlan.number(IFLA_VLAN_PROTOCOL)?), vlan.number(IFLA_VLAN_ID)?];
    vlan.bytes(IFLA_VLAN_EGRESS_QOS).is_none_or(<[u8]>::is_empty).then_some(tag)
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).trim_end_matches('\0').to_owned()
}

pub fn set_promiscuous(index: u32, on: bool) -> io::Result<()> {
    let mut header = LinkHeader { index, change_mask: LinkFlags::Promisc, ..LinkHeader::default() };
    header.flags.set(LinkFlags::Promisc, on);
    Socket::open(NETLINK_ROUTE)?.request(RTM_SETLINK, &encode(&header)).map(drop)
}

pub fn set_mtu(index: u32, mtu: u32) -> io::Result<()> {
    let request =
        [encode(&LinkHeader { index, ..LinkHeader::default() }), encode(&LinkAttribute::Mtu(mtu))];
    Socket::open(NETLINK_ROUTE)?.request(RTM_SETLINK, &request.concat()).map(drop)
}
