//! Reads the constants that the loader writes into the instructions.

/// Emits an instruction, and lists it as a patch site. The loader replaces its immediate with the
/// word at a byte offset in [`xdpd_abi::settings::Settings`].
macro_rules! patched {
    ($instruction:literal, $offset:expr, $($operands:tt)+) => {
        core::arch::asm!(
            concat!("2: ", $instruction),
            ".pushsection .xdpd.sites, \"\"",
            ".quad 2b, {word}",
            ".popsection",
            word = const $offset / 4,
            $($operands)+
        )
    };
}

/// The byte offset of a setting, such as `uses.sets[1]`. An index counts 32-bit words.
macro_rules! offset {
    ($($field:ident).+ $([$index:expr])?) => {
        (core::mem::offset_of!(xdpd_abi::settings::Settings, $($field).+) $(+ 4 * ($index))?)
    };
}

macro_rules! setting {
    ($($path:tt)+) => {{
        let value: u64;
        #[allow(unsafe_code, unused_unsafe)]
        // SAFETY: the instruction moves a constant into its output and does nothing else.
        unsafe {
            $crate::sys::settings::patched!(
                "{value} = 0",
                $crate::sys::settings::offset!($($path)+),
                value = out(reg) value,
                options(nomem, nostack),
            );
        }
        value
    }};
}

/// Whether a setting is not zero. The verifier removes the code behind a setting that is zero.
macro_rules! on {
    ($($path:tt)+) => {
        $crate::sys::settings::setting!($($path)+) != 0
    };
}

/// Like `on!`, but marks the branch as cold, so that the other path gets the registers.
macro_rules! rarely {
    ($($path:tt)+) => {
        $crate::sys::settings::on!($($path)+) && {
            core::hint::cold_path();
            true
        }
    };
}

/// The address of an array map's only value. `SETTING` is the offset of the map's descriptor.
#[inline(always)]
pub fn map_address<const SETTING: usize>() -> *mut u8 {
    let address;
    // SAFETY: the instruction moves a constant into its output and does nothing else.
    unsafe {
        patched!("{address} = 0 ll", SETTING, address = out(reg) address, options(nomem, nostack));
    }
    address
}

/// `value` AND the setting at a byte offset.
#[inline(always)]
pub fn masked<const SETTING: usize>(mut value: u64) -> usize {
    // SAFETY: the instruction changes only its output.
    unsafe {
        patched!("{value} &= 0", SETTING, value = inout(reg) value, options(nomem, nostack));
    }
    value as usize
}

pub(crate) use {offset, on, patched, rarely, setting};
