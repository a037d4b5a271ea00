//! Encodes captured packets as pcapng.

use std::io;
use std::time::{Duration, SystemTime};

use pcap_file::DataLink;
use pcap_file::pcapng::blocks::enhanced_packet::{EnhancedPacketBlock, EnhancedPacketOption};
use pcap_file::pcapng::blocks::interface_description::{
    InterfaceDescriptionBlock, InterfaceDescriptionOption, InterfaceTsResolution,
};
use pcap_file::pcapng::blocks::interface_statistics::{
    InterfaceStatisticsBlock, InterfaceStatisticsOption,
};
use pcap_file::pcapng::blocks::opt_common::CommonOption;
use pcap_file::pcapng::{PcapNgBlock, PcapNgWriter};
use xdpd_proto::v1::CapturedPacket;

use crate::output::plain;

pub struct Encoder(PcapNgWriter<Vec<u8>>);

impl Encoder {
    pub fn new(interface: &str, snap_length: u32) -> io::Result<Self> {
        let mut encoder = Self(PcapNgWriter::new(Vec::new()).map_err(io::Error::other)?);
        encoder.write(InterfaceDescriptionBlock {
            linktype: DataLink::ETHERNET,
            snaplen: snap_length,
            options: vec![
                InterfaceDescriptionOption::IfName(interface.into()),
                InterfaceDescriptionOption::IfTsResol(InterfaceTsResolution::NANO),
            ],
        })?;
        Ok(encoder)
    }

    pub fn add(&mut self, packet: &CapturedPacket) -> io::Result<()> {
        self.add_frame(
            Duration::from_nanos(packet.time_ns),
            &packet.frame,
            packet.length,
            comment(packet),
        )
    }

    /// `length` is that of the whole frame.
    pub fn add_frame(
        &mut self,
        timestamp: Duration,
        start: &[u8],
        length: u32,
        comment: String,
    ) -> io::Result<()> {
        self.write(EnhancedPacketBlock {
            interface_id: 0,
            timestamp,
            original_len: length,
            data: start.into(),
            options: vec![EnhancedPacketOption::Common(CommonOption::Comment(comment.into()))],
        })
    }

    /// Records in the file how many packets were skipped.
    pub fn finish(&mut self, skipped: u64) -> io::Result<()> {
        self.write(InterfaceStatisticsBlock {
            interface_id: 0,
            timestamp: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(),
            options: vec![InterfaceStatisticsOption::IsbIfDrop(skipped)],
        })
    }

    /// Takes the blocks that were encoded since the last call.
    pub fn take(&mut self) -> Vec<u8> {
        std::mem::take(self.0.get_mut())
    }

    fn write<'a>(&mut self, block: impl PcapNgBlock<'a>) -> io::Result<()> {
        self.0.write_pcapng_block(block).map(drop).map_err(io::Error::other)
    }
}

fn comment(CapturedPacket { action, detail, rule, cpu, .. }: &CapturedPacket) -> String {
    let detail_key = if action == "redirect" { "target" } else { "reason" };
    let cpu = cpu.to_string();
    let pairs = [("verdict", action), (detail_key, detail), ("rule", rule), ("rx_cpu", &cpu)];
    let given = pairs.iter().filter(|(_, value)| !value.is_empty());
    plain(&given.map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(" "))
}
