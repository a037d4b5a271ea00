//! Changes single entries in the table that packets are reading.

use xdpd_compile::Pace;
use xdpd_lists::Prefix;
use xdpd_policy::Sets;

use super::live::{Dataplane, has_bans};

impl Dataplane {
    /// The prefixes at which `sets` differs from the table. `None` if a new table is quicker.
    pub fn edits_towards(&self, sets: &Sets) -> Option<Vec<Prefix>> {
        self.live.as_ref()?.sets.edits_towards(sets, usize::MAX)
    }

    /// Packets may see the change entry by entry. False if it would take long or has no room: the
    /// table is then as it was, and the change takes a swap.
    pub fn edit(&mut self, sets: &Sets, edits: &[Prefix]) -> bool {
        let Some(live) = &mut self.live else { return false };
        if live.sets_cooling.take_if(|ticket| self.reclaimer.has_passed(*ticket)).is_some() {
            live.sets.arena.reclaim();
        }
        let bank = live.binding.tables.rules.bank(&live.bank);
        let cover = |classes: &_| live.class_rows.cover(bank, classes);
        let is_done = live.sets.edit(sets, edits, Pace::Quick, cover).is_ok();
        if live.sets_cooling.is_none() && live.sets.arena.start_cooling() {
            live.sets_cooling = Some(self.reclaimer.take_ticket());
        }
        if is_done && live.has_bans != has_bans(sets) {
            live.has_bans = !live.has_bans;
            self.refresh_selectors();
        }
        is_done
    }

    /// Whether the table should be made anew while it still takes edits.
    pub fn has_worn_sets(&self) -> bool {
        self.live.as_ref().is_some_and(|live| live.sets.is_worn())
    }
}
