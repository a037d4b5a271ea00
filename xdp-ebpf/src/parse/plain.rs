//! The fast parser, for nearly all traffic: unfragmented TCP and UDP without IP options.
//!
//! Nothing is copied: a field is read from the frame when the policy asks for it. This parser never
//! calls a packet malformed. It leaves any doubtful one to [`super::full`].

use xdpd_abi::context::{Address, Context, Packet, Trace};
use xdpd_abi::fields::NO_SHORT;
use xdpd_abi::tables::Selector;

use super::fields::{Fields, Flow};
use super::headers::{ETHERNET_LENGTH, MIN_FRAME, SHORT_HEADER, Tag, Tcp, ether, proto};
use super::ip_header::Header;
use super::portless::Portless;
use crate::sys::barriers::keep;
use crate::sys::frame::{Cursor, Frame, View};
use crate::sys::jumps::unlikely;
use crate::sys::tables::Bank;

/// A frame's position after the Ethernet header and at most one VLAN tag.
pub struct Link<'f> {
    pub ether_type: u16,
    rest: Cursor<'f>,
    first_buffer_length: u64,
}

impl<'f> Link<'f> {
    #[inline(always)]
    pub fn of(frame: &'f mut Frame) -> Option<Self> {
        let mut rest = frame.cursor();
        let (first_buffer_length, mut ether_type) = (rest.remaining(), rest.get::<u16>(12)?);
        rest.advance(ETHERNET_LENGTH);
        if unlikely!(u64::from(ether_type), "==", const ether::VLAN) {
            ether_type = rest.get::<Tag>(0)?.ether_type;
            rest.advance(size_of::<Tag>() as u64);
        }
        Some(Self { ether_type, rest, first_buffer_length })
    }
}

/// A packet whose fields stay in the frame.
pub struct Plain<'f, H: Header> {
    headers: View<'f, H::WithPorts>,
    /// Always `Some` in `xdpd_portless` and `None` in `xdpd_plain`, so tests of it compile away.
    portless: Option<Portless>,
    frame_length: u64,
    selector: Selector,
    bank: Bank,
    context: &'f mut Context,
}

impl<'f, H: Header> Plain<'f, H> {
    const HEADER: u64 = size_of::<H>() as u64;

    #[inline(always)]
    pub fn parse<const IS_PORTLESS: bool>(
        link: Link<'f>,
        selector: Selector,
        context: &'f mut Context,
    ) -> Option<Self> {
        let (present, mut frame_length) = (link.rest.remaining(), link.first_buffer_length);
        let headers = link.rest.view::<H::WithPorts>()?;
        let total = headers.start::<H>().total_length()?;
        let portless = match IS_PORTLESS {
            true => Some(Portless::parse::<H>(&headers, total)?),
            false => Self::has_ports(&headers, total)?.then_some(None)?,
        };
        // Avoid the helper call: the first buffer is the whole frame if it ends with the IP packet,
        // or with the padding of a minimum-size frame.
        if unlikely!(total, "!=", present) {
            if frame_length != MIN_FRAME || total > present {
                let end = frame_length - present + total;
                frame_length = headers.frame().total_length();
                if end > frame_length {
                    return None;
                }
            }
            keep(frame_length);
        }
        Some(Self { headers, portless, frame_length, selector, bank: Bank::of(selector), context })
    }

    #[inline(always)]
    fn has_ports(headers: &View<'f, H::WithPorts>, total: u64) -> Option<bool> {
        headers.start::<H>().is_whole().then_some(())?;
        Some(match headers.byte(H::PROTO_OFFSET) as u8 {
            proto::UDP => total >= Self::HEADER + SHORT_HEADER,
            proto::TCP => headers.get::<Tcp>(Self::HEADER)?.fits(total.checked_sub(Self::HEADER)?),
            _ => false,
        })
    }

    #[inline(always)]
    fn port(&self, offset: usize) -> u64 {
        let offset = size_of::<H>() + offset;
        self.headers.byte(offset) << 8 | self.headers.byte(offset + 1)
    }

    /// Fills `context.packet` with the fields that global functions read.
    #[inline(always)]
    fn copy_flow(&mut self) {
        // One at a time, so that nothing is spilled. When half of a stack slot is overwritten,
        // Linux 6.1 keeps tracking its old contents, and so prunes far fewer paths.
        self.context.packet.proto = self.proto() as u32;
        self.context.packet.sport = self.sport() as u32;
        self.context.packet.dport = self.dport() as u32;
        self.context.packet.src = self.src();
        self.context.packet.dst = self.dst();
        self.context.packet.transport_offset =
            (self.headers.offset() + self.header_length()) as u32;
        self.context.packet.frame_length = self.frame_length as u32;
        self.context.packet.traits = H::FAMILY | self.portless.map_or(0, Portless::traits);
        if self.portless.is_some() {
            self.context.packet.fragment_id = H::fragment_id(&self.headers);
        }
    }

