//! Keeps taken jumps, which are slow, off the hot path.

/// Compares two numbers, and moves the code for a true result out of line. With only `cold_path`,
/// the compiler leaves that code in line, so the common case has to jump over it. If the rare code
/// ends with a test, call `keep` after the test, or the code stays joined to what follows.
macro_rules! unlikely {
    (@ $operator:literal, $value:expr, $($other:tt)+) => {
        'test: {
            let value: u64 = $value;
            #[allow(unsafe_code, unused_unsafe)]
            // SAFETY: the instruction changes nothing, and jumps to the label or falls through.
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
