//! Reports attacks: to the log, to the store and to the webhook.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use tracing::{info, warn};
use xdpd_guard::Vector;
use xdpd_policy::{DeviceName, Guard};

use super::attack::{Attack, LoggedRule, News};
use super::webhook::Webhooks;
use crate::engine::Handle;

pub const MAX_ATTACKS: usize = 1000;
/// How often the running attacks are saved. A crash loses at most this much of their counts.
const SAVING_PAUSE: Duration = Duration::from_secs(10);
/// Changes that follow each other closely make one event.
const CHANGE_PAUSE: Duration = Duration::from_secs(2);

/// What was last said about a running attack.
struct Announcement {
    time: Instant,
    vectors: BTreeSet<Vector>,
    peaks: [f64; 2],
}

impl Announcement {
    fn of(attack: &Attack) -> Self {
        Self {
            time: Instant::now(),
            vectors: attack.vectors(),
            peaks: [attack.peak_packets, attack.peak_bits],
        }
    }

    fn is_outdated_by(&self, attack: &Attack) -> bool {
        let has_doubled =
            attack.peak_packets >= 2.0 * self.peaks[0] || attack.peak_bits >= 2.0 * self.peaks[1];
        self.time.elapsed() >= CHANGE_PAUSE
            && (has_doubled && attack.peak_packets > 0.0
                || !attack.vectors().is_subset(&self.vectors))
    }
}

pub struct Journal {
    engine: Handle,
    /// The logged attacks by id. A running one is as it was last saved.
    pub attacks: BTreeMap<u64, Attack>,
    /// The number of attacks on each interface since the daemon started.
    pub counts: BTreeMap<DeviceName, u64>,
    pub webhooks: Webhooks,
    announcements: BTreeMap<u64, Announcement>,
    /// When all the running attacks were last saved.
    saved_at: Instant,
}

impl Journal {
    /// Reads the stored attacks. Blocks.
    pub fn open(engine: &Handle) -> Self {
        let attacks = engine.call_blocking(|engine| engine.store().attacks());
        let attacks = attacks.inspect_err(|cause| warn!("the guard's log starts anew: {cause}"));

        Self {
            engine: engine.clone(),
            attacks: attacks
                .into_iter()
                .flatten()
                .map(|attack: Attack| (attack.id, attack))
                .collect(),
            counts: BTreeMap::new(),
            webhooks: Webhooks::default(),
            announcements: BTreeMap::new(),
            saved_at: Instant::now(),
        }
    }

    /// Records the current state of all running attacks, and gives a new one its id.
    pub fn record<'a>(&mut self, attacks: impl Iterator<Item = &'a mut Attack>, settings: &Guard) {
        let (is_due, mut has_news) = (self.saved_at.elapsed() > SAVING_PAUSE, false);
        let mut unsaved = Vec::new();
        for attack in attacks {
            let is_news = self.announce(attack, settings) | self.log_new_rules(attack);
            has_news |= is_news;
            if is_news || is_due {
                self.attacks.insert(attack.id, attack.clone());
                unsaved.push(attack.clone());
            }
        }
        if is_due {
            self.saved_at = Instant::now();
        }
        if !unsaved.is_empty() {
            self.save(unsaved, has_news);
        }
    }

    /// Returns whether there was anything to say.
    fn announce(&mut self, attack: &mut Attack, settings: &Guard) -> bool {
        let mut all = Vec::new();
        if attack.id == 0 {
            attack.id = self.attacks.last_key_value().map_or(0, |(&last, _)| last) + 1;
            *self.counts.entry(attack.interface.clone()).or_default() += 1;
            all.push(News::Started);
        }
        let last = self.announcements.entry(attack.id).or_insert_with(|| Announcement::of(attack));
        if attack.is_over {
            self.announcements.remove(&attack.id);
            all.push(News::Ended);
        } else if last.is_outdated_by(attack) {
            *last = Announcement::of(attack);
            all.push(News::Changed);
        }
        for &news in &all {
            match news {
                News::Started => warn!("guard: {}", attack.headline(news)),
                News::Changed | News::Ended => info!("guard: {}", attack.headline(news)),
            }
            if let Some(url) = &settings.webhook {
                self.webhooks.send(
                    url,
                    settings.webhook_format().unwrap_or_default(),
                    attack,
                    news,
                );
            }
        }
        !all.is_empty()
    }

    /// Returns whether there were any.
    fn log_new_rules(&self, attack: &Attack) -> bool {
        let before = self.attacks.get(&attack.id).map_or(&[][..], |logged| &logged.rules);
        let is_logged = |rule: &LoggedRule| {
            // A shedding rule's rate changes all the time, which is no news.
            before.iter().any(|old| {
                old.is_active
                    && old.name == rule.name
                    && (old.text == rule.text || old.measure == "shed")
            })
        };
        let verb = if attack.is_enforced { "will" } else { "would" };
        let new: Vec<_> =
            attack.rules.iter().filter(|rule| rule.is_active && !is_logged(rule)).collect();
        for rule in &new {
            info!("guard: {} on {} {verb} {}", rule.name, attack.interface, rule.text);
        }
        !new.is_empty()
    }

    /// Hands attacks to the engine to save, without waiting for the disk. The oldest ones that are
    /// over make room for them.
    fn save(&mut self, attacks: Vec<Attack>, has_news: bool) {
        let over = self.attacks.values().filter(|attack| attack.is_over).map(|attack| attack.id);
        let evicted: Vec<_> = over.take(self.attacks.len().saturating_sub(MAX_ATTACKS)).collect();
        evicted.iter().for_each(|id| drop(self.attacks.remove(id)));
        self.engine.post(move |engine| {
            let saved = engine
                .store()
                .save_attacks(attacks.iter().map(|attack| (attack.id, attack)), &evicted);
            if has_news && let Err(cause) = saved {
                warn!("the guard's log may not outlast a restart: {cause}")
            }
        });
    }
}
