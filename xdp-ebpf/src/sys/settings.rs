//! Reads the constants that the loader writes into the instructions.

/// Stands for the word of [`xdpd_abi::settings::Settings`] at a path of fields, plus a byte offset.
macro_rules! placeholder {
    ($($field:ident).+ $(, $extra:expr)?) => {
        xdpd_abi::settings::PLACEHOLDER as usize
            + (core::mem::offset_of!(xdpd_abi::settings::Settings, $($field).+) $(+ $extra)?) / 4
    };
}

macro_rules! setting {
    ($($path:tt)+) => {{
        let value: u64;
        #[allow(unsafe_code, unused_unsafe)]
        // SAFETY: the instruction moves a constant into its output and does nothing else.
        unsafe {
            core::arch::asm!(
                "{value} = {placeholder}",
                value = out(reg) value,
                placeholder = const $crate::sys::settings::placeholder!($($path)+),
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

pub(crate) use {on, placeholder, rarely, setting};
