//! A frame's bytes as the parser sees them, whether XDP or TC holds the frame.

use core::mem::MaybeUninit;

use aya_ebpf::helpers::bpf_skb_load_bytes;
use aya_ebpf::programs::TcContext;
use bytemuck::Pod;

use super::barriers::hide_from_compiler;

/// The verifier needs a bound on an offset into the packet. No first buffer is longer than this.
const MAX_DIRECT_OFFSET: u64 = 0x3FFF;

/// Bounds a variable offset. The verifier must see the test on the register that is then added.
#[inline(always)]
pub fn direct(offset: u64) -> Option<u64> {
    Some(hide_from_compiler(offset)).filter(|&offset| offset <= MAX_DIRECT_OFFSET)
}

/// Aligns a value on the stack, where the verifier, unlike in a packet, requires aligned access.
#[repr(C, align(8))]
pub struct OnStack<T>(pub T);

pub trait Buffer {
    /// Reads through a helper, which is one path for the verifier. `None` if the frame ends first.
    fn copy<T: Pod>(&self, offset: u64) -> Option<T>;

    /// Like `copy`, but with faster, direct packet access where that is possible.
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

    #[inline(always)]
    fn read<T: Pod>(&self, offset: u64) -> Option<T> {
        if let Some(offset) = direct(offset) {
            // SAFETY: both fields hold packet pointers, the bounds are checked before the read, and
            // any bytes make a `T`.
            unsafe {
                let skb = self.skb.skb;
                let start = (&raw const (*skb).data).read_volatile() as usize as *const u8;
                let end = (&raw const (*skb).data_end).read_volatile() as usize;
                let at = start.wrapping_add(offset as usize);
                if at.wrapping_add(size_of::<T>()) as usize <= end {
                    return Some(at.cast::<T>().read_unaligned());
                }
            }
        }
        core::hint::cold_path();
        self.copy(offset)
    }
}
