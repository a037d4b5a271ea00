//! The one way to reach an XDP frame's bytes.
//!
//! Moving the frame's start invalidates every pointer into it. So that takes `&mut Frame`, and
//! whatever holds such a pointer borrows the frame.

use core::ffi::c_void;
use core::mem::MaybeUninit;

use aya_ebpf::EbpfContext;
use aya_ebpf::bindings::{__sk_buff, xdp_md};
use aya_ebpf::helpers::{
    bpf_check_mtu, bpf_xdp_adjust_head, bpf_xdp_adjust_meta, bpf_xdp_adjust_tail,
    bpf_xdp_get_buff_len, bpf_xdp_load_bytes, bpf_xdp_store_bytes,
};
use aya_ebpf::programs::TcContext;
use bytemuck::Pod;

use super::barriers::hide_from_compiler;
use super::buffer::{Buffer, OnStack, direct};

/// A range of directly addressable bytes. It must not outlive a borrow of the frame.
#[derive(Clone, Copy)]
struct Span {
    start: *mut u8,
    end: usize,
}

impl Span {
    /// # Safety
    /// `start` and `end` point to packet pointers in the program's context, such as `data`.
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
    fn length(self) -> u64 {
        self.end.wrapping_sub(self.start as usize) as u64
    }

    #[inline(always)]
    fn place<T>(self, offset: u64) -> Option<*mut T> {
        let at = self.start.wrapping_add(offset as usize);
        (at.wrapping_add(size_of::<T>()) as usize <= self.end).then_some(at.cast())
    }

    #[inline(always)]
    fn get<T: Pod>(self, offset: u64) -> Option<T> {
        // SAFETY: `place` checked the bounds, and any bytes make a `T`.
        self.place::<T>(offset).map(|at| unsafe { at.read_unaligned() })
    }

    #[inline(always)]
    fn put<T: Pod>(self, offset: u64, value: T) -> bool {
        // SAFETY: `place` checked the bounds.
        self.place::<T>(offset).map(|at| unsafe { at.write_unaligned(value) }).is_some()
    }
}

/// A position in the first buffer.
pub struct Cursor<'f> {
    frame: &'f mut Frame,
    rest: Span,
}

impl<'f> Cursor<'f> {
    #[inline(always)]
    pub fn advance(&mut self, bytes: u64) {
        self.rest.start = self.rest.start.wrapping_add(bytes as usize);
    }

    #[inline(always)]
    pub fn remaining(&self) -> u64 {
        self.rest.length()
    }

    #[inline(always)]
    pub fn get<T: Pod>(&self, offset: u64) -> Option<T> {
        self.rest.get(offset)
    }

    /// Checks once that a whole `T` is at this position, so that later reads need no bounds check.
    #[inline(always)]
    pub fn view<T: Pod>(self) -> Option<View<'f, T>> {
        self.rest.place::<T>(0).map(|at| View { frame: self.frame, at })
    }
}

/// Headers that are known to lie in the first buffer.
pub struct View<'f, T> {
    frame: &'f mut Frame,
    at: *const T,
}

impl<'f, T: Pod> View<'f, T> {
    /// The first bytes, as a `Start`. The compiler loads only the fields that the caller uses.
    #[inline(always)]
    pub fn start<Start: Pod>(&self) -> Start {
        const { assert!(size_of::<Start>() <= size_of::<T>()) };
        // SAFETY: the bounds were checked, and any bytes make a `Start`.
        unsafe { self.at.cast::<Start>().read_unaligned() }
    }

    /// A volatile read, so that the verifier forgets what earlier tests showed about this byte.
    #[inline(always)]
    pub fn byte(&self, offset: usize) -> u64 {
        // SAFETY: it is inside the `T`.
        unsafe { self.at.cast::<u8>().add(offset % size_of::<T>()).read_volatile().into() }
    }

    /// Reads at an offset with a bounds check of its own, so it may go beyond the `T`.
    #[inline(always)]
    pub fn get<U: Pod>(&self, offset: u64) -> Option<U> {
        Span { start: self.at.cast_mut().cast(), ..self.frame.first_buffer() }.get(offset)
    }

    #[inline(always)]
    pub fn offset(&self) -> u64 {
        // Otherwise the compiler may spill half of a pointer, which the verifier refuses.
        hide_from_compiler((self.at as u64).wrapping_sub(self.frame.first_buffer().start as u64))
    }

    #[inline(always)]
    pub fn frame(&self) -> &Frame {
        self.frame
    }

