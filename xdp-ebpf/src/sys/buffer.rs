//! A frame's bytes as the parser sees them, whether XDP or TC holds the frame.

use core::mem::MaybeUninit;

use aya_ebpf::helpers::bpf_skb_load_bytes;
use aya_ebpf::programs::TcContext;
use bytemuck::Pod;

/// Packets may be read at any alignment, but the stack may not.
#[repr(C, align(8))]
pub struct OnStack<T>(pub T);

pub trait Buffer {
    /// Through a helper, which takes the verifier one path. `None` if the frame ends first.
    fn copy<T: Pod>(&self, offset: u64) -> Option<T>;

    /// The same, and faster where the bytes can be addressed.
    #[inline(always)]
    fn read<T: Pod>(&self, offset: u64) -> Option<T> {
        self.copy(offset)
    }
}

impl Buffer for TcContext {
    #[inline(always)]
    fn copy<T: Pod>(&self, offset: u64) -> Option<T> {
        let mut value = MaybeUninit::<OnStack<T>>::uninit();
        // SAFETY: the helper fills all of `value` when it succeeds, and any bytes make a `T`.
        unsafe {
            let (to, size) = (value.as_mut_ptr().cast(), size_of::<T>() as u32);
            (bpf_skb_load_bytes(self.skb.skb.cast(), offset as u32, to, size) == 0)
                .then(|| value.assume_init().0)
        }
    }
}
