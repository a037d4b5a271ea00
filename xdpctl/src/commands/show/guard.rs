//! `xdpctl guard status`, `log`, `services` and `forget`

use itertools::Itertools;
use xdpd_proto::v1::*;

use crate::cli::Table;
use crate::client::Address;
use crate::failure::Result;
use crate::output::{Output, plain_lines, row, table};
use crate::words::{abbreviate, counted};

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

pub async fn services(daemon: &Address, output: Output, dst: Option<String>) -> Result {
    let request = ListServicesRequest { dst: dst.unwrap_or_default() };
    let list = daemon.connect().await?.list_services(request).await?.into_inner();
    Ok(output.show(&list, |list| {
        let rows = list.services.iter().map(|service| {
            let [usual, peak] = [service.usual_packets_per_second, service.peak_packets_per_second].map(abbreviate);
            let answers = if service.answers { "yes" } else { "no" };
            let GuardedService { interface, address, proto, port, known_clients, .. } = service;
            row![interface, address, proto, port, usual, peak, answers, known_clients]
        });
        let header = ["INTERFACE", "ADDRESS", "PROTO", "PORT", "USUAL PKT/S", "PEAK PKT/S", "ANSWERS", "KNOWN CLIENTS"];
        match list.services.is_empty() {
            true => "The guard has seen no such service. It has to be on, and a client has to have come.\n".into(),
            false => table(&header, rows),
        }
    })?)
}

pub async fn forget(daemon: &Address, output: Output, request: ForgetSourcesRequest) -> Result {
    let answer = daemon.connect().await?.forget_sources(request).await?.into_inner();
    Ok(output
        .show(&answer, |answer| format!("Forgot {}.\n", counted(answer.forgotten, "source")))?)
}

fn describe_status(status: &GuardStatus) -> String {
    let settings = status.settings.clone().unwrap_or_default();
    let given = settings.rows().into_iter().filter(|(_, values)| !values.is_empty());
    let given = given.map(|(key, values)| {
        let label = if key == "webhook_format" { "webhook" } else { key };
        format!("{:<10} {}", format!("{label}:"), values.join(", "))
    });
    let problems = status.problems.iter().map(|problem| format!("problem:   {problem}"));
    let known = (status.known_sources > 0)
        .then(|| format!("known:     {}", counted(status.known_sources, "source")));
    let lines = plain_lines(given.chain(known).chain(problems));
    if settings.mode() == "off" {
        return lines
            + "\nTo turn it on, run `xdpctl guard set --mode enforce`, or `--mode report` to try it.\n";
    }
    let rows = status.interfaces.iter().map(|interface| {
        let state = match (&interface.attack, interface.destinations.is_empty()) {
            (Some(_), _) => "attack",
            (None, false) => "busy",
            (None, true) => "calm",
        };
        let [packets, bits] = [interface.packets_per_second, interface.bits_per_second]
            .map(|rate| abbreviate(rate as f64));
        let GuardedInterface { name, rules, attacks, .. } = interface;
        row![name, state, packets, bits, rules, attacks]
    });
    let header = ["INTERFACE", "STATE", "PKT/S", "BIT/S", "RULES", "ATTACKS"];
    let destinations = status.interfaces.iter().flat_map(|interface| {
        interface.destinations.iter().map(|destination| {
            let [packets, bits] = [destination.packets_per_second, destination.bits_per_second]
                .map(|rate| abbreviate(rate as f64));
            let evidence = destination
                .attack
                .as_ref()
                .map_or("none".into(), |attack| attack.evidence.join(","));
            row![destination.address, interface.name, destination.state, packets, bits, evidence]
        })
    });
    let mut parts = vec![lines, table(&header, rows)];
    if destinations.clone().next().is_some() {
        parts.push(table(
            &["DESTINATION", "INTERFACE", "STATE", "PKT/S", "BIT/S", "EVIDENCE"],
            destinations,
        ));
    }
    let attacks = status.interfaces.iter().flat_map(|interface| {
        let of_destinations =
            interface.destinations.iter().filter_map(|destination| destination.attack.as_ref());
        interface.attack.iter().chain(of_destinations).unique_by(|attack| attack.id)
    });
    parts.into_iter().chain(attacks.map(describe_attack)).join("\n")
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
    if !attack.destination.is_empty() {
        lines.insert(
            1,
            format!("Aimed at {}. Evidence: {}.", attack.destination, attack.evidence.join(", ")),
        );
    }
    lines.extend((!attack.note.is_empty()).then(|| format!("Note: {}.", attack.note)));
    let rows =
        attack.rules.iter().map(|AttackRule { name, measure, rule, packets, bytes, active }| {
            row![name, if *active { "held" } else { "lifted" }, measure, packets, bytes, rule]
        });
    let header = ["NAME", "STATE", "MEASURE", "PACKETS", "BYTES", "RULE"];
    let rules = if attack.rules.is_empty() { String::new() } else { table(&header, rows) };
    plain_lines(lines) + &rules
}
