//! Adds a source address to the set `block` when it exceeds a rate limit that has `ban`.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use itertools::Itertools;
use tracing::{info, warn};
use xdpd_abi::inspection::Event;
use xdpd_guard::address;
use xdpd_lists::Prefix;
use xdpd_policy::error::{Result, bail};
use xdpd_policy::{Hold, Holder, Name, Oversight, Reason, Rule, Seconds, Time};

use crate::engine::{Change, Handle, Request, short_list};

/// The maximum for all rate limits together. Without it, spoofed sources could add bans for ever.
const MAX_BANS: usize = 65_536;
const WARNING_PAUSE: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Bans {
    /// The bans that have not been logged yet, by rule and duration in seconds.
    unlogged: BTreeMap<(Name, u32), Vec<Prefix>>,
    warned_at: Option<Instant>,
}

impl Bans {
    /// Bans the sources of these events. Blocks until the bans are in force.
    pub fn make(&mut self, engine: &Handle, events: &[(Arc<Rule>, &Event)]) {
        let by_limit = events.iter().into_group_map_by(|(_, event)| (event.rule, event.limit));
        for ((_, limit), events) in by_limit {
            let (rule, position) = (&events[0].0, usize::from(limit).wrapping_sub(1));
            let packets = events.iter().map(|(_, event)| &event.packet);
            let sources = packets.filter_map(|packet| address(packet.traits, packet.src));
            if let Err(cause) = self.ban(engine, rule, position, sources)
                && self.warned_at.is_none_or(|at| at.elapsed() > WARNING_PAUSE)
            {
                let name = &rule.name;
                warn!("rule {name} cannot ban, and only drops what is over its limit: {cause}");
                self.warned_at = Some(Instant::now());
            }
        }
    }

    fn ban(
        &mut self,
        engine: &Handle,
        rule: &Rule,
        position: usize,
        sources: impl Iterator<Item = Prefix>,
    ) -> Result<()> {
        let Some(limit) = rule.limits.get(position) else { return Ok(()) };
        let Some(Seconds(seconds)) = limit.ban else { return Ok(()) };
        let snapshot = engine.snapshot();
        let block = &snapshot.state.layers.sets[&Name::block()];
        let is_open = |&source: &Prefix| {
            block.exclusion(source, &snapshot.state.layers.sets).is_none()
                && block.container(source).is_none()
        };
        let mut prefixes =
            sources.filter(is_open).map(|source| limit.around(source)).unique().collect_vec();
        let room = MAX_BANS.saturating_sub(block.bans_by_limits());
        if room == 0 && !prefixes.is_empty() {
            bail!(
                Exhausted,
                "limits hold {MAX_BANS} bans, which is the most; the sources may be forged"
            );
        }
        prefixes.truncate(room);
        if prefixes.is_empty() {
            return Ok(());
        }
        let (time, reason) = (Time::now(), Reason::shortened(&format!("over {}", limit.rate)));
        let change = Change::AddEntries {
            set: Name::block(),
            holder: Holder::of_limit(&rule.name),
            oversight: Oversight::Trusted,
            prefixes: prefixes.clone(),
            hold: Hold::new(Some(time.after_seconds(seconds.into())), time, Some(reason)),
        };
        engine.transact_blocking(Request::automatic(change))?;
        self.unlogged.entry((rule.name.clone(), seconds)).or_default().extend(&prefixes);
        // Refill their token buckets, or the first packet after the ban ends would ban them again.
        snapshot.view.refill(rule, position, &prefixes)
    }

    /// Logs the recent bans. It is called once a second, so that many bans make few lines.
    pub fn sum_up(&mut self) {
        for ((rule, seconds), prefixes) in std::mem::take(&mut self.unlogged) {
            info!("rule {rule} has banned {} for {}", short_list(&prefixes), Seconds(seconds));
        }
    }
}
