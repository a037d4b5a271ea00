//! Reads the devices from rtnetlink, and hears when they change.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::{Arc, Mutex, PoisonError};

use futures_util::{StreamExt, TryStreamExt};
use rtnetlink::packet_route::address::{AddressAttribute, AddressMessage};
use rtnetlink::packet_route::link::{
    InfoKind, LinkAttribute, LinkFlags, LinkInfo, LinkLayerType, LinkMessage, LinkXdp, XdpAttached,
};
use rtnetlink::{Handle, LinkUnspec, MulticastGroup};
use xdpd_lists::Prefix;

use super::topology::Topology;
use super::{Device, Host, features, online_cpus};
use crate::error::{Context, Result};
use crate::policy::Mac;
use crate::sys::ethtool;

/// Its methods block, so they are for threads outside the runtime.
#[derive(Clone)]
pub struct Netlink {
    handle: Handle,
    runtime: tokio::runtime::Handle,
    last: Arc<Mutex<Host>>,
}

impl Netlink {
    pub fn connect(runtime: &tokio::runtime::Handle) -> Result<Self> {
        let _entered = runtime.enter();
        let (connection, handle, _) =
            rtnetlink::new_connection().context("cannot open rtnetlink")?;
        runtime.spawn(connection);
        Ok(Self { handle, runtime: runtime.clone(), last: Arc::default() })
    }

    /// Calls `changed` after any news of a device or an address, or after news was lost.
    pub fn watch(&self, changed: impl Fn() + Send + 'static) -> Result<()> {
        use MulticastGroup::{Ipv4Ifaddr, Ipv6Ifaddr, Link};
        let _entered = self.runtime.enter();
        let (connection, handle, mut news) =
            rtnetlink::new_multicast_connection(&[Link, Ipv4Ifaddr, Ipv6Ifaddr])
                .context("cannot listen to rtnetlink")?;
        self.runtime.spawn(connection);
        self.runtime.spawn(async move {
            let _keeps_the_connection = handle;
            while news.next().await.is_some() {
                changed();
            }
        });
        Ok(())
    }

    pub fn host(&self) -> Result<Host> {
        let mut last = self.last.lock().unwrap_or_else(PoisonError::into_inner);
        let links = self.links(last.devices.values().map(|device| device.index).collect())?;
        let addresses = self.runtime.block_on(self.handle.address().get().execute().try_collect());
        let addresses: Vec<AddressMessage> = addresses.context("cannot list the addresses")?;
        let (online_cpus, can_transmit) = (online_cpus()?, features::can_transmit());
        let devices = links.iter().map(|link| {
            let mut device = device(link);
            let own = addresses.iter().filter(|address| address.header.index == device.index);
            device.addresses = own.filter_map(address).collect();
            device.can_transmit = can_transmit.get(&device.index).copied();
            let known = last.devices.get(&device.name).filter(|known| {
                (known.index, known.is_running, &last.online_cpus)
                    == (device.index, device.is_running, &online_cpus)
            });
            (device.driver, device.topology) = match known {
                Some(known) => (known.driver.clone(), known.topology.clone()),
                None => (ethtool::driver(&device.name).unwrap_or_default(), Topology::of(&device)),
            };
            (device.name.clone(), device)
        });
        *last = Host { devices: devices.collect(), online_cpus };
        Ok(last.clone())
    }

    /// A listing can skip a device while others are being deleted, and taking that one for gone
    /// would detach it. So each that seems to have gone is asked for by itself.
    fn links(&self, mut expected: BTreeSet<u32>) -> Result<Vec<LinkMessage>> {
        let mut links: BTreeMap<u32, LinkMessage> = BTreeMap::new();
        let all = self.runtime.block_on(self.handle.link().get().execute().try_collect::<Vec<_>>());
        links.extend(
            all.context("cannot list the interfaces")?.into_iter().map(|it| (it.header.index, it)),
        );
        expected.retain(|index| !links.contains_key(index));
        for index in expected {
            let one = self.runtime.block_on(
                self.handle.link().get().match_index(index).execute().try_collect::<Vec<_>>(),
            );
            links.extend(one.unwrap_or_default().into_iter().map(|link| (index, link)));
        }
        Ok(links.into_values().collect())
    }

    pub fn set_promiscuous(&self, device: &Device, on: bool) -> Result<()> {
        let message = LinkUnspec::new_with_index(device.index).promiscuous(on).build();
        let done = self.runtime.block_on(self.handle.link().set(message).execute());
        done.context(format_args!("cannot switch promiscuous mode on {}", device.name))
    }
}

fn device(link: &LinkMessage) -> Device {
    let flags = link.header.flags;
    let mut device = Device {
        index: link.header.index,
        is_ethernet: link.header.link_layer_type == LinkLayerType::Ether,
        is_running: flags.contains(LinkFlags::Up | LinkFlags::LowerUp),
        is_promiscuous: flags.contains(LinkFlags::Promisc),
        ..Device::default()
    };
    let is_here = !link.attributes.iter().any(|it| matches!(it, LinkAttribute::LinkNetNsId(_)));
    for attribute in &link.attributes {
        match attribute {
            LinkAttribute::IfName(name) => device.name.clone_from(name),
            LinkAttribute::Address(mac) => device.mac = Mac(mac[..].try_into().unwrap_or_default()),
            LinkAttribute::Link(index) if is_here => device.peer = Some(*index),
            LinkAttribute::Mtu(mtu) => device.mtu = *mtu,
            LinkAttribute::Controller(index) => device.controller = Some(*index),
            LinkAttribute::LinkInfo(info) => {
                device.is_bond = info.contains(&LinkInfo::Kind(InfoKind::Bond));
            }
            LinkAttribute::Xdp(xdp) => {
                device.program_is_generic =
                    xdp.contains(&LinkXdp::Attached(XdpAttached::SocketBuffer));
                device.program = xdp.iter().find_map(|part| match part {
                    LinkXdp::DrvProgId(id) | LinkXdp::SkbProgId(id) => Some(*id),
                    _ => None,
                });
            }
            _ => {}
        }
    }
    device
}

fn address(message: &AddressMessage) -> Option<(Prefix, Prefix)> {
    let address: IpAddr = message.attributes.iter().find_map(|attribute| match attribute {
        AddressAttribute::Address(address) => Some(*address),
        _ => None,
    })?;
    Some((address.into(), Prefix::from(address).widened(message.header.prefix_len)))
}
