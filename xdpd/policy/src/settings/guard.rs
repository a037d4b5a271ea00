//! The guard's settings, and how its rules join the policy.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use derive_more::Display;
use xdpd_abi::fields::Field;
use xdpd_abi::sources::known::MAX_REMEMBER_SECONDS;
use xdpd_lists::Prefix;

use super::table::define_settings;
use crate::text::{AnyOf, keywords, text_value};
use crate::{AddressMatch, Match, Name, Rule, Seconds, Threshold, Url};

keywords!(GuardMode, "a mode of the guard": Off = "off", Report = "report", Enforce = "enforce");

keywords! {
    /// The format of a webhook's request body.
    WebhookFormat, "a webhook format": Json = "json", Slack = "slack", Discord = "discord",
    Text = "text"
}

impl WebhookFormat {
    /// Picks the format by the URL's host, because chat services refuse unknown JSON keys.
    fn expected_at(url: &Url) -> Self {
        let host = url.host().to_ascii_lowercase();
        let is_at = |domains: &[&str]| {
            domains.iter().any(|domain| host == *domain || host.ends_with(&format!(".{domain}")))
        };
        if is_at(&["discord.com", "discordapp.com"]) {
            if url.0.path().ends_with("/slack") { Self::Slack } else { Self::Discord }
        } else if is_at(&["slack.com", "slack-gov.com", "chat.googleapis.com"]) {
            Self::Slack
        } else if is_at(&["ntfy.sh"]) {
            Self::Text
        } else {
            Self::Json
        }
    }
}

/// How long a source stays known.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display)]
pub struct Remember(pub Seconds);

impl FromStr for Remember {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse()? {
            time @ Seconds(..=MAX_REMEMBER_SECONDS) => Ok(Self(time)),
            time => Err(format!("a source cannot stay known for {time}; give at most 365d")),
        }
    }
}

text_value!(Remember);

/// Calls a macro with every row. `table.rs` explains the rows.
#[macro_export]
macro_rules! guard_settings {
    ($apply:ident) => {
        $apply! {
            Guard, GuardSettings;
            /// off, report (only say what the guard would do) or enforce
            mode (GuardMode, "MODE", mode() = GuardMode::Off)
            /// Look for a flood above this, not counting established exchanges: a rate in packets,
            /// one in bits, or both, like 20000/s,100mbit
            threshold (Threshold, "RATE", threshold() = Threshold::new(20_000, 100_000_000))
            /// What one destination can take, written like the threshold. More counts as overload
            capacity (Threshold, "RATE")
            /// How long a source stays known after its latest packet: 12h, 7d or bare seconds
            remember (Remember, "DURATION", remember() = Remember(Seconds(24 * 3600)))
            /// How long a rule stays once its flood has ended: 90s, 5m or bare seconds
            hold (Seconds, "DURATION", hold() = Seconds(60))
            /// Sources that the guard's rules never match: addresses, prefixes or @set. Replaces
            /// the current list
            exclude (Vec<AddressMatch>, "ADDR")
            file_only {
                /// Where attacks are announced. The URL may hold a token.
                webhook (Url)
                /// The API changes these one at a time.
                networks (BTreeMap<Name, Network>)
            }
            /// The body that the webhook gets: json, slack, discord or text
            webhook_format (WebhookFormat, "FORMAT", webhook_format())
        }
    };
}

guard_settings!(define_settings);

/// The same for a network: a group of destinations with settings of their own.
#[macro_export]
macro_rules! network_settings {
    ($apply:ident) => {
        $apply! { Network, NetworkSettings;
            /// Its addresses, prefixes or @set. Replaces the current list
            prefixes (AnyOf<AddressMatch>, "PREFIX", prefixes() = AnyOf::default())
            /// off, report or enforce, in place of the guard's own mode
            mode (GuardMode, "MODE")
            /// In place of the guard's threshold, like 5000/s,50mbit
            threshold (Threshold, "RATE")
            /// What one of its addresses can take, in place of the guard's capacity
            capacity (Threshold, "RATE")
        }
    };
}

