//! Which interfaces `route` may send out of. A packet for any other is the kernel's, so the map can
//! change at any time without a loss.

use std::collections::BTreeMap;
use std::io;

use xdpd_abi::ledger::route_key;
use xdpd_abi::tables::Interface;
use xdpd_compile::Router;

use super::ledger::Ledger;
use super::live::Dataplane;
use super::wiring::{Wiring, add_device};
use xdpd_host::{Device, Host};

pub fn router(host: &Host, device: &Device) -> Router {
    // What a port of a bridge or a bond receives is that device's to route.
    let routes = device.controller.is_none_or(|it| host.by_index(it).is_some_and(|it| it.is_vrf));
    // A lookup overlooks `disable_ipv6`, which takes the addresses away.
    let has_ipv6 = device.addresses.iter().any(|(own, _)| own.address().is_ipv6());
    // On a device without an address, the loose mode is strict too.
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

pub(super) fn set(ledger: &Ledger, wiring: &Wiring, host: &Host) -> io::Result<()> {
    let mut wanted = BTreeMap::new();
    for egress in wiring.routes.iter().filter_map(|&index| host.by_index(index)) {
        wanted.insert(route_key(egress.index, true), egress.index);
        if host.is_route_egress(egress) {
            wanted.insert(route_key(egress.index, false), egress.index);
        }
    }
    let mut others = ledger.routes.keys()?.into_iter().filter(|key| !wanted.contains_key(key));
    others.try_for_each(|key| ledger.routes.remove(key))?;
    wanted.into_iter().try_for_each(|(key, index)| add_device(&ledger.routes, key, index))
}

impl Dataplane {
    /// Many drivers can transmit only once they have their program, so this follows each swap too.
    pub fn follow_routes(&self, host: &Host) {
        let Some(live) = &self.live else { return };
        if let Err(cause) = set(&self.kernel.ledger, &live.wiring, host) {
            tracing::warn!("cannot update the devices that routes lead to: {cause}");
        }
        if !live.wiring.routes.is_empty() {
            self.route_watch.unpark();
        }
    }
}
