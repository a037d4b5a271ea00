//! `xdpctl why`

use xdpd_proto::v1::{Holding, WhyRequest, WhyResponse};

use crate::client::Address;
use crate::failure::Result;
use crate::output::{Output, plain_lines, row, table};

pub async fn run(daemon: &Address, output: Output, request: WhyRequest) -> Result {
    let answer = daemon.connect().await?.why(request.clone()).await?.into_inner();
    Ok(output.show(&answer, |answer| describe(&request.address, answer))?)
}

fn describe(address: &str, answer: &WhyResponse) -> String {
    let since = seconds(&answer.history_since);
    let verb = answer.at.as_ref().map_or("is".into(), |at| format!("was, at {},", seconds(at)));
    let beyond = format!("That is beyond the history, which begins at {since}.");
    let mut text = plain_lines([match (answer.beyond_history, answer.holdings.is_empty()) {
        (true, true) => beyond,
        (true, false) => format!("{beyond} It had at least:"),
        (false, true) => format!("{address} {verb} in no set."),
        (false, false) => format!("{address} {verb} in:"),
    }]);
    if !answer.holdings.is_empty() {
        text += &holdings(&answer.holdings);
    }
    if !answer.earlier.is_empty() {
        text += &format!("\nBefore that:\n{}", holdings(&answer.earlier));
    }
    let mut present = Vec::from_iter(answer.known.map(|is_known| match is_known {
        true => format!("It is known: {}.", answer.known_as.join("; ")),
        false => "It is not known, so `challenge` and the guard treat it as a stranger.".into(),
    }));
    present.extend(
        (!answer.rules.is_empty())
            .then(|| format!("Rules that name it: {}.", answer.rules.join(", "))),
    );
    present.extend(
        (!answer.guard_rules.is_empty()).then(|| "The guard's rules that can match it:".into()),
    );
    present.extend(answer.guard_rules.iter().map(|rule| format!("  {rule}")));
    if !present.is_empty() {
        text += &format!("\n{}", plain_lines(present));
    }
    let exclusions =
        answer.holdings.chunk_by(|one, other| one.set == other.set).filter_map(|rows| {
            let (set, excluded) = (&rows[0].set, rows[0].excluded_by.as_ref()?);
            Some(format!("Set {set} now excludes {excluded}, which overrules its entries."))
        });
    let mut notes: Vec<_> = exclusions.collect();
    let more = answer.more_earlier;
    notes.extend((more > 0).then(|| format!("{more} more had left.")));
    notes.extend((!answer.beyond_history).then(|| format!("The history begins at {since}.")));
    notes.extend(answer.note.iter().map(|note| format!("Note: {note}.")));
    text + if notes.is_empty() { "" } else { "\n" } + &plain_lines(notes)
}

fn holdings(all: &[Holding]) -> String {
    let rows = all.iter().map(|holding| {
        let end = match (&holding.ended_at, &holding.expires_at) {
            (Some(time), _) => format!("{} {}", holding.ending(), seconds(time)),
            (None, Some(time)) => format!("expires {}", seconds(time)),
            (None, None) => String::new(),
        };
        let added = holding.added_at.as_deref().map_or("before the history".into(), seconds);
        row![holding.set, holding.prefix, holding.holder, added, end, holding.reason()]
    });
    table(&["SET", "ENTRY", "HOLDER", "ADDED", "END", "REASON"], rows)
}

/// Cuts the fraction of a second off a time in RFC 3339 form.
pub fn seconds(time: &str) -> String {
    time.split_once('.').map_or(time.into(), |(whole, _)| format!("{whole}Z"))
}