    #[inline(always)]
    pub fn into_frame(self) -> &'f mut Frame {
        self.frame
    }
}

pub struct Frame(*mut xdp_md);

impl Frame {
    /// # Safety
    /// `context` is the running program's. Any other `Frame` for it must stay borrowed while this
    /// one lives, and mutably borrowed if this one is used mutably.
    #[inline(always)]
    pub unsafe fn new(context: *mut xdp_md) -> Self {
        Self(context)
    }

    #[inline(always)]
    pub fn as_ptr(&self) -> *mut xdp_md {
        self.0
    }

    /// The length of all buffers. With return thunks on, this helper call costs as much as all the
    /// rest of a short policy.
    #[inline(always)]
    pub fn total_length(&self) -> u64 {
        // SAFETY: the context is the program's.
        unsafe { bpf_xdp_get_buff_len(self.0) }
    }

    #[inline(always)]
    pub fn rx_queue(&self) -> u32 {
        // SAFETY: the context is the program's.
        unsafe { (*self.0).rx_queue_index }
    }

    /// The ifindex of the ingress device.
    #[inline(always)]
    pub fn device(&self) -> u32 {
        // SAFETY: the context is the program's.
        unsafe { (*self.0).ingress_ifindex }
    }

    #[inline(always)]
    fn first_buffer(&self) -> Span {
        // SAFETY: both fields hold packet pointers.
        unsafe { Span::between(&raw const (*self.0).data, &raw const (*self.0).data_end) }
    }

    #[inline(always)]
    pub fn first_buffer_length(&self) -> u64 {
        // Otherwise the compiler may do 32-bit arithmetic on pointers, which the verifier refuses.
        hide_from_compiler(self.first_buffer().length())
    }

    #[inline(always)]
    pub fn cursor(&mut self) -> Cursor<'_> {
        Cursor { rest: self.first_buffer(), frame: self }
    }

    /// Reads at a constant offset. Returns `None` unless the value is in the first buffer.
    #[inline(always)]
    pub fn get<T: Pod>(&self, offset: u64) -> Option<T> {
        self.first_buffer().get(offset)
    }

    /// Like `get`, for a variable offset.
    #[inline(always)]
    pub fn get_at<T: Pod>(&self, offset: u64) -> Option<T> {
        self.get(direct(offset)?)
    }

    /// Writes at a constant offset. Returns false if the frame ends first.
    #[inline(always)]
    pub fn write<T: Pod>(&mut self, offset: u64, value: T) -> bool {
        if self.first_buffer().put(offset, value) {
            return true;
        }
        core::hint::cold_path();
        let mut source = OnStack(value);
        let (from, size) = ((&raw mut source).cast(), size_of::<T>() as u32);
        // SAFETY: the helper reads `size` bytes of `source`, and checks the frame's bounds.
        unsafe { bpf_xdp_store_bytes(self.0, offset as u32, from, size) == 0 }
    }

    /// Like `write`, for a variable offset.
    #[inline(always)]
    pub fn write_at<T: Pod>(&mut self, offset: u64, value: T) -> bool {
        direct(offset).is_some_and(|offset| self.write(offset, value))
    }

    /// Copies `length` bytes. False if that is zero, or more than the buffer or the frame has.
    #[inline(always)]
    pub fn copy_into<T: Pod>(&self, offset: u64, buffer: &mut T, length: u64) -> bool {
        let to = core::ptr::from_mut(buffer).cast();
        // SAFETY: the helper writes no more than `buffer` holds, and any bytes make a `T`.
        let copy = |length| unsafe { bpf_xdp_load_bytes(self.0, offset as u32, to, length) == 0 };
        part_of::<T>(length).is_some_and(copy)
    }

    /// Copies `length` bytes of `source` into the frame. False if that is zero or does not fit.
    #[inline(always)]
    pub fn write_from<T: Pod>(&mut self, offset: u64, source: &T, length: u64) -> bool {
        let from = core::ptr::from_ref(source).cast_mut().cast();
        // SAFETY: the helper only reads, and no more than `source` holds.
        let write =
            |length| unsafe { bpf_xdp_store_bytes(self.0, offset as u32, from, length) == 0 };
        part_of::<T>(length).is_some_and(write)
    }

    /// Sets the length of a frame that will be overwritten. It grows at the front, because a frame
    /// made from an skb has no tailroom. Returns false if there is no headroom either.
    #[inline(always)]
    pub fn resize(&mut self, length: u64) -> bool {
        let more = length.wrapping_sub(self.total_length()) as i32;
        if more > 0 {
            return self.move_start(-more);
        }
        // SAFETY: as in `move_start`.
        more == 0 || unsafe { bpf_xdp_adjust_tail(self.0, more) == 0 }
    }

    /// Takes bytes off the front, or with a negative count adds some.
    #[inline(always)]
    pub fn move_start(&mut self, count: i32) -> bool {
        // SAFETY: the context is the program's, and `&mut self` rules out live packet pointers.
        unsafe { bpf_xdp_adjust_head(self.0, count) == 0 }
    }

    /// Puts a value in front of the frame, where a TC program finds it. False if there is no room.
    #[inline(always)]
    pub fn set_metadata(&mut self, value: u64) -> bool {
        // SAFETY: as in `move_start` and `first_buffer`.
        unsafe {
            bpf_xdp_adjust_meta(self.0, -(size_of::<u64>() as i32)) == 0
                && Span::between(&raw const (*self.0).data_meta, &raw const (*self.0).data)
                    .put(0, value)
        }
    }
}

