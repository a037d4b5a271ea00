//! One feed or CrowdSec server of one set in the config.

use std::sync::Arc;

use sha2::{Digest as _, Sha256};
use xdpd_policy::{Crowdsec, Digest, Holder, Layers, Name, SetConfig, Time, Url};

use super::progress::Progress;

/// The maximum back-off in seconds. The server is nearby, and each missed poll delays bans.
const MAX_CROWDSEC_RETRY: u32 = 30;

#[derive(Clone)]
pub struct Source {
    pub set: Name,
    pub holder: Holder,
    pub config: Arc<SetConfig>,
    pub kind: Kind,
    /// A hash of every setting that affects the entries which the source gives.
    pub settings: Digest,
}

#[derive(Clone)]
pub enum Kind {
    Feed(Url),
    Crowdsec(Crowdsec),
}

pub fn digest(settings: &impl serde::Serialize) -> Digest {
    Sha256::digest(serde_json::to_vec(settings).unwrap_or_default()).into()
}

pub fn sources(layers: &Layers) -> Vec<Source> {
    let configs = layers.sets.iter().filter_map(|(name, set)| Some((name, set.config.as_ref()?)));
    let of_sets = configs.flat_map(|(set, config)| {
        let SetConfig { options, widths, max_shrink, feeds, crowdsec, .. } = &**config;
        let for_feeds = digest(&(options, widths, max_shrink, &feeds.headers_file));
        let source = move |holder, kind, settings| {
            let (set, config) = (set.clone(), config.clone());
            Source { set, holder, config, kind, settings }
        };
        let feed =
            move |url: &Url| source(Holder::of_feed(url), Kind::Feed(url.clone()), for_feeds);
        let bouncer = crowdsec.iter().map(move |server| {
            let settings = digest(&(server, widths, max_shrink));
            source(Holder::crowdsec().clone(), Kind::Crowdsec(server.clone()), settings)
        });
        feeds.urls.iter().map(feed).chain(bouncer)
    });
    of_sets.collect()
}

impl Source {
    pub fn key(&self) -> String {
        format!("{} {}", self.holder, self.set)
    }

    pub fn url(&self) -> &Url {
        let (Kind::Feed(url) | Kind::Crowdsec(Crowdsec { url, .. })) = &self.kind;
        url
    }

    pub fn title(&self) -> String {
        let what = if self.holder.is_a_feed() { "the feed" } else { "CrowdSec at" };
        format!("set {}: {what} {}", self.set, self.url().shown())
    }

    pub fn next_try(&self, progress: &Progress, now: Time) -> Time {
        match &self.kind {
            _ if progress.tried_with != self.settings => now,
            Kind::Feed(_) => progress.next_try(self.config.feeds.refresh(), None, now),
            Kind::Crowdsec(server) => {
                progress.next_try(server.poll(), Some(MAX_CROWDSEC_RETRY), now)
            }
        }
    }
}
