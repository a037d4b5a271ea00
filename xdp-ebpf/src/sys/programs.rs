//! Defines programs and global functions, and hands each the frame and the context.

use aya_ebpf::helpers::bpf_get_smp_processor_id;
use xdpd_abi::context::{Context, ContextArea};
use xdpd_abi::sampling::{STRIDES_OFFSET, Strides};

use super::settings::{map_address, masked, offset};
use super::slot::Slot;

/// This CPU's context and sampler strides, which share one [`ContextArea`].
///
/// # Safety
/// A program calls this once. XDP programs do not interrupt each other on a CPU, so the reference
/// is then the only one. The daemon refuses real-time kernels on which they can interrupt.
#[inline(always)]
pub unsafe fn context_area<'a>() -> (&'a mut Context, Slot<Strides>) {
    // SAFETY: passed on to the caller. The map has an area for each CPU number within the mask. The
    // context ends before the strides begin, and any bytes make either.
    unsafe {
        let cpu = masked::<{ offset!(contexts.cpu_mask) }>(bpf_get_smp_processor_id().into());
        let area = map_address::<{ offset!(contexts.map) }>().cast::<ContextArea>().add(cpu);
        (&mut *area.cast(), Slot::new(area.byte_add(STRIDES_OFFSET).cast()))
    }
}

/// Defines an XDP program that takes multi-buffer frames. A third argument gets the strides.
macro_rules! xdp_program {
    ($(#[$doc:meta])* fn $name:ident($frame:ident, $context:ident $(, $strides:ident)?) $body:block) => {
        $(#[$doc])*
        #[allow(unsafe_code)]
        #[aya_ebpf::macros::xdp(frags)]
        #[inline(always)]
        pub fn $name(xdp: aya_ebpf::programs::XdpContext) -> u32 {
            #[inline(always)]
            fn body(
                $frame: &mut $crate::sys::frame::Frame,
                $context: &mut xdpd_abi::context::Context,
                _strides: $crate::sys::slot::Slot<xdpd_abi::sampling::Strides>,
            ) -> u32 {
                $(let $strides = _strides;)?
                $body
            }

            // SAFETY: this is the start of the program, so there is no other frame or context.
            let (mut frame, (context, strides)) = unsafe {
                ($crate::sys::frame::Frame::new(xdp.ctx), $crate::sys::programs::context_area())
            };
            body(&mut frame, context, strides)
        }
    };
}

/// Defines a TC program that gets this CPU's packet buffer, and always lets the next filter run.
macro_rules! egress_program {
    ($(#[$doc:meta])* fn $name:ident($skb:ident, $packet:ident) $body:block) => {
        $(#[$doc])*
        #[allow(unsafe_code)]
        #[aya_ebpf::macros::classifier]
        fn $name(skb: aya_ebpf::programs::TcContext) -> i32 {
            #[inline(always)]
            fn body($skb: &aya_ebpf::programs::TcContext, $packet: &mut xdpd_abi::context::Packet) $body

            // SAFETY: this is the start of the program, so nothing else has taken the packet.
            if let Some(packet) = unsafe { $crate::sys::maps::leaving_packet() } {
                body(&skb, packet);
            }
            aya_ebpf::bindings::TC_ACT_UNSPEC
        }
    };
}

/// Defines `$name(frame, data, numbers...) -> u32`, which calls the global function `$symbol`.
///
/// The verifier checks a global function once, instead of on every path that calls it. Its work is
/// then the sum of the features instead of their product. Linux 6.1 checks a global function even
/// if nothing calls it, so the body of an optional feature's function first tests the feature flag.
///
/// A function that takes only numbers needs no frame, so TC programs can call it too.
macro_rules! global_fn {
    (
        $(#[$doc:meta])*
        $visibility:vis fn $name:ident as $symbol:ident($($number:ident),+) $body:block
    ) => {
        #[allow(unsafe_code)]
        #[unsafe(no_mangle)]
        #[inline(never)]
        extern "C" fn $symbol($($number: u64),+) -> u32 $body

        $(#[$doc])*
        #[inline(always)]
        $visibility fn $name($($number: u64),+) -> u32 {
            $crate::sys::barriers::hide_from_compiler($symbol($($number),+).into()) as u32
        }
    };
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

            // SAFETY: the only caller, below, borrows both in the same way as the body does.
            let (mut frame, data) = unsafe { ($crate::sys::frame::Frame::new(xdp), data.as_mut()) };
            // The compiler would not pass an argument that looks unused, but the verifier needs it.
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

pub(crate) use {egress_program, global_fn, xdp_program};