network_settings!(define_settings);

impl Network {
    pub fn sets(&self) -> impl Iterator<Item = &Name> {
        self.prefixes.as_deref().unwrap_or_default().iter().filter_map(AddressMatch::set)
    }

    /// The prefixes that are written out, and not in a set.
    pub(super) fn listed_prefixes(&self) -> impl Iterator<Item = Prefix> {
        self.prefixes.as_deref().unwrap_or_default().iter().flat_map(|value| match value {
            AddressMatch::Block(block) => block.prefixes().collect(),
            AddressMatch::Set(_) => Vec::new(),
        })
    }
}

impl Guard {
    pub fn is_unset(&self) -> bool {
        *self == Self::default()
    }

    pub fn networks(&self) -> &BTreeMap<Name, Network> {
        static NONE: BTreeMap<Name, Network> = BTreeMap::new();
        self.networks.as_ref().unwrap_or(&NONE)
    }

    /// No networks are kept as `None`, so that such settings still count as unset.
    pub fn with_networks(self, networks: BTreeMap<Name, Network>) -> Self {
        Self { networks: (!networks.is_empty()).then_some(networks), ..self }
    }

    pub fn without_networks(&self) -> Self {
        Self { networks: None, ..self.clone() }
    }

    /// The guard's own mode, and those of its networks.
    fn modes(&self) -> impl Iterator<Item = GuardMode> {
        self.networks().values().filter_map(|network| network.mode).chain([self.mode()])
    }

    /// Whether it watches any destination.
    pub fn is_on(&self) -> bool {
        self.modes().any(|mode| mode != GuardMode::Off)
    }

    /// Whether it may make rules for any destination.
    pub fn enforces(&self) -> bool {
        self.modes().any(|mode| mode == GuardMode::Enforce)
    }

    pub fn hold_time(&self) -> Duration {
        Duration::from_secs(self.hold().0.into())
    }

    /// How many strangers a second may pass a challenge: half the threshold, so that a flood which
    /// sends everything twice stays under it.
    pub fn second_tries_per_second(&self) -> u64 {
        (self.threshold().packets_per_second().unwrap_or(20_000.0) as u64 / 2).max(1000)
    }

    /// Returns the configured format, or else the one that the webhook's host expects.
    pub fn webhook_format(&self) -> Option<WebhookFormat> {
        self.webhook_format.or_else(|| self.webhook.as_ref().map(WebhookFormat::expected_at))
    }

    pub fn exclude(&self) -> &[AddressMatch] {
        self.exclude.as_deref().unwrap_or_default()
    }

    /// The sets that `exclude` names.
    pub fn excluded_sets(&self) -> impl Iterator<Item = &Name> {
        self.exclude().iter().filter_map(AddressMatch::set)
    }

    /// Returns a `src` match for the excluded sources, or for all others if `sign` is `!`.
    pub fn sources(&self, sign: &str) -> Option<Match> {
        let texts: Vec<_> = self.exclude().iter().map(|source| format!("{sign}{source}")).collect();
        Match::parse(Field::Src, &texts).ok()?
    }

    /// Adds `exclude` to the guard's rules. Stored rules lack it, so a new value applies at once.
    pub(crate) fn with_exclusions<'a>(
        &self,
        rules: impl Iterator<Item = &'a Arc<Rule>>,
    ) -> impl Iterator<Item = Arc<Rule>> {
        let mut others = None;
        rules.map(move |rule| {
            let mut rule = Rule::clone(rule);
            if let Some(others) = others.get_or_insert_with(|| self.sources("!")) {
                let own = rule.matches.extract_if(.., |condition| condition.field() == Field::Src);
                let texts: Vec<_> = own.flat_map(|own| own.texts()).chain(others.texts()).collect();
                rule.matches.extend(Match::parse(Field::Src, &texts).ok().flatten());
            }
            rule.matches.sort_by_key(Match::field);
            Arc::new(rule)
        })
    }
}
