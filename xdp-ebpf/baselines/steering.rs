//! Minimal programs that steer by flow: they find addresses and ports, hash them, and redirect.
//!
//! They handle no VLAN tags or extension headers, check no lengths, use no key and count nothing.

use aya_ebpf::bindings::xdp_action::{XDP_DROP, XDP_PASS};
use aya_ebpf::macros::xdp;
use aya_ebpf::programs::XdpContext;

use crate::sys::read;
use crate::{CPUS, DEVICES, IPV4, IPV6};

const TCP: u8 = 6;
const UDP: u8 = 17;
const FRAGMENT_BITS: u16 = 0x3FFF_u16.to_be();

#[xdp]
pub fn flow_to_cpu(context: XdpContext) -> u32 {
    one_of_two(&context).and_then(|cpu| CPUS.redirect(cpu, 0).ok()).unwrap_or(XDP_PASS)
}

#[xdp]
pub fn flow_to_device(context: XdpContext) -> u32 {
    one_of_two(&context).and_then(|slot| DEVICES.redirect(slot, 0).ok()).unwrap_or(XDP_DROP)
}

/// Hashes the flow to 0 or 1, with the same result for both directions.
#[inline(always)]
fn one_of_two(context: &XdpContext) -> Option<u32> {
    let (addresses, ports) = match read(context, 12)? {
        IPV4 => {
            let [src, dst]: [u32; 2] = read(context, 26)?;
            let length = usize::from(read::<u8>(context, 14)? & 15) * 4;
            let ports = match read::<u16>(context, 20)? & FRAGMENT_BITS {
                0 => ports(context, read(context, 23)?, 14 + length)?,
                _ => 0,
            };
            (u64::from(src) + u64::from(dst), ports)
        }
        IPV6 => {
            let [a, b, c, d]: [u64; 4] = read(context, 22)?;
            ((a ^ b).wrapping_add(c ^ d), ports(context, read(context, 20)?, 54)?)
        }
        _ => return None,
    };
    Some(((addresses ^ ports << 33).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 63) as u32)
}

#[inline(always)]
fn ports(context: &XdpContext, proto: u8, offset: usize) -> Option<u64> {
    if proto != TCP && proto != UDP {
        return Some(0);
    }
    read(context, offset).map(|[src, dst]: [u16; 2]| u64::from(src) + u64::from(dst))
}
