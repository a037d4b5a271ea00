//! The state that the daemon stores and must not lose. Cheap to clone.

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
    /// The real deadline, on the monotonic clock, so that setting the wall clock does not move it.
    ends: Instant,
    /// The same moment on the wall clock, to show and to store.
    pub deadline: Time,
    /// The full length of the wait. `None` if the daemon that began it did not store that.
    pub seconds: Option<u32>,
    /// The layers to roll back to. Bans made during the wait are added to these too.
    pub before: Layers,
}

impl Pending {
    /// A smaller difference is only the time between two clock readings, not a jump.
    const MIN_STEP: Duration = Duration::from_secs(1);

    pub fn begin(seconds: u32, before: Layers) -> Self {
        Self::resume(Time::now().after_seconds(seconds.into()), Some(seconds), before)
    }

    /// Continues a stored wait. Even if the wall clock was set back, at most `seconds` are left.
    pub fn resume(deadline: Time, seconds: Option<u32>, before: Layers) -> Self {
        let max = Duration::from_secs(seconds.unwrap_or(u32::MAX).into());
        let ends = Instant::now() + Time::now().until(deadline).min(max);
        Self { ends, deadline, seconds, before }
    }

    pub fn time_left(&self) -> Duration {
        self.ends.saturating_duration_since(Instant::now())
    }

    /// Moves `deadline` after the wall clock has jumped. Returns whether it did.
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

/// A hash of a config file with its drop-ins, and a hash of its lists.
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
    /// Returns whether `config` is the one that was rolled back. List files count only if that
    /// reload changed nothing else, so that updating a list does not let a bad config back in.
    pub fn has_rejected(&self, config: &Layers) -> bool {
        self.rejected.is_some_and(|rejected| {
            let (new, running) = (Fingerprint::of(config), Fingerprint::of(&self.layers));
            new.text == rejected.text && (new.text != running.text || new.lists == rejected.lists)
        })
    }

    /// Returns whether the pending change is a reload of the config file or its lists.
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

    pub fn time_to_entry_deadline(&self) -> Option<Duration> {
        self.layers.next_entry_deadline().map(|deadline| Time::now().until(deadline))
    }

    /// Returns the time until the next rule expires or the wait for confirmation ends.
    pub fn time_to_policy_deadline(&self) -> Option<Duration> {
        let expiry = self.layers.next_rule_deadline().map(|deadline| Time::now().until(deadline));
        expiry.into_iter().chain(self.pending.as_ref().map(Pending::time_left)).min()
    }

    /// Removes what has expired, and rolls back a change that was not confirmed in time.
    pub fn expire(&mut self, now: Time) {
        if self.pending.as_ref().is_some_and(|pending| pending.time_left().is_zero()) {
            self.roll_back();
        }
        self.layers.expire(now);
    }
}
