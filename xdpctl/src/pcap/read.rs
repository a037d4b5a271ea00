//! Reads pcap and pcapng, plain or gzipped.

use std::fs::File;
use std::io::{self, Cursor, ErrorKind, Read};
use std::ops::ControlFlow;
use std::path::Path;

use flate2::read::MultiGzDecoder;
use pcap_file::DataLink;
use pcap_file::pcap::PcapReader;

use super::frame::{Frame, Link, Notes, unreadable_link};
use super::pcapng::{self, ReadResult, Visit};
use crate::failure::{Failure, root_cause};
use crate::words::counted;

/// Opens a capture, and returns its name for messages too. `-` is standard input.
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
        notes.convert(link, bytes, length).map_or(ControlFlow::Continue(()), &mut take)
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
    })?;
    notes.only_unreadable_link().map_or(Ok(()), |link| Err(unreadable_link(link)))
}

fn read_records(input: impl Read, visit: Visit) -> ReadResult {
    let (mut magic, mut input) = peek(Box::new(input))?;
    if magic.starts_with(&[0x1F, 0x8B]) {
        (magic, input) = peek(Box::new(MultiGzDecoder::new(input)))?;
    }
    match magic[..] {
        [0x0A, 0x0D, 0x0D, 0x0A] => pcapng::read(input, visit),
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

fn read_pcap(input: impl Read, visit: Visit) -> ReadResult {
    let mut reader = PcapReader::new(input)?;
    // Mask off the upper bits, which describe the frame check sequence.
    let link = DataLink::from(u32::from(reader.header().datalink) & 0xFFFF);
    if Link::of(link).is_none() {
        return Err(unreadable_link(link).into());
    }
    // Read raw records, since in real files a record may exceed the declared snap length.
    while let Some(record) = reader.next_raw_packet().transpose()? {
        if visit(link, &record.data, record.orig_len as usize).is_break() {
            break;
        }
    }
    Ok(())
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

    const MIXED_LINKS: &[u8] = include_bytes!("samples/mixed-links.pcapng");
    const LATIN1_COMMENT: &[u8] = include_bytes!("samples/latin1-comment.pcapng");
    /// Where the sample with mixed links has the link type of each interface.
    const LINK_TYPE_OFFSETS: [usize; 2] = [36, 56];

    #[test]
    fn a_pcapng_with_several_link_types_is_read_to_its_end() {
        let (all, notes) = frames(MIXED_LINKS).unwrap();
        assert_eq!((all.len(), &all[2].1), (100, &all[0].1));
        assert_eq!(notes, "1 frame in raw IP form, given a made-up Ethernet header");

        let mut with_wifi = MIXED_LINKS.to_vec();
        with_wifi[LINK_TYPE_OFFSETS[1]] = 105;
        let (rest, notes) = frames(&with_wifi).unwrap();
        assert_eq!((rest.len(), rest[2].0), (99, 4));
        assert_eq!(notes, "1 frame skipped for the link type IEEE802_11");
        with_wifi[LINK_TYPE_OFFSETS[0]] = 105;
        assert!(frames(&with_wifi).unwrap_err().contains("its link type is IEEE802_11"));
    }

    #[test]
    fn text_that_is_not_utf8_is_harmless_in_any_block() {
        let (all, notes) = frames(LATIN1_COMMENT).unwrap();
        assert_eq!((all.len(), &*notes), (100, ""));

        let comment = [0x0004_0001, u32::from_le_bytes(*b"caf\xe9"), 0];
        let section = [&[0x0A0D_0D0A, 40, 0x1A2B_3C4D, 1, !0, !0][..], &comment, &[40]].concat();
        let interface = [&[1, 32, 1, 0][..], &comment, &[32]].concat();
        let start = [section, interface].concat().into_iter().flat_map(u32::to_le_bytes);
        let file: Vec<u8> = start.chain(LATIN1_COMMENT[48..].iter().copied()).collect();
        assert_eq!(frames(&file).unwrap().0, all);
        // Files that were joined with `cat` have a section each, with interfaces of its own.
        assert_eq!(frames(&[&file, MIXED_LINKS].concat()).unwrap().0.len(), 200);
    }

    #[test]
    fn a_pcapng_that_is_cut_off_or_damaged_is_an_error() {
        for missing in 1..96 {
            let cut_off = &MIXED_LINKS[..MIXED_LINKS.len() - missing];
            assert_eq!(frames(cut_off).unwrap_err(), "it is cut off after 99 frames");
        }
        // The high bytes of the last block's two lengths, and of its packet's captured length.
        for from_end in [89, 1, 73] {
            let mut damaged = MIXED_LINKS.to_vec();
            damaged[MIXED_LINKS.len() - from_end] = 0xFF;
            assert!(frames(&damaged).unwrap_err().starts_with("after frame 99: a block is"));
        }
    }

    #[test]
    fn raw_ip_gets_the_ether_type_of_its_version() {
        for (link, header) in [(101, 0), (12, 0), (228, 0), (229, 0), (0, 4), (108, 4)] {
            let [ipv4, ipv6, neither] =
                [0x45, 0x60, 0].map(|first| [vec![2; header], vec![first; 40]].concat());
            let length = ipv4.len() as u32;
            let records = [(&ipv4[..], length), (&neither[..], length), (&ipv6[..], length)];
            let (frames, notes) = frames(&pcap(u32::to_le_bytes, link, &records)).unwrap();
            let starts: Vec<_> = frames.iter().map(|(_, bytes)| &bytes[12..15]).collect();
            assert_eq!(starts, [[0x08, 0, 0x45], [0x86, 0xDD, 0x60]]);
            assert!(notes.contains("1 frame skipped"), "{notes}");
        }
    }

    #[test]
    fn a_frame_lacks_headers_only_if_a_field_for_rules_is_cut_off() {
        use etherparse::{PacketBuilder, TcpOptionElement};
        let ethernet = || PacketBuilder::ethernet2([2; 6], [4; 6]);
        let (mut udp6, mut tcp4) = (Vec::new(), Vec::new());
        ethernet().ipv6([1; 16], [2; 16], 64).udp(1, 2).write(&mut udp6, &[7; 100]).unwrap();
        let tcp = ethernet().ipv4([1; 4], [2; 4], 64).tcp(1, 2, 3, 4);
        let tcp = tcp.options(&[TcpOptionElement::Timestamp(1, 2)]).unwrap();
        tcp.write(&mut tcp4, &[7; 100]).unwrap();
        for (bytes, needed) in [(udp6, 62), (tcp4, 50)] {
            for captured in 14..=bytes.len() {
                let frame = Frame { number: 1, bytes: bytes.clone(), captured };
                assert_eq!(frame.lacks_headers(), captured < needed, "{captured} of {needed}");
            }
        }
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
