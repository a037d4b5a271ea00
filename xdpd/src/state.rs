//! Everything that the daemon has been told and must not forget. Cheap to clone.

use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

use crate::policy::{Digest, Layers, Time};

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
    pub deadline: Time,
    /// What to go back to. Bans made meanwhile are added to it too.
    pub before: Layers,
}

/// Stands for a config file and its lists.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fingerprint {
    text: Digest,
    lists: Digest,
}

impl Fingerprint {
    pub fn of(layers: &Layers) -> Self {
        let of_the_file = layers.sets.values().filter(|set| set.config.is_some());
        let lists = of_the_file.map(|set| set.file.list().digest());
        Self {
            text: Sha256::digest(&*layers.file.text).into(),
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
            self.layers = pending.before;
        }
    }

    pub fn next_deadline(&self) -> Option<Time> {
        let confirmation = self.pending.as_ref().map(|pending| pending.deadline);
        self.layers.next_deadline().into_iter().chain(confirmation).min()
    }

    /// Ends whatever is due.
    pub fn expire(&mut self, now: Time) {
        if self.pending.as_ref().is_some_and(|pending| pending.deadline <= now) {
            self.roll_back();
        }
        self.layers.expire(now);
    }
}
