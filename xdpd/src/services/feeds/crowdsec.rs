//! Follows the decisions of a CrowdSec local API, as a bouncer.
//!
//! Most polls ask `/v1/decisions/stream` for the changes since the last poll. The server moves its
//! position even if its answer is lost, so after any failure xdpd fetches all decisions.
//!
//! The full list comes from `/v1/decisions`, never from the stream with `startup=true`. The stream
//! appends every decision that has ever expired, and it reports a database fault as a short list
//! with status 200, which would lift the bans.

use std::collections::{BTreeMap, HashMap};
use std::io::BufReader;
use std::net::IpAddr;
use std::time::Duration;

use itertools::Itertools;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use ureq::http::StatusCode;
use xdpd_lists::{Block, Prefix};
use xdpd_policy::error::quoted;
use xdpd_policy::{
    Crowdsec, Entries, Hold, Holder, Name, Oversight, Reason, SetConfig, Time, outlasts,
};

use super::download;
use super::progress::Failure;
use crate::engine::{Handle, Receipt};
use crate::services::edits::{self, Edit};
use crate::transport::{http, secrets};

/// A request's path, the maximum size of its answer, and its timeout.
struct Query(&'static str, u64, Duration);

/// The size limit allows over a million decisions.
const ALL: Query = Query("decisions", 256 << 20, Duration::from_secs(120));
const CHANGES: Query = Query("decisions/stream?startup=false", 32 << 20, Duration::from_secs(15));
/// Expiries this close count as equal. We compute each from the time left, so it varies a little.
const DRIFT: Duration = Duration::from_secs(30);

/// Older servers send `null` for an empty list.
#[derive(Deserialize)]
struct Stream {
    #[serde(deserialize_with = "Option::deserialize")]
    new: Option<Vec<Decision>>,
    deleted: Option<Vec<Decision>>,
}

#[derive(Default, Deserialize)]
struct Decision {
    #[serde(default)]
    origin: String,
    r#type: String,
    scope: String,
    value: String,
    duration: String,
    #[serde(default)]
    scenario: String,
}

impl Decision {
    /// Whether this bans an IP or range. Others ask for a captcha, or name a country or a user.
    fn is_ban(&self) -> bool {
        self.r#type.eq_ignore_ascii_case("ban")
            && ["ip", "range"].iter().any(|scope| scope.eq_ignore_ascii_case(&self.scope))
    }

    /// Parses Go's notation, like `3h59m58.5s`. An expired decision has a negative duration.
    fn time_left(&self) -> Result<Duration, String> {
        match self.duration.starts_with('-') {
            true => Ok(Duration::ZERO),
            false => humantime::parse_duration(&self.duration)
                .map_err(|_| format!("{} is not a duration", quoted(&self.duration))),
        }
    }
}

pub struct Bouncer<'a> {
    pub set: &'a Name,
    pub config: &'a SetConfig,
    pub settings: &'a Crowdsec,
}

