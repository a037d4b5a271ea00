//! Decides which CPUs an adaptive pool uses, and which buckets should move. Does no IO.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

/// Buckets start to move when a CPU has `START` times its fair load, and stop below `STOP`. The gap
/// prevents flapping, as does the gap between the rates that wake a CPU and rest it.
const START: f64 = 1.12;
const STOP: f64 = 1.03;
/// A CPU is rested if the others would stay under this share of the wake rate for `REST_ROUNDS`.
const REST_SHARE: f64 = 0.25;
const REST_ROUNDS: u32 = 25;
/// A CPU whose queue overflows has less time than the others, so its weight falls, down to this.
const MIN_WEIGHT: f64 = 0.8;
/// Below this many packets a second, a bucket counts as unused.
const UNUSED: f64 = 0.05;

#[derive(Clone, Copy, Default)]
pub struct Bucket {
    pub cpu: u32,
    /// Packets per second.
    pub rate: f64,
}

#[derive(Default)]
pub struct Plan {
    pub buckets: Vec<Bucket>,
    /// The CPUs in use, each with its weight.
    active: BTreeMap<u32, f64>,
    idle_rounds: u32,
    is_moving: bool,
}

impl Plan {
    pub fn loads(&self) -> BTreeMap<u32, f64> {
        let mut loads: BTreeMap<u32, f64> = self.active.keys().map(|&cpu| (cpu, 0.0)).collect();
        self.buckets.iter().for_each(|bucket| *loads.entry(bucket.cpu).or_default() += bucket.rate);
        loads
    }

    /// Adds CPUs under load, and rests them when idle. Called once a round.
    pub fn scale(&mut self, cpus: &[u32], wake_rate: f64, overflowing: &BTreeSet<u32>) {
        let loads = self.loads();
        self.active.retain(|cpu, _| cpus.contains(cpu));
        if self.active.is_empty() {
            self.active =
                cpus.iter().filter(|cpu| loads.contains_key(cpu)).map(|&cpu| (cpu, 1.0)).collect();
        }
        for (cpu, weight) in &mut self.active {
            let change = if overflowing.contains(cpu) { -0.05 } else { 0.002 };
            *weight = (*weight + change).clamp(MIN_WEIGHT, 1.0);
        }
        let (total, count) = (loads.values().sum::<f64>(), self.active.len());
        let overflows = self.active.keys().any(|cpu| overflowing.contains(cpu));
        let needed =
            ((total / wake_rate.max(0.001)).ceil() as usize).max(count + usize::from(overflows));
        let spare = cpus.iter().filter(|cpu| !self.active.contains_key(cpu)).take(needed - count);
        self.active.extend(spare.map(|&cpu| (cpu, 1.0)).collect_vec());

        let is_idle = !overflows && total < count.saturating_sub(1) as f64 * wake_rate * REST_SHARE;
        self.idle_rounds = if is_idle { self.idle_rounds + 1 } else { 0 };
        if self.idle_rounds >= REST_ROUNDS {
            self.idle_rounds = 0;
            self.active.pop_last();
        }
    }

    /// Returns the CPUs that should give buckets away, the most overloaded first.
    pub fn donors(&mut self) -> Vec<u32> {
        let total: f64 = self.buckets.iter().map(|bucket| bucket.rate).sum();
        let fair = total / self.active.values().sum::<f64>();
        let threshold = if self.is_moving { STOP } else { START };
        let load = |(cpu, load): (u32, f64)| {
            (cpu, self.active.get(&cpu).map_or(f64::MAX, |weight| load / weight))
        };
        let loads = self.loads().into_iter().map(load).sorted_by(|a, b| b.1.total_cmp(&a.1));
        // Allow for noise: at low rates, loads differ by about their square root by chance alone.
        let over = loads.filter(|&(_, load)| load > fair * threshold + 3.0 * fair.sqrt());
        let over = over.map(|(cpu, _)| cpu).collect_vec();
        self.is_moving = !over.is_empty();
        let fair_count = self.buckets.len() as f64 / self.active.len() as f64;
        let is_crowded = |&(_, count): &(_, i32)| count as f64 > fair_count * START;
        let crowded = self.counts().into_iter().filter(is_crowded);
        let candidates = over.into_iter().chain(crowded.map(|(cpu, _)| cpu)).unique();
        candidates.filter(|&cpu| !self.moves(cpu, |_| true).is_empty()).collect()
    }

