//! Spreads hash buckets over CPUs or devices.

use sha2::{Digest, Sha256};

use xdpd_abi::ledger::BUCKETS;

/// Returns each bucket's member, as an index into `keys`. A member's key must never change.
///
/// This is rendezvous hashing with a cap: a bucket goes to the highest-scoring member that is not
/// full. It needs no earlier state, yet adding or removing a member moves little more than that
/// member's share.
pub fn assign(keys: &[u64]) -> impl Iterator<Item = usize> {
    let mut room = vec![BUCKETS.div_ceil(keys.len().max(1)); keys.len()];
    (0..BUCKETS as u64).map(move |bucket| {
        let score = |index: &usize| scramble(keys[*index] ^ scramble(bucket));
        let best = (0..keys.len()).filter(|&index| room[index] > 0).max_by_key(score);
        best.inspect(|&index| room[index] -= 1).unwrap_or(0)
    })
}

/// Returns each bucket's CPU. `cpus` must not be empty.
pub fn assign_cpus(cpus: &[u32]) -> Vec<u32> {
    let keys: Vec<u64> = cpus.iter().map(|cpu| key_of(&cpu.to_string())).collect();
    assign(&keys).map(|index| cpus[index]).collect()
}

/// A 64-bit hash of `text` that is the same in every release.
pub fn key_of(text: &str) -> u64 {
    Sha256::digest(text).iter().take(8).fold(0, |key, &byte| key << 8 | u64::from(byte))
}

fn scramble(mut value: u64) -> u64 {
    for _ in 0..3 {
        value = (value ^ value >> 31).wrapping_add(1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    }
    value
}
