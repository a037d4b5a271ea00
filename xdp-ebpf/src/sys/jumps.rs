//! Keeps jumps off the way of a common packet.

/// Compares two numbers, and has the code for a true result put out of the way. Even after
/// `cold_path` the compiler leaves it in line, and so makes the common case take a jump. If that code
/// ends with a test, call `keep` after it, or it stays joined to what follows.
macro_rules! unlikely {
    (@ $operator:literal, $value:expr, $($other:tt)+) => {
        'test: {
            let value: u64 = $value;
            #[allow(unsafe_code, unused_unsafe)]
            // SAFETY: the instruction changes nothing, and goes to the label or straight on.
            unsafe {
                core::arch::asm!(
                    concat!("if {} ", $operator, " {} goto {}"),
                    in(reg) value,
                    $($other)+,
                    label {
                        core::hint::cold_path();
                        break 'test true;
                    },
                    options(nomem, nostack),
                );
            }
            false
        }
    };
    ($value:expr, $operator:literal, const $other:expr) => {
        $crate::sys::jumps::unlikely!(@ $operator, $value, const $other)
    };
    ($value:expr, $operator:literal, $other:expr) => {{
        let other: u64 = $other;
        $crate::sys::jumps::unlikely!(@ $operator, $value, in(reg) other)
    }};
}

pub(crate) use unlikely;