    /// Returns a new CPU for some of the donor's buckets. A bucket that is too busy to move stays,
    /// and the donor's other buckets move instead.
    pub fn moves(&self, donor: u32, can_move: impl Fn(usize) -> bool) -> Vec<(usize, u32)> {
        let (mut loads, mut counts) = (self.loads(), self.counts());
        let is_leaving = !self.active.contains_key(&donor);
        let weight = |cpu: u32| self.active.get(&cpu).copied().unwrap_or(1.0);
        let buckets = self.buckets.iter().enumerate();
        let own = buckets.filter(|(index, bucket)| bucket.cpu == donor && can_move(*index));
        let mut moves = Vec::new();
        for (index, bucket) in own.sorted_by(|a, b| b.1.rate.total_cmp(&a.1.rate)) {
            let others = self.active.keys().copied().filter(|&cpu| cpu != donor);
            let to = if bucket.rate < UNUSED {
                // New flows land in unused buckets, so give each CPU an equal number of those.
                let emptiest = others.min_by_key(|cpu| counts[cpu]);
                emptiest.filter(|to| is_leaving || counts[&donor] > counts[to] + 1)
            } else {
                let load = |cpu: u32| loads[&cpu] / weight(cpu);
                let helps =
                    |&to: &u32| self.is_moving && load(to) + 1.5 * bucket.rate < load(donor) - 0.01;
                let least_loaded = others.min_by(|&a, &b| load(a).total_cmp(&load(b)));
                least_loaded.filter(|to| is_leaving || helps(to))
            };
            let Some(to) = to else { continue };
            for (cpu, sign) in [(donor, -1), (to, 1)] {
                *loads.entry(cpu).or_default() += f64::from(sign) * bucket.rate;
                *counts.entry(cpu).or_default() += sign;
            }
            moves.push((index, to));
        }
        moves
    }

    fn counts(&self) -> BTreeMap<u32, i32> {
        let mut counts: BTreeMap<u32, i32> = self.active.keys().map(|&cpu| (cpu, 0)).collect();
        self.buckets.iter().for_each(|bucket| *counts.entry(bucket.cpu).or_default() += 1);
        counts
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plan(buckets: impl IntoIterator<Item = (u32, f64)>) -> Plan {
        let buckets = buckets.into_iter().map(|(cpu, rate)| Bucket { cpu, rate }).collect();
        Plan { buckets, ..Plan::default() }
    }

    /// Returns how many buckets moved.
    fn round(plan: &mut Plan, cpus: &[u32], can_move: impl Fn(usize) -> bool) -> usize {
        plan.scale(cpus, 1000.0, &BTreeSet::new());
        let moves = plan.donors().into_iter().map(|donor| {
            let moves = plan.moves(donor, &can_move);
            moves.iter().for_each(|&(index, to)| plan.buckets[index].cpu = to);
            moves.len()
        });
        moves.sum()
    }

    #[test]
    fn a_busy_bucket_stays_and_its_neighbours_move() {
        let mut plan =
            plan([(0, 40_000.0)].into_iter().chain([(0, 500.0); 100]).chain([(1, 100.0); 100]));
        round(&mut plan, &[0, 1], |index| index != 0);
        assert_eq!(plan.buckets[0].cpu, 0);
        assert!((plan.loads()[&0] - 50_000.0).abs() <= 500.0, "{:?}", plan.loads());
        assert_eq!((0..100).map(|_| round(&mut plan, &[0, 1], |_| true)).sum::<usize>(), 0);
    }

    #[test]
    fn cpus_rest_when_idle_and_wake_under_load() {
        let cpus = [2, 5, 9];
        let mut plan = plan((0..300).map(|index| (cpus[index % 3], 0.1)));
        for _ in 0..2 * REST_ROUNDS {
            round(&mut plan, &cpus, |_| true);
        }
        assert_eq!(plan.counts(), [(2, 300)].into());

        plan.buckets.iter_mut().for_each(|bucket| bucket.rate = 100.0);
        for _ in 0..3 {
            round(&mut plan, &cpus, |_| true);
        }
        assert!(
            plan.counts().values().all(|count| (97..=103).contains(count)),
            "{:?}",
            plan.counts()
        );
    }

    #[test]
    fn a_load_between_the_two_thresholds_changes_nothing() {
        for used in [1, 2] {
            let mut plan = plan((0..100).map(|index| (index % used, 6.0)));
            assert_eq!((0..200).map(|_| round(&mut plan, &[0, 1], |_| true)).sum::<usize>(), 0);
        }
    }

    #[test]
    fn an_overflowing_queue_brings_in_another_cpu() {
        let mut plan = plan([(0, 5.0); 100]);
        plan.scale(&[0, 1, 2], 1000.0, &[0].into());
        assert_eq!(plan.active.keys().collect_vec(), [&0, &1]);
    }
}
