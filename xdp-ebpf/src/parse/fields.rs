//! What the stages ask of a packet, and where in its headers each match field is.

use core::mem::offset_of;

use xdpd_abi::context::{Address, Context, Packet, Trace};
use xdpd_abi::fields::{Field, ICMPV6_TYPES, Layer, Lookup, NO_BYTE, NO_SHORT};
use xdpd_abi::tables::{Interface, Selector};

use super::headers::{Ipv4, Ipv6, Tcp, macs, proto};
use crate::sys::barriers::reload;
use crate::sys::frame::Frame;
use crate::sys::settings::{on, setting};
use crate::sys::tables::{Bank, hide_from_verifier, interface};

/// The 5-tuple. A number that the packet lacks is `NO_BYTE` or `NO_SHORT`.
pub trait Flow {
    /// Whether the packet has any of these flags of [`Packet`].
    fn is(&self, any_of: u32) -> bool;
    fn src(&self) -> Address;
    fn dst(&self) -> Address;
    fn proto(&self) -> u64;
    fn sport(&self) -> u64;
    fn dport(&self) -> u64;
}

/// A packet on its way through the stages, with its frame, its context and its policy.
pub trait Fields<'f>: Flow {
    fn frame_length(&self) -> u64;
    fn vlan(&self) -> u64;
    fn ether_type(&self) -> u64;
    /// One of the first 16 bytes of the IP header.
    fn ip_byte(&self, offset: usize) -> u64;
    /// One of the first 16 bytes of a TCP header, or the first 4 of an ICMP one.
    fn transport_byte(&self, offset: usize) -> u64;
    /// A TCP segment's sequence number and acknowledgment number.
    fn tcp_numbers(&self) -> [u32; 2];
    /// The first 8 bytes of a UDP payload, if it has that many and they are quick to read.
    fn udp_start(&self) -> Option<u64>;

    /// Whether the first buffer ends inside the link headers. The kernel crashes when it makes an
    /// skb of such a frame for a cpumap or a veth. Its VLAN tags cannot be changed either.
    fn has_split_link_header(&self) -> bool;

    fn selector(&self) -> Selector;
    fn frame(&self) -> &Frame;
    /// `None` on the fast paths, where nothing will read the trace.
    fn trace(&mut self) -> Option<&mut Trace>;
    /// The arguments for a global function that does not read `context.packet`.
    fn context(&mut self) -> (&Frame, &mut Context);
    /// The arguments for a global function that reads `context.packet`. It copies the flow there.
    fn context_with_flow(&mut self) -> (&Frame, &mut Context);
    /// Copies into the context all that a later program needs, so that it need not parse again.
    fn fill_context(&mut self);
    /// Gives the frame back, so that it can be changed.
    fn release(self) -> (&'f mut Frame, &'f mut Context);

    #[inline(always)]
    fn bank(&self) -> Bank {
        Bank::of(self.selector())
    }

    #[inline(always)]
    fn interface(&self) -> &'static Interface {
        interface(self.selector())
    }

    #[inline(always)]
    fn rx_queue(&self) -> u32 {
        if on!(test_run.on) { setting!(test_run.rx_queue) as u32 } else { self.frame().rx_queue() }
    }
}

pub enum Value {
    Number(u64),
    Ip(Address),
    /// In the top 48 bits.
    Mac(u64),
}

/// Reads a match field. `field` is a constant, so only one arm is left after inlining.
#[inline(always)]
pub fn value<'f>(field: Field, packet: &impl Fields<'f>) -> Value {
    let is_ipv4 = packet.is(Packet::IPV4);
    let ip = |offset| packet.ip_byte(offset);
    let ip_short = |offset| ip(offset) << 8 | ip(offset + 1);
    let transport = |offset| packet.transport_byte(offset);
    let transport_short = |offset| transport(offset) << 8 | transport(offset + 1);
    let number = match field {
        Field::SrcMac => return Value::Mac(macs(packet.frame(), 0).0),
        Field::DstMac => return Value::Mac(macs(packet.frame(), 0).1),
        Field::Src => return Value::Ip(packet.src()),
        Field::Dst => return Value::Ip(packet.dst()),
        Field::Proto => return Value::Number(packet.proto()),
        Field::Sport => return Value::Number(packet.sport()),
        Field::Dport => return Value::Number(packet.dport()),
        _ if !has(field.layer(), packet) => match field.lookup() {
            Lookup::Byte => NO_BYTE.into(),
            Lookup::Short | Lookup::Address | Lookup::Deferred => NO_SHORT.into(),
        },
        Field::RxQueue => (packet.rx_queue() & 0xFFFF).into(),
        Field::Vlan => packet.vlan(),
        Field::EtherType => packet.ether_type(),
        Field::Dscp if is_ipv4 => ip(offset_of!(Ipv4, service)) >> 2,
        Field::Dscp => ip_short(0) >> 6 & 0x3F,
        Field::Length if is_ipv4 => ip_short(offset_of!(Ipv4, total_length)),
        Field::Length => (ip_short(offset_of!(Ipv6, payload_length)) + 40).min(0xFFFF),
        Field::HopLimit if is_ipv4 => ip(offset_of!(Ipv4, ttl)),
        Field::HopLimit => ip(offset_of!(Ipv6, hop_limit)),
        Field::Fragment => {
            u64::from(packet.is(Packet::FRAGMENT)) + u64::from(packet.is(Packet::LATER_FRAGMENT))
        }
        Field::TcpFlags => transport(offset_of!(Tcp, flags)),
        Field::TcpWindow => transport_short(offset_of!(Tcp, window)),
        Field::IcmpType if packet.proto() == proto::ICMP.into() => transport(0),
        Field::IcmpType => transport(0) + u64::from(ICMPV6_TYPES),
        Field::IcmpCode => transport(1),
        // Never reached: these fields have no lookup table.
        Field::Payload | Field::State | Field::Known => NO_SHORT.into(),
    };
    Value::Number(hide_from_verifier(number))
}

#[inline(always)]
pub fn has(layer: Layer, packet: &impl Flow) -> bool {
    let has_ports = || packet.sport() != NO_SHORT.into();
    match layer {
        Layer::Link => true,
        Layer::Ip => packet.is(Packet::IP),
        Layer::Ports => has_ports(),
        Layer::Tcp => packet.is(Packet::TCP),
        Layer::Icmp => packet.is(Packet::ICMP),
        Layer::Data => {
            packet.is(Packet::TCP | Packet::ICMP)
                || packet.proto() == proto::UDP.into() && has_ports()
        }
    }
}

/// Defines methods that each return the field of the same name from a [`Packet`].
macro_rules! getters {
    ($self:ident => $packet:expr; $($name:ident: $type:ty),+) => {$(
        #[inline(always)]
        fn $name(&$self) -> $type {
            $packet.$name as $type
        }
    )+};
}
pub(super) use getters;

/// `is` rereads the flags each time, so the verifier forgets earlier tests and can merge paths.
impl Flow for Packet {
    getters!(self => self; src: Address, dst: Address, proto: u64, sport: u64, dport: u64);

    #[inline(always)]
    fn is(&self, any_of: u32) -> bool {
        reload(&self.traits) & any_of != 0
    }
}

/// Valid only with the flag `TCP`.
#[inline(always)]
pub fn tcp(packet: &Packet) -> Tcp {
    bytemuck::cast(packet.transport_header)
}

/// Valid only with the flag `ICMP`.
#[inline(always)]
pub fn icmp_type(packet: &Packet) -> u8 {
    packet.transport_header[0].to_ne_bytes()[0]
}
