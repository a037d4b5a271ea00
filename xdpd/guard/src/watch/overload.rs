//! Notices a service that keeps losing packets, or an address that is over the operator's capacity.

use std::collections::BTreeMap;

use itertools::Itertools;
use xdpd_policy::{Proto, Rate, Threshold};

use crate::SECOND;
use crate::evidence::{Evidence, Host, Judged, ServiceKey, Vector, Window};
use crate::measures::{Layer, Load, Measure, Remedy};
use crate::packets::Sample;
use crate::packets::sample::{has_senders, packets};
use xdpd_lists::Prefix;

/// A service is overloaded once it has lost this share of its packets for this long.
const LOSS: f64 = 0.1;
const LOSS_TIME: u64 = SECOND * 8 / 10;
/// With few senders it takes this loss. They may be transfers, which lose some and then back off.
const LOSS_OF_FEW: f64 = 0.4;
const MANY_SENDERS: usize = 64;
/// Missing answers are a weaker sign than a socket's drops, so it takes this share of them.
const MISSING_ANSWERS: f64 = 0.3;

/// Since when each service has been losing packets without a break.
#[derive(Default)]
pub struct Losses(BTreeMap<ServiceKey, u64>);

/// Groups a window's UDP by service.
pub fn by_service<'a, H>(window: &Window<'a, H>) -> BTreeMap<ServiceKey, Vec<&'a Judged>> {
    let is_udp_service = |judged: &&&Judged| matches!(judged.vector, Vector::Service { proto, .. } if proto == Proto::UDP.0);
    let keyed = window
        .passed
        .iter()
        .filter(is_udp_service)
        .filter_map(|&judged| Some((ServiceKey::of(&judged.sample)?, judged)));
    keyed.into_group_map().into_iter().collect()
}

fn samples<'a>(group: &[&'a Judged]) -> Vec<&'a Sample> {
    group.iter().map(|judged| &judged.sample).collect()
}

/// What a service has done with the packets in a window.
pub fn load<H: Host>(
    window: &Window<'_, H>,
    key: ServiceKey,
    group: &[&Judged],
    is_limited: bool,
    has_socket_lost: bool,
) -> Load {
    let admitted = packets(&samples(group)) / window.seconds;
    let by_sockets = window.socket_loss(key);
    // The answers are counted among few samples, so small losses would be lost in the noise.
    let by_answers = window.answer_loss(key, group).filter(|&loss| loss > 0.05 && !has_socket_lost);
    Load { admitted, lost: admitted * by_answers.unwrap_or(by_sockets), is_limited }
}

impl Losses {
    pub fn is_losing(&self, key: &ServiceKey) -> bool {
        self.0.contains_key(key)
    }

    /// Returns the overloaded services among the `busy` ones, each with the rate that it serves.
    pub fn step<H: Host>(
        &mut self,
        window: &Window<'_, H>,
        busy: &BTreeMap<ServiceKey, Vec<&Judged>>,
    ) -> Vec<(ServiceKey, f64)> {
        let mut served = BTreeMap::new();
        for (&key, group) in busy {
            let has_many = has_senders(&samples(group), MANY_SENDERS);
            let misses_answers = has_many && window.answer_loss(key, group) > Some(MISSING_ANSWERS);
            // A long queue delays answers, so a socket's drops are the better figure.
            let by_sockets = Some(window.socket_loss(key)).filter(|&loss| loss >= LOSS);
            let loss = by_sockets.unwrap_or_else(|| window.loss(key, group));
            // If a service answers next to nobody it has stalled, unless it never answers at all.
            let is_serving = loss < 0.995
                || group.iter().any(|judged| judged.is_taken() && !judged.has_retried());
            if (window.socket_loss(key) >= if has_many { LOSS } else { LOSS_OF_FEW }
                || misses_answers)
                && is_serving
            {
                let weight = |judged: &&&Judged| judged.sample.weight;
                let firsts_taken: f64 = group
                    .iter()
                    .filter(|judged| judged.is_taken() && !judged.has_retried())
                    .map(|judged| weight(&judged))
                    .sum();
                let by_loss = packets(&samples(group)) * (1.0 - loss);
                served.insert(key, by_loss.max(firsts_taken) / window.seconds);
            }
        }
        self.0.retain(|key, _| served.contains_key(key));
        served.retain(|key, _| window.now - *self.0.entry(*key).or_insert(window.now) >= LOSS_TIME);
        served.into_iter().collect()
    }
}

pub fn shed_at(key: ServiceKey, limit: f64) -> Measure {
    Measure {
        vector: key.vector(),
        layer: Layer::Limit(0),
        remedy: Remedy::Shed(Rate::per_second((limit as u64).clamp(1, 1_000_000_000))),
        evidence: Evidence::Overload,
        signature: key.vector().signature(key.address),
    }
}

/// One measure for each of the rates in the operator's capacity.
pub fn shed_at_capacity(address: Prefix, capacity: &Threshold) -> impl Iterator<Item = Measure> {
    (0..).zip(capacity.rates()).map(move |(number, &rate)| Measure {
        vector: Vector::Everything,
        layer: Layer::Limit(number),
        remedy: Remedy::Shed(rate),
        evidence: Evidence::Overload,
        signature: Vector::Everything.signature(address),
    })
}
