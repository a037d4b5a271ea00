//! Asks the kernel what each driver can do with XDP. This needs Linux 6.3 or newer.

use std::collections::HashMap;
use std::io;

use netlink_packet_core::DefaultNla;
use netlink_sys::protocols::NETLINK_GENERIC;

use super::socket::{Attributes, Socket, encode};

const CONTROLLER: u16 = 0x10;
const GET_FAMILY: [u8; HEADER] = [3, 1, 0, 0];
const FAMILY_ID: u16 = 1;
const FAMILY_NAME: u16 = 2;
const GET_DEVICE: [u8; HEADER] = [1, 1, 0, 0];
const DEVICE_INDEX: u16 = 1;
const XDP_FEATURES: u16 = 3;
/// The size of a `genlmsghdr`: the command, its version and padding.
const HEADER: usize = 4;

/// Returns the XDP feature bits by device index. Fails if the kernel is too old to report them.
pub fn of_all() -> io::Result<HashMap<u32, u64>> {
    let socket = Socket::open(NETLINK_GENERIC)?;
    let name = encode(&DefaultNla::new(FAMILY_NAME, b"netdev\0".into()));
    let family = socket.request(CONTROLLER, &[&GET_FAMILY[..], &name].concat())?.concat();
    let family = Attributes::after_header(HEADER, &family)?.number(FAMILY_ID);
    let mut devices = HashMap::new();
    for reply in socket.dump(family.ok_or(io::ErrorKind::Unsupported)?, &GET_DEVICE)? {
        let device = Attributes::after_header(HEADER, &reply)?;
        devices.extend(device.number::<u32>(DEVICE_INDEX).zip(device.number::<u64>(XDP_FEATURES)));
    }
    Ok(devices)
}
