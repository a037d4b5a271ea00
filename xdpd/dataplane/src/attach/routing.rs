//! What the `route` action needs to know about the devices that it forwards between.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use xdpd_abi::ledger::{MAX_VLANS, Vlan, route_key};
use xdpd_abi::tables::Interface;
use xdpd_compile::Router;
use xdpd_host::{Device, Host};

use crate::resources::ledger::{Ledger, add_device};

pub fn router(host: &Host, device: &Device) -> Router {
    // A bridge or bond port does not route, as its packets go to its master. A VRF member does.
    let is_vrf = |index| host.by_index(index).is_some_and(|upper| upper.is_vrf);
    let routes = device.controller.is_none_or(is_vrf);
    // `bpf_fib_lookup` ignores `disable_ipv6`, so detect that by the lack of IPv6 addresses.
    let has_ipv6 = device.addresses.iter().any(|(own, _)| own.address().is_ipv6());
    // On a device without an address, the kernel applies a loose `rp_filter` as a strict one.
    let has_ipv4 = device.addresses.iter().any(|(own, _)| own.address().is_ipv4());
    let flags = [
        (Interface::ROUTES_IPV4, routes),
        (Interface::ROUTES_IPV6, routes && has_ipv6 && device.forwards_ipv6),
        (Interface::ROUTED_SOURCES, device.rp_filter != 0),
        (Interface::STRICT_SOURCES, device.rp_filter == 1 || device.rp_filter != 0 && !has_ipv4),
    ];
    let routing = flags.into_iter().map(|(flag, is_on)| flag * u16::from(is_on)).sum();
    Router { index: device.index, mac: device.mac, routing }
}

/// Sets the devices that the `route` action may send out of. A packet for any other device goes to
/// the kernel, so the map can change at any time without losing packets.
pub fn set_egresses(ledger: &Ledger, devices: &BTreeSet<u32>, host: &Host) -> io::Result<()> {
    let mut wanted = BTreeMap::new();
    for egress in devices.iter().filter_map(|&index| host.by_index(index)) {
        wanted.insert(route_key(egress.index, true), egress.index);
        if host.is_route_egress(egress) {
            wanted.insert(route_key(egress.index, false), egress.index);
        }
    }
    let mut others = ledger.routes.keys()?.into_iter().filter(|key| !wanted.contains_key(key));
    others.try_for_each(|key| ledger.routes.remove(key))?;
    wanted.into_iter().try_for_each(|(key, index)| add_device(&ledger.routes, key, index))
}

/// Lists the VLAN devices directly above `interfaces`. One that is an interface itself is left to
/// the kernel, since its own rules have to see its packets.
pub fn vlans(host: &Host, interfaces: &BTreeSet<u32>) -> Vec<Vlan> {
    let vlan = |device: &Device| {
        let (parent, [protocol, id]) = (device.peer?, device.vlan_tag?);
        let Router { index, mac, routing } = router(host, device);
        let tag = (u32::from(protocol) << 16 | u32::from(id)).to_be();
        let is_usable =
            device.is_running && interfaces.contains(&parent) && !interfaces.contains(&index);
        is_usable.then(|| Vlan { index, parent, tag, mac: bytemuck::cast(mac.0), routing })
    };
    host.devices.values().filter_map(vlan).take(MAX_VLANS as usize).collect()
}

/// Sets the VLAN devices that `route` knows, each with the device slot of the interface below it.
/// The kernel forwards for any other, so this too loses no packet.
pub fn set_vlans(ledger: &Ledger, vlans: impl Iterator<Item = (Vlan, u32)>) -> io::Result<()> {
    let keyed =
        |(vlan, slot): (Vlan, u32)| [(vlan.index, vlan), (Vlan::arrival_key(slot, vlan.tag), vlan)];
    let mut wanted: BTreeMap<_, _> = vlans.flat_map(keyed).collect();
    for key in ledger.vlans.keys()? {
        match wanted.get(&key) {
            None => ledger.vlans.remove(key)?,
            Some(&vlan) if ledger.vlans.get(key)? == Some(vlan) => drop(wanted.remove(&key)),
            Some(_) => {}
        }
    }
    wanted.into_iter().try_for_each(|(key, vlan)| ledger.vlans.set(key, &[vlan]))
}
