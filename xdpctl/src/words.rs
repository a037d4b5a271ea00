//! Names and wording that several commands share.

use xdpd_abi::outcomes::Verdict;

pub const ACTIONS: [&str; 6] = Verdict::WORDS;

/// "1 frame", "2 frames".
pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// An error number in the words of someone who has to fix it.
pub fn errno_meaning(errno: &str) -> &'static str {
    match errno {
        "ENETDOWN" => "the egress device is down",
        "EOPNOTSUPP" => "the egress cannot take XDP frames",
        "ENXIO" => "the far end is not ready for XDP frames",
        "EMSGSIZE" => "the frame is over the egress MTU",
        "EOVERFLOW" => "the frame has no headroom",
        "ENOSPC" | "ENOBUFS" | "EBUSY" => "a ring is full",
        "ENOMEM" => "out of buffers",
        "EINVAL" => "the target is on another device or queue",
        "ENOENT" => "the target has gone",
        _ => "",
    }
}