/// Checks that a length is from 1 to the size of `T`, in a form that the verifier can follow.
#[inline(always)]
fn part_of<T>(length: u64) -> Option<u32> {
    let less_one = hide_from_compiler(length.wrapping_sub(1));
    (less_one < size_of::<T>() as u64).then(|| hide_from_compiler(less_one) as u32 + 1)
}

impl EbpfContext for Frame {
    #[inline(always)]
    fn as_ptr(&self) -> *mut c_void {
        self.0.cast()
    }
}

impl Buffer for Frame {
    #[inline(always)]
    fn copy<T: Pod>(&self, offset: u64) -> Option<T> {
        let mut value = MaybeUninit::<OnStack<T>>::uninit();
        // SAFETY: the helper fills all of `value` when it succeeds, and any bytes make a `T`.
        unsafe {
            let (to, size) = (value.as_mut_ptr().cast(), size_of::<T>() as u32);
            (bpf_xdp_load_bytes(self.0, offset as u32, to, size) == 0)
                .then(|| value.assume_init().0)
        }
    }

    #[inline(always)]
    fn read<T: Pod>(&self, offset: u64) -> Option<T> {
        if let Some(value) = self.get_at(offset) {
            return Some(value);
        }
        core::hint::cold_path();
        self.copy(offset)
    }
}

/// Reads the value that [`Frame::set_metadata`] wrote.
#[inline(always)]
pub fn metadata(context: &TcContext) -> Option<u64> {
    let skb: *mut __sk_buff = context.skb.skb;
    // SAFETY: both fields hold packet pointers.
    unsafe { Span::between(&raw const (*skb).data_meta, &raw const (*skb).data).get(0) }
}

/// The index of the skb's device, and how many packets GRO has merged into it, if any.
#[inline(always)]
pub fn device_and_segments(context: &TcContext) -> (u32, u32) {
    let skb: *mut __sk_buff = context.skb.skb;
    // SAFETY: the context is the program's.
    unsafe { ((*skb).ifindex, (*skb).gso_segs) }
}

/// The MTU of the skb's egress device.
#[inline(always)]
pub fn device_mtu(context: &TcContext) -> u32 {
    let mut mtu = 0;
    // SAFETY: the context is the program's, and the helper writes only `mtu`.
    unsafe { bpf_check_mtu(context.skb.skb.cast(), 0, &raw mut mtu, 0, 0) };
    mtu
}

/// The id of the VLAN tag that the kernel keeps outside the skb's bytes, if there is one.
#[inline(always)]
pub fn offloaded_vlan(context: &TcContext) -> Option<u32> {
    let skb: *mut __sk_buff = context.skb.skb;
    // SAFETY: the context is the program's.
    unsafe { ((*skb).vlan_present != 0).then(|| (*skb).vlan_tci & 0xFFF) }
}

/// Whether the skb was made on this host and has no socket. The kernel's SYN cookies are like that.
#[inline(always)]
pub fn is_local_without_socket(context: &TcContext) -> bool {
    let skb: *mut __sk_buff = context.skb.skb;
    // SAFETY: the context is the program's, and the socket is only compared with null.
    unsafe { (*skb).ingress_ifindex == 0 && (*skb).__bindgen_anon_2.sk.is_null() }
}

/// Whether the skb was made on this host, and is not being forwarded.
#[inline(always)]
pub fn is_from_this_host(context: &TcContext) -> bool {
    // SAFETY: the context is the program's.
    unsafe { (*context.skb.skb).ingress_ifindex == 0 }
}
