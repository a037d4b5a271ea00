//! Hears from rtnetlink which devices have changed.
//!
//! The kernel queues the news before the command that caused it returns. So whoever finds none here
//! knows that the last reading still holds, without asking the kernel for every device.

use std::collections::BTreeSet;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{io, thread};

use libc::{
    RTM_DELNETCONF, RTM_NEWNETCONF, RTNLGRP_IPV4_IFADDR, RTNLGRP_IPV4_NETCONF, RTNLGRP_IPV6_IFADDR,
    RTNLGRP_IPV6_NETCONF, RTNLGRP_LINK,
};
use netlink_packet_core::NetlinkBuffer;
use netlink_sys::Socket;
use netlink_sys::protocols::NETLINK_ROUTE;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

const GROUPS: [u32; 5] = [
    RTNLGRP_LINK,
    RTNLGRP_IPV4_IFADDR,
    RTNLGRP_IPV6_IFADDR,
    RTNLGRP_IPV4_NETCONF,
    RTNLGRP_IPV6_NETCONF,
];
/// The messages about a device and about an address both have the device's index here.
const INDEX: std::ops::Range<usize> = 4..8;
const LOOPBACK: u32 = 1;
/// Reading all devices is cheaper than asking for more than this one by one.
const MAX_CHANGED: usize = 32;

pub struct News {
    socket: Socket,
    /// `None` if there was too much, or some was lost.
    changed: Mutex<Option<BTreeSet<u32>>>,
}

impl News {
    pub fn subscribe() -> io::Result<Arc<Self>> {
        let mut socket = Socket::new(NETLINK_ROUTE)?;
        socket.bind_auto()?;
        socket.set_non_blocking(true)?;
        for group in GROUPS {
            socket.add_membership(group)?;
        }
        Ok(Arc::new(Self { socket, changed: Mutex::new(Some(BTreeSet::new())) }))
    }

    /// Calls `heard` after any news, on a thread of its own.
    pub fn watch(self: Arc<Self>, heard: impl Fn() + Send + 'static) -> io::Result<()> {
        let listen = move || {
            loop {
                let socket = PollFd::new(self.socket.as_fd(), PollFlags::POLLIN);
                if poll(&mut [socket], PollTimeout::NONE).is_err() {
                    thread::sleep(Duration::from_millis(10));
                }
                drop(self.receive());
                heard();
            }
        };
        thread::Builder::new().name("netlink".into()).spawn(listen).map(drop)
    }

    /// The indexes of the devices that have changed since the last call. `None` if any may have.
    pub fn take(&self) -> Option<BTreeSet<u32>> {
        self.receive().replace(BTreeSet::new())
    }

    /// Notes what the kernel does not announce. `None` stands for every device.
    pub fn add(&self, indexes: Option<BTreeSet<u32>>) {
        note(&mut self.receive(), indexes);
    }

    fn receive(&self) -> MutexGuard<'_, Option<BTreeSet<u32>>> {
        let mut changed = self.changed.lock().unwrap_or_else(PoisonError::into_inner);
        // After a flood of news, the next reading takes in whatever is left of it.
        for _ in 0..4096 {
            match self.socket.recv_from_full() {
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return changed,
                received => {
                    note(&mut changed, received.ok().and_then(|it| Some([index(&it.0)?].into())))
                }
            }
        }
        *changed = None;
        changed
    }
}

fn note(changed: &mut Option<BTreeSet<u32>>, more: Option<BTreeSet<u32>>) {
    let both = changed.take().zip(more).map(|(known, more)| &known | &more);
    *changed = both.filter(|all| all.len() <= MAX_CHANGED);
}

/// `None` unless the datagram is one message that names a device.
fn index(datagram: &[u8]) -> Option<u32> {
    let message = NetlinkBuffer::new_checked(datagram).ok()?;
    let is_alone = (message.length() as usize).next_multiple_of(4) >= datagram.len();
    let index = match message.message_type() {
        // News of any one device has the forwarding settings of all read again.
        RTM_NEWNETCONF | RTM_DELNETCONF => LOOPBACK,
        _ => bytemuck::pod_read_unaligned(message.payload().get(INDEX)?),
    };
    (is_alone && index != 0).then_some(index)
}
