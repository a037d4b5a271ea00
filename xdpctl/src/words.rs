//! Names and wording that several commands share.

use xdpd_abi::outcomes::Verdict;
use xdpd_proto::v1::Volume;

pub const ACTIONS: [&str; 6] = Verdict::WORDS;

/// "1 frame", "2 frames".
pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Explains an error number to someone who has to fix it.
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

/// Rounds a rate, but never a positive one to zero.
pub fn whole(amount: f64) -> u64 {
    if amount > 0.0 { (amount.round() as u64).max(1) } else { 0 }
}

/// Writes an amount as three digits and an SI prefix, such as `1.25M`.
pub fn abbreviate(mut amount: f64) -> String {
    if amount < 999.5 {
        return whole(amount).to_string();
    }
    for prefix in ['k', 'M', 'G', 'T', 'P'] {
        amount /= 1000.0;
        if amount < 999.5 {
            let decimals = usize::from(amount < 9.995) + usize::from(amount < 99.95);
            return format!("{amount:.decimals$}{prefix}");
        }
    }
    format!("{:.1}E", amount / 1000.0)
}

/// Returns the passed packets and bits, and then the dropped packets and bits.
pub fn packets_and_bits(volume: Volume) -> [u64; 4] {
    let Volume { passed_packets, passed_bytes, dropped_packets, dropped_bytes } = volume;
    [passed_packets, 8 * passed_bytes, dropped_packets, 8 * dropped_bytes]
}
