//! Reads the constants that the loader writes into the instructions.

/// The word of [`xdpd_abi::settings::Settings`] at a path of fields, plus an optional byte offset.
macro_rules! setting {
    ($($field:ident).+ $(, $extra:expr)?) => {{
        let value: u64;
        #[allow(unsafe_code, unused_unsafe)]
        // SAFETY: the instruction moves a constant into its output and does nothing else.
        unsafe {
            core::arch::asm!(
                "{value} = {placeholder}",
                value = out(reg) value,
                placeholder = const xdpd_abi::settings::PLACEHOLDER as usize
                    + (core::mem::offset_of!(xdpd_abi::settings::Settings, $($field).+)
                        $(+ $extra)?) / 4,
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

pub(crate) use {on, setting};
