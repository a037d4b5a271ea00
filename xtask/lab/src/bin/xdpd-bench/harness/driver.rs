//! Times XDP programs on varied frames.
//!
//! A BPF test run repeats a single frame. So the driver program in `xdp-ebpf/baselines/driver.rs`
//! patches the frame each time, and then tail-calls the program under test. It reads the clock once
//! in each *lap* of [`LAP`] frames.

use std::thread;

use aya::Ebpf;
use aya::maps::{Array, PerCpuArray, PerCpuValues, ProgramArray};
use aya::util::nr_cpus;
use xdpd_lab::{Program, pin_to_cpu};

use super::subject::{Subject, Tally, load_baselines, load_program};
use super::sys::Counter;
use crate::inputs::layout::{Cursor, LAP, PAGE, Page};
use crate::inputs::workload::{FEW, Workload};
use crate::results::figure::Figure;
use crate::results::report::isolated;

const ROUNDS: usize = 7;
const MAX_LAPS: u64 = 8192;
/// How many frames have their verdicts checked one by one. The program's counters, if it has any,
/// check all the rest.
const SAMPLE: usize = 4096;

/// A program, and the frames to time it on.
pub type Case<'a> = (&'a Subject, &'a Workload);

/// Times each case on CPU 0, in interleaved rounds. Returns the nanoseconds per packet, less those
/// of an empty program.
pub fn costs<const N: usize>(cases: [Case; N]) -> [Figure; N] {
    let figures = costs_on(&cases, &[&[0]]);
    std::array::from_fn(|index| figures[index][0].clone())
}

/// Like [`costs`], but times each case on each group of CPUs. A group's CPUs run at the same time.
pub fn costs_on(cases: &[Case], groups: &[&[usize]]) -> Vec<Vec<Figure>> {
    let mut runners: Vec<_> = cases.iter().copied().map(Runner::new).collect();
    let mut figures = vec![vec![Figure::default(); groups.len()]; cases.len()];
    for round in 0..ROUNDS {
        // Each round starts with a different program, so that the order favours none.
        for index in (0..cases.len()).map(|index| (index + round) % cases.len()) {
            for (figure, cpus) in figures[index].iter_mut().zip(groups) {
                figure.0.push(runners[index].round(cpus));
            }
        }
    }
    runners.iter().for_each(Runner::check_counters);
    figures
}

/// Returns the cycles and cache misses per packet, less those of an empty program. `None` if the
/// machine has no hardware counters.
pub fn hardware_events(case: Case) -> Option<[Figure; 2]> {
    let open = || Some([Counter::open(Counter::CYCLES)?, Counter::open(Counter::CACHE_MISSES)?]);
    open()?;
    let mut runner = Runner::new(case);
    let frames = MAX_LAPS * LAP / 2;
    let mut count = |empty| {
        runner.select(empty);
        runner.rewind();
        let (driver, template) = (&runner.driver, &runner.workload.template);
        on_cpu(0, || {
            let counters = open().expect("the counters opened before");
            driver.run(template, frames as u32);
            counters.map(|counter| counter.read() as f64 / frames as f64)
        })
    };
    let rounds = [(); 3].map(|()| (count(true), count(false)));
    Some(
        [0, 1].map(|event| rounds.iter().map(|(empty, full)| full[event] - empty[event]).collect()),
    )
}

struct Runner<'a> {
    subject: &'a Subject,
    workload: &'a Workload,
    object: Ebpf,
    driver: Program,
    empty: Program,
    /// The index of the next frame. Each round goes on where the last one stopped.
    position: usize,
    laps: u64,
    /// What the subject's counters must say.
    expected: Tally,
}

impl<'a> Runner<'a> {
    fn new((subject, workload): Case<'a>) -> Self {
        let frames = workload.patches.len();
        assert!(frames.is_power_of_two() && frames >= SAMPLE);
        let mut object =
            load_baselines(&[("PATCHES", frames / PAGE), ("LAPS", MAX_LAPS as usize + 1)]);
        let mut pages = Array::<_, Page>::try_from(object.map_mut("PATCHES").unwrap()).unwrap();
        for (index, page) in workload.patches.as_chunks().0.iter().enumerate() {
            pages.set(index as u32, page, 0).unwrap();
        }
        let suffix = if subject.frags { "_frags" } else { "" };
        let [driver, empty] =
            ["drive", "pass"].map(|name| load_program(&mut object, &format!("{name}{suffix}")));
        let expected = subject.counters.as_ref().map(|read| read()).unwrap_or_default();
        let mut runner =
            Self { subject, workload, object, driver, empty, position: 0, laps: 128, expected };
        runner.check_verdicts();
        // A large table takes longer to settle in the caches after another program has run.
        let nanoseconds = if frames > 2 * FEW { 120e6 } else { 60e6 };
        let cost = runner.time_subject(&[0]).unwrap();
        runner.laps = ((nanoseconds / cost) as u64 / LAP).clamp(128, MAX_LAPS);
        runner
    }

