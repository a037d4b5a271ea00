//! Keeps the adaptive CPU pools balanced, without ever reordering a flow.
//!
//! The balancer reads a hash bucket, proves that the bucket's CPU has delivered all it was sent,
//! and moves the bucket with a compare-and-swap, which fails if a packet came in between.

mod drain;
mod plan;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use itertools::izip;
use xdpd_abi::ledger::BUCKETS;
use xdpd_dataplane::{BucketReading, Grace, Ledger, SteeredPool, sum};
use xdpd_policy::Name;
use xdpd_policy::error::Result;

use crate::engine::{Handle, Snapshot};
use crate::services::supervisor::{Service, on_thread};
use drain::Drain;
use plan::{Bucket, Plan};

const ROUND: Duration = Duration::from_millis(200);
/// The weight of the latest reading in a bucket's moving average rate.
const SMOOTHING: f64 = 0.3;

pub struct Balancer {
    engine: Handle,
    /// Absent unless both cpumap tracepoints are attached. Without them nothing proves that a move
    /// is safe, so the buckets stay where they are.
    grace: Option<Grace>,
}

impl Service for Balancer {
    const NAME: &str = "balancer";

    fn is_wanted(&self, snapshot: &Snapshot) -> bool {
        self.grace.is_some() && snapshot.policy.adaptive_pools().next().is_some()
    }

    async fn run(self: Arc<Self>) -> Result<()> {
        on_thread(self, Self::balance).await
    }
}

impl Balancer {
    pub fn open(engine: &Handle) -> Result<Self> {
        let failures = &engine.snapshot().view.tracepoints;
        let needed = ["xdp_cpumap_enqueue", "xdp_cpumap_kthread"];
        let grace = needed.iter().all(|name| failures[name].is_none()).then(Grace::new);
        Ok(Self { engine: engine.clone(), grace: grace.transpose()? })
    }

    fn balance(&self) -> Result<()> {
        let Some(grace) = &self.grace else { return Ok(()) };
        let ledger = self.engine.snapshot().view.ledger.clone();
        let mut watched = BTreeMap::<Name, Watched>::new();
        while self.is_wanted(&self.engine.snapshot()) {
            let start = Instant::now();
            let pools = ledger.steering.pools.lock().clone();
            watched.retain(|name, old| pools.get(name).is_some_and(|pool| pool.slot == old.slot));
            for (name, pool) in pools.iter().filter(|(_, pool)| !pool.cpus.is_empty()) {
                match watched.get_mut(name) {
                    Some(old) => old.round(&ledger, grace, name, pool, ROUND / pools.len() as u32),
                    None => drop(watched.insert(name.clone(), Watched::new(&ledger, pool))),
                }
            }
            *ledger.steering.rates.lock() =
                watched.iter().map(|(name, pool)| (name.clone(), pool.plan.loads())).collect();
            thread::sleep(ROUND.saturating_sub(start.elapsed()));
        }
        ledger.steering.rates.lock().clear();
        Ok(())
    }
}

struct Watched {
    slot: u32,
    plan: Plan,
    readings: Vec<BucketReading>,
    read_at: Instant,
    drops: BTreeMap<u32, u64>,
}

impl Watched {
    fn new(ledger: &Ledger, pool: &SteeredPool) -> Self {
        let mut plan = Plan::default();
        plan.buckets = vec![Bucket::default(); BUCKETS];
        let (readings, drops) = (ledger.steering.read(pool.slot), drops(ledger, pool));
        Self { slot: pool.slot, plan, readings, read_at: Instant::now(), drops }
    }

    fn round(
        &mut self,
        ledger: &Ledger,
        grace: &Grace,
        name: &Name,
        pool: &SteeredPool,
        time: Duration,
    ) {
        let start = Instant::now();
        let overflowing = self.measure(ledger, pool);
        self.plan.scale(&pool.cpus, pool.wake_rate.into(), &overflowing);

        let mut moved = BTreeSet::new();
        let mut donors = self.plan.donors();
        while let Some(&donor) = donors.first().filter(|_| start.elapsed() < time * 3 / 4) {
            let before = ledger.steering.read(pool.slot);
            let is_drained = Drain { ledger, grace, cpu: donor }.wait().is_some();
            let pools = ledger.steering.pools.lock();
            if pools.get(name) != Some(pool) {
                break;
            }
            let after = ledger.steering.read(pool.slot);
            let is_idle = |index: usize| {
                is_drained
                    && after[index] == before[index]
                    && before[index].cpu() == donor
                    && !moved.contains(&index)
            };
            let moves = self.plan.moves(donor, is_idle);
            for &(index, to) in &moves {
                if ledger.steering.move_if_idle(pool.slot, index, before[index], to) {
                    self.plan.buckets[index].cpu = to;
                    moved.insert(index);
                }
            }
            // Each donor gets one try before any gets a second.
            donors.remove(0);
            if donors.is_empty() && !moves.is_empty() {
                donors = self.plan.donors();
            }
        }
        // A packet that raced with a move sets `unflushed` late, so wait before the next move.
        if !moved.is_empty() {
            let _ = grace.wait();
        }
    }

    /// Updates the rates, and returns the CPUs whose queues have overflowed since last time.
    fn measure(&mut self, ledger: &Ledger, pool: &SteeredPool) -> BTreeSet<u32> {
        let (readings, drops) = (ledger.steering.read(pool.slot), drops(ledger, pool));
        let seconds = self.read_at.elapsed().as_secs_f64().max(0.001);
        for (bucket, now, before) in izip!(&mut self.plan.buckets, &readings, &self.readings) {
            bucket.cpu = now.cpu();
            bucket.rate += SMOOTHING * (now.packets_since(*before) as f64 / seconds - bucket.rate);
        }
        let has_risen = |cpu: &u32| self.drops.get(cpu).is_some_and(|&before| drops[cpu] > before);
        let overflowing = drops.keys().copied().filter(has_risen).collect();
        (self.readings, self.read_at, self.drops) = (readings, Instant::now(), drops);
        overflowing
    }
}

/// Returns, for each CPU, the packets that were dropped or spilled because its queue was full.
fn drops(ledger: &Ledger, pool: &SteeredPool) -> BTreeMap<u32, u64> {
    let dropped = |cpu| ledger.offered_to(cpu).unwrap_or_default().dropped;
    let spilled = |cpu| sum(ledger.congestion.get_all(cpu).unwrap_or_default()).spilled;
    pool.cpus.iter().map(|&cpu| (cpu, dropped(cpu) + spilled(cpu))).collect()
}
