//! The flags of `rule add`.

use clap::Args;
use xdpd_proto::v1::{AddRuleRequest, Limit, Rule};

use super::fields::FieldFlags;
use super::values::{self, Ttl};
use crate::failure::{Failure, Result};

#[derive(Args)]
pub struct RuleArgs {
    name: String,
    /// pass, drop, tx, cpu:POOL, forward:NAME, route, xsk or program:NAME
    #[arg(long)]
    action: String,
    /// The skb mark to set, in decimal or as 0x..; with pass, or cpu: in native mode
    #[arg(long, value_name = "N", value_parser = values::mark)]
    mark: Option<u32>,
    /// Put it ahead of this rule, instead of after the other runtime rules
    #[arg(long, value_name = "NAME")]
    before: Option<String>,
    #[command(flatten)]
    ttl: Ttl,
    #[command(flatten)]
    fields: Fields,
    #[command(flatten)]
    limits: Limits,
}

#[derive(Args)]
#[command(next_help_heading = "Matches (each takes a list with commas, and all must hold)")]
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
    /// 200/s, 10/min, 5/h or 100mbit; with several, give each its options: 200/s,burst=50,per=src
    #[arg(long, value_name = "RATE", value_parser = values::limit)]
    limit: Vec<Limit>,
    /// Packets, or bytes for a bit rate; one second's worth if left out
    #[arg(long, value_name = "N", requires = "limit")]
    burst: Option<u64>,
    /// rule for one bucket, or src for one per source
    #[arg(long, requires = "limit")]
    per: Option<String>,
    /// With --per src, the length of an IPv4 source
    #[arg(long, value_name = "N", requires = "limit")]
    prefix4: Option<u32>,
    /// With --per src, the length of an IPv6 source
    #[arg(long, value_name = "N", requires = "limit")]
    prefix6: Option<u32>,
}

impl Limits {
    fn into_list(self) -> Result<Vec<Limit>> {
        let Self { mut limit, burst, per, prefix4, prefix6 } = self;
        match &mut limit[..] {
            [only] => {
                only.burst = burst.or(only.burst);
                only.per = per.or(only.per.take());
                only.prefix4 = prefix4.or(only.prefix4);
                only.prefix6 = prefix6.or(only.prefix6);
            }
            _ if burst.is_some() || per.is_some() || prefix4.or(prefix6).is_some() => {
                let advice =
                    "with several limits, give each its options: --limit 200/s,burst=50,per=src";
                return Err(Failure::Usage(advice.into()));
            }
            _ => {}
        }
        Ok(limit)
    }
}

impl RuleArgs {
    pub fn into_request(self, confirm_seconds: u32) -> Result<AddRuleRequest> {
        let rule = Rule {
            name: self.name,
            action: self.action,
            mark: self.mark,
            interfaces: self.fields.interfaces,
            limits: self.limits.into_list()?,
            ..self.fields.matches.0
        };
        let (before, ttl_seconds) = (self.before.unwrap_or_default(), self.ttl.seconds);
        Ok(AddRuleRequest { rule: Some(rule), before, ttl_seconds, confirm_seconds })
    }
}