    fn check_verdicts(&mut self) {
        self.select(false);
        self.rewind();
        let (driver, workload) = (&self.driver, self.workload);
        let mut may_trickle = usize::from(self.subject.trickles) * SAMPLE / 100;
        let check = || {
            for (index, &verdict) in workload.verdicts[..SAMPLE].iter().enumerate() {
                let (got, frame, _) = driver.run(&workload.template, 1);
                if got == Program::PASS && may_trickle > 0 {
                    may_trickle -= 1;
                    continue;
                }
                assert_eq!(got, u32::from(verdict), "the verdict on frame {index}: {frame:02x?}");
            }
        };
        on_cpu(0, check);
        self.advance(SAMPLE, 1);
    }

    fn check_counters(&self) {
        if let Some(read) = &self.subject.counters {
            assert_eq!(read(), self.expected, "packets aborted, dropped, passed, sent, redirected");
        }
    }

    /// Times one round. Tries again if other work kept the CPUs from running at the same time.
    fn round(&mut self, cpus: &[usize]) -> f64 {
        let attempt = |_| {
            self.select(true);
            let empty = self.time(cpus, 1024 * cpus.len() as u64)?;
            Some(self.time_subject(cpus)? - empty)
        };
        (0..50).find_map(attempt).expect("the machine is too busy to run on two CPUs at once")
    }

    fn time_subject(&mut self, cpus: &[usize]) -> Option<f64> {
        self.select(false);
        let cost = self.time(cpus, self.laps);
        self.advance((self.laps * LAP + 1) as usize, cpus.len());
        cost
    }

    /// Makes the driver call either the empty program or the subject.
    fn select(&mut self, empty: bool) {
        let map = self.object.map_mut(if self.subject.frags { "SUBJECT_FRAGS" } else { "SUBJECT" });
        let program = if empty { &self.empty } else { &self.subject.program };
        ProgramArray::try_from(map.unwrap()).unwrap().set(0, &program.0, 0).unwrap();
    }

    /// Returns the index of a CPU's first frame. The CPUs start far apart.
    fn start(&self, cpu: usize) -> usize {
        self.position + cpu * self.workload.patches.len() / 2
    }

    fn rewind(&mut self) {
        let mask = self.workload.patches.len() as u64 - 1;
        let cursors = (0..nr_cpus().unwrap()).map(|cpu| [0, self.start(cpu) as u64, mask]);
        let cursors = PerCpuValues::try_from(cursors.collect::<Vec<Cursor>>()).unwrap();
        let mut map = PerCpuArray::try_from(self.object.map_mut("CURSOR").unwrap()).unwrap();
        map.set(0, cursors, 0).unwrap();
    }

    fn advance(&mut self, frames: usize, cpus: usize) {
        let verdicts = &self.workload.verdicts;
        for start in (0..cpus).map(|cpu| self.start(cpu)).collect::<Vec<_>>() {
            for position in start..start + frames {
                self.expected[usize::from(verdicts[position & (verdicts.len() - 1)])] += 1;
            }
        }
        self.position += frames;
    }

    /// Returns the time per frame in the median lap, which a stray interrupt or task does not move.
    /// `None` if the CPUs ran together for too few laps.
    fn time(&mut self, cpus: &[usize], laps: u64) -> Option<f64> {
        self.rewind();
        let (driver, template) = (&self.driver, &self.workload.template);
        thread::scope(|scope| {
            for &cpu in cpus {
                scope.spawn(move || {
                    pin_to_cpu(cpu);
                    assert_ne!(driver.run(template, (laps * LAP + 1) as u32).0, Program::ABORTED);
                });
            }
        });
        let clock = PerCpuArray::<_, u64>::try_from(self.object.map("LAPS").unwrap()).unwrap();
        let times: Vec<_> = (0..=laps as u32).map(|lap| clock.get(&lap, 0).unwrap()).collect();
        // Skip the first half of the laps, which warms the caches.
        let warm = |&cpu: &usize| times[times.len() / 2..].iter().map(|lap| lap[cpu]).collect();
        let costs = shared_laps(&cpus.iter().map(warm).collect::<Vec<_>>());
        (costs.0.len() >= 32).then(|| costs.median())
    }
}

/// Returns the time per frame of each lap during which every CPU was seen to make progress.
fn shared_laps(clocks: &[Vec<u64>]) -> Figure {
    let is_shared = |lap: &&[u64]| {
        clocks.iter().all(|clock| {
            let next = clock.partition_point(|&time| time < lap[0]);
            clock.get(next).is_some_and(|&time| time <= lap[1])
        })
    };
    let laps = clocks.iter().flat_map(|clock| clock.windows(2)).filter(is_shared);
    laps.map(|lap| (lap[1] - lap[0]) as f64 / LAP as f64).collect()
}

pub fn on_cpu<T: Send>(cpu: usize, work: impl FnOnce() -> T + Send) -> T {
    isolated(|| {
        pin_to_cpu(cpu);
        work()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn laps_that_a_cpu_ran_alone_do_not_count() {
        let clocks = [vec![0, 1, 2, 3, 7, 11], vec![4, 8, 12, 13, 14]];
        let clocks = clocks.map(|clock| clock.iter().map(|time| time * LAP).collect());
        assert_eq!(shared_laps(&clocks).0, [4.0; 4]);
        assert_eq!(shared_laps(&clocks[..1]).0.len(), 5);
    }
}
