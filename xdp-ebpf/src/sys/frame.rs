//! The one way to reach a packet's bytes.

use core::mem::MaybeUninit;

use aya_ebpf::bindings::{__sk_buff, xdp_md};
use aya_ebpf::helpers::{
    bpf_xdp_adjust_head, bpf_xdp_adjust_meta, bpf_xdp_get_buff_len, bpf_xdp_load_bytes,
    bpf_xdp_store_bytes,
};
use aya_ebpf::programs::{TcContext, XdpContext};
use bytemuck::Pod;

/// No first buffer is longer, and the verifier wants a bound on what is added to its address.
const MAX_DIRECT_OFFSET: u64 = 0x3FFF;

/// Packets may be read at any alignment, but the stack may not.
#[repr(C, align(8))]
struct OnStack<T>(T);

/// Bytes that the program can address. Stale once the frame's start has moved.
#[derive(Clone, Copy)]
pub struct Bytes {
    start: *mut u8,
    end: usize,
}

impl Bytes {
    /// # Safety
    /// Both are fields of the program's context that hold addresses in the packet.
    #[inline(always)]
    unsafe fn between(start: *const u32, end: *const u32) -> Self {
        // SAFETY: passed on to the caller.
        unsafe {
            Self {
                start: start.read_volatile() as usize as *mut u8,
                end: end.read_volatile() as usize,
            }
        }
    }

    #[inline(always)]
    pub fn after(self, offset: u64) -> Self {
        Self { start: self.start.wrapping_add(offset as usize), end: self.end }
    }

    #[inline(always)]
    pub fn length(self) -> u64 {
        self.end.wrapping_sub(self.start as usize) as u64
    }

    #[inline(always)]
    fn place<T>(self, offset: u64) -> Option<*mut T> {
        let at = self.after(offset).start;
        (at.wrapping_add(size_of::<T>()) as usize <= self.end).then_some(at.cast())
    }

    #[inline(always)]
    pub fn get<T: Pod>(self, offset: u64) -> Option<T> {
        // SAFETY: `place` checked the bounds, and any bytes make a `T`.
        self.place::<T>(offset).map(|at| unsafe { at.read_unaligned() })
    }

    #[inline(always)]
    pub fn view<T: Pod>(self) -> Option<View<T>> {
        self.place::<T>(0).map(|at| View(at))
    }

    #[inline(always)]
    pub fn put<T: Pod>(self, offset: u64, value: T) -> bool {
        // SAFETY: `place` checked the bounds.
        self.place::<T>(offset).map(|at| unsafe { at.write_unaligned(value) }).is_some()
    }
}

/// Headers that are known to lie in the first buffer. Stale once the frame's start has moved.
#[derive(Clone, Copy)]
pub struct View<T>(*const T);

impl<T: Pod> View<T> {
    /// Only the fields that the caller uses are read.
    #[inline(always)]
    pub fn start<Start: Pod>(self) -> Start {
        const { assert!(size_of::<Start>() <= size_of::<T>()) };
        // SAFETY: the bounds were checked, and any bytes make a `Start`.
        unsafe { self.0.cast::<Start>().read_unaligned() }
    }

    #[inline(always)]
    pub fn offset_in(self, frame: Frame) -> u64 {
        (self.0 as u64).wrapping_sub(frame.first_buffer().start as u64)
    }

    /// Read each time, so that the verifier knows no more of it than that it is a byte.
    #[inline(always)]
    pub fn byte(self, offset: usize) -> u64 {
        // SAFETY: it is inside the `T`.
        unsafe { self.0.cast::<u8>().add(offset % size_of::<T>()).read_volatile().into() }
    }

    /// The first buffer from here on.
    #[inline(always)]
    pub fn onwards(self, frame: Frame) -> Bytes {
        Bytes { start: self.0.cast_mut().cast(), end: frame.first_buffer().end }
    }
}

#[derive(Clone, Copy)]
pub struct Frame {
    context: *mut xdp_md,
    /// Of the whole frame as it arrived, which may span several buffers.
    pub length: u64,
}

impl Frame {
    /// With its first buffer, whose length it has until it is [`measured`](Self::measured).
    #[inline(always)]
    pub fn new(context: &XdpContext) -> (Self, Bytes) {
        let bytes = Self { context: context.ctx, length: 0 }.first_buffer();
        (Self { context: context.ctx, length: bytes.length() }, bytes)
    }

