//! The one way to reach a packet's bytes.

use core::mem::{MaybeUninit, size_of};

use aya_ebpf::bindings::xdp_md;
use aya_ebpf::helpers::{bpf_xdp_get_buff_len, bpf_xdp_load_bytes, bpf_xdp_store_bytes};
use aya_ebpf::programs::XdpContext;
use bytemuck::Pod;

#[derive(Clone, Copy)]
pub struct Frame {
    context: *mut xdp_md,
    /// Of the whole frame, which may span several buffers.
    pub length: u64,
}

impl Frame {
    #[inline(always)]
    pub fn new(context: &XdpContext) -> Self {
        // SAFETY: the kernel gave the program this context.
        Self { context: context.ctx, length: unsafe { bpf_xdp_get_buff_len(context.ctx) } }
    }

    #[inline(always)]
    pub fn rx_queue(self) -> u32 {
        // SAFETY: as in `new`.
        unsafe { (*self.context).rx_queue_index }
    }

    /// Points at a `T` if all of it is in the first buffer.
    #[inline(always)]
    fn direct<T>(self, offset: u64) -> Option<*mut T> {
        // SAFETY: as in `new`. Reading the bounds again is cheaper than keeping two registers.
        let (start, end) = unsafe {
            (
                (&raw const (*self.context).data).read_volatile() as usize,
                (&raw const (*self.context).data_end).read_volatile() as usize,
            )
        };
        let at = (start as *mut u8).wrapping_add(offset as usize);
        (at.wrapping_add(size_of::<T>()) as usize <= end).then_some(at.cast())
    }

    /// `None` if the frame ends first.
    #[inline(always)]
    pub fn read<T: Pod>(self, offset: u64) -> Option<T> {
        match self.direct::<T>(offset) {
            // SAFETY: `direct` checked the bounds, and any bytes make a `T`.
            Some(at) => Some(unsafe { at.read_unaligned() }),
            None => {
                core::hint::cold_path();
                self.copy(offset)
            }
        }
    }

    /// Like `read`, through a helper: slower, but the verifier need not know the offset's range.
    #[inline(always)]
    pub fn copy<T: Pod>(self, offset: u64) -> Option<T> {
        let mut value = MaybeUninit::<T>::uninit();
        // SAFETY: the helper fills all of `value` when it succeeds, and any bytes make a `T`.
        unsafe {
            let (to, size) = (value.as_mut_ptr().cast(), size_of::<T>() as u32);
            (bpf_xdp_load_bytes(self.context, offset as u32, to, size) == 0)
                .then(|| value.assume_init())
        }
    }

    /// False if the frame ends first.
    #[inline(always)]
    pub fn write<T: Pod>(self, offset: u64, value: T) -> bool {
        if let Some(at) = self.direct::<T>(offset) {
            // SAFETY: `direct` checked the bounds.
            unsafe { at.write_unaligned(value) };
            return true;
        }
        core::hint::cold_path();
        let mut source = value;
        let (from, size) = ((&raw mut source).cast(), size_of::<T>() as u32);
        // SAFETY: the helper reads `size` bytes of `source`, and checks the frame's bounds.
        unsafe { bpf_xdp_store_bytes(self.context, offset as u32, from, size) == 0 }
    }
}