impl Bouncer<'_> {
    /// Applies the changes. With `wants_all`, fetches all bans and removes any others. Blocks.
    pub fn poll(&self, engine: &Handle, wants_all: bool) -> Result<Receipt, Failure> {
        let (stream, answered_at) = match wants_all {
            true => self.ask(ALL).map(|(new, time)| (Stream { new, deleted: None }, time))?,
            false => match self.ask(CHANGES) {
                // The changes may be too large, as when a long list has just expired. Fetch all.
                Err(failure) if failure.is_outage => return self.poll(engine, true),
                changes => changes?,
            },
        };
        let snapshot = engine.snapshot();
        let set = snapshot.state.layers.sets.get(self.set);
        let held = set.map_or(Entries::none(), |set| set.held_by(Holder::crowdsec()));
        let (bans, skipped) = self.bans(stream.new.unwrap_or_default(), answered_at);
        let deleted = stream.deleted.into_iter().flatten().filter(Decision::is_ban);
        let deleted =
            deleted.filter_map(|ban| ban.value.parse::<Block>().ok()).flat_map(Block::prefixes);
        let mut gone = if wants_all { held.singles().collect_vec() } else { deleted.collect() };
        gone.retain(|prefix| !bans.contains_key(prefix) && held.get(*prefix).is_some());
        let max = self.config.max_shrink.filter(|_| wants_all);
        let trusted = max.map_or(Ok(()), |share| share.check_shrink(held.len(), bans.len()));
        gone.retain(|_| trusted.is_ok());

        let added = bans.into_iter().filter_map(|(prefix, hold)| renewed(held, prefix, hold));
        let edits = added.chain(gone.iter().map(|&prefix| (prefix, None))).collect_vec();
        let (removed, entries) = (gone.len() as u64, edits.len() as u64);
        let outcomes = edits::requests(self.set, Holder::crowdsec(), edits).into_iter();
        let outcomes = outcomes.map(|request| engine.transact_blocking(request)).collect_vec();
        outcomes.into_iter().try_for_each(|outcome| outcome.map(drop)).and(trusted)?;
        let warning =
            |cause| format!("skipped {} decisions, the first since {cause}", skipped.len());
        let warnings = Vec::from_iter(skipped.first().map(warning));
        let (changed, added) = (entries > 0, entries - removed);
        Ok(Receipt { changed, entries, added, removed, warnings, ..Receipt::default() })
    }

    fn ask<T: DeserializeOwned>(&self, query: Query) -> Result<(T, Time), Failure> {
        let Query(path, max_bytes, timeout) = query;
        let Crowdsec { url, key_file, .. } = self.settings;
        let key = secrets::api_key(key_file).map_err(Failure::outage)?;
        let address = url.host().trim_matches(['[', ']']).parse::<IpAddr>();
        let is_local = url.host() == "localhost" || address.is_ok_and(|ip| ip.is_loopback());
        let client = if is_local { http::direct_client(timeout) } else { http::client(timeout) };
        let agent = client.build().new_agent();
        let target = format!("{}/v1/{path}", url.to_string().trim_end_matches('/'));
        let request = agent.get(target).header("X-Api-Key", &key);
        let response = request.call().map_err(|cause| Failure::outage(http::describe(cause)))?;
        match response.status() {
            StatusCode::OK => {}
            StatusCode::FORBIDDEN | StatusCode::UNAUTHORIZED => {
                let cause = "it refused the key; make one with `cscli bouncers add`";
                return Err(Failure::refusal(cause));
            }
            _ => return Err(download::refused(&response)),
        }
        let answered_at = Time::now();
        let body = response.into_body().into_with_config().limit(max_bytes).reader();
        let answer = serde_json::from_reader(BufReader::new(body)).map_err(|cause| {
            let cause = secrets::scrub(&quoted(&cause.to_string()), key.to_str().ok());
            Failure::outage(format!("its answer is not a whole list of decisions: {cause}"))
        })?;
        Ok((answer, answered_at))
    }

    /// Returns the longest ban for each prefix, and the reasons why some decisions were skipped.
    fn bans(&self, decisions: Vec<Decision>, now: Time) -> (BTreeMap<Prefix, Hold>, Vec<String>) {
        let (mut bans, mut origins) = (BTreeMap::<Prefix, Hold>::new(), HashMap::new());
        let mut add = |decision: Decision| {
            let (block, left) = (decision.value.parse::<Block>()?, decision.time_left()?);
            let expiry = Some(now.after_seconds(left.as_secs_f64().ceil() as i64));
            let reason = format!("{} ({})", decision.scenario, decision.origin);
            let origin = origins.entry(reason).or_insert_with_key(|reason| {
                Hold::new(None, Time::now(), Some(Reason::shortened(reason))).origin
            });
            for prefix in block.prefixes().filter(|_| !left.is_zero()) {
                let checked = self.config.widths.check(prefix, Oversight::SingleEntry);
                checked.map_err(|cause| cause.message)?;
                if bans.get(&prefix).is_none_or(|other| outlasts(expiry, other.expiry)) {
                    bans.insert(prefix, Hold { expiry, origin: origin.clone() });
                }
            }
            Ok(())
        };
        let skipped =
            decisions.into_iter().filter(Decision::is_ban).filter_map(|ban| add(ban).err());
        let skipped = skipped.collect();
        (bans, skipped)
    }
}

/// Returns the edit that gives a prefix this ban, or `None` if the prefix already has it.
fn renewed(held: &Entries, prefix: Prefix, hold: Hold) -> Option<Edit> {
    let Some(old) = held.hold(prefix).filter(|old| old.reason() == hold.reason()) else {
        return Some((prefix, Some(hold)));
    };
    let is_the_same = old.expiry.zip(hold.expiry).is_some_and(|(old, new)| {
        // When a ban is about to end, even a small extension counts as a change.
        old.until(new).max(new.until(old)) <= DRIFT.min(Time::now().until(old) / 10)
    });
    (!is_the_same).then_some((prefix, Some(Hold { origin: old.origin, ..hold })))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_are_read_as_go_writes_them() {
        for (text, nanos) in [
            ("3h59m58.123456789s", 14_398_123_456_789),
            ("876000h0m0s", 3_153_600_000_000_000_000),
            ("1.500001ms", 1_500_001),
            ("2.5µs", 2500),
            ("0s", 0),
            ("-1m2.5s", 0),
        ] {
            let decision = Decision { duration: text.into(), ..Decision::default() };
            assert_eq!(decision.time_left(), Ok(Duration::from_nanos(nanos)), "{text}");
        }
    }
}
