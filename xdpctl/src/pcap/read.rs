//! Reads pcap and pcapng, and gives each record the form in which XDP would see it.

use std::error::Error;
use std::fs::File;
use std::io::{self, Cursor, ErrorKind, Read};
use std::ops::ControlFlow;
use std::path::Path;

use flate2::read::MultiGzDecoder;
use pcap_file::DataLink;
use pcap_file::pcap::PcapReader;
use pcap_file::pcapng::blocks::block_common::{
    ENHANCED_PACKET_BLOCK, PACKET_BLOCK, SIMPLE_PACKET_BLOCK,
};
use pcap_file::pcapng::{Block, PcapNgReader};

use super::cooked::Cooked;
use crate::failure::{Failure, root_cause};
use crate::words::counted;

const MOST_FRAME_BYTES: usize = 65_535;

pub struct Frame {
    /// Its place in the file, from 1, as Wireshark counts.
    pub number: u64,
    pub bytes: Vec<u8>,
}

/// How many records were read, and how many of them could not be taken as they were.
#[derive(Default)]
pub struct Notes {
    records: u64,
    padded: u64,
    cooked: u64,
    outgoing: u64,
    oversized: u64,
}

impl Notes {
    pub fn lines(&self) -> impl Iterator<Item = String> {
        let lines = [
            (self.padded, "cut short by the snap length, and padded with zeros"),
            (self.cooked, "in cooked form, given a made-up Ethernet header"),
            (self.outgoing, "skipped as outgoing: XDP sees only what arrives"),
            (self.oversized, "skipped as over 65,535 bytes: capture with GRO and GSO off"),
        ];
        let lines = lines.into_iter().filter(|(count, _)| *count > 0);
        lines.map(|(count, what)| format!("{} {what}", counted(count, "frame")))
    }
}

/// With its name for messages. `-` is standard input.
pub fn open(path: &Path) -> Result<(String, Box<dyn Read + Send>), Failure> {
    if path == "-" {
        return Ok(("standard input".into(), Box::new(io::stdin())));
    }
    let name = path.display().to_string();
    let file = File::open(path).map_err(|cause| Failure::Failed(format!("{name}: {cause}")))?;
    Ok((name, Box::new(file)))
}

/// Hands each frame to `take`, until the file ends or `take` breaks off.
pub fn read(
    input: impl Read,
    notes: &mut Notes,
    mut take: impl FnMut(Frame) -> ControlFlow<()>,
) -> Result<(), String> {
    let ended = read_records(input, &mut |link, bytes, length| {
        Ok(convert(link, bytes, length, notes)?.map_or(ControlFlow::Continue(()), &mut take))
    });
    ended.map_err(|error| {
        let cause = root_cause(&*error);
        match cause.downcast_ref::<io::Error>().map(io::Error::kind) {
            Some(ErrorKind::UnexpectedEof) => {
                format!("it is cut off after {}", counted(notes.records, "frame"))
            }
            _ if notes.records == 0 => cause.to_string(),
            _ => format!("after frame {}: {cause}", notes.records),
        }
    })
}

type Outcome<T = ()> = Result<T, Box<dyn Error>>;
/// Takes a record's link type, its bytes and its original length.
type Visit<'a> = &'a mut dyn FnMut(DataLink, &[u8], u32) -> Outcome<ControlFlow<()>>;

fn read_records(input: impl Read, visit: Visit) -> Outcome {
    let (mut magic, mut input) = peek(Box::new(input))?;
    if magic.starts_with(&[0x1F, 0x8B]) {
        (magic, input) = peek(Box::new(MultiGzDecoder::new(input)))?;
    }
    match magic[..] {
        [0x0A, 0x0D, 0x0D, 0x0A] => read_pcapng(input, visit),
        [0xA1, 0xB2, _, _] | [_, _, 0xB2, 0xA1] => read_pcap(input, visit),
        [] => Err("it is empty".into()),
        _ => Err("it is neither pcap nor pcapng; make one with `tcpdump -w FILE`".into()),
    }
}

