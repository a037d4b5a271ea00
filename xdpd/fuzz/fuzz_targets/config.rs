//! No config file may crash the daemon. The files under deploy/ make good seeds.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Err(message) = xdpd::check_text(bytes) {
        assert!(!message.is_empty() && !message.contains('\n'), "{message:?}");
    }
});
