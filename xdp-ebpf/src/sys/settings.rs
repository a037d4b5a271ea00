//! Reads the constants that the loader writes into the instructions.

/// Emits an instruction whose constant is the word of [`xdpd_abi::settings::Settings`] at a byte
/// offset, and adds it to the object's list of patch sites.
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

/// The byte offset of a path of fields in the settings, plus so many words.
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

/// Whether a setting is not zero. Code behind a switch that is off is not in the loaded program.
macro_rules! on {
    ($($path:tt)+) => {
        $crate::sys::settings::setting!($($path)+) != 0
    };
}

/// The same, and tells the compiler to save its registers for the code that runs without it.
macro_rules! rarely {
    ($($path:tt)+) => {
        $crate::sys::settings::on!($($path)+) && {
            core::hint::cold_path();
            true
        }
    };
}

/// The address of the only value of the map whose descriptor is the setting at a byte offset.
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
