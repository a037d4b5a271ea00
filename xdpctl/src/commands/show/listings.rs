//! The `list` commands, and `set test`.

use std::io::{self, BufWriter, Write};

use itertools::Itertools;
use xdpd_abi::fields::Field;
use xdpd_policy::{RuleText, option_texts};
use xdpd_proto::v1::*;

use crate::client::Address;
use crate::failure::{Failure, Result};
use crate::output::{Output, plain, row, table};

const NOT_A_MEMBER: u8 = 4;

pub async fn rules(daemon: &Address, output: Output) -> Result {
    let mut pages = daemon.connect().await?.list_rules(ListRulesRequest {}).await?.into_inner();
    let mut all = ListRulesResponse::default();
    while let Some(page) = pages.message().await? {
        all.rules.extend(page.rules);
    }
    Ok(output.show(&all, |all| {
        let rows = all.rules.iter().filter_map(|info| {
            let (rule, expiry) = (info.rule.as_ref()?, info.expires_at.as_deref().unwrap_or(""));
            let RuleInfo { layer, packets, bytes, limited_packets, .. } = info;
            let limited = if rule.limits.is_empty() { "" } else { &limited_packets.to_string() };
            let text = rule_text(rule).listing();
            Some(row![rule.name, layer, rule.action, packets, bytes, limited, expiry, text])
        });
        table(&["NAME", "LAYER", "ACTION", "PACKETS", "BYTES", "LIMITED", "EXPIRES", "MATCH"], rows)
    })?)
}

fn rule_text(rule: &Rule) -> RuleText {
    let limit = |Limit { rate, burst, per, prefix4, prefix6, ban, over }: &Limit| {
        (rate.clone(), option_texts!([burst, per, prefix4, prefix6, ban, over]))
    };
    RuleText {
        interfaces: rule.interfaces.clone(),
        matches: Field::ALL.map(|field| (field, rule.texts(field))).into(),
        limits: rule.limits.iter().map(limit).collect(),
        options: option_texts!(rule),
    }
}

pub async fn pools(daemon: &Address, output: Output) -> Result {
    let all = daemon.connect().await?.list_pools(ListPoolsRequest {}).await?.into_inner();
    Ok(output.show(&all, |all| {
        let rows = all.pools.iter().filter_map(|Pool { name, layer, settings, active_cpus }| {
            let (pool, active) = (settings.as_ref()?, active_cpus.iter().join(","));
            let (queue, reserve, overflow) = (pool.queue_size(), pool.reserve(), pool.overflow());
            Some(row![name, layer, pool.cpus(), active, queue, pool.balance(), reserve, overflow])
        });
        table(&["NAME", "LAYER", "CPUS", "ACTIVE", "QUEUE", "BALANCE", "RESERVE", "OVERFLOW"], rows)
    })?)
}

pub async fn forwards(daemon: &Address, output: Output) -> Result {
    let all = daemon.connect().await?.list_forwards(ListForwardsRequest {}).await?.into_inner();
    Ok(output.show(&all, |all| {
        let rows = all.forwards.iter().filter_map(|forward| {
            let Forward { name, layer, settings, active_devices } = forward;
            let settings = settings.as_ref()?;
            let rewrites = [
                settings.src_mac.as_ref().map(|mac| format!("src_mac {mac}")),
                settings.dst_mac.as_ref().map(|mac| format!("dst_mac {mac}")),
                settings.pop_vlan().then(|| "pop_vlan".into()),
                settings.push_vlan.map(|id| format!("push_vlan {id}")),
            ];
            let rewrites = rewrites.into_iter().flatten().join(" ");
            let [devices, active] = [&settings.devices, active_devices].map(|all| all.join(","));
            Some(row![name, layer, devices, active, settings.balance(), rewrites])
        });
        table(&["NAME", "LAYER", "DEVICES", "ACTIVE", "BALANCE", "REWRITES"], rows)
    })?)
}

pub async fn sets(daemon: &Address, output: Output) -> Result {
    let all = daemon.connect().await?.list_sets(ListSetsRequest {}).await?.into_inner();
    Ok(output.show(&all, |all| set_table(&all.sets))?)
}

pub fn set_table(sets: &[Set]) -> String {
    let rows = sets.iter().map(|set| {
        let excluded = set.exclude.len() + set.exclude_sets.len();
        row![set.name, set.layer, set.entries, set.file_entries, set.runtime_entries, excluded]
    });
    table(&["SET", "LAYER", "ENTRIES", "FILE", "RUNTIME", "EXCLUDED"], rows)
}

/// Prints a set's entries as they arrive, since there may be millions.
pub async fn entries(daemon: &Address, output: Output, set: String) -> Result {
    let request = ListEntriesRequest { set };
    let mut pages = daemon.connect().await?.list_entries(request).await?.into_inner();
    let mut out = BufWriter::new(io::stdout().lock());
    // The holder and reason are free text. A `#` before them lets `set load` read the listing.
    let line = |prefix: &str, layer: &str, expiry: &str, origin: &str| {
        plain(&format!("{prefix:<43}  {layer:<7}  {expiry:<24}  # {origin}"))
    };
    match output.is_json() {
        true => write!(out, "{{\"entries\":[")?,
        false => writeln!(out, "{}", line("PREFIX", "LAYER", "EXPIRES", "HOLDER: REASON"))?,
    }
    let mut separator = "";
    while let Some(page) = pages.message().await? {
        for entry in page.entries {
            if output.is_json() {
                out.write_all(std::mem::replace(&mut separator, ",").as_bytes())?;
                serde_json::to_writer(&mut out, &entry).map_err(io::Error::from)?;
            } else {
                let expiry = entry.expires_at.as_deref().unwrap_or("-");
                let reason = entry.reason.as_ref().map(|reason| format!(": {reason}"));
                let origin = entry.holder + &reason.unwrap_or_default();
                writeln!(out, "{}", line(&entry.prefix, &entry.layer, expiry, &origin))?;
            }
        }
    }
    if output.is_json() {
        writeln!(out, "]}}")?;
    }
    Ok(out.flush()?)
}

pub async fn test(daemon: &Address, output: Output, request: TestAddressRequest) -> Result {
    let answer = daemon.connect().await?.test_address(request.clone()).await?.into_inner();
    output.show(&answer, |answer| {
        let TestAddressRequest { set, address } = request;
        let line = match (&answer.entry, &answer.excluded_by) {
            (_, Some(excluded)) => format!("{address} is not in {set}: {excluded} is excluded"),
            (None, None) => format!("{address} is not in {set}"),
            (Some(Entry { prefix, layer, expires_at, .. }), None) => {
                let until = expires_at.iter().map(|time| format!(", until {time}")).join("");
                format!("{address} is in {set}, by the {layer} entry {prefix}{until}")
            }
        };
        plain(&line) + "\n"
    })?;
    if answer.member { Ok(()) } else { Err(Failure::Answer(NOT_A_MEMBER)) }
}
