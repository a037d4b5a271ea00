//! Sends floods at a set rate, and forges a new source for each packet.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread::sleep;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::addresses::Family;
use super::floods::{FORGER_MAC, Flood};
use crate::frame::{ICMPV6, TCP, UDP, checksum};
use crate::traffic::Wire;

/// The most frames that are sent at once.
const MAX_BURST: u64 = 32;
/// This is not 1,000, or each burst would come just before or just after the crowd's timer ticks.
const BURSTS_PER_SECOND: u64 = 770;
/// How much lost time the sender makes up for.
const MAX_CATCH_UP: Duration = Duration::from_millis(10);
/// Every flood ends after this time, even if its test hangs.
const MAX_FLOOD: Duration = Duration::from_secs(600);

/// One stretch of an attack. Several waves in turn make pulses, ramps and changing vectors.
#[derive(Clone, Copy)]
pub struct Wave<'a> {
    flood: &'a Flood,
    rate: u64,
    time: Duration,
    repeat_after: Option<Duration>,
}

impl Flood {
    /// Returns a wave of `rate` packets a second. A rate of zero is a pause.
    pub fn at(&self, rate: u64) -> Wave<'_> {
        Wave { flood: self, rate, time: MAX_FLOOD, repeat_after: None }
    }
}

impl Wave<'_> {
    pub fn lasting(self, time: Duration) -> Self {
        Self { time, ..self }
    }

    /// Sends each packet again after `delay`, like a client's second try. The rate includes these.
    pub fn twice(self, delay: Duration) -> Self {
        Self { repeat_after: Some(delay), ..self }
    }
}

/// Sends the waves in turn, over and over, until `is_over`. Counts the packets in `sent`.
pub(super) fn send(wire: &Wire, waves: &[Wave], sent: &AtomicU64, is_over: &AtomicBool) {
    let (start, random) = (Instant::now(), &mut Rng::new());
    let goes_on = || !is_over.load(SeqCst) && start.elapsed() < MAX_FLOOD;
    for wave in waves.iter().cycle().take_while(|_| goes_on()) {
        let (mut frames, mut due) = (wave.flood.0.iter().cycle(), Instant::now());
        let (end, size) = (due + wave.time, (wave.rate / BURSTS_PER_SECOND).clamp(1, MAX_BURST));
        let mut repeats = VecDeque::<(Instant, Vec<Vec<u8>>)>::new();
        while goes_on() && Instant::now() < end {
            if wave.rate == 0 {
                sleep(Duration::from_millis(2));
                continue;
            }
            let repeat = repeats.pop_front_if(|(time, _)| *time <= Instant::now());
            let burst = repeat.map(|(_, burst)| burst).unwrap_or_else(|| {
                let next = frames.by_ref().take(size as usize);
                let burst: Vec<_> = next.map(|frame| with_new_source(frame, random)).collect();
                let again = wave.repeat_after.map(|delay| (Instant::now() + delay, burst.clone()));
                repeats.extend(again);
                burst
            });
            wire.send(&burst);
            sent.fetch_add(size, SeqCst);
            due = due.max(Instant::now() - MAX_CATCH_UP)
                + Duration::from_secs_f64(size as f64 / wave.rate as f64);
            sleep(due.saturating_duration_since(Instant::now()));
        }
    }
}

/// Copies a frame. A forger's frame gets a new source, and checksums that fit it.
fn with_new_source(frame: &[u8], random: &mut Rng) -> Vec<u8> {
    let mut copy = frame.to_vec();
    if frame[6..12] != FORGER_MAC {
        return copy;
    }
    let family = if frame[14] >> 4 == 4 { Family::V4 } else { Family::V6 };
    let (source, proto, transport) = match family.forged_address(random) {
        IpAddr::V4(address) => {
            copy[26..30].copy_from_slice(&address.octets());
            update_checksum(&mut copy[24..26], &frame[26..30], &address.octets());
            if u16::from_be_bytes([frame[20], frame[21]]) & 0x1FFF != 0 {
                // A later fragment has no transport header.
                return copy;
            }
            (26..30, frame[23], 14 + 4 * usize::from(frame[14] & 15))
        }
        IpAddr::V6(address) => {
            copy[22..38].copy_from_slice(&address.octets());
            (22..38, frame[20], 54)
        }
    };
    let (headers, segment) = copy.split_at_mut(transport);
    let field = match proto {
        TCP => &mut segment[16..18],
        // In UDP, zero means that there is no checksum.
        UDP if segment[6..8] != [0, 0] => &mut segment[6..8],
        ICMPV6 => &mut segment[2..4],
        _ => return copy,
    };
    update_checksum(field, &frame[source.clone()], &headers[source]);
    if proto == UDP && field == [0, 0] {
        field.fill(0xFF);
    }
    copy
}

/// Adjusts a checksum field for bytes that changed from `old` to `new`, as in RFC 1624.
fn update_checksum(field: &mut [u8], old: &[u8], new: &[u8]) {
    let ([old_high, old_low], [new_high, new_low]) = (checksum(old), checksum(new));
    let sum = checksum(&[!field[0], !field[1], old_high, old_low, !new_high, !new_low]);
    field.copy_from_slice(&sum);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::frame::Packet;

    #[test]
    fn a_new_source_gives_the_frame_that_would_be_built_for_it() {
        let random = &mut Rng::with_seed(1);
        let kinds = [("11.0.0.1", UDP), ("11.0.0.1", TCP), ("3fff::1", UDP), ("3fff::1", TCP)];
        for (src, proto) in kinds.repeat(1000) {
            let packet = Packet { src_mac: FORGER_MAC, proto, ..Packet::default().from(src) };
            let frame = with_new_source(&packet.bytes(), random);
            let src = match packet.src {
                IpAddr::V4(_) => <[u8; 4]>::try_from(&frame[26..30]).unwrap().into(),
                IpAddr::V6(_) => <[u8; 16]>::try_from(&frame[22..38]).unwrap().into(),
            };
            assert_ne!(src, packet.src);
            assert_eq!(frame, Packet { src, ..packet }.bytes());
        }
    }
}
