//! The block of bytes that holds the compiled rules, while it is being written.

use bytemuck::Pod;
use xdpd_abi::tables::MAX_BYTES;

use crate::memory::NoRoom;

pub struct Block {
    pub words: Vec<u32>,
}

impl Block {
    /// Starts with `fixed_bytes` of zeros, for the records at fixed offsets.
    pub fn new(fixed_bytes: usize) -> Self {
        Self { words: vec![0; fixed_bytes.div_ceil(4)] }
    }

    /// Overwrites bytes that are already reserved.
    pub fn write<T: Pod>(&mut self, offset: usize, records: &[T]) {
        let bytes: &[u8] = bytemuck::cast_slice(records);
        let room: &mut [u8] = bytemuck::cast_slice_mut(&mut self.words);
        room[offset..][..bytes.len()].copy_from_slice(bytes);
    }

    /// Appends records and returns their offset. No record straddles more cache lines than it must.
    pub fn push<T: Pod>(&mut self, records: &[T]) -> Result<u32, NoRoom> {
        let offset = self.reserve(size_of_val(records))?;
        self.write(offset as usize, records);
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
