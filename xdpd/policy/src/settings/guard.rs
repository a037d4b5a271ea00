//! The guard's settings, and how its rules join the policy.

use std::sync::Arc;
use std::time::Duration;

use xdpd_abi::fields::Field;

use super::table::define_settings;
use crate::text::keywords;
use crate::{AddressMatch, Match, Name, Rate, Rule, Seconds, Url};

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

/// Calls a macro with every row. `table.rs` explains the rows.
#[macro_export]
macro_rules! guard_settings {
    ($apply:ident) => {
        $apply! {
            Guard, GuardSettings;
            /// off, report (only say what the guard would do) or enforce
            mode (GuardMode, "MODE", mode() = GuardMode::Off)
            /// Look for a flood when an interface passes more than this, not counting established
            /// exchanges: 20000/s or 500mbit
            threshold (Rate, "RATE", threshold() = Rate::per_second(20_000))
            /// How long a rule stays once its flood has ended: 90s, 5m or bare seconds
            hold (Seconds, "DURATION", hold() = Seconds(60))
            /// Sources that the guard's rules never match: addresses, prefixes or @set. Replaces
            /// the current list
            exclude (Vec<AddressMatch>, "ADDR")
            file_only {
                /// Where attacks are announced. The URL may hold a token.
                webhook (Url)
            }
            /// The body that the webhook gets: json, slack, discord or text
            webhook_format (WebhookFormat, "FORMAT", webhook_format())
        }
    };
}

guard_settings!(define_settings);

impl Guard {
    pub fn is_unset(&self) -> bool {
        *self == Self::default()
    }

    pub fn is_on(&self) -> bool {
        self.mode() != GuardMode::Off
    }

    pub fn hold_time(&self) -> Duration {
        Duration::from_secs(self.hold().0.into())
    }

    /// Returns the configured format, or else the one that the webhook's host expects.
    pub fn webhook_format(&self) -> Option<WebhookFormat> {
        self.webhook_format.or_else(|| self.webhook.as_ref().map(WebhookFormat::expected_at))
    }

    pub fn exclude(&self) -> &[AddressMatch] {
        self.exclude.as_deref().unwrap_or_default()
    }

    /// The sets that `exclude` names.
    pub fn sets(&self) -> impl Iterator<Item = &Name> {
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
            rule.matches.extend(others.get_or_insert_with(|| self.sources("!")).clone());
            rule.matches.sort_by_key(Match::field);
            Arc::new(rule)
        })
    }
}
