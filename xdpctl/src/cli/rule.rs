//! The flags of `rule add` and `rule replace`.

use clap::Args;
use xdpd_proto::v1::{AddRuleRequest, Limit, ReplaceRuleRequest, Rule};

use super::entries::Scope;
use super::fields::FieldFlags;
use super::tables::TableFlags;
use super::values::{self, Ttl};
use crate::failure::{Failure, Result};

#[derive(Args)]
pub struct AddRuleArgs {
    /// Put the new rule before the rule NAME, instead of after the other runtime rules
    #[arg(long, value_name = "NAME")]
    before: Option<String>,
    #[command(flatten)]
    ttl: Ttl,
    #[command(flatten)]
    pub scope: Scope,
    #[command(flatten)]
    rule: RuleArgs,
}

#[derive(Args)]
pub struct ReplaceRuleArgs {
    /// How long the rule lasts from now: 90s, 1h or bare seconds; -1 is for ever. If left out, the
    /// expiry stays as it is
    #[arg(long, value_name = "DURATION", value_parser = values::ttl, allow_negative_numbers = true)]
    ttl: Option<i64>,
    #[command(flatten)]
    rule: RuleArgs,
}

#[derive(Args)]
#[command(mut_arg("mark", |flag| flag.value_parser(values::mark)))]
struct RuleArgs {
    name: String,
    /// pass, drop, reject, continue, tx, cpu:POOL, forward:NAME, route, xsk or program:NAME
    #[arg(long)]
    action: String,
    #[command(flatten)]
    options: TableFlags<Rule>,
    #[command(flatten)]
    fields: Fields,
    #[command(flatten)]
    limits: Limits,
}

#[derive(Args)]
#[command(
    next_help_heading = "Matches (each takes a list with commas and '!' for not, and all must hold)"
)]
struct Fields {
    /// Interface names; all if left out
    #[arg(long, visible_alias = "interface", value_name = "IFACE")]
    interfaces: Vec<String>,
    #[command(flatten)]
    matches: FieldFlags<Rule>,
}

#[derive(Args)]
#[command(next_help_heading = "Rate limits (packets over a limit are dropped)")]
struct Limits {
    /// 200/s, 10/min, 3/10min or 100mbit; with several, give each its options: 200/s,burst=50,per=src
    #[arg(long, value_name = "RATE", value_parser = values::limit)]
    limit: Vec<Limit>,
    /// The bucket's size in packets (bytes for a bit rate). The default is one second's worth; with
    /// --ban or a rate like 3/10min, it is the rate's whole count
    #[arg(long, value_name = "N", requires = "limit")]
    burst: Option<u64>,
    /// rule (one bucket for the whole rule), or src or dst (one bucket for each address)
    #[arg(long, requires = "limit")]
    per: Option<String>,
    /// With --per src or dst: IPv4 addresses share a bucket if their first N bits are equal
    #[arg(long, value_name = "N", requires = "limit")]
    prefix4: Option<u32>,
    /// With --per src or dst: IPv6 addresses share a bucket if their first N bits are equal
    #[arg(long, value_name = "N", requires = "limit")]
    prefix6: Option<u32>,
    /// With --per src: how long to block a source that exceeds the limit
    #[arg(long, value_name = "DURATION", requires = "limit")]
    ban: Option<String>,
}

impl Limits {
    fn into_list(self) -> Result<Vec<Limit>> {
        let Self { mut limit, burst, per, prefix4, prefix6, ban } = self;
        let has_options =
            burst.is_some() || per.is_some() || ban.is_some() || prefix4.or(prefix6).is_some();
        if let [only] = &mut limit[..] {
            only.burst = burst.or(only.burst);
            only.per = per.or(only.per.take());
            only.prefix4 = prefix4.or(only.prefix4);
            only.prefix6 = prefix6.or(only.prefix6);
            only.ban = ban.or(only.ban.take());
        } else if has_options {
            let advice =
                "with several limits, give each its options: --limit 200/s,burst=50,per=src";
            return Err(Failure::Usage(advice.into()));
        }
        Ok(limit)
    }
}

impl RuleArgs {
    fn into_rule(self) -> Result<Rule> {
        let Self { name, action, options: TableFlags(options), fields, limits } = self;
        let interfaces = fields.interfaces;
        let mut rule = Rule { name, action, interfaces, limits: limits.into_list()?, ..options };
        for &field in Rule::FIELDS {
            rule.set_texts(field, fields.matches.0.texts(field));
        }
        Ok(rule)
    }
}

impl AddRuleArgs {
    pub fn into_request(self, confirm_seconds: u32) -> Result<AddRuleRequest> {
        let (before, ttl_seconds) = (self.before.unwrap_or_default(), self.ttl.seconds);
        let (rule, fleet) = (Some(self.rule.into_rule()?), self.scope.fleet);
        Ok(AddRuleRequest { rule, before, ttl_seconds, fleet, confirm_seconds })
    }
}

impl ReplaceRuleArgs {
    pub fn into_request(self, confirm_seconds: u32) -> Result<ReplaceRuleRequest> {
        let (rule, ttl_seconds) = (Some(self.rule.into_rule()?), self.ttl.unwrap_or(0));
        Ok(ReplaceRuleRequest { rule, ttl_seconds, confirm_seconds })
    }
}
