//! Reports attacks: to the log, to the store and to the webhook.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use tracing::{info, warn};
use xdpd_policy::{DeviceName, Guard};

use super::attack::{Attack, LoggedRule};
use super::webhook::Webhooks;
use crate::engine::Handle;

const MAX_ATTACKS: u64 = 500;
/// How often a running attack is saved. A crash loses at most this much of its counts.
const SAVING_PAUSE: Duration = Duration::from_secs(10);

pub struct Journal {
    engine: Handle,
    /// The logged attacks, oldest first.
    pub attacks: VecDeque<Attack>,
    /// The number of attacks on each interface since the daemon started.
    pub counts: BTreeMap<DeviceName, u64>,
    pub webhooks: Webhooks,
    saved_at: BTreeMap<u64, Instant>,
}

impl Journal {
    /// Reads the stored attacks. Blocks.
    pub fn open(engine: &Handle) -> Self {
        let attacks = engine.call_blocking(|engine| engine.store().attacks());
        let attacks = attacks.inspect_err(|cause| warn!("the guard's log starts anew: {cause}"));

        Self {
            engine: engine.clone(),
            attacks: attacks.unwrap_or_default().into(),
            counts: BTreeMap::new(),
            webhooks: Webhooks::default(),
            saved_at: BTreeMap::new(),
        }
    }

    /// Records an attack's current state, and gives a new attack its id.
    pub fn record(&mut self, attack: &mut Attack, settings: &Guard) {
        let is_new = attack.id == 0;
        if is_new {
            attack.id = self.attacks.back().map_or(0, |last| last.id) + 1;
            *self.counts.entry(attack.interface.clone()).or_default() += 1;
            warn!("guard: {}", attack.headline());
            self.attacks.push_back(Attack { rules: Vec::new(), ..attack.clone() });
        }
        let oldest =
            (self.attacks.back().map_or(0, |last| last.id) + 1).saturating_sub(MAX_ATTACKS);
        while self.attacks.pop_front_if(|first| first.id < oldest).is_some() {}
        let mut is_news = is_new || attack.is_over;
        if let Some(before) = self.attacks.iter_mut().rfind(|logged| logged.id == attack.id) {
            let verb = if attack.is_enforced { "will" } else { "would" };
            for rule in attack.rules.iter().filter(|rule| rule.is_active) {
                // A shedding rule's rate changes all the time, which is no news.
                let has_changed =
                    |old: &mut LoggedRule| old.text != rule.text && old.measure != "shed";
                if before.active_rule(&rule.name).is_none_or(has_changed) {
                    info!("guard: {} on {} {verb} {}", rule.name, attack.interface, rule.text);
                    is_news = true;
                }
            }
            before.clone_from(attack);
        }
        if attack.is_over {
            info!("guard: {}", attack.headline());
        }
        if let Some(url) = settings.webhook.as_ref().filter(|_| is_new || attack.is_over) {
            self.webhooks.send(url, settings.webhook_format().unwrap_or_default(), attack);
        }
        if is_news || self.saved_at.get(&attack.id).is_none_or(|at| at.elapsed() > SAVING_PAUSE) {
            self.save(attack.clone(), oldest, is_news);
        }
    }

    /// Hands the attack to the engine to save, without waiting for the disk.
    fn save(&mut self, attack: Attack, oldest: u64, is_news: bool) {
        match attack.is_over {
            true => self.saved_at.remove(&attack.id),
            false => self.saved_at.insert(attack.id, Instant::now()),
        };
        self.engine.post(move |engine| {
            let saved = engine.store().save_attack(attack.id, &attack, oldest);
            if is_news && let Err(cause) = saved {
                warn!("the guard's log may not outlast a restart: {cause}")
            }
        });
    }
}
