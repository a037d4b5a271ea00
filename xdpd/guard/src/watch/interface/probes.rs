//! Begins a probe of a DNS server's new clients, and acts on its result.

use xdpd_policy::Proto;

use crate::SECOND;
use crate::evidence::{Host, ServiceKey};
use crate::measures::{Layer, Remedy};
use crate::watch::probe;

use super::{Context, PROBE_TIME, WINDOW, Watch};

/// How long a DNS server is left alone after a probe has shown its new clients to be real.
const PROBE_PAUSE: u64 = 30 * SECOND;
/// Where TCP is not known to be open, a challenge is a drop. Resolvers try again within this time.
const RETRY_TIME: u64 = SECOND * 12 / 10;

impl Watch {
    pub(super) fn probe_dns_servers<H: Host, M>(&mut self, context: &Context<'_, H, M>) {
        let (seen, now) = (context.seen, context.now);
        self.probed_until.retain(|_, until| *until > now);
        let steps = context.history.latest().take(WINDOW);
        for (key, (queries, rate)) in
            probe::rushes(steps, (seen.host, context.services), seen.networks)
        {
            let threshold = context.threshold(key.address);
            let over_tcp = context.services.get(ServiceKey { proto: Proto::TCP.0, ..key });
            let truncates =
                seen.host.is_own(key.address) || over_tcp.is_some_and(|record| record.answers(now));
            let base = self
                .destinations
                .get_mut(key.address)
                .and_then(|own| own.find(key.vector(), Layer::Base));
            let next = match base {
                Some(held)
                    if held.measure.remedy == Remedy::Probe
                        && held.verdicts >= probe::MIN_VERDICTS
                        && (truncates || now - held.needed_at >= RETRY_TIME) =>
                {
                    // The share moves slowly from one, so real clients bring it down only so far.
                    let is_forged =
                        held.flood_share > 0.5 && (rate * held.flood_share).load(threshold) >= 0.9;
                    held.needed_at = held.needed_at.saturating_sub(PROBE_TIME);
                    is_forged.then(|| probe::challenge_all(key))
                }
                Some(held) if held.measure.remedy == Remedy::Probe => None,
                _ if self.probed_until.contains_key(&key) => None,
                None => probe::probe(key, &queries, context.history.number),
                Some(_) => None,
            };
            if let Some(measure) = next {
                let pause = if measure.remedy == Remedy::Probe { PROBE_PAUSE } else { 0 };
                self.probed_until.insert(key, now + pause);
                self.take(context, key.address, measure);
            }
        }
    }
}
