//! Reads the devices from rtnetlink, and hears when they change.

use std::net::IpAddr;

use futures_util::{StreamExt, TryStreamExt};
use rtnetlink::packet_route::address::{AddressAttribute, AddressMessage};
use rtnetlink::packet_route::link::{
    InfoKind, LinkAttribute, LinkFlags, LinkInfo, LinkLayerType, LinkMessage, LinkXdp, XdpAttached,
};
use rtnetlink::{Handle, LinkUnspec, MulticastGroup};
use xdpd_lists::Prefix;

use super::{Device, Host, online_cpus};
use crate::error::{Context, Result};

/// Its methods block, so they are for threads outside the runtime.
#[derive(Clone)]
pub struct Netlink {
    handle: Handle,
    runtime: tokio::runtime::Handle,
}

impl Netlink {
    pub fn connect(runtime: &tokio::runtime::Handle) -> Result<Self> {
        let _entered = runtime.enter();
        let (connection, handle, _) =
            rtnetlink::new_connection().context("cannot open rtnetlink")?;
        runtime.spawn(connection);
        Ok(Self { handle, runtime: runtime.clone() })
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
        let links = self.runtime.block_on(self.handle.link().get().execute().try_collect());
        let links: Vec<LinkMessage> = links.context("cannot list the interfaces")?;
        let addresses = self.runtime.block_on(self.handle.address().get().execute().try_collect());
        let addresses: Vec<AddressMessage> = addresses.context("cannot list the addresses")?;
        let devices = links.iter().map(|link| {
            let mut device = device(link);
            let own = addresses.iter().filter(|address| address.header.index == device.index);
            device.subnets = own.filter_map(subnet).collect();
            (device.name.clone(), device)
        });
        Ok(Host { devices: devices.collect(), online_cpus: online_cpus()? })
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
    for attribute in &link.attributes {
        match attribute {
            LinkAttribute::IfName(name) => device.name.clone_from(name),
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

fn subnet(message: &AddressMessage) -> Option<Prefix> {
    let address: IpAddr = message.attributes.iter().find_map(|attribute| match attribute {
        AddressAttribute::Address(address) => Some(*address),
        _ => None,
    })?;
    Some(Prefix::from(address).widened(message.header.prefix_len))
}
