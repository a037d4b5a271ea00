//! A packet on the slow path, whose fields the full parser has copied into the context.

use xdpd_abi::context::{Address, Context, Trace};
use xdpd_abi::tables::Selector;

use super::fields::{Fields, Flow, getters};
use super::full;
use super::headers::{ETHERNET_LENGTH, Tag, ether};
use crate::sys::frame::Frame;

pub struct Parsed<'f> {
    frame: &'f mut Frame,
    context: &'f mut Context,
}

impl<'f> Parsed<'f> {
    #[inline(always)]
    pub fn parse(frame: &'f mut Frame, selector: Selector, context: &'f mut Context) -> Self {
        (context.selector, context.trace) = (selector.0, Trace::default());
        context.packet.frame_length = frame.total_length() as u32;
        full::parse(frame, &mut context.packet, 0, ether::ETHERNET);
        Self { frame, context }
    }

    /// For a packet that an earlier program has already put into the context.
    #[inline(always)]
    pub fn resume(frame: &'f mut Frame, context: &'f mut Context) -> Self {
        Self { frame, context }
    }
}

impl Flow for Parsed<'_> {
    getters!(self => self.context.packet; src: Address, dst: Address);
    getters!(self => self.context.packet; proto: u64, sport: u64, dport: u64);

    #[inline(always)]
    fn is(&self, any_of: u32) -> bool {
        self.context.packet.is(any_of)
    }
}

impl<'f> Fields<'f> for Parsed<'f> {
    getters!(self => self.context.packet; frame_length: u64, vlan: u64, ether_type: u64);

    #[inline(always)]
    fn ip_byte(&self, offset: usize) -> u64 {
        bytemuck::bytes_of(&self.context.packet.ip_header)[offset].into()
    }

    #[inline(always)]
    fn transport_byte(&self, offset: usize) -> u64 {
        bytemuck::bytes_of(&self.context.packet.transport_header)[offset].into()
    }

    #[inline(always)]
    fn tcp_numbers(&self) -> [u32; 2] {
        let [_, sequence, acknowledgment, _] = self.context.packet.transport_header;
        [u32::from_be(sequence), u32::from_be(acknowledgment)]
    }

    #[inline(always)]
    fn udp_start(&self) -> Option<u64> {
        None
    }

    #[inline(always)]
    fn has_split_link_header(&self) -> bool {
        let with_tag = ETHERNET_LENGTH + size_of::<Tag>() as u64;
        self.frame.first_buffer_length() < with_tag.min(self.frame_length())
    }

    #[inline(always)]
    fn selector(&self) -> Selector {
        Selector(self.context.selector)
    }

    #[inline(always)]
    fn frame(&self) -> &Frame {
        self.frame
    }

    #[inline(always)]
    fn trace(&mut self) -> Option<&mut Trace> {
        Some(&mut self.context.trace)
    }

    #[inline(always)]
    fn context(&mut self) -> (&Frame, &mut Context) {
        (self.frame, self.context)
    }

    #[inline(always)]
    fn context_with_flow(&mut self) -> (&Frame, &mut Context) {
        self.context()
    }

    #[inline(always)]
    fn fill_context(&mut self) {}

    #[inline(always)]
    fn release(self) -> (&'f mut Frame, &'f mut Context) {
        (self.frame, self.context)
    }
}
