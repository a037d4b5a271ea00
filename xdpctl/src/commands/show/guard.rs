//! `xdpctl guard status` and `xdpctl guard log`

use itertools::Itertools;
use xdpd_proto::v1::*;

use crate::cli::Table;
use crate::client::Address;
use crate::failure::Result;
use crate::output::{Output, plain_lines, row, table};
use crate::words::abbreviate;

pub async fn status(daemon: &Address, output: Output) -> Result {
    let status = daemon.connect().await?.get_guard(GetGuardRequest {}).await?.into_inner();
    Ok(output.show(&status, describe_status)?)
}

pub async fn log(daemon: &Address, output: Output) -> Result {
    let log = daemon.connect().await?.list_attacks(ListAttacksRequest {}).await?.into_inner();
    Ok(output.show(&log, |log| match log.attacks.is_empty() {
        true => "The guard has seen no attack.\n".into(),
        false => log.attacks.iter().map(describe_attack).join("\n"),
    })?)
}

fn describe_status(status: &GuardStatus) -> String {
    let settings = status.settings.clone().unwrap_or_default();
    let given = settings.rows().into_iter().filter(|(_, values)| !values.is_empty());
    let given = given.map(|(key, values)| {
        let label = if key == "webhook_format" { "webhook" } else { key };
        format!("{:<10} {}", format!("{label}:"), values.join(", "))
    });
    let problems = status.problems.iter().map(|problem| format!("problem:   {problem}"));
    let lines = plain_lines(given.chain(problems));
    if settings.mode() == "off" {
        return lines
            + "\nTo turn it on, run `xdpctl guard set --mode enforce`, or `--mode report` to try it.\n";
    }
    let rows = status.interfaces.iter().map(|interface| {
        let state = if interface.attack.is_some() { "attack" } else { "calm" };
        let [packets, bits] = [interface.packets_per_second, interface.bits_per_second]
            .map(|rate| abbreviate(rate as f64));
        let GuardedInterface { name, calm_samples, rules, attacks, .. } = interface;
        row![name, state, packets, bits, calm_samples, rules, attacks]
    });
    let header = ["INTERFACE", "STATE", "PKT/S", "BIT/S", "CALM SAMPLES", "RULES", "ATTACKS"];
    let attacks = status.interfaces.iter().filter_map(|interface| interface.attack.as_ref());
    let attacks: String = attacks.map(|attack| format!("\n{}", describe_attack(attack))).collect();
    format!("{lines}\n{}{attacks}", table(&header, rows))
}

fn describe_attack(attack: &Attack) -> String {
    let (volume, amount) =
        (attack.volume.unwrap_or_default(), |count: u64| abbreviate(count as f64));
    let end =
        attack.ended_at.as_ref().map_or("and not over yet".into(), |time| format!("to {time}"));
    let verb = if attack.enforced { "dropped" } else { "would have dropped" };
    let mut lines = vec![
        format!("Attack {} on {}, from {} {end}", attack.id, attack.interface, attack.started_at),
        format!(
            "Up to {} pkt/s and {} bit/s. The guard {verb} {} of {} packets.",
            amount(attack.peak_packets_per_second),
            amount(attack.peak_bits_per_second),
            amount(volume.dropped_packets),
            amount(volume.dropped_packets + volume.passed_packets)
        ),
    ];
    lines.extend((!attack.note.is_empty()).then(|| format!("Note: {}.", attack.note)));
    let rows =
        attack.rules.iter().map(|AttackRule { name, measure, rule, packets, bytes, active }| {
            row![name, if *active { "held" } else { "lifted" }, measure, packets, bytes, rule]
        });
    let header = ["NAME", "STATE", "MEASURE", "PACKETS", "BYTES", "RULE"];
    let rules = if attack.rules.is_empty() { String::new() } else { table(&header, rows) };
    plain_lines(lines) + &rules
}
