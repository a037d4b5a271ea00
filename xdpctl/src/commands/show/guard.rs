//! `xdpctl guard status`, `log`, `services` and `forget`

use std::cmp::Reverse;

use itertools::Itertools;
use xdpd_proto::v1::*;

use super::attack;
use crate::cli::Table;
use crate::client::Address;
use crate::failure::Result;
use crate::output::{Output, plain_lines, row, table};
use crate::words::{abbreviate, counted};

/// The status describes only the largest attacks in full.
const MAX_DESCRIBED: usize = 5;

pub async fn status(daemon: &Address, output: Output) -> Result {
    let status = daemon.connect().await?.get_guard(GetGuardRequest {}).await?.into_inner();
    Ok(output.show(&status, describe_status)?)
}

pub async fn log(daemon: &Address, output: Output, request: ListAttacksRequest) -> Result {
    let such = if request == ListAttacksRequest::default() { "" } else { "such " };
    let log = daemon.connect().await?.list_attacks(request).await?.into_inner();
    Ok(output.show(&log, |log| match log.attacks.is_empty() {
        true => format!("The guard has seen no {such}attack.\n"),
        false => log.attacks.iter().map(attack::describe).join("\n"),
    })?)
}

pub async fn services(daemon: &Address, output: Output, dst: Option<String>) -> Result {
    let request = ListServicesRequest { dst: dst.unwrap_or_default() };
    let list = daemon.connect().await?.list_services(request).await?.into_inner();
    Ok(output.show(&list, |list| {
        let rows = list.services.iter().map(|service| {
            let [usual, peak] = [service.usual_packets_per_second, service.peak_packets_per_second].map(abbreviate);
            let answers = match (service.answers_unseen, service.answers) {
                (true, _) => "unseen",
                (false, true) => "yes",
                (false, false) => "no",
            };
            let GuardedService { interface, address, proto, port, known_clients, .. } = service;
            row![interface, address, proto, port, usual, peak, answers, known_clients]
        });
        let header = ["INTERFACE", "ADDRESS", "PROTO", "PORT", "USUAL PKT/S", "PEAK PKT/S", "ANSWERS", "KNOWN CLIENTS"];
        match list.services.is_empty() {
            true => "The guard has seen no such service. It has to be on, and a client has to have come.\n".into(),
            false => table(&header, rows) + &service_notes(list),
        }
    })?)
}

fn service_notes(list: &ListServicesResponse) -> String {
    let unseen = "unseen: the answers take another way than through xdpd, so the guard has less evidence there.";
    let notes = [
        list.services.iter().any(|service| service.answers_unseen).then(|| unseen.into()),
        (list.left_out > 0).then(|| {
            format!("{} quieter services are left out; narrow the list with --dst.", list.left_out)
        }),
    ];
    plain_lines(notes.into_iter().flatten())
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
    if settings.mode() == "off" && status.networks.is_empty() {
        return lines
            + "\nTo turn it on, run `xdpctl guard set --mode enforce`, or `--mode report` to try it.\n";
    }
    let rows = status.interfaces.iter().map(|interface| {
        let state = match (&interface.attack, interface.destinations.is_empty()) {
            _ if !interface.guarded => "off",
            (Some(_), _) => "attack",
            (None, false) => "busy",
            (None, true) => "calm",
        };
        let [packets, bits] = [interface.packets_per_second, interface.bits_per_second]
            .map(|rate| abbreviate(rate as f64));
        let GuardedInterface { name, rules, attacks, .. } = interface;
        let link =
            (100 * interface.link_bits_per_second).checked_div(interface.capacity_bits_per_second);
        let link =
            link.filter(|_| interface.guarded).map_or("-".into(), |percent| format!("{percent}%"));
        row![name, state, packets, bits, rules, attacks, link]
    });
    let header = ["INTERFACE", "STATE", "PKT/S", "BIT/S", "RULES", "ATTACKS", "LINK"];
    let destinations = status.interfaces.iter().flat_map(|interface| {
        interface.destinations.iter().map(|destination| {
            let [packets, bits] = [destination.packets_per_second, destination.bits_per_second]
                .map(|rate| abbreviate(rate as f64));
            let evidence = destination
                .attack
                .as_ref()
                .map_or("none".into(), |attack| attack.evidence.join(","));
            let network = if destination.network.is_empty() { "-" } else { &destination.network };
            row![
                destination.address,
                network,
                interface.name,
                destination.state,
                packets,
                bits,
                evidence
            ]
        })
    });
    let mut parts = vec![lines, table(&header, rows)];
    let networks = status.networks.iter().map(|(name, network)| {
        row![
            name,
            network.mode(),
            network.threshold(),
            network.capacity.as_deref().unwrap_or("-"),
            network.prefixes.join(",")
        ]
    });
    if !status.networks.is_empty() {
        parts.push(table(&["NETWORK", "MODE", "THRESHOLD", "CAPACITY", "PREFIXES"], networks));
    }
    if destinations.clone().next().is_some() {
        parts.push(table(
            &["DESTINATION", "NETWORK", "INTERFACE", "STATE", "PKT/S", "BIT/S", "EVIDENCE"],
            destinations,
        ));
    }
    let attacks = status.interfaces.iter().flat_map(|interface| {
        let of_destinations =
            interface.destinations.iter().filter_map(|destination| destination.attack.as_ref());
        interface.attack.iter().chain(of_destinations).unique_by(|attack| attack.id)
    });
    let attacks =
        attacks.sorted_by_key(|attack| Reverse(attack.peak_packets_per_second)).collect_vec();
    parts.extend(attacks.iter().copied().take(MAX_DESCRIBED).map(attack::describe));
    let more = attacks.len().saturating_sub(MAX_DESCRIBED) as u64;
    parts.extend(
        (more > 0)
            .then(|| format!("`xdpctl guard log` has {}.\n", counted(more, "smaller attack"))),
    );
    parts.join("\n")
}