fn peek<'a>(mut input: Box<dyn Read + 'a>) -> io::Result<(Vec<u8>, Box<dyn Read + 'a>)> {
    let mut magic = Vec::new();
    input.by_ref().take(4).read_to_end(&mut magic)?;
    Ok((magic.clone(), Box::new(Cursor::new(magic).chain(input))))
}

fn read_pcap(input: impl Read, visit: Visit) -> Outcome {
    let mut reader = PcapReader::new(input)?;
    // The upper bits tell of frame check sequences.
    let link = DataLink::from(u32::from(reader.header().datalink) & 0xFFFF);
    // Raw, since real files have records longer than the snap length that they declare.
    while let Some(record) = reader.next_raw_packet().transpose()? {
        if visit(link, &record.data, record.orig_len)?.is_break() {
            break;
        }
    }
    Ok(())
}

fn read_pcapng(input: impl Read, visit: Visit) -> Outcome {
    let mut reader = PcapNgReader::new(input)?;
    while let Some((block, state)) = reader.next_raw_block().transpose()? {
        if ![ENHANCED_PACKET_BLOCK, SIMPLE_PACKET_BLOCK, PACKET_BLOCK].contains(&block.type_) {
            continue;
        }
        let (interface, bytes, length) = match block.try_into_block(state)? {
            Block::EnhancedPacket(it) => (it.interface_id, it.data, it.original_len),
            Block::Packet(it) => (it.interface_id.into(), it.data, it.original_len),
            Block::SimplePacket(it) => (0, it.data, it.original_len),
            _ => continue,
        };
        let interface = state.interfaces().get(interface as usize);
        let link = interface.ok_or("a frame names an interface that is not described")?.linktype;
        if visit(link, &bytes, length)?.is_break() {
            break;
        }
    }
    Ok(())
}

