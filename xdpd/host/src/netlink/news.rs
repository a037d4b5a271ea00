//! Collects rtnetlink's notifications of which devices have changed.
//!
//! The kernel queues a notification before the command that caused it returns. So if no
//! notification is waiting, the last snapshot is still valid, and the devices need not be reread.

use std::collections::BTreeSet;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use libc::{
    RTM_DELNETCONF, RTM_NEWNETCONF, RTNLGRP_IPV4_IFADDR, RTNLGRP_IPV4_NETCONF, RTNLGRP_IPV6_IFADDR,
    RTNLGRP_IPV6_NETCONF, RTNLGRP_LINK,
};
use netlink_packet_core::NetlinkBuffer;
use netlink_sys::Socket;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use parking_lot::{Mutex, MutexGuard};

use super::socket::subscribe;

const GROUPS: [u32; 5] = [
    RTNLGRP_LINK,
    RTNLGRP_IPV4_IFADDR,
    RTNLGRP_IPV6_IFADDR,
    RTNLGRP_IPV4_NETCONF,
    RTNLGRP_IPV6_NETCONF,
];
/// Where the device's index is, in both link messages and address messages.
const INDEX: std::ops::Range<usize> = 4..8;
const LOOPBACK: u32 = 1;
/// When more devices than this have changed, one dump of all is cheaper than a request for each.
const MAX_CHANGED: usize = 32;

pub struct News {
    socket: Socket,
    /// The indexes of the changed devices. `None` if too many changed, or notifications were lost.
    changed: Mutex<Option<BTreeSet<u32>>>,
}

impl News {
    pub fn subscribe() -> io::Result<Arc<Self>> {
        let socket = subscribe(&GROUPS)?;
        socket.set_non_blocking(true)?;
        Ok(Arc::new(Self { socket, changed: Mutex::new(Some(BTreeSet::new())) }))
    }

    /// Starts a thread that calls `on_change` whenever notifications arrive.
    pub fn watch(self: Arc<Self>, on_change: impl Fn() + Send + 'static) -> io::Result<()> {
        let listen = move || {
            loop {
                let socket = PollFd::new(self.socket.as_fd(), PollFlags::POLLIN);
                if poll(&mut [socket], PollTimeout::NONE).is_err() {
                    thread::sleep(Duration::from_millis(10));
                }
                drop(self.receive());
                on_change();
            }
        };
        thread::Builder::new().name("netlink".into()).spawn(listen).map(drop)
    }

    /// Returns the indexes of the devices changed since the last call. `None` means possibly all.
    pub fn take(&self) -> Option<BTreeSet<u32>> {
        self.receive().replace(BTreeSet::new())
    }

    /// Marks devices as changed although the kernel sent no notification. `None` means all devices.
    pub fn add(&self, indexes: Option<BTreeSet<u32>>) {
        merge(&mut self.receive(), indexes);
    }

    fn receive(&self) -> MutexGuard<'_, Option<BTreeSet<u32>>> {
        let mut changed = self.changed.lock();
        // The loop is bounded. After a flood of notifications, all devices count as changed.
        for _ in 0..4096 {
            match self.socket.recv_from_full() {
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return changed,
                Err(_) => *changed = None,
                Ok((datagram, _)) => merge(&mut changed, index(&datagram).map(|one| [one].into())),
            }
        }
        *changed = None;
        changed
    }
}

fn merge(changed: &mut Option<BTreeSet<u32>>, more: Option<BTreeSet<u32>>) {
    let both = changed.take().zip(more).map(|(known, more)| &known | &more);
    *changed = both.filter(|all| all.len() <= MAX_CHANGED);
}

/// Returns the changed device's index, if the datagram is a single message about a single device.
fn index(datagram: &[u8]) -> Option<u32> {
    let message = NetlinkBuffer::new_checked(datagram).ok()?;
    let is_alone = (message.length() as usize).next_multiple_of(4) >= datagram.len();
    let index = match message.message_type() {
        // Any index will do, because each refresh reads the forwarding settings of all devices.
        RTM_NEWNETCONF | RTM_DELNETCONF => LOOPBACK,
        _ => bytemuck::pod_read_unaligned(message.payload().get(INDEX)?),
    };
    (is_alone && index != 0).then_some(index)
}
