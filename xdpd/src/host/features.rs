//! Asks the kernel what each driver can do with XDP. It can tell from Linux 6.3 on.

use std::collections::HashMap;

use rtnetlink::sys::{Socket, protocols::NETLINK_GENERIC};

const REQUEST: u16 = 1;
const DUMP: u16 = 0x300;
const FIRST_FAMILY: u16 = 0x10;
const GET_FAMILY: u8 = 3;
const FAMILY_ID: u16 = 1;
const FAMILY_NAME: u16 = 2;
const GET_DEVICE: u8 = 1;
const DEVICE_INDEX: u16 = 1;
const XDP_FEATURES: u16 = 3;
const CAN_TRANSMIT: u64 = 1 << 2;
const HEADERS: usize = 20;

/// By device index, whether it takes redirected frames now. Empty if the kernel cannot tell.
pub fn can_transmit() -> HashMap<u32, bool> {
    let ask = || {
        let socket = Socket::new(NETLINK_GENERIC).ok()?;
        let name = [&11u16.to_ne_bytes()[..], &FAMILY_NAME.to_ne_bytes(), b"netdev\0\0"].concat();
        let families = exchange(&socket, FIRST_FAMILY, 0, GET_FAMILY, &name)?;
        let family = attribute(families.first()?, FAMILY_ID)?;
        let devices = exchange(&socket, family, DUMP, GET_DEVICE, &[])?;
        let read = |device: &Vec<u8>| {
            let features: u64 = attribute(device, XDP_FEATURES)?;
            Some((attribute(device, DEVICE_INDEX)?, features & CAN_TRANSMIT != 0))
        };
        Some(devices.iter().filter_map(read).collect())
    };
    ask().unwrap_or_default()
}

/// Sends a request, and returns the attributes of each reply.
fn exchange(
    socket: &Socket,
    family: u16,
    flags: u16,
    command: u8,
    attributes: &[u8],
) -> Option<Vec<Vec<u8>>> {
    let length = ((HEADERS + attributes.len()) as u32).to_ne_bytes();
    let (family, all_flags) = (family.to_ne_bytes(), (REQUEST | flags).to_ne_bytes());
    socket
        .send(
            &[&length[..], &family, &all_flags, &[0; 8], &[command, 1, 0, 0], attributes].concat(),
            0,
        )
        .ok()?;
    let mut replies = Vec::new();
    loop {
        let (datagram, _) = socket.recv_from_full().ok()?;
        let mut rest = &datagram[..];
        while let Some(length) = number::<u32>(rest, 0) {
            // Lower types are the end of a dump, or an error.
            if number::<u16>(rest, 4)? < FIRST_FAMILY {
                return Some(replies);
            }
            replies.push(rest.get(HEADERS..length as usize)?.to_vec());
            rest = rest.get((length as usize).next_multiple_of(4)..).unwrap_or_default();
        }
        if flags != DUMP {
            return Some(replies);
        }
    }
}

fn attribute<T: bytemuck::Pod>(mut attributes: &[u8], wanted: u16) -> Option<T> {
    loop {
        let [length, kind]: [u16; 2] = number(attributes, 0)?;
        if kind == wanted {
            return number(attributes, 4);
        }
        attributes = attributes.get(usize::from(length).max(4).next_multiple_of(4)..)?;
    }
}

fn number<T: bytemuck::Pod>(bytes: &[u8], at: usize) -> Option<T> {
    bytes.get(at..at + size_of::<T>()).map(bytemuck::pod_read_unaligned)
}
