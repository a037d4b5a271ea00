//! Proves that a CPU has delivered every packet that was steered to it before now.
//!
//! 1. Those packets have left the receiving CPUs' bulks: each is in the queue, or was dropped.
//! 2. The cpumap thread has dequeued all that the queue had accepted by then. Drops happen at the
//!    tail and prove no progress, so only accepted packets count.
//! 3. The thread has delivered them. Its tracepoint may fire earlier, and GRO may hold packets.
//!
//! Under load, later packets prove each step within milliseconds. On a quiet CPU, grace periods do.

use std::thread::sleep;
use std::time::{Duration, Instant};

use xdpd_abi::ledger::{CPUMAP_BULK, Offers};
use xdpd_dataplane::{Grace, Ledger};

const POLL: Duration = Duration::from_micros(100);
const FLUSH_TIME: Duration = Duration::from_millis(2);
/// After this long with an empty queue, more packets are unlikely to provide the proof.
const QUIET_TIME: Duration = Duration::from_millis(10);
const TIMEOUT: Duration = Duration::from_secs(1);
/// Under steady load, GRO flushes every 64 packets, but only the packets that are a jiffy old.
const GRO_AGE: Duration = Duration::from_micros(1100);
const GRO_PACKETS: u64 = 64 + 2 * CPUMAP_BULK as u64;

pub struct Drain<'a> {
    pub ledger: &'a Ledger,
    pub grace: &'a Grace,
    pub cpu: u32,
}

impl Drain<'_> {
    /// Waits for the proof. Returns `None` if it does not come in time.
    pub fn wait(&self) -> Option<()> {
        self.wait_for_bulks()?;
        // Each other CPU may have queued a bulk ahead of ours without having counted it yet.
        let uncounted = u64::from(CPUMAP_BULK) * self.ledger.possible_cpus.len() as u64;
        if self.wait_for_thread(self.accepted()? + uncounted)? {
            return Some(());
        }
        sleep(GRO_AGE);
        self.wait_for_thread(self.processed()? + GRO_PACKETS).map(drop)
    }

    fn wait_for_bulks(&self) -> Option<()> {
        let (start, before) = (Instant::now(), self.offers()?);
        // The first flush may only have made room for our packet. The second has to include it.
        let is_flushed = |(before, now): (&Offers, &Offers)| {
            before.unflushed == 0
                || now.unflushed == 0
                || now.counts.bulks >= before.counts.bulks + 2
        };
        while !before.iter().zip(&self.offers()?).all(is_flushed) {
            if start.elapsed() > FLUSH_TIME {
                // A NAPI poll flushes its bulks before it ends, and a grace period waits for that.
                return self.grace.wait().ok();
            }
            sleep(POLL);
        }
        Some(())
    }

    /// Returns `false` once the cpumap thread's count reaches `packets`, or `true` once it is idle.
    fn wait_for_thread(&self, packets: u64) -> Option<bool> {
        let start = Instant::now();
        let mut last = (self.processed()?, start);
        while start.elapsed() < TIMEOUT {
            let processed = self.processed()?;
            if processed >= packets {
                return Some(false);
            }
            if processed != last.0 {
                last = (processed, Instant::now());
            } else if last.1.elapsed() > QUIET_TIME && processed == self.accepted()? {
                // The first grace period lets the last batch finish. The second lets a packet that
                // arrived meanwhile, and so kept GRO from being flushed, show in the count.
                self.grace.wait().and_then(|()| self.grace.wait()).ok()?;
                if processed == self.accepted()? {
                    return Some(true);
                }
            }
            sleep(POLL);
        }
        None
    }

    fn offers(&self) -> Option<Vec<Offers>> {
        self.ledger.offers.get_all(self.cpu).ok()
    }

    fn accepted(&self) -> Option<u64> {
        Some(self.offers()?.iter().map(|offers| offers.counts.accepted).sum())
    }

    fn processed(&self) -> Option<u64> {
        let position = self.ledger.possible_cpus.iter().position(|&cpu| cpu == self.cpu)?;
        Some(self.ledger.threads.get_all(0).ok()?.get(position)?.processed)
    }
}
