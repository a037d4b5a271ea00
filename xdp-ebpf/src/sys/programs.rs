//! Defines programs and global functions, and hands each the frame and the context.

use aya_ebpf::helpers::{bpf_get_smp_processor_id, bpf_tail_call};
use aya_ebpf::macros::map;
use aya_ebpf::maps::ProgramArray;
use xdpd_abi::context::{Context, ContextRoom};
use xdpd_abi::sampling::{STRIDES_OFFSET, Strides};

use super::frame::Frame;
use super::settings::{map_address, masked, offset};
use super::slot::Slot;

#[map]
static PROGRAMS: ProgramArray = ProgramArray::with_max_entries(1, 0);

/// # Safety
/// A program calls it once. XDP programs do not interrupt each other on a CPU, so the reference is
/// then the only one. The daemon refuses to attach on the real-time kernels where they can.
#[inline(always)]
pub unsafe fn context<'a>() -> &'a mut Context {
    // SAFETY: passed on to the caller. The map has a room for each CPU that the mask lets through,
    // which is large enough, and any bytes make a context.
    unsafe {
        let cpu = masked::<{ offset!(contexts.cpu_mask) }>(bpf_get_smp_processor_id().into());
        &mut *map_address::<{ offset!(contexts.map) }>().cast::<ContextRoom>().add(cpu).cast()
    }
}

/// This CPU's. Only a program's own body can reach them: the verifier shows a global function no more
/// than the context.
#[inline(always)]
pub fn strides(context: &mut Context) -> Slot<Strides> {
    let address = core::ptr::from_mut(context).expose_provenance() + STRIDES_OFFSET;
    // SAFETY: every context starts a room, which ends with them, and nothing has a reference to those.
    unsafe { Slot::new(core::ptr::with_exposed_provenance_mut(address)) }
}

/// Goes on in the program at a slot, with a verifier budget and a stack of its own. Returns
/// only if the slot is empty. A constant slot makes it a direct jump. The context is an argument
/// so that it is stored first.
#[inline(always)]
pub fn tail_call(frame: &mut Frame, _: &mut Context, slot: u64) {
    let programs = core::ptr::from_ref(&PROGRAMS).cast_mut().cast();
    // SAFETY: a map's address stands for the map, and no caller holds anything to be dropped.
    unsafe { bpf_tail_call(frame.as_ptr().cast(), programs, slot as u32) };
}

/// Defines an XDP program that takes multi-buffer frames.
macro_rules! xdp_program {
    ($(#[$doc:meta])* fn $name:ident($frame:ident, $context:ident) $body:block) => {
        $(#[$doc])*
        #[allow(unsafe_code)]
        #[aya_ebpf::macros::xdp(frags)]
        #[inline(always)]
        pub fn $name(xdp: aya_ebpf::programs::XdpContext) -> u32 {
            #[inline(always)]
            fn body(
                $frame: &mut $crate::sys::frame::Frame,
                $context: &mut xdpd_abi::context::Context,
            ) -> u32 $body

            // SAFETY: this is the start of the program, so there is no other frame or context.
            let (mut frame, context) = unsafe {
                ($crate::sys::frame::Frame::new(xdp.ctx), $crate::sys::programs::context())
            };
            body(&mut frame, context)
        }
    };
}

/// Defines `$name(frame, data, numbers...) -> u32`, which calls the global function `$symbol`.
///
/// The verifier checks a global function once, by itself, instead of on every path to it. Its work
/// is then the sum of the features instead of their product. Linux 6.1 checks one even if nothing
/// calls it, so each starts by testing its switch.
macro_rules! global_fn {
    (
        $(#[$doc:meta])*
        $visibility:vis fn $name:ident as $symbol:ident(
            $frame:ident: $borrow:ty, $data:ident: &mut $type:ty $(, $number:ident)*
        ) $body:block
    ) => {
        #[allow(unsafe_code)]
        #[unsafe(no_mangle)]
        #[inline(never)]
        unsafe extern "C" fn $symbol(
            xdp: *mut aya_ebpf::bindings::xdp_md,
            data: *mut $type,
            $($number: u64),*
        ) -> u32 {
            #[inline(always)]
            fn body($frame: $borrow, $data: &mut $type, $($number: u64),*) -> u32 $body

            // SAFETY: the only caller, below, holds both just as the body is given them.
            let (mut frame, data) = unsafe { ($crate::sys::frame::Frame::new(xdp), data.as_mut()) };
            // The compiler passes nothing for an argument that seems unused, and the verifier objects.
            $crate::sys::barriers::keep(xdp as u64);
            data.map_or(0, |data| body(&mut frame, data, $($number),*))
        }

        $(#[$doc])*
        #[allow(unsafe_code)]
        #[inline(always)]
        $visibility fn $name(frame: $borrow, data: &mut $type, $($number: u64),*) -> u32 {
            // SAFETY: the arguments are what the function expects.
            let result = unsafe { $symbol(frame.as_ptr(), data, $($number),*) };
            $crate::sys::barriers::hide_from_compiler(result.into()) as u32
        }
    };
}

pub(crate) use {global_fn, xdp_program};
