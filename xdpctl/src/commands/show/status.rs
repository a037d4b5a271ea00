//! `xdpctl status`

use xdpd_proto::v1::{Feed, GetStatusRequest, Status};

use super::fleet::describe_link;
use super::listings::set_table;
use super::why::seconds;
use crate::client::Address;
use crate::failure::{Failure, Result};
use crate::output::{Output, plain_lines, row, table};

pub async fn show(daemon: &Address, output: Output) -> Result {
    let status = daemon.connect().await?.get_status(GetStatusRequest {}).await?.into_inner();
    output.show(&status, describe)?;
    if status.ready { Ok(()) } else { Err(Failure::Answer(1)) }
}

fn describe(status: &Status) -> String {
    let health = match (status.ready, status.degraded) {
        (false, _) => "stuck",
        (true, true) => "degraded",
        (true, false) => "ready",
    };
    let rules = status.capacities.iter().find(|capacity| capacity.resource == "rules");
    let mut lines = vec![
        format!("xdpd {} is {health}, at revision {}", status.version, status.revision),
        format!("config:   {}", status.config),
        format!("rules:    {}", rules.map_or(0, |capacity| capacity.used)),
        format!("started:  {}", status.started_at),
        format!("counting: since {}", status.ledger_started_at),
    ];
    if let Some(time) = &status.confirm_by {
        lines.push(format!("pending:  a change is undone at {time} unless confirmed"));
    }
    lines.extend(status.fleet.iter().map(|link| format!("fleet:    {}", describe_link(link))));
    lines.extend(status.problems.iter().map(|problem| format!("problem:  {problem}")));
    lines.extend(status.notes.iter().map(|note| format!("note:     {note}")));

    let interfaces = status.interfaces.iter().map(|interface| {
        let state = match (interface.attached, interface.detached) {
            (true, _) => "attached",
            (false, true) => "detached",
            (false, false) => "waiting",
        };
        let default = interface.settings.as_ref().map_or("", |settings| settings.default());
        let program =
            if interface.attached { interface.program_id.to_string() } else { String::new() };
        row![interface.name, interface.layer, state, interface.mode, default, program]
    });
    let interfaces = match status.interfaces.is_empty() {
        true => "No interface is attached; run `xdpctl attach IFACE`.\n".into(),
        false => table(&["INTERFACE", "LAYER", "STATE", "MODE", "DEFAULT", "PROGRAM"], interfaces),
    };
    let lines = plain_lines(lines);
    format!("{lines}\n{interfaces}\n{}{}", set_table(&status.sets), feed_table(&status.feeds))
}

fn feed_table(feeds: &[Feed]) -> String {
    let rows = feeds.iter().map(|feed| {
        let state = match (&feed.problem, &feed.last_success_at) {
            (Some(_), _) => "failing",
            (None, None) => "waiting",
            (None, Some(_)) => "good",
        };
        let [last, next] = [feed.last_success_at(), &feed.next_try_at].map(seconds);
        row![feed.set, feed.holder, state, feed.entries, last, next, feed.url]
    });
    let header = ["SET", "SOURCE", "STATE", "ENTRIES", "LAST GOOD", "NEXT TRY", "URL"];
    if feeds.is_empty() { String::new() } else { format!("\n{}", table(&header, rows)) }
}
