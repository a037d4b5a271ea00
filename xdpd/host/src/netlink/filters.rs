//! Finds a BPF filter in a device's clsact qdisc.

use std::io;

use libc::{RTM_GETQDISC, RTM_GETTFILTER, TCA_KIND, TCA_OPTIONS};
use netlink_packet_core::Emitable;
use netlink_packet_route::tc::{TcHandle, TcHeader};
use netlink_sys::protocols::NETLINK_ROUTE;

use super::socket::{Attributes, Socket, encode};

const TCA_BPF_NAME: u16 = 7;

/// Returns the priority and the handle of the filter whose program has this name.
pub fn find(device: u32, is_egress: bool, program: &str) -> io::Result<Option<(u16, u32)>> {
    let minor = if is_egress { TcHandle::MIN_EGRESS } else { TcHandle::MIN_INGRESS };
    let parent = TcHandle { major: 0xFFFF, minor };
    let name = [program.as_bytes(), b"\0"].concat();
    let request = TcHeader { index: device as i32, parent, ..TcHeader::default() };
    for reply in Socket::open(NETLINK_ROUTE)?.dump(RTM_GETTFILTER, &encode(&request))? {
        let header = TcHeader::parse(&reply).map_err(io::Error::other)?;
        let filter = Attributes::after_header(header.buffer_len(), &reply)?;
        if filter.bytes(TCA_KIND) == Some(b"bpf\0")
            && filter.nested(TCA_OPTIONS)?.bytes(TCA_BPF_NAME) == Some(&name)
        {
            return Ok(Some(((header.info >> 16) as u16, header.handle.into())));
        }
    }
    Ok(None)
}

/// Detects the `ingress` qdisc. It rules out clsact, and would run an egress filter on ingress.
pub fn has_ingress_qdisc(device: u32) -> io::Result<bool> {
    for reply in Socket::open(NETLINK_ROUTE)?.dump(RTM_GETQDISC, &encode(&TcHeader::default()))? {
        let header = TcHeader::parse(&reply).map_err(io::Error::other)?;
        let qdisc = Attributes::after_header(header.buffer_len(), &reply)?;
        if header.index == device as i32 && qdisc.bytes(TCA_KIND) == Some(b"ingress\0") {
            return Ok(true);
        }
    }
    Ok(false)
}
