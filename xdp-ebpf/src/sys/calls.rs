//! Functions that the verifier checks once, by themselves, instead of on every path to them.
//!
//! What is rare or long goes into one. That keeps the common path short, and the verifier's work
//! the sum of the features instead of their product. Old kernels check such a function even if
//! nothing calls it, so each starts by testing its switch.

/// Defines `$name(frame, data, numbers...) -> u32`, which calls the global function `$symbol`.
macro_rules! separately {
    (
        $(#[$doc:meta])*
        $visibility:vis fn $name:ident as $symbol:ident($frame:ident, $data:ident: &mut $type:ty $(, $number:ident)*)
        $body:block
    ) => {
        #[allow(unsafe_code)]
        #[unsafe(no_mangle)]
        #[inline(never)]
        unsafe extern "C" fn $symbol(
            context: *mut aya_ebpf::bindings::xdp_md,
            data: *mut $type,
            length: u64,
            $($number: u64),*
        ) -> u32 {
            #[inline(always)]
            fn body(
                $frame: $crate::sys::frame::Frame,
                $data: &mut $type,
                $($number: u64),*
            ) -> u32 $body

            // SAFETY: the only caller, below, passes its own context and an exclusive reference.
            let (frame, data) = unsafe { ($crate::sys::frame::Frame::from_parts(context, length), data.as_mut()) };
            // The compiler passes nothing for an argument that seems unused, and the verifier objects.
            $crate::sys::calls::keep(context as u64);
            $crate::sys::calls::keep(length);
            data.map_or(0, |data| body(frame, data, $($number),*))
        }

        $(#[$doc])*
        #[allow(unsafe_code)]
        #[inline(always)]
        $visibility fn $name(
            frame: $crate::sys::frame::Frame,
            data: &mut $type,
            $($number: u64),*
        ) -> u32 {
            // SAFETY: the arguments are what the function expects.
            let result = unsafe { $symbol(frame.context(), data, frame.length, $($number),*) };
            $crate::sys::calls::unknown(result.into()) as u32
        }
    };
}

pub(crate) use separately;

#[inline(always)]
pub fn keep(value: u64) {
    // SAFETY: it changes nothing. With no instruction at all, the line info would be invalid.
    unsafe { core::arch::asm!("{0} = {0}", in(reg) value, options(nomem, nostack)) };
}

/// Makes the compiler forget what it knows of a value, and so keep the checks that the verifier needs.
#[inline(always)]
pub fn unknown(mut value: u64) -> u64 {
    // SAFETY: as in `keep`.
    unsafe { core::arch::asm!("{0} = {0}", inout(reg) value, options(nomem, nostack)) };
    value
}

/// Reads a value from memory, where the compiler would have kept a copy.
#[inline(always)]
pub fn reload<T: Copy>(value: &T) -> T {
    // SAFETY: it is a reference.
    unsafe { core::ptr::read_volatile(value) }
}

/// Whatever `room` holds, of which the compiler then knows nothing. It saves clearing a value.
#[inline(always)]
pub fn leftover<T: bytemuck::Pod>(room: &mut core::mem::MaybeUninit<T>) -> &mut T {
    // SAFETY: to the compiler, the assembly has written some bytes there, and any make a `T`.
    unsafe {
        core::arch::asm!("{0} = {0}", in(reg) room.as_mut_ptr(), options(nostack));
        room.assume_init_mut()
    }
}
