//! Reads the packets of a pcapng file.
//!
//! Only the fixed fields of each block are read. The pcap-file crate also parses every option, and
//! gives up on a file at the first comment or interface name that is not UTF-8.

use std::error::Error;
use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::ops::ControlFlow;

use pcap_file::DataLink;
use pcap_file::pcapng::blocks::block_common::{
    ENHANCED_PACKET_BLOCK, INTERFACE_DESCRIPTION_BLOCK, PACKET_BLOCK, SECTION_HEADER_BLOCK,
    SIMPLE_PACKET_BLOCK,
};

pub type ReadResult<T = ()> = Result<T, Box<dyn Error>>;
/// Takes a record's link type, its bytes and its original length.
pub type Visit<'a> = &'a mut dyn FnMut(DataLink, &[u8], usize) -> ControlFlow<()>;

const BIG_ENDIAN_MAGIC: [u8; 4] = [0x1A, 0x2B, 0x3C, 0x4D];
/// A block's type and length come before its body, and the length again after it.
const FRAMING_BYTES: usize = 12;
const MAX_BLOCK_BYTES: usize = 16 << 20;
const DAMAGED: &str = "a block is damaged; `pcapfix` may be able to repair the file";

struct Interface {
    link: DataLink,
    /// Zero means no limit.
    snap_length: usize,
}

/// A whole block, with its framing. Offsets count from its start, as in the format's diagrams.
#[derive(Default)]
struct Block {
    bytes: Vec<u8>,
    /// The byte order of the current section.
    is_big_endian: bool,
}

pub fn read(input: impl Read, visit: Visit) -> ReadResult {
    let (mut input, mut block) = (BufReader::new(input), Block::default());
    let mut interfaces = Vec::<Interface>::new();
    while !input.fill_buf()?.is_empty() {
        block.read_next(&mut input)?;
        let (interface, start, captured, length) = match block.number(0, 4)? as u32 {
            SECTION_HEADER_BLOCK => {
                interfaces.clear();
                continue;
            }
            INTERFACE_DESCRIPTION_BLOCK => {
                let link = DataLink::from(block.number(8, 2)? as u32);
                interfaces.push(Interface { link, snap_length: block.number(12, 4)? });
                continue;
            }
            kind @ (ENHANCED_PACKET_BLOCK | PACKET_BLOCK) => {
                let interface = block.number(8, if kind == PACKET_BLOCK { 2 } else { 4 })?;
                (interface, 28, block.number(20, 4)?, block.number(24, 4)?)
            }
            SIMPLE_PACKET_BLOCK => {
                let length = block.number(8, 4)?;
                let limit = interfaces.first().map(|first| first.snap_length);
                (0, 12, limit.filter(|&limit| limit > 0).unwrap_or(length).min(length), length)
            }
            _ => continue,
        };
        let interface =
            interfaces.get(interface).ok_or("a frame names an interface that is not described")?;
        let body = block.bytes.get(start..block.bytes.len() - 4);
        let packet = body.and_then(|body| body.get(..captured)).ok_or(DAMAGED)?;
        if visit(interface.link, packet, length).is_break() {
            break;
        }
    }
    Ok(())
}

impl Block {
    fn read_next(&mut self, input: &mut impl Read) -> ReadResult {
        self.bytes.resize(FRAMING_BYTES, 0);
        input.read_exact(&mut self.bytes)?;
        // The type of a section header reads the same in both byte orders.
        if self.number(0, 4)? as u32 == SECTION_HEADER_BLOCK {
            self.is_big_endian = self.bytes[8..] == BIG_ENDIAN_MAGIC;
        }
        let length = self.number(4, 4)?;
        if !(FRAMING_BYTES..=MAX_BLOCK_BYTES).contains(&length) {
            return Err(DAMAGED.into());
        }
        input.take((length - FRAMING_BYTES) as u64).read_to_end(&mut self.bytes)?;
        if self.bytes.len() < length {
            return Err(io::Error::from(ErrorKind::UnexpectedEof).into());
        }
        if self.number(length - 4, 4)? != length {
            return Err(DAMAGED.into());
        }
        Ok(())
    }

    /// The unsigned number of `width` bytes at `offset`.
    fn number(&self, offset: usize, width: usize) -> ReadResult<usize> {
        let bytes = self.bytes.get(offset..offset + width).ok_or(DAMAGED)?.iter();
        let append = |number: usize, &byte: &u8| number << 8 | usize::from(byte);
        Ok(if self.is_big_endian { bytes.fold(0, append) } else { bytes.rev().fold(0, append) })
    }
}
