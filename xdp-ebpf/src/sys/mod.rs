//! All the unsafe code, behind safe functions. The verifier checks each of them again at load.

#![allow(unsafe_code)]

pub mod barriers;
pub mod buffer;
pub mod frame;
pub mod jumps;
pub mod kernel;
pub mod maps;
pub mod masks;
pub mod programs;
pub mod settings;
pub mod slot;
pub mod sockets;
pub mod tables;

// Reading the kernel's structures takes a licence that is compatible with the GPL.
#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

/// The verifier refuses this loop, so a program that could panic does not load.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    loop {}
}
