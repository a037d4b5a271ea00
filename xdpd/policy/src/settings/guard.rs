//! The guard's settings, and how its rules join the policy.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use xdpd_abi::fields::Field;

use super::targets::settings;
use crate::text::keywords;
use crate::{AddressMatch, Match, Name, Overlay, Rate, Rule, Seconds, Url};

keywords!(GuardMode, "a mode of the guard": Off = "off", Report = "report", Enforce = "enforce");

keywords! {
    /// The body that a webhook gets.
    WebhookFormat, "a webhook format": Json = "json", Slack = "slack", Discord = "discord",
    Text = "text"
}

impl WebhookFormat {
    /// Chat services refuse a body with keys that they do not know.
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

settings!(Guard {
    mode: GuardMode,
    threshold: Rate,
    hold: Seconds,
    exclude: Vec<AddressMatch>,
    webhook: Url,
    webhook_format: WebhookFormat,
});

impl Guard {
    pub fn is_unset(&self) -> bool {
        *self == Self::default()
    }

    pub fn mode(&self) -> GuardMode {
        self.mode.unwrap_or_default()
    }

    pub fn is_on(&self) -> bool {
        self.mode() != GuardMode::Off
    }

    pub fn threshold(&self) -> Rate {
        self.threshold.unwrap_or(Rate::Packets { count: 20_000, seconds: 1, is_quota: false })
    }

    pub fn hold(&self) -> Seconds {
        self.hold.unwrap_or(Seconds(60))
    }

    pub fn hold_time(&self) -> Duration {
        Duration::from_secs(self.hold().0.into())
    }

    /// `None` if it is not set, and there is no webhook to go by.
    pub fn webhook_format(&self) -> Option<WebhookFormat> {
        self.webhook_format.or_else(|| self.webhook.as_ref().map(WebhookFormat::expected_at))
    }

    pub fn exclude(&self) -> &[AddressMatch] {
        self.exclude.as_deref().unwrap_or_default()
    }

    /// Those that `exclude` names.
    pub fn sets(&self) -> impl Iterator<Item = &Name> {
        self.exclude().iter().filter_map(AddressMatch::set)
    }

    /// The match of the excluded sources, or with a sign of `!` that of all others.
    pub fn sources(&self, sign: &str) -> Option<Match> {
        let texts: Vec<_> = self.exclude().iter().map(|it| format!("{sign}{it}")).collect();
        Match::parse(Field::Src, &texts).ok()?
    }

    /// The guard's rules are stored without `exclude`, so that a change of it holds at once.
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
