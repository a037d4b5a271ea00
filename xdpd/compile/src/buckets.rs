//! Spreads hash buckets over CPUs or devices.

use sha2::{Digest, Sha256};

use xdpd_abi::ledger::BUCKETS;

/// For each bucket, the index of its member. A member is known by a key that never changes.
///
/// Each bucket goes to the member that scores highest for it, of those that have room. That needs
/// no memory of an earlier assignment, and yet one member coming or going moves little more than
/// its own share.
pub fn assign(keys: &[u64]) -> impl Iterator<Item = usize> {
    let mut room = vec![BUCKETS.div_ceil(keys.len().max(1)); keys.len()];
    (0..BUCKETS as u64).map(move |bucket| {
        let score = |index: &usize| scramble(keys[*index] ^ scramble(bucket));
        let best = (0..keys.len()).filter(|&index| room[index] > 0).max_by_key(score);
        best.inspect(|&index| room[index] -= 1).unwrap_or(0)
    })
}

/// For each bucket, its CPU. There must be one.
pub fn assign_cpus(cpus: &[u32]) -> Vec<u32> {
    let keys: Vec<u64> = cpus.iter().map(|cpu| key_of(&cpu.to_string())).collect();
    assign(&keys).map(|index| cpus[index]).collect()
}

/// A number that stands for some text, the same in every release.
pub fn key_of(text: &str) -> u64 {
    Sha256::digest(text).iter().take(8).fold(0, |key, &byte| key << 8 | u64::from(byte))
}

fn scramble(mut value: u64) -> u64 {
    for _ in 0..3 {
        value = (value ^ value >> 31).wrapping_add(1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    }
    value
}
