//! The kernel's settings that decide what a SYN cookie can offer.

use std::os::unix::net::UnixDatagram;

use nix::sys::socket::{getsockopt, setsockopt, sockopt};
use xdpd_abi::inspection::CookieOptions;

const MAX_SCALE: u32 = 14;

/// Reads a sysctl such as `net/ipv4/tcp_sack`. If it holds several numbers, returns the last.
pub fn number(path: &str) -> Option<u64> {
    let text = std::fs::read_to_string(format!("/proc/sys/{path}")).ok()?;
    text.split_whitespace().next_back()?.parse().ok()
}

/// Returns the TCP options that a SYN cookie may offer. Timestamps need `tcp_timestamps = 2`: at 1
/// the kernel adds a secret offset, and would misread XDP's timestamp and the options it encodes.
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

/// Predicts the window scale that the kernel will compute when the handshake completes.
fn window_scale() -> Option<u8> {
    let space = number("net/ipv4/tcp_rmem")?.max(max_receive_buffer()?);
    Some(space.checked_ilog2()?.saturating_sub(15).min(MAX_SCALE) as u8)
}

/// Probes `net.core.rmem_max` with a socket, as Linux 6.1 shows it only in the initial namespace.
fn max_receive_buffer() -> Option<u64> {
    let socket = UnixDatagram::unbound().ok()?;
    setsockopt(&socket, sockopt::RcvBuf, &(i32::MAX as usize)).ok()?;
    // The kernel reports twice the size that was set, to allow for its own overhead.
    getsockopt(&socket, sockopt::RcvBuf).ok().map(|bytes| bytes as u64 / 2)
}
