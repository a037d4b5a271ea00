//! Measures a flood and a crowd with the guard on, and then with it off.

use std::fmt;
use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::Value;

use super::crowd::{Crowd, Turnout};
use super::sender::Wave;
use super::trial::Victim;

/// The time that the guard has to stop a flood.
pub const REACTION: Duration = Duration::from_secs(1);
/// Overload takes a second of losses to show, and the guard then has to find how much to shed.
pub const OVERLOAD_REACTION: Duration = Duration::from_millis(2500);
const GUARDED_TIME: Duration = Duration::from_millis(1500);
const UNGUARDED_TIME: Duration = Duration::from_millis(500);

/// What happened to a flood and to a crowd over some time.
#[derive(Clone, Copy, Debug)]
pub struct Phase {
    /// The flood's packets a second.
    pub rate: f64,
    /// The percentage of the flood that did not reach the stack.
    pub stopped: f64,
    pub turnout: Turnout,
}

impl fmt::Display for Phase {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { rate, stopped, turnout } = self;
        write!(out, "  flood: {stopped:.2}% of {rate:.0} packets a second stopped\n{turnout}")
    }
}

pub struct Comparison {
    /// The visits that began while the guard still had time to react.
    pub onset: Turnout,
    pub guarded: Phase,
    pub unguarded: Phase,
    /// The attacks in `guard log`, before the guard was turned off.
    pub attacks: Vec<Value>,
    /// The text of `guard status` and `guard log` at that time.
    pub account: String,
}

impl fmt::Display for Comparison {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { onset, guarded, unguarded, .. } = self;
        write!(out, "At the onset:\n{onset}\nGuard on:\n{guarded}\nGuard off:\n{unguarded}")
    }
}

impl Victim {
    /// Watches the running flood and the crowd for `time`.
    pub fn measure(&self, crowd: &Crowd, time: Duration) -> Phase {
        let (before, start) = (self.flood_counts(), Instant::now());
        sleep(time);
        let (after, end) = (self.flood_counts(), Instant::now());
        let (arrived, sent) = ((after.0 - before.0) as f64, (after.1 - before.1) as f64);
        Phase {
            rate: sent / (end - start).as_secs_f64(),
            stopped: 100.0 * (1.0 - (arrived / sent).clamp(0.0, 1.0)),
            turnout: crowd.turnout(start..end),
        }
    }

    /// Starts the waves, gives the guard `reaction`, and measures. Then turns the guard off, and
    /// measures the same flood and the same crowd again. The guard stays off.
    pub fn compare(&self, crowd: &Crowd, waves: &[Wave], reaction: Duration) -> Comparison {
        self.during_waves(waves, || self.compare_from_now(crowd, reaction))
    }

    /// Like [`Self::compare`], for a flood that is running already.
    pub fn compare_from_now(&self, crowd: &Crowd, reaction: Duration) -> Comparison {
        let start = Instant::now();
        sleep(reaction);
        let guarded = self.measure(crowd, GUARDED_TIME);
        let onset = crowd.turnout(start..start + reaction);
        let (attacks, account) = (self.attacks(), self.account());
        self.daemon.ctl("guard set --mode off");
        let unguarded = self.measure(crowd, UNGUARDED_TIME);
        Comparison { onset, guarded, unguarded, attacks, account }
    }
}
