//! Finds the rate that an overloaded service can take, by watching what it loses.
//!
//! After a loss the limit is cut to just under what was served. It then creeps up again, faster the
//! longer nothing is lost, so the guard sheds no more than the losses call for.

use crate::SECOND;

/// A smaller loss is no reason to cut.
const MIN_LOSS: f64 = 0.015;
/// The limit after a cut, as a share of what the service has served.
const HEADROOM: f64 = 0.96;
/// How long the limit stays after a cut.
const HOLD: u64 = 3 * SECOND;
const STEP: u64 = SECOND / 2;
/// The steps of one percent, after which each step doubles.
const SMALL_STEPS: i32 = 12;
/// After this many cuts in a row that have not ended the losses, shedding does not help.
const FUTILE_CUTS: u32 = 4;
/// A loss under this share gets only two cuts. It may be one that the service has at any rate.
const SMALL_LOSS: f64 = 0.08;
const MIN_LIMIT: f64 = 100.0;

/// What a service has done with its packets since the limit last changed.
#[derive(Clone, Copy, Debug)]
pub struct Load {
    /// The packets a second that reached the service.
    pub admitted: f64,
    /// The packets a second that it lost.
    pub lost: f64,
    /// Whether the limit has refused any.
    pub is_limited: bool,
}

#[derive(Clone, Debug)]
pub struct Shedding {
    /// In packets a second.
    pub limit: f64,
    /// No cut goes below this.
    floor: f64,
    /// The most that the service has lately served while it was losing packets.
    capacity: Option<f64>,
    /// A share of losses that shedding has not helped against.
    tolerated: f64,
    cuts: u32,
    limit_before_cuts: f64,
    steps: i32,
    grows_at: u64,
}

impl Shedding {
    /// `served` is a rough figure, as the difference of two large ones. So the limit starts higher,
    /// and the first cut finds the true rate. It stays above `usual`, which the service takes in calm times.
    pub fn new(served: f64, usual: f64, now: u64) -> Self {
        let floor = (1.1 * usual).max(MIN_LIMIT);
        let limit = (1.1 * served).max(floor);
        Self {
            limit,
            floor,
            capacity: None,
            tolerated: 0.0,
            cuts: 0,
            limit_before_cuts: limit,
            steps: 0,
            grows_at: now,
        }
    }

    /// Returns whether the limit has changed.
    pub fn adjust(&mut self, Load { admitted, lost, is_limited }: Load, now: u64) -> bool {
        // While the limit refuses packets, it is a better figure than the samples give. Not so
        // when known clients have used their credit for a burst.
        let is_at_limit = is_limited && (0.8..1.3).contains(&(admitted / self.limit));
        let admitted = if is_at_limit { self.limit } else { admitted };
        let loss = lost / admitted.max(1.0);
        if loss < self.tolerated / 4.0 {
            self.tolerated /= 2.0;
        }
        if loss > 0.95 {
            // The service has stalled, and no limit would help it.
            return false;
        }
        if loss > MIN_LOSS.max(self.tolerated) && (is_limited || loss > SMALL_LOSS) {
            self.cut(admitted - lost, loss, now);
            return true;
        }
        self.cuts = 0;
        let grows = is_limited && now >= self.grows_at;
        if grows {
            self.grow(now);
        }
        grows
    }

    fn cut(&mut self, served: f64, loss: f64, now: u64) {
        if self.cuts == 0 {
            self.limit_before_cuts = self.limit;
        }
        self.cuts += 1;
        (self.steps, self.grows_at) = (0, now + HOLD);
        if self.cuts > if loss < SMALL_LOSS { FUTILE_CUTS / 2 } else { FUTILE_CUTS } {
            (self.limit, self.tolerated, self.cuts) = (self.limit_before_cuts, 1.5 * loss, 0);
            (self.capacity, self.grows_at) = (None, now);
            return;
        }
        // One hiccup of the service must not pass for its capacity.
        let capacity = self.capacity.map_or(served, |before| served.max(0.9 * before));
        self.capacity = Some(capacity);
        let least = self.limit * (1.0 - 2.0 * loss).max(0.7);
        self.limit = (HEADROOM * served.max(least).min(self.limit)).max(self.floor);
        if self.limit < 0.9 * HEADROOM * capacity {
            self.grows_at = now + STEP;
        }
    }

    fn grow(&mut self, now: u64) {
        self.grows_at = now + STEP;
        match self.capacity.map(|capacity| HEADROOM * capacity) {
            None => self.limit *= 1.25,
            Some(safe) if self.limit < 0.98 * safe => self.limit = safe.min(1.25 * self.limit),
            Some(_) => {
                self.steps += 1;
                self.limit *=
                    1.0 + (0.01 * 2.0_f64.powi((self.steps - SMALL_STEPS).max(0))).min(0.5);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs a minute of a flood, and returns the mean rate served and the mean share lost.
    fn run(start: f64, serve: impl Fn(f64, u64) -> f64) -> (f64, f64) {
        let (mut shedding, mut served, mut admitted) = (Shedding::new(start, 0.0, 0), 0.0, 0.0);
        for step in 0..150 {
            let (now, limit) = (step * SECOND * 2 / 5, shedding.limit.min(30_000.0));
            let load = Load {
                admitted: limit,
                lost: limit - serve(limit, now),
                is_limited: limit < 30_000.0,
            };
            if step >= 50 {
                (served, admitted) = (served + limit - load.lost, admitted + limit);
            }
            shedding.adjust(load, now);
        }
        (served / 100.0, 1.0 - served / admitted)
    }

    #[test]
    fn the_limit_finds_the_capacity_from_any_start() {
        for start in [500.0, 3000.0, 4000.0, 9000.0] {
            let (served, loss) = run(start, |limit, _| limit.min(4000.0));
            assert!(served > 3880.0 && loss < 0.005, "{start}: {served} {loss}");
        }
    }

    #[test]
    fn a_service_that_gets_faster_gets_more() {
        let (served, _) =
            run(4000.0, |limit, now| limit.min(if now < 5 * SECOND { 4000.0 } else { 20_000.0 }));
        assert!(served > 18_000.0, "{served}");
    }

    #[test]
    fn losses_that_shedding_does_not_end_stop_the_shedding() {
        assert_eq!(run(24_000.0, |limit, _| 0.8 * limit).0, 24_000.0);
    }
}
