//! Finds out whether a rush of new DNS clients is real, by truncating the answers of a few.
//!
//! A DNS server answers forged queries like real ones, so its answers are no evidence. But a real
//! resolver comes back after a truncated answer, and a forged source never does.

use std::collections::BTreeMap;

use itertools::Itertools;
use xdpd_abi::fields::Field;
use xdpd_policy::{Networks, Proto};

use super::history::{Step, seconds_of};
use crate::evidence::{AnswerPath, DNS_PORT, Evidence, Host, MIN_SAMPLES, ServiceKey, Services};
use crate::measures::{Layer, Measure, Remedy};
use crate::packets::{Sample, Volume};

/// The share of the new clients that is challenged.
const SHARE: f64 = 0.01;
/// The verdict takes at least this many challenged queries.
pub const MIN_VERDICTS: u32 = 16;

pub fn is_dns(sample: &Sample) -> bool {
    sample.packet.dport == DNS_PORT && sample.proto() == Proto::UDP
}

/// Returns each DNS server whose new clients alone are over the threshold, with their queries and
/// their rate. A server on this host that lacks TCP is left out, since nobody could come back to
/// it. So is one on another host whose answers are unseen, since no client would become known there.
pub fn rushes<'a>(
    steps: impl Iterator<Item = &'a Step> + Clone,
    (host, services): (&impl Host, &Services),
    networks: &Networks,
) -> BTreeMap<ServiceKey, (Vec<&'a Sample>, Volume)> {
    let seconds = seconds_of(steps.clone());
    let queries = steps.flat_map(|step| &step.passed).filter(|judged| {
        is_dns(&judged.sample) && !judged.sample.is_known && !judged.has_retried()
    });
    let by_server = queries
        .filter_map(|judged| Some((ServiceKey::of(&judged.sample)?, &judged.sample)))
        .into_group_map();
    let may_be_probed = |key: &ServiceKey| match host.is_own(key.address) {
        true => host
            .servers()
            .unwrap_or_default()
            .iter()
            .any(|server| server.port == DNS_PORT && server.serves(key.address, Proto::TCP)),
        false => services.paths.of(key.address) == AnswerPath::Seen && services.get(*key).is_some(),
    };
    let rated = by_server.into_iter().map(|(key, queries)| {
        let rate = Volume::of(&queries) / seconds;
        (key, (queries, rate))
    });
    let is_rush = |key: &ServiceKey, rate: &Volume| {
        let protection = networks.protection(key.address);
        protection.enforces() && rate.load(&protection.threshold) >= 1.0
    };
    rated
        .filter(|(key, (queries, rate))| {
            queries.len() >= MIN_SAMPLES && is_rush(key, rate) && may_be_probed(key)
        })
        .collect()
}

/// Challenges a range of sources that has [`SHARE`] of the queries. `step` moves the range, so that
/// it is not always the same clients who are asked.
pub fn probe(key: ServiceKey, queries: &[&Sample], step: u64) -> Option<Measure> {
    let sources = queries.iter().filter_map(|sample| sample.src()).sorted().collect_vec();
    let count = ((sources.len() as f64 * SHARE) as usize).max(2);
    let first = (step as usize).wrapping_mul(7919)
        % sources.len().checked_sub(count).filter(|&room| room > 0)?;
    let range = format!("{}-{}", sources[first].address(), sources[first + count - 1].address());
    let whole = challenge_all(key);
    Some(Measure {
        remedy: Remedy::Probe,
        signature: whole.signature.clone().try_with(Field::Src, [range])?,
        ..whole
    })
}

pub fn challenge_all(key: ServiceKey) -> Measure {
    Measure {
        vector: key.vector(),
        layer: Layer::Base,
        remedy: Remedy::Challenge,
        evidence: Evidence::Forged,
        signature: key.vector().signature(key.address).with(Field::Known, [false]),
    }
}
