//! Everything that the daemon has been told and must not forget. Cheap to clone.

use std::time::{Duration, Instant, SystemTime};

use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

use xdpd_policy::{Digest, Layers, Time};

#[derive(Clone, Debug, Default)]
pub struct State {
    pub revision: u64,
    pub layers: Layers,
    pub pending: Option<Pending>,
    /// The config that was last rolled back.
    pub rejected: Option<Fingerprint>,
}

/// A change that is undone unless it is confirmed.
#[derive(Clone, Debug)]
pub struct Pending {
    /// What decides, since no step of the wall clock moves it.
    ends: Instant,
    /// The same moment on the wall clock, to show and to store.
    pub deadline: Time,
    /// The whole wait. Absent if the daemon that began it did not store that.
    pub seconds: Option<u32>,
    /// What to go back to. Bans made meanwhile are added to it too.
    pub before: Layers,
}

impl Pending {
    /// Less than this is no step of the wall clock, only the time between two readings.
    const MIN_STEP: Duration = Duration::from_secs(1);

    pub fn begin(seconds: u32, before: Layers) -> Self {
        Self::resume(Time::now().after_seconds(seconds.into()), Some(seconds), before)
    }

    /// However far the wall clock has gone back meanwhile, no more than the whole wait is left.
    pub fn resume(deadline: Time, seconds: Option<u32>, before: Layers) -> Self {
        let max = Duration::from_secs(seconds.unwrap_or(u32::MAX).into());
        let ends = Instant::now() + Time::now().until(deadline).min(max);
        Self { ends, deadline, seconds, before }
    }

    pub fn time_left(&self) -> Duration {
        self.ends.saturating_duration_since(Instant::now())
    }

    /// Moves the deadline along with a wall clock that has stepped. False if there was no need.
    pub fn follow_clock(&mut self) -> bool {
        let deadline = Time::from(SystemTime::now() + self.time_left());
        let has_stepped =
            deadline.until(self.deadline).max(self.deadline.until(deadline)) > Self::MIN_STEP;
        if has_stepped {
            self.deadline = deadline;
        }
        has_stepped
    }
}

/// Stands for a config file, its drop-ins and its lists.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fingerprint {
    text: Digest,
    lists: Digest,
}

impl Fingerprint {
    pub fn of(layers: &Layers) -> Self {
        let of_the_file = layers.sets.values().filter(|set| set.config.is_some());
        let lists = of_the_file.map(|set| set.file.list().digest());
        let texts = layers.file.parts().map(|(_, text)| text);
        Self {
            text: texts.fold(Sha256::new(), Sha256::chain_update).finalize().into(),
            lists: lists.fold(Sha256::new(), Sha256::chain_update).finalize().into(),
        }
    }
}

impl State {
    /// Whether this is the config that was rolled back. If its text was to blame, a list that some
    /// timer has downloaded since does not make it another one.
    pub fn has_rejected(&self, config: &Layers) -> bool {
        self.rejected.is_some_and(|rejected| {
            let (new, running) = (Fingerprint::of(config), Fingerprint::of(&self.layers));
            new.text == rejected.text && (new.text != running.text || new.lists == rejected.lists)
        })
    }

    /// Whether the pending change is one to the file's layer.
    pub fn awaits_confirmed_reload(&self) -> bool {
        let differs =
            |pending: &Pending| Fingerprint::of(&pending.before) != Fingerprint::of(&self.layers);
        self.pending.as_ref().is_some_and(differs)
    }

    /// Goes back to before the pending change, if there is one.
    pub fn roll_back(&mut self) {
        if self.awaits_confirmed_reload() {
            self.rejected = Some(Fingerprint::of(&self.layers));
        }
        if let Some(pending) = self.pending.take() {
            let undone = std::mem::replace(&mut self.layers, pending.before);
            self.layers.keep_defences_of(&undone);
        }
    }

    /// Until the next entry ends.
    pub fn time_to_entry_deadline(&self) -> Option<Duration> {
        self.layers.next_entry_deadline().map(|deadline| Time::now().until(deadline))
    }

    /// Until the next rule or wait for confirmation ends.
    pub fn time_to_policy_deadline(&self) -> Option<Duration> {
        let expiry = self.layers.next_rule_deadline().map(|deadline| Time::now().until(deadline));
        expiry.into_iter().chain(self.pending.as_ref().map(Pending::time_left)).min()
    }

    /// Ends whatever is due.
    pub fn expire(&mut self, now: Time) {
        if self.pending.as_ref().is_some_and(|pending| pending.time_left().is_zero()) {
            self.roll_back();
        }
        self.layers.expire(now);
    }
}