fn convert(link: DataLink, bytes: &[u8], length: u32, notes: &mut Notes) -> Outcome<Option<Frame>> {
    let too_short = "a cooked header is cut short";
    let cooked = match link {
        DataLink::ETHERNET => None,
        DataLink::LINUX_SLL => Some(Cooked::first_version(bytes).ok_or(too_short)?),
        DataLink::LINUX_SLL2 => Some(Cooked::second_version(bytes).ok_or(too_short)?),
        other => {
            let advice = "only Ethernet and the cooked form of `tcpdump -i any` can be explained";
            return Err(format!("its link type is {other:?}; {advice}").into());
        }
    };
    notes.records += 1;
    if cooked.as_ref().is_some_and(Cooked::is_outgoing) {
        notes.outgoing += 1;
        return Ok(None);
    }
    let missing = (length as usize).saturating_sub(bytes.len());
    let mut bytes = cooked.as_ref().map_or_else(|| bytes.to_vec(), Cooked::to_ethernet);
    if bytes.len() + missing > MOST_FRAME_BYTES {
        notes.oversized += 1;
        return Ok(None);
    }
    notes.cooked += u64::from(cooked.is_some());
    notes.padded += u64::from(missing > 0);
    bytes.resize(bytes.len() + missing, 0);
    Ok(Some(Frame { number: notes.records, bytes }))
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use xdpd_proto::v1::CapturedPacket;

    use super::*;
    use crate::pcap::Encoder;

    type Order = fn(u32) -> [u8; 4];
    type Numbered = (u64, Vec<u8>);

    fn pcap(order: Order, link: u32, records: &[(&[u8], u32)]) -> Vec<u8> {
        let version = if order(1)[0] == 1 { 0x0004_0002 } else { 0x0002_0004 };
        let mut file = [0xA1B2_C3D4, version, 0, 0, 65_535, link].map(order).concat();
        for &(bytes, length) in records {
            file.extend([0, 0, bytes.len() as u32, length].map(order).concat());
            file.extend(bytes);
        }
        file
    }

    fn frames(file: &[u8]) -> Result<(Vec<Numbered>, String), String> {
        let (mut notes, mut frames) = (Notes::default(), Vec::new());
        read(file, &mut notes, |frame| {
            frames.push((frame.number, frame.bytes));
            ControlFlow::Continue(())
        })?;
        Ok((frames, notes.lines().collect()))
    }

    #[test]
    fn either_byte_order_and_gzip_give_the_same_frames() {
        for order in [u32::to_le_bytes, u32::to_be_bytes] {
            let file = pcap(order, 1, &[(&[7; 60], 60)]);
            let mut gzip = flate2::write::GzEncoder::new(Vec::new(), Default::default());
            gzip.write_all(&file).unwrap();
            for file in [file, gzip.finish().unwrap()] {
                assert_eq!(frames(&file), Ok((vec![(1, vec![7; 60])], String::new())));
            }
        }
    }

    #[test]
    fn big_endian_pcapng_with_a_simple_packet() {
        let section = [0x0A0D_0D0A, 28, 0x1A2B_3C4D, 0x0001_0000, !0, !0, 28];
        let (interface, packet) = ([1, 20, 0x0001_0000, 0, 20], [3, 24, 5, !0, 0xFF00_0000, 24]);
        let words = [&section[..], &interface, &packet].concat();
        let file: Vec<u8> = words.into_iter().flat_map(u32::to_be_bytes).collect();
        assert_eq!(frames(&file).unwrap().0, [(1, vec![0xFF; 5])]);
    }

    #[test]
    fn our_own_snapped_capture_is_padded() {
        let mut encoder = Encoder::new("eth0", 14).unwrap();
        let packet = CapturedPacket { frame: vec![7; 14], length: 16, ..Default::default() };
        encoder.add(&packet).unwrap();
        encoder.finish(3).unwrap();
        let (frames, notes) = frames(&encoder.take()).unwrap();
        assert_eq!(frames, [(1, [&[7; 14][..], &[0; 2]].concat())]);
        assert!(notes.starts_with("1 frame cut short"), "{notes}");
    }

    #[test]
    fn cooked_frames_keep_their_numbers() {
        let first = |kind| vec![0, kind, 0, 1, 0, 6, 1, 2, 3, 4, 5, 6, 0, 0, 8, 6, 99];
        let second = |kind| vec![8, 6, 0, 0, 0, 0, 0, 2, 0, 1, kind, 6, 1, 2, 3, 4, 5, 6, 0, 0, 99];
        let broadcast = vec![255, 255, 255, 255, 255, 255, 1, 2, 3, 4, 5, 6, 8, 6, 99];
        for (link, sent, received) in [(113, first(4), first(1)), (276, second(4), second(1))] {
            let length = sent.len() as u32;
            let file = pcap(u32::to_le_bytes, link, &[(&sent, length), (&received, length)]);
            let (frames, notes) = frames(&file).unwrap();
            assert_eq!(frames, [(2, broadcast.clone())]);
            assert!(notes.contains("1 frame skipped as outgoing"), "{notes}");
        }
    }

    #[test]
    fn an_absurd_length_is_skipped_without_padding() {
        let (frames, notes) = frames(&pcap(u32::to_le_bytes, 1, &[(&[0; 60], !0)])).unwrap();
        assert!(frames.is_empty() && notes.contains("over 65,535"), "{notes}");
    }

    #[test]
    fn refusals_name_the_cause() {
        let whole = pcap(u32::to_le_bytes, 1, &[(&[0; 60], 60), (&[0; 60], 60)]);
        for (file, cause) in [
            (&pcap(u32::to_le_bytes, 105, &[(&[0; 60], 60)])[..], "IEEE802_11"),
            (&whole[..whole.len() - 1], "cut off after 1 frame"),
            (b"10:00:01 IP 192.0.2.1", "neither pcap nor pcapng"),
            (b"", "empty"),
        ] {
            let error = frames(file).unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
    }
}