    #[inline(always)]
    fn header_length(&self) -> u64 {
        self.portless.map_or(Self::HEADER, Portless::header_length::<H>)
    }
}

impl<H: Header> Flow for Plain<'_, H> {
    #[inline(always)]
    fn is(&self, any_of: u32) -> bool {
        H::FAMILY & any_of != 0
            || match self.portless {
                Some(portless) => portless.is(any_of),
                None => any_of & Packet::TCP != 0 && self.proto() == u64::from(proto::TCP),
            }
    }

    #[inline(always)]
    fn src(&self) -> Address {
        self.headers.start::<H>().addresses().0
    }

    #[inline(always)]
    fn dst(&self) -> Address {
        self.headers.start::<H>().addresses().1
    }

    #[inline(always)]
    fn proto(&self) -> u64 {
        self.portless.map_or_else(|| self.headers.byte(H::PROTO_OFFSET), Portless::proto)
    }

    #[inline(always)]
    fn sport(&self) -> u64 {
        self.portless.map_or_else(|| self.port(0), Portless::sport)
    }

    #[inline(always)]
    fn dport(&self) -> u64 {
        self.portless.map_or_else(|| self.port(2), Portless::dport)
    }
}

impl<'f, H: Header> Fields<'f> for Plain<'f, H> {
    #[inline(always)]
    fn frame_length(&self) -> u64 {
        self.frame_length
    }

    #[inline(always)]
    fn vlan(&self) -> u64 {
        let id = match self.frame().get::<[u16; 3]>(12) {
            Some([ether::VLAN, control, ether_type]) => Tag { control, ether_type }.id(),
            _ => NO_SHORT,
        };
        id.into()
    }

    #[inline(always)]
    fn ether_type(&self) -> u64 {
        u16::from_be(H::ETHER_TYPE).into()
    }

    #[inline(always)]
    fn ip_byte(&self, offset: usize) -> u64 {
        self.headers.byte(offset)
    }

    #[inline(always)]
    fn transport_byte(&self, offset: usize) -> u64 {
        self.headers.get::<u8>(Self::HEADER + offset as u64).unwrap_or(0).into()
    }

    #[inline(always)]
    fn tcp_numbers(&self) -> [u32; 2] {
        let [sequence, acknowledgment] = self.headers.get(Self::HEADER + 4).unwrap_or([0; 2]);
        [u32::from_be(sequence), u32::from_be(acknowledgment)]
    }

    #[inline(always)]
    fn udp_start(&self) -> Option<u64> {
        let start = Self::HEADER + SHORT_HEADER;
        let is_long_enough = self.headers.start::<H>().total_length()? >= start + 8;
        (self.portless.is_none() && is_long_enough).then(|| self.headers.get(start))?
    }

    #[inline(always)]
    fn has_split_link_header(&self) -> bool {
        false
    }

    #[inline(always)]
    fn selector(&self) -> Selector {
        self.selector
    }

    #[inline(always)]
    fn bank(&self) -> Bank {
        self.bank
    }

    #[inline(always)]
    fn frame(&self) -> &Frame {
        self.headers.frame()
    }

    #[inline(always)]
    fn trace(&mut self) -> Option<&mut Trace> {
        None
    }

    #[inline(always)]
    fn context(&mut self) -> (&Frame, &mut Context) {
        self.context.selector = self.selector.0;
        (self.headers.frame(), self.context)
    }

    #[inline(always)]
    fn context_with_flow(&mut self) -> (&Frame, &mut Context) {
        self.copy_flow();
        self.context()
    }

    #[inline(always)]
    fn fill_context(&mut self) {
        self.context_with_flow();
        let total = self.headers.start::<H>().total_length().unwrap_or(0);
        let tcp = self.headers.get(Self::HEADER).filter(|_| self.is(Packet::TCP));
        let icmp = self.portless.and_then(|_| self.headers.get::<[u32; 2]>(Self::HEADER));
        let before = self.header_length();
        let vlan = self.vlan() as u32;
        let Context { packet, trace, .. } = self.context;
        packet.vlan = vlan;
        packet.network_offset = packet.transport_offset.wrapping_sub(before as u32) as u16;
        packet.transport_length = total.wrapping_sub(before) as u16;
        if let Some(header) = tcp {
            (packet.traits, packet.transport_header) = (H::FAMILY | Packet::TCP, header);
        }
        if let Some([first, second]) = icmp {
            (packet.transport_header[0], packet.transport_header[1]) = (first, second);
        }
        *trace = Trace::default();
    }

    #[inline(always)]
    fn release(self) -> (&'f mut Frame, &'f mut Context) {
        (self.headers.into_frame(), self.context)
    }
}
