//! The kernel's settings that decide what a SYN cookie can offer.

use std::os::unix::net::UnixDatagram;

use nix::sys::socket::{getsockopt, setsockopt, sockopt};
use xdpd_abi::inspection::CookieOptions;

const MAX_SCALE: u32 = 14;

/// The last number of the sysctl at a path under `/proc/sys`.
pub fn number(path: &str) -> Option<u64> {
    let text = std::fs::read_to_string(format!("/proc/sys/{path}")).ok()?;
    text.split_whitespace().next_back()?.parse().ok()
}

/// Under `tcp_timestamps = 1` the kernel adds a secret to each timestamp, so one from XDP would be
/// misread, and with it the options that it carries.
pub fn cookie_options() -> CookieOptions {
    let tcp = |name| number(&format!("net/ipv4/tcp_{name}")).unwrap_or(0);
    let scale = window_scale().filter(|_| tcp("window_scaling") != 0);
    CookieOptions {
        has_timestamp: (tcp("timestamps") == 2).into(),
        has_sack: (tcp("sack") != 0).into(),
        has_scale: scale.is_some().into(),
        scale: scale.unwrap_or(0),
    }
}

/// What the kernel will work out for itself when the handshake ends.
fn window_scale() -> Option<u8> {
    let space = number("net/ipv4/tcp_rmem")?.max(largest_buffer()?);
    Some(space.checked_ilog2()?.saturating_sub(15).min(MAX_SCALE) as u8)
}

/// `net.core.rmem_max`, which Linux 6.1 shows only in the first network namespace.
fn largest_buffer() -> Option<u64> {
    let socket = UnixDatagram::unbound().ok()?;
    setsockopt(&socket, sockopt::RcvBuf, &(i32::MAX as usize)).ok()?;
    // The kernel doubles it for its own overhead.
    getsockopt(&socket, sockopt::RcvBuf).ok().map(|bytes| bytes as u64 / 2)
}