    /// # Safety
    /// `context` is the running program's.
    #[inline(always)]
    pub unsafe fn from_parts(context: *mut xdp_md, length: u64) -> Self {
        Self { context, length }
    }

    /// With the length that all its buffers have now. Where returns are mitigated, this one call
    /// costs as much as the rest of a short policy.
    #[inline(always)]
    pub fn measured(self) -> Self {
        // SAFETY: the context is the program's.
        Self { length: unsafe { bpf_xdp_get_buff_len(self.context) }, ..self }
    }

    #[inline(always)]
    pub fn context(self) -> *mut xdp_md {
        self.context
    }

    #[inline(always)]
    pub fn rx_queue(self) -> u32 {
        // SAFETY: the context is the program's.
        unsafe { (*self.context).rx_queue_index }
    }

    #[inline(always)]
    pub fn first_buffer(self) -> Bytes {
        // SAFETY: those are such fields.
        unsafe {
            Bytes::between(&raw const (*self.context).data, &raw const (*self.context).data_end)
        }
    }

    /// `None` if the frame ends first.
    #[inline(always)]
    pub fn read<T: Pod>(self, offset: u64) -> Option<T> {
        // The verifier has to see the test on the very register that is added.
        let offset = super::calls::unknown(offset);
        if offset <= MAX_DIRECT_OFFSET
            && let Some(value) = self.first_buffer().get(offset)
        {
            return Some(value);
        }
        core::hint::cold_path();
        self.copy(offset)
    }

    /// Like `read`, but always through a helper.
    #[inline(always)]
    pub fn copy<T: Pod>(self, offset: u64) -> Option<T> {
        let mut value = MaybeUninit::<OnStack<T>>::uninit();
        // SAFETY: the helper fills all of `value` when it succeeds, and any bytes make a `T`.
        unsafe {
            let (to, size) = (value.as_mut_ptr().cast(), size_of::<T>() as u32);
            (bpf_xdp_load_bytes(self.context, offset as u32, to, size) == 0)
                .then(|| value.assume_init().0)
        }
    }

    /// Copies the frame's first bytes. False if it has fewer.
    #[inline(always)]
    pub fn copy_start(self, to: &mut [u8]) -> bool {
        // SAFETY: the helper writes the slice and no more.
        unsafe { bpf_xdp_load_bytes(self.context, 0, to.as_mut_ptr().cast(), to.len() as u32) == 0 }
    }

    /// False if the frame ends first.
    #[inline(always)]
    pub fn write<T: Pod>(self, offset: u64, value: T) -> bool {
        if self.first_buffer().put(offset, value) {
            return true;
        }
        core::hint::cold_path();
        let mut source = OnStack(value);
        let (from, size) = ((&raw mut source).cast(), size_of::<T>() as u32);
        // SAFETY: the helper reads `size` bytes of `source`, and checks the frame's bounds.
        unsafe { bpf_xdp_store_bytes(self.context, offset as u32, from, size) == 0 }
    }

    /// Takes bytes off the front, or with a negative count adds some.
    #[inline(always)]
    pub fn move_start(self, count: i32) -> bool {
        // SAFETY: the context is the program's, and no `Bytes` is kept across the call.
        unsafe { bpf_xdp_adjust_head(self.context, count) == 0 }
    }

    /// Puts a value in front of the frame, where a TC program finds it. False if there is no room.
    #[inline(always)]
    pub fn set_metadata(self, value: u64) -> bool {
        // SAFETY: as in `move_start` and `first_buffer`.
        unsafe {
            let context = self.context;
            bpf_xdp_adjust_meta(context, -(size_of::<u64>() as i32)) == 0
                && Bytes::between(&raw const (*context).data_meta, &raw const (*context).data)
                    .put(0, value)
        }
    }
}

/// What [`Frame::set_metadata`] left.
#[inline(always)]
pub fn metadata(context: &TcContext) -> Option<u64> {
    let skb: *mut __sk_buff = context.skb.skb;
    // SAFETY: those are such fields.
    unsafe { Bytes::between(&raw const (*skb).data_meta, &raw const (*skb).data).get(0) }
}
