//! The block of bytes that holds the compiled rules, while it is being written.

use bytemuck::Pod;
use xdpd_abi::tables::{Header, MAX_BYTES, bit_slot};

use super::NoRoom;

pub struct Block {
    pub words: Vec<u32>,
}

impl Block {
    pub fn new(secret: [u64; 3]) -> Self {
        let mut header = Header { zero: 0, secret, bit_positions: [0; 64] };
        for position in 0..64 {
            header.bit_positions[bit_slot(1 << position)] = position;
        }
        Self { words: bytemuck::cast_slice(&[header]).to_vec() }
    }

    /// Appends records and returns their offset. No record straddles more cache lines than it must.
    pub fn push<T: Pod>(&mut self, records: &[T]) -> Result<u32, NoRoom> {
        let bytes: &[u8] = bytemuck::cast_slice(records);
        let offset = self.reserve(bytes.len())?;
        let room: &mut [u8] = bytemuck::cast_slice_mut(&mut self.words[offset as usize / 4..]);
        room[..bytes.len()].copy_from_slice(bytes);
        Ok(offset)
    }

    /// Appends zeros and returns their offset.
    pub fn reserve(&mut self, bytes: usize) -> Result<u32, NoRoom> {
        let alignment = bytes.next_power_of_two().clamp(8, 64);
        let offset = (self.words.len() * 4).next_multiple_of(alignment);
        if offset + bytes > MAX_BYTES {
            return Err(NoRoom);
        }
        self.words.resize((offset + bytes).div_ceil(4), 0);
        Ok(offset as u32)
    }
}
